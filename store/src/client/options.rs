//! Which stores a client uses.

use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

use kvfabric_discovery::{Etcd, EtcdOptions, Lists, Log, Member, Source};

use crate::{DEFAULT_PORT, Error};

/// How a [`Client`](crate::Client) finds its stores. The values are checked when it connects.
#[derive(Clone)]
#[non_exhaustive]
pub struct ClientOptions {
    stores: String,
    etcd: Option<Etcd>,
    pub(super) block_tokens: Option<usize>,
    pub(super) look_up_within: Duration,
    pub(super) log: Log,
}

impl ClientOptions {
    /// `stores` has entries with commas between them. An entry is `HOST[:PORT]`, `dns+NAME[:PORT]` for every address of a
    /// name, `file:PATH` with a store on each line, or `etcd:PREFIX` for the servers in the variable `KVFABRIC_ETCD`.
    pub fn new(stores: &str) -> Self {
        Self {
            stores: stores.into(),
            etcd: None,
            block_tokens: None,
            look_up_within: Duration::from_millis(100),
            log: Arc::new(|sentence| tracing::warn!("{sentence}")),
        }
    }

    /// Sets the tokens that one key stands for. The default is the fewest that are whole pages in every group.
    #[must_use]
    pub fn with_block_tokens(self, block_tokens: usize) -> Self {
        Self { block_tokens: Some(block_tokens), ..self }
    }

    /// Sets how long a look-up waits for a store, 100 ms by default. One that takes longer is passed over until it answers.
    #[must_use]
    pub fn with_look_up_timeout(self, look_up_within: Duration) -> Self {
        Self { look_up_within, ..self }
    }

    /// Takes a sentence whenever a store comes or goes. By default those are `tracing` warnings.
    #[must_use]
    pub fn with_log(self, log: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { log: Arc::new(log), ..self }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_etcd(self, etcd: Option<Etcd>) -> Self {
        Self { etcd, ..self }
    }

    pub(super) fn lists(&self) -> Result<Lists<StoreAddress>, Error> {
        let parse = |entry: &str| {
            Source::parse(entry).map_err(|cure| Error::Invalid(format!("{entry:.100?} names no store; {cure}")))
        };
        let sources = self.stores.split(',').map(parse).collect::<Result<Vec<_>, _>>()?;
        let mut etcd = self.etcd.clone();
        if etcd.is_none() && sources.iter().any(|source| matches!(source, Source::Etcd(_))) {
            etcd =
                EtcdOptions::from_environment().and_then(|it| it.client(self.log.clone())).map_err(Error::Invalid)?;
        }
        let lists = Lists::default();
        for source in sources {
            source.feed(&lists, etcd.as_ref(), &self.log).map_err(Error::Invalid)?;
        }
        Ok(lists)
    }
}

impl fmt::Debug for ClientOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientOptions").field("stores", &self.stores).finish_non_exhaustive()
    }
}

/// A store's `HOST[:PORT]`.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreAddress(String);

impl StoreAddress {
    /// It blocks.
    pub(super) fn resolve(&self) -> Result<Vec<SocketAddr>, String> {
        kvfabric_discovery::addresses(&self.0, DEFAULT_PORT)
    }
}

impl Member for StoreAddress {
    fn parse(text: &str) -> Result<Self, &'static str> {
        kvfabric_discovery::host(text).map(Self).map_err(|_| "write it like 10.0.0.2:7800")
    }

    fn at_each_address(&self) -> Result<Vec<Self>, String> {
        Ok(self.resolve()?.iter().map(|address| Self(address.to_string())).collect())
    }
}

impl fmt::Display for StoreAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
