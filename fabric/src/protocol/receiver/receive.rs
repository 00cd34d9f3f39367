//! One receive, and what has landed of it.

use std::{ops::Range, sync::Arc, time::Instant};

use crate::{
    HandoffId,
    pool::Role,
    protocol::{Extent, Owner, PeerId, Wants, terms::Plan},
};

pub(super) struct Receive<R> {
    pub(super) owner: Owner<R>,
    pub(super) id: HandoffId,
    pub(super) peer: PeerId,
    pub(super) plan: Arc<Plan>,
    pub(super) wants: Wants,
    pub(super) deadline: Instant,
    /// For each track.
    landed: Vec<Coverage>,
}

impl<R> Receive<R> {
    pub(super) fn new(
        owner: Owner<R>,
        id: HandoffId,
        peer: PeerId,
        plan: Arc<Plan>,
        wants: Wants,
        deadline: Instant,
    ) -> Self {
        let landed = vec![Coverage::default(); plan.tracks.len()];
        Self { owner, id, peer, plan, wants, deadline, landed }
    }

    pub(super) fn waiting_for(&self) -> &'static str {
        let has_nothing = self.landed.iter().all(|coverage| coverage.is_exactly(&(0..0)));
        if has_nothing { "the sender's first slice" } else { "the sender to finish" }
    }

    /// Whether a slice of `len` bytes fits an extent that was asked for.
    pub(super) fn asked_for(&self, extent: &Extent, len: usize) -> bool {
        let asked_of = |track: usize| {
            let asked = self.wants.ask(&self.plan, track).map(|ask| self.plan.tracks[track].steps(&ask.tokens));
            asked.is_some_and(|asked| asked.start <= extent.steps.start && extent.steps.end <= asked.end)
        };
        self.plan.places(extent).is_some_and(|mut tracks| tracks.all(asked_of)) && self.plan.bytes(extent) == Some(len)
    }

    /// A slice lands twice if its first answer was lost with its rail.
    pub(super) fn land(&mut self, extent: &Extent) {
        let tracks = self.plan.places(extent).unwrap_or_default();
        self.landed[tracks].iter_mut().for_each(|coverage| coverage.add(extent.steps.clone()));
    }

    /// The bytes that have landed, if they are exactly what a sender that held these positions had to send.
    pub(super) fn bytes_if_whole(&self, held: &[Range<usize>]) -> Option<usize> {
        let possible = |tokens: &Range<usize>| u32::try_from(tokens.start).is_ok();
        if held.len() != self.plan.groups(Role::Sender) || !held.iter().all(possible) {
            return None;
        }
        let bytes = |(index, coverage): (usize, &Coverage)| {
            let track = &self.plan.tracks[index];
            let steps = track.steps(&self.wants.moving(&self.plan, index, held).unwrap_or_default());
            coverage.is_exactly(&steps).then(|| track.bytes(&steps))
        };
        self.landed.iter().enumerate().map(bytes).sum()
    }
}

/// The steps that have landed, as ranges in order that neither overlap nor touch.
#[derive(Clone, Default)]
struct Coverage(Vec<Range<usize>>);

impl Coverage {
    fn add(&mut self, mut steps: Range<usize>) {
        let first = self.0.partition_point(|known| known.end < steps.start);
        let end = self.0.partition_point(|known| known.start <= steps.end).max(first);
        for known in &self.0[first..end] {
            steps = steps.start.min(known.start)..steps.end.max(known.end);
        }
        self.0.splice(first..end, (!steps.is_empty()).then_some(steps));
    }

    fn is_exactly(&self, steps: &Range<usize>) -> bool {
        if steps.is_empty() { self.0.is_empty() } else { self.0 == std::slice::from_ref(steps) }
    }
}
