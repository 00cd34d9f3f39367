//! Holds on entries. Dropping one takes the lock of the [`Tiers`], so never drop one under that.

use std::{slice, sync::Arc};

use kvfabric::pool::{PageId, Segment};

use super::tiers::{MEMORY, State, Tiers};
use crate::{
    media::Buffer,
    shelf::{Record, SlotId, Stage, UNIT},
};

/// Keeps an entry's space from being given to another. The entry may still be being filled.
pub(super) struct Held {
    pub(super) tiers: Arc<Tiers>,
    pub(super) tier: usize,
    pub(super) slot: SlotId,
    pub(super) record: Record,
}

/// An entry of memory's that is whole, and so is never written again.
pub(super) struct Whole(Held);

/// The sole right to write an entry of memory's. Unless it is completed, the entry is missing once this is dropped.
pub(super) struct Filling(Held);

impl Held {
    pub(super) fn new(tiers: &Arc<Tiers>, state: &mut State, tier: usize, slot: SlotId) -> Self {
        state.tiers[tier].shelf.hold(slot);
        Self::adopt(tiers, state, tier, slot)
    }

    /// Takes over a hold that the shelf has counted already.
    pub(super) fn adopt(tiers: &Arc<Tiers>, state: &State, tier: usize, slot: SlotId) -> Self {
        Self { tiers: tiers.clone(), tier, slot, record: state.tiers[tier].shelf.slot(slot).record }
    }

    pub(super) fn stage(&self, state: &State) -> Stage {
        state.tiers[self.tier].shelf.slot(self.slot).stage
    }

    /// Waits until it is no longer being filled, and says whether it is whole.
    pub(super) async fn filled(&self) -> bool {
        let has_ended = |state: &mut State| Some(self.stage(state)).filter(|&stage| stage != Stage::Filling);
        self.tiers.wait_for(has_ended).await == Stage::Whole
    }

    /// For an entry of memory's.
    pub(super) async fn into_whole(self) -> Option<Whole> {
        (self.tier == MEMORY && self.filled().await).then_some(Whole(self))
    }

    /// What a hand-off's table calls an entry of memory's.
    pub(super) fn page(&self) -> PageId {
        PageId(self.record.start as u32)
    }

    fn segment(&self) -> Segment {
        let address = self.tiers.memory.memory().segments()[0].address + self.record.start as usize * UNIT;
        Segment { address, len: self.record.units as usize * UNIT }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.tiers.state.lock().tiers[self.tier].shelf.release(self.slot);
        self.tiers.changed.notify_waiters();
    }
}

impl Whole {
    pub(super) fn bytes(&self) -> &[u8] {
        let Segment { address, len } = self.0.segment();
        // SAFETY: the hold keeps the memory, and nothing writes an entry that is whole.
        unsafe { slice::from_raw_parts(address as *const u8, len) }
    }
}

impl Filling {
    /// Takes over the hold with which memory's shelf has just reserved the slot.
    pub(super) fn adopt(tiers: &Arc<Tiers>, state: &State, slot: SlotId) -> Self {
        Self(Held::adopt(tiers, state, MEMORY, slot))
    }

    pub(super) fn page(&self) -> PageId {
        self.0.page()
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        let Segment { address, len } = self.0.segment();
        // SAFETY: the hold keeps the memory, and nobody else reads or writes an entry that is being filled.
        unsafe { slice::from_raw_parts_mut(address as *mut u8, len) }
    }

    /// Makes it whole. With `copies_down`, the devices that lack it get it.
    pub(super) fn complete(self, copies_down: bool) {
        let Held { tiers, slot, .. } = &self.0;
        let mut state = tiers.state.lock();
        state.tiers[MEMORY].shelf.complete(*slot, 0);
        if copies_down {
            tiers.copy_down(&mut state, *slot);
        }
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        let mut state = self.0.tiers.state.lock();
        if self.0.stage(&state) == Stage::Filling {
            state.tiers[MEMORY].shelf.discard(self.0.slot);
        }
    }
}

// SAFETY: the hold keeps the entry's units in place, and it is only given to writes.
unsafe impl Buffer for Whole {
    fn segment(&self) -> Segment {
        self.0.segment()
    }
}

// SAFETY: the hold keeps the entry's units in place, and nobody else touches them.
unsafe impl Buffer for Filling {
    fn segment(&self) -> Segment {
        self.0.segment()
    }
}
