//! Batch writes between registered memory.

use std::ffi::c_void;

use kvfabric::{WriteRange, pool::Segment};
use kvfabric_handles::{Extents, Fence, Kind, Region, Result};

use crate::{
    boundary::{array, free, give, given},
    config::device_of,
    kvf_fabric, kvf_id, kvf_operation, kvf_peers, kvf_status,
    status::guard,
};

/// Memory that batches may be written from and into.
pub struct kvf_region(Region);

/// It lets peers write under one id.
pub struct kvf_fence(Fence);

/// A contiguous piece of memory.
#[repr(C)]
pub struct kvf_segment {
    /// Its first byte.
    pub data: *mut c_void,
    /// Its length.
    pub bytes: usize,
}

/// One range of a batch. Each end lies within one segment of a region.
#[repr(C)]
pub struct kvf_range {
    /// The first byte on this side.
    pub from: *const c_void,
    /// Its address in the peer's process.
    pub to: u64,
    /// The length.
    pub bytes: usize,
}

/// `segments` must have `count` elements.
unsafe fn extents(device: i32, segments: *const kvf_segment, count: usize) -> Result<Extents> {
    // SAFETY: the caller vouches for them.
    let segments = unsafe { array(segments, count, "segments")? }.iter();
    let segments = segments.map(|segment| Segment { address: segment.data as usize, len: segment.bytes }).collect();
    Ok(Extents { device: device_of(device), segments })
}

/// Registers memory on the fabric's device, once for all peers. It returns once the lanes reach it.
///
/// The memory must stay valid until the region or the fabric has been freed. While a fence is open, a peer may write any
/// of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_register(
    fabric: Option<&kvf_fabric>,
    device: i32,
    segments: *const kvf_segment,
    count: usize,
    out: Option<&mut *mut kvf_region>,
) -> kvf_status {
    // SAFETY: the caller promised the memory until the region is closed, which freeing it or its fabric does.
    give(out, || unsafe { given(fabric, "fabric")?.0.register(extents(device, segments, count)?, ()) }.map(kvf_region))
}

/// Makes a region larger. The segments must contain all that it has. No batch is disturbed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_region_grow(
    region: Option<&kvf_region>,
    device: i32,
    segments: *const kvf_segment,
    count: usize,
) -> kvf_status {
    // SAFETY: as in `kvf_register`.
    guard(|| unsafe { given(region, "region")?.0.grow(extents(device, segments, count)?, ()) })
}

/// Fails the batches that use it. Once it returns, nothing touches the memory.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_region_free(region: Option<Box<kvf_region>>) {
    free(region, |region| region.0.close());
}

/// Lets peers write into this fabric's regions under `id`, until the fence is freed.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_admit_writes(
    fabric: Option<&kvf_fabric>,
    id: kvf_id,
    out: Option<&mut *mut kvf_fence>,
) -> kvf_status {
    give(out, || given(fabric, "fabric")?.0.admit_writes(id.whole()).map(kvf_fence))
}

/// Once it returns, which never depends on a peer, no batch under its id writes another byte.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_fence_free(fence: Option<Box<kvf_fence>>) {
    free(fence, |fence| fence.0.close());
}

/// Starts to write up to 65,536 ranges, of less than 4 GiB together, to one peer that admits writes under `id`.
///
/// Success means that every byte lies in the peer's memory. Leave the sources alone until it has ended or been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_write(
    fabric: Option<&kvf_fabric>,
    to: Option<&kvf_peers>,
    id: kvf_id,
    ranges: *const kvf_range,
    count: usize,
    timeout_s: f64,
    out: Option<&mut *mut kvf_operation>,
) -> kvf_status {
    give(out, || {
        let [peer] = &given(to, "to")?.remotes[..] else {
            return Err(Kind::Argument.because("a batch goes to one peer; connect to each rank by itself"));
        };
        // SAFETY: the caller vouches for the ranges during this call.
        let ranges = unsafe { array(ranges, count, "ranges")? }.iter();
        let ranges = Vec::from_iter(ranges.map(|it| WriteRange::new(it.from as usize, it.to as usize, it.bytes)));
        given(fabric, "fabric")?.0.write(peer, id.whole(), &ranges, timeout_s).map(kvf_operation)
    })
}
