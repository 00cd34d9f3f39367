use std::{fmt, net::SocketAddr, sync::Arc, time::Instant};

use crate::{
    Cache, DType, Device, Error, Fence, Group, HandoffId, Options, Pages, Peer, Pending, Plane, Pool, Received, Region,
    Sending, State,
    driver::Running,
    pool::{self, Memory},
    receiving::Request,
    transport,
};

/// The name of the only layer of a fabric for regions.
pub(crate) const NO_CACHE: &str = "no cache";

/// One cache's connections to its peers. Clones share it.
///
/// It runs until the last clone, [`Peer`] and hand-off are dropped. That last drop blocks until the peers have had the
/// last commits, which takes a round trip, or up to three seconds if one has stopped answering.
#[derive(Clone)]
pub struct Fabric(pub(crate) Arc<Running>);

impl Fabric {
    /// Starts the fabric's threads, and listens if the options say so.
    pub fn new(pool: Pool, options: Options) -> Result<Self, Error> {
        Self::with_cache(pool.into(), options)
    }

    /// Like [`new`](Self::new), for a model with several groups or with layers that differ.
    pub fn with_cache(cache: Cache, options: Options) -> Result<Self, Error> {
        Ok(Self(Arc::new(Running::start(cache, options, None)?)))
    }

    /// Like [`new`](Self::new), for a caller that only [writes](Peer::write) batches between regions on `device`.
    ///
    /// Its [cache](Self::cache) is a single byte, and it meets only fabrics that were made in the same way.
    pub fn for_regions(device: Device, options: Options) -> Result<Self, Error> {
        let nothing = Group::slots(NO_CACHE, 1).with_layer(NO_CACHE, [Plane::new("byte", DType::Fp8, 1, 1)]);
        Self::with_cache(Cache::on_device(vec![nothing], device)?, options)
    }

    /// Lets hand-offs use the pages of one more pool or cache, for as long as the result lives. It must have the shape of
    /// the first, with any number of pages, and lie on the same device.
    ///
    /// It is ready once the lanes to all peers reach the memory. Hand-offs go on meanwhile. Dropping the future takes
    /// the memory out again.
    pub async fn add_cache(&self, cache: impl Into<Cache>) -> Result<Region, Error> {
        Region::of_cache(&self.0, cache.into()).await
    }

    /// Lets [batches](Peer::write) be written from and into `memory`, which must lie on the fabric's device. It is ready
    /// as [`add_cache`](Self::add_cache) is.
    ///
    /// # Safety
    ///
    /// While a [`Fence`] is open, a peer may write any byte of any region. Nothing else may then use the bytes that it
    /// does write, nor write those that a batch of this side's reads.
    pub async unsafe fn register(&self, memory: impl Memory) -> Result<Region, Error> {
        Region::of_memory(&self.0, Box::new(memory)).await
    }

    /// Lets peers [write](Peer::write) into this fabric's regions under `id`, until the fence is closed or dropped.
    pub fn admit_writes(&self, id: HandoffId) -> Result<Fence, Error> {
        Fence::open(&self.0, id)
    }

    /// The pool whose pages it moves.
    ///
    /// # Panics
    ///
    /// If it was built [with a cache](Self::with_cache) that is no pool.
    pub fn pool(&self) -> &Pool {
        self.cache().pool().expect("this fabric's cache is no pool; call `cache` instead")
    }

    /// The cache whose pages it moves.
    pub fn cache(&self) -> &Cache {
        &self.0.core().cache
    }

    /// The address to give to peers: the [advertised](Options::with_advertised) one, or else the local one.
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.host.address()
    }

    /// The address that it listens on, with the real port if port 0 was asked for.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.0.host.endpoint.local_address()
    }

    /// Dials a listening fabric. If the two have a session already, whoever dialled it, the result is that same peer.
    ///
    /// Dropping the future does not stop the attempt.
    pub async fn connect(&self, address: impl Into<SocketAddr>) -> Result<Peer, Error> {
        self.connect_any(vec![address.into()]).await
    }

    /// Like [`connect`](Self::connect), to whichever of one fabric's addresses answers first, such as those of its name.
    ///
    /// It dials at once, and not only when the result is awaited.
    pub fn connect_any(&self, addresses: Vec<SocketAddr>) -> impl Future<Output = Result<Peer, Error>> + Send + use<> {
        let running = self.0.clone();
        let host = running.host.clone();
        let attempt = running.spawn(async move { host.connect(&addresses).await });
        async {
            let connection =
                attempt.await.map_err(|panic| transport::Error::Io(format!("a transport failed: {panic}")))??;
            Ok(Peer::new(running, connection))
        }
    }

    /// Dials all the ranks of another worker at once, and gives those that share heads and layers with this one.
    ///
    /// Dropping the future does not stop the attempts.
    pub async fn connect_ranks(&self, addresses: &[SocketAddr]) -> Result<Vec<Peer>, Error> {
        self.connect_any_of_ranks(addresses.iter().map(|&address| vec![address]).collect()).await
    }

    /// Like [`connect_ranks`](Self::connect_ranks), where each rank may have several addresses.
    #[doc(hidden)]
    pub async fn connect_any_of_ranks(&self, ranks: Vec<Vec<SocketAddr>>) -> Result<Vec<Peer>, Error> {
        let attempts: Vec<_> = ranks.into_iter().map(|addresses| self.connect_any(addresses)).collect();
        let mut peers = Vec::new();
        for attempt in attempts {
            match attempt.await {
                Err(Error::Pool(pool::Error::Disjoint { .. } | pool::Error::NothingShared { .. })) => {}
                peer => peers.push(peer?),
            }
        }
        if peers.is_empty() {
            return Err(Error::Invalid("none of those ranks shares a head and a layer with this one".into()));
        }
        Ok(peers)
    }

    /// Waits for the next peer that dialled this fabric. Dropping the future loses none.
    ///
    /// Peers are let in whether or not this is called. A dialer that is turned away, such as for a wrong key, gets the
    /// error, and this side logs it as a `tracing` warning and goes on. It fails only if the fabric does not listen.
    pub async fn accept(&self) -> Result<Peer, Error> {
        if self.local_address().is_none() {
            return Err(Error::Invalid("this fabric does not listen; give its options an address".into()));
        }
        Ok(Peer::new(self.0.clone(), self.0.host.accept().await))
    }

    /// Like [`Peer::send`], but to whichever peer first calls [`Peer::receive`] with this id.
    ///
    /// It is for a receiver that is chosen after prefill. The deadline is then the lease on the pages. Ranks that
    /// [`gather`](Self::gather) it each take their share, and it ends when all of them have.
    pub fn offer(&self, id: HandoffId, pages: &Pages, deadline: Instant) -> Result<Sending, Error> {
        Sending::of_pages(&self.0, &[], id, pages, deadline)
    }

    /// Like [`offer`](Self::offer), for every group of a [`Cache`]. Nothing counts as released yet.
    pub fn offer_state(&self, id: HandoffId, state: &State, deadline: Instant) -> Result<Sending, Error> {
        Sending::of_state(&self.0, &[], id, state, deadline)
    }

    /// Like [`Peer::send`], but to several ranks, each of which gets the heads and layers that it holds.
    ///
    /// It succeeds when every share has landed. If one fails, those still under way fail too.
    pub fn scatter(&self, peers: &[Peer], id: HandoffId, pages: &Pages, deadline: Instant) -> Result<Sending, Error> {
        Sending::of_pages(&self.0, at_least_one(peers)?, id, pages, deadline)
    }

    /// Like [`scatter`](Self::scatter), to one peer or more, for every group of a [`Cache`]. Nothing counts as released yet.
    pub fn send_state(&self, to: &[Peer], id: HandoffId, state: &State, deadline: Instant) -> Result<Sending, Error> {
        Sending::of_state(&self.0, at_least_one(to)?, id, state, deadline)
    }

    /// Like [`Peer::receive`], but from all the ranks of a worker that share heads and layers with this one.
    ///
    /// The pages come back only when every rank has committed. Of ranks that hold the same heads, one sends the bytes.
    pub fn gather(&self, peers: &[Peer], id: HandoffId, pages: Pages, deadline: Instant) -> Pending<Received> {
        self.request(peers, id, deadline).fill_pages(pages)
    }

    /// Like [`gather`](Self::gather), as [`Peer::receive_state`] is like [`Peer::receive`].
    pub fn gather_state(
        &self,
        from: &[Peer],
        id: HandoffId,
        state: State,
        deadline: Instant,
    ) -> Pending<Received<State>> {
        self.request(from, id, deadline).fill_state(state)
    }

    fn request<'a>(&'a self, peers: &'a [Peer], id: HandoffId, deadline: Instant) -> Request<'a> {
        Request { running: &self.0, peers, replicas: self.0.host.options.replicas, id, deadline }
    }
}

fn at_least_one(peers: &[Peer]) -> Result<&[Peer], Error> {
    if peers.is_empty() {
        return Err(Error::Invalid("there is no peer to send to; give at least one".into()));
    }
    Ok(peers)
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("address", &self.local_address()).field("cache", self.cache()).finish()
    }
}
