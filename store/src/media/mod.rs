//! The media below memory: a disk and a DAX device, which hold the same format.

mod aio;
mod dax;
mod device;
mod format;
mod open;
mod volume;

use std::{fmt, path::PathBuf, sync::Arc};

pub use device::Blocking;
pub(crate) use device::{Buffer, Scratch};
pub(crate) use format::{RECORDS_IN_A_UNIT, checksum};
pub(crate) use volume::Volume;

use crate::{Error, shelf::Shelf};

/// Where a [`Server`](crate::Server) keeps blocks, and how many bytes it may take in each place.
#[derive(Clone)]
#[non_exhaustive]
pub struct Media {
    pub(crate) memory_bytes: usize,
    dax: Option<(PathBuf, Option<u64>)>,
    disk: Option<(PathBuf, Option<u64>)>,
    in_place_of_disk: Option<Arc<dyn Blocking>>,
}

impl Media {
    /// Main memory alone, of at least 1 MiB. Every block passes through it, and none may be larger than an eighth of it.
    pub fn new(memory_bytes: usize) -> Self {
        Self { memory_bytes, dax: None, disk: None, in_place_of_disk: None }
    }

    /// Adds a DAX device such as `/dev/dax0.0`, or a file to map. With no budget, it takes the whole.
    #[must_use]
    pub fn with_dax(self, path: impl Into<PathBuf>, bytes: impl Into<Option<u64>>) -> Self {
        Self { dax: Some((path.into(), bytes.into())), ..self }
    }

    /// Adds a block device or a file. With no budget, it takes the whole, so a new file needs one.
    #[must_use]
    pub fn with_disk(self, path: impl Into<PathBuf>, bytes: impl Into<Option<u64>>) -> Self {
        Self { disk: Some((path.into(), bytes.into())), ..self }
    }

    /// For tests and benchmarks, which need a disk that is slow, failing or huge.
    #[doc(hidden)]
    #[must_use]
    pub fn with_stand_in_for_disk(self, disk: Arc<dyn Blocking>) -> Self {
        Self { in_place_of_disk: Some(disk), ..self }
    }

    /// Fastest first, each with the entries that it holds.
    pub(crate) async fn open(&self) -> Result<Vec<(Volume, Shelf)>, Error> {
        let mut volumes = Vec::new();
        if let Some((path, budget)) = &self.dax {
            volumes.push(open::dax(path, *budget).await?);
        }
        if let Some((path, budget)) = &self.disk {
            volumes.push(open::disk(path, *budget).await?);
        } else if let Some(disk) = &self.in_place_of_disk {
            volumes.push(open::stand_in(disk.clone()).await?);
        }
        Ok(volumes)
    }
}

impl fmt::Debug for Media {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { memory_bytes, dax, disk, .. } = self;
        f.debug_struct("Media").field("memory_bytes", memory_bytes).field("dax", dax).field("disk", disk).finish()
    }
}
