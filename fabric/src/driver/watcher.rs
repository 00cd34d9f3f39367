//! Turns a device's events into releases, on a thread of its own, so that the compute stream waits for nothing.

use std::{
    io,
    sync::{Arc, OnceLock, mpsc},
    thread,
};

use super::Core;
use crate::{cuda::Event, protocol::Key};

/// A release to make once an event has passed.
pub(crate) struct Awaited {
    pub(crate) event: Event,
    pub(crate) key: Key,
    pub(crate) layer: usize,
    pub(crate) end: usize,
}

/// The thread starts with the first event, and ends once this is dropped and the last event has passed.
#[derive(Default)]
pub(super) struct Watcher(OnceLock<io::Result<mpsc::Sender<Awaited>>>);

impl Watcher {
    pub(super) fn watch(&self, core: &Arc<Core>, awaited: Awaited) {
        match self.0.get_or_init(|| start(core.clone())) {
            Ok(queue) => {
                core.with(|machine, _| machine.sends.promise(awaited.key));
                let _ = queue.send(awaited);
            }
            Err(error) => core.with(|machine, now| machine.cancel(awaited.key, &error.to_string(), now)),
        }
    }
}

fn start(core: Arc<Core>) -> io::Result<mpsc::Sender<Awaited>> {
    let (queue, queued) = mpsc::channel();
    thread::Builder::new().name("kvfabric-events".into()).spawn(move || {
        for Awaited { event, key, layer, end } in queued {
            let passed = event.wait();
            core.with(|machine, now| match passed {
                Ok(()) => machine.sends.fulfil(key, layer, end, now),
                Err(error) => machine.cancel(key, &error.to_string(), now),
            });
        }
    })?;
    Ok(queue)
}
