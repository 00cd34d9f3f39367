//! A runtime that may be dropped anywhere, even inside another.

use std::{thread, time::Duration};

use tokio::runtime::{Builder, Handle, Runtime};

use crate::Error;

/// A fabric may take three seconds to leave its peers.
const STOP_WITHIN: Duration = Duration::from_secs(4);

/// Dropping it drops its tasks, and waits for that.
pub(crate) struct Threads {
    runtime: Option<Runtime>,
    pub(crate) handle: Handle,
}

impl Threads {
    pub(crate) fn start(name: &str, count: usize) -> Result<Self, Error> {
        let runtime = Builder::new_multi_thread().worker_threads(count).thread_name(name).enable_all().build();
        let runtime = runtime.map_err(|error| kvfabric::Error::Transport(error.into()))?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        let runtime = self.runtime.take();
        let closer = thread::Builder::new().spawn(|| runtime.map(|runtime| runtime.shutdown_timeout(STOP_WITHIN)));
        let _ = closer.map(thread::JoinHandle::join);
    }
}
