//! What a simulated worker keeps of a request, beside what its rules do.

use kvfabric::{Pages, Pool};
use kvfabric_scheduler::Seconds;

pub(super) struct Job {
    /// In the pool, a whole page is one token, so that long prompts cost little to hash.
    pages: Option<Pages>,
    /// A number for each page that other prompts may share.
    shared: Vec<u32>,
    /// When it entered its present stage, or gave the last token before it was preempted.
    pub(super) mark: Seconds,
}

impl Job {
    pub(super) fn new(shared: Vec<u32>, now: Seconds) -> Self {
        Self { pages: None, shared, mark: now }
    }

    /// Takes `pages` if there is room, and says how many of them were cached, of at most `most_cached`.
    pub(super) fn reserve(&mut self, pool: &Pool, pages: usize, most_cached: usize) -> Option<usize> {
        self.pages = pool.try_reserve_with_prefix(self.prefix(most_cached), pages).ok();
        self.pages.as_ref().map(Pages::cached)
    }

    /// Its first shared pages, up to this many.
    pub(super) fn prefix(&self, pages: usize) -> &[u32] {
        &self.shared[..self.shared.len().min(pages)]
    }

    pub(super) fn grow(&mut self, pages: usize) -> bool {
        self.pages.as_mut().is_some_and(|held| held.grow(pages).is_ok())
    }

    /// Offers the first `pages` of its prompt to the prefix cache.
    pub(super) fn publish(&mut self, pages: usize) {
        if let Some(held) = &mut self.pages {
            held.publish(&self.shared[..self.shared.len().min(pages)]);
        }
    }

    pub(super) fn release(&mut self) {
        self.pages = None;
    }

    /// Ends its present stage, and says how long that took.
    pub(super) fn lap(&mut self, now: Seconds) -> Seconds {
        now - std::mem::replace(&mut self.mark, now)
    }
}
