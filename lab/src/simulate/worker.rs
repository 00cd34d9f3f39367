//! A simulated worker. It admits, batches and preempts by the rules of the real one, with the same `Pace` and `Pool`.

use kvfabric::{DType, Layout, Pool};
use kvfabric_scheduler::{self as scheduler, Load, Pace, Seconds, Slo, Step, Streams, Task};

use super::{
    job::{Job, State},
    journal::{Journal, Stage},
};
use crate::failure::Result;

/// What a worker does that the rest of the cluster must hear of.
pub(super) enum News {
    /// A sender has pages, and starts to prefill.
    Started(usize),
    /// A receiver has pages, and lacks the tokens from this one on.
    Room(usize, usize),
    /// A step that ends at this time computes a sender's tokens up to this one.
    Computing(usize, usize, Seconds),
}

pub(super) struct Worker {
    pub(super) pool: Pool,
    pace: Pace,
    slo: Slo,
    page_tokens: usize,
    /// Both in order of request. `streams` have one token to compute, and `others` are in any other state.
    streams: Vec<Job>,
    others: Vec<Job>,
    /// The start and the end of the step under way.
    step: Option<(Seconds, Seconds)>,
    /// Nothing among the others can move until a job comes or goes.
    settled: bool,
    /// The router's view of it is out of date.
    pub(super) changed: bool,
}

fn insert(jobs: &mut Vec<Job>, job: Job) {
    jobs.insert(jobs.partition_point(|other| other.request < job.request), job);
}

impl Worker {
    pub(super) fn new(pace: Pace, slo: Slo, pool_tokens: usize, page_tokens: usize) -> Result<Self> {
        let pool = Pool::new(Layout::latent(1, 1, DType::Fp8).with_block_tokens(1), pool_tokens / page_tokens)?;
        let (streams, others, step, settled, changed) = Default::default();
        Ok(Self { pool, pace, slo, page_tokens, streams, others, step, settled, changed })
    }

    pub(super) fn add(&mut self, job: Job) {
        insert(&mut self.others, job);
        self.stir();
    }

    /// A receiver's sender has started.
    pub(super) fn begin(&mut self, request: usize) {
        let at = self.find(request);
        self.others[at].state = State::Waiting;
        self.stir();
    }

    /// The request's hand-off has been committed.
    pub(super) fn landed(&mut self, request: usize, now: Seconds, journal: &mut Journal) {
        let (at, limit) = (self.find(request), self.slo.inter_token);
        self.stir();
        let job = &mut self.others[at];
        if !job.stays() {
            return drop(self.others.remove(at));
        }
        (job.state, job.done, job.mark) = (State::Arrived, job.tokens, now);
        let streams = self.streams.iter().chain([&*job]).fold(Streams::default(), |all, job| job.joining(all, limit));
        let gap = self.step.map_or(0.0, |(_, end)| end - now + self.pace.decode_time(&streams));
        if gap <= self.pace.step_time(&streams) || job.output == 1 {
            self.first_token(at, now, journal);
        }
    }

    /// Lets in the jobs that can start, and begins a step unless one is under way. Gives that step's end.
    pub(super) fn plan(&mut self, now: Seconds, journal: &mut Journal, news: &mut Vec<News>) -> Option<Seconds> {
        let (limit, idle) = (self.slo.inter_token, self.step.is_none());
        if idle {
            self.make_room();
        }
        let (mut streams, mut waited) = (Streams::default(), 0.0);
        for job in &mut self.streams {
            (streams, waited) = (job.joining(streams, limit), Seconds::max(waited, now - job.mark));
            job.chunk |= usize::from(idle);
        }
        let mut step = Step::decoding(&streams);
        if !self.settled {
            step = self.admit(streams, idle.then_some(waited), now, journal, news);
        }
        if !idle || step == Step::default() {
            return None;
        }
        let end = now + self.pace.cost.of(&step);
        let senders = self.others.iter().filter(|job| job.chunk > 0 && !job.stays()).take(if self.settled {
            0
        } else {
            usize::MAX
        });
        news.extend(senders.map(|job| News::Computing(job.request, job.done + job.chunk, end)));
        self.step = Some((now, end));
        Some(end)
    }

    pub(super) fn stepped(&mut self, now: Seconds, journal: &mut Journal) {
        let before = self.streams.len();
        self.step = None;
        self.streams.retain_mut(|job| std::mem::take(&mut job.chunk) == 0 || next_token(job, now, journal));
        if self.streams.len() < before {
            self.stir();
        }
        for at in (0..if self.settled { 0 } else { self.others.len() }).rev() {
            let job = &mut self.others[at];
            self.changed |= job.chunk > 0;
            job.done += std::mem::take(&mut job.chunk);
            match job.state {
                State::Running if job.done == job.tokens && job.produced > 0 => {
                    let mut job = self.others.remove(at);
                    next_token(&mut job, now, journal).then(|| insert(&mut self.streams, job));
                }
                State::Running if job.done == job.tokens && !job.stays() => {
                    journal.add(job.request, Stage::Prefill, job.lap(now));
                    job.state = State::Linked;
                    job.publish();
                }
                State::Running | State::Arrived if job.done == job.tokens => self.first_token(at, now, journal),
                _ => {}
            }
        }
    }

    /// As the real one reports it, with times from `now`. `due` gives a request's on the simulation's clock.
    pub(super) fn load(&self, now: Seconds, token_bytes: usize, due: impl Fn(usize) -> Seconds) -> Load {
        let usage = self.pool.usage();
        let mut load = Load::idle(self.pace, usage.total);
        (load.free, load.step_age) = (usage.total - usage.held, self.step.map_or(0.0, |(start, _)| now - start));
        load.jobs.extend(self.streams.iter().chain(&self.others).map(|job| {
            let task = match job.task {
                Task::Send { to, bytes } => Task::Send {
                    to,
                    bytes: bytes.min(job.held().map_or(bytes, |_| (job.tokens - job.done) * token_bytes)),
                },
                Task::Receive { arrives } if job.state != State::Arrived => Task::Receive { arrives: arrives - now },
                _ => Task::Whole,
            };
            let pages = job.held().unwrap_or_else(|| job.pages_needed(self.page_tokens));
            let mut seen = scheduler::Job::new(task, due(job.request) - now, self.slo.inter_token, job.tokens, pages);
            let is_stream = job.produced > 0 && job.done + 1 == job.tokens;
            (seen.done, seen.admitted) = (job.done + usize::from(is_stream), job.held().is_some());
            seen.output = job.output - job.produced.max(1);
            seen
        }));
        load
    }

    /// Goes through the others in order, each of which counts against the later ones whether or not it is let in.
    /// With `waited`, a step is being formed.
    fn admit(
        &mut self,
        streams: Streams,
        waited: Option<Seconds>,
        now: Seconds,
        journal: &mut Journal,
        news: &mut Vec<News>,
    ) -> Step {
        let (limit, page_tokens, mut step) = (self.slo.inter_token, self.page_tokens, Step::decoding(&streams));
        let expects_stream = self.others.iter().any(|job| matches!(job.task, Task::Receive { .. }));
        let paced = if expects_stream { streams.expecting(limit) } else { streams };
        let mut budget = waited.map(|waited| self.pace.budget(&paced, waited));
        let seated = self.others.iter().filter(|job| job.held().is_some() && job.stays());
        let (mut seats, mut claimed) = (seated.fold(streams, |seats, job| job.joining(seats, limit)), 0);
        let (usage, mut quiet) = (self.pool.usage(), waited.is_some());
        let mut free = usage.total - usage.held;
        for job in &mut self.others {
            let receives = matches!(job.task, Task::Receive { .. });
            let budget = budget.as_mut().filter(|budget| !receives && budget.has_room(job.done));
            if job.state == State::Waiting {
                let (needed, its_turn) = (job.pages_needed(page_tokens), receives || budget.is_some());
                let admitted = its_turn
                    && (claimed == 0 || claimed + needed <= free)
                    && (!job.stays() || self.pace.fits(&job.joining(seats, limit)))
                    && job.reserve(&self.pool, page_tokens);
                seats = if job.stays() { job.joining(seats, limit) } else { seats };
                if its_turn && !receives && job.produced == 0 {
                    let stage = if job.refused && job.stays() { Stage::Reserve } else { Stage::PrefillQueue };
                    journal.add(job.request, stage, job.lap(now));
                    job.refused = true;
                }
                if !admitted {
                    claimed += needed;
                    continue;
                }
                (free, self.changed) = (usage.total - self.pool.usage().held, true);
                job.state = if receives { State::Linked } else { State::Running };
                news.extend(match job.task {
                    Task::Receive { .. } => Some(News::Room(job.request, job.done)),
                    _ => (!job.stays()).then_some(News::Started(job.request)),
                });
            }
            quiet &= !matches!(job.state, State::Running | State::Arrived);
            if let (State::Running, Some(budget)) = (job.state, budget) {
                job.chunk = budget.take(job.done, job.tokens - job.done);
                step = step.with_chunk(job.done, job.chunk);
            }
        }
        self.settled = quiet;
        step
    }

    /// The request that came last gives up its pages, until every stream has one for its next token.
    fn make_room(&mut self) {
        let page_tokens = self.page_tokens;
        while !self.streams.iter_mut().all(|job| job.make_room(page_tokens)) {
            let last_stream = self.streams.last().map(|job| job.request);
            match self
                .others
                .iter_mut()
                .rfind(|job| job.state == State::Running && job.stays() && Some(job.request) > last_stream)
            {
                Some(prompt) => prompt.preempt(),
                None => self.streams.pop().into_iter().for_each(|mut job| {
                    job.preempt();
                    insert(&mut self.others, job);
                }),
            }
            self.stir();
        }
    }

    fn first_token(&mut self, at: usize, now: Seconds, journal: &mut Journal) {
        let mut job = self.others.remove(at);
        journal.add(
            job.request,
            if job.state == State::Arrived { Stage::DecodeQueue } else { Stage::Prefill },
            job.lap(now),
        );
        job.publish();
        (job.task, job.state) = (Task::Whole, State::Running);
        next_token(&mut job, now, journal).then(|| insert(&mut self.streams, job));
        self.stir();
    }

    fn find(&self, request: usize) -> usize {
        self.others.partition_point(|job| job.request < request)
    }

    fn stir(&mut self) {
        (self.settled, self.changed) = (false, true);
    }
}

/// Says whether the job goes on.
fn next_token(job: &mut Job, now: Seconds, journal: &mut Journal) -> bool {
    let gap = job.lap(now);
    (job.done, job.tokens, job.produced) = (job.tokens, job.tokens + 1, job.produced + 1);
    if job.produced > 1 {
        journal.gap(gap)
    } else {
        journal.first_token(job.request, now)
    }
    if job.produced == job.output {
        journal.last_token(job.request, now, job.output);
    }
    job.produced < job.output
}
