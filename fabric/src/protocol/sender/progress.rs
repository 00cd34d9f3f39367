//! How far each track of a send that has met its receiver is ready and sent, and the cutting of slices from that.

use std::{ops::Range, sync::Arc, time::Instant};

use crate::{
    SliceTime,
    pool::{Role, Track},
    protocol::{Extent, Released, Wants, terms::Plan},
    transport::Slice,
};

pub(super) struct Progress {
    pub(super) plan: Arc<Plan>,
    pub(super) wants: Wants,
    /// For each track, the steps that are released and not yet sent.
    ready: Vec<Range<usize>>,
    /// No track before this one has anything ready.
    first_ready: usize,
    ready_bytes: usize,
    sent_bytes: usize,
    /// Of all that the sender has pages for so far.
    total_bytes: usize,
}

impl Progress {
    pub(super) fn new(plan: Arc<Plan>, wants: Wants, released: &Released) -> Self {
        let ready = vec![0..0; plan.tracks.len()];
        let mut progress = Self { plan, wants, ready, first_ready: 0, ready_bytes: 0, sent_bytes: 0, total_bytes: 0 };
        progress.count_total(released);
        progress.catch_up(0..progress.ready.len(), released);
        progress
    }

    /// The bytes that are released and not yet sent.
    pub(super) fn ready_bytes(&self) -> usize {
        self.ready_bytes
    }

    pub(super) fn sent_bytes(&self) -> usize {
        self.sent_bytes
    }

    pub(super) fn is_all_released(&self) -> bool {
        self.sent_bytes + self.ready_bytes == self.total_bytes
    }

    /// Call it when the sender's pages have grown.
    pub(super) fn count_total(&mut self, released: &Released) {
        let bytes = |index: usize| self.plan.tracks[index].bytes(&self.steps(index, released));
        self.total_bytes = (0..self.ready.len()).map(bytes).sum();
    }

    /// Takes in a release. Returns whether more is ready.
    pub(super) fn release(&mut self, layer: usize, released: &Released) -> bool {
        let before = self.ready_bytes;
        self.catch_up(self.plan.of_layer(layer), released);
        self.ready_bytes > before
    }

    pub(super) fn slice_time(&self, extent: &Extent, sent: Instant, landed: Instant) -> SliceTime {
        let tracks = self.plan.tracks_of(extent);
        let layer = |track: &Track| track.end(Role::Sender).layer;
        let layers = tracks.first().map_or(0, layer)..tracks.last().map_or(0, |track| layer(track) + 1);
        let tokens = tracks.first().map(|track| track.tokens(&extent.steps)).unwrap_or_default();
        SliceTime { layers, tokens, sent, landed }
    }

    /// All the steps of a track that move.
    fn steps(&self, index: usize, released: &Released) -> Range<usize> {
        let tokens = self.wants.moving(&self.plan, index, released.held());
        self.plan.tracks[index].steps(&tokens.unwrap_or_default())
    }

    fn catch_up(&mut self, tracks: Range<usize>, released: &Released) {
        self.first_ready = self.first_ready.min(tracks.start);
        for index in tracks {
            let steps = self.steps(index, released);
            let track = &self.plan.tracks[index];
            let mark = released.mark(track.end(Role::Sender).layer);
            let end = if mark.closed { steps.end } else { steps.end.min(track.steps_before(mark.end)) };
            let ready = &mut self.ready[index];
            let added = ready.end.max(steps.start)..end;
            if !added.is_empty() {
                *ready = ready.start.max(steps.start)..end;
                self.ready_bytes += track.bytes(&added);
            }
        }
    }

    /// Takes about `most` ready bytes, and at least one step: a part of one track, or several whole ones.
    pub(super) fn cut(&mut self, most: usize) -> Option<(Extent, usize)> {
        self.first_ready += self.ready[self.first_ready..].iter().position(|steps| !steps.is_empty())?;
        let first = self.first_ready;
        let most = most.min(Slice::MAX_BYTES);
        let mut steps = self.ready[first].clone();
        let whole = self.count_whole(first, most);
        if whole == 0 {
            steps.end = end_of_part(&self.plan.tracks[first], &steps, most);
        }
        let tracks = first..first + whole.max(1);
        let bytes = self.plan.tracks[tracks.clone()].iter().map(|track| track.bytes(&steps)).sum();
        self.ready[tracks.clone()].iter_mut().for_each(|ready| ready.start = steps.end);
        self.ready_bytes -= bytes;
        self.sent_bytes += bytes;
        Some((Extent { tracks: self.plan.first + tracks.start..self.plan.first + tracks.end, steps }, bytes))
    }

    /// How many tracks from `first` on fit one slice whole. They have the same steps ready, and take the same codec.
    fn count_whole(&self, first: usize, most: usize) -> usize {
        let leader = &self.plan.tracks[first];
        let steps = &self.ready[first];
        let mut bytes = 0;
        let mut runs = 0;
        let fits = |(track, ready): &(&Track, &Range<usize>)| {
            bytes += track.bytes(steps);
            runs += track.step_runs * steps.len();
            let alike = *ready == steps && track.dtype == leader.dtype && track.is_kv == leader.is_kv;
            alike && bytes <= most && runs <= Slice::MAX_SPANS
        };
        self.plan.tracks[first..].iter().zip(&self.ready[first..]).take_while(fits).count()
    }
}

/// Where to cut a track that does not fit one slice: at a page's edge if possible.
fn end_of_part(track: &Track, steps: &Range<usize>, most_bytes: usize) -> usize {
    let most =
        (most_bytes / track.step_bytes).min(Slice::MAX_SPANS.checked_div(track.step_runs).unwrap_or(usize::MAX)).max(1);
    // Equal parts, so that no crumb is left for a slice of its own.
    let end = steps.start + steps.len().div_ceil(steps.len().div_ceil(most));
    let edges = [end.next_multiple_of(track.batch), end - end % track.batch];
    edges.into_iter().find(|&edge| edge > steps.start && edge <= steps.end.min(steps.start + most)).unwrap_or(end)
}
