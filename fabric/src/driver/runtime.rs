//! The fabric's own threads, which last as long as any handle to it.

use std::{
    num::NonZero,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

use super::{Awaited, Core, Host, control::FAREWELL, meeting::Guests, watcher::Watcher};
use crate::{Cache, Error, Options, transport};

/// They register and map memory while lanes open, and end soon after.
const SET_UP_THREADS: usize = 8;

pub(crate) struct Running {
    pub(crate) host: Arc<Host>,
    /// Taken only on drop.
    runtime: Option<Runtime>,
    handle: tokio::runtime::Handle,
    listening: JoinHandle<()>,
    watcher: Watcher,
}

impl Running {
    pub(crate) fn start(cache: Cache, options: Options, guests: Option<Guests>) -> Result<Self, Error> {
        // Only the `quic` lane does heavy work here, and one session's share of it cannot be split.
        let threads = (thread::available_parallelism().map_or(1, NonZero::get) / 4).clamp(1, 4);
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("kvfabric")
            .max_blocking_threads(SET_UP_THREADS)
            .thread_keep_alive(Duration::from_millis(100))
            .enable_all()
            .build();
        let runtime = runtime.map_err(transport::Error::from)?;
        let handle = runtime.handle().clone();
        let _inside = handle.enter();
        let host = match Host::new(cache, options, guests) {
            Ok(host) => Arc::new(host),
            Err(error) => {
                // Dropping a runtime would panic if the caller is inside another.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let core = host.core.clone();
        let patience = host.options.patience();
        handle.spawn(async move { tokio::join!(core.keep_time(), core.watch_rails(patience)) });
        Ok(Self {
            listening: handle.spawn(host.clone().listen()),
            host,
            runtime: Some(runtime),
            handle: handle.clone(),
            watcher: Watcher::default(),
        })
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.host.core
    }

    pub(crate) fn watch(&self, awaited: Awaited) {
        self.watcher.watch(&self.host.core, awaited);
    }

    pub(crate) fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.handle.spawn(task)
    }
}

impl Drop for Running {
    /// Waits until the peers have every commit and the port is free, so that the process may exit or listen again.
    fn drop(&mut self) {
        self.listening.abort();
        let (Some(runtime), host, (done, finished)) = (self.runtime.take(), self.host.clone(), mpsc::channel::<()>())
        else {
            return;
        };
        // A runtime cannot be waited for from inside another, where the caller may be.
        let closer = thread::Builder::new().name("kvfabric-close".into()).spawn(move || {
            runtime.block_on(host.leave());
            drop((runtime, host, done));
        });
        if closer.is_ok() {
            let _ = finished.recv_timeout(3 * FAREWELL);
        }
    }
}
