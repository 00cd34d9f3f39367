//! The stores that are listed, which of them are up, and which one each key belongs to.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use kvfabric::{Fabric, Options, transport::Endpoint};
use kvfabric_discovery::{Lists, Log};
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use super::{StoreAddress, link::Link};
use crate::{Error, Key};

/// The wait before a store that is down is dialled again. It doubles up to the longest.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// One of a client's stores, as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStatus {
    /// As it is listed.
    pub address: String,
    /// One that is down is dialled again until it answers.
    pub up: bool,
    /// The lane by which it is reached, or why it is down.
    pub description: String,
    /// The size of its largest medium, or 0 while it is down.
    pub capacity_bytes: u64,
}

/// What this side dials with.
pub(super) struct Side {
    pub(super) endpoint: Endpoint,
    pub(super) fabric: Option<Fabric>,
    log: Log,
}

impl Side {
    pub(super) fn new(network: &Options, fabric: Option<Fabric>, log: Log) -> Result<Arc<Self>, Error> {
        let endpoint = Endpoint::new(None, network.key().cloned(), network.peer_timeout());
        Ok(Arc::new(Self { endpoint: endpoint.map_err(kvfabric::Error::from)?, fabric, log }))
    }
}

/// Each store that has been tried, with its link or the reason why it has none.
#[derive(Default)]
pub(super) struct Members(watch::Sender<BTreeMap<StoreAddress, Result<Arc<Link>, String>>>);

/// The stores that are up at one moment.
pub(super) struct Stores(pub(super) Vec<Arc<Link>>);

impl Members {
    pub(super) fn up(&self) -> Stores {
        let mut links = Vec::from_iter(self.0.borrow().values().flatten().cloned());
        // One store may be listed under two names.
        links.sort_by_key(|link| link.welcome.id);
        links.dedup_by_key(|link| link.welcome.id);
        Stores(links)
    }

    /// Like [`up`](Self::up), but there must be one.
    pub(super) fn some_up(&self) -> Result<Stores, Error> {
        let stores = self.up();
        if !stores.0.is_empty() {
            return Ok(stores);
        }
        let first = self.statuses().into_iter().next();
        let why = first.map_or("none is listed".into(), |first| format!("{}: {}", first.address, first.description));
        Err(Error::Miss(format!("no store is up ({why})")))
    }

    pub(super) fn statuses(&self) -> Vec<StoreStatus> {
        let status = |(address, link): (&StoreAddress, &Result<Arc<Link>, String>)| StoreStatus {
            address: address.to_string(),
            up: link.is_ok(),
            description: link.as_ref().map_or_else(Clone::clone, |link| describe(link)),
            capacity_bytes: link.as_ref().map_or(0, |link| link.welcome.capacity_bytes),
        };
        self.0.borrow().iter().map(status).collect()
    }

    pub(super) async fn await_first_tries(&self, mut lists: Lists<StoreAddress>, patience: Duration) {
        let tried = async {
            let listed = lists.first_members().await;
            let _ = self.0.subscribe().wait_for(|known| listed.iter().all(|store| known.contains_key(store))).await;
        };
        // A store that never answers fails just after the patience, and its reason is worth that moment.
        let _ = timeout(patience + FIRST_WAIT, tried).await;
    }

    /// Returns whether that is news.
    fn set(&self, address: &StoreAddress, link: Result<Arc<Link>, String>) -> bool {
        let fault = link.as_ref().err().cloned();
        let mut before = None;
        self.0.send_modify(|known| before = known.insert(address.clone(), link));
        before.map_or(fault.is_some(), |before| before.err() != fault)
    }
}

impl Stores {
    /// The number of the store that a key belongs to. There must be one.
    ///
    /// Each store draws a lot for the key, weighted by its size. So one that comes or goes moves only its own keys.
    pub(super) fn home(&self, key: Key) -> usize {
        if self.0.len() == 1 {
            return 0;
        }
        let lot = |link: &Arc<Link>| {
            let bits = twox_hash::XxHash3_64::oneshot_with_seed(link.welcome.id as u64, &key.0.to_le_bytes());
            -(((bits >> 11) + 1) as f64 / (1u64 << 53) as f64).ln() / link.welcome.capacity_bytes as f64
        };
        self.0.iter().map(lot).enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(number, _)| number)
    }
}

fn describe(link: &Link) -> String {
    link.peer.as_ref().map_or("look-ups only".into(), |peer| peer.describe().into())
}

pub(super) async fn follow(members: Arc<Members>, lists: Lists<StoreAddress>, side: Arc<Side>) {
    let attend = |address: StoreAddress, mut lists: Lists<StoreAddress>| {
        let members = members.clone();
        let side = side.clone();
        async move {
            let unlisted = async {
                while lists.contains(&address) {
                    lists.changed().await;
                }
            };
            tokio::select! { () = unlisted => {}, () = keep_linked(&members, &address, &side) => {} }
            members.0.send_modify(|known| drop(known.remove(&address)));
            Ok::<_, Infallible>(())
        }
    };
    let Ok(()) = lists.follow(attend).await;
}

async fn keep_linked(members: &Members, address: &StoreAddress, side: &Side) {
    let mut wait = FIRST_WAIT;
    loop {
        let linked = async {
            let (link, running) = Link::open(side, &resolve(address).await?).await?;
            if members.set(address, Ok(link.clone())) {
                (side.log)(&format!("The store at {address} is up again"));
            }
            wait = FIRST_WAIT;
            Ok(running.await)
        };
        let (Ok(why) | Err::<_, String>(why)) = linked.await;
        if members.set(address, Err(why.clone())) {
            (side.log)(&format!("The store at {address} is down, so its blocks are computed: {why}"));
        }
        sleep(wait).await;
        wait = LONGEST_WAIT.min(2 * wait);
    }
}

/// On a thread that nothing waits for, since a resolver may hang.
async fn resolve(address: &StoreAddress) -> Result<Vec<std::net::SocketAddr>, String> {
    let (found, resolved) = oneshot::channel();
    let address = address.clone();
    std::thread::Builder::new().spawn(move || found.send(address.resolve())).map_err(|error| error.to_string())?;
    resolved.await.map_err(|error| error.to_string())?
}
