//! One request on one worker, as far as the worker's rules need to know it.

use crate::{Answers, Seconds, Slo, Streams, Task, pages_to_reserve};

/// The driver's name for a job. Of two jobs that are due at once, the lower goes first.
pub type JobId = u64;

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum State {
    /// It may not start yet, and keeps nobody waiting.
    Expected,
    /// For its turn, or for room.
    Waiting,
    Prefilling {
        /// Its tokens in the step under way.
        chunk: usize,
        load: Option<StoreLoad>,
    },
    /// Its prompt is computed, and its hand-off has not landed.
    Sending,
    Receiving,
    /// Received, but its first token is held until the step under way ends, or the second would be late.
    Arrived,
    /// It gave its first token during the step under way, and is a stream from the next.
    Joining {
        since: Seconds,
    },
    Streaming,
}

/// A part of a prompt that comes from a store, and so is not computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StoreLoad {
    pub(crate) from: usize,
    pub(crate) until: usize,
    pub(crate) has_ended: bool,
}

/// A worker's part in one request. Its times are on the driver's clock.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Job {
    /// Its name.
    pub id: JobId,
    /// The worker's part. A receiver's becomes [`Task::Whole`] with its first token.
    pub task: Task,
    /// When the first token is or was due.
    pub due: Seconds,
    /// The inter-token limit.
    pub limit: Seconds,
    /// The prompt and the answer so far.
    pub tokens: usize,
    /// How many of them have KV. Before it has pages, that is a guess at the cache.
    pub done: usize,
    /// The tokens of the answer so far.
    pub produced: usize,
    /// The most tokens of the answer.
    pub max_tokens: usize,
    /// Whether the answer may end sooner. It may by default.
    pub may_stop: bool,
    /// The pages that it holds or needs.
    pub pages: usize,
    /// Its turn has come, and it found no room.
    pub was_refused: bool,
    pub(crate) state: State,
}

impl Job {
    /// A job with a prompt of at least one token, for a request that came at `arrived`.
    pub fn new(id: JobId, task: Task, slo: Slo, arrived: Seconds, prompt: usize, max_tokens: usize) -> Self {
        let job = Self {
            id,
            task,
            due: arrived + slo.ttft,
            limit: slo.inter_token,
            tokens: prompt,
            done: 0,
            produced: 0,
            max_tokens,
            may_stop: true,
            pages: 0,
            was_refused: false,
            state: State::Waiting,
        };
        if job.receives() { job.expected() } else { job }
    }

    /// Keeps it from starting until [`Worker::begin`](super::Worker::begin), as a receiver always is.
    #[must_use]
    pub fn expected(self) -> Self {
        Self { state: State::Expected, ..self }
    }

    /// Whether it decodes here.
    pub fn stays(&self) -> bool {
        !matches!(self.task, Task::Send { .. })
    }

    /// Whether its prompt's KV comes from another worker.
    pub fn receives(&self) -> bool {
        matches!(self.task, Task::Receive { .. })
    }

    pub(crate) fn holds_pages(&self) -> bool {
        !matches!(self.state, State::Expected | State::Waiting)
    }

    pub(crate) fn is_before(&self, other: &Self) -> bool {
        (self.due, self.id) < (other.due, other.id)
    }

    pub(crate) fn joining(&self, streams: Streams) -> Streams {
        streams.with(self.tokens, self.limit)
    }

    /// A receiver limits the steps before it arrives, since it must wait for the one that is then under way. While its
    /// arrival is far off they may be long, but leave half of that time in case it comes early.
    pub(crate) fn limit_while_awaited(&self, now: Seconds) -> Option<Seconds> {
        let Task::Receive { arrives } = self.task else { return None };
        Some(self.limit.max((arrives - now) / 2.0))
    }

    pub(crate) fn pages_needed(&self, block_tokens: usize) -> usize {
        let more = if self.stays() { self.max_tokens - self.produced } else { 0 };
        pages_to_reserve(self.tokens, more, block_tokens)
    }

    /// The prompt tokens that it could compute now.
    pub(crate) fn computable(&self) -> usize {
        match self.state {
            State::Prefilling { load: Some(load), .. } => load.from - self.done,
            State::Prefilling { load: None, .. } => self.tokens - self.done,
            _ => 0,
        }
    }

    /// Passes over what a store has given, once all before that is computed.
    pub(crate) fn skip_loaded(&mut self) {
        if let State::Prefilling { chunk, load: Some(load) } = self.state
            && load.has_ended
            && load.from == self.done
        {
            self.done = load.until;
            self.state = State::Prefilling { chunk, load: None };
        }
    }

    /// Counts new tokens of the answer. The last of them has no KV yet.
    pub(crate) fn produce(&mut self, count: usize) {
        self.produced += count;
        self.tokens += count;
        self.done = self.tokens - 1;
    }

    /// What a router hears of it, with times from `now`.
    pub(crate) fn report(&self, now: Seconds, token_bytes: usize, answers: Answers) -> crate::Job {
        let done = match self.state {
            State::Streaming | State::Joining { .. } => self.tokens,
            State::Prefilling { load: Some(load), .. } => self.done + load.until - load.from,
            _ => self.done,
        };
        let task = match self.task {
            Task::Send { to, bytes } if self.holds_pages() => {
                Task::Send { to, bytes: bytes.min((self.tokens - self.done) * token_bytes) }
            }
            Task::Receive { .. } if self.state == State::Arrived => Task::Whole,
            Task::Receive { arrives } => Task::Receive { arrives: arrives - now },
            task => task,
        };
        crate::Job {
            done,
            output: answers.expect(self.produced.max(1), self.max_tokens, self.may_stop),
            admitted: self.holds_pages(),
            ..crate::Job::new(task, self.due - now, self.limit, self.tokens, self.pages)
        }
    }
}
