//! The authenticated QUIC session between two processes, which carries control messages and liveness.

mod channel;
mod congestion;
mod door;
mod endpoint;
mod key;
mod timers;
mod tls;
mod tuning;
mod version;

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use channel::{Channel, Inbox, Outbox};
pub use endpoint::Endpoint;
pub use key::Key;
pub(crate) use key::random;
use quinn::ConnectionError;
use serde::Serialize;
pub(crate) use tuning::probe_udp;
pub use version::Greeting;

use crate::Error;

/// Which end of a session this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The end that connected.
    Dialer,
    /// The end that listened.
    Listener,
}

/// A connection to a peer that has proved that it holds the cluster key. Clones share it.
#[derive(Clone, Debug)]
pub struct Session {
    connection: quinn::Connection,
    role: Role,
    local_ip: IpAddr,
    /// The minor version that the greeting settled on.
    minor: Arc<OnceLock<u32>>,
}

impl Session {
    fn new(connection: quinn::Connection, role: Role, local_ip: IpAddr) -> Self {
        Self { connection, role, local_ip, minor: Arc::default() }
    }

    /// Which end this is.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The address at which the peer reaches this host.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// Where the peer's packets come from.
    pub fn peer_address(&self) -> SocketAddr {
        canonical(self.connection.remote_address())
    }

    /// The current estimate of a round trip.
    pub fn round_trip(&self) -> Duration {
        self.connection.rtt()
    }

    /// Opens a channel, while the peer makes the same call. Its messages go ahead of the `quic` lane's data.
    pub async fn channel(&self) -> Result<Channel, Error> {
        let (send, receive) = self.stream().await?;
        let _ = send.set_priority(1);
        Ok(Channel::new(send, receive))
    }

    /// Ends the session, and tells the peer why. Messages not yet delivered are lost.
    pub fn close(&self, reason: &str) {
        self.connection.close(0u32.into(), reason.as_bytes());
    }

    /// Waits until the session ends, and says why it did.
    pub async fn closed(&self) -> Error {
        lost(self.connection.closed().await)
    }

    /// Sends messages on one of this session's channels. It then waits until they have left the process, for as long as
    /// `is_awaited` says so.
    pub async fn see_off<T: Serialize + Sync>(
        &self,
        outbox: &mut Outbox,
        messages: &[T],
        is_awaited: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let before = self.connection.stats();
        outbox.leaves_by = outbox.leaves_by.max(before.udp_tx.bytes);
        for message in messages {
            outbox.leaves_by += outbox.send_counted(message).await? as u64;
        }
        // quinn has no flush. But a channel's bytes go ahead of all others, so they are in the next stream frames.
        let has_left = |now: quinn::ConnectionStats| {
            now.frame_tx.stream > before.frame_tx.stream && now.udp_tx.bytes >= outbox.leaves_by
        };
        for look in (0..).take_while(|_| is_awaited() && !has_left(self.connection.stats())) {
            if look < 4 {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    }

    pub(crate) fn speaks_first_version(&self) -> bool {
        self.minor.get() == Some(&0)
    }

    pub(crate) fn connection(&self) -> &quinn::Connection {
        &self.connection
    }

    async fn admit(self, key: &Key) -> Result<Self, Error> {
        key.authenticate(&self).await?;
        tuning::trust(&self.connection);
        Ok(self)
    }

    async fn stream(&self) -> Result<(quinn::SendStream, quinn::RecvStream), Error> {
        paired_stream(&self.connection, self.role).await
    }
}

/// The next stream, which both ends must ask for in the same order.
pub(crate) async fn paired_stream(
    connection: &quinn::Connection,
    role: Role,
) -> Result<(quinn::SendStream, quinn::RecvStream), Error> {
    // QUIC announces a stream only with its first byte.
    if role == Role::Dialer {
        let (mut send, receive) = connection.open_bi().await.map_err(lost)?;
        send.write_all(&[0]).await.map_err(unwritable)?;
        Ok((send, receive))
    } else {
        let (send, mut receive) = connection.accept_bi().await.map_err(lost)?;
        read_exact(&mut receive, &mut [0]).await?;
        Ok((send, receive))
    }
}

pub(crate) async fn read_exact(stream: &mut quinn::RecvStream, bytes: &mut [u8]) -> Result<(), Error> {
    stream.read_exact(bytes).await.map_err(|error| match error {
        quinn::ReadExactError::ReadError(error) => unreadable(error),
        quinn::ReadExactError::FinishedEarly(_) => stream_ended(),
    })
}

pub(crate) fn unreadable(error: quinn::ReadError) -> Error {
    if let quinn::ReadError::ConnectionLost(error) = error { lost(error) } else { stream_ended() }
}

pub(crate) fn unwritable(error: quinn::WriteError) -> Error {
    if let quinn::WriteError::ConnectionLost(error) = error { lost(error) } else { stream_ended() }
}

pub(crate) fn stream_ended() -> Error {
    Error::Closed("the peer closed the connection".into())
}

fn lost(error: ConnectionError) -> Error {
    Error::Closed(match error {
        ConnectionError::TimedOut => "the peer stopped answering".into(),
        ConnectionError::Reset => "the peer restarted".into(),
        ConnectionError::LocallyClosed => "the session was closed".into(),
        ConnectionError::ApplicationClosed(close) if close.reason.is_empty() => return stream_ended(),
        ConnectionError::ApplicationClosed(close) => {
            format!("the peer closed the session: {}", String::from_utf8_lossy(&close.reason).escape_debug())
        }
        other => format!("the connection failed: {other}"),
    })
}

/// A socket that listens on `[::]` sees IPv4 peers as `::ffff:a.b.c.d`.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
