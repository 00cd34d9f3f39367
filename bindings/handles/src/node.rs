//! A fabric and its peers, which can be closed while handles to them remain.

use std::{
    any::Any,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use kvfabric::{Cache, DType, Fabric, HandoffId, Layout, Peer, Table, WriteRange, pool::PageId};
use parking_lot::Mutex;
use pollster::block_on;

use crate::{
    Config, Extents, Fence, Kind, Operation, Outcome, Region, Result, address::resolve, operation::Work, slot::Slot,
};

const CLOSED: &str = "the fabric is closed";
const LONGEST_TIMEOUT_S: f64 = 7.0 * 24.0 * 3600.0;

/// One cache of a fabric, over the caller's tensors. Dropping the one that started the fabric leaves what is under
/// way to go on. Dropping one that was added does too, and starts nothing new in its cache.
pub struct Node(Arc<Shared>);

struct Shared {
    open: Slot<Open>,
    members: Arc<Members>,
    /// Those of the node that started the fabric. It keeps the peers, which serve every cache.
    root: Arc<Members>,
    /// Held during a close, so that a second one does not return before the first.
    closing: Slot<()>,
}

struct Open {
    fabric: Fabric,
    /// None in a fabric for regions.
    cache: Option<Cache>,
    /// For a cache that was added.
    region: Option<kvfabric::Region>,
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
    /// `why` is what an operation ends with.
    fn close(&self, why: &str);
}

impl Member for Slot<Peer> {
    fn close(&self, _: &str) {
        self.take();
    }
}

#[derive(Default)]
pub(crate) struct Members(Mutex<Vec<Weak<dyn Member>>>);

impl Members {
    pub(crate) fn add(&self, member: Weak<dyn Member>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|member| member.strong_count() > 0);
            let room = all.len();
            all.reserve(room);
        }
        all.push(member);
    }

    pub(crate) fn close(&self, why: &str) {
        let next = || self.0.lock().pop();
        while let Some(member) = next() {
            member.upgrade().inspect(|member| member.close(why));
        }
    }

    fn adopt(&self, peers: Vec<Peer>) -> Outcome {
        let remotes: Vec<_> = peers.into_iter().map(|peer| Remote(Arc::new(Slot::new(peer)))).collect();
        remotes.iter().for_each(|remote| self.add(Arc::downgrade(&remote.0) as _));
        Outcome::Peers(remotes)
    }
}

impl Open {
    fn cache(&self) -> Result<&Cache> {
        let missing =
            || Kind::Argument.because("a fabric for regions has no cache; start one with tensors for hand-offs");
        self.cache.as_ref().ok_or_else(missing)
    }
}

impl Shared {
    /// An added node's handle may be dropped while its members live on, so the first node lists them too.
    fn enlist(&self, member: Weak<dyn Member>) {
        if !Arc::ptr_eq(&self.root, &self.members) {
            self.root.add(member.clone());
        }
        self.members.add(member);
    }
}

impl Member for Shared {
    fn close(&self, why: &str) {
        let _alone = self.closing.lock();
        let Some(Open { fabric, cache, region }) = self.open.take() else { return };
        self.members.close(why);
        region.map(kvfabric::Region::close).into_iter().for_each(block_on);
        drop((cache, fabric));
    }
}

impl Node {
    pub(crate) fn new(fabric: Fabric, cache: Option<Cache>) -> Self {
        let members = Arc::<Members>::default();
        let open = Slot::new(Open { cache, fabric, region: None });
        Self(Arc::new(Shared { open, root: members.clone(), members, closing: Slot::new(()) }))
    }

    /// Where peers reach it.
    pub fn address(&self) -> Result<Option<SocketAddr>> {
        self.0.open.with(|open| Ok(open.fabric.address()))
    }

    /// What was read from the tensors, and their page count, unless they came in groups.
    pub fn layout(&self) -> Result<Option<(Layout, usize)>> {
        self.0
            .open
            .with(|open| Ok(open.cache.as_ref().and_then(Cache::pool).map(|pool| (*pool.layout(), pool.page_count()))))
    }

    /// A node for more tensors of the same shape, with the same peers. It waits until the lanes reach them.
    ///
    /// # Safety
    ///
    /// As for [`Config::start`].
    pub unsafe fn add_cache(&self, config: &Config, owner: impl Any + Send + Sync) -> Result<Self> {
        self.0.open.with(|open| open.cache().map(drop))?;
        // SAFETY: the caller vouches for the tensors.
        let cache = unsafe { config.read(owner)? };
        let fabric = self.fabric()?;
        let region = Some(block_on(fabric.add_cache(cache.clone()))?);
        let open = Slot::new(Open { fabric, cache: Some(cache), region });
        let added = Shared { open, members: Arc::default(), root: self.0.root.clone(), closing: Slot::new(()) };
        self.adopt(added).map(Self)
    }

    /// It waits until the lanes reach the memory. `owner` is dropped once nothing can touch that any more.
    ///
    /// # Safety
    ///
    /// The memory must stay readable and writable for as long as `owner` lives, and peers may write any of it.
    pub unsafe fn register(&self, extents: Extents, owner: impl Any + Send + Sync) -> Result<Region> {
        let fabric = self.fabric()?;
        // SAFETY: the caller vouches for the memory, and for what peers write to it.
        let region = block_on(unsafe { fabric.register(extents.into_memory(owner)?) })?;
        self.adopt(Slot::new(region)).map(Region)
    }

    /// Lets peers write under `id`.
    pub fn admit_writes(&self, id: u128) -> Result<Fence> {
        let fence = self.fabric()?.admit_writes(HandoffId(id))?;
        self.adopt(Slot::new(fence)).map(Fence)
    }

    /// Starts a batch write.
    pub fn write(&self, to: &Remote, id: u128, ranges: &[WriteRange], timeout_s: f64) -> Result<Operation> {
        let deadline = deadline(timeout_s)?;
        self.start(|_| Ok(Work::Committed(to.peer()?.write(HandoffId(id), ranges, deadline))))
    }

    /// Starts a batch write that waits for [`Operation::release_batch`].
    pub fn start_write(
        &self,
        to: &Remote,
        id: u128,
        ranges: &[WriteRange],
        elements: Option<DType>,
        timeout_s: f64,
    ) -> Result<Operation> {
        let deadline = deadline(timeout_s)?;
        self.start(|_| Ok(Work::Writing(to.peer()?.start_write(HandoffId(id), ranges, elements, deadline)?)))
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
        self.start(|open @ Open { fabric, .. }| {
            let cache = open.cache()?;
            let state = cache.claim_to_send(location.tables(cache)?)?;
            let sending = match to {
                None => fabric.offer_state(HandoffId(id), &state, deadline),
                Some(to) => fabric.send_state(&to.peers()?, HandoffId(id), &state, deadline),
            };
            match sending {
                // Whether the receiver gave up a moment before or after, the caller hears of it in its wait.
                Err(declined @ kvfabric::Error::Declined { .. }) => Ok(Work::Ended(Err(declined.into()))),
                sending => Ok(Work::Open(sending?, cache.clone())),
            }
        })
    }

    /// What lies before each table's start is left as it is.
    pub fn receive(&self, from: To, id: u128, location: Location, timeout_s: f64) -> Result<Operation> {
        let deadline = deadline(timeout_s)?;
        self.start(|open @ Open { fabric, .. }| {
            let cache = open.cache()?;
            let state = cache.claim(location.tables(cache)?)?;
            let peers = from.peers()?;
            Ok(Work::Receiving(match from {
                To::Peer(_) => peers[0].receive_state(HandoffId(id), state, deadline),
                To::Ranks(_) => fabric.gather_state(&peers, HandoffId(id), state, deadline),
            }))
        })
    }

    /// Cancels what is under way, and lets the tensors go. The node that started the fabric also closes those that were
    /// added, and leaves the peers, for which it waits up to three seconds.
    pub fn close(&self) {
        let is_added = !Arc::ptr_eq(&self.0.root, &self.0.members);
        self.0.close(if is_added { "its cache was closed" } else { CLOSED });
    }

    #[cfg(feature = "store")]
    pub(crate) fn first_fabric(&self) -> Result<Fabric> {
        self.0.open.with(|open| match open.cache().map(|_| &open.region)? {
            None => Ok(open.fabric.clone()),
            Some(_) => Err(Kind::Argument.because("a store serves only the cache that its fabric started with")),
        })
    }

    fn fabric(&self) -> Result<Fabric> {
        self.0.open.with(|open| Ok(open.fabric.clone()))
    }

    /// Has something closed with the whole fabric, or closes it now if this node has been closed meanwhile.
    pub(crate) fn adopt<M: Member + 'static>(&self, member: M) -> Result<Arc<M>> {
        let member = Arc::new(member);
        let adopted = self.0.open.with(|_| {
            self.0.root.add(Arc::downgrade(&member) as _);
            Ok(())
        });
        adopted.inspect_err(|_| member.close(CLOSED)).map(|()| member)
    }

    fn meet<F>(&self, meeting: impl FnOnce(Fabric) -> F) -> Result<Operation>
    where
        F: Future<Output = std::result::Result<Vec<Peer>, kvfabric::Error>> + Send + 'static,
    {
        self.start(|open| {
            let meeting = meeting(open.fabric.clone());
            let members = self.0.root.clone();
            Ok(Work::Meeting(Box::pin(async move { Ok(members.adopt(meeting.await?)) })))
        })
    }

    /// Under the fabric's lock, so that a close misses no operation.
    fn start(&self, work: impl FnOnce(&Open) -> Result<Work>) -> Result<Operation> {
        self.0.open.with(|open| {
            let operation = Operation::new(work(open)?);
            self.0.enlist(operation.member());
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

pub(crate) fn deadline(seconds: f64) -> Result<Instant> {
    match (0.0..=LONGEST_TIMEOUT_S).contains(&seconds) {
        true => Ok(Instant::now() + Duration::from_secs_f64(seconds)),
        false => {
            Err(Kind::Argument.because(format!("the time-out is {seconds} s, but must be 0 to {LONGEST_TIMEOUT_S}")))
        }
    }
}
