//! Who gets pages and a place in the batch next: the job that is due first, and nobody at its expense.

use kvfabric::Pool;
use kvfabric_scheduler::{Pace, Streams};

use super::{compute::Sequence, job::Job};

/// Offer it the waiting jobs in order. Each counts against the later ones, whether or not it was let in.
pub(super) struct Door<'a> {
    pool: &'a Pool,
    pace: Pace,
    seats: Streams,
    /// The pages that earlier jobs are waiting for.
    claimed: usize,
}

impl<'a> Door<'a> {
    pub(super) fn new<'j>(pool: &'a Pool, pace: Pace, jobs: impl Iterator<Item = &'j Job>) -> Self {
        let seated = jobs.filter(|job| job.held > 0 && job.stays());
        Self { pool, pace, seats: seated.fold(Streams::default(), |seats, job| job.joining(seats)), claimed: 0 }
    }

    pub(super) fn admit(&mut self, job: &mut Job) -> Option<Sequence> {
        let (usage, needed) = (self.pool.usage(), job.pages_needed(self.pool.layout().block_tokens));
        let has_seat = !job.stays() || self.pace.fits(&job.joining(self.seats));
        // The first in line just tries, since pages that it shares with a running job cost nothing.
        let has_pages = self.claimed == 0 || self.claimed + needed <= usage.total - usage.held;
        let sequence = (has_seat && has_pages).then(|| job.reserve(self.pool)).flatten();
        self.pass(job);
        sequence
    }

    /// For a job that cannot start now anyway.
    pub(super) fn pass(&mut self, job: &Job) {
        if job.held == 0 {
            self.claimed += job.pages_needed(self.pool.layout().block_tokens);
        }
        if job.stays() {
            self.seats = job.joining(self.seats);
        }
    }
}
