//! The streams on which a GPU gathers and scatters slices, which all lanes share.

use std::sync::Arc;

use kvfabric_cuda::{Copier, Gpu};
use parking_lot::{Condvar, Mutex};

use crate::{Error, per_process::PerProcess};

/// While one's kernel runs, the others list the pieces of the next slices.
pub(crate) const COPIERS: usize = 4;

static OF_EACH_GPU: PerProcess<u32, Copiers> = PerProcess::new();

pub(crate) struct Copiers {
    idle: Mutex<Vec<Copier>>,
    returned: Condvar,
}

impl Copiers {
    pub(crate) fn of(gpu: Gpu) -> Result<Arc<Self>, Error> {
        OF_EACH_GPU.get_or_make(gpu.ordinal(), || {
            let idle = (0..COPIERS).map(|_| Copier::new(gpu)).collect::<Result<_, _>>()?;
            Ok(Self { idle: Mutex::new(idle), returned: Condvar::new() })
        })
    }

    /// It waits at most for another thread's copy, and so never for a peer.
    pub(crate) fn with<T>(&self, copy: impl FnOnce(&mut Copier) -> T) -> T {
        let mut idle = self.idle.lock();
        self.returned.wait_while(&mut idle, |idle| idle.is_empty());
        let mut copier = idle.pop().expect("the wait ends when there is one");
        drop(idle);
        let result = copy(&mut copier);
        self.idle.lock().push(copier);
        self.returned.notify_one();
        result
    }
}
