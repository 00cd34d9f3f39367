//! The first message of a session, which names its protocol, such as `kvfabric hand-off 1.0`.

use super::{Channel, Session};
use crate::Error;

impl Session {
    /// Opens the first channel, and gives it with the lower of the two sides' minor versions, which both then speak.
    ///
    /// Another protocol or major version ends the session, with an error on both sides that names the two.
    pub async fn greet(&self, protocol: &str, [major, minor]: [u32; 2]) -> Result<(Channel, u32), Error> {
        let (mut channel, stem) = (self.channel().await?, format!("kvfabric {protocol} {major}."));
        let ours = format!("{stem}{minor}");
        let theirs = channel.exchange(&ours).await?;
        if let Some(their_minor) = theirs.strip_prefix(&stem).and_then(|minor| minor.parse::<u32>().ok()) {
            return Ok((channel, *self.minor.get_or_init(|| minor.min(their_minor))));
        }
        let theirs = theirs.chars().take(64).collect();
        // The peer comes to the same conclusion, if it gets our greeting before the session ends.
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), channel.outbox.flush_and_end()).await;
        Err(Error::Incompatible { ours, theirs })
    }
}
