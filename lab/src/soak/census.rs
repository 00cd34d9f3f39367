//! What a process holds.

use std::fs;

use kvfabric::Cache;
use serde::{Deserialize, Serialize};

use crate::failure::Result;

/// Reasons kept for latecomers, and grown tables, all of them bounded.
const HEAP_SLACK: usize = 2 << 20;
/// A thread gets its buffers when it first codes.
const THREAD_SLACK: usize = 512 << 10;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Census {
    pub(super) pages: usize,
    pub(super) descriptors: usize,
    pub(super) threads: usize,
    /// Of pools and staging buffers, its own and its peers'.
    pub(super) mappings: usize,
    pub(super) heap_bytes: usize,
}

impl Census {
    pub(super) fn take(cache: &Cache) -> Result<Self> {
        Ok(Self {
            pages: cache.usage().iter().map(|usage| usage.held).sum(),
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            threads: fs::read_dir("/proc/self/task")?.count(),
            mappings: fs::read_to_string("/proc/self/maps")?.matches("memfd:kvfabric").count(),
            heap_bytes: heap_bytes(),
        })
    }

    pub(super) fn exceeds(&self, start: &Self) -> bool {
        let counts = |of: &Self| [of.pages, of.descriptors, of.threads, of.mappings];
        counts(self).into_iter().zip(counts(start)).any(|(now, then)| now > then)
            || self.heap_bytes > start.heap_bytes + HEAP_SLACK + self.threads * THREAD_SLACK
    }
}

/// What is allocated, which unlike the resident size leaves out the freed memory that glibc keeps.
#[cfg(target_env = "gnu")]
fn heap_bytes() -> usize {
    // SAFETY: it only reads the allocator's counts.
    let counts = unsafe { libc::mallinfo() };
    counts.uordblks as u32 as usize + counts.hblkhd as u32 as usize
}

#[cfg(not(target_env = "gnu"))]
fn heap_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.split_once("RssAnon:").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    kib.unwrap_or(0usize) << 10
}
