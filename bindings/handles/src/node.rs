//! A fabric and its peers, which can be closed while handles to them remain.

use std::{
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use kvfabric::{Cache, Fabric, HandoffId, Layout, Peer, Table, pool::PageId};
use parking_lot::Mutex;

use crate::{Kind, Operation, Outcome, Result, address::resolve, operation::Work, slot::Slot};

const LONGEST_TIMEOUT_S: f64 = 7.0 * 24.0 * 3600.0;

/// A fabric over the caller's tensors.
pub struct Node {
    fabric: Slot<Fabric>,
    members: Arc<Members>,
}

/// A peer.
#[derive(Clone)]
pub struct Remote(Arc<Slot<Peer>>);

/// The other side of a hand-off.
#[derive(Clone, Copy)]
pub enum To<'a> {
    /// One peer that stands alone.
    Peer(&'a Remote),
    /// The ranks of one worker.
    Ranks(&'a [Remote]),
}

/// Where a request lies, by the caller's own allocation.
pub enum Location<'a> {
    /// In a pool. A receiver takes as many tokens as the sender has.
    Sequence {
        /// Its page table from position 0. Pages past the last token are ignored.
        pages: &'a [u32],
        /// Its length.
        tokens: usize,
        /// The leading tokens that a receiver has already.
        cached: usize,
    },
    /// A table for each group.
    Tables(Vec<Table>),
}

impl Location<'_> {
    pub(crate) fn tables(self, cache: &Cache) -> Result<Vec<Table>> {
        match self {
            Self::Tables(tables) => Ok(tables),
            Self::Sequence { pages, tokens, cached } if cache.pool().is_some() => {
                let table = Table::new(Vec::from_iter(pages.iter().copied().map(PageId)), tokens);
                Ok(vec![table.with_start(cached).with_needed(cached..cached)])
            }
            Self::Sequence { .. } => Err(Kind::Argument.because("this cache has groups; give a page table for each")),
        }
    }
}

/// A handle that keeps the fabric running.
pub(crate) trait Member: Send + Sync {
    fn close(&self);
}

impl Member for Slot<Peer> {
    fn close(&self) {
        self.take();
    }
}

#[derive(Default)]
struct Members(Mutex<Vec<Weak<dyn Member>>>);

impl Members {
    fn add(&self, member: Weak<dyn Member>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|member| member.strong_count() > 0);
            let room = all.len();
            all.reserve(room);
        }
        all.push(member);
    }

    fn adopt(&self, peers: Vec<Peer>) -> Outcome {
        let remotes: Vec<_> = peers.into_iter().map(|peer| Remote(Arc::new(Slot::new(peer)))).collect();
        remotes.iter().for_each(|remote| self.add(Arc::downgrade(&remote.0) as _));
        Outcome::Peers(remotes)
    }
}

impl Node {
    pub(crate) fn new(fabric: Fabric) -> Self {
        Self { fabric: Slot::new(fabric), members: Arc::default() }
    }

    /// Where peers reach it.
    pub fn address(&self) -> Result<Option<SocketAddr>> {
        self.fabric.with(|fabric| Ok(fabric.address()))
    }

    /// What was read from the tensors, and their page count, unless they came in groups.
    pub fn layout(&self) -> Result<Option<(Layout, usize)>> {
        self.fabric.with(|fabric| Ok(fabric.cache().pool().map(|pool| (*pool.layout(), pool.page_count()))))
    }

    /// Dials `host:port`. Looking up a name blocks.
    pub fn connect(&self, address: &str) -> Result<Operation> {
        let addresses = resolve(address)?;
        self.meet(async move |fabric| Ok(vec![fabric.connect_any(addresses).await?]))
    }

    /// Dials a worker's ranks, and gives those that share heads and layers with this one.
    pub fn connect_ranks(&self, addresses: &[String]) -> Result<Operation> {
        let addresses = addresses.iter().map(|address| resolve(address)).collect::<Result<Vec<_>>>()?;
        self.meet(async move |fabric| fabric.connect_any_of_ranks(addresses).await)
    }

    /// Gives the next peer that dialled this one.
    pub fn accept(&self) -> Result<Operation> {
        self.meet(async |fabric| Ok(vec![fabric.accept().await?]))
    }

    /// With no other side, it is an offer. Nothing is released yet.
    pub fn send(&self, to: Option<To>, id: u128, location: Location, timeout_s: f64) -> Result<Operation> {
        let deadline = deadline(timeout_s)?;
        self.start(|fabric| {
            let cache = fabric.cache();
            let state = cache.claim_to_send(location.tables(cache)?)?;
            let sending = match to {
                None => fabric.offer_state(HandoffId(id), &state, deadline)?,
                Some(to) => fabric.send_state(&to.peers()?, HandoffId(id), &state, deadline)?,
            };
            Ok(Work::Open(sending, cache.clone()))
        })
    }

    /// What lies before each table's start is left as it is.
    pub fn receive(&self, from: To, id: u128, location: Location, timeout_s: f64) -> Result<Operation> {
        let deadline = deadline(timeout_s)?;
        self.start(|fabric| {
            let state = fabric.cache().claim(location.tables(fabric.cache())?)?;
            let peers = from.peers()?;
            Ok(Work::Receiving(match from {
                To::Peer(_) => peers[0].receive_state(HandoffId(id), state, deadline),
                To::Ranks(_) => fabric.gather_state(&peers, HandoffId(id), state, deadline),
            }))
        })
    }

    /// Cancels what is under way, leaves the peers, and lets the tensors go. It waits up to three seconds for a peer.
    pub fn close(&self) {
        let Some(fabric) = self.fabric.take() else { return };
        let next = || self.members.0.lock().pop();
        while let Some(member) = next() {
            member.upgrade().inspect(|member| member.close());
        }
        drop(fabric);
    }

    fn meet<F>(&self, meeting: impl FnOnce(Fabric) -> F) -> Result<Operation>
    where
        F: Future<Output = std::result::Result<Vec<Peer>, kvfabric::Error>> + Send + 'static,
    {
        self.start(|fabric| {
            let (meeting, members) = (meeting(fabric.clone()), self.members.clone());
            Ok(Work::Meeting(Box::pin(async move { Ok(members.adopt(meeting.await?)) })))
        })
    }

    /// Under the fabric's lock, so that a close misses no operation.
    fn start(&self, work: impl FnOnce(&Fabric) -> Result<Work>) -> Result<Operation> {
        self.fabric.with(|fabric| {
            let operation = Operation::new(work(fabric)?);
            self.members.add(operation.member());
            Ok(operation)
        })
    }
}

impl To<'_> {
    fn peers(self) -> Result<Vec<Peer>> {
        match self {
            Self::Peer(remote) => Ok(vec![remote.peer()?]),
            Self::Ranks(remotes) => remotes.iter().map(Remote::peer).collect(),
        }
    }
}

impl Remote {
    /// Do not keep the result, which a close cannot reach.
    pub fn peer(&self) -> Result<Peer> {
        self.0.with(|peer| Ok(peer.clone()))
    }

    /// Fails once the session has ended.
    pub fn check(&self) -> Result<()> {
        match pin!(self.peer()?.closed()).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(error) => Err(error.into()),
            Poll::Pending => Ok(()),
        }
    }
}

fn deadline(seconds: f64) -> Result<Instant> {
    match (0.0..=LONGEST_TIMEOUT_S).contains(&seconds) {
        true => Ok(Instant::now() + Duration::from_secs_f64(seconds)),
        false => {
            Err(Kind::Argument.because(format!("the time-out is {seconds} s, but must be 0 to {LONGEST_TIMEOUT_S}")))
        }
    }
}
