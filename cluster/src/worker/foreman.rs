//! The loop that owns a worker's jobs, and takes in all that happens to them.

use std::{
    collections::HashMap,
    sync::mpsc,
    time::{Duration, Instant},
};

use kvfabric::{Fabric, Peer, Received, Report, transport::Endpoint};
use kvfabric_command::{failure::Result, output};
use kvfabric_engine::Config;
use kvfabric_scheduler::{Answers, CostFit, Pace, Role, WorkerId};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::{
    batch::Underway,
    cold_start::Started,
    compute::{Piece, Stepped},
    job::{Job, State},
    peers::Peers,
    routers::{self, RouterId, Routers},
    status::Reports,
};
use crate::{
    Signals, Task,
    messages::{Assignment, Blame, Event, Hello, JobId, MAX_JOBS, Order, Part, Update},
};

pub(super) enum Input {
    RouterJoined(RouterId, routers::Router),
    RouterLeft(RouterId),
    Order(RouterId, Order),
    /// A session with another worker has begun or ended.
    Peer(WorkerId, Option<Peer>),
    Probed(WorkerId),
    Stepped(Stepped),
    Sent(JobId, Result<Report, kvfabric::Error>),
    Received(JobId, Result<Received, kvfabric::Error>),
}

pub(super) type Inputs = UnboundedSender<Input>;

pub(super) struct Foreman {
    pub(super) jobs: HashMap<JobId, Job>,
    pub(super) underway: Option<Underway>,
    pub(super) batches: mpsc::Sender<Vec<Piece>>,
    pub(super) inputs: Inputs,
    pub(super) routers: Routers,
    pub(super) peers: Peers,
    pub(super) reports: Reports,
    pub(super) fit: CostFit,
    pub(super) answers: Answers,
    pub(super) preemptions: u64,
    /// When it must have drained, once it has been told to.
    pub(super) drain_by: Option<Instant>,
    pub(super) config: Config,
    pub(super) hello: Hello,
    pub(super) fabric: Fabric,
}

impl Foreman {
    pub(super) fn new(started: Started, config: Config, inputs: Inputs, batches: mpsc::Sender<Vec<Piece>>) -> Self {
        let Started { fabric, fit, hello } = started;
        Self {
            jobs: HashMap::new(),
            underway: None,
            batches,
            routers: Routers::default(),
            peers: Peers::new(fabric.clone(), inputs.clone()),
            inputs,
            reports: Reports::new(),
            fit,
            answers: Answers::default(),
            preemptions: 0,
            drain_by: None,
            config,
            hello,
            fabric,
        }
    }

    pub(super) async fn run(
        mut self,
        endpoint: Endpoint,
        mut inbox: UnboundedReceiver<Input>,
        mut signals: Signals,
        drain_timeout: Duration,
    ) -> Result<()> {
        let _listener = Task::spawn(routers::listen(endpoint, self.inputs.clone()));
        while !self.drain_by.is_some_and(|by| self.jobs.is_empty() || by <= Instant::now()) {
            tokio::select! {
                Some(input) = inbox.recv() => self.take(input)?,
                () = tokio::time::sleep(self.patience()) => {}
                () = signals.next() => self.drain(drain_timeout),
            }
            while let Ok(input) = inbox.try_recv() {
                self.take(input)?;
            }
            self.plan();
            self.report();
        }
        for id in Vec::from_iter(self.jobs.keys().copied()) {
            self.fail(id, "the worker was stopped", Blame::Worker);
        }
        self.report();
        self.routers.close().await;
        Ok(())
    }

    pub(super) fn pace(&self) -> Pace {
        Pace::new(self.fit.cost(), self.hello.load.pace.chunk_tokens)
    }

    /// Removes a job, and offers what it has computed to the cache. The router hears `last` after the next report.
    pub(super) fn end(&mut self, id: JobId, last: Option<Update>) {
        let Some(mut job) = self.jobs.remove(&id) else { return };
        if let Some(mut sequence) = job.take_sequence(State::Waiting) {
            job.publish(&mut sequence);
        }
        if let Part::Send { to, .. } = job.part {
            self.peers.touch(to);
        }
        self.reports.urge(last.map(|update| (job.router, Event::Job(id, update))));
    }

    pub(super) fn fail(&mut self, id: JobId, message: impl ToString, blame: Blame) {
        self.end(id, Some(Update::Failed { message: message.to_string(), blame }));
    }

    fn take(&mut self, input: Input) -> Result<()> {
        self.reports.changed = true;
        match input {
            Input::RouterJoined(id, router) => self.welcome(id, router),
            Input::RouterLeft(router) => {
                let orphans = Vec::from_iter(self.jobs.values().filter(|job| job.router == router).map(|job| job.id));
                orphans.into_iter().for_each(|id| self.cancel(id));
                self.routers.remove(router);
                self.peers.forget(router, None);
            }
            Input::Order(router, order) => self.obey(router, order),
            Input::Peer(id, peer) => self.peers.set(id, peer),
            Input::Probed(id) => self.peers.touch(id),
            Input::Stepped(stepped) => self.stepped(stepped)?,
            Input::Sent(id, outcome) => self.sent(id, outcome),
            Input::Received(id, outcome) => self.received(id, outcome),
        }
        Ok(())
    }

    fn obey(&mut self, router: RouterId, order: Order) {
        match order {
            Order::Run(assignment) => {
                let id = assignment.id;
                self.routers.count_assignment(router);
                if let Err((message, blame)) = self.accept(router, assignment) {
                    self.reports.urge(Some((router, Event::Job(id, Update::Failed { message, blame }))));
                }
            }
            Order::Begin(id) => {
                if let Some(job) = self.jobs.get_mut(&id).filter(|job| matches!(job.state, State::Expected)) {
                    job.state = State::Waiting;
                    job.lap();
                }
            }
            Order::Cancel(id) => self.cancel(id),
            Order::Meet(id, address) => self.peers.meet(router, id, address),
            Order::Forget(id) => self.peers.forget(router, Some(id)),
            Order::Probe { id, peer, tokens } => self.peers.probe(id, peer, tokens, self.hello.role == Role::Prefill),
        }
    }

    fn accept(&mut self, router: RouterId, assignment: Assignment) -> Result<(), (String, Blame)> {
        if self.drain_by.is_some() || self.jobs.len() >= MAX_JOBS || self.jobs.contains_key(&assignment.id) {
            return Err((format!("the worker is stopping, or has {MAX_JOBS} requests already"), Blame::Worker));
        }
        let job = Job::new(router, assignment, &self.config, self.fabric.pool());
        let job = job.map_err(|failure| (failure.message, Blame::Request))?;
        self.jobs.insert(job.id, job);
        Ok(())
    }

    fn cancel(&mut self, id: JobId) {
        match self.jobs.get_mut(&id) {
            Some(job) if matches!(job.state, State::InStep) => job.cancelled = true,
            _ => self.end(id, None),
        }
    }

    /// A second signal ends the wait.
    fn drain(&mut self, timeout: Duration) {
        if self.drain_by.is_none() && !self.jobs.is_empty() {
            output::progress(&format!("The worker finishes its {} requests, and takes no more", self.jobs.len()));
        }
        self.drain_by = Some(Instant::now() + if self.drain_by.is_none() { timeout } else { Duration::ZERO });
        self.reports.urge(None);
    }
}
