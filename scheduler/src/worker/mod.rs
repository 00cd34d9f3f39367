//! A worker's rules: admission, batching and preemption, as a state machine with no I/O and no clock.
//!
//! A [`Worker`] holds the [`Job`]s and decides. Its [`Driver`] holds their pages and acts. There are three drivers: the
//! real worker, the simulator, and the [`Placer`](crate::Placer)'s forecast. Each calls [`Worker::plan`] after anything
//! has happened, takes the step that it gives, and then calls [`Worker::end_step`].

mod admission;
mod batch;
mod driver;
mod job;

pub(crate) use admission::Admission;
use batch::Batch;
pub use driver::{Driver, Event, Reserved};
pub(crate) use job::State;
use job::StoreLoad;
pub use job::{Job, JobId};

use crate::{Answers, Budget, Load, Pace, Seconds, Step, Streams, Task};

#[derive(Clone, Copy, Debug)]
struct StepTimes {
    start: Seconds,
    expected_end: Seconds,
}

/// One worker's jobs. Every call that takes `now` wants the same clock, and ignores a job that it does not know.
#[derive(Clone, Debug)]
pub struct Worker {
    pace: Pace,
    block_tokens: usize,
    /// The jobs that are not streams, the first due first.
    queue: Vec<Job>,
    batch: Batch,
    step: Option<StepTimes>,
    answers: Answers,
    /// Nothing in the queue can move until a job comes, goes or changes, so steps need not look at it.
    is_stalled: bool,
}

impl Worker {
    /// A worker with no job, whose pages have `block_tokens` tokens.
    pub fn new(pace: Pace, block_tokens: usize) -> Self {
        Self {
            pace,
            block_tokens,
            queue: Vec::new(),
            batch: Batch::new(block_tokens),
            step: None,
            answers: Answers::default(),
            is_stalled: false,
        }
    }

    /// Its speed.
    pub fn pace(&self) -> &Pace {
        &self.pace
    }

    /// Follows a new measurement of its speed.
    pub fn set_pace(&mut self, pace: Pace) {
        self.pace = pace;
        self.try_again();
    }

    /// Says that the driver may now have room for a job that it has refused.
    pub fn try_again(&mut self) {
        self.is_stalled = false;
    }

    /// Takes in a new job.
    pub fn add(&mut self, job: Job) {
        self.enqueue(Job { pages: job.pages_needed(self.block_tokens), ..job });
    }

    /// Lets an [expected](Job::expected) job start. For a receiver, that is when its sender has.
    pub fn begin(&mut self, id: JobId) {
        if let Some(place) = self.find(id, |state| state == State::Expected) {
            self.queue[place].state = State::Waiting;
        }
    }

    /// Forgets a job: it was cancelled, it failed, or its hand-off has left.
    pub fn remove(&mut self, id: JobId) -> Option<Job> {
        match self.find(id, |_| true) {
            Some(place) => Some(self.queue.remove(place)),
            None => self.batch.remove(id),
        }
    }

    /// Takes in the length of an answer that has stopped by itself.
    pub fn observe_answer(&mut self, tokens: usize) {
        self.answers.observe(tokens);
    }

    /// Lets in the jobs that can start, and begins a step unless one is under way or there is nothing to compute.
    ///
    /// The step has a token of each of the [`streams`](Self::streams), and each [`Event::Chunk`] that this call tells of.
    pub fn plan(&mut self, now: Seconds, driver: &mut impl Driver) -> Option<Step> {
        if self.step.is_some() {
            self.go_through_queue(None, driver);
            return None;
        }
        while !self.batch.make_room(driver) {
            self.preempt_last(driver);
        }
        if !self.is_stalled {
            let limits = self.queue.iter().filter_map(|job| job.limit_while_awaited(now));
            let paced = limits.fold(self.batch.totals(), Streams::expecting);
            self.go_through_queue(Some(self.pace.budget(&paced, self.batch.waited(now))), driver);
            self.is_stalled = self.queue.iter().all(|job| job.computable() == 0);
        }
        let step = self.step_under_way();
        if step == Step::default() {
            return None;
        }
        self.step = Some(StepTimes { start: now, expected_end: now + self.pace.cost.of(&step) });
        Some(step)
    }

    /// What the step computes, without the jobs that have been removed since it was planned.
    pub fn step_under_way(&self) -> Step {
        let decoding = Step::decoding(&self.batch.totals());
        if self.is_stalled {
            return decoding;
        }
        self.queue.iter().fold(decoding, |step, job| match job.state {
            State::Prefilling { chunk, .. } => step.with_chunk(job.done, chunk),
            _ => step,
        })
    }

    /// The jobs that get a token in every step.
    pub fn streams(&self) -> impl Iterator<Item = Job> {
        self.batch.jobs()
    }

    /// How many those are.
    pub fn stream_count(&self) -> usize {
        self.batch.totals().count
    }

    /// The step under way has been computed.
    pub fn end_step(&mut self, now: Seconds, driver: &mut impl Driver) {
        self.end_steps(1, now, driver);
    }

    /// A receiver's hand-off is whole.
    pub fn received(&mut self, id: JobId, now: Seconds, driver: &mut impl Driver) {
        let Some(place) = self.find(id, |state| state == State::Receiving) else { return };
        let job = &mut self.queue[place];
        job.done = job.tokens;
        job.state = State::Arrived;

        // The second token comes after the rest of this step and one more.
        let streams = job.joining(self.batch.totals());
        let gap = self.step.map_or(0.0, |step| step.expected_end - now + self.pace.decode_time(&streams));
        if gap <= self.pace.step_time(&streams) || job.max_tokens == 1 {
            self.give_token(place, now, driver);
        }
    }

    /// A job's [load from a store](Reserved::loading) has ended, with the tokens before `until`. It computes the rest.
    pub fn loaded(&mut self, id: JobId, until: usize) {
        let Some(place) = self.find(id, |_| true) else { return };
        let job = &mut self.queue[place];
        if let State::Prefilling { load: Some(load), .. } = &mut job.state {
            load.until = until.clamp(load.from, load.until);
            load.has_ended = true;
            job.skip_loaded();
        }
    }

    /// Makes a job that is in no step give up its pages. It later computes again whatever the cache has lost of them.
    pub fn preempt(&mut self, id: JobId, driver: &mut impl Driver) {
        let Some(job) = self.remove(id) else { return };
        driver.notice(&job, Event::Preempted);
        self.add(Job { state: State::Waiting, done: 0, ..job });
    }

    /// What a router hears of its work. The pool has `pages`, of which `free` are not held.
    pub fn load(&self, now: Seconds, pages: usize, free: usize, token_bytes: usize) -> Load {
        let mut jobs = Vec::with_capacity(self.stream_count() + self.queue.len());
        jobs.extend(self.streams().map(|job| job.report(now, token_bytes, self.answers)));
        jobs.extend(self.queue.iter().map(|job| job.report(now, token_bytes, self.answers)));
        let step_age = self.step.map_or(0.0, |step| now - step.start);
        Load { free, step_age, answers: self.answers, jobs, ..Load::idle(self.pace, pages) }
    }

    pub(crate) fn batch_totals(&self) -> Streams {
        self.batch.totals()
    }

    pub(crate) fn steps_until_a_stream_ends(&self) -> Option<usize> {
        self.batch.steps_until_one_ends()
    }

    /// Takes in a job as it stands, with the pages that it says.
    pub(crate) fn resume(&mut self, job: Job, now: Seconds) {
        match job.state {
            State::Streaming => self.batch.add(job, now),
            _ => self.enqueue(job),
        }
    }

    /// The step under way has been taken `count` times in a row, in which no stream has passed its end.
    pub(crate) fn end_steps(&mut self, count: usize, now: Seconds, driver: &mut impl Driver) {
        self.step = None;
        self.batch.advance(count, now);
        if !self.is_stalled {
            for place in (0..self.queue.len()).rev() {
                self.advance(place, count, now, driver);
            }
        }
        while let Some(job) = self.batch.take_finished() {
            driver.notice(&job, Event::Finished);
            self.try_again();
        }
    }

    /// Offers each job of the queue its turn. With a budget, a step is being formed. Without, only receivers can start.
    fn go_through_queue(&mut self, mut budget: Option<Budget>, driver: &mut impl Driver) {
        if self.is_stalled {
            return;
        }
        let seated = self.queue.iter().filter(|job| job.holds_pages() && job.stays());
        let seats = seated.fold(self.batch.totals(), |seats, job| job.joining(seats));
        let mut admission = Admission::new(self.pace, seats);
        for job in &mut self.queue {
            let has_compute = |job: &Job| budget.is_some_and(|budget| budget.has_room(job.done));
            if job.state == State::Waiting {
                if job.receives() || has_compute(job) {
                    try_to_admit(job, &admission, driver);
                }
                admission.count(job);
            }
            let computable = job.computable();
            if computable > 0
                && has_compute(job)
                && let (State::Prefilling { load, .. }, Some(budget)) = (job.state, &mut budget)
            {
                let chunk = budget.take(job.done, computable);
                job.state = State::Prefilling { chunk, load };
                driver.notice(job, Event::Chunk(chunk));
            }
        }
    }

    /// Of the jobs that decode here and are not receiving, the one that is due last gives up its pages.
    fn preempt_last(&mut self, driver: &mut impl Driver) {
        let prompts = self.queue.iter().filter(|job| job.stays() && matches!(job.state, State::Prefilling { .. }));
        let later = |a: Job, b: Job| if a.is_before(&b) { b } else { a };
        let victim = self.streams().chain(prompts.copied()).reduce(later).expect("a stream lacks a page");
        self.preempt(victim.id, driver);
    }

    /// Moves a job of the queue on, now that `steps` have ended.
    fn advance(&mut self, place: usize, steps: usize, now: Seconds, driver: &mut impl Driver) {
        let job = &mut self.queue[place];
        match job.state {
            State::Prefilling { chunk, load } => {
                job.done += job.computable().min(chunk * steps);
                job.state = State::Prefilling { chunk: 0, load };
                job.skip_loaded();
                if job.done == job.tokens && job.stays() {
                    self.give_token(place, now, driver);
                } else if job.done == job.tokens {
                    job.state = State::Sending;
                    driver.notice(job, Event::Prefilled);
                }
            }
            State::Arrived => self.give_token(place, now, driver),
            State::Joining { since } => self.batch.add(self.queue.remove(place), since),
            _ => {}
        }
    }

    /// A job of the queue has KV for all its tokens. It gives the next, and becomes a stream unless that was its last.
    fn give_token(&mut self, place: usize, now: Seconds, driver: &mut impl Driver) {
        let mut job = self.queue.remove(place);
        job.produce(1);
        driver.notice(&job, Event::Token);
        job.task = Task::Whole;
        if job.produced >= job.max_tokens {
            driver.notice(&job, Event::Finished);
        } else if self.step.is_some() {
            self.queue.insert(place, Job { state: State::Joining { since: now }, ..job });
        } else {
            self.batch.add(job, now);
        }
    }

    fn enqueue(&mut self, job: Job) {
        self.try_again();
        let place = self.queue.partition_point(|other| other.is_before(&job));
        self.queue.insert(place, job);
    }

    /// The place in the queue of a job that is about to change.
    fn find(&mut self, id: JobId, is_meant: impl Fn(State) -> bool) -> Option<usize> {
        self.try_again();
        self.queue.iter().position(|job| job.id == id && is_meant(job.state))
    }
}

fn try_to_admit(job: &mut Job, admission: &Admission, driver: &mut impl Driver) {
    let reserved = if admission.allows(job, || driver.free_pages()) { driver.reserve(job) } else { None };
    let Some(Reserved { cached, loading }) = reserved else {
        if !job.was_refused {
            job.was_refused = true;
            driver.notice(job, Event::Refused);
        }
        return;
    };
    let load = (!loading.is_empty()).then_some(StoreLoad { from: loading.start, until: loading.end, has_ended: false });
    job.done = cached;
    job.state = if job.receives() { State::Receiving } else { State::Prefilling { chunk: 0, load } };
    driver.notice(job, Event::Admitted);
}
