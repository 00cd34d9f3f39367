//! One router with its workers, played from event to event.

use std::{cmp::Reverse, collections::BinaryHeap};

use kvfabric::pool::block_keys;
use kvfabric_scheduler::{Placer, Request, Role, Seconds, Task, Unplaced, WorkerId};

use super::{
    Setup,
    job::Job,
    journal::{Journal, Stage},
    network::Network,
    worker::{News, Worker},
};
use crate::{failure::Result, workload::Item};

/// The real router's default of 512 is this for four workers.
const REQUESTS_PER_WORKER: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Stepped(usize),
    Landed(usize),
}

pub(super) struct Cell<'a> {
    setup: &'a Setup<'a>,
    items: &'a [&'a Item],
    page_tokens: usize,
    usual_tokens: f64,
    placer: Placer,
    workers: Vec<Worker>,
    network: Network<'a>,
    /// By the bits of their times, which order as the times do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    news: Vec<News>,
    /// Links that have been used since the router last heard.
    used: Vec<(usize, usize)>,
    journal: Journal,
}

impl<'a> Cell<'a> {
    pub(super) fn run(
        setup: &'a Setup,
        (prefill, decode): (usize, usize),
        items: &'a [&'a Item],
        usual_tokens: f64,
    ) -> Result<Journal> {
        let profile = setup.profile;
        // Pages far shorter than a prompt would add time and no accuracy.
        let page_tokens =
            (1 << (usual_tokens as usize / 16).min(profile.pool_tokens / 1024).max(1).ilog2()).clamp(16, 512);
        let worker = |_| Worker::new(profile.pace(), setup.slo, profile.pool_tokens, page_tokens);
        let mut cell = Self {
            setup,
            items,
            page_tokens,
            usual_tokens,
            placer: Placer::new(setup.policy, page_tokens, profile.token_bytes),
            workers: (0..prefill + decode).map(worker).collect::<Result<_>>()?,
            network: Network::new(profile, setup.mode, prefill + decode),
            events: BinaryHeap::new(),
            news: Vec::new(),
            used: Vec::from_iter((0..prefill).flat_map(|from| (prefill..prefill + decode).map(move |to| (from, to)))),
            journal: Journal::new(items, profile.overhead_s),
        };
        for (index, worker) in cell.workers.iter().enumerate() {
            let role = if index < prefill { Role::Prefill } else { Role::Decode };
            cell.placer.join(WorkerId(index as u64), role, worker.load(0.0, 0, |_| 0.0), 0.0);
        }
        let ready =
            if setup.cold { profile.cold_start_s.phases().iter().map(|(_, seconds)| seconds).sum() } else { 0.0 };
        for (request, item) in items.iter().enumerate() {
            cell.play_until(item.at.max(ready));
            cell.place(request, item.at.max(ready));
        }
        cell.play_until(Seconds::INFINITY);
        debug_assert!(
            cell.journal.ended == items.len() && cell.workers.iter().all(|worker| worker.pool.usage().held == 0)
        );
        cell.journal.flush();
        Ok(cell.journal)
    }

    fn play_until(&mut self, end: Seconds) {
        while let Some(&Reverse((time, event))) = self.events.peek().filter(|next| next.0.0 <= end.to_bits()) {
            let now = Seconds::from_bits(time);
            self.events.pop();
            match event {
                Event::Stepped(worker) => {
                    self.workers[worker].stepped(now, &mut self.journal);
                    self.plan(worker, now);
                }
                Event::Landed(request) => {
                    let ends = self.network.ends(request);
                    self.network.close(request, now, &mut self.journal);
                    for worker in <[_; 2]>::from(ends) {
                        self.workers[worker].landed(request, now, &mut self.journal);
                        self.plan(worker, now);
                    }
                }
            }
        }
    }

    fn place(&mut self, request: usize, now: Seconds) {
        if request - self.journal.ended >= REQUESTS_PER_WORKER * self.workers.len() {
            return self.journal.refuse(request, "the router had too many requests under way");
        }
        self.inform_router(now);
        let (item, shared) = (self.items[request], self.items[request].shared_pages(self.page_tokens));
        let (mut asked, blocks) =
            (Request::new(item.prompt, item.output, self.setup.slo, item.at), block_keys(&shared, 1));
        (asked.blocks, asked.may_stop) = (&blocks, false);
        let chosen = match self.placer.place(&asked, now) {
            Ok(decision) => decision.chosen,
            Err(Unplaced::TooLarge) => {
                return self.journal.refuse(request, "the prompt and the answer fit in no worker's pool");
            }
            Err(_) => return self.journal.refuse(request, "no worker could take it"),
        };
        self.journal.samples[request].route = Some(chosen.route.name().into());
        self.journal.add(request, Stage::Route, now - item.at);
        let (sender, to) = chosen.route.workers();
        let (from, into) = (sender.0 as usize, to.0 as usize);
        let job = |task| Job::new(request, item, shared.clone(), task, chosen.cached, now);
        if from == into {
            self.workers[from].add(job(Task::Whole));
        } else {
            self.network.open(request, (from, into), item.prompt);
            self.workers[into].add(job(Task::Receive { arrives: now + chosen.predicted.ttft() }));
            self.workers[from].add(job(Task::Send { to, bytes: chosen.bytes }));
        }
        self.plan(from, now);
    }

    /// A real router hears of each change within 10 ms, and this one before each decision.
    fn inform_router(&mut self, now: Seconds) {
        self.used.sort_unstable();
        self.used.dedup();
        for (from, to) in self.used.drain(..) {
            let link = self.network.estimate((from, to), self.usual_tokens, now);
            self.placer.link(WorkerId(from as u64), WorkerId(to as u64), Some(link), now);
            self.workers[from].changed = true;
        }
        for (index, worker) in self.workers.iter_mut().enumerate().filter(|(_, worker)| worker.changed) {
            let (id, due) = (WorkerId(index as u64), |request: usize| self.items[request].at + self.setup.slo.ttft);
            worker.changed = false;
            worker.pool.cache_changes().into_iter().for_each(|(block, held)| self.placer.cache(id, block, held));
            self.placer.report(id, worker.load(now, self.setup.profile.token_bytes, due), u64::MAX, now);
        }
    }

    fn plan(&mut self, worker: usize, now: Seconds) {
        let mut news = std::mem::take(&mut self.news);
        let end = self.workers[worker].plan(now, &mut self.journal, &mut news);
        self.events.extend(end.map(|end| Reverse((end.to_bits(), Event::Stepped(worker)))));
        for one in news.drain(..) {
            let (request, commit) = match one {
                News::Started(request) => {
                    let receiver = self.network.ends(request).1;
                    self.workers[receiver].begin(request);
                    self.plan(receiver, now);
                    continue;
                }
                News::Room(request, cached) => (request, self.network.room(request, cached, now)),
                News::Computing(request, tokens, end) => (request, self.network.computing(request, tokens, now, end)),
            };
            self.used.push(self.network.ends(request));
            self.events.extend(commit.map(|at| Reverse((at.to_bits(), Event::Landed(request)))));
        }
        self.news = news;
    }
}
