//! A cluster's processes: the [`router`] that clients call, our own [`worker`]s, and the [`store`].

#![allow(missing_docs, reason = "only the program uses this crate, and a flag's text would become its help")]

pub mod client;
mod etcd_flags;
mod flags;
pub mod messages;
pub mod router;
mod signals;
pub mod store;
mod wire;
pub mod worker;

pub use etcd_flags::Enlisting;
pub use kvfabric_discovery as discovery;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signals::Signals;
use wire::Wire;

/// The content type of `/metrics`.
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The parts of a time to first token. They do not overlap, and add up to it.
pub const STAGES: [&str; 8] =
    ["tokenize", "route", "prefill_queue", "prefill", "reserve", "transfer", "decode_queue", "emit"];

/// A task that ends when this is dropped.
struct Task(tokio::task::AbortHandle);

impl Task {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Raises the limit on open files as far as it goes, since each request under way takes some.
pub fn allow_all_files() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Where the libraries' sentences go.
fn log() -> discovery::Log {
    std::sync::Arc::new(kvfabric_command::output::progress)
}
