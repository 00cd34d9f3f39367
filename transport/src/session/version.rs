//! The first message of a session, which names its protocol, such as `kvfabric hand-off 1.0`.

use super::{Channel, Session};
use crate::Error;

/// A peer's greeting that has not been answered yet.
#[derive(Debug)]
pub struct Greeting {
    /// Where it came.
    pub session: Session,
    channel: Channel,
    theirs: String,
}

impl Session {
    /// Opens the first channel, and gives it with the lower of the two sides' minor versions, which both then speak.
    ///
    /// Another protocol or major version ends the session, with an error on both sides that names the two.
    pub async fn greet(&self, protocol: &str, version: [u32; 2]) -> Result<(Channel, u32), Error> {
        let mut channel = self.channel().await?;
        let theirs = channel.exchange(&words(protocol, version)).await?;
        Greeting { session: self.clone(), channel, theirs }.agree(protocol, version).await
    }

    /// In place of [`greet`](Self::greet), for a listener that speaks several protocols.
    pub async fn hear_greeting(&self) -> Result<Greeting, Error> {
        let mut channel = self.channel().await?;
        let theirs = channel.inbox.receive().await?;
        Ok(Greeting { session: self.clone(), channel, theirs })
    }
}

impl Greeting {
    /// Whether the peer speaks this protocol, in any version.
    pub fn names(&self, protocol: &str) -> bool {
        self.theirs.starts_with(&format!("kvfabric {protocol} "))
    }

    /// Ends as [`Session::greet`] does.
    pub async fn answer(mut self, protocol: &str, version: [u32; 2]) -> Result<(Channel, u32), Error> {
        self.channel.outbox.send(&words(protocol, version)).await?;
        self.agree(protocol, version).await
    }

    async fn agree(self, protocol: &str, [major, minor]: [u32; 2]) -> Result<(Channel, u32), Error> {
        let Self { session, channel, theirs } = self;
        let stem = format!("kvfabric {protocol} {major}.");
        if let Some(their_minor) = theirs.strip_prefix(&stem).and_then(|minor| minor.parse::<u32>().ok()) {
            return Ok((channel, *session.minor.get_or_init(|| minor.min(their_minor))));
        }
        // The peer comes to the same conclusion, if it gets our greeting before the session ends.
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), channel.outbox.flush_and_end()).await;
        Err(Error::Incompatible { ours: words(protocol, [major, minor]), theirs: theirs.chars().take(64).collect() })
    }
}

fn words(protocol: &str, [major, minor]: [u32; 2]) -> String {
    format!("kvfabric {protocol} {major}.{minor}")
}
