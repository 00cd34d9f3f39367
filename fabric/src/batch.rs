//! Writing ranges into a peer's regions, and the fence with which the peer ends that.

use std::{fmt, sync::Arc, time::Instant};

use tokio::sync::oneshot;

use crate::{
    DType, Error, HandoffId, Report, Sending,
    driver::{Connection, OpenFence, Outbound, Ranges, Running},
    protocol::WriteSpec,
    transport::{self, Span},
};

/// One range of a batch. Each end lies within one segment of a [`Region`](crate::Region).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriteRange {
    /// The address on this side.
    pub from: usize,
    /// The address in the peer's process.
    pub to: usize,
    /// The length in bytes.
    pub len: usize,
}

impl WriteRange {
    /// `len` bytes from this side's address `from`, to the peer's address `to`.
    pub const fn new(from: usize, to: usize, len: usize) -> Self {
        Self { from, to, len }
    }
}

/// Lets peers [write](crate::Peer::write) under one id. Dropping it closes it, without the wait.
#[must_use = "dropping it closes the fence"]
pub struct Fence {
    id: HandoffId,
    open: Arc<OpenFence>,
    running: Arc<Running>,
}

impl Fence {
    pub(crate) fn open(running: &Arc<Running>, id: HandoffId) -> Result<Self, Error> {
        Ok(Self { id, open: running.core().fences.open(id)?, running: running.clone() })
    }

    /// Fails the batches under this id, those under way and those still to come.
    ///
    /// The returned future is ready once none of them can write another byte, which never depends on a peer. Wait for it
    /// before giving the memory to another use.
    pub fn close(self) -> impl Future<Output = ()> + Send + use<> {
        let gone = self.open.gone();
        let running = self.running.clone();
        drop(self);
        async move {
            gone.wait().await;
            drop(running);
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.running.core().fences.remove(self.id);
        self.running.core().close(&self.open.users, "its fence for that id was closed");
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fence").field(&self.id).finish()
    }
}

/// Nothing of it is released yet.
pub(crate) fn start(
    running: &Arc<Running>,
    connection: &Connection,
    id: HandoffId,
    ranges: &[WriteRange],
    elements: Option<DType>,
    deadline: Instant,
) -> Result<Sending, Error> {
    connection.check_knows_regions()?;
    let ranges = ranges.iter().filter(|range| range.len > 0);
    let sources = Ranges::new(ranges.clone().map(|range| Span { address: range.from, len: range.len }).collect())?;
    let claims = running.core().regions.claim_spans(sources.spans()).map_err(|Span { address, len }| {
        Error::Invalid(format!(
            "the {len} bytes at {address:#x} lie in no one segment of this side's regions; register them"
        ))
    })?;
    let places = ranges.map(|range| (range.to, range.len)).collect();
    let spec = WriteSpec { peer: connection.id, batch: new_name()?, fence: id, places, elements, deadline };
    let (user, outcome) = oneshot::channel();
    let loan = Outbound::of_ranges(sources, claims.clone(), move |outcome| drop(user.send(as_a_batch(outcome, id))));
    let key = running.core().start(&Vec::from_iter(claims.iter().map(|claim| &claim.users)), |machine, now| {
        connection.check()?;
        machine.sends.write(spec, loan, now)
    })?;
    Ok(Sending::without_marks(running, key, outcome))
}

/// Batches share their user's id, so each has a name that no hand-off will have.
fn new_name() -> Result<HandoffId, Error> {
    let mut name = [0; 16];
    getrandom::fill(&mut name).map_err(|error| transport::Error::Io(error.to_string()))?;
    Ok(HandoffId(u128::from_le_bytes(name)))
}

/// A batch has no tokens or layers, and its user knows it by `id`.
fn as_a_batch(outcome: Result<Report, Error>, id: HandoffId) -> Result<Report, Error> {
    match outcome {
        Ok(report) => Ok(Report { tokens: 0..0, groups: Vec::new(), slices: Vec::new(), ..report }),
        Err(Error::Deadline { waiting_for, .. }) => Err(Error::Deadline { id, waiting_for }),
        Err(Error::Aborted { reason, .. }) => Err(Error::Aborted { id, reason }),
        Err(Error::Declined { reason, .. }) => Err(Error::Declined { id, reason }),
        Err(other) => Err(other),
    }
}
