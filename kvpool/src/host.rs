//! Host memory that another process can map: a sealed `memfd`, on huge pages where the kernel grants them.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    ptr,
};

use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create},
    io::Errno,
    mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap},
};

use crate::{Device, Error, Memory, Segment, error::within, free_memory::available_bytes};

const HUGE_PAGE: usize = 2 << 20;
/// From `linux/mman.h`. The `libc` crate has it for glibc targets only.
const MADV_COLLAPSE: i32 = 25;

/// Zeroed host memory that a peer on this host can map, so that `shm` reads it at full speed.
#[derive(Debug)]
pub struct HostMemory {
    file: OwnedFd,
    /// The address space taken, a huge page more than needed so that the segment can be aligned.
    reserved: Segment,
    segment: [Segment; 1],
}

impl HostMemory {
    /// Allocates at least `bytes` bytes, all of them resident.
    pub fn new(bytes: usize) -> Result<Self, Error> {
        within("the size in bytes", bytes, 1, 1 << 48)?;
        let gib = |bytes: usize| bytes as f64 / f64::from(1 << 30);
        let refuse = |why: String| Error::Memory(format!("the pool needs {:.1} GiB, but {why}", gib(bytes)));
        // A memfd is not charged when it is sized, so a pool that is too large would end in the OOM killer.
        match available_bytes(Path::new("/")) {
            Some(free) if bytes > free => Err(refuse(format!("only {:.1} GiB are free; use fewer pages", gib(free)))),
            _ => Self::map(bytes).map_err(|error| refuse(format!("the system refused: {error}"))),
        }
    }

    fn map(bytes: usize) -> io::Result<Self> {
        let len = if bytes < HUGE_PAGE / 2 { bytes } else { bytes.next_multiple_of(HUGE_PAGE) };
        let file = memfd_create("kvfabric-pool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, len as u64)?;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, ProtFlags::empty(), MapFlags::PRIVATE)? };
        let reserved = Segment { address: start as usize, len: len + HUGE_PAGE };
        let address = reserved.address.next_multiple_of(HUGE_PAGE);
        let memory = Self { file, reserved, segment: [Segment { address, len }] };
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range lies inside the reservation above, which nothing uses.
        unsafe { mmap(address as _, len, protection, flags, &memory.file, 0)? };
        memory.populate()?;
        // Peers get this file. The seals keep them from resizing it, and from mapping it writable (Linux 5.1).
        fcntl_add_seals(&memory.file, SealFlags::SHRINK | SealFlags::GROW)?;
        let _ = fcntl_add_seals(&memory.file, SealFlags::FUTURE_WRITE);
        Ok(memory)
    }

    /// Faults every page in now, so that no hand-off pays for it.
    fn populate(&self) -> io::Result<()> {
        let [Segment { address, len }] = self.segment;
        let touch = |step: usize| {
            // SAFETY: each address lies in our new, writable mapping, which holds only zeros.
            (0..len).step_by(step).for_each(|at| unsafe { ptr::write_volatile((address + at) as *mut u8, 0) });
        };
        // Most systems give shared memory no huge pages unasked, but MADV_COLLAPSE (Linux 6.1) overrides that for any
        // range with a page in it. Where it fails, small pages serve.
        touch(HUGE_PAGE);
        for at in (0..len / HUGE_PAGE).map(|index| address + index * HUGE_PAGE) {
            // SAFETY: the advice changes how our own mapping is backed, not what it holds.
            unsafe { libc::madvise(at as _, HUGE_PAGE, MADV_COLLAPSE) };
        }
        // SAFETY: as above.
        match unsafe { madvise(address as _, len, Advice::LinuxPopulateWrite) } {
            Err(Errno::INVAL) => touch(4096), // Before Linux 5.14.
            other => other?,
        }
        Ok(())
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every user of it held this value alive.
        let _ = unsafe { munmap(self.reserved.address as _, self.reserved.len) };
    }
}

// SAFETY: the segment is a writable mapping that lasts until drop.
unsafe impl Memory for HostMemory {
    fn device(&self) -> Device {
        Device::Host
    }

    fn segments(&self) -> &[Segment] {
        &self.segment
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}
