//! `kvfabric router`: one address for clients, before our own workers or before servers of vLLM or SGLang.
//!
//! Both kinds share the HTTP `front`, the `fleet` that places requests, and the `record`s and `metrics` of them. Before
//! our workers the router speaks the API itself (`native`). Before the others it only chooses, and forwards (`proxy`).

mod args;
mod fleet;
mod front;
mod metrics;
mod native;
mod proxy;
mod record;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

pub use args::{Args, Listeners, Policy, RouterFlags};
use kvfabric_command::{
    failure::{Failure, Result},
    flags::DEFAULT_MODEL,
    log,
    output::{self, Output},
};
use kvfabric_engine::Checkpoint;
pub use native::Native;
use serde_json::json;
use tokio::sync::{Semaphore, oneshot};

use crate::{
    Signals, Task,
    discovery::{Etcd, Lists, Member, Source},
    messages::Shape,
};

/// Reading prompts is the only blocking work, and tokenizing one takes a few hundred times its size in memory.
const BLOCKING_THREADS: usize = 8;
/// A request that kills its worker must not take the whole cluster with it.
const MAX_ATTEMPTS: usize = 4;
/// How long a request that has been placed once waits for a link or a worker to come back.
const REGROUP: Duration = Duration::from_secs(2);
const PROBE_EVERY: Duration = Duration::from_millis(200);

/// What requests of either kind need.
struct Router {
    flags: RouterFlags,
    fleet: fleet::Fleet,
    /// A permit for each request under way.
    admitted: Arc<Semaphore>,
    max_body_bytes: usize,
    uploads: front::Uploads,
    metrics: metrics::Metrics,
    records: record::Records,
    /// The model's, or 0 while they are not known.
    layers: AtomicUsize,
}

/// Runs a router until it is told to stop.
pub fn run(mut args: Args, output: Output) -> Result<()> {
    args.flags.choose_log();
    let key = args.cluster.key.read()?;
    let etcd = args.cluster.etcd.client()?;
    let patience = args.timeout.peer_timeout;
    let (stack, prefill_sources, decode_sources) = match args.sglang_prefill.is_empty() {
        true => (proxy::Stack::Vllm, args.vllm_prefill, args.vllm_decode),
        false => (proxy::Stack::Sglang, args.sglang_prefill, args.sglang_decode),
    };
    if !(prefill_sources.is_empty() && decode_sources.is_empty()) {
        let prefill = follow(prefill_sources, etcd.as_ref())?;
        let decode = follow(decode_sources, etcd.as_ref())?;
        args.flags.needs_pairs = !stack.serves_alone();
        let listeners = args.flags.bind()?;
        let alias = args.flags.served_model_name.clone().or(args.model.map(|model| model.display().to_string()));
        return proxy::Proxy::new(stack, args.flags, alias, patience).serve(listeners, prefill, decode, output);
    }
    if args.workers.is_empty() && etcd.is_none() {
        return Err(Failure::input(
            "the router knows no worker; give --workers, --etcd, or --vllm-prefill and --vllm-decode, or those for SGLang",
        ));
    }
    let listeners = args.flags.bind()?;
    let model = args.model.unwrap_or(DEFAULT_MODEL.into());
    let native = Native::new(args.flags, &model, &Checkpoint::open(&model)?)?;
    let listed = etcd.as_ref().map(|_| Source::Etcd(args.cluster.etcd.prefix("workers")));
    let workers = follow(args.workers.into_iter().chain(listed), etcd.as_ref())?;
    native.serve(listeners, workers, key, patience, output)
}

fn follow<M: Member>(sources: impl IntoIterator<Item = Source<M>>, etcd: Option<&Etcd>) -> Result<Lists<M>> {
    let lists = Lists::default();
    for source in sources {
        source.feed(&lists, etcd, &crate::log()).map_err(Failure::input)?;
    }
    Ok(lists)
}

impl Router {
    /// `shape` is that of the model that workers must have, if the router knows it.
    fn new(flags: RouterFlags, shape: Option<Shape>, max_body_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            layers: AtomicUsize::new(shape.as_ref().map_or(0, |shape| shape.layers)),
            fleet: fleet::Fleet::new(&flags, shape),
            admitted: Arc::new(Semaphore::new(flags.max_requests)),
            max_body_bytes,
            uploads: front::Uploads::new((flags.max_requests << 20).max(2 * max_body_bytes)),
            metrics: metrics::Metrics::new(),
            records: record::Records::default(),
            flags,
        })
    }

    /// Serves until a signal, and then until the requests under way have ended or a second signal comes.
    ///
    /// `attend` keeps the fleet up to date, and ends only if it fails.
    fn serve(
        self: Arc<Self>,
        listeners: Listeners,
        routes: axum::Router,
        attend: impl Future<Output = Result<()>>,
        model: Option<&str>,
        output: Output,
    ) -> Result<()> {
        crate::allow_all_files();
        log::detach()?;
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.max_blocking_threads(BLOCKING_THREADS).enable_all().build()?;
        let served = runtime.block_on(async {
            let signals = Signals::catch()?;
            let url = format!("http://{}", listeners.clients.local_addr()?);
            let monitors = listeners.monitors.as_ref().map(|listener| listener.local_addr()).transpose()?;
            let announce = async {
                self.fleet.assembled().await;
                let mut document = json!({ "url": url, "model": model });
                if let Some(address) = monitors {
                    document["metrics_url"] = json!(format!("http://{address}/metrics"));
                }
                output
                    .result(&document, &format!("Serving {} at {url}/v1\n", model.unwrap_or("the servers' models")))?;
                std::future::pending().await
            };
            let _probing = Task::spawn(self.clone().probe());
            let (stop, stopped) = oneshot::channel();
            let stopped = async { drop(stopped.await) };
            let served = tokio::select! {
                served = front::serve_clients(self.clone(), routes, listeners.clients, stopped) => served,
                failed = front::serve_monitors(self.clone(), listeners.monitors) => failed,
                failed = attend => failed,
                failed = announce => failed,
                () = self.drain(signals, stop) => Ok(()),
            };
            self.fleet.dismiss().await;
            served
        });
        runtime.shutdown_background();
        log::flush();
        served
    }

    async fn drain(&self, mut signals: Signals, stop: oneshot::Sender<()>) {
        signals.next().await;
        self.fleet.close();
        let _ = stop.send(());
        let under_way = self.under_way();
        if under_way > 0 {
            output::progress(&format!("The router finishes its {under_way} requests, and takes no more"));
        }
        let ended = async {
            self.await_idle().await;
            // A client that has sent half a request would hold the server for ever.
            tokio::time::sleep(Duration::from_secs(2)).await;
        };
        tokio::select! {
            () = signals.next() => {}
            () = ended => {}
        }
    }

    async fn await_idle(&self) {
        while self.under_way() > 0 {
            tokio::time::sleep(PROBE_EVERY).await;
        }
    }

    fn under_way(&self) -> usize {
        self.flags.max_requests - self.admitted.available_permits()
    }

    async fn probe(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PROBE_EVERY).await;
            self.fleet.probe();
        }
    }
}
