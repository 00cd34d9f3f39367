//! What a rail has been measured to do, and from that, how much to keep in flight and how large to cut slices.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::transport::Capacity;

/// The time over which a measurement loses 63% of its weight: busy time, and idle spells past this length. It also
/// loses half with each hand-off.
const MEMORY: f64 = 0.25;
/// What is kept in flight beyond the round trips, in seconds. It covers a late wake-up, and is about the longest that
/// an urgent hand-off waits behind others.
const SLACK: f64 = 1e-3;
/// The slack of a rail with several streams, for a while after one hand-off has overtaken another. It halves the next
/// one's wait, and costs a fifth of the rate on busy cores. A single stream would lose a third even on idle ones.
const HURRIED_SLACK: f64 = 300e-6;
const HURRY_FOR: Duration = Duration::from_secs(1);
/// It bounds the memory that a lane which buffers can take.
const MAX_WINDOW: usize = 16 << 20;
/// A slice that takes less than this many seconds costs more in wake-ups than a second stream saves: 2 MiB over `shm`
/// takes 100 µs whole, and 200 µs in two halves.
const SHORTEST_SLICE: f64 = 150e-6;
const SMALLEST_SLICE: usize = 16 << 10;
/// Until this much has crossed since the rail was idle, the time is all wake-ups, and says nothing of the rate.
const LEAST_MEASURABLE: usize = 64 << 10;
/// A slice that finds the rail idle may wait for cores at both ends. Of this many such slices, the fastest gives the rate.
const STARTS: usize = 8;
/// The weight of the latest such slice in the usual wait.
const DELAY_WEIGHT: f64 = 0.25;

pub(super) struct Flow {
    capacity: Capacity,
    /// The shortest round trip seen, in seconds.
    latency: f64,
    /// What a slice that finds the rail idle usually waits beyond that, in seconds.
    delay: f64,
    /// The seconds for each byte of the last such slices.
    starts: VecDeque<f64>,
    /// Decaying sums of the bytes delivered, and of the seconds that they took.
    bytes: f64,
    seconds: f64,
    in_flight: usize,
    /// The last delivery, or the end of the last idle spell.
    mark: Instant,
    /// What has been delivered since that idle spell.
    spell_bytes: usize,
    hurried_until: Instant,
}

impl Flow {
    pub(super) fn new(mut capacity: Capacity, round_trip: Duration, now: Instant) -> Self {
        capacity.streams = capacity.streams.max(1);
        Self {
            capacity,
            latency: round_trip.as_secs_f64(),
            delay: 0.0,
            starts: VecDeque::new(),
            // The nominal rate counts as one short measurement, which real ones soon outweigh.
            bytes: capacity.nominal_rate.max(1.0) * SHORTEST_SLICE,
            seconds: SHORTEST_SLICE,
            in_flight: 0,
            mark: now,
            spell_bytes: 0,
            hurried_until: now,
        }
    }

    /// Bytes a second.
    pub(super) fn rate(&self) -> f64 {
        self.bytes / self.seconds
    }

    /// Seconds.
    pub(super) fn latency(&self) -> f64 {
        self.latency
    }

    /// Seconds.
    pub(super) fn delay(&self) -> f64 {
        self.delay
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// How long it has had something in flight and landed nothing.
    pub(super) fn quiet(&self, now: Instant) -> Duration {
        if self.in_flight > 0 { now - self.mark } else { Duration::ZERO }
    }

    /// An urgent hand-off has had to wait behind what was in flight.
    pub(super) fn hurry(&mut self, now: Instant) {
        if self.capacity.streams > 1 {
            self.hurried_until = now + HURRY_FOR;
        }
    }

    fn window(&self) -> usize {
        // The third round trip keeps the link busy while a lost packet is sent again.
        let (trips, slack) = if self.mark < self.hurried_until { (2.0, HURRIED_SLACK) } else { (3.0, SLACK) };
        ((self.rate() * (trips * self.latency + slack)) as usize).min(MAX_WINDOW).max(self.capacity.min_window).max(1)
    }

    /// A slice that overtakes others does not wait for them to make room.
    pub(super) fn has_room(&self, overtakes: bool) -> bool {
        self.in_flight < self.window().saturating_mul(if overtakes { 2 } else { 1 })
    }

    /// Fewer bytes than this are worth a slice only if no more are about to follow.
    pub(super) fn worthwhile(&self) -> usize {
        ((self.rate() * SHORTEST_SLICE) as usize).max(SMALLEST_SLICE).min(self.capacity.slice_bytes)
    }

    /// The size of the next slice out of `ready` bytes. Slices shrink towards the end, so the streams finish together.
    pub(super) fn slice_bytes(&self, ready: usize) -> usize {
        let shares = 2 * self.capacity.streams;
        let tail = if self.capacity.streams > 1 { ready / shares } else { ready };
        let size = tail.min(self.window() / shares).max(self.worthwhile());
        if ready < size + self.worthwhile() { ready } else { size }.min(self.capacity.slice_bytes)
    }

    pub(super) fn sent(&mut self, bytes: usize, now: Instant) {
        if self.in_flight == 0 {
            self.fade((1.0 - (now - self.mark).as_secs_f64() / MEMORY).exp());
            self.mark = now;
            self.spell_bytes = 0;
        }
        self.in_flight += bytes;
    }

    /// A slice sent at `sent` is out of flight. One that was not kept may never have crossed, so it measures nothing.
    /// Returns the seconds that it took of the link.
    pub(super) fn delivered(&mut self, bytes: usize, kept: bool, sent: Instant, now: Instant) -> f64 {
        self.in_flight -= bytes;
        let took = (now - std::mem::replace(&mut self.mark, now)).as_secs_f64();
        let is_start = self.spell_bytes == 0;
        self.spell_bytes += bytes;
        if !kept {
            return took;
        }
        self.latency = self.latency.min((now - sent).as_secs_f64());
        let took = if is_start { self.less_the_wait(bytes, took) } else { took };
        if self.spell_bytes >= LEAST_MEASURABLE {
            self.fade((-took / MEMORY).exp());
            self.bytes += bytes as f64;
            self.seconds += took.max(1e-9);
        }
        took
    }

    /// Parts the seconds of a slice that found the rail idle into its wait, which it notes, and its time on the link.
    fn less_the_wait(&mut self, bytes: usize, took: f64) -> f64 {
        let beyond_latency = (took - self.latency).max(took / 2.0);
        let mut on_link = beyond_latency.min(bytes as f64 / self.rate());
        if bytes >= LEAST_MEASURABLE {
            self.starts.truncate(STARTS - 1);
            self.starts.push_front(beyond_latency / bytes as f64);
            on_link = bytes as f64 * self.starts.iter().copied().fold(f64::INFINITY, f64::min);
        }
        self.delay += DELAY_WEIGHT * ((took - self.latency - on_link).max(0.0) - self.delay);
        on_link
    }

    pub(super) fn handoff_ended(&mut self) {
        self.fade(0.5);
    }

    fn fade(&mut self, factor: f64) {
        // The floor keeps both sums from fading to zero.
        let factor = factor.max(1e-6 / self.seconds).min(1.0);
        self.bytes *= factor;
        self.seconds *= factor;
    }
}
