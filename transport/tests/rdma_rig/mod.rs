//! Two ends of a lane, each with options of its own, for the tests and the benchmark of the `rdma` lane.

#![allow(dead_code)]

use std::{
    env,
    io::Write,
    net::Ipv4Addr,
    process::Command,
    sync::{Arc, LazyLock, OnceLock},
    thread,
    time::{Duration, Instant},
};

use kvfabric_transport::{
    Endpoint, Error, Gate, Lane, Payload, Port, Rdma, Region, Session, Sink, Slice, Source, Span,
};
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Runtime;

/// It only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// Says past the harness's capture that a test is skipped, unless one of the variables is 1.
fn runs_if(variables: &[&str], needs: &str) -> bool {
    let runs = variables.iter().any(|name| env::var(name).is_ok_and(|value| value == "1"));
    if !runs {
        let line = format!("SKIPPED {}: it needs {needs}\n", thread::current().name().unwrap_or("rdma"));
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    runs
}

pub(crate) fn has_verbs() -> bool {
    runs_if(&["KVFABRIC_GUEST", "KVFABRIC_TEST_RDMA"], "scripts/guest, or an RDMA card and KVFABRIC_TEST_RDMA=1")
}

pub(crate) fn in_guest() -> bool {
    runs_if(&["KVFABRIC_GUEST"], "the cables of scripts/guest")
}

pub(crate) fn on(device: &str) -> Rdma {
    Rdma::default().with_devices([device])
}

pub(crate) fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "`{command}` failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "still waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Memory that is never freed, in which every word differs.
#[derive(Clone, Copy)]
pub(crate) struct Pool(Span);

impl Pool {
    pub(crate) fn new(seed: u64, len: usize) -> Self {
        // So that a leak check can still reach it.
        static KEPT: Mutex<Vec<Vec<u64>>> = Mutex::new(Vec::new());
        let mut words: Vec<_> =
            (seed << 32..).take(len / 8).map(|word| word.wrapping_mul(0x9E37_79B9_7F4A_7C15)).collect();
        let address = words.as_mut_ptr() as usize;
        KEPT.lock().push(words);
        Self(Span { address, len })
    }

    pub(crate) fn len(self) -> usize {
        self.0.len
    }

    /// Call it only while no slice is landing here.
    pub(crate) fn bytes(self) -> Vec<u8> {
        // SAFETY: the memory is never freed, and no lane is writing it.
        unsafe { std::slice::from_raw_parts(self.0.address as *const u8, self.0.len) }.to_vec()
    }

    /// Call it only while no slice is landing here.
    pub(crate) fn clear(self) {
        // SAFETY: as above.
        unsafe { (self.0.address as *mut u8).write_bytes(0, self.0.len) }
    }
}

/// A slice of the same bytes of both pools, cut into pages that are listed last first, so that none can be joined.
pub(crate) fn slice(number: usize, at: usize, len: usize, page: usize) -> Slice {
    Slice { tag: [number, at, page].map(usize::to_ne_bytes).as_flattened().try_into().unwrap(), len }
}

pub(crate) struct Owner {
    pool: Pool,
    gate: Gate,
    hold: Arc<()>,
    kept: Mutex<usize>,
    changed: Condvar,
    /// The first failure, and the leases that were out when it was reported.
    failure: OnceLock<(Error, usize)>,
}

impl Owner {
    fn payload<const WRITABLE: bool>(&self, slice: Slice) -> Payload<WRITABLE> {
        let [at, page] = [1, 2].map(|word| usize::from_ne_bytes(slice.tag.as_chunks().0[word]));
        let span = |done| Span { address: self.pool.0.address + at + done, len: page.min(slice.len - done) };
        // SAFETY: the pool is never freed and is left to the lane. A test that points outside it expects a refusal.
        unsafe { Payload::new((0..slice.len).step_by(page).rev().map(span).collect(), self.gate.clone()) }
    }
}

impl Port for Owner {
    fn source(&self, slice: Slice) -> Option<Source> {
        Some(self.payload(slice))
    }

    fn sink(&self, slice: Slice) -> Result<Sink, Error> {
        Ok(self.payload(slice))
    }

    fn landed(&self, _: Slice) -> bool {
        true
    }

    fn delivered(&self, _: Slice, kept: bool) {
        *self.kept.lock() += usize::from(kept);
        self.changed.notify_all();
    }

    fn failed(&self, error: Error) {
        let _waiters = self.kept.lock();
        let _ = self.failure.set((error, Arc::strong_count(&self.hold) - 2));
        self.changed.notify_all();
    }
}

pub(crate) struct End {
    pub(crate) lane: Box<dyn Lane>,
    pub(crate) owner: Arc<Owner>,
    pub(crate) session: Session,
}

impl End {
    async fn open(session: Session, minor: u32, transport: &Rdma, rail: usize, pool: Pool) -> Result<Self, Error> {
        let (mut control, _) = session.greet("test", [1, minor]).await?;
        let opened = session.open_lane(&mut control, transport, rail, &[Region::host(pool.0)]).await?;
        control.exchange(&()).await.or_else(|lost| opened.as_ref().map(drop).map_err(Error::clone).and(Err(lost)))?;
        let (mut lane, hold) = (opened?, Arc::new(()));
        let (gate, (kept, changed, failure)) = (Gate::new(hold.clone()), Default::default());
        let owner = Arc::new(Owner { pool, gate, hold, kept, changed, failure });
        lane.start(owner.clone())?;
        Ok(Self { lane, owner, session })
    }

    /// Waits until this many slices have been kept since the lane opened.
    pub(crate) fn wait_for(&self, count: usize) {
        let mut kept = self.owner.kept.lock();
        while *kept < count {
            assert_eq!(self.owner.failure.get(), None);
            assert!(!self.owner.changed.wait_for(&mut kept, PATIENCE).timed_out(), "no slice was answered");
        }
    }

    /// Waits for a failure, and checks that no lease outlasted it and that the lane lets go of its port.
    pub(crate) fn failure(&self) -> String {
        eventually("the lane lets go of its port", || Arc::strong_count(&self.owner) == 1);
        let (error, leases) = self.owner.failure.get().expect("the lane has failed");
        assert_eq!(*leases, 0);
        error.to_string()
    }
}

/// Opens a lane between two sessions of this process. An error has the reasons of both ends.
pub(crate) fn connect(transports: [&Rdma; 2], rail: usize, pools: [Pool; 2]) -> Result<(End, End), String> {
    connect_as_version(1, transports, rail, pools)
}

/// Like [`connect`], in sessions of this minor version of the protocol.
pub(crate) fn connect_as_version(
    minor: u32,
    transports: [&Rdma; 2],
    rail: usize,
    pools: [Pool; 2],
) -> Result<(End, End), String> {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(async {
        let endpoint = Endpoint::new(Some((Ipv4Addr::LOCALHOST, 0).into()), None, PATIENCE).unwrap();
        let accept = async { endpoint.accept().await.unwrap() };
        let (a, b) = tokio::try_join!(endpoint.connect(endpoint.local_address().unwrap()), accept).unwrap();
        let a = End::open(a, minor, transports[0], rail, pools[0]);
        let b = End::open(b, minor, transports[1], rail, pools[1]);
        match tokio::join!(a, b) {
            (Ok(a), Ok(b)) => Ok((a, b)),
            (Err(a), Err(b)) => Err(format!("{a}\n{b}")),
            (a, b) => panic!("only one end opened: {:?}", a.err().or(b.err())),
        }
    })
}
