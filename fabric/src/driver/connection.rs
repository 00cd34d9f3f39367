//! One session with a peer, as its handles and tasks see it.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use tokio::sync::Notify;

use super::rail_table::RailTable;
use crate::{
    Error, Layout,
    protocol::{PeerId, Terms},
};

pub(crate) struct Connection {
    pub(crate) id: PeerId,
    pub(crate) terms: Arc<Terms>,
    /// See [`Peer::layout`](crate::Peer::layout).
    pub(crate) layout: Layout,
    /// The lane in words, and why faster ones were passed over.
    pub(crate) choice: String,
    pub(crate) rails: RailTable,
    /// Why the session ended. It is set under the core's lock.
    pub(super) cause: OnceLock<String>,
    pub(super) has_ended: Notify,
}

impl Connection {
    pub(super) fn new(id: PeerId, terms: Terms, layout: Layout, choice: String, rails: RailTable) -> Self {
        Self { id, terms: Arc::new(terms), layout, choice, rails, cause: OnceLock::new(), has_ended: Notify::new() }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.terms.address
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.cause.get().map_or(Ok(()), |cause| Err(Error::PeerLost { address: self.address(), cause: cause.clone() }))
    }

    /// Fails for a peer of the first release, to which only the fabric's first cache is open.
    pub(crate) fn check_knows_regions(&self) -> Result<(), Error> {
        if self.terms.minor == 0 {
            let fault = format!("the peer at {} speaks protocol 1.0, which has no added memory", self.address());
            return Err(Error::Invalid(format!("{fault}; upgrade the peer")));
        }
        Ok(())
    }

    pub(crate) async fn ended(&self) -> Error {
        loop {
            let ended = self.has_ended.notified();
            match self.check() {
                Ok(()) => ended.await,
                Err(error) => return error,
            }
        }
    }
}
