//! The streams: jobs that get one token in every step.
//!
//! A step only counts itself, and a stream's length follows from that count. So a step's cost does not grow with the
//! batch, which lets a simulation or a forecast take millions.

use super::{Driver, Job, JobId, job::State};
use crate::{Seconds, Streams};

#[derive(Clone, Copy, Debug)]
struct Stream {
    /// As it was when it joined, but for its pages.
    job: Job,
    /// The batch's steps by then.
    joined: usize,
}

impl Stream {
    fn after(&self, steps: usize) -> Job {
        let mut job = self.job;
        job.produce(steps - self.joined);
        job
    }

    fn last_step(&self) -> usize {
        self.joined.saturating_add(self.job.max_tokens - self.job.produced)
    }

    /// The count of steps after which its next token needs another page.
    fn full_after(&self, block_tokens: usize) -> usize {
        let room = self.job.pages.saturating_mul(block_tokens).saturating_sub(self.job.done);
        self.joined.saturating_add(room)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Batch {
    block_tokens: usize,
    /// The one whose answer reaches its limit first is last.
    streams: Vec<Stream>,
    totals: Streams,
    steps: usize,
    /// No stream needs a page before this count of steps.
    full_after: usize,
    /// When the stream that has waited longest got its last token.
    oldest_token: Seconds,
}

impl Batch {
    pub(super) fn new(block_tokens: usize) -> Self {
        Self {
            block_tokens,
            streams: Vec::new(),
            totals: Streams::default(),
            steps: 0,
            full_after: usize::MAX,
            oldest_token: 0.0,
        }
    }

    pub(super) fn totals(&self) -> Streams {
        self.totals
    }

    pub(super) fn jobs(&self) -> impl Iterator<Item = Job> {
        self.streams.iter().map(|stream| stream.after(self.steps))
    }

    /// The longest that a stream has gone without a token.
    pub(super) fn waited(&self, now: Seconds) -> Seconds {
        now - self.oldest_token
    }

    pub(super) fn steps_until_one_ends(&self) -> Option<usize> {
        self.streams.last().map(|stream| stream.last_step() - self.steps)
    }

    /// Adds a job that got its last token at `last_token`, and may have more.
    pub(super) fn add(&mut self, job: Job, last_token: Seconds) {
        let stream = Stream { job: Job { state: State::Streaming, ..job }, joined: self.steps };
        self.oldest_token = if self.streams.is_empty() { last_token } else { self.oldest_token.min(last_token) };
        self.full_after = self.full_after.min(stream.full_after(self.block_tokens));
        self.totals = job.joining(self.totals);
        let last_step = stream.last_step();
        let place = self.streams.partition_point(|other| other.last_step() >= last_step);
        self.streams.insert(place, stream);
    }

    pub(super) fn remove(&mut self, id: JobId) -> Option<Job> {
        let place = self.streams.iter().rposition(|stream| stream.job.id == id)?;
        Some(self.take(place))
    }

    /// Gives every stream `steps` tokens.
    pub(super) fn advance(&mut self, steps: usize, now: Seconds) {
        self.steps += steps;
        self.totals.context += steps * self.totals.count;
        self.oldest_token = now;
    }

    /// Takes a stream whose answer has reached its limit.
    pub(super) fn take_finished(&mut self) -> Option<Job> {
        let has_finished = self.streams.last()?.last_step() <= self.steps;
        has_finished.then(|| self.take(self.streams.len() - 1))
    }

    /// Whether every stream has, or could take, the page for its next token.
    pub(super) fn make_room(&mut self, driver: &mut impl Driver) -> bool {
        if self.steps < self.full_after {
            return true;
        }
        let mut full_after = usize::MAX;
        for stream in &mut self.streams {
            if stream.full_after(self.block_tokens) <= self.steps {
                let grown = Job { pages: stream.job.pages + 1, ..stream.after(self.steps) };
                if !driver.grow(&grown) {
                    return false;
                }
                stream.job.pages = grown.pages;
            }
            full_after = full_after.min(stream.full_after(self.block_tokens));
        }
        self.full_after = full_after;
        true
    }

    fn take(&mut self, place: usize) -> Job {
        let job = self.streams.remove(place).after(self.steps);
        self.totals.count -= 1;
        self.totals.context -= job.tokens;
        let mut limits = self.streams.iter().map(|stream| stream.job.limit);
        let tightest_stays = limits.any(|limit| limit <= self.totals.limit);
        if !tightest_stays {
            let limits = self.streams.iter().map(|stream| stream.job.limit);
            self.totals.limit = limits.fold(Seconds::INFINITY, Seconds::min);
        }
        job
    }
}
