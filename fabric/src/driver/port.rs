//! Answers a lane's questions: where a slice's bytes are, and what to do once they have moved.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::sync::mpsc;

use super::{Contact, Core, board::Traffic, hold::Access};
use crate::{
    Cache, Layout, Pool,
    pool::{self, Device, Role, Selection, Side, Track, map_runs},
    protocol::{Label, Patch, RailId},
    transport::{Error, Payload, Port, Region, Sink, Slice, Source, Span},
};

/// A cache's memory, as a lane registers it.
pub(super) fn regions(cache: &Cache) -> Result<Vec<Region>, Error> {
    let memory = cache.memory();
    let file = memory.file().map(|file| file.try_clone_to_owned()).transpose()?.map(Arc::new);
    let region = |segment: &pool::Segment| {
        let mut region = Region::host(Span { address: segment.address, len: segment.len });
        region.file = file.clone();
        region.cuda_device = if let Device::Cuda(ordinal) = memory.device() { Some(ordinal) } else { None };
        region
    };
    Ok(memory.segments().iter().map(region).collect())
}

pub(super) struct PeerPort {
    pub(super) core: Arc<Core>,
    pub(super) contact: Arc<Contact>,
    pub(super) rail: RailId,
    /// The bytes that coding has saved, for a pacer to give back.
    pub(super) saved: Arc<AtomicUsize>,
    pub(super) traffic: Arc<Traffic>,
    pub(super) failures: mpsc::UnboundedSender<(RailId, Error)>,
}

impl PeerPort {
    /// This side's bytes of a patch, in the order that both sides derive from the two caches' shapes.
    fn payload<const SINK: bool>(&self, access: Access, patch: Patch) -> Result<Payload<SINK>, pool::Error> {
        let cache = &self.core.cache;
        let terms = &self.contact.terms;
        let role = if SINK { Role::Receiver } else { Role::Sender };
        let tracks = if SINK { &terms.incoming } else { &terms.outgoing }.tracks_of(&patch);
        let mut spans = Vec::new();
        if let Some((pool, theirs)) = cache.pool().zip(terms.between_pools.as_ref()) {
            spans = spans_in_pool(pool, theirs, role, &access, tracks, patch.steps)?;
        } else {
            for track in tracks {
                // Each track starts a span of its own, since the next may lie in another region.
                let first = spans.len();
                track.visit(role, cache, &access.tables, patch.steps.clone(), |run| {
                    append(&mut spans, first, Span { address: run.address, len: run.len });
                });
            }
        }
        // SAFETY: the spans lie in the hand-off's pages, which its loan keeps until the gate's value is dropped. A
        // receiver gave up its only handle to them, and a sender released these tokens as final.
        Ok(unsafe { Payload::new(spans, access.gate) }.with_large(access.large))
    }
}

/// A pool's layers are all alike, so one is mapped and the others follow from it.
fn spans_in_pool(
    pool: &Pool,
    theirs: &Layout,
    role: Role,
    access: &Access,
    tracks: &[Track],
    tokens: Range<usize>,
) -> Result<Vec<Span>, pool::Error> {
    let ours = pool.side(&access.tables[0].pages);
    let theirs = Side::remote(theirs);
    let [source, destination] = if role == Role::Sender { [ours, theirs] } else { [theirs, ours] };
    let heads = tracks.first().map(|track| track.heads.clone()).unwrap_or_default();
    let mut offsets = Vec::new();
    map_runs(source, destination, &Selection { heads, tokens }, |run| {
        let address = if role == Role::Sender { run.source } else { run.destination };
        append(&mut offsets, 0, Span { address, len: run.len });
    })?;
    let mut spans = Vec::with_capacity(offsets.len() * tracks.len());
    for layer in tracks.iter().map(|track| track.end(role).layer) {
        spans.extend(offsets.iter().map(|run| Span { address: pool.address(layer, run.address), len: run.len }));
    }
    Ok(spans)
}

/// Adds a span, as more of the last one if it follows that and that is not among the first `kept`.
fn append(spans: &mut Vec<Span>, kept: usize, span: Span) {
    match spans[kept..].last_mut() {
        Some(last) if last.address + last.len == span.address => last.len += span.len,
        _ => spans.push(span),
    }
}

impl Port for PeerPort {
    fn source(&self, slice: Slice) -> Option<Source> {
        let label = Label::from_tag(&slice.tag);
        let (access, codec) = self.core.with(|machine, _| {
            machine.source(self.contact.id, self.rail, &label).map(|(loan, codec)| (loan.access(), codec))
        })?;
        Some(self.payload(access, label.patch).ok()?.with_codec(codec))
    }

    fn coded(&self, slice: Slice, bytes: usize) {
        self.saved.fetch_add(slice.len.saturating_sub(bytes), Relaxed);
        self.core.with(|machine, _| machine.coded(self.contact.id, self.rail, &Label::from_tag(&slice.tag), bytes));
    }

    fn sink(&self, slice: Slice) -> Result<Sink, Error> {
        let label = Label::from_tag(&slice.tag);
        let access = self.core.with(|machine, _| {
            machine.sink(self.contact.id, &label, slice.len).map(|loan| loan.map(|loan| loan.access()))
        })?;
        match access {
            Some(access) => self.payload(access, label.patch).map_err(|error| Error::Protocol(error.to_string())),
            None => Ok(Sink::closed(slice.len)),
        }
    }

    fn landed(&self, slice: Slice) -> bool {
        self.traffic.received.fetch_add(slice.len as u64, Relaxed);
        self.core.with(|machine, _| machine.landed(self.contact.id, &Label::from_tag(&slice.tag)))
    }

    fn delivered(&self, slice: Slice, kept: bool) {
        if kept {
            self.traffic.sent.fetch_add(slice.len as u64, Relaxed);
        }
        self.core.with(|machine, now| machine.delivered(self.contact.id, self.rail, slice, kept, now));
    }

    fn failed(&self, error: Error) {
        // Nobody listens once the session has ended.
        let _ = self.failures.send((self.rail, error));
    }
}

impl Drop for PeerPort {
    fn drop(&mut self) {
        self.core.with(|machine, _| machine.rail_cleared(self.contact.id, self.rail));
    }
}
