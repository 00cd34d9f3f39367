//! The bounded buffers that slices pass through, each once on the device and once on the host.

use std::{
    collections::HashMap,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
};

use kvfabric_cuda::{Buffer, Gpu, Pinned};
use parking_lot::Mutex;

use crate::{Error, Gate, Payload, Region, Span, memory_file::MemoryFile};

/// Keeps every slot fit for the widest loads.
const ALIGNMENT: usize = 256;

/// The memory of both rings. The host's half has a file, so that `shm` can map it like a pool.
pub(super) struct Buffers {
    // Unlocked before it is unmapped.
    _pinned: Pinned,
    host: MemoryFile,
    device: Buffer,
}

impl Buffers {
    pub(super) fn new(gpu: Gpu, bytes: usize) -> Result<Self, Error> {
        let host = MemoryFile::new(bytes)?;
        // SAFETY: the mapping is whole pages, and is dropped after the lock on it.
        let pinned = unsafe { Pinned::register(gpu, host.address(), bytes)? };
        Ok(Self { _pinned: pinned, device: Buffer::new(gpu, bytes)?, host })
    }

    pub(super) fn region(&self) -> Region {
        self.host.region()
    }
}

/// A number for each lane that uses a ring.
pub(super) type Holder = u64;

/// The room for one direction.
pub(super) struct Ring {
    buffers: Arc<Buffers>,
    room: Mutex<Room>,
}

impl Ring {
    pub(super) fn new(buffers: Arc<Buffers>, offsets: Range<usize>, is_shared: bool) -> Arc<Self> {
        Arc::new(Self { buffers, room: Mutex::new(Room::new(offsets, is_shared)) })
    }

    /// If there is no room, `waker` is called when there may be.
    pub(super) fn poll_take(self: &Arc<Self>, holder: Holder, len: usize, waker: &Waker) -> Poll<Arc<Slot>> {
        let mut room = self.room.lock();
        match room.take(holder, len) {
            Some(start) => Poll::Ready(Arc::new(Slot { ring: self.clone(), holder, start, len })),
            None => {
                if !room.waiting.iter().any(|known| known.will_wake(waker)) {
                    room.waiting.push(waker.clone());
                }
                Poll::Pending
            }
        }
    }

    /// Has everybody who waits look again.
    pub(super) fn wake_all(&self) {
        let waiting = std::mem::take(&mut self.room.lock().waiting);
        waiting.into_iter().for_each(Waker::wake);
    }
}

/// Which parts of a ring are out, and who has them.
struct Room {
    offsets: Range<usize>,
    is_shared: bool,
    /// In address order.
    taken: Vec<Range<usize>>,
    free_bytes: usize,
    held: HashMap<Holder, usize>,
    waiting: Vec<Waker>,
}

impl Room {
    fn new(offsets: Range<usize>, is_shared: bool) -> Self {
        let free_bytes = offsets.len();
        Self { offsets, is_shared, taken: Vec::new(), free_bytes, held: HashMap::new(), waiting: Vec::new() }
    }

    /// Slices finish in any order, so it takes the first gap that fits.
    fn take(&mut self, holder: Holder, len: usize) -> Option<usize> {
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

    fn give_back(&mut self, holder: Holder, start: usize) {
        let len = self.taken.remove(self.taken.partition_point(|slot| slot.start < start)).len();
        self.free_bytes += len;
        if let Some(held) = self.held.remove(&holder).filter(|&held| held > len) {
            self.held.insert(holder, held - len);
        }
    }
}

/// Room for one slice. Dropping it frees the room.
pub(super) struct Slot {
    ring: Arc<Ring>,
    holder: Holder,
    start: usize,
    len: usize,
}

impl Slot {
    pub(super) fn on_host(&self) -> Span {
        Span { address: self.ring.buffers.host.address() + self.start, len: self.len }
    }

    pub(super) fn on_device(&self) -> Span {
        Span { address: self.ring.buffers.device.address() + self.start, len: self.len }
    }

    /// The host's half, for the lane beneath.
    ///
    /// # Safety
    ///
    /// No copy to or from the device may use the slot while the lane does.
    pub(super) unsafe fn payload<const WRITABLE: bool>(self: &Arc<Self>) -> Payload<WRITABLE> {
        // SAFETY: the span lies in the lane's region, and the gate's value keeps it from being freed or unmapped.
        unsafe { Payload::new(vec![self.on_host()], Gate::new(self.clone())) }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.ring.room.lock().give_back(self.holder, self.start);
        self.ring.wake_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn peers_that_have_stopped_leave_room_for_the_others() {
        let mut room = Room::new(0..32 * MIB, true);
        let mut fill = |holder| std::iter::from_fn(|| room.take(holder, MIB)).count();
        assert_eq!([0, 1, 2, 3, 4, 5].map(&mut fill), [16, 8, 4, 2, 1, 1]);
        room.give_back(0, 3 * MIB);
        assert_eq!([room.take(0, MIB), room.take(6, MIB)], [None, Some(3 * MIB)]);
    }

    #[test]
    fn a_lane_has_all_of_a_ring_of_its_own() {
        let mut room = Room::new(0..16 * MIB, false);
        assert_eq!(std::iter::from_fn(|| room.take(0, MIB)).count(), 16);
    }
}
