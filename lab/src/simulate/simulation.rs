//! One router with its workers, played from event to event.

use std::{cell::RefCell, rc::Rc};

use kvfabric::pool::block_keys;
use kvfabric_scheduler::{
    Candidate, Placer, Request, Role, Seconds, Slo, Task, Unplaced, WorkerId,
    worker::{Job, JobId},
};

use super::{
    Setup,
    agenda::{Agenda, Event},
    handoff::{Pair, PrefillStep},
    journal::{Journal, Stage},
    network::Network,
    worker::{News, Worker},
};
use crate::{failure::Result, workload::Item};

pub(super) struct Simulation<'a> {
    setup: &'a Setup<'a>,
    items: &'a [&'a Item],
    page_tokens: usize,
    usual_tokens: f64,
    /// As the router and the workers know it.
    slo: Slo,
    placer: Placer,
    /// The prefill workers are first.
    workers: Vec<Worker>,
    network: Network,
    agenda: Agenda,
    /// Links that have been used since the router last heard.
    used: Vec<Pair>,
    journal: Journal,
}

impl<'a> Simulation<'a> {
    /// `usual_tokens` is the length of the mean prompt.
    pub(super) fn run(
        setup: &'a Setup,
        (prefill, decode): (usize, usize),
        items: &'a [&'a Item],
        usual_tokens: f64,
    ) -> Result<Journal> {
        let mut simulation = Self::new(setup, prefill, decode, items, usual_tokens)?;
        let ready = if setup.cold { setup.hardware.cold_start_s() } else { 0.0 };
        for (request, item) in items.iter().enumerate() {
            simulation.play_until(item.at.max(ready));
            if simulation.journal.misses > setup.most_misses {
                return Ok(simulation.journal);
            }
            simulation.route(request, item.at.max(ready));
        }
        simulation.play_until(Seconds::INFINITY);
        debug_assert_eq!(simulation.journal.ended, items.len());
        debug_assert!(simulation.workers.iter().all(|worker| worker.pool().usage().held == 0));
        Ok(simulation.journal)
    }

    fn new(setup: &'a Setup, prefill: usize, decode: usize, items: &'a [&'a Item], usual_tokens: f64) -> Result<Self> {
        let hardware = setup.hardware;
        let profiles = [vec![&hardware.prefill; prefill], vec![&hardware.decode; decode]].concat();
        let smallest_pool = profiles.iter().map(|profile| profile.pool_tokens).min().unwrap_or(0);
        let page_tokens = page_tokens(usual_tokens, smallest_pool);
        let store = setup.store.build(setup.router_count(), page_tokens, hardware.decode.token_bytes);
        let store = store.map(|store| Rc::new(RefCell::new(store)));
        let workers = profiles.iter().map(|profile| Worker::new(profile, page_tokens, store.clone()));
        let workers = workers.collect::<Result<Vec<_>>>()?;
        let mut placer = Placer::new(setup.policy, page_tokens, hardware.decode.token_bytes);
        for (index, worker) in workers.iter().enumerate() {
            let role = if index < prefill { Role::Prefill } else { Role::Decode };
            placer.join(WorkerId(index as u64), role, worker.load(0.0), 0.0);
        }
        let pairs_of = |sender| (prefill..prefill + decode).map(move |receiver| Pair { sender, receiver });
        Ok(Self {
            setup,
            items,
            page_tokens,
            usual_tokens,
            slo: hardware.decode.told(setup.slo),
            placer,
            workers,
            network: Network::new(&profiles, setup.mode),
            agenda: Agenda::default(),
            used: (0..prefill).flat_map(pairs_of).collect(),
            journal: Journal::new(items, setup.slo, hardware.decode.overhead_s),
        })
    }

    fn play_until(&mut self, end: Seconds) {
        while let Some((now, event)) = self.agenda.take_until(end) {
            match event {
                Event::Stepped { worker } => {
                    self.workers[worker].end_step(now, &mut self.journal);
                    self.plan(worker, now);
                }
                Event::Loaded { worker, request, until } => {
                    self.workers[worker].loaded(request, until);
                    self.plan(worker, now);
                }
                Event::Send { pair, .. } => self.network.send(pair, now, &mut self.agenda),
                Event::Landed { request } => {
                    let pair = self.network.pair(request);
                    self.used.push(pair);
                    self.network.close(request, now, &mut self.journal);
                    self.workers[pair.sender].sent(request);
                    self.plan(pair.sender, now);
                    self.workers[pair.receiver].received(request, now, &mut self.journal);
                    self.plan(pair.receiver, now);
                }
            }
        }
    }

    fn route(&mut self, request: usize, now: Seconds) {
        if request - self.journal.ended >= self.setup.hardware.requests_per_worker * self.workers.len() {
            return self.journal.refuse(request, "the router had its limit of --requests-per-worker under way");
        }
        self.inform_router(now);
        let item = self.items[request];
        let shared = item.shared_pages(self.page_tokens);
        let blocks = block_keys(&shared, 1);
        let mut asked = Request::new(item.prompt, item.output, self.slo, item.at);
        asked.blocks = &blocks;
        asked.may_stop = false;
        match self.placer.place(&asked, now) {
            Ok(decision) => self.assign(request, decision.chosen, shared, now),
            Err(Unplaced::TooLarge) => {
                self.journal.refuse(request, "the prompt and the answer fit in no worker's pool")
            }
            Err(_) => self.journal.refuse(request, "no worker could take it"),
        }
    }

    /// Gives the chosen workers their jobs.
    fn assign(&mut self, request: usize, chosen: Candidate, shared: Vec<u32>, now: Seconds) {
        let item = self.items[request];
        self.journal.samples[request].route = Some(chosen.route.name().into());
        self.journal.add(request, Stage::Route, now - item.at);
        let job = |task| {
            let mut job = Job::new(request as JobId, task, self.slo, item.at, item.prompt, item.output);
            job.done = chosen.cached;
            job.may_stop = false;
            job
        };
        let (from, to) = chosen.route.workers();
        let pair = Pair { sender: from.0 as usize, receiver: to.0 as usize };
        if from == to {
            self.workers[pair.sender].add(job(Task::Whole), shared, now);
        } else {
            let arrives = now + chosen.predicted.ttft();
            self.network.open(request, pair, item.prompt);
            self.workers[pair.receiver].add(job(Task::Receive { arrives }), shared.clone(), now);
            self.workers[pair.sender].add(job(Task::Send { to, bytes: chosen.bytes }), shared, now);
        }
        self.plan(pair.sender, now);
    }

    /// A real router hears of each change within 10 ms, and this one before each decision.
    fn inform_router(&mut self, now: Seconds) {
        self.used.sort_unstable();
        self.used.dedup();
        for pair in self.used.drain(..) {
            let link = self.network.estimate(pair, self.usual_tokens, now);
            self.placer.link(WorkerId(pair.sender as u64), WorkerId(pair.receiver as u64), Some(link), now);
            self.workers[pair.sender].mark_changed();
        }
        for (index, worker) in self.workers.iter_mut().enumerate() {
            if worker.take_changed() {
                let id = WorkerId(index as u64);
                for (block, held) in worker.pool().cache_changes() {
                    self.placer.cache(id, block, held);
                }
                self.placer.report(id, worker.load(now), u64::MAX, now);
            }
        }
    }

    /// Lets a worker go on, and passes on what it does to its hand-offs.
    fn plan(&mut self, worker: usize, now: Seconds) {
        let end = self.workers[worker].plan(now, &mut self.journal);
        if let Some(end) = end {
            self.agenda.add(end, Event::Stepped { worker });
        }
        for news in self.workers[worker].take_news() {
            match news {
                News::Started { request } => {
                    let receiver = self.network.pair(request).receiver;
                    self.workers[receiver].begin(request);
                    self.plan(receiver, now);
                }
                News::Loading { request, until, ends } => {
                    self.agenda.add(ends, Event::Loaded { worker, request, until })
                }
                News::Room { request, cached } => {
                    self.used.push(self.network.pair(request));
                    self.network.room(request, cached, now, &mut self.agenda);
                }
                News::Computing { request, until } => {
                    let step = PrefillStep { start: now, end: end.expect("a chunk is part of a step"), until };
                    self.used.push(self.network.pair(request));
                    self.network.computing(request, step, &mut self.agenda);
                }
            }
        }
    }
}

/// Pages far shorter than a prompt would add time and no accuracy.
fn page_tokens(usual_tokens: f64, pool_tokens: usize) -> usize {
    let most = (usual_tokens as usize / 16).min(pool_tokens / 1024).max(1);
    (1 << most.ilog2()).clamp(16, 512)
}
