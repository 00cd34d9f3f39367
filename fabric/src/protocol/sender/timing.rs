//! The moments of one hand-off, from which its report is made.

use std::{
    mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Report, SliceTime,
    report::{MAX_SLICE_TIMES, span_of},
};

#[derive(Clone)]
pub(super) struct Timing {
    first_release: Option<Instant>,
    last_release: Instant,
    first_sent: Option<Instant>,
    /// The latest slice's departure, or the hand-off's start.
    pub(super) last_sent: Instant,
    last_landed: Instant,
    pub(super) in_flight: usize,
    busy_since: Instant,
    wire: Duration,
    slices: Vec<SliceTime>,
    rails: Vec<(Arc<str>, usize)>,
    pub(super) rerouted: usize,
    pub(super) wire_bytes: usize,
}

impl Timing {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            first_release: None,
            last_release: now,
            first_sent: None,
            last_sent: now,
            last_landed: now,
            in_flight: 0,
            busy_since: now,
            wire: Duration::ZERO,
            slices: Vec::new(),
            rails: Vec::new(),
            rerouted: 0,
            wire_bytes: 0,
        }
    }

    pub(super) fn released(&mut self, now: Instant) {
        self.first_release.get_or_insert(now);
        self.last_release = now;
    }

    pub(super) fn sent(&mut self, now: Instant) {
        self.first_sent.get_or_insert(now);
        self.last_sent = now;
        if self.in_flight == 0 {
            self.busy_since = now;
        }
        self.in_flight += 1;
    }

    pub(super) fn landed(&mut self, slice: SliceTime, rail: &Arc<str>, len: usize) {
        let now = slice.landed;
        match self.rails.iter_mut().find(|(name, _)| name == rail) {
            Some((_, bytes)) => *bytes += len,
            None => self.rails.push((rail.clone(), len)),
        }
        self.last_landed = now;
        self.in_flight -= 1;
        if self.in_flight == 0 {
            self.wire += now - self.busy_since;
        }
        if self.slices.len() < MAX_SLICE_TIMES {
            self.slices.push(slice);
        }
    }

    pub(super) fn report(&mut self, lane: Arc<str>, groups: Vec<Option<Range<usize>>>, bytes: usize) -> Report {
        let queued = self.first_sent.zip(self.first_release).map_or(Duration::ZERO, |(sent, released)| sent - released);
        let exposed = self.last_landed - self.last_release;
        let Self { wire, rerouted, wire_bytes, .. } = *self;
        Report {
            lane,
            tokens: span_of(&groups),
            groups,
            bytes,
            wire_bytes,
            queued,
            wire,
            exposed,
            rails: mem::take(&mut self.rails),
            rerouted,
            slices: mem::take(&mut self.slices),
        }
    }
}
