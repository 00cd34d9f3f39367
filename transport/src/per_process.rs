//! Resources that all the fabrics of a process share.

use std::{
    process,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::Mutex;

use crate::Error;

/// One value for each key, which lives as long as somebody uses it.
pub(crate) struct PerProcess<K, T>(OnceLock<Box<Generation<K, T>>>);

/// A forked child has its parent's values but not their threads, and may have inherited a held lock. So it starts a
/// generation of its own.
struct Generation<K, T> {
    process: u32,
    values: Mutex<Vec<(K, Weak<T>)>>,
    child: PerProcess<K, T>,
}

impl<K: PartialEq, T> PerProcess<K, T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn get(&self, key: &K) -> Option<Arc<T>> {
        find(&self.values().lock(), key)
    }

    pub(crate) fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<T, Error>) -> Result<Arc<T>, Error> {
        let mut values = self.values().lock();
        if let Some(value) = find(&values, &key) {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        values.retain(|(_, value)| value.strong_count() > 0);
        values.push((key, Arc::downgrade(&value)));
        Ok(value)
    }

    fn values(&self) -> &Mutex<Vec<(K, Weak<T>)>> {
        let process = process::id();
        let first = || Box::new(Generation { process, values: Mutex::default(), child: Self::new() });
        let generation = self.0.get_or_init(first);
        if generation.process == process { &generation.values } else { generation.child.values() }
    }
}

fn find<K: PartialEq, T>(values: &[(K, Weak<T>)], key: &K) -> Option<Arc<T>> {
    values.iter().filter(|(known, _)| known == key).find_map(|(_, value)| value.upgrade())
}
