//! What lets a region or a fence be closed while hand-offs use it.

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::protocol::Key;

/// The hand-offs that use something. They are added, and it is closed, under the core's lock.
#[derive(Default)]
pub(crate) struct Users(Mutex<State>);

#[derive(Default)]
struct State {
    is_open: bool,
    /// Some may have ended.
    keys: Vec<Key>,
}

impl Users {
    pub(crate) fn set_open(&self, is_open: bool) {
        self.0.lock().is_open = is_open;
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.lock().is_open
    }

    pub(super) fn add(&self, key: Key, is_under_way: impl Fn(Key) -> bool) {
        let keys = &mut self.0.lock().keys;
        if keys.len() == keys.capacity() {
            keys.retain(|&key| is_under_way(key));
            keys.reserve(keys.len());
        }
        keys.push(key);
    }

    pub(super) fn close(&self) -> Vec<Key> {
        std::mem::take(&mut *self.0.lock()).keys
    }
}

/// A value's last field, whose drop says that the rest of it has been dropped.
#[derive(Default)]
pub(super) struct Alive(watch::Sender<()>);

impl Alive {
    pub(super) fn watch(&self) -> Gone {
        Gone(self.0.subscribe())
    }
}

#[derive(Clone)]
pub(crate) struct Gone(watch::Receiver<()>);

impl Gone {
    pub(crate) fn has_happened(&self) -> bool {
        self.0.has_changed().is_err()
    }

    pub(crate) async fn wait(mut self) {
        // Nothing is ever sent, so it ends only with the sender.
        let _ = self.0.changed().await;
    }
}
