//! When a thread that copies a large transfer offers its core to others.
//!
//! The kernel lets a busy thread run until its next tick, up to 4 ms. On a host with no idle core, each thread that a
//! small hand-off wakes would wait that long. But a yield to a thread that computes loses the core for as long, so those
//! yields are rationed.

use std::time::{Duration, Instant};

/// Threads yield only for this long after a small hand-off. Among themselves it costs them a tenth of their rate.
const SMALL_ONES_LAST: Duration = Duration::from_millis(50);
/// A yield that takes longer went to a thread that computes.
const BRIEF: Duration = Duration::from_millis(1);
/// One part of the time in this many may go to such yields.
const RATION: u32 = 20;
/// How much of the ration may be drawn ahead.
const CREDIT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Courtesy {
    last_small: Option<Instant>,
    /// When the long yields so far will have been earned.
    earned_at: Option<Instant>,
}

impl Courtesy {
    /// Whether to yield before some bytes of a large or a small transfer.
    pub(super) fn should_yield(&mut self, large: bool, now: Instant) -> bool {
        if !large {
            self.last_small = Some(now);
        }
        let has_credit = self.earned_at.is_none_or(|earned_at| earned_at - now < CREDIT);
        large && has_credit && self.last_small.is_some_and(|last| now - last < SMALL_ONES_LAST)
    }

    pub(super) fn yielded(&mut self, began: Instant, now: Instant) {
        if now - began > BRIEF {
            self.earned_at = Some(self.earned_at.unwrap_or(began).max(began) + (now - began) * RATION);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Over ten seconds of steps of 0.1 ms: the share of steps with a yield, and the share of the time that those took.
    fn shares(with_small_ones: bool, yield_takes: Duration) -> (f64, f64) {
        let start = Instant::now();
        let mut courtesy = Courtesy::default();
        let mut now = start;
        let mut steps = 0.0;
        let mut yields = 0.0;
        while now - start < Duration::from_secs(10) {
            assert!(!(with_small_ones && courtesy.should_yield(false, now)));
            if courtesy.should_yield(true, now) {
                courtesy.yielded(now, now + yield_takes);
                now += yield_takes;
                yields += 1.0;
            }
            now += Duration::from_micros(100);
            steps += 1.0;
        }
        (yields / steps, yields * yield_takes.as_secs_f64() / 10.0)
    }

    #[test]
    fn a_large_transfer_yields_to_small_ones_and_loses_little_to_compute() {
        assert_eq!(shares(false, Duration::from_micros(50)).0, 0.0);
        assert_eq!(shares(true, Duration::from_micros(50)).0, 1.0);
        assert!((0.04..0.06).contains(&shares(true, Duration::from_millis(4)).1));
    }
}
