//! What a worker tells of its work.

use serde::{Deserialize, Serialize};

use crate::{Pace, Seconds};

/// One life of one worker. A worker that restarts takes a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u64);

/// The end of a hand-off that a worker takes. Either kind can also serve a request whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// It sends.
    Prefill,
    /// It receives.
    Decode,
}

/// A worker's work at one moment. Times in it count from that moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Load {
    /// Its speed.
    pub pace: Pace,
    /// The size of its pool.
    pub pages: usize,
    /// The pages that no job holds, cached ones included.
    pub free: usize,
    /// How long the step under way has run. The jobs are as they were before it.
    pub step_age: Seconds,
    /// How long its answers have been.
    pub answers: Answers,
    /// It finishes its jobs, and takes no more.
    pub draining: bool,
    /// In any order.
    pub jobs: Vec<Job>,
    /// None if it has no store that is up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub store: Option<crate::StoreAccess>,
}

impl Load {
    /// A worker with nothing to do.
    pub fn idle(pace: Pace, pages: usize) -> Self {
        let (answers, jobs) = (Answers::default(), Vec::new());
        Self { pace, pages, free: pages, step_age: 0.0, answers, draining: false, jobs, store: None }
    }
}

/// A worker's part in one request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Task {
    /// It prefills whatever is left, and decodes.
    Whole,
    /// It prefills, and sends.
    Send {
        /// The receiver.
        to: WorkerId,
        /// What it has yet to release to the lane.
        bytes: usize,
    },
    /// It receives, and decodes.
    Receive {
        /// When the KV is expected to be whole.
        arrives: Seconds,
    },
}

/// One request on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Job {
    /// The worker's part.
    pub task: Task,
    /// When the first token is or was due.
    pub due: Seconds,
    /// The inter-token limit.
    pub limit: Seconds,
    /// The tokens that need KV before it can decode.
    pub tokens: usize,
    /// How many of them have it, or are cached.
    pub done: usize,
    /// The tokens that it is expected to decode yet.
    pub output: usize,
    /// The pages that it holds or needs.
    pub pages: usize,
    /// Whether it holds them.
    pub admitted: bool,
}

impl Job {
    /// A job that waits, with nothing done and nothing to decode.
    pub fn new(task: Task, due: Seconds, limit: Seconds, tokens: usize, pages: usize) -> Self {
        Self { task, due, limit, tokens, done: 0, output: 0, pages, admitted: false }
    }
}

/// The usual length of an answer, which says when a stream's pages will come back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answers(f64);

impl Default for Answers {
    fn default() -> Self {
        Self(256.0)
    }
}

impl Answers {
    /// Takes in the length of an answer that was free to stop.
    pub fn observe(&mut self, tokens: usize) {
        self.0 += 0.1 * (tokens as f64 - self.0);
    }

    /// How many more tokens an answer will have, after `produced` and with `max_tokens` in all.
    pub fn expect(self, produced: usize, max_tokens: usize, may_stop: bool) -> usize {
        let likely = (self.0 - produced as f64).max(self.0 / 2.0) as usize;
        max_tokens.saturating_sub(produced).min(if may_stop { likely } else { usize::MAX })
    }
}
