//! The bounded buffers that slices pass through, each once on the device and once on the host.

use std::{
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
};

use kvfabric_cuda::{Buffer, Gpu, Pinned};
use parking_lot::Mutex;

use crate::{
    Error, Gate, Payload, Region, Span,
    memory_file::MemoryFile,
    room::{Holder, Room},
};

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

/// The room for one direction.
pub(super) struct Ring {
    buffers: Arc<Buffers>,
    room: Mutex<Room>,
    /// It is added to under the room's lock, so no freed slot is missed.
    waiting: Mutex<Vec<Waker>>,
}

impl Ring {
    pub(super) fn new(buffers: Arc<Buffers>, offsets: Range<usize>, is_shared: bool) -> Arc<Self> {
        Arc::new(Self { buffers, room: Mutex::new(Room::new(offsets, is_shared)), waiting: Mutex::default() })
    }

    /// If there is no room, `waker` is called when there may be.
    pub(super) fn poll_take(self: &Arc<Self>, holder: Holder, len: usize, waker: &Waker) -> Poll<Arc<Slot>> {
        let mut room = self.room.lock();
        match room.take(holder, len) {
            Some(start) => Poll::Ready(Arc::new(Slot { ring: self.clone(), holder, start, len })),
            None => {
                let mut waiting = self.waiting.lock();
                if !waiting.iter().any(|known| known.will_wake(waker)) {
                    waiting.push(waker.clone());
                }
                Poll::Pending
            }
        }
    }

    /// Has everybody who waits look again.
    pub(super) fn wake_all(&self) {
        let waiting = std::mem::take(&mut *self.waiting.lock());
        waiting.into_iter().for_each(Waker::wake);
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
