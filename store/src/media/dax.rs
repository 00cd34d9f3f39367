//! A DAX device, which is how CXL memory appears. It can only be mapped, not read or written.

use std::{fs::File, io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::Blocking;

pub(super) struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    /// `len` must be a multiple of the device's alignment, and within its size.
    pub(super) fn new(file: &File, len: usize) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let address = unsafe { mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0)? };
        Ok(Self { address: address as usize, len })
    }

    fn place(&self, offset: u64, len: usize) -> io::Result<*mut u8> {
        match offset.checked_add(len as u64).is_some_and(|end| end <= self.len as u64) {
            true => Ok((self.address + offset as usize) as *mut u8),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Blocking for Mapping {
    fn bytes(&self) -> u64 {
        self.len as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        // SAFETY: the range lies in our mapping. If another process writes it, the checksum shows that.
        unsafe { ptr::copy_nonoverlapping(self.place(offset, into.len())?, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        // SAFETY: the range lies in our mapping, to which no reference exists.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.place(offset, from.len())?, from.len()) };
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every user of it borrowed this value.
        let _ = unsafe { munmap(self.address as _, self.len) };
    }
}
