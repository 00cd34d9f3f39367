//! What a worker's rules need from the world, and what they tell it.

use std::ops::Range;

use super::Job;

/// Holds the pages of a [`Worker`](super::Worker)'s jobs, and carries out its decisions.
pub trait Driver {
    /// The pages that no job holds, cached ones included.
    fn free_pages(&self) -> usize;

    /// Gives the job its [`pages`](Job::pages), starting with what is cached, if there is room.
    fn reserve(&mut self, job: &Job) -> Option<Reserved>;

    /// Gives a stream the last of its [`pages`](Job::pages), if there is room.
    fn grow(&mut self, job: &Job) -> bool;

    /// Hears what has become of a job.
    fn notice(&mut self, job: &Job, event: Event);
}

/// What a job's new pages spare it from computing. Neither part includes the last token, whose logits are needed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reserved {
    /// The leading tokens that the prefix cache had.
    pub cached: usize,
    /// Later tokens that are on their way from a store, until [`Worker::loaded`](super::Worker::loaded). None by default.
    pub loading: Range<usize>,
}

impl Reserved {
    /// With nothing from a store.
    pub fn new(cached: usize) -> Self {
        Self { cached, loading: 0..0 }
    }
}

/// What becomes of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Its turn has come, and there is no room. This is told once.
    Refused,
    /// It has its pages, and its place in the batch.
    Admitted,
    /// The step that begins computes this many of its tokens, from [`done`](Job::done) on.
    Chunk(usize),
    /// A sender's prompt is computed.
    Prefilled,
    /// It gives its first token, or its first since it was preempted. A stream's later ones are not told.
    Token,
    /// It waits again, and must give up its pages now.
    Preempted,
    /// Its answer has reached its limit, and the worker has forgotten it.
    Finished,
}
