//! Who gets pages and a place in the batch next: the job that is due first, and nobody at its expense.

use super::Job;
use crate::{Pace, Streams};

/// Offer it the waiting jobs in order. Each counts against the later ones, whether or not it was let in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Admission {
    pace: Pace,
    /// The streams, and the jobs that will be streams.
    seats: Streams,
    /// The pages that earlier jobs are waiting for.
    claimed: usize,
}

impl Admission {
    pub(crate) fn new(pace: Pace, seats: Streams) -> Self {
        Self { pace, seats, claimed: 0 }
    }

    /// Whether the job may try to take its pages, of which the pool has `free`.
    pub(crate) fn allows(&self, job: &Job, free: impl FnOnce() -> usize) -> bool {
        // The first in line just tries, since pages that it shares with a running job cost nothing.
        self.has_seat_for(job) && (self.claimed == 0 || self.has_pages_for(job, free()))
    }

    pub(crate) fn has_seat_for(&self, job: &Job) -> bool {
        !job.stays() || self.pace.fits(&job.joining(self.seats))
    }

    pub(crate) fn has_pages_for(&self, job: &Job, free: usize) -> bool {
        job.pages <= self.unclaimed(free)
    }

    /// Those of the `free` pages that no earlier job waits for.
    pub(crate) fn unclaimed(&self, free: usize) -> usize {
        free.saturating_sub(self.claimed)
    }

    /// The share of the largest batch that is taken.
    pub(crate) fn batch_fullness(&self) -> f64 {
        self.pace.fullness(&self.seats)
    }

    /// Counts a job against the later ones.
    pub(crate) fn count(&mut self, job: &Job) {
        if !job.holds_pages() {
            self.claimed = self.claimed.saturating_add(job.pages);
        }
        if job.stays() {
            self.seats = job.joining(self.seats);
        }
    }
}
