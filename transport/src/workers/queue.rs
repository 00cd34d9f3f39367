//! Earliest deadline first, without starving the rest.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// When work must be done. None goes first, and is for brief work such as reading a header.
pub(crate) type Due = Option<Instant>;

/// An item that has waited this long may go out of turn, so that its peer does not take the rail for dead.
const PATIENCE: Duration = Duration::from_millis(20);
/// At most one turn in this many goes to such an item.
const OUT_OF_TURN: u64 = 8;

pub(crate) struct DeadlineQueue<T> {
    /// The second part of the key counts arrivals.
    by_deadline: BTreeMap<(Due, u64), T>,
    by_arrival: BTreeMap<u64, (Due, Instant)>,
    arrivals: u64,
    turns: u64,
}

impl<T> Default for DeadlineQueue<T> {
    fn default() -> Self {
        Self { by_deadline: BTreeMap::new(), by_arrival: BTreeMap::new(), arrivals: 0, turns: 0 }
    }
}

impl<T> DeadlineQueue<T> {
    pub(crate) fn push(&mut self, due: Due, item: T) {
        self.push_at(due, item, Instant::now());
    }

    pub(crate) fn pop(&mut self) -> Option<(Due, T)> {
        self.pop_at(Instant::now)
    }

    pub(crate) fn earliest(&self) -> Option<Due> {
        self.by_deadline.first_key_value().map(|(&(due, _), _)| due)
    }

    pub(crate) fn len(&self) -> usize {
        self.by_deadline.len()
    }

    fn push_at(&mut self, due: Due, item: T, now: Instant) {
        self.arrivals += 1;
        self.by_deadline.insert((due, self.arrivals), item);
        self.by_arrival.insert(self.arrivals, (due, now));
    }

    fn pop_at(&mut self, now: impl FnOnce() -> Instant) -> Option<(Due, T)> {
        let (&oldest, &(oldest_due, since)) = self.by_arrival.first_key_value()?;
        self.turns += 1;
        let (due, arrival) = if self.turns.is_multiple_of(OUT_OF_TURN) && now() - since > PATIENCE {
            (oldest_due, oldest)
        } else {
            *self.by_deadline.first_key_value()?.0
        };
        self.by_arrival.remove(&arrival);
        Some((due, self.by_deadline.remove(&(due, arrival))?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earliest_deadline_goes_first_and_equals_go_in_order_of_arrival() {
        let now = Instant::now();
        let mut queue = DeadlineQueue::default();
        for (name, seconds) in [("late", Some(9)), ("soon", Some(1)), ("header", None), ("also soon", Some(1))] {
            queue.push_at(seconds.map(|seconds| now + Duration::from_secs(seconds)), name, now);
        }
        let order: Vec<_> = std::iter::from_fn(|| queue.pop_at(|| now)).map(|(_, name)| name).collect();
        assert_eq!(order, ["header", "soon", "also soon", "late"]);
    }

    #[test]
    fn endless_urgent_work_does_not_starve_the_rest() {
        let start = Instant::now();
        let mut queue = DeadlineQueue::default();
        queue.push_at(Some(start + Duration::from_secs(60)), "patient", start);
        let served_after = (0..100).find(|&ms| {
            let now = start + Duration::from_millis(ms);
            queue.push_at(Some(now), "urgent", now);
            queue.pop_at(|| now).unwrap().1 == "patient"
        });
        assert_eq!(served_after, Some(23));
    }
}
