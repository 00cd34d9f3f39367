//! A peer's rails: which takes the next slice, and how fast they are together.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Switch, flow::Flow};
use crate::transport::Capacity;

/// One life of one rail, numbered by the dialer. A rail that is taken back gets a new one.
pub(crate) type RailId = u32;

/// How much later a rail's finish counts for each step of its distance from the memory.
const DISTANCE_COST: f64 = 0.25;
/// The most bytes by which rails are compared.
const PROBE_BYTES: usize = 1 << 20;

pub(crate) struct RailSpec {
    pub(crate) id: RailId,
    pub(crate) name: Arc<str>,
    pub(crate) capacity: Capacity,
    pub(crate) round_trip: Duration,
    /// It is used only while no other rail is up.
    pub(crate) standby: bool,
    pub(crate) switch: Switch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Up,
    /// Waiting for the peer to clear it. If the peer's end had closed, the peer may be dead, and this says since when.
    Down {
        unanswered: Option<Instant>,
    },
}

pub(super) struct Rail {
    pub(super) spec: RailSpec,
    pub(super) flow: Flow,
    pub(super) state: State,
}

#[derive(Default)]
pub(super) struct Rails {
    pub(super) all: Vec<Rail>,
    /// A rail that the peer gave up before this side had added it.
    pub(super) given_up_early: Option<RailId>,
}

impl Rails {
    pub(super) fn get(&mut self, id: RailId) -> Option<&mut Rail> {
        self.all.iter_mut().find(|rail| rail.spec.id == id)
    }

    pub(super) fn up(&self) -> impl Iterator<Item = &Rail> + Clone {
        self.all.iter().filter(|rail| rail.state == State::Up)
    }

    fn in_use(&self) -> impl Iterator<Item = &Rail> + Clone {
        let standby = self.up().all(|rail| rail.spec.standby);
        self.up().filter(move |rail| rail.spec.standby == standby)
    }

    /// See [`Flow::worthwhile`].
    pub(super) fn worthwhile(&self) -> usize {
        self.in_use().map(|rail| rail.flow.worthwhile()).min().unwrap_or(0)
    }

    /// The rail that would finish the next slice of `ready` bytes first, and that slice's size. It gives none if waiting
    /// for a rail that is full now is faster.
    pub(super) fn choose(&self, ready: usize, overtakes: bool) -> Option<(RailId, usize)> {
        let finish = |rail: &Rail, bytes| {
            seconds([rail].into_iter(), bytes) * (1.0 + DISTANCE_COST * f64::from(rail.spec.capacity.distance))
        };
        let free = self.in_use().filter(|rail| rail.flow.has_room(overtakes));
        let probe = ready.min(PROBE_BYTES);
        let best = free.min_by(|a, b| finish(a, probe).total_cmp(&finish(b, probe)))?;
        let share = ready as f64 * best.flow.rate() / self.in_use().map(|rail| rail.flow.rate()).sum::<f64>();
        let size = best.flow.slice_bytes((share.round() as usize).max(ready.min(best.flow.worthwhile())));
        let full = self.in_use().filter(|rail| !rail.flow.has_room(overtakes));
        (seconds([best].into_iter(), size) <= seconds(full, ready)).then_some((best.spec.id, size))
    }

    pub(super) fn handoff_ended(&mut self) {
        self.all.iter_mut().for_each(|rail| rail.flow.handoff_ended());
    }

    /// How long `bytes` would take behind what is in flight. A rail that has gone quiet is at least that slow.
    pub(super) fn estimate(&self, bytes: usize, now: Instant) -> Duration {
        let ahead = seconds(self.in_use(), 0);
        let quiet = self.in_use().map(|rail| rail.flow.quiet(now).as_secs_f64()).fold(0.0, f64::max);
        let delay = self.in_use().map(|rail| rail.flow.delay()).reduce(f64::min).unwrap_or(0.0);
        Duration::try_from_secs_f64(seconds(self.in_use(), bytes) + delay.max(quiet - ahead)).unwrap_or(Duration::MAX)
    }
}

/// How long these rails together need for what they have in flight, and `bytes` more. With no rail, it is for ever.
fn seconds<'a>(rails: impl Iterator<Item = &'a Rail>, bytes: usize) -> f64 {
    let mut latency = f64::INFINITY;
    let mut bytes = bytes as f64;
    let mut rate = f64::MIN_POSITIVE;
    for Rail { flow, .. } in rails {
        latency = latency.min(flow.latency());
        bytes += flow.in_flight() as f64;
        rate += flow.rate();
    }
    latency + bytes / rate
}
