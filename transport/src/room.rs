//! Which parts of a buffer are out, and which lanes have them.

use std::{
    collections::HashMap,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// Keeps every slot fit for the widest loads.
const ALIGNMENT: usize = 256;

/// A lane that takes room.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Holder(u64);

impl Holder {
    pub(crate) fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(COUNT.fetch_add(1, Relaxed))
    }
}

pub(crate) struct Room {
    offsets: Range<usize>,
    is_shared: bool,
    /// In address order.
    taken: Vec<Range<usize>>,
    free_bytes: usize,
    held: HashMap<Holder, usize>,
}

impl Room {
    pub(crate) fn new(offsets: Range<usize>, is_shared: bool) -> Self {
        let free_bytes = offsets.len();
        Self { offsets, is_shared, taken: Vec::new(), free_bytes, held: HashMap::new() }
    }

    /// Slices finish in any order, so it takes the first gap that fits.
    pub(crate) fn take(&mut self, holder: Holder, len: usize) -> Option<usize> {
        // A lane leaves as much as it holds, so that a peer which has stopped does not stop the others.
        if self.is_shared && self.held.get(&holder).is_some_and(|held| held + 2 * len > self.free_bytes) {
            return None;
        }
        let after_slots = self.taken.iter().map(|slot| slot.end.next_multiple_of(ALIGNMENT));
        let starts = [self.offsets.start].into_iter().chain(after_slots);
        let ends = self.taken.iter().map(|slot| slot.start).chain([self.offsets.end]);
        let (index, (start, _)) = starts.zip(ends).enumerate().find(|(_, (start, end))| start + len <= *end)?;
        self.taken.insert(index, start..start + len);
        self.free_bytes -= len;
        *self.held.entry(holder).or_default() += len;
        Some(start)
    }

    pub(crate) fn give_back(&mut self, holder: Holder, start: usize) {
        let len = self.taken.remove(self.taken.partition_point(|slot| slot.start < start)).len();
        self.free_bytes += len;
        if let Some(held) = self.held.remove(&holder).filter(|&held| held > len) {
            self.held.insert(holder, held - len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn peers_that_have_stopped_leave_room_for_the_others() {
        let mut room = Room::new(0..32 * MIB, true);
        let mut fill = |holder| std::iter::from_fn(|| room.take(Holder(holder), MIB)).count();
        assert_eq!([0, 1, 2, 3, 4, 5].map(&mut fill), [16, 8, 4, 2, 1, 1]);
        room.give_back(Holder(0), 3 * MIB);
        assert_eq!([room.take(Holder(0), MIB), room.take(Holder(6), MIB)], [None, Some(3 * MIB)]);
    }

    #[test]
    fn a_lane_has_all_of_a_ring_of_its_own() {
        let mut room = Room::new(0..16 * MIB, false);
        assert_eq!(std::iter::from_fn(|| room.take(Holder(0), MIB)).count(), 16);
    }
}
