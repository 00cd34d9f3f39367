//! Read access to the memory of another process on this host.

use std::{
    fs, io,
    os::fd::OwnedFd,
    ptr,
    time::{Duration, Instant},
};

use rustix::{
    fs::{SealFlags, fcntl_get_seals, fstat},
    mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap},
};

use crate::{
    Error, Span,
    copy::copy_part,
    payload::consume,
    stream::{MAX_IOV, PeerReader, PeerRegions, checked},
};

/// About 0.1 ms of copying.
const STEP_BYTES: usize = 1 << 20;
const HUGE_PAGE: usize = 2 << 20;

pub(super) struct PeerMemory {
    regions: PeerRegions,
    mappings: Vec<Mapping>,
    /// For the regions that have no file, if there are any.
    process: Option<libc::pid_t>,
}

impl PeerMemory {
    /// Maps each region that has a file. The others are read from `process`, which must have passed [`check_access`].
    pub(super) fn new(shown: Vec<(Span, Option<OwnedFd>)>, process: Option<libc::pid_t>) -> Result<Self, Error> {
        let mut regions = Vec::new();
        let mut mappings = Vec::new();
        for (region, file) in shown {
            let mapping = file.map(|file| map(&file, region.len)).transpose()?;
            regions.push((region, mapping.as_ref().map(|mapping| mapping.address)));
            mappings.extend(mapping);
        }
        // A peer with other memory too shows the buffer that it gathers in, which may never be used.
        mappings.iter().filter(|_| process.is_none()).for_each(Mapping::populate);
        Ok(Self { regions: PeerRegions::new(regions), mappings, process })
    }

    pub(super) fn method(&self) -> &'static str {
        match (self.process, self.mappings.is_empty()) {
            (None, _) => "one copy from a read-only mapping",
            (Some(_), true) => "one copy by process_vm_readv",
            (Some(_), false) => "one copy by process_vm_readv, or from a mapping",
        }
    }
}

impl PeerReader for PeerMemory {
    fn regions(&self) -> &PeerRegions {
        &self.regions
    }

    fn step_bytes(&self) -> usize {
        STEP_BYTES
    }

    unsafe fn read(&self, from: &mut [Span], to: &mut [Span], large: bool) -> Result<(), Error> {
        if let Some(from) = self.regions.mapped(from) {
            // SAFETY: `from` lies in our mappings, and the caller vouches for `to`.
            unsafe { copy_part(&from, to, large) };
            return Ok(());
        }
        let process = self.process.expect("there is one if a region is not mapped");
        // SAFETY: the caller vouches for `to`.
        let copied = unsafe { read_all(process, from, to) };
        copied.map_err(|error| Error::Closed(format!("the peer's memory is gone ({error})")))
    }
}

/// Checks that the system lets us read a region of another process.
pub(super) fn check_access(process: libc::pid_t, region: Span) -> io::Result<()> {
    let mut byte = 0u8;
    let local = Span { address: &raw mut byte as usize, len: 1 };
    // SAFETY: `local` is the byte above.
    unsafe { read_process(process, &[Span { len: 1, ..region }], &[local]) }.map(drop)
}

fn map(file: &OwnedFd, len: usize) -> Result<Mapping, Error> {
    // Reading past the end of a mapped file is a SIGBUS, so the file must be long enough and unable to shrink.
    let sealed = fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if !sealed || fstat(file).map_err(Error::os)?.st_size.unsigned_abs() < len as u64 {
        return Err(Error::Protocol("its memory file is too short, or not sealed against shrinking".into()));
    }
    Mapping::new(file, len).map_err(Error::os)
}

/// A read-only mapping of a file, aligned so that the file's huge pages can be mapped as such.
struct Mapping {
    address: usize,
    len: usize,
    reserved: Span,
}

impl Mapping {
    fn new(file: &OwnedFd, len: usize) -> rustix::io::Result<Self> {
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, ProtFlags::empty(), MapFlags::PRIVATE)? };
        let reserved = Span { address: start as usize, len: len + HUGE_PAGE };
        let mapping = Self { address: reserved.address.next_multiple_of(HUGE_PAGE), len, reserved };
        // SAFETY: the range lies inside the reservation above, which nothing uses.
        unsafe { mmap(mapping.address as _, len, ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, file, 0)? };
        Ok(mapping)
    }

    /// Fills the page tables now, so that the first hand-offs do not pay for it. On small pages a large pool would take
    /// seconds, so the rest is left to faults.
    fn populate(&self) {
        let began = Instant::now();
        for at in (0..self.len).step_by(32 * HUGE_PAGE).take_while(|_| began.elapsed() < Duration::from_millis(200)) {
            let len = (self.len - at).min(32 * HUGE_PAGE);
            // SAFETY: the advice changes nothing that our mapping holds.
            let _ = unsafe { madvise((self.address + at) as _, len, Advice::LinuxPopulateRead) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every reader of it borrowed this value.
        let _ = unsafe { munmap(self.reserved.address as _, self.reserved.len) };
    }
}

/// # Safety
///
/// `local` must be writable.
unsafe fn read_process(pid: libc::pid_t, remote: &[Span], local: &[Span]) -> io::Result<usize> {
    let count = |spans: &[Span]| spans.len().min(MAX_IOV) as _;
    // SAFETY: a `Span` is an `iovec`. The caller vouches for the local ones, and the kernel checks the remote ones.
    checked(unsafe {
        libc::process_vm_readv(pid, local.as_ptr().cast(), count(local), remote.as_ptr().cast(), count(remote), 0)
    })
}

/// # Safety
///
/// `local` must be writable.
unsafe fn read_all(pid: libc::pid_t, mut remote: &mut [Span], mut local: &mut [Span]) -> io::Result<()> {
    while !local.is_empty() {
        // SAFETY: the caller vouches for `local`.
        let read = unsafe { read_process(pid, remote, local)? };
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let done = (consume(remote, read), consume(local, read));
        (remote, local) = (&mut remote[done.0..], &mut local[done.1..]);
    }
    Ok(())
}

/// What, if anything, keeps sibling processes on this host from reading each other's memory.
pub(super) fn cross_memory_obstacle() -> Option<String> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?;
    (scope.trim() != "0")
        .then(|| format!("kernel.yama.ptrace_scope is {}, unless you have CAP_SYS_PTRACE", scope.trim()))
}
