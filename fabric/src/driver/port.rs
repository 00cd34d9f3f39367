//! Answers a lane's questions: where a slice's bytes are, and what to do once they have moved.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    Connection, Core,
    loan::{Access, Place},
    rail_table::Traffic,
    region_table::RegionSet,
};
use crate::{
    Cache, Coding, Layout, Pool, Table,
    pool::{self, Role, Selection, Side, Track, map_runs},
    protocol::{Extent, Label, Message, RailId},
    transport::{Codec, Error, Payload, Port, Sink, Slice, Source, Span},
};

pub(super) struct RailPort {
    pub(super) core: Arc<Core>,
    pub(super) connection: Arc<Connection>,
    pub(super) rail: RailId,
    pub(super) coding: Coding,
    /// The bytes that coding has saved, for a pacer to give back.
    pub(super) saved: Arc<AtomicUsize>,
    pub(super) traffic: Arc<Traffic>,
    pub(super) failures: mpsc::UnboundedSender<(RailId, Error)>,
    /// The memory that the lane was opened with, unless it reaches any.
    pub(super) regions: Mutex<Option<Arc<RegionSet>>>,
}

impl RailPort {
    /// Takes the current set in place of an equal one. Returns false if the lane has other memory.
    pub(super) fn follow(&self, current: &Arc<RegionSet>) -> bool {
        let mut regions = self.regions.lock();
        let is_current = regions.as_ref().is_none_or(|regions| regions.has_same_memory(current));
        regions.iter_mut().filter(|_| is_current).for_each(|regions| *regions = current.clone());
        is_current
    }

    fn payload<const SINK: bool>(&self, access: Access, extent: &Extent) -> Result<Payload<SINK>, pool::Error> {
        let role = if SINK { Role::Receiver } else { Role::Sender };
        let spans = match &*access.place {
            Place::Pages { cache, tables } => self.spans_in_cache(cache, &tables.read(), role, extent)?,
            Place::Ranges(ranges) => ranges.cut(&extent.steps),
        };
        // SAFETY: the spans lie in the hand-off's memory, which its loan keeps until the gate's value is dropped. A
        // receiver gave up its only handle to them, and a sender released these tokens as final. For a batch, whoever
        // registered the regions vouches for that.
        Ok(unsafe { Payload::new(spans, access.gate) }.with_large(access.large))
    }

    /// This side's bytes of an extent, in the order that both sides derive from the two caches' shapes.
    fn spans_in_cache(
        &self,
        cache: &Cache,
        tables: &[Table],
        role: Role,
        extent: &Extent,
    ) -> Result<Vec<Span>, pool::Error> {
        let terms = &self.connection.terms;
        let tracks = if role == Role::Receiver { &terms.incoming } else { &terms.outgoing }.tracks_of(extent);
        if let Some((pool, theirs)) = cache.pool().zip(terms.between_pools.as_ref()) {
            return spans_in_pool(pool, theirs, role, &tables[0], tracks, extent.steps.clone());
        }
        let mut spans = Vec::new();
        for track in tracks {
            // Each track starts a span of its own, since the next may lie in another region.
            let first = spans.len();
            track.visit(role, cache, tables, extent.steps.clone(), |run| {
                append(&mut spans, first, Span { address: run.address, len: run.len });
            });
        }
        Ok(spans)
    }

    /// Whether this side would itself send all of it rounded.
    fn takes_rounded(&self, access: &Access, extent: &Extent) -> bool {
        let mut tracks = self.connection.terms.incoming.tracks_of(extent).iter();
        matches!(*access.place, Place::Pages { .. })
            && tracks.all(|track| matches!(self.coding.codec(track), Some(Codec::Fp8(_))))
    }
}

/// A pool's layers are all alike, so one is mapped and the others follow from it.
fn spans_in_pool(
    pool: &Pool,
    theirs: &Layout,
    role: Role,
    table: &Table,
    tracks: &[Track],
    tokens: Range<usize>,
) -> Result<Vec<Span>, pool::Error> {
    let ours = pool.side(&table.pages);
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

impl Port for RailPort {
    fn source(&self, slice: Slice) -> Option<Source> {
        let label = Label::from_tag(&slice.tag);
        let (access, codec) = self.core.with(|machine, _| {
            let (loan, codec) = machine.sends.source(self.connection.id, self.rail, &label)?;
            // Any peer may take an offer, even one whose lane does not reach the offer's memory.
            let is_reachable = !loan.uses_added_memory() || self.connection.check_knows_regions().is_ok();
            is_reachable.then(|| (loan.access(), codec))
        })?;
        Some(self.payload(access, &label.extent).ok()?.with_codec(codec))
    }

    fn coded(&self, slice: Slice, bytes: usize) {
        self.saved.fetch_add(slice.len.saturating_sub(bytes), Relaxed);
        let label = Label::from_tag(&slice.tag);
        self.core.with(|machine, _| machine.sends.coded(self.connection.id, self.rail, &label, bytes));
    }

    fn sink(&self, slice: Slice) -> Result<Sink, Error> {
        let label = Label::from_tag(&slice.tag);
        let wanted = self.core.with(|machine, _| {
            let wanted = machine.receives.sink(self.connection.id, &label, slice.len)?;
            Ok::<_, Error>(wanted.map(|(loan, deadline)| (loan.access(), deadline)))
        })?;
        let Some((access, deadline)) = wanted else { return Ok(Sink::closed(slice.len)) };
        let takes_rounded = self.takes_rounded(&access, &label.extent);
        let sink = self.payload(access, &label.extent).map_err(|error| Error::Protocol(error.to_string()))?;
        Ok(sink.with_deadline(deadline).with_rounding(takes_rounded))
    }

    fn landed(&self, slice: Slice) -> bool {
        self.traffic.received.fetch_add(slice.len as u64, Relaxed);
        self.core.with(|machine, _| machine.receives.landed(self.connection.id, &Label::from_tag(&slice.tag)))
    }

    fn delivered(&self, slice: Slice, kept: bool) {
        if kept {
            self.traffic.sent.fetch_add(slice.len as u64, Relaxed);
        }
        self.core.with(|machine, now| machine.sends.delivered(self.connection.id, self.rail, slice, kept, now));
    }

    fn hear(&self, message: &[u8]) {
        if let Ok(commit @ Message::CommitGroups { .. }) = postcard::from_bytes(message) {
            // If it is wrong, so is its copy on the session, which then ends.
            let _ = self.core.with(|machine, now| machine.on_message(self.connection.id, commit, now));
        }
    }

    fn failed(&self, error: Error) {
        // Nobody listens once the session has ended.
        let _ = self.failures.send((self.rail, error));
    }
}

impl Drop for RailPort {
    fn drop(&mut self) {
        self.core.with(|machine, _| machine.sends.rail_cleared(self.connection.id, self.rail));
    }
}
