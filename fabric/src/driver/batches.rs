//! Batch writes: where their bytes lie, and letting in those of peers.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Core, Inbound,
    users::{Alive, Gone, Users},
};
use crate::{
    Error, HandoffId,
    protocol::{Message, PeerId, tidy},
    transport::{Slice, Span},
};

/// However long a peer says that it will wait.
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

/// One side's ranges of a batch, as one stream of bytes.
pub(crate) struct Ranges {
    spans: Vec<Span>,
    /// Where each span ends in the stream.
    ends: Vec<usize>,
}

impl Ranges {
    pub(crate) fn new(spans: Vec<Span>) -> Result<Self, Error> {
        let mut bytes = 0usize;
        let end = |span: &Span| {
            bytes = bytes.saturating_add(span.len);
            bytes
        };
        let ends = spans.iter().map(end).collect();
        let fault = if spans.len() > Slice::MAX_SPANS {
            format!("the batch has {} ranges, but the limit is {}", spans.len(), Slice::MAX_SPANS)
        } else if u32::try_from(bytes).is_err() {
            format!("the batch has {bytes} bytes, but the limit is {}", u32::MAX)
        } else {
            return Ok(Self { spans, ends });
        };
        Err(Error::Invalid(format!("{fault}; write it in parts")))
    }

    pub(crate) fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub(super) fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The memory of a part of the stream.
    pub(super) fn cut(&self, part: &Range<usize>) -> Vec<Span> {
        let first = self.ends.partition_point(|&end| end <= part.start);
        let within = |(span, &end): (&Span, &usize)| {
            let start = end - span.len;
            let skipped = part.start.saturating_sub(start);
            (start < part.end)
                .then(|| Span { address: span.address + skipped, len: end.min(part.end) - start - skipped })
        };
        self.spans[first..].iter().zip(&self.ends[first..]).map_while(within).collect()
    }
}

/// The user's handle has it, and so has each batch that came under it, until its last copy has ended.
#[derive(Default)]
pub(crate) struct OpenFence {
    pub(crate) users: Users,
    alive: Alive,
}

impl OpenFence {
    pub(crate) fn gone(&self) -> Gone {
        self.alive.watch()
    }
}

#[derive(Default)]
pub(crate) struct Fences(Mutex<HashMap<HandoffId, Arc<OpenFence>>>);

impl Fences {
    pub(crate) fn open(&self, id: HandoffId) -> Result<Arc<OpenFence>, Error> {
        let mut open = self.0.lock();
        let Entry::Vacant(entry) = open.entry(id) else {
            return Err(Error::Invalid(format!(
                "writes under {id} are let in already; give each fence an id of its own"
            )));
        };
        let fence = entry.insert(Arc::default());
        fence.users.set_open(true);
        Ok(fence.clone())
    }

    pub(crate) fn remove(&self, id: HandoffId) {
        self.0.lock().remove(&id);
    }
}

/// What a peer asks to write.
pub(super) struct Request {
    pub(super) peer: PeerId,
    pub(super) batch: HandoffId,
    pub(super) fence: HandoffId,
    pub(super) places: Vec<(usize, usize)>,
    pub(super) within: Duration,
}

impl Request {
    /// Starts to receive the batch, or tells the peer why not.
    pub(super) fn answer(self, core: &Arc<Core>) {
        let Self { peer, batch, .. } = self;
        if let Err(error) = self.admit(core) {
            core.tell(peer, refusal(batch, &error));
        }
    }

    fn admit(self, core: &Arc<Core>) -> Result<(), Error> {
        let Self { peer, batch, fence, places, within } = self;
        let fence = core.fences.0.lock().get(&fence).cloned();
        let fence =
            fence.ok_or_else(|| Error::Invalid("its fence for that id is closed, or was never opened".into()))?;
        let ranges = Ranges::new(places.into_iter().map(|(address, len)| Span { address, len }).collect())?;
        let claims = core.regions.claim_spans(ranges.spans()).map_err(|Span { address, len }| {
            Error::Invalid(format!("the {len} bytes at {address:#x} lie in no one segment of its regions"))
        })?;
        let bytes = ranges.bytes();
        let report = {
            let core = Arc::downgrade(core);
            let held = fence.clone();
            move |outcome: Result<(), Error>| {
                drop(held);
                let last_word = match outcome {
                    Ok(()) => Message::Written { batch: batch.0 },
                    // Only a device can fail after the commit. The writer has heard of any other end.
                    Err(error @ Error::Transport(_)) => refusal(batch, &error),
                    Err(_) => return,
                };
                core.upgrade().inspect(|core| core.tell(peer, last_word));
            }
        };
        let loan = Inbound::of_ranges(ranges, claims.clone(), report);
        let users: Vec<_> = claims.iter().map(|claim| &claim.users).chain([&fence.users]).collect();
        let deadline = Instant::now() + within.min(LONGEST_WAIT);
        core.start(&users, |machine, _| machine.receives.admit_batch(peer, batch, bytes, deadline, loan)).map(drop)
    }
}

fn refusal(batch: HandoffId, error: &Error) -> Message {
    Message::Decline { id: batch.0, serial: None, reason: tidy(&error.to_string()) }
}
