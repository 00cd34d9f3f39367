//! Sessions with the workers of the other role, and what is known of each link.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

use kvfabric::{Fabric, HandoffId, Peer};
use kvfabric_command::output;
use kvfabric_scheduler::{Link, Seconds, WorkerId};

use super::{
    input::{Input, Inputs},
    routers::RouterId,
};
use crate::{
    Task,
    messages::{JobId, LinkStatus},
};

const REDIAL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// The size by which the rate is read from the fabric's estimate.
const YARDSTICK: usize = 1 << 30;

struct Entry {
    /// The routers that asked for it.
    wanted_by: HashSet<RouterId>,
    peer: Option<Peer>,
    /// The least that an empty hand-off has been estimated at.
    latency: Seconds,
    _dialer: Task,
}

pub(super) struct Peers {
    entries: HashMap<WorkerId, Entry>,
    /// Links whose estimate may have changed since the last report.
    touched: HashSet<WorkerId>,
    inputs: Inputs,
    fabric: Fabric,
}

impl Peers {
    pub(super) fn new(fabric: Fabric, inputs: Inputs) -> Self {
        Self { entries: HashMap::new(), touched: HashSet::new(), inputs, fabric }
    }

    pub(super) fn get(&self, id: WorkerId) -> Option<&Peer> {
        self.entries.get(&id)?.peer.as_ref()
    }

    pub(super) fn meet(&mut self, router: RouterId, id: WorkerId, address: SocketAddr) {
        let entry = self.entries.entry(id).or_insert_with(|| Entry {
            wanted_by: HashSet::new(),
            peer: None,
            latency: Seconds::INFINITY,
            _dialer: Task::spawn(dial(self.fabric.clone(), id, address, self.inputs.clone())),
        });
        entry.wanted_by.insert(router);
        self.touched.insert(id);
    }

    /// The router no longer needs that worker, or any.
    pub(super) fn forget(&mut self, router: RouterId, only: Option<WorkerId>) {
        self.entries.retain(|&id, entry| {
            if only.is_none_or(|only| only == id) {
                entry.wanted_by.remove(&router);
            }
            !entry.wanted_by.is_empty()
        });
    }

    pub(super) fn set(&mut self, id: WorkerId, peer: Option<Peer>) {
        self.entries.entry(id).and_modify(|entry| (entry.peer, entry.latency) = (peer, Seconds::INFINITY));
        self.touched.insert(id);
    }

    pub(super) fn touch(&mut self, id: WorkerId) {
        self.touched.insert(id);
    }

    pub(super) fn take_estimates(&mut self) -> Vec<(WorkerId, Option<LinkStatus>)> {
        let estimate = |entry: &mut Entry| {
            let peer = entry.peer.as_ref()?;
            let [empty, full] = [0, YARDSTICK].map(|bytes| peer.estimate(bytes));
            let rate = YARDSTICK as f64 / full.checked_sub(empty).filter(|more| !more.is_zero())?.as_secs_f64();
            entry.latency = entry.latency.min(empty.as_secs_f64());
            let estimate = Link::new(entry.latency, rate, empty.as_secs_f64() - entry.latency);
            Some(LinkStatus { lane: peer.lane().into(), estimate })
        };
        self.touched.drain().map(|id| (id, self.entries.get_mut(&id).and_then(estimate))).collect()
    }

    /// Moves whatever some free pages hold. Where there are none, the link goes unmeasured this time.
    pub(super) fn probe(&self, id: JobId, other: WorkerId, tokens: usize, sends: bool) {
        let (Some(peer), id) = (self.get(other), HandoffId(id.into())) else { return };
        let (deadline, inputs) = (Instant::now() + PROBE_TIMEOUT, self.inputs.clone());
        match (self.fabric.pool().try_reserve(tokens), sends) {
            (Err(_), true) => peer.reject(id, "it has no room for a probe"),
            (Err(_), false) => peer.decline(id, "it has no room for a probe"),
            (Ok(pages), true) => {
                let Ok(landing) = peer.send(id, &pages, deadline).map(kvfabric::Sending::commit) else { return };
                tokio::spawn(async move {
                    drop(landing.await);
                    inputs.send(Input::Probed(other));
                });
            }
            (Ok(pages), false) => {
                let arriving = peer.receive(id, pages, deadline);
                tokio::spawn(async move {
                    drop(arriving.await);
                    inputs.send(Input::Probed(other));
                });
            }
        }
    }
}

/// Both sides dial, and the fabric gives them one session.
async fn dial(fabric: Fabric, id: WorkerId, address: SocketAddr, inputs: Inputs) {
    let mut pause = REDIAL.0;
    let mut retries = output::Retries::default();
    loop {
        match fabric.connect(address).await {
            Ok(peer) => {
                inputs.send(Input::Peer(id, Some(peer.clone())));
                peer.closed().await;
                inputs.send(Input::Peer(id, None));
                pause = REDIAL.0;
                retries.succeeded();
            }
            Err(error) => retries.failed(format!("No link to the worker with the KV address {address}: {error}")),
        }
        tokio::time::sleep(pause).await;
        pause = REDIAL.1.min(2 * pause);
    }
}
