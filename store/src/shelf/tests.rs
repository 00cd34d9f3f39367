use std::time::Duration;

use super::*;

fn add(shelf: &mut Shelf, id: EntryId, units: u32, now: Instant) -> Option<SlotId> {
    let slot = shelf.reserve(id, units, false, now)?;
    shelf.complete(slot, 0);
    shelf.release(slot);
    Some(slot)
}

fn held(shelf: &Shelf, ids: std::ops::Range<EntryId>) -> Vec<EntryId> {
    ids.filter(|&id| shelf.find(id).is_some()).collect()
}

fn assert_apart(shelf: &Shelf) {
    let mut records = Vec::from_iter(shelf.ring.iter().map(|&slot| shelf.slot(slot).record));
    records.sort_by_key(|record| record.start);
    assert!(records.windows(2).all(|pair| pair[0].end() <= pair[1].start));
    assert!(records.iter().all(|record| record.end() <= shelf.capacity));
    assert!(shelf.slots.len() <= shelf.most_slots);
    assert_eq!(shelf.ring.len() + shelf.spare_slots.len(), shelf.slots.len());
}

#[test]
fn the_oldest_entry_that_was_not_used_goes_first() {
    let now = Instant::now();
    let mut shelf = Shelf::new(8, 100);
    (0..4).for_each(|id| _ = add(&mut shelf, id, 2, now));
    shelf.use_all(&[0, 2], drop);
    (4..6).for_each(|id| _ = add(&mut shelf, id, 2, now));
    assert_eq!(held(&shelf, 0..6), [0, 2, 4, 5]);
}

#[test]
fn a_pin_holds_until_it_ends_and_pins_take_at_most_a_quarter() {
    let now = Instant::now();
    let end = now + Duration::from_secs(1);
    let mut shelf = Shelf::new(8, 100);
    let slots = [0, 1].map(|id| add(&mut shelf, id, 2, now).unwrap());
    assert_eq!(slots.map(|slot| shelf.pin(slot, end, now)), [true, false]);
    (2..20).for_each(|id| _ = add(&mut shelf, id, 2, now));
    assert_eq!(held(&shelf, 0..2), [0]);
    (20..30).for_each(|id| _ = add(&mut shelf, id, 2, end));
    assert_eq!(held(&shelf, 0..2), []);
}

#[test]
fn nothing_is_evicted_for_an_entry_that_cannot_fit() {
    let now = Instant::now();
    let mut shelf = Shelf::new(9, 100);
    let slots = Vec::from_iter((0..9).map(|id| add(&mut shelf, id, 1, now).unwrap()));
    shelf.hold(slots[4]);
    assert_eq!([5, 10].map(|units| add(&mut shelf, 99, units, now)), [None, None]);
    assert_eq!(shelf.entries(), 9);
}

#[test]
fn entries_never_overlap_and_held_ones_never_move_whatever_happens() {
    let now = Instant::now();
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut shelf = Shelf::new(random.u64(20..200), random.usize(5..60));
        let mut holds: Vec<(SlotId, Record)> = Vec::new();
        // As on a device, of which some records were written late, or never.
        let mut on_device = vec![Slot::default(); shelf.most_slots];
        for _ in 0..500 {
            let id = random.u128(..80);
            match (shelf.find(id), random.u8(..4)) {
                (None, _) => {
                    let slot = add(&mut shelf, id, random.u32(1..12), now);
                    if let Some(slot) = slot.filter(|_| random.u8(..4) > 0) {
                        on_device[slot as usize] = Slot::stored(shelf.slot(slot).record, false);
                    }
                }
                (Some(slot), 0) => shelf.discard(slot),
                (Some(slot), 1) => {
                    shelf.hold(slot);
                    holds.push((slot, shelf.slot(slot).record));
                }
                _ => shelf.use_all(&[id], drop),
            }
            if holds.len() > 3 {
                shelf.release(holds.remove(0).0);
            }
            assert!(
                holds.iter().all(|(slot, record)| shelf.ring.contains(slot) && shelf.slot(*slot).record == *record)
            );
            assert_apart(&shelf);
        }
        let mut restored = Shelf::restore(shelf.capacity - random.u64(..10), shelf.most_slots, on_device);
        for id in 100..150 {
            assert_apart(&restored);
            assert!(add(&mut restored, id, random.u32(1..10), now).is_some());
        }
    }
}

#[test]
fn a_restored_shelf_has_every_entry_and_evicts_the_same_one_next() {
    let now = Instant::now();
    let mut shelf = Shelf::new(10, 100);
    (0..8).for_each(|id| _ = add(&mut shelf, id, 2, now));
    let mut restored = Shelf::restore(10, 100, shelf.slots.clone());
    assert_eq!(held(&restored, 0..9), [3, 4, 5, 6, 7]);
    add(&mut restored, 8, 2, now);
    assert_eq!(held(&restored, 0..9), [4, 5, 6, 7, 8]);
}
