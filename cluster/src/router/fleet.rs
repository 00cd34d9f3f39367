//! The workers that a router has sessions with, and the attempts that it has placed on them.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use kvfabric::pool::block_keys;
use kvfabric_scheduler::{Decision, Placer, Request, Role, Route, Seconds, Slo, Unplaced, WorkerId};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{RouterFlags, args::Policy};
use crate::messages::{Assignment, Blame, Event, Hello, JobId, LinkStatus, Order, Part, Shape, Spec, Status, Update};

const LOOK_EVERY: Duration = Duration::from_millis(10);

pub(super) struct Worker {
    address: SocketAddr,
    /// Its address, and its rank if it is one of a server's data-parallel engines.
    pub(super) name: Arc<str>,
    pub(super) hello: Hello,
    pub(super) status: Status,
    pub(super) links: HashMap<WorkerId, LinkStatus>,
    orders: UnboundedSender<Order>,
}

pub(super) type Workers = BTreeMap<WorkerId, Worker>;

#[derive(Clone)]
pub(super) struct Placement {
    pub(super) policy: Policy,
    pub(super) decision: Decision,
    /// Of every worker that the decision names.
    pub(super) names: HashMap<WorkerId, Arc<str>>,
}

/// One attempt on our own workers, as its request sees it.
pub(super) struct Placed {
    pub(super) id: JobId,
    pub(super) placement: Placement,
    pub(super) updates: UnboundedReceiver<(WorkerId, Update)>,
}

struct Attempt {
    route: Route,
    updates: UnboundedSender<(WorkerId, Update)>,
}

#[derive(Default)]
struct State {
    /// The first worker to join settles the model, and with it the sizes that this needs.
    placer: Option<Placer>,
    workers: Workers,
    attempts: HashMap<JobId, Attempt>,
    /// The workers and the links that must have come before it is first ready.
    awaited: (usize, usize),
    /// The router has been told to stop.
    is_closed: bool,
}

pub(super) struct Fleet {
    state: Mutex<State>,
    policy: Policy,
    /// No worker can serve a request alone, or none may.
    needs_pairs: bool,
    link_feedback: bool,
    patience: Seconds,
    /// None before the servers of another stack, whose model the router does not know.
    shape: Option<Shape>,
    epoch: Instant,
}

impl Fleet {
    pub(super) fn new(flags: &RouterFlags, shape: Option<Shape>) -> Self {
        let (policy, link_feedback, patience) = (flags.policy, !flags.no_link_feedback, flags.timeout.as_secs_f64());
        let needs_pairs = flags.needs_pairs || flags.always_splits();
        Self { state: Mutex::default(), policy, needs_pairs, link_feedback, patience, shape, epoch: Instant::now() }
    }

    pub(super) fn expect(&self, prefill: usize, decode: usize) {
        self.state.lock().awaited = (prefill + decode, prefill * decode);
    }

    /// Waits for what [`expect`](Self::expect) named.
    pub(super) async fn assembled(&self) {
        while !self.state.lock().is_assembled() {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Whether a request could be placed.
    pub(super) fn is_ready(&self) -> bool {
        let mut state = self.state.lock();
        let assembled = state.is_assembled() && !state.is_closed;
        let open = |id: &WorkerId| state.workers.get(id).is_some_and(|worker| !worker.status.load.draining);
        let serves = |worker: &Worker| !self.needs_pairs || worker.links.keys().any(open);
        assembled && state.workers.iter().any(|(id, worker)| open(id) && serves(worker))
    }

    pub(super) fn view<T>(&self, look: impl FnOnce(&Workers) -> T) -> T {
        look(&self.state.lock().workers)
    }

    /// The most tokens, prompt and answer together, that some worker which may decode can hold.
    pub(super) fn longest_sequence(&self) -> Option<usize> {
        let decodes = |worker: &&Worker| !self.needs_pairs || worker.hello.role == Role::Decode;
        let tokens = |worker: &Worker| worker.hello.load.pages * worker.hello.model.block_tokens;
        self.view(|workers| workers.values().filter(decodes).map(tokens).max())
    }

    pub(super) fn join(
        &self,
        hello: Hello,
        address: SocketAddr,
        rank: Option<usize>,
        orders: UnboundedSender<Order>,
    ) -> Result<(), String> {
        let (state, id, model) = (&mut *self.state.lock(), hello.id, &hello.model);
        if self.shape.as_ref().is_some_and(|shape| *shape != model.shape) {
            return Err(format!("its model ({:?}) is not the router's; give both the same --model", model.shape));
        } else if let Some(twin) = state.workers.get(&id) {
            return Err(format!("it has joined as {} already; list it once", twin.address));
        }
        match state.workers.values().next() {
            Some(other) if self.shape.is_none() && !other.hello.model.matches(model) => {
                let theirs = &other.hello.model.fingerprint;
                return Err(format!(
                    "it serves {:.200}, but {} serves {theirs:.200}; a router has one model",
                    model.fingerprint, other.name
                ));
            }
            Some(other) if !other.hello.model.matches(model) => {
                let cure = "give all workers the same --model and --kv-dtype";
                return Err(format!("its weights or its KV differ from those at {}; {cure}", other.address));
            }
            Some(_) => {}
            None => {
                let placer = Placer::new(self.policy.into(), model.block_tokens, model.token_bytes);
                state.placer = Some(placer.with_link_feedback(self.link_feedback));
            }
        }
        state.placer.iter_mut().for_each(|placer| placer.join(id, hello.role, hello.load.clone(), self.now()));
        for other in state.workers.values().filter(|other| other.hello.role != hello.role) {
            let _ = other.orders.send(Order::Meet(id, (address.ip(), hello.kv_port).into()));
            let _ = orders.send(Order::Meet(other.hello.id, (other.address.ip(), other.hello.kv_port).into()));
        }
        let status = Status { load: hello.load.clone(), seen: 0, cached_pages: 0, preemptions: 0 };
        let name = rank.map_or(address.to_string(), |rank| format!("{address}/{rank}")).into();
        state.workers.insert(id, Worker { address, name, hello, status, links: HashMap::new(), orders });
        Ok(())
    }

    /// Fails the worker's attempts, and says whether it was still a member.
    pub(super) fn leave(&self, id: WorkerId, why: &str) -> bool {
        let state = &mut *self.state.lock();
        let Some(gone) = state.workers.remove(&id) else { return false };
        state.placer.iter_mut().for_each(|placer| placer.leave(id));
        for other in state.workers.values_mut().filter(|other| other.hello.role != gone.hello.role) {
            other.links.remove(&id);
            let _ = other.orders.send(Order::Forget(id));
        }
        let message = format!("the worker at {} is gone: {why}", gone.address);
        for attempt in state.attempts.values().filter(|attempt| <[_; 2]>::from(attempt.route.workers()).contains(&id)) {
            let _ = attempt.updates.send((id, Update::Failed { message: message.clone(), blame: Blame::Worker }));
        }
        true
    }

    /// Ends every session, so that the workers drop this router's jobs now and not at their time-out.
    pub(super) async fn dismiss(&self) {
        self.state.lock().workers.clear();
        tokio::time::sleep(5 * LOOK_EVERY).await;
    }

    pub(super) fn hear(&self, from: WorkerId, event: Event) {
        let (state, now) = (&mut *self.state.lock(), self.now());
        let known = matches!(&event, Event::Link(to, _) if state.workers.contains_key(to));
        let (Some(placer), Some(worker)) = (&mut state.placer, state.workers.get_mut(&from)) else { return };
        match event {
            Event::Status(status) => {
                placer.report(from, status.load.clone(), status.seen, now);
                worker.status = *status;
            }
            Event::Link(to, link) if known => {
                placer.link(from, to, link.as_ref().map(|link| link.estimate), now);
                worker.links.remove(&to);
                worker.links.extend(link.map(|link| (to, link)));
            }
            Event::Cache(changes) => changes.into_iter().for_each(|(block, held)| placer.cache(from, block, held)),
            Event::Job(id, update) => match (state.attempts.get(&id), update) {
                (Some(attempt), Update::Started) => state.order(attempt.route.workers().1, Order::Begin(id)),
                (Some(attempt), update) => drop(attempt.updates.send((from, update))),
                (None, _) => {}
            },
            Event::Hello(_) | Event::Link(..) => {}
        }
    }

    pub(super) fn request<'a>(&self, tokens: usize, max_tokens: usize, slo: Slo, came: Instant) -> Request<'a> {
        let mut request = Request::new(tokens, max_tokens, slo, (came - self.epoch).as_secs_f64());
        // `--policy split` still explains what one worker alone would have taken.
        request.needs_pair = self.needs_pairs && self.policy != Policy::Split;
        request
    }

    /// Chooses a route. Its workers count as having their jobs, until a report of theirs covers those.
    pub(super) fn decide(&self, request: &Request<'_>) -> Result<Placement, Unplaced> {
        self.state.lock().decide(request, self.policy, self.now())
    }

    /// Decides, and gives our own workers their jobs. Call [`end`](Self::end) for the result, however it goes.
    pub(super) fn place(&self, spec: &Spec, came: Instant, avoid: Option<WorkerId>) -> Result<Placed, Unplaced> {
        let block_tokens = self.view(|workers| workers.values().next().map(|worker| worker.hello.model.block_tokens));
        let blocks = block_keys(&spec.prompt, block_tokens.ok_or(Unplaced::NoWorker)?);
        let mut request = self.request(spec.prompt.len(), spec.max_tokens, spec.slo, came);
        (request.may_stop, request.blocks, request.avoid) = (!spec.ignore_eos, &blocks, avoid);

        let state = &mut *self.state.lock();
        let placement = state.decide(&request, self.policy, self.now())?;
        let id = fastrand::u64(..);
        let chosen = placement.decision.chosen;
        let (prefill, decode) = chosen.route.workers();
        let (age, patience, cached) = (came.elapsed().as_secs_f64(), self.patience, chosen.cached);
        let run = |part| Order::Run(Assignment { id, part, spec: spec.clone(), age, patience, cached });
        if prefill == decode {
            state.order(decode, run(Part::Whole));
        } else {
            state.order(prefill, run(Part::Send { to: decode, bytes: chosen.bytes }));
            state.order(decode, run(Part::Receive { from: prefill, arrives_in: chosen.predicted.ttft() }));
        }
        let (sender, updates) = unbounded_channel();
        state.attempts.insert(id, Attempt { route: chosen.route, updates: sender });
        Ok(Placed { id, placement, updates })
    }

    /// Frees whatever the attempt still holds on its workers.
    pub(super) fn end(&self, id: JobId) {
        let mut state = self.state.lock();
        let Some((prefill, decode)) = state.attempts.remove(&id).map(|attempt| attempt.route.workers()) else { return };
        state.order(decode, Order::Cancel(id));
        if prefill != decode {
            state.order(prefill, Order::Cancel(id));
        }
    }

    /// Measures links and workers again that traffic does not.
    pub(super) fn probe(&self) {
        let mut state = self.state.lock();
        // Another stack's servers get no trials, which would count in the metrics that autoscalers read.
        if let Some(shape) = &self.shape {
            for trial in state.placer.as_mut().map(|placer| placer.trials(self.now())).unwrap_or_default() {
                let (id, spec) = (fastrand::u64(..), Spec::trial(trial.tokens, shape));
                let run = Assignment { id, part: Part::Whole, spec, age: 0.0, patience: self.patience, cached: 0 };
                state.order(trial.worker, Order::Run(run));
            }
        }
        for probe in state.placer.as_mut().map(|placer| placer.probes(self.now())).unwrap_or_default() {
            let (id, tokens) = (fastrand::u64(..), probe.tokens);
            state.order(probe.to, Order::Probe { id, peer: probe.from, tokens });
            state.order(probe.from, Order::Probe { id, peer: probe.to, tokens });
        }
    }

    fn now(&self) -> Seconds {
        self.epoch.elapsed().as_secs_f64()
    }
}

impl State {
    fn decide(&mut self, request: &Request<'_>, policy: Policy, now: Seconds) -> Result<Placement, Unplaced> {
        let decision = self.placer.as_mut().ok_or(Unplaced::NoWorker)?.place(request, now)?;
        let options = decision.candidates.iter().chain([&decision.chosen]);
        let named = options.flat_map(|option| <[_; 2]>::from(option.route.workers()));
        let names = named.filter_map(|id| Some((id, self.workers.get(&id)?.name.clone()))).collect();
        Ok(Placement { policy, decision, names })
    }

    fn order(&self, to: WorkerId, order: Order) {
        if let Some(worker) = self.workers.get(&to) {
            let _ = worker.orders.send(order);
        }
    }

    fn is_assembled(&mut self) -> bool {
        let links: usize = self.workers.values().map(|worker| worker.links.len()).sum();
        if self.workers.len() >= self.awaited.0 && links >= self.awaited.1 {
            self.awaited = (0, 0);
        }
        self.awaited == (0, 0)
    }
}
