//! Host memory for a caller to put its tensors in, which `shm` reads at full speed.

use std::{
    os::fd::BorrowedFd,
    sync::{Arc, Weak},
};

use kvfabric::{
    Device,
    pool::{Borrowed, HostMemory, Memory, Segment},
};
use parking_lot::Mutex;

use crate::Result;

static ALL: Mutex<Vec<Weak<HostMemory>>> = Mutex::new(Vec::new());

/// It is freed once this and every fabric over it are gone.
pub struct Allocation(Arc<HostMemory>);

impl Allocation {
    /// At least `bytes` bytes of zeros.
    pub fn new(bytes: usize) -> Result<Self> {
        let (memory, mut all) = (Arc::new(HostMemory::new(bytes)?), ALL.lock());
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&memory));
        Ok(Self(memory))
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.0.segments()[0].address
    }
}

/// The caller's tensors, with their file if they lie in an [`Allocation`]. Whether two fabrics over them get in each
/// other's way is the caller's business, as it is for any other memory.
pub(crate) struct CallersMemory {
    borrowed: Borrowed,
    allocation: Option<Arc<HostMemory>>,
    /// Whether it is the whole allocation, and not only the borrowed segments.
    is_widened: bool,
}

impl CallersMemory {
    /// For a cache, of which only the pages are ever written.
    pub(crate) fn around(borrowed: Borrowed) -> Self {
        let allocation = allocation_around(&borrowed);
        Self { is_widened: allocation.is_some(), allocation, borrowed }
    }

    /// For a region, all of which peers may write. A file must start where the memory does.
    pub(crate) fn exactly(borrowed: Borrowed) -> Self {
        let starts_there =
            |all: &Arc<HostMemory>| matches!(borrowed.segments(), [only] if only.address == all.segments()[0].address);
        Self { allocation: allocation_around(&borrowed).filter(starts_there), is_widened: false, borrowed }
    }
}

// SAFETY: it passes on the segments of one of two values that promise the same, and keeps both.
unsafe impl Memory for CallersMemory {
    fn device(&self) -> Device {
        self.borrowed.device()
    }

    fn segments(&self) -> &[Segment] {
        self.allocation.as_ref().filter(|_| self.is_widened).map_or(self.borrowed.segments(), |all| all.segments())
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        self.allocation.as_ref()?.file()
    }
}

fn allocation_around(borrowed: &Borrowed) -> Option<Arc<HostMemory>> {
    let holds_all = |memory: &Arc<HostMemory>| {
        let Segment { address, len } = memory.segments()[0];
        borrowed.segments().iter().all(|part| (address..address + len).contains(&part.address))
    };
    ALL.lock().iter().filter_map(Weak::upgrade).find(holds_all).filter(|_| borrowed.device() == Device::Host)
}
