//! A benchmark's pool and pages, and the memory that the process takes besides.

use std::fs;

use kvfabric::{
    Device, Pages, Pool,
    pool::{Borrowed, PageId, Segment},
};
use kvfabric_cuda::{Buffer, Gpu};

use super::args::Plan;
use crate::{bench::contents::shuffled, failure::Result, flags::Side};

pub(super) struct Memory {
    pub(super) pool: Pool,
    pub(super) timed: Pages,
    pub(super) background: Option<Pages>,
}

/// Twice the pages that the plan needs.
pub(super) fn pool(plan: &Plan, side: Side) -> Result<Pool> {
    pool_for(plan, side, 1)
}

pub(super) fn pool_for(plan: &Plan, side: Side, peers: usize) -> Result<Pool> {
    let (layout, device) = (plan.shape().layout(), plan.place.of(side));
    let pages = 2 * peers * (plan.shape().blocks + plan.background_blocks());
    // Built either way, since it refuses a size that the host cannot hold.
    match Pool::on_device(layout, pages, device)? {
        pool if !plan.caller_memory => return Ok(pool),
        pool => drop(pool),
    }
    Ok(Pool::wrap(layout, pages, one_for_each(layout.layers, layout.layer_bytes(pages), device)?)?)
}

impl Memory {
    /// Half of the pool's pages, in an order that differs between the sides.
    pub(super) fn claim(plan: &Plan, pool: &Pool, side: Side) -> Result<Self> {
        let (layout, blocks, extra) = (plan.shape().layout(), plan.shape().blocks, plan.background_blocks());
        let ids = shuffled(pool, side);
        let claim = |ids: &[PageId]| pool.claim(ids, ids.len() * layout.block_tokens, 0);
        let background = (extra > 0).then(|| claim(&ids[blocks..][..extra])).transpose()?;
        Ok(Self { timed: claim(&ids[..blocks])?, background, pool: pool.clone() })
    }
}

fn one_for_each(layers: usize, len: usize, device: Device) -> Result<Borrowed> {
    let Device::Cuda(ordinal) = device else { return Ok(Borrowed::from_buffers(vec![vec![1; len]; layers])) };
    let buffers: Vec<_> = (0..layers).map(|_| Buffer::new(Gpu::open(ordinal)?, len)).collect::<Result<_, _>>()?;
    let segments = buffers.iter().map(|buffer| Segment { address: buffer.address(), len }).collect();
    // SAFETY: each segment is a whole buffer, and the buffers are the owner.
    Ok(unsafe { Borrowed::new(device, segments, buffers) })
}

/// This process's peak resident memory, less its own pool and its mapping of the peer's.
pub(super) fn beyond_pools(plan: &Plan, pool: &Pool) -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let bytes = |field: &str| Some(status.split_once(field)?.1.split_whitespace().next()?.parse::<usize>().ok()? << 10);
    let heap_pool = pool
        .memory()
        .segments()
        .iter()
        .map(|segment| segment.len)
        .filter(|_| plan.caller_memory && pool.memory().device() == Device::Host);
    Some(bytes("VmHWM:")?.saturating_sub(bytes("RssShmem:")? + heap_pool.sum::<usize>()))
}
