//! Registered memory, and the fences that let peers write it.

use std::{any::Any, sync::Arc};

use kvfabric::{
    Device,
    pool::{Borrowed, Segment},
};
use pollster::block_on;

use crate::{Kind, Result, memory::CallersMemory, node::Member, slot::Slot};

/// Dropping it closes it.
pub struct Region(pub(crate) Arc<Slot<kvfabric::Region>>);

/// Dropping it closes it.
pub struct Fence(pub(crate) Arc<Slot<kvfabric::Fence>>);

/// The caller's memory, in any order and with any overlaps.
pub struct Extents {
    /// Where they lie.
    pub device: Device,
    /// Their addresses and lengths.
    pub segments: Vec<Segment>,
}

impl Extents {
    /// # Safety
    ///
    /// They must stay readable and writable for as long as `owner` lives.
    pub(crate) unsafe fn into_memory(mut self, owner: impl Any + Send + Sync) -> Result<CallersMemory> {
        self.segments.sort_by_key(|segment| segment.address);
        let mut apart: Vec<Segment> = Vec::new();
        for segment in self.segments {
            let Segment { address, len } = segment;
            let impossible = || Kind::Tensor.because(format!("there cannot be {len} bytes at {address:#x}"));
            let end = address.checked_add(len).filter(|_| address > 0 && len > 0).ok_or_else(impossible)?;
            match apart.last_mut() {
                Some(last) if address < last.address + last.len => last.len = last.len.max(end - last.address),
                _ => apart.push(segment),
            }
        }
        // SAFETY: the caller vouches for the segments, which no longer overlap.
        Ok(CallersMemory::exactly(unsafe { Borrowed::new(self.device, apart, owner) }))
    }
}

impl Region {
    /// It waits until the lanes reach the memory.
    ///
    /// # Safety
    ///
    /// As for [`Node::register`](crate::Node::register).
    pub unsafe fn grow(&self, extents: Extents, owner: impl Any + Send + Sync) -> Result<()> {
        let mut slot = self.0.lock()?;
        let region = slot.as_mut().ok_or_else(|| Kind::Closed.because("the region is closed, or its fabric is"))?;
        // SAFETY: the caller vouches for the memory, and for what peers write to it.
        Ok(block_on(unsafe { region.grow(extents.into_memory(owner)?) })?)
    }

    /// Fails what uses the memory, and returns once the fabric has let it go.
    pub fn close(&self) {
        self.0.close("");
    }
}

impl Fence {
    /// Returns once no batch under its id can write another byte.
    pub fn close(&self) {
        self.0.close("");
    }
}

// Each waits under its lock, so that a second close does not return before the first.
impl Member for Slot<kvfabric::Region> {
    fn close(&self, _: &str) {
        if let Ok(mut slot) = self.lock() {
            slot.take().map(kvfabric::Region::close).into_iter().for_each(block_on);
        }
    }
}

impl Member for Slot<kvfabric::Fence> {
    fn close(&self, _: &str) {
        if let Ok(mut slot) = self.lock() {
            slot.take().map(kvfabric::Fence::close).into_iter().for_each(block_on);
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.close();
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.close();
    }
}
