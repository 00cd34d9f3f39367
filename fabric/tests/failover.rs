//! Rails that stall and come back, in mid-transfer.

mod common;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use common::*;
use kvfabric::{
    Error, HandoffId, Report,
    transport::{self, BoxFuture, Capacity, Lane, Port, Setup, Slice, Tcp, Transport},
};

const TOKENS: usize = 4096;

/// Two TCP rails with a switch each. One that is off swallows slices without a word, as a dead link does.
#[derive(Clone, Default)]
struct Switched {
    off: Arc<[AtomicBool; 2]>,
}

impl Transport for Switched {
    fn name(&self) -> &str {
        "switched"
    }

    fn rails(&self) -> usize {
        2
    }

    fn probe(&self) -> Result<String, transport::Error> {
        Tcp::default().probe()
    }

    fn open<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Lane>, transport::Error>> {
        Box::pin(async move {
            if self.off[setup.rail].load(SeqCst) {
                return Err(transport::Error::Unavailable("it is switched off".into()));
            }
            let lane =
                Tcp::default().with_rails(["127.0.0.2", "127.0.0.3"].map(|ip| ip.parse().unwrap())).open(setup).await?;
            Ok(Box::new(SwitchedLane(lane, self.clone(), setup.rail)) as _)
        })
    }
}

struct SwitchedLane(Box<dyn Lane>, Switched, usize);

impl Lane for SwitchedLane {
    fn start(&mut self, port: Arc<dyn Port>) -> Result<(), transport::Error> {
        self.0.start(port)
    }

    fn send(&self, slice: Slice) {
        if !self.1.off[self.2].load(SeqCst) {
            self.0.send(slice);
        }
    }

    fn capacity(&self) -> Capacity {
        self.0.capacity()
    }

    fn describe(&self) -> String {
        self.0.describe()
    }
}

async fn switched_pair(lane: &str, switches: &Switched) -> (Side, Side) {
    pair(options(lane).with_transport(switches.clone()).with_stall_timeout(Duration::from_millis(500)), TOKENS / 16)
        .await
}

/// Calls `midway` when half of the layers are on their way.
async fn hand_off(a: &Side, b: &Side, id: u64, midway: impl FnOnce()) -> Result<Report, Error> {
    let arriving = b.peer.receive(HandoffId(id.into()), b.pool.try_reserve(TOKENS).unwrap(), far());
    let handoff = a.peer.send(HandoffId(id.into()), &filled(a.pool.try_reserve(TOKENS).unwrap(), id), far())?;
    (0..2).for_each(|layer| handoff.release(layer));
    midway();
    let (_, received) = tokio::try_join!(handoff.commit(), arriving)?;
    assert!(holds(&received.pages, id));
    assert_eq!(received.report.rails.iter().map(|rail| rail.1).sum::<usize>(), received.report.bytes);
    Ok(received.report)
}

fn used(report: &Report, rail: &str) -> bool {
    report.rails.iter().any(|(name, _)| &**name == rail)
}

fn up(side: &Side) -> Vec<bool> {
    side.peer.rails().iter().map(|rail| rail.up).collect()
}

#[tokio::test]
async fn a_handoff_outlives_one_rail_and_then_both_and_the_rails_are_taken_back() {
    let switches = Switched::default();
    let (a, b) = switched_pair("auto", &switches).await;
    let report = hand_off(&a, &b, 1, || {}).await.unwrap();
    assert!(used(&report, "switched/0") && used(&report, "switched/1") && !used(&report, "quic"), "{report:?}");

    let report = hand_off(&a, &b, 2, || switches.off[0].store(true, SeqCst)).await.unwrap();
    assert!(report.rerouted > 0 && !used(&report, "quic"), "{report:?}");
    assert_eq!(up(&a), [false, true, true]);
    // From the listener, whose word makes the dialer drop the rail too.
    let report = hand_off(&b, &a, 3, || switches.off[1].store(true, SeqCst)).await.unwrap();
    assert!(report.rerouted > 0 && used(&report, "quic"), "{report:?}");
    assert_eq!(up(&a), [false, false, true]);

    switches.off.iter().for_each(|off| off.store(false, SeqCst));
    eventually("the rails are back", || up(&a) == [true; 3] && up(&b) == [true; 3]).await;
    assert!(!used(&hand_off(&a, &b, 4, || {}).await.unwrap(), "quic"));
}

#[tokio::test]
async fn a_rail_that_is_down_from_the_start_is_named_and_later_taken_up() {
    let switches = Switched::default();
    switches.off[0].store(true, SeqCst);
    let (a, _b) = switched_pair("auto", &switches).await;
    assert!(
        a.peer.describe().starts_with("switched/0 is down: ")
            && a.peer.rails()[0].description.ends_with("switched off")
    );
    switches.off[0].store(false, SeqCst);
    eventually("the rail is up", || up(&a) == [true; 3]).await;
}

#[tokio::test]
async fn a_lane_asked_for_by_name_fails_over_among_its_own_rails_only() {
    let switches = Switched::default();
    let (a, b) = switched_pair("switched", &switches).await;
    assert!(a.peer.rails().iter().map(|rail| &rail.name).eq(["switched/0", "switched/1"]));
    assert!(hand_off(&a, &b, 1, || switches.off[1].store(true, SeqCst)).await.unwrap().rerouted > 0);

    switches.off[0].store(true, SeqCst);
    let deadline = std::time::Instant::now() + Duration::from_secs(2);
    let _sending = a.peer.send(HandoffId(2), &a.pool.try_reserve(1).unwrap(), far()).unwrap().commit();
    let outcome = b.peer.receive(HandoffId(2), b.pool.try_reserve(1).unwrap(), deadline).await;
    assert!(matches!(outcome, Err(Error::Deadline { .. })));
}

/// It has the standby's name.
struct BrokenQuic;

impl Transport for BrokenQuic {
    fn name(&self) -> &str {
        "quic"
    }

    fn probe(&self) -> Result<String, transport::Error> {
        Err(transport::Error::Unavailable("it is broken".into()))
    }

    fn open<'a>(&'a self, _: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Lane>, transport::Error>> {
        Box::pin(async { Err(self.probe().unwrap_err()) })
    }
}

#[tokio::test]
async fn a_standby_that_does_not_open_is_named_with_its_cause() {
    let (a, b) = pair(options("auto").with_transport(Switched::default()).with_transport(BrokenQuic), 1).await;
    for told in [a.peer.describe(), b.peer.describe()] {
        assert!(told.contains("not quic as a standby: ") && told.ends_with("it is broken"), "{told}");
    }
}
