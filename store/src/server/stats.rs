//! What a store tells of itself.

use serde::{Deserialize, Serialize};

/// What a [`Server`](crate::Server) holds, and what it has done since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Fastest first.
    pub media: Vec<MediumStats>,
    /// The memory of all their indexes.
    pub index_bytes: u64,
    /// The fabrics that use it now.
    pub ranks: u64,
    /// The blocks that look-ups have asked for.
    pub asked_blocks: u64,
    /// Those of them that it had in every group with pages.
    pub found_blocks: u64,
    /// What clients have saved.
    pub put_bytes: u64,
    /// What it has sent them.
    pub got_bytes: u64,
}

/// One medium's part of the [`Stats`]. An entry is one rank's page of one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MediumStats {
    /// `memory`, `dax` or `disk`.
    pub name: String,
    /// The room for entries.
    pub capacity_bytes: u64,
    /// What entries take now.
    pub used_bytes: u64,
    /// What pins keep of that.
    pub pinned_bytes: u64,
    /// How many it holds now.
    pub entries: u64,
    /// How many have made room for others.
    pub evicted: u64,
    /// How many were dropped because they could not be read, or had a wrong checksum.
    pub damaged: u64,
    /// How many it did not get, because a write failed or it had fallen behind.
    pub not_written: u64,
    /// What has been read from it into memory.
    pub read_bytes: u64,
    /// What has been written to it from memory.
    pub written_bytes: u64,
}
