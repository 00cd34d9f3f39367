//! The loop that takes in all that happens to a worker, tells its rules, and sends their steps to the compute thread.

use std::{
    collections::HashMap,
    sync::mpsc,
    time::{Duration, Instant},
};

use kvfabric::{Received, Sending, transport::Endpoint};
use kvfabric_command::{failure::Result, output};
use kvfabric_engine::Config;
use kvfabric_scheduler::{CostFit, Load, Pace, Role, Seconds, Step, worker::Worker};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    cold_start::Started,
    compute::{LayerTime, Piece, Stepped},
    input::{Input, Inputs},
    job::Job,
    jobs::Jobs,
    peers::Peers,
    routers::{self, RouterId, Routers},
    status::Reports,
    store::{LoadEnd, Store},
};
use crate::{
    Signals, Task,
    messages::{Assignment, Blame, Event, Finish, Hello, JobId, MAX_JOBS, Order, Update},
};

pub(super) struct EventLoop {
    rules: Worker,
    /// The zero of the rules' clock.
    epoch: Instant,
    jobs: Jobs,
    /// What the compute thread is computing.
    step: Option<Step>,
    to_compute: mpsc::Sender<Vec<Piece>>,
    fit: CostFit,
    /// Jobs that have lost pages to a failed load. They start again once no step is under way.
    to_restart: Vec<JobId>,
    reports: Reports,
    /// When it must have drained, once it has been told to.
    drain_by: Option<Instant>,
    hello: Hello,
}

impl EventLoop {
    pub(super) fn new(
        started: Started,
        config: Config,
        store: Option<Store>,
        inputs: Inputs,
        to_compute: mpsc::Sender<Vec<Piece>>,
    ) -> Self {
        let Started { fabric, fit, hello } = started;
        let jobs = Jobs {
            table: HashMap::new(),
            pieces: Vec::new(),
            ended: Vec::new(),
            preemptions: 0,
            routers: Routers::default(),
            pool: fabric.pool().clone(),
            peers: Peers::new(fabric, inputs.clone()),
            store,
            config,
            inputs,
        };
        Self {
            rules: Worker::new(hello.load.pace, hello.model.block_tokens),
            epoch: Instant::now(),
            jobs,
            step: None,
            to_compute,
            fit,
            to_restart: Vec::new(),
            reports: Reports::new(hello.role),
            drain_by: None,
            hello,
        }
    }

    pub(super) async fn run(
        mut self,
        endpoint: Endpoint,
        mut inbox: UnboundedReceiver<Input>,
        mut signals: Signals,
        drain_timeout: Duration,
    ) -> Result<()> {
        let _listener = Task::spawn(routers::listen(endpoint, self.jobs.inputs.clone()));
        while !self.drain_by.is_some_and(|by| self.jobs.table.is_empty() || by <= Instant::now()) {
            tokio::select! {
                Some(input) = inbox.recv() => self.take(input)?,
                () = tokio::time::sleep(self.reports.patience(&self.jobs)) => {}
                () = signals.next() => self.drain(drain_timeout),
            }
            while let Ok(input) = inbox.try_recv() {
                self.take(input)?;
            }
            self.plan();
            self.report();
        }
        for id in Vec::from_iter(self.jobs.table.keys().copied()) {
            self.jobs.fail(id, "the worker was stopped", Blame::Worker);
        }
        self.forget_ended();
        self.report();
        self.jobs.routers.close().await;
        Ok(())
    }

    fn now(&self) -> Seconds {
        self.epoch.elapsed().as_secs_f64()
    }

    fn take(&mut self, input: Input) -> Result<()> {
        self.reports.note_change();
        match input {
            Input::RouterJoined(id, router) => {
                self.jobs.routers.add(id, router);
                self.reports.welcome(id, &self.hello, &self.jobs.routers);
            }
            Input::RouterLeft(router) => self.forget_router(router),
            Input::Order(router, order) => self.obey(router, order),
            Input::Peer(id, peer) => self.jobs.peers.set(id, peer),
            Input::Probed(id) => self.jobs.peers.touch(id),
            Input::Stepped(stepped) => self.stepped(stepped)?,
            Input::Sent(id, outcome) => self.jobs.sent(id, outcome),
            Input::Received(id, outcome) => self.received(id, outcome),
            Input::LookedUp(id, found) => {
                if let (Some(job), Some(store)) = (self.jobs.table.get_mut(&id), &mut self.jobs.store) {
                    store.looked_up(&mut job.stored, found);
                    self.rules.begin(id);
                }
            }
            Input::Loaded(id) => self.loaded(id),
            Input::Saved => {}
        }
        self.forget_ended();
        Ok(())
    }

    fn obey(&mut self, router: RouterId, order: Order) {
        match order {
            Order::Run(assignment) => {
                let id = assignment.id;
                self.jobs.routers.count_assignment(router);
                if let Err((message, blame)) = self.accept(router, assignment) {
                    self.reports.urge(Some((router, Event::Job(id, Update::Failed { message, blame }))));
                }
            }
            Order::Begin(id) => {
                if let Some(job) = self.jobs.table.get_mut(&id).filter(|job| !job.holds_pages()) {
                    job.lap();
                    self.rules.begin(id);
                }
            }
            Order::Cancel(id) => self.jobs.cancel(id),
            Order::Meet(id, address) => self.jobs.peers.meet(router, id, address),
            Order::Forget(id) => self.jobs.peers.forget(router, Some(id)),
            Order::Probe { id, peer, tokens } => {
                self.jobs.peers.probe(id, peer, tokens, self.hello.role == Role::Prefill);
            }
        }
    }

    fn accept(&mut self, router: RouterId, assignment: Assignment) -> Result<(), (String, Blame)> {
        let table = &self.jobs.table;
        if self.drain_by.is_some() || table.len() >= MAX_JOBS || table.contains_key(&assignment.id) {
            return Err((format!("the worker is stopping, or has {MAX_JOBS} requests already"), Blame::Worker));
        }
        let made = Job::new(router, assignment, &self.jobs.config, &self.jobs.pool, self.now());
        let (mut job, mut ruled) = made.map_err(|failure| (failure.message, Blame::Request))?;
        if let Some(store) = self.jobs.store.as_ref().filter(|_| !ruled.receives())
            && let Some(prefix) = store.look_up(job.id, &job.tokens, ruled.done)
        {
            job.stored = prefix;
            ruled = ruled.expected();
        }
        self.jobs.table.insert(job.id, job);
        self.rules.add(ruled);
        Ok(())
    }

    fn forget_router(&mut self, router: RouterId) {
        let orphans = self.jobs.table.values().filter(|job| job.router == router);
        for id in Vec::from_iter(orphans.map(|job| job.id)) {
            self.jobs.cancel(id);
        }
        self.jobs.routers.remove(router);
        self.jobs.peers.forget(router, None);
    }

    fn received(&mut self, id: JobId, outcome: Result<Received, kvfabric::Error>) {
        let Some(job) = self.jobs.table.get_mut(&id) else { return };
        match outcome.map(|received| job.accept(received, self.jobs.config.vocab)) {
            Ok(Ok(())) => self.rules.received(id, self.now(), &mut self.jobs),
            Ok(Err(fault)) => self.jobs.fail(id, fault, Blame::Peer),
            Err(error) => self.jobs.fail(id, error, Blame::Peer),
        }
    }

    fn loaded(&mut self, id: JobId) {
        let Some(job) = self.jobs.table.get_mut(&id) else { return };
        match job.stored.end_load() {
            Some(LoadEnd::Came(tokens)) => {
                job.prefilled.cached += tokens.len();
                self.rules.loaded(id, tokens.end);
            }
            Some(LoadEnd::LostPages) => self.to_restart.push(id),
            None => {}
        }
    }

    /// Lets in the jobs that can start, and begins a step unless one is under way.
    fn plan(&mut self) {
        if self.step.is_none() {
            for id in std::mem::take(&mut self.to_restart) {
                self.rules.preempt(id, &mut self.jobs);
            }
        }
        // Each stream may soon need a page.
        self.jobs.cancel_saves_unless_free(self.rules.stream_count());
        // Pages come back with no word, such as those of a cancelled hand-off.
        self.rules.try_again();
        while self.rules.plan(self.now(), &mut self.jobs).is_some() {
            self.forget_ended();
            for stream in self.rules.streams() {
                self.jobs.add_stream(&stream);
            }
            if !self.jobs.pieces.is_empty() {
                self.step = Some(self.rules.step_under_way());
                self.reports.note_change();
                let _ = self.to_compute.send(std::mem::take(&mut self.jobs.pieces));
                return;
            }
            // Every job of that step has failed to start.
            self.rules.end_step(self.now(), &mut self.jobs);
        }
    }

    fn stepped(&mut self, Stepped { pieces, tokens, took, layers }: Stepped) -> Result<()> {
        let step = self.step.take().unwrap_or_default();
        match tokens {
            Ok(tokens) => {
                self.learn(&step, took);
                for (piece, token) in pieces.into_iter().zip(tokens) {
                    self.take_back(piece, token, &layers);
                }
            }
            // The device or the system has failed, and would fail every later step.
            Err(error @ kvfabric_engine::Error::System(_)) => return Err(error.into()),
            Err(error) => pieces.iter().for_each(|piece| self.jobs.fail(piece.id, &error, Blame::Worker)),
        }
        for stream in self.rules.streams() {
            self.jobs.give_token(stream.id);
        }
        self.rules.end_step(self.now(), &mut self.jobs);
        Ok(())
    }

    fn learn(&mut self, step: &Step, took: Seconds) {
        self.fit.observe(step, took);
        self.rules.set_pace(Pace::new(self.fit.cost(), self.hello.load.pace.chunk_tokens));
        if let Some(store) = &mut self.jobs.store {
            store.set_compute_cost(self.fit.cost());
        }
    }

    fn take_back(&mut self, piece: Piece, token: Option<u32>, layers: &[LayerTime]) {
        let id = piece.id;
        let Some(job) = self.jobs.table.get_mut(&id) else { return };
        if !job.take_back(piece, token, layers) {
            self.jobs.end(id, None);
        } else if job.handoff().is_some_and(Sending::has_failed) {
            job.commit(&self.jobs.inputs);
            self.rules.remove(id);
        }
    }

    /// A router hears a job's last word after the next report.
    fn forget_ended(&mut self) {
        for ended in self.jobs.ended.drain(..) {
            if let Some(job) = self.rules.remove(ended.id)
                && matches!(ended.last_word, Some(Update::Done(Finish::Stop)))
            {
                self.rules.observe_answer(job.produced);
            }
            self.reports.urge(ended.last_word.map(|update| (ended.router, Event::Job(ended.id, update))));
        }
    }

    fn report(&mut self) {
        if self.reports.is_due(&self.jobs) {
            let load = self.load();
            self.reports.send(load, &mut self.jobs);
        }
    }

    fn load(&self) -> Load {
        let usage = self.jobs.pool.usage();
        let mut load = self.rules.load(self.now(), usage.total, usage.total - usage.held, self.hello.model.token_bytes);
        load.draining = self.drain_by.is_some();
        load.store = self.jobs.store.as_ref().and_then(Store::access);
        load
    }

    /// A second signal ends the wait.
    fn drain(&mut self, timeout: Duration) {
        let count = self.jobs.table.len();
        if self.drain_by.is_none() && count > 0 {
            output::progress(&format!("The worker finishes its {count} requests, and takes no more"));
        }
        self.drain_by = Some(Instant::now() + if self.drain_by.is_none() { timeout } else { Duration::ZERO });
        self.reports.urge(None);
    }
}
