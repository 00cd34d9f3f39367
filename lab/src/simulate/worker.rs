//! A simulated worker: the real one's rules and the real page pool, with steps that take what the profile says.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use kvfabric::{DType, Layout, Pool};
use kvfabric_scheduler::{
    Load, Seconds,
    worker::{self as rules, Driver, Event, JobId, Reserved},
};

use super::{
    job::Job,
    journal::{Journal, Stage},
    store::Store,
};
use crate::{failure::Result, profile::Costs};

/// What a worker does that the rest of the cluster must hear of.
pub(super) enum News {
    /// A sender has pages, and starts to prefill.
    Started { request: usize },
    /// The store will have given the tokens before `until` when the load `ends`.
    Loading { request: usize, until: usize, ends: Seconds },
    /// A receiver has pages, and lacks the tokens from `cached` on.
    Room { request: usize, cached: usize },
    /// The step that begins computes a sender's tokens before `until`.
    Computing { request: usize, until: usize },
}

pub(super) struct Worker {
    rules: rules::Worker,
    state: State,
}

/// All but the rules. A job's id is its request's number.
struct State {
    costs: Costs,
    pool: Pool,
    store: Option<Rc<RefCell<Store>>>,
    page_tokens: usize,
    jobs: BTreeMap<JobId, Job>,
    news: Vec<News>,
    /// When the last step ended, and so when most streams got their last token.
    stepped: Seconds,
    /// The other streams, each with the time of its last token. Those in the step under way are first.
    newcomers: Vec<(JobId, Seconds)>,
    newcomers_in_step: usize,
    /// The router's view of it is out of date.
    has_changed: bool,
}

impl Worker {
    pub(super) fn new(costs: &Costs, page_tokens: usize, store: Option<Rc<RefCell<Store>>>) -> Result<Self> {
        let layout = Layout::latent(1, 1, DType::Fp8).with_block_tokens(1);
        let state = State {
            costs: costs.clone(),
            pool: Pool::new(layout, costs.pool_tokens / page_tokens)?,
            store,
            page_tokens,
            jobs: BTreeMap::new(),
            news: Vec::new(),
            stepped: 0.0,
            newcomers: Vec::new(),
            newcomers_in_step: 0,
            has_changed: false,
        };
        Ok(Self { rules: rules::Worker::new(costs.pace(), page_tokens), state })
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.state.pool
    }

    /// `shared` has a number for each page that other prompts may share.
    pub(super) fn add(&mut self, job: rules::Job, shared: Vec<u32>, now: Seconds) {
        self.state.jobs.insert(job.id, Job::new(shared, now));
        self.rules.add(job);
        self.mark_changed();
    }

    /// A receiver's sender has started.
    pub(super) fn begin(&mut self, request: usize) {
        self.rules.begin(request as JobId);
    }

    /// A load from the store has ended.
    pub(super) fn loaded(&mut self, request: usize, until: usize) {
        self.rules.loaded(request as JobId, until);
        self.mark_changed();
    }

    /// A sender's hand-off has been committed.
    pub(super) fn sent(&mut self, request: usize) {
        self.rules.remove(request as JobId);
        self.state.jobs.remove(&(request as JobId));
        self.mark_changed();
    }

    /// The same for a receiver.
    pub(super) fn received(&mut self, request: usize, now: Seconds, journal: &mut Journal) {
        let id = request as JobId;
        self.state.job(id).mark = now;
        self.rules.received(id, now, &mut Turn { state: &mut self.state, journal, now });
        self.mark_changed();
    }

    /// Lets in the jobs that can start, and begins a step unless one is under way. Gives that step's end.
    pub(super) fn plan(&mut self, now: Seconds, journal: &mut Journal) -> Option<Seconds> {
        let step = self.rules.plan(now, &mut Turn { state: &mut self.state, journal, now })?;
        self.state.newcomers_in_step = self.state.newcomers.len();
        Some(now + self.state.costs.step_time(&step))
    }

    /// What [`plan`](Self::plan) has done that others must hear of.
    pub(super) fn take_news(&mut self) -> Vec<News> {
        std::mem::take(&mut self.state.news)
    }

    pub(super) fn end_step(&mut self, now: Seconds, journal: &mut Journal) {
        let state = &mut self.state;
        journal.gaps(now - state.stepped, self.rules.stream_count() - state.newcomers_in_step);
        for (_, last_token) in state.newcomers.drain(..state.newcomers_in_step) {
            journal.gaps(now - last_token, 1);
        }
        state.stepped = now;
        self.rules.end_step(now, &mut Turn { state, journal, now });
    }

    pub(super) fn mark_changed(&mut self) {
        self.state.has_changed = true;
    }

    /// Whether the router needs a report. One that it has is good for as long as streams only decode.
    pub(super) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.state.has_changed)
    }

    pub(super) fn load(&self, now: Seconds) -> Load {
        let usage = self.state.pool.usage();
        let mut load = self.rules.load(now, usage.total, usage.total - usage.held, self.state.costs.token_bytes);
        load.store = self.state.store.as_ref().map(|store| store.borrow().access(&self.state.costs));
        load
    }
}

impl State {
    fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("the rules have only jobs that were added here")
    }
}

/// The worker at one moment, as its rules drive it.
struct Turn<'a> {
    state: &'a mut State,
    journal: &'a mut Journal,
    now: Seconds,
}

impl Turn<'_> {
    fn end_stage(&mut self, job: &rules::Job, stage: Stage) {
        let took = self.state.job(job.id).lap(self.now);
        self.journal.add(job.id as usize, stage, took);
    }

    fn publish(&mut self, job: &rules::Job) {
        let pages = job.done / self.state.page_tokens;
        self.state.job(job.id).publish(pages);
        if let Some(store) = self.state.store.as_ref().filter(|_| !job.receives()) {
            store.borrow_mut().keep(self.state.jobs[&job.id].prefix(pages));
        }
    }

    fn admitted(&mut self, job: &rules::Job) {
        let request = job.id as usize;
        if job.receives() {
            return self.state.news.push(News::Room { request, cached: job.done });
        }
        if job.produced == 0 {
            self.end_stage(job, if job.was_refused && job.stays() { Stage::Reserve } else { Stage::PrefillQueue });
        }
        if !job.stays() {
            self.state.news.push(News::Started { request });
        }
    }

    fn token(&mut self, job: &rules::Job) {
        if job.produced == 1 {
            self.end_stage(job, if job.receives() { Stage::DecodeQueue } else { Stage::Prefill });
            self.journal.first_token(job.id as usize, self.now);
            self.publish(job);
        } else {
            self.journal.gaps(self.state.job(job.id).lap(self.now), 1);
        }
        if job.produced < job.max_tokens {
            self.state.newcomers.push((job.id, self.now));
        }
    }

    fn preempted(&mut self, job: &rules::Job) {
        self.publish(job);
        self.state.job(job.id).release();
        let was_stream = job.produced > 0 && job.done + 1 == job.tokens;
        if was_stream {
            let newcomer = self.state.newcomers.extract_if(.., |(id, _)| *id == job.id).next();
            self.state.job(job.id).mark = newcomer.map_or(self.state.stepped, |(_, last_token)| last_token);
        }
    }
}

impl Driver for Turn<'_> {
    fn free_pages(&self) -> usize {
        let usage = self.state.pool.usage();
        usage.total - usage.held
    }

    fn reserve(&mut self, job: &rules::Job) -> Option<Reserved> {
        let State { costs, pool, store, page_tokens, jobs, news, .. } = &mut *self.state;
        // The last token is computed even if it is cached, for its logits.
        let most_cached = (job.tokens - 1) / *page_tokens;
        let own = jobs.get_mut(&job.id)?;
        let cached = own.reserve(pool, job.pages, most_cached)?;
        let mut reserved = Reserved::new(cached * *page_tokens);
        if let Some(store) = store.as_ref().filter(|_| !job.receives())
            && let Some(load) = store.borrow_mut().load(own.prefix(most_cached), cached, costs, self.now)
        {
            news.push(News::Loading { request: job.id as usize, until: load.tokens.end, ends: load.ends });
            reserved.loading = load.tokens;
        }
        Some(reserved)
    }

    fn grow(&mut self, job: &rules::Job) -> bool {
        self.state.job(job.id).grow(job.pages)
    }

    fn notice(&mut self, job: &rules::Job, event: Event) {
        self.state.has_changed = true;
        match event {
            Event::Refused if !job.receives() && job.produced == 0 => self.end_stage(job, Stage::PrefillQueue),
            Event::Admitted => self.admitted(job),
            Event::Chunk(tokens) if !job.stays() => {
                self.state.news.push(News::Computing { request: job.id as usize, until: job.done + tokens });
            }
            Event::Prefilled => {
                self.end_stage(job, Stage::Prefill);
                self.publish(job);
            }
            Event::Token => self.token(job),
            Event::Preempted => self.preempted(job),
            Event::Finished => {
                self.journal.last_token(job.id as usize, self.now, job.produced);
                self.state.jobs.remove(&job.id);
            }
            _ => {}
        }
    }
}
