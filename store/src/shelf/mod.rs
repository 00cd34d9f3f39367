//! What one medium holds and where, and what to evict next. It does no I/O and reads no clock.
//!
//! The medium is a ring, around which a hand moves. A new entry goes where the hand stands, in place of what lay there.
//! An entry that was used since the hand last came, or that is held, is stepped over. So entries of any sizes share the
//! ring, and a disk is written from one end to the other.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Instant,
};

use hashbrown::HashTable;

use crate::form::EntryId;

/// Places and sizes count in these, which direct I/O can move.
pub(crate) const UNIT: usize = 4096;
/// Pins may hold one part in this many.
const PINNED_SHARE: u64 = 4;

pub(crate) type SlotId = u32;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Stage {
    /// Its space, if it has any, comes back when the hand does.
    #[default]
    Gone,
    Filling,
    Whole,
}

/// All that is stored of an entry beside its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(Rust, packed(4))]
pub(crate) struct Record {
    pub(crate) id: EntryId,
    pub(crate) start: u64,
    pub(crate) checksum: u64,
    pub(crate) units: u32,
    /// How often the hand had gone around when it was written.
    pub(crate) lap: u32,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Slot {
    pub(crate) record: Record,
    holds: u32,
    pub(crate) stage: Stage,
    /// It describes a form, and is no page.
    pub(crate) is_form: bool,
    was_used: bool,
}

pub(crate) struct Shelf {
    capacity: u64,
    most_slots: usize,
    slots: Vec<Slot>,
    spare_slots: Vec<SlotId>,
    index: HashTable<SlotId>,
    /// The slots that have space, in the order in which the hand will reach them.
    ring: VecDeque<SlotId>,
    /// How far it has moved in all.
    hand: u64,
    pins: HashMap<SlotId, Instant>,
    pins_by_end: BTreeSet<(Instant, SlotId)>,
    pinned_units: u64,
    pub(crate) used_units: u64,
    pub(crate) evictions: u64,
}

impl Record {
    fn end(&self) -> u64 {
        self.start + u64::from(self.units)
    }
}

/// An id is a hash already. The multiplication parts the pages of one block, whose ids are neighbours.
fn hash(id: EntryId) -> u64 {
    (id as u64 ^ (id >> 64) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Slot {
    pub(crate) fn stored(record: Record, is_form: bool) -> Self {
        Self { record, stage: Stage::Whole, is_form, ..Self::default() }
    }
}

impl Shelf {
    pub(crate) fn new(capacity: u64, most_slots: usize) -> Self {
        Self {
            capacity,
            most_slots,
            slots: Vec::new(),
            spare_slots: Vec::new(),
            index: HashTable::new(),
            ring: VecDeque::new(),
            hand: 0,
            pins: HashMap::new(),
            pins_by_end: BTreeSet::new(),
            pinned_units: 0,
            used_units: 0,
            evictions: 0,
        }
    }

    /// From a device's records. A crash may have left old ones, so of two that overlap or share an id, the newer stays.
    pub(crate) fn restore(capacity: u64, most_slots: usize, slots: Vec<Slot>) -> Self {
        let mut shelf = Self { slots, ..Self::new(capacity, most_slots) };
        let record = |slot: SlotId| shelf.slots[slot as usize].record;
        let age = |slot: SlotId| u64::from(record(slot).lap) * capacity + record(slot).end();
        let fits = |&slot: &SlotId| shelf.slots[slot as usize].stage == Stage::Whole && record(slot).end() <= capacity;
        let mut by_place = Vec::from_iter((0..shelf.slots.len() as SlotId).filter(fits));
        by_place.sort_unstable_by_key(|&slot| record(slot).start);

        let mut apart: Vec<SlotId> = Vec::with_capacity(by_place.len());
        for slot in by_place {
            match apart.last_mut().filter(|last| record(**last).end() > record(slot).start) {
                Some(last) if age(*last) < age(slot) => *last = slot,
                Some(_) => {}
                None => apart.push(slot),
            }
        }
        let hand = apart.iter().map(|&slot| age(slot)).max().unwrap_or(0);
        let behind_hand = apart.partition_point(|&slot| record(slot).start < hand % capacity);
        apart.rotate_left(behind_hand);

        shelf.hand = hand;
        shelf.index = HashTable::with_capacity(apart.len());
        shelf.slots.iter_mut().for_each(|slot| slot.stage = Stage::Gone);
        let mut has_space = vec![false; shelf.slots.len()];
        for &slot in &apart {
            if let Some(older) = shelf.find(shelf.slots[slot as usize].record.id) {
                shelf.discard(older);
            }
            shelf.enter(slot, Stage::Whole);
            has_space[slot as usize] = true;
        }
        shelf.spare_slots = (0..has_space.len() as SlotId).rev().filter(|&slot| !has_space[slot as usize]).collect();
        shelf.ring = apart.into();
        shelf
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(crate) fn hand(&self) -> u64 {
        self.hand
    }

    pub(crate) fn entries(&self) -> usize {
        self.index.len()
    }

    pub(crate) fn pinned_units(&self) -> u64 {
        self.pinned_units
    }

    /// All that it has allocated.
    pub(crate) fn index_bytes(&self) -> usize {
        let numbers = self.ring.capacity() + self.spare_slots.capacity();
        self.slots.capacity() * size_of::<Slot>() + numbers * size_of::<SlotId>() + self.index.allocation_size()
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        &self.slots
    }

    pub(crate) fn slot(&self, slot: SlotId) -> &Slot {
        &self.slots[slot as usize]
    }

    /// An entry that is whole, or being filled.
    pub(crate) fn find(&self, id: EntryId) -> Option<SlotId> {
        self.index.find(hash(id), |&slot| { self.slot(slot).record.id } == id).copied()
    }

    /// Calls `on_found` with the place in `ids` of each that is whole, and counts those as used.
    pub(crate) fn use_all(&mut self, ids: &[EntryId], mut on_found: impl FnMut(usize)) {
        // In a large index, both loops miss the cache at every step. Apart, each has many such misses under way at once.
        let likely = Vec::from_iter(ids.iter().map(|&id| self.index.find(hash(id), |_| true).copied()));
        for (place, (&id, likely)) in ids.iter().zip(likely).enumerate() {
            let Some(likely) = likely else { continue };
            let found = if { self.slot(likely).record.id } == id { Some(likely) } else { self.find(id) };
            if let Some(slot) = found.map(|slot| &mut self.slots[slot as usize]).filter(|it| it.stage == Stage::Whole) {
                slot.was_used = true;
                on_found(place);
            }
        }
    }

    /// Makes room for an entry that it does not have. The slot comes with one hold. It gives none if too much is held.
    pub(crate) fn reserve(&mut self, id: EntryId, units: u32, is_form: bool, now: Instant) -> Option<SlotId> {
        self.end_pins(now);
        let start = self.make_room(units.into())?;
        let slot = self.spare_slots.pop().unwrap_or(self.slots.len() as SlotId);
        self.slots.resize(self.slots.len().max(slot as usize + 1), Slot::default());
        let record = Record { id, start, checksum: 0, units, lap: (self.hand / self.capacity) as u32 };
        self.slots[slot as usize] = Slot { record, holds: 1, is_form, ..Slot::default() };
        self.enter(slot, Stage::Filling);
        self.ring.push_back(slot);
        self.hand += u64::from(units);
        Some(slot)
    }

    /// A slot that was being filled is whole.
    pub(crate) fn complete(&mut self, slot: SlotId, checksum: u64) {
        let slot = &mut self.slots[slot as usize];
        slot.record.checksum = checksum;
        slot.stage = Stage::Whole;
    }

    /// From now on the entry is missing. Those who hold it keep its space.
    pub(crate) fn discard(&mut self, slot: SlotId) {
        self.unpin(slot);
        let Slot { record, stage, .. } = &mut self.slots[slot as usize];
        if std::mem::take(stage) != Stage::Gone {
            self.used_units -= u64::from(record.units);
            if let Ok(entry) = self.index.find_entry(hash(record.id), |&known| known == slot) {
                entry.remove();
            }
        }
    }

    pub(crate) fn hold(&mut self, slot: SlotId) {
        self.slots[slot as usize].holds += 1;
    }

    pub(crate) fn release(&mut self, slot: SlotId) {
        self.slots[slot as usize].holds -= 1;
    }

    /// Holds an entry until `end`, in place of any earlier pin. It returns false if too much is pinned.
    pub(crate) fn pin(&mut self, slot: SlotId, end: Instant, now: Instant) -> bool {
        self.unpin(slot);
        self.end_pins(now);
        let units = u64::from(self.slot(slot).record.units);
        if self.pinned_units + units > self.capacity / PINNED_SHARE {
            return false;
        }
        self.hold(slot);
        self.pinned_units += units;
        self.pins.insert(slot, end);
        self.pins_by_end.insert((end, slot));
        true
    }

    pub(crate) fn unpin(&mut self, slot: SlotId) {
        if let Some(end) = self.pins.remove(&slot) {
            self.pins_by_end.remove(&(end, slot));
            self.pinned_units -= u64::from(self.slot(slot).record.units);
            self.release(slot);
        }
    }

    pub(crate) fn end_pins(&mut self, now: Instant) {
        while let Some(&(_, slot)) = self.pins_by_end.first().filter(|(end, _)| *end <= now) {
            self.unpin(slot);
        }
    }

    fn enter(&mut self, slot: SlotId, stage: Stage) {
        self.slots[slot as usize].stage = stage;
        self.used_units += u64::from(self.slot(slot).record.units);
        let slots = &self.slots;
        let hash_of = |&slot: &SlotId| hash(slots[slot as usize].record.id);
        self.index.insert_unique(hash_of(&slot), slot, hash_of);
    }

    /// Moves the hand to the start of so much free space. The first lap may only clear the marks of use.
    fn make_room(&mut self, units: u64) -> Option<u64> {
        let give_up = self.hand + 3 * self.capacity;
        while units <= self.capacity && self.hand < give_up {
            let start = self.hand % self.capacity;
            let room = units.min(self.capacity - start);
            let distance = |slot: SlotId| (self.slot(slot).record.start + self.capacity - start) % self.capacity;
            let in_the_way = self.ring.iter().take_while(|&&slot| distance(slot) < room).count();
            if room < units {
                self.ring.rotate_left(in_the_way);
                self.hand += room;
                continue;
            }
            let victims = in_the_way.max(usize::from(self.ring.len() >= self.most_slots));
            let stays = |slot: &Slot| slot.holds > 0 || slot.was_used && slot.stage == Stage::Whole;
            let Some(place) = self.ring.iter().take(victims).position(|&slot| stays(self.slot(slot))) else {
                (0..victims).for_each(|_| self.evict_next());
                return Some(start);
            };
            let staying = self.ring[place];
            self.hand += distance(staying) + u64::from(self.slot(staying).record.units);
            self.slots[staying as usize].was_used = false;
            self.ring.rotate_left(place + 1);
        }
        None
    }

    fn evict_next(&mut self) {
        if let Some(slot) = self.ring.pop_front() {
            self.evictions += u64::from(self.slot(slot).stage == Stage::Whole);
            self.discard(slot);
            self.spare_slots.push(slot);
        }
    }
}

#[cfg(test)]
mod tests;
