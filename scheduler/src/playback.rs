//! A copy of a worker, which runs the worker's own rules ahead of time.
//!
//! It takes equal steps in one stride, and so it costs little for each job. It makes three assumptions: an answer fits
//! the pages that it has, a sender's pages come back when its prompt is computed, and a receiver decodes while it waits
//! for its KV, which gives it the same place in the batch.

use crate::{
    Job, Load, Seconds, Slo, Task,
    worker::{self, Driver, Event, JobId, Reserved, State, Worker},
};

/// Chunks shrink as a prompt deepens. So a stride passes at most this many tokens, or a quarter of those before it.
const STRIDE_TOKENS: usize = 2048;
/// Far longer than any answer, and short enough that no sum of steps overflows.
const MOST_STEPS: usize = 1 << 32;
/// The job that is being served. Receivers have higher ids, and nothing refers to a stream's.
const SERVED: JobId = 0;

/// When a job would be served.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    /// The jobs ahead of it are through.
    pub(crate) reached: Seconds,
    /// It has its pages and its place in the batch.
    pub(crate) admitted: Seconds,
    pub(crate) prefilled: Seconds,
}

/// A receiver whose sender has not started.
#[derive(Clone, Copy, Debug)]
struct Expected {
    begins: Seconds,
    job: Job,
}

#[derive(Clone, Debug)]
pub(crate) struct Playback {
    worker: Worker,
    counter: PageCounter,
    /// The next to begin is last.
    expected: Vec<Expected>,
    last_id: JobId,
    /// The start of the next step.
    pub(crate) time: Seconds,
    /// Whether prompts lengthen the steps of the streams.
    has_prompts: bool,
}

impl Playback {
    /// The worker at the start of the step that was under way at `reported`, without any of its jobs.
    pub(crate) fn new(load: &Load, reported: Seconds) -> Self {
        Self {
            worker: Worker::new(load.pace, usize::MAX),
            counter: PageCounter { free: load.free, ..PageCounter::default() },
            expected: Vec::new(),
            last_id: SERVED,
            time: reported - load.step_age,
            has_prompts: load.jobs.iter().any(|job| job.task == Task::Whole && job.done < job.tokens),
        }
    }

    /// Takes in a job that has its pages, and nothing of its prompt left to compute here.
    pub(crate) fn add_running(&mut self, job: &Job) {
        match job.task {
            Task::Send { .. } => self.counter.free += job.pages,
            _ => self.add_stream(as_worker_job(job, SERVED)),
        }
    }

    /// Takes in a receiver with no pages. It asks for them a prefill's time before its KV is to arrive.
    pub(crate) fn expect(&mut self, job: &Job, arrives: Seconds) {
        let begins = arrives - self.worker.pace().cost.of_chunk(job.done, job.tokens.saturating_sub(job.done));
        let place = self.expected.partition_point(|other| other.begins > begins);
        self.expected.insert(place, Expected { begins, job: *job });
    }

    /// Plays until `time`, and until the step under way then has ended.
    pub(crate) fn play_until(&mut self, time: Seconds) {
        while self.time < time && self.play(time) {}
    }

    /// Plays until the last receiver has asked for its pages.
    pub(crate) fn play_until_none_is_expected(&mut self) {
        if let Some(last) = self.expected.first() {
            self.play_until(last.begins);
        }
    }

    /// Plays until the job has its pages and its prompt is computed.
    pub(crate) fn serve(&mut self, job: &Job) -> Turn {
        let reached = self.time;
        let mut admitted = job.admitted.then_some(reached);
        self.worker.resume(as_worker_job(job, SERVED), self.time);
        self.counter.has_admitted = false;
        self.counter.has_served = false;
        while !self.counter.has_served {
            let time = self.time;
            if !self.play(Seconds::INFINITY) && !self.find_pages() {
                break;
            }
            if self.counter.has_admitted {
                admitted.get_or_insert(time);
            }
        }
        if matches!(job.task, Task::Send { .. }) {
            self.worker.remove(SERVED);
            self.counter.free += job.pages;
        }
        Turn { reached, admitted: admitted.unwrap_or(self.time), prefilled: self.time }
    }

    /// Goes on to the next change, or to the end of the step at `until`. It says whether there was any such.
    fn play(&mut self, until: Seconds) -> bool {
        while let Some(Expected { job, .. }) = self.expected.pop_if(|next| next.begins <= self.time) {
            self.last_id += 1;
            self.worker.resume(as_worker_job(&job, self.last_id), self.time);
        }
        let until = self.expected.last().map_or(until, |next| next.begins.min(until));
        let step = self.worker.plan(self.time, &mut self.counter);
        if !self.counter.receivers.is_empty() {
            self.stride(0);
            while let Some(receiver) = self.counter.receivers.pop() {
                self.worker.remove(receiver.id);
                self.add_stream(receiver);
            }
        } else if let Some(step) = step {
            let steps = (until - self.time) / self.worker.pace().cost.of(&step).max(1e-9);
            self.stride((steps as usize).saturating_add(1));
        } else if until.is_finite() {
            self.time = until;
        } else {
            return false;
        }
        true
    }

    /// With no job left that could give pages back, whatever holds them will not do so for long.
    fn find_pages(&mut self) -> bool {
        self.counter.free += self.counter.lacking;
        self.worker.try_again();
        std::mem::take(&mut self.counter.lacking) > 0
    }

    fn add_stream(&mut self, mut job: worker::Job) {
        let mut idle_steps = 0;
        if let Task::Receive { arrives } = job.task {
            let pace = self.worker.pace();
            let streams = job.joining(self.worker.batch_totals());
            let step = if self.has_prompts { pace.step_time(&streams) } else { pace.decode_time(&streams) };
            idle_steps = MOST_STEPS.min(((arrives - self.time) / step.max(1e-9)) as usize);
        }
        job.task = Task::Whole;
        job.max_tokens = (job.max_tokens - 1).max(1) + idle_steps;
        job.state = State::Streaming;
        self.worker.resume(job, self.time);
    }

    /// Takes the planned step up to `most` times, for as long as the worker would plan about the same.
    fn stride(&mut self, most: usize) {
        let mut steps = most.min(self.worker.steps_until_a_stream_ends().unwrap_or(usize::MAX));
        if let Some(Chunk { position, tokens, left }) = self.counter.chunk.take() {
            steps = steps.min(left.min(STRIDE_TOKENS.max(position / 4)).div_ceil(tokens));
            self.time += self.worker.pace().cost.of_chunk(position, left.min(steps * tokens));
        }
        self.time += steps as f64 * self.worker.pace().decode_time(&self.worker.batch_totals());
        self.worker.end_steps(steps, self.time, &mut self.counter);
    }
}

/// A reported job that waits or prefills, whose answer is exactly as long as expected.
pub(crate) fn as_worker_job(job: &Job, id: JobId) -> worker::Job {
    let tokens = job.tokens.max(1);
    let max_tokens = 1 + job.output.min(MOST_STEPS);
    let mut played = worker::Job::new(id, job.task, Slo::new(0.0, job.limit), job.due, tokens, max_tokens);
    played.done = job.done.min(tokens - 1);
    played.pages = job.pages;
    played.state = if job.admitted { State::Prefilling { chunk: 0, load: None } } else { State::Waiting };
    played
}

#[derive(Clone, Copy, Debug)]
struct Chunk {
    position: usize,
    tokens: usize,
    left: usize,
}

/// A driver whose pool is a number. It notes what becomes of the job that is being served.
#[derive(Clone, Debug, Default)]
struct PageCounter {
    free: usize,
    /// What the last job to ask for pages lacked.
    lacking: usize,
    /// Those that have just got their pages.
    receivers: Vec<worker::Job>,
    chunk: Option<Chunk>,
    has_admitted: bool,
    has_served: bool,
}

impl Driver for PageCounter {
    fn free_pages(&self) -> usize {
        self.free
    }

    fn reserve(&mut self, job: &worker::Job) -> Option<Reserved> {
        self.lacking = job.pages.saturating_sub(self.free);
        self.free = self.free.checked_sub(job.pages)?;
        Some(Reserved::new(job.done))
    }

    fn grow(&mut self, _: &worker::Job) -> bool {
        true
    }

    fn notice(&mut self, job: &worker::Job, event: Event) {
        match event {
            Event::Admitted => {
                self.has_admitted |= job.id == SERVED;
                if job.receives() {
                    self.has_served |= job.id == SERVED;
                    self.receivers.push(*job);
                }
            }
            Event::Chunk(tokens) => self.chunk = Some(Chunk { position: job.done, tokens, left: job.computable() }),
            Event::Prefilled | Event::Token => self.has_served = true,
            Event::Finished | Event::Preempted => self.free += job.pages,
            Event::Refused => {}
        }
    }
}
