//! Typed messages over a QUIC stream: a little-endian `u32` length, then the message in postcard format.

use serde::{Serialize, de::DeserializeOwned};

use super::{read_exact, unwritable};
use crate::Error;

const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// Reliable, ordered, encrypted messages of up to 1 MiB, in both directions.
#[derive(Debug)]
pub struct Channel {
    /// The direction to the peer.
    pub outbox: Outbox,
    /// The direction from the peer.
    pub inbox: Inbox,
}

impl Channel {
    pub(crate) fn new(send: quinn::SendStream, receive: quinn::RecvStream) -> Self {
        Self { outbox: Outbox { stream: send, leaves_by: 0 }, inbox: Inbox(receive) }
    }

    /// Sends `ours`, and receives the peer's message of the same type.
    pub async fn exchange<T: Serialize + DeserializeOwned + Sync>(&mut self, ours: &T) -> Result<T, Error> {
        tokio::try_join!(self.outbox.send(ours), self.inbox.receive()).map(|((), theirs)| theirs)
    }
}

/// The sending half of a [`Channel`]. Dropping it ends the direction after what was sent.
#[derive(Debug)]
pub struct Outbox {
    stream: quinn::SendStream,
    /// The least that the connection has sent once all that was [seen off](super::Session::see_off) has left.
    pub(super) leaves_by: u64,
}

impl Outbox {
    /// Queues a message. If the future is dropped, part of it may have gone, and the channel is of no further use.
    pub async fn send<T: Serialize + Sync>(&mut self, message: &T) -> Result<(), Error> {
        self.send_counted(message).await.map(drop)
    }

    /// Gives the message's size.
    pub(super) async fn send_counted<T: Serialize + Sync>(&mut self, message: &T) -> Result<usize, Error> {
        let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(|error| Error::Invalid(error.to_string()))?;
        let len = bytes.len() - 4;
        if len > MAX_MESSAGE_BYTES {
            return Err(Error::Invalid(format!("a message has {len} bytes, but the limit is {MAX_MESSAGE_BYTES}")));
        }
        bytes[..4].copy_from_slice(&(len as u32).to_le_bytes());
        self.stream.write_chunk(bytes.into()).await.map_err(unwritable)?;
        Ok(len)
    }

    /// Ends the direction, and waits until the peer's host has every message or is gone.
    pub async fn flush_and_end(mut self) {
        if self.stream.finish().is_ok() {
            let _ = self.stream.stopped().await;
        }
    }
}

/// The receiving half of a [`Channel`].
#[derive(Debug)]
pub struct Inbox(quinn::RecvStream);

impl Inbox {
    /// Waits for the next message. If the future is dropped, part of it may be lost, and the channel with it.
    ///
    /// Bytes after the end of a `T` are ignored, so that a later version can append fields.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let mut len = [0; 4];
        read_exact(&mut self.0, &mut len).await?;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_MESSAGE_BYTES {
            return Err(Error::Protocol(format!("a message has {len} bytes, but the limit is {MAX_MESSAGE_BYTES}")));
        }
        let mut bytes = vec![0; len];
        read_exact(&mut self.0, &mut bytes).await?;
        postcard::from_bytes(&bytes).map_err(|error| Error::Protocol(format!("a message is malformed ({error})")))
    }
}
