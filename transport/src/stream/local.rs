//! A lane's sockets between two processes of one host.

use std::io;

use tokio::net::{UnixListener, UnixStream};

use super::Invitation;
use crate::{Error, Role, Setup, session::random};

/// An abstract name leaves no file behind, and reaching it proves that both sides share a host.
fn socket_path(name: [u8; 16]) -> String {
    format!("\0kvfabric-{:032x}", u128::from_le_bytes(name))
}

/// One socket is enough to say where the bytes are. Protocol 1.0 has one for each stream and direction.
pub(crate) async fn connect_locally(setup: &mut Setup, streams: usize) -> Result<Vec<UnixStream>, Error> {
    let sockets = if setup.is_duplex { 1 } else { 2 * streams };
    if setup.role == Role::Listener {
        let invitation = Invitation::new(random()?, sockets)?;
        let listener = UnixListener::bind(socket_path(invitation.address))?;
        setup.channel.outbox.send(&invitation).await?;
        return invitation.host(|| async { Ok(listener.accept().await?.0) }).await;
    }
    let invitation: Invitation<[u8; 16]> = setup.channel.inbox.receive().await?;
    let path = socket_path(invitation.address);
    let elsewhere = |error: io::Error| match error.kind() {
        io::ErrorKind::ConnectionRefused => {
            Error::Unavailable("the two sides are on different hosts, or in different network namespaces".into())
        }
        _ => error.into(),
    };
    invitation.attend(sockets, || async { UnixStream::connect(&path).await.map_err(elsewhere) }).await
}
