//! The two signals that ask a server to stop.

use kvfabric_command::failure::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub(crate) struct Signals([Signal; 2]);

impl Signals {
    /// From here on, neither ends the process by itself.
    pub(crate) fn catch() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
