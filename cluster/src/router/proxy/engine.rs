//! One of a server's data-parallel engines, as a worker of the fleet.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::{Duration, Instant},
};

use kvfabric_scheduler::{CostFit, Role, StoreAccess, WorkerId};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::{
    PAGE_TOKENS,
    cache::{Cache, Prefixes},
    kv_events::KvEvent,
    ledger::{Job, Ledger},
    links::Links,
    server::{Description, Server},
};
use crate::{
    messages::{ColdStart, Event, Hello, Model, Shape},
    router::Router,
};

/// Changes within this time share one report, and a report takes at most a tenth of a core.
const GATHER: Duration = Duration::from_millis(2);
const REPORT_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Engine {
    pub(super) id: WorkerId,
    pub(super) role: Role,
    pub(super) server: Arc<Server>,
    /// None if the server has no other.
    pub(super) rank: Option<usize>,
    pub(super) is_first: bool,
    /// As it was when the engine joined.
    pub(super) description: Description,
    pub(super) has_restarted: AtomicBool,
    pub(super) ledger: Mutex<Ledger>,
    pub(super) links: Mutex<Links>,
    /// As it was last described.
    pub(super) store: Mutex<Option<StoreAccess>>,
    cache: Mutex<Cache>,
    /// The keys of prompts that have been computed since the last report.
    computed: Mutex<Vec<Prefixes>>,
    changed: Notify,
    warm_up: Duration,
}

/// A job in an engine's ledger. Dropping it ends the job there.
pub(super) struct Ticket {
    pub(super) engine: Arc<Engine>,
    pub(super) id: u64,
    /// The events that its stream has passed on.
    pub(super) produced: Arc<AtomicUsize>,
}

impl Engine {
    pub(super) fn new(
        server: Arc<Server>,
        rank: Option<usize>,
        description: Description,
        fit: CostFit,
        warm_up: Duration,
    ) -> Arc<Self> {
        let pages = description.pool_tokens / PAGE_TOKENS;
        Arc::new(Self {
            id: WorkerId(fastrand::u64(..)),
            role: server.role,
            server,
            rank,
            is_first: rank.is_none_or(|rank| rank == 0),
            has_restarted: AtomicBool::new(false),
            ledger: Mutex::new(Ledger::new(fit, description.chunk_tokens.max(1), pages)),
            store: Mutex::new(description.store_access()),
            description,
            links: Mutex::default(),
            cache: Mutex::new(Cache::new(pages)),
            computed: Mutex::default(),
            changed: Notify::new(),
            warm_up,
        })
    }

    pub(super) fn hello(&self) -> Hello {
        let stack = self.server.stack.name().to_lowercase();
        Hello {
            id: self.id,
            role: self.role,
            model: Model {
                shape: Shape::default(),
                fingerprint: self.server.names[0].clone(),
                kv_dtype: stack.clone(),
                block_tokens: PAGE_TOKENS,
                token_bytes: self.description.token_bytes.max(1),
            },
            device: stack,
            kv_port: 0,
            cold_start: ColdStart { warm_up: self.warm_up.as_secs_f64(), ..ColdStart::default() },
            load: self.ledger.lock().status().load,
        }
    }

    /// An engine need not be on its API server's host, so its own is taken where that can be reached.
    pub(super) fn host(&self) -> IpAddr {
        let of_server = self.server.address.ip();
        // Another host's loopback is not the router's.
        let is_reachable = |own: &IpAddr| !own.is_loopback() || of_server.is_loopback();
        self.description.control.map(|control| control.ip()).filter(is_reachable).unwrap_or(of_server)
    }

    /// The receiver is ready once its server may be asked, which only a prompt for a hand-off has to wait for.
    pub(super) fn enter(self: &Arc<Self>, job: Job) -> (Ticket, oneshot::Receiver<()>) {
        let produced = job.produced.clone();
        let (id, turn) = self.ledger.lock().enter(job);
        self.changed.notify_one();
        (Ticket { engine: self.clone(), id, produced }, turn)
    }

    /// Notes that its cache now has a prompt.
    pub(super) fn has_computed(&self, prefixes: Prefixes) {
        self.computed.lock().push(prefixes);
        self.changed.notify_one();
    }

    pub(super) fn hear(&self, router: &Router, event: KvEvent) {
        let mut cache = self.cache.lock();
        router.fleet.hear(self.id, Event::Cache(cache.hear(event)));
    }

    /// Keeps the fleet's view of it up to date, off the requests' own paths.
    pub(super) async fn report(self: Arc<Self>, router: Arc<Router>) {
        let mut took = Duration::ZERO;
        loop {
            let _ = tokio::time::timeout(REPORT_EVERY, self.changed.notified()).await;
            tokio::time::sleep(GATHER.max(10 * took).min(REPORT_EVERY / 2)).await;
            let began = Instant::now();
            self.report_now(&router);
            took = began.elapsed();
        }
    }

    pub(super) fn report_now(&self, router: &Router) {
        let mut cache = self.cache.lock();
        for Prefixes { keys, pages_each } in std::mem::take(&mut *self.computed.lock()) {
            router.fleet.hear(self.id, Event::Cache(cache.add(&keys, pages_each)));
        }
        let mut status = self.ledger.lock().status();
        status.load.draining = !self.server.is_open();
        status.load.store = *self.store.lock();
        router.fleet.hear(self.id, Event::Status(Box::new(status)));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.engine.ledger.lock().leave(self.id);
        self.engine.changed.notify_one();
    }
}
