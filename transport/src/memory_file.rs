//! Host memory that another process can map.

use std::{os::fd::OwnedFd, ptr, sync::Arc};

use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create},
    mm::{MapFlags, ProtFlags, mmap, munmap},
};

use crate::{Error, Region, Span};

pub(crate) struct MemoryFile {
    file: Arc<OwnedFd>,
    span: Span,
}

impl MemoryFile {
    pub(crate) fn new(len: usize) -> Result<Self, Error> {
        Self::map(len, MapFlags::POPULATE)
    }

    /// Its pages take memory only once they are used.
    pub(crate) fn sparse(len: usize) -> Result<Self, Error> {
        Self::map(len, MapFlags::empty())
    }

    fn map(len: usize, flags: MapFlags) -> Result<Self, Error> {
        let map = || {
            let file = memfd_create("kvfabric-lane", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, len as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
            let address =
                unsafe { mmap(ptr::null_mut(), len, protection, MapFlags::SHARED | flags, &file, 0)? } as usize;
            Ok(Self { file: Arc::new(file), span: Span { address, len } })
        };
        map().map_err(Error::os)
    }

    pub(crate) fn address(&self) -> usize {
        self.span.address
    }

    pub(crate) fn region(&self) -> Region {
        Region { file: Some(self.file.clone()), ..Region::host(self.span) }
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whoever hands its spans out keeps this value alive behind their gates.
        let _ = unsafe { munmap(self.span.address as _, self.span.len) };
    }
}
