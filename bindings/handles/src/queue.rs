//! One queue for the ends of any number of operations.

use std::{
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::Arc,
    time::Duration,
};

use kvfabric::{Completions, HandoffId};

use crate::{Kind, Operation, Result, slot::Slot};

/// It does not keep its operations. One that is dropped ends, and is reported like any other.
pub struct Queue(Slot<Arc<Completions<()>>>);

impl Queue {
    /// An empty queue, which can serve several fabrics.
    pub fn new() -> Result<Self> {
        let completions = Completions::new().map_err(|error| Kind::Resource.because(error))?;
        Ok(Self(Slot::new(Arc::new(completions))))
    }

    /// It is readable while an id may be waiting.
    pub fn descriptor(&self) -> Result<RawFd> {
        Ok(self.completions()?.as_fd().as_raw_fd())
    }

    /// [`next`](Self::next) gives `id` once, when the operation has ended.
    pub fn add(&self, operation: &Operation, id: u128) -> Result<()> {
        self.completions()?.add(HandoffId(id), operation.ended());
        Ok(())
    }

    /// Gives none if nothing has ended within `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<u128>> {
        Ok(self.completions()?.next(timeout).map(|(id, ())| id.0))
    }

    fn completions(&self) -> Result<Arc<Completions<()>>> {
        self.0.with(|completions| Ok(completions.clone()))
    }
}
