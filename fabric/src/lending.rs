//! What a store and its clients need of a fabric: hand-offs of pages that the caller keeps, and a fabric that meets a
//! cache of any shape. It is no part of the public interface.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use crate::{
    Cache, DType, Error, Fabric, Group, HandoffId, Key, Options, Peer, Pending, Plane, Report, Sending, Table,
    driver::{Outbound, Running},
    pool::Outline,
    protocol::{Released, SendSpec},
    region::Found,
    transport::Greeting,
};

/// Pages for one hand-off, of which no ledger knows.
pub struct Lent {
    /// The fabric's own cache, or in a store, [packed](Outline::packed) pages in that cache's memory.
    pub cache: Cache,
    /// One for each group.
    pub tables: Vec<Table>,
    /// It is dropped once no lane can touch the pages any more.
    pub keeper: Box<dyn Any + Send>,
}

impl Fabric {
    /// A fabric over `bytes` of host memory, which takes on the model and the packed shape of each peer that dials it.
    ///
    /// A dialer that speaks another protocol than that of hand-offs is passed on through the channel.
    #[doc(hidden)]
    pub fn for_store(bytes: usize, options: Options) -> Result<(Self, mpsc::Receiver<Greeting>), Error> {
        let memory = Group::slots("store", 1).with_layer("store", [Plane::new("bytes", DType::Fp8, 1, bytes)]);
        let (guests, arrivals) = mpsc::channel(1);
        Ok((Self(Arc::new(Running::start(Cache::new(vec![memory])?, options, Some(guests))?)), arrivals))
    }

    /// What its peers know this life of the fabric by.
    #[doc(hidden)]
    pub fn node(&self) -> u128 {
        self.0.host.node
    }

    /// Waits until the fabric with this [`node`](Self::node) is a peer.
    #[doc(hidden)]
    pub async fn peer_of(&self, node: u128) -> Peer {
        Peer::new(self.0.clone(), self.0.host.peers.wait_for(node).await)
    }

    /// Whether a send whose deadline is before `horizon` has bytes that are released and have not landed.
    #[doc(hidden)]
    pub fn is_sending_before(&self, horizon: Instant) -> bool {
        self.0.core().with(|machine, _| machine.sends.is_busy_before(horizon))
    }

    #[doc(hidden)]
    pub fn options(&self) -> &Options {
        &self.0.host.options
    }
}

impl Options {
    #[doc(hidden)]
    pub fn model(&self) -> &str {
        &self.model
    }

    #[doc(hidden)]
    pub fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }

    #[doc(hidden)]
    pub fn peer_timeout(&self) -> Duration {
        self.peer_timeout
    }
}

impl Peer {
    /// This side's shape in the session.
    #[doc(hidden)]
    pub fn own_outline(&self) -> &Outline {
        &self.connection.terms.ours
    }

    /// Nothing is released yet.
    ///
    /// # Safety
    ///
    /// The cache must have [this side's outline](Self::own_outline), and the tables' pages must lie in the fabric's
    /// memory. Nothing may write what has been released for as long as the keeper lives.
    #[doc(hidden)]
    pub unsafe fn send_lent(&self, id: HandoffId, lent: Lent, deadline: Instant) -> Result<Sending, Error> {
        let Lent { cache, tables, keeper } = lent;
        let held = tables.iter().map(|table| table.start..table.tokens).collect();
        let released = Released::new(cache.outline().clone(), held, 0);
        let spec = SendSpec { peer: Some(self.connection.id), id, released, deadline };
        let (loan, outcome) = Outbound::of_lent(cache, tables, keeper);
        let key = self.running.core().with(|machine, now| {
            self.connection.check()?;
            machine.sends.start(spec, loan, now)
        })?;
        Ok(Sending::without_marks(&self.running, key, outcome))
    }

    /// # Safety
    ///
    /// As for [`send_lent`](Self::send_lent), but nothing else may touch the pages for as long as the keeper lives.
    #[doc(hidden)]
    pub unsafe fn receive_lent(&self, id: HandoffId, lent: Lent, deadline: Instant) -> Pending<Report> {
        let Lent { cache, tables, keeper } = lent;
        let started = self.request(id, deadline).start(Found::in_first_memory(cache), tables, move |landing| {
            drop(keeper);
            landing.report
        });
        started.unwrap_or_else(|error| Pending::failed(&self.running, error))
    }
}
