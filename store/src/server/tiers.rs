//! Memory and the devices below it, under one lock.
//!
//! Every entry comes and goes through memory. A disk gets a copy of it at once, and a DAX device shortly before memory
//! would evict it. Each medium then keeps what was used last, so a cold entry is left only further down.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use kvfabric::Cache;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, Semaphore},
};

use super::{
    MediumStats, Stats,
    entry::{Filling, Held},
    forms::Forms,
    write_down,
};
use crate::{
    Error, Media,
    form::EntryId,
    media::{RECORDS_IN_A_UNIT, Volume},
    shelf::{Shelf, SlotId, Stage, UNIT},
};

/// The number of the first tier.
pub(super) const MEMORY: usize = 0;
const LARGEST_ENTRY: usize = 1 << 30;
/// Each may take a whole entry's room in memory beside the entry that it fills.
const RESHAPES_AT_ONCE: usize = 2;

pub(super) struct Tiers {
    /// The fabric's, in which the first tier's entries lie.
    pub(super) memory: Cache,
    /// For the tiers after the first.
    pub(super) devices: Vec<Device>,
    pub(super) state: Mutex<State>,
    /// An entry has become whole or failed to, or is no longer held.
    pub(super) changed: Notify,
    /// In units. They keep puts, and reads from devices, from holding all of memory.
    pub(super) room_for_puts: Arc<Semaphore>,
    pub(super) room_for_reads: Arc<Semaphore>,
    pub(super) turns_to_reshape: Semaphore,
    pub(super) forms: Forms,
    /// Its threads may block on a device, or on a checksum.
    pub(super) runtime: Handle,
}

pub(super) struct Device {
    pub(super) volume: Volume,
    /// Its writer has something to do.
    pub(super) has_work: Notify,
}

pub(super) struct State {
    pub(super) tiers: Vec<Tier>,
    pub(super) totals: Stats,
}

pub(super) struct Tier {
    pub(super) shelf: Shelf,
    pub(super) stats: MediumStats,
    /// How far memory's hand moves between an entry's coming and its copy to this tier.
    lag: u64,
    /// Slots of memory that are held for a copy to this tier, each with the hand's place at which that is due.
    pub(super) to_write: VecDeque<(u64, SlotId)>,
    /// Of those, and of the copies under way.
    pub(super) unwritten_units: u64,
    /// Entries that came while it was behind, oldest first. It gets those that memory still has when it catches up.
    put_off: VecDeque<EntryId>,
    /// The units of the device's table that differ from the shelf.
    pub(super) stale_records: BTreeSet<usize>,
}

impl Tier {
    fn new(name: &str, shelf: Shelf, lag: u64) -> Self {
        let stats = MediumStats { name: name.into(), ..MediumStats::default() };
        Self {
            shelf,
            stats,
            lag,
            to_write: VecDeque::new(),
            unwritten_units: 0,
            put_off: VecDeque::new(),
            stale_records: BTreeSet::new(),
        }
    }

    pub(super) fn find_whole(&self, id: EntryId) -> Option<SlotId> {
        self.shelf.find(id).filter(|&slot| self.shelf.slot(slot).stage == Stage::Whole)
    }

    pub(super) fn mark_stale(&mut self, slot: SlotId) {
        self.stale_records.insert(slot as usize / RECORDS_IN_A_UNIT);
    }
}

impl State {
    /// Whether so much waits for a tier that it should get no more.
    pub(super) fn is_behind(&self, tier: usize) -> bool {
        self.tiers[tier].unwritten_units > self.tiers[tier].lag + self.tiers[MEMORY].shelf.capacity() / 4
    }

    /// Queues what was put off, as far as the tier now has room for it.
    pub(super) fn catch_up(&mut self, tier: usize) {
        while !self.is_behind(tier)
            && let Some(id) = self.tiers[tier].put_off.pop_front()
        {
            let Some(slot) = self.tiers[MEMORY].find_whole(id) else {
                self.tiers[tier].stats.not_written += 1;
                continue;
            };
            self.tiers[MEMORY].shelf.hold(slot);
            self.tiers[tier].unwritten_units += u64::from(self.tiers[MEMORY].shelf.slot(slot).record.units);
            self.tiers[tier].to_write.push_front((0, slot));
        }
    }

    /// Holds a whole entry of memory's until each device has it.
    fn queue_copies(&mut self, slot: SlotId) {
        let entry = *self.tiers[MEMORY].shelf.slot(slot);
        let hand = self.tiers[MEMORY].shelf.hand();
        let in_memory = self.tiers[MEMORY].shelf.entries();
        for number in MEMORY + 1..self.tiers.len() {
            let is_behind = self.is_behind(number);
            let tier = &mut self.tiers[number];
            match tier.shelf.find(entry.record.id) {
                Some(_) => continue,
                None if entry.is_form => tier.to_write.push_front((0, slot)),
                None if is_behind => {
                    tier.put_off.push_back(entry.record.id);
                    if tier.put_off.len() > in_memory {
                        tier.put_off.pop_front();
                        tier.stats.not_written += 1;
                    }
                    continue;
                }
                None => tier.to_write.push_back((hand + tier.lag, slot)),
            }
            tier.unwritten_units += u64::from(entry.record.units);
            self.tiers[MEMORY].shelf.hold(slot);
        }
    }
}

impl Tiers {
    pub(super) async fn open(media: Media, memory: Cache, runtime: Handle) -> Result<Arc<Self>, Error> {
        let units = (media.memory_bytes / UNIT).min(u32::MAX as usize);
        let mut tiers = vec![Tier::new("memory", Shelf::new(units as u64, units), 0)];
        let mut devices = Vec::new();
        for (volume, shelf) in media.open().await? {
            // A DAX device is not much larger than memory, so it is not spent on what memory will keep for long.
            let lag = if volume.name == "dax" { units as u64 * 5 / 8 } else { 0 };
            tiers.push(Tier::new(volume.name, shelf, lag));
            devices.push(Device { volume, has_work: Notify::new() });
        }
        let tiers = Arc::new(Self {
            memory,
            devices,
            state: Mutex::new(State { tiers, totals: Stats::default() }),
            changed: Notify::new(),
            room_for_puts: Arc::new(Semaphore::new(units / 4)),
            room_for_reads: Arc::new(Semaphore::new(units / 2)),
            turns_to_reshape: Semaphore::new(RESHAPES_AT_ONCE),
            forms: Forms::default(),
            runtime,
        });
        for tier in MEMORY + 1..=tiers.devices.len() {
            tiers.forms.read_from(&tiers, tier).await;
            tiers.runtime.spawn(write_down::keep_writing(tiers.clone(), tier));
        }
        Ok(tiers)
    }

    pub(super) fn device(&self, tier: usize) -> &Device {
        &self.devices[tier - 1]
    }

    /// That of the slowest device, which outlasts the others.
    pub(super) fn id(&self) -> Option<u128> {
        Some(self.devices.last()?.volume.id())
    }

    /// Of the largest medium, since the others mostly have copies of what that has.
    pub(super) fn capacity_bytes(&self) -> u64 {
        self.state.lock().tiers.iter().map(|tier| tier.shelf.capacity()).fold(0, u64::max) * UNIT as u64
    }

    pub(super) fn largest_entry(&self) -> usize {
        (self.state.lock().tiers[MEMORY].shelf.capacity() as usize / 8 * UNIT).min(LARGEST_ENTRY)
    }

    /// Waits until `look` gives something. It looks again after each change.
    pub(super) async fn wait_for<T>(&self, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            let found = look(&mut self.state.lock());
            match found {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    /// Holds the entry in memory. If it was not there, the caller is to fill it. It waits while memory is all held.
    pub(super) async fn claim(self: &Arc<Self>, id: EntryId, bytes: usize, is_form: bool) -> (Held, Option<Filling>) {
        let claim = |state: &mut State| {
            let memory = &mut state.tiers[MEMORY].shelf;
            if let Some(slot) = memory.find(id) {
                return Some((Held::new(self, state, MEMORY, slot), None));
            }
            let reserved = memory.reserve(id, bytes.div_ceil(UNIT) as u32, is_form, Instant::now());
            // The hand has moved, also if it found no room.
            self.wake_writers(state);
            let filling = Filling::adopt(self, state, reserved?);
            Some((Held::new(self, state, MEMORY, reserved?), Some(filling)))
        };
        self.wait_for(claim).await
    }

    /// Has the devices get a copy of a whole entry of memory's.
    pub(super) fn copy_down(&self, state: &mut State, slot: SlotId) {
        state.queue_copies(slot);
        self.wake_writers(state);
    }

    /// Ready once the devices have all that is only in memory.
    pub(super) async fn flush(self: Arc<Self>) {
        let is_written = |state: &mut State| {
            state.tiers.iter_mut().flat_map(|tier| &mut tier.to_write).for_each(|(due, _)| *due = 0);
            self.wake_writers(state);
            state.tiers.iter().all(|tier| tier.unwritten_units == 0).then_some(())
        };
        self.wait_for(is_written).await;
        let _ = tokio::task::spawn_blocking(move || self.devices.iter().for_each(|device| device.volume.flush())).await;
    }

    pub(super) fn stats(&self, ranks: usize) -> Stats {
        let state = &mut *self.state.lock();
        let describe = |Tier { shelf, stats, .. }: &mut Tier| {
            shelf.end_pins(Instant::now());
            MediumStats {
                capacity_bytes: shelf.capacity() * UNIT as u64,
                used_bytes: shelf.used_units * UNIT as u64,
                pinned_bytes: shelf.pinned_units() * UNIT as u64,
                entries: shelf.entries() as u64,
                evicted: shelf.evictions,
                ..stats.clone()
            }
        };
        Stats {
            media: state.tiers.iter_mut().map(describe).collect(),
            index_bytes: state.tiers.iter().map(|tier| tier.shelf.index_bytes() as u64).sum(),
            ranks: ranks as u64,
            ..state.totals
        }
    }

    fn wake_writers(&self, state: &State) {
        let hand = state.tiers[MEMORY].shelf.hand();
        for (tier, device) in state.tiers[MEMORY + 1..].iter().zip(&self.devices) {
            if tier.to_write.front().is_some_and(|&(due, _)| due <= hand) {
                device.has_work.notify_one();
            }
        }
    }
}
