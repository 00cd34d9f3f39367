use std::{
    fmt,
    net::SocketAddr,
    slice,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    DType, Error, HandoffId, Layout, Pages, Pending, Rail, Received, Report, Sending, State, WriteRange, batch,
    driver::{Connection, Running},
    protocol::PeerId,
    receiving::Request,
};

/// A session with another fabric. Hand-offs go both ways over it, whichever side dialled.
///
/// Clones share it. Dropping them does not end the session; [`close`](Self::close) does. Once it has ended it stays so,
/// and a peer that comes back is a new, unequal `Peer`.
#[derive(Clone)]
pub struct Peer {
    pub(crate) running: Arc<Running>,
    pub(crate) connection: Arc<Connection>,
}

impl Peer {
    pub(crate) fn new(running: Arc<Running>, connection: Arc<Connection>) -> Self {
        Self { running, connection }
    }

    /// The protocol's names for `peers`, which must be distinct and belong to `running`.
    pub(crate) fn ids(peers: &[Self], running: &Arc<Running>) -> Result<Vec<PeerId>, Error> {
        let id = |(index, peer): (usize, &Self)| match Arc::ptr_eq(&peer.running, running) {
            false => Err(Error::Invalid(format!("the peer at {} belongs to another fabric", peer.address()))),
            true if peers[..index].contains(peer) => {
                Err(Error::Invalid(format!("the peer at {} is listed twice", peer.address())))
            }
            true => Ok(peer.connection.id),
        };
        peers.iter().enumerate().map(id).collect()
    }

    pub(crate) fn check_all(peers: &[Self]) -> Result<(), Error> {
        peers.iter().try_for_each(|peer| peer.connection.check())
    }

    pub(crate) fn check_all_know_regions(peers: &[Self]) -> Result<(), Error> {
        peers.iter().try_for_each(|peer| peer.connection.check_knows_regions())
    }

    /// Starts to send the KV of `pages`, before or while it is computed.
    ///
    /// The hand-off keeps its own hold on the pages until it ends, so the caller may drop them at any time. Their
    /// [`cached`](Pages::cached) prefix counts as released. The lane serves the earliest deadline first.
    pub fn send(&self, id: HandoffId, pages: &Pages, deadline: Instant) -> Result<Sending, Error> {
        Sending::of_pages(&self.running, slice::from_ref(self), id, pages, deadline)
    }

    /// Starts to receive into `pages`, at once and not only when the result is awaited.
    ///
    /// Only the positions past their [`cached`](Pages::cached) prefix move. The pages come back when they are whole.
    /// On an error they have returned to the pool, and nothing will write to them again.
    pub fn receive(&self, id: HandoffId, pages: Pages, deadline: Instant) -> Pending<Received> {
        self.request(id, deadline).fill_pages(pages)
    }

    /// Like [`receive`](Self::receive), into every group of a [`Cache`](crate::Cache). It fails unless the sender has
    /// all that the tables [need](crate::Table::needed).
    pub fn receive_state(&self, id: HandoffId, state: State, deadline: Instant) -> Pending<Received<State>> {
        self.request(id, deadline).fill_state(state)
    }

    /// Starts to write a batch of ranges from this side's [regions](crate::Fabric::register) into the peer's.
    ///
    /// The peer must have a [`Fence`](crate::Fence) open under `id`, which any number of batches may share. Success
    /// means that every byte lies in the peer's memory. After an error, any of them may, and more may come until the
    /// peer closes the fence. Batches land in any order. One has at most 65,536 ranges, and less than 4 GiB.
    pub fn write(&self, id: HandoffId, ranges: &[WriteRange], deadline: Instant) -> Pending<Report> {
        match self.start_write(id, ranges, None, deadline) {
            Ok(batch) => batch.commit(),
            Err(error) => Pending::failed(&self.running, error),
        }
    }

    /// Like [`write`](Self::write), for memory that is still being written. `release_tokens(0, n)` lets the first `n`
    /// bytes of the ranges go, and the commit the rest. With `elements`, the bytes may be coded without loss.
    #[doc(hidden)]
    pub fn start_write(
        &self,
        id: HandoffId,
        ranges: &[WriteRange],
        elements: Option<DType>,
        deadline: Instant,
    ) -> Result<Sending, Error> {
        batch::start(&self.running, &self.connection, id, ranges, elements, deadline)
    }

    pub(crate) fn request(&self, id: HandoffId, deadline: Instant) -> Request<'_> {
        Request { running: &self.running, peers: slice::from_ref(self), replicas: 0, id, deadline }
    }

    /// Tells the peer that this side still means to take its offer `id`, whose lease then starts again.
    ///
    /// Call it more often than the lease is long, for as long as the request waits its turn.
    pub fn renew(&self, id: HandoffId) {
        self.running.core().with(|machine, _| machine.receives.renew(self.connection.id, id));
    }

    /// Tells the peer that this side will not send `id`, so that its receive fails now and not at its deadline.
    pub fn reject(&self, id: HandoffId, reason: &str) {
        self.running.core().with(|machine, now| machine.sends.reject(self.connection.id, id, reason, now));
    }

    /// Tells the peer that this side will not receive `id`, so that its send or offer ends and lets its pages go.
    pub fn decline(&self, id: HandoffId, reason: &str) {
        self.running.core().with(|machine, _| machine.receives.decline(self.connection.id, id, reason));
    }

    /// How long `bytes` would take to reach the peer now, behind all that is released and waiting.
    ///
    /// It is a latency, plus the bytes over a rate. Hand-offs too small to show the rate change only the latency.
    /// Both come from the slices sent so far, recent ones weighing most, and from the lane's nominal rate before that.
    /// For a peer that is gone it is [`Duration::MAX`].
    pub fn estimate(&self, bytes: usize) -> Duration {
        self.running
            .core()
            .with(|machine, now| machine.sends.estimate(self.connection.id, bytes, now))
            .unwrap_or(Duration::MAX)
    }

    /// The bytes that a hand-off of `tokens` tokens to this peer moves at most, for [`estimate`](Self::estimate).
    pub fn handoff_bytes(&self, tokens: usize) -> usize {
        let tokens = 0..tokens.min(u32::MAX as usize);
        let tracks = self.connection.terms.outgoing.tracks.iter();
        tracks.map(|track| track.bytes(&track.steps(&tokens))).fold(0, usize::saturating_add)
    }

    /// Where the peer listens, or else where it dialled from.
    pub fn address(&self) -> SocketAddr {
        self.connection.address()
    }

    /// The layout of the peer's pool. If its cache is no pool, this has its number of layers, and no heads.
    pub fn layout(&self) -> &Layout {
        &self.connection.layout
    }

    /// The name of the lane that was chosen. [`rails`](Self::rails) says whether its standby has had to step in.
    pub fn lane(&self) -> &str {
        &self.connection.terms.lane
    }

    /// One line for a person: how the rails worked when the session began, and why each faster lane was passed over.
    pub fn describe(&self) -> &str {
        &self.connection.choice
    }

    /// The rails as they are now, with the bytes that each has carried.
    pub fn rails(&self) -> Vec<Rail> {
        self.connection.rails.show()
    }

    /// Ends the session, and fails its hand-offs on both sides. Commits that have completed still reach the peer.
    pub fn close(&self) {
        self.running.core().end(&self.connection, "the session was closed on request");
    }

    /// Waits until the session ends, and says why it did. Dropping the future changes nothing.
    pub async fn closed(&self) -> Error {
        self.connection.ended().await
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection, &other.connection)
    }
}

impl Eq for Peer {}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer").field("address", &self.address()).field("lane", &self.lane()).finish()
    }
}
