//! The memory that requests' bodies may take together.
//!
//! When it runs out, the oldest upload that has not ended gives way, so that stalled ones keep nobody out.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Clone)]
pub(in crate::router) struct Uploads(Arc<Mutex<Budget>>);

struct Budget {
    free: usize,
    started: u64,
    /// Oldest first. Dropping a sender ends its upload.
    unfinished: BTreeMap<u64, (usize, oneshot::Sender<()>)>,
}

/// One body's share. Dropping it gives that back.
pub(in crate::router) struct Charge {
    uploads: Uploads,
    number: u64,
    /// Nothing until the upload has ended, since the budget keeps the count until then.
    settled: usize,
}

impl Uploads {
    pub(in crate::router) fn new(bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Budget { free: bytes, started: 0, unfinished: BTreeMap::new() })))
    }

    /// The receiver is ready once the upload has had to give way.
    pub(super) fn begin(&self) -> (Charge, oneshot::Receiver<()>) {
        let (alive, displaced) = oneshot::channel();
        let mut budget = self.0.lock();
        budget.started += 1;
        let number = budget.started;
        budget.unfinished.insert(number, (0, alive));
        (Charge { uploads: self.clone(), number, settled: 0 }, displaced)
    }
}

impl Charge {
    /// Says whether there was room, perhaps at the cost of older uploads.
    pub(super) fn grow(&self, bytes: usize) -> bool {
        let budget = &mut *self.uploads.0.lock();
        while budget.free < bytes {
            let mut older = budget.unfinished.range(..self.number);
            let Some((&oldest, &(held, _))) = older.find(|(_, (held, _))| *held > 0) else { return false };
            budget.unfinished.remove(&oldest);
            budget.free += held;
        }
        let Some((held, _)) = budget.unfinished.get_mut(&self.number) else { return false };
        *held += bytes;
        budget.free -= bytes;
        true
    }

    /// From now on it does not give way. Says whether that was in time.
    pub(super) fn settle(&mut self) -> bool {
        let upload = self.uploads.0.lock().unfinished.remove(&self.number);
        upload.map(|(held, _)| self.settled = held).is_some()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut budget = self.uploads.0.lock();
        let unsettled = budget.unfinished.remove(&self.number).map_or(0, |(held, _)| held);
        budget.free += self.settled + unsettled;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn only_an_older_unfinished_upload_gives_way_and_every_byte_comes_back() {
        let uploads = Uploads::new(10);
        let (mut whole, _) = uploads.begin();
        assert!(whole.grow(4) && whole.settle());
        let (mut stalled, mut displaced) = uploads.begin();
        let (newcomer, _alive) = uploads.begin();
        assert!(stalled.grow(3) && newcomer.grow(3));
        assert!(!stalled.grow(1));
        assert_eq!(displaced.try_recv(), Err(TryRecvError::Empty));

        assert!(newcomer.grow(3));
        assert_eq!(displaced.try_recv(), Err(TryRecvError::Closed));
        assert!(!newcomer.grow(1) && !stalled.settle());
        drop((whole, stalled, newcomer));
        assert_eq!(uploads.0.lock().free, 10);
    }
}
