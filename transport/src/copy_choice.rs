//! Which way of copying is fastest for large transfers on this host, by timing the copies themselves.
//!
//! Processors differ too much to settle it beforehand: what gains a quarter on Zen 4 loses half on Zen 3.

use std::time::Instant;

use parking_lot::Mutex;

use crate::copy::Stores;

/// A shorter copy is too brief to time.
const LEAST_TIMED: usize = 256 << 10;
/// Each way is timed for this many copies in a row, of which the median counts.
const TRIAL: usize = 9;
/// The copies from one round of trials to the next.
const ROUND: usize = 2048;

/// The ways of copying, in contest for one kind of copy.
pub(crate) struct Contest(Mutex<Scores>);

impl Contest {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Scores::new()))
    }

    /// Calls `copy` with the way to store `bytes` bytes.
    pub(crate) fn run(&self, bytes: usize, copy: impl FnOnce(Stores)) {
        let ways = Stores::all();
        if bytes < LEAST_TIMED {
            let winner = self.0.lock().winner;
            return copy(ways[winner]);
        }
        let way = self.0.lock().next(ways.len());
        let began = Instant::now();
        copy(ways[way]);
        self.0.lock().record(way, began.elapsed().as_secs_f64() / bytes as f64, ways.len());
    }
}

struct Scores {
    copies: usize,
    winner: usize,
    /// This round's times: the way, and its seconds for each byte.
    times: Vec<(usize, f64)>,
}

impl Scores {
    const fn new() -> Self {
        Self { copies: 0, winner: 0, times: Vec::new() }
    }

    fn next(&mut self, ways: usize) -> usize {
        let trial = self.copies % ROUND / TRIAL;
        if self.copies.is_multiple_of(ROUND) {
            self.times.clear();
        }
        self.copies += 1;
        if trial < ways { trial } else { self.winner }
    }

    fn record(&mut self, way: usize, seconds: f64, ways: usize) {
        if self.times.len() == ways * TRIAL {
            return;
        }
        self.times.push((way, seconds));
        if self.times.len() == ways * TRIAL {
            self.times.sort_by(|a, b| a.1.total_cmp(&b.1));
            let median = |way: usize| self.times.iter().filter(|time| time.0 == way).nth(TRIAL / 2).map(|time| time.1);
            let medians = (0..ways).filter_map(|way| Some((way, median(way)?)));
            self.winner = medians.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(self.winner, |(way, _)| way);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearly_all_copies_go_the_fastest_way_even_when_that_changes_or_a_copy_is_preempted() {
        let mut contest = Scores::new();
        for (seconds, fastest) in [([3.0, 1.0, 2.0], 1), ([3.0, 4.0, 2.0], 2)] {
            let goes_fastest = |copy: &usize| {
                let way = contest.next(3);
                contest.record(way, seconds[way] * if copy.is_multiple_of(7) { 50.0 } else { 1.0 }, 3);
                way == fastest
            };
            assert_eq!((0..ROUND).filter(goes_fastest).count(), ROUND - 2 * TRIAL);
        }
    }
}
