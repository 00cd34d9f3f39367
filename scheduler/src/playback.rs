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
/// The job that is being served. Streams need no name, since nothing refers to them.
const SERVED: JobId = 1;

/// When a job would be served.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    /// The jobs ahead of it are through.
    pub(crate) reached: Seconds,
    /// It has its pages and its place in the batch.
    pub(crate) admitted: Seconds,
    pub(crate) prefilled: Seconds,
}

#[derive(Clone, Debug)]
pub(crate) struct Playback {
    worker: Worker,
    counter: PageCounter,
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
            counter: PageCounter { free: load.free, has_admitted: false, chunk: None, is_prefilled: false },
            time: reported - load.step_age,
            has_prompts: load.jobs.iter().any(|job| job.task == Task::Whole && job.done < job.tokens),
        }
    }

    /// Takes in a job that has its pages, and nothing of its prompt left to compute here.
    pub(crate) fn add_running(&mut self, job: &Job) {
        let idle_steps = match job.task {
            Task::Send { .. } => return self.counter.free += job.pages,
            Task::Receive { arrives } => {
                let pace = self.worker.pace();
                let streams = self.worker.batch_totals().with(job.tokens, job.limit);
                let step = if self.has_prompts { pace.step_time(&streams) } else { pace.decode_time(&streams) };
                ((arrives - self.time) / step.max(1e-9)) as usize
            }
            Task::Whole => 0,
        };
        let mut stream = as_worker_job(job, 0);
        stream.max_tokens = job.output.max(1).saturating_add(idle_steps).min(MOST_STEPS);
        stream.state = State::Streaming;
        self.worker.resume(stream, self.time);
    }

    /// Streams go on until `time`, and the step under way then has to end.
    pub(crate) fn decode_until(&mut self, time: Seconds) {
        while self.time < time {
            if self.worker.plan(self.time, &mut self.counter).is_none() {
                self.time = time;
                return;
            }
            let steps = ((time - self.time) / self.decode_time().max(1e-9)).ceil();
            self.stride((steps as usize).max(1));
        }
    }

    /// Plays until the job has its pages and its prompt is computed.
    pub(crate) fn serve(&mut self, job: &Job) -> Turn {
        let reached = self.time;
        let mut admitted = job.admitted.then_some(reached);
        let served = as_worker_job(job, SERVED);
        self.worker.resume(served, self.time);
        self.counter.has_admitted = false;
        self.counter.is_prefilled = false;
        while !self.counter.is_prefilled {
            let step = self.worker.plan(self.time, &mut self.counter);
            if self.counter.has_admitted {
                admitted.get_or_insert(self.time);
            }
            if admitted.is_some() && served.receives() {
                self.stride(0);
                break;
            }
            match step {
                Some(_) => self.stride(usize::MAX),
                // Whatever holds the pages is not a job, and so will not hold them for long.
                None if self.counter.free < job.pages => {
                    self.counter.free = job.pages;
                    self.worker.try_again();
                }
                None => break,
            }
        }
        if job.task != Task::Whole {
            self.worker.remove(SERVED);
            self.add_running(job);
        }
        Turn { reached, admitted: admitted.unwrap_or(self.time), prefilled: self.time }
    }

    /// Takes the planned step up to `most` times, for as long as the worker would plan about the same.
    fn stride(&mut self, most: usize) {
        let mut steps = most.min(self.worker.steps_until_a_stream_ends().unwrap_or(usize::MAX));
        if let Some(Chunk { position, tokens, left }) = self.counter.chunk.take() {
            steps = steps.min(left.min(STRIDE_TOKENS.max(position / 4)).div_ceil(tokens));
            self.time += self.worker.pace().cost.of_chunk(position, left.min(steps * tokens));
        }
        self.time += steps as f64 * self.decode_time();
        self.worker.end_steps(steps, self.time, &mut self.counter);
    }

    fn decode_time(&self) -> Seconds {
        self.worker.pace().decode_time(&self.worker.batch_totals())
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
#[derive(Clone, Debug)]
struct PageCounter {
    free: usize,
    has_admitted: bool,
    chunk: Option<Chunk>,
    is_prefilled: bool,
}

impl Driver for PageCounter {
    fn free_pages(&self) -> usize {
        self.free
    }

    fn reserve(&mut self, job: &worker::Job) -> Option<Reserved> {
        self.free = self.free.checked_sub(job.pages)?;
        Some(Reserved::new(job.done))
    }

    fn grow(&mut self, _: &worker::Job) -> bool {
        true
    }

    fn notice(&mut self, job: &worker::Job, event: Event) {
        match event {
            Event::Admitted => self.has_admitted = true,
            Event::Chunk(tokens) => self.chunk = Some(Chunk { position: job.done, tokens, left: job.computable() }),
            Event::Prefilled | Event::Token => self.is_prefilled = true,
            Event::Finished | Event::Preempted => self.free += job.pages,
            Event::Refused => {}
        }
    }
}
