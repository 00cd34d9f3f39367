//! One simulated hand-off: when each of its layers is ready to leave, and when it has left.

use std::ops::Range;

use kvfabric_scheduler::Seconds;

use super::Mode;
use crate::cluster::messages::Layers;

/// A layer's K and V exist this far into its compute, after their projection.
const WRITTEN_AT: f64 = 0.1;

/// The two workers of a hand-off.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pair {
    pub(super) sender: usize,
    pub(super) receiver: usize,
}

/// What is the same for all hand-offs between two workers.
#[derive(Clone, Copy)]
pub(super) struct Wire {
    pub(super) mode: Mode,
    pub(super) layers: usize,
    /// What the link needs for one token's KV in all layers.
    pub(super) per_token: Seconds,
}

/// A step of its prefill.
#[derive(Clone, Copy)]
pub(super) struct PrefillStep {
    pub(super) start: Seconds,
    pub(super) end: Seconds,
    /// One past its last token.
    pub(super) until: usize,
}

/// Tokens that the receiver lacks, whose layers are ready at even intervals.
#[derive(Clone, Copy)]
struct Release {
    first_ready: Seconds,
    interval: Seconds,
    /// What the link needs for each layer.
    per_layer: Seconds,
}

impl Release {
    fn ready(&self, layer: usize) -> Seconds {
        self.first_ready + layer as f64 * self.interval
    }
}

/// Layers that had the link to themselves from `since` on.
struct Burst {
    release: Release,
    layers: Range<usize>,
    since: Seconds,
}

/// When the receiver had pages, and the first token that has not been released to it.
#[derive(Clone, Copy)]
struct Room {
    since: Seconds,
    next_token: usize,
}

pub(super) struct Handoff {
    pub(super) pair: Pair,
    wire: Wire,
    prompt: usize,
    room: Option<Room>,
    steps: Vec<PrefillStep>,
    /// How many of the steps have been made into releases.
    released_steps: usize,
    releases: Vec<Release>,
    /// Of all the releases' layers, in order.
    sent_layers: usize,
    bursts: Vec<Burst>,
}

impl Handoff {
    pub(super) fn new(pair: Pair, wire: Wire, prompt: usize) -> Self {
        Self {
            pair,
            wire,
            prompt,
            room: None,
            steps: Vec::new(),
            released_steps: 0,
            releases: Vec::new(),
            sent_layers: 0,
            bursts: Vec::new(),
        }
    }

    pub(super) fn add_step(&mut self, step: PrefillStep) {
        self.steps.push(step);
    }

    pub(super) fn give_room(&mut self, cached: usize, now: Seconds) {
        self.room = Some(Room { since: now, next_token: cached });
    }

    /// Releases what the steps so far allow, and gives the time that the link will need for that.
    pub(super) fn release(&mut self) -> Seconds {
        let prefill_end = self.prefill_end();
        let Some(room) = &mut self.room else { return 0.0 };
        let first = match self.wire.mode {
            Mode::Layerwise => self.released_steps,
            Mode::Bulk if prefill_end.is_some() => self.released_steps.max(self.steps.len() - 1),
            Mode::Bulk => return 0.0,
        };
        let mut total = 0.0;
        for step in &self.steps[first..] {
            let time = step.until.saturating_sub(room.next_token) as f64 * self.wire.per_token;
            let per_layer = time / self.wire.layers as f64;
            let interval = (step.end - step.start) / self.wire.layers as f64;
            self.releases.push(match self.wire.mode {
                Mode::Layerwise => Release { first_ready: step.start + WRITTEN_AT * interval, interval, per_layer },
                Mode::Bulk => Release { first_ready: step.end, interval: 0.0, per_layer },
            });
            room.next_token = room.next_token.max(step.until);
            total += time;
        }
        self.released_steps = self.steps.len();
        total
    }

    /// When the next layer is ready, if one is released and not sent.
    pub(super) fn next_ready(&self) -> Option<Seconds> {
        self.next_layer().map(|(release, layer)| release.ready(layer))
    }

    /// When to [`send`](Self::send) next. On a link that is faster than prefill, that need not be for each layer, since
    /// sending makes up for the time in which the link was idle. It is early enough for the last to leave on time anyway.
    pub(super) fn next_look(&self) -> Option<Seconds> {
        let (release, layer) = self.next_layer()?;
        let later_layers = self.wire.layers - 1 - layer;
        let slack = later_layers as f64 * (release.interval - release.per_layer).max(0.0);
        Some(release.ready(layer) + slack / 2.0)
    }

    /// Sends each layer of one release that is ready by `now`, or by the time that the one before it has left. The link
    /// has been idle since `idle_since`. Gives the time when it is idle again, and how long it is busy.
    pub(super) fn send(&mut self, idle_since: Seconds, now: Seconds) -> (Seconds, Seconds) {
        let (Some((release, first)), Some(room)) = (self.next_layer(), self.room) else { return (idle_since, 0.0) };
        let since = idle_since.max(room.since);
        let mut idle = since;
        let mut layer = first;
        while layer < self.wire.layers && release.ready(layer) <= now.max(idle) {
            idle = idle.max(release.ready(layer)) + release.per_layer;
            layer += 1;
        }
        self.sent_layers += layer - first;
        self.bursts.push(Burst { release, layers: first..layer, since });
        (idle, (layer - first) as f64 * release.per_layer)
    }

    pub(super) fn start(&self) -> Option<Seconds> {
        self.steps.first().map(|step| step.start)
    }

    /// It is known once the last step has begun.
    pub(super) fn prefill_end(&self) -> Option<Seconds> {
        self.steps.last().filter(|step| step.until == self.prompt).map(|step| step.end)
    }

    pub(super) fn room_since(&self) -> Option<Seconds> {
        self.room.map(|room| room.since)
    }

    pub(super) fn timeline(&self) -> Layers {
        let start = self.start().unwrap_or_default();
        let span =
            |layer: usize, from: Seconds, until: Seconds| (layer as u16, 1e3 * (from - start), 1e3 * (until - start));
        let mut timeline = Layers::default();
        for step in &self.steps {
            let interval = (step.end - step.start) / self.wire.layers as f64;
            for layer in 0..self.wire.layers {
                let from = step.start + layer as f64 * interval;
                timeline.compute.push(span(layer, from, from + interval));
            }
        }
        for burst in &self.bursts {
            let mut idle = burst.since;
            for layer in burst.layers.clone() {
                let leaves = idle.max(burst.release.ready(layer));
                idle = leaves + burst.release.per_layer;
                timeline.transfer.push(span(layer, leaves, idle));
            }
        }
        timeline.shortened()
    }

    fn next_layer(&self) -> Option<(Release, usize)> {
        let release = self.releases.get(self.sent_layers / self.wire.layers)?;
        Some((*release, self.sent_layers % self.wire.layers))
    }
}
