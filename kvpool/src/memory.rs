//! The seam between a pool and the memory beneath it.

use std::{any::Any, os::fd::BorrowedFd, sync::Arc};

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    Host,
    /// The CUDA device with this ordinal.
    Cuda(u32),
}

/// A contiguous piece of a pool's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The address of the first byte, on the memory's device.
    pub address: usize,
    /// The length in bytes.
    pub len: usize,
}

/// The memory beneath a pool. Unless a [`Placement`](crate::Placement) says where the layers are, it is one segment
/// that holds them back to back, or one segment per layer.
///
/// # Safety
///
/// Every call must give the same answer. The segments must not overlap, and must stay readable and writable on their
/// device until this value is dropped.
pub unsafe trait Memory: Send + Sync + 'static {
    /// Where the segments live.
    fn device(&self) -> Device;

    /// The segments, in layer order.
    fn segments(&self) -> &[Segment];

    /// A `memfd`, sealed against shrinking, whose bytes from offset 0 are the only segment. Another process on this
    /// host can then map the pool, which is the fastest way to read it.
    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Whether safe code can make another value with the same segments.
    #[doc(hidden)]
    fn can_alias(&self) -> bool {
        false
    }
}

/// Pools over one `Arc` must lie apart. One that lies exactly where another does, with the same layout, is that pool.
// SAFETY: it only passes on what the memory inside promises, and keeps that alive.
unsafe impl<M: Memory> Memory for Arc<M> {
    fn device(&self) -> Device {
        M::device(self)
    }

    fn segments(&self) -> &[Segment] {
        M::segments(self)
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        M::file(self)
    }

    fn can_alias(&self) -> bool {
        true
    }
}

/// Memory that the caller allocated, such as a serving stack's own cache tensors.
pub struct Borrowed {
    device: Device,
    segments: Vec<Segment>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Borrowed {
    /// Wraps `segments`. `owner` is dropped once no pool, page or hand-off uses them any more.
    ///
    /// # Safety
    ///
    /// The segments must not overlap, and must stay readable and writable on `device` for as long as `owner` lives.
    /// The caller must not touch a page while a hand-off is receiving into it, nor write to tokens that it has
    /// released to one.
    pub unsafe fn new(device: Device, segments: Vec<Segment>, owner: impl Any + Send + Sync) -> Self {
        Self { device, segments, _owner: Box::new(owner) }
    }

    /// Takes over host buffers: one for the whole pool, or one per layer.
    pub fn from_buffers(mut buffers: Vec<Vec<u8>>) -> Self {
        let segment = |buffer: &mut Vec<u8>| Segment { address: buffer.as_mut_ptr() as usize, len: buffer.len() };
        let segments = buffers.iter_mut().map(segment).collect();
        // SAFETY: moving a `Vec` leaves its heap block in place, and nothing else can reach the buffers any more.
        unsafe { Self::new(Device::Host, segments, buffers) }
    }
}

// SAFETY: the caller of `new` promised it.
unsafe impl Memory for Borrowed {
    fn device(&self) -> Device {
        self.device
    }

    fn segments(&self) -> &[Segment] {
        &self.segments
    }
}
