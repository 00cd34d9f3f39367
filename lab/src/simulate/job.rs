//! One request on one simulated worker.

use kvfabric::{Pages, Pool};
use kvfabric_scheduler::{Seconds, Streams, Task, pages_to_reserve};

use crate::workload::Item;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// A receiver whose sender has not started.
    Expected,
    Waiting,
    Running,
    /// Its hand-off is under way, and it has nothing to compute.
    Linked,
    /// Received, but its first token is held until the step under way ends.
    Arrived,
}

pub(super) struct Job {
    /// The request's number, which is also its place in every queue, since all have one SLO.
    pub(super) request: usize,
    pub(super) task: Task,
    pub(super) state: State,
    /// The prompt and the answer so far.
    pub(super) tokens: usize,
    pub(super) done: usize,
    pub(super) produced: usize,
    pub(super) output: usize,
    /// Its prompt tokens in the step under way.
    pub(super) chunk: usize,
    /// When it entered its present stage, or gave its last token.
    pub(super) mark: Seconds,
    /// It has reached the head of the queue, and found no room.
    pub(super) refused: bool,
    /// In the pool, a whole page is one token, so that long prompts cost little to hash.
    pages: Option<Pages>,
    shared: Vec<u32>,
}

impl Job {
    pub(super) fn new(request: usize, item: &Item, shared: Vec<u32>, task: Task, cached: usize, now: Seconds) -> Self {
        let state = if matches!(task, Task::Receive { .. }) { State::Expected } else { State::Waiting };
        let (tokens, output, (produced, chunk, refused, pages)) = (item.prompt, item.output, Default::default());
        Self { request, task, state, tokens, done: cached, produced, output, chunk, mark: now, refused, pages, shared }
    }

    /// Whether it decodes here.
    pub(super) fn stays(&self) -> bool {
        !matches!(self.task, Task::Send { .. })
    }

    pub(super) fn held(&self) -> Option<usize> {
        self.pages.as_ref().map(|pages| pages.ids().len())
    }

    pub(super) fn joining(&self, streams: Streams, limit: Seconds) -> Streams {
        streams.with(self.tokens, limit)
    }

    pub(super) fn pages_needed(&self, page_tokens: usize) -> usize {
        pages_to_reserve(self.tokens, if self.stays() { self.output - self.produced } else { 0 }, page_tokens)
    }

    /// Takes its pages, starting with what is cached, if there is room.
    pub(super) fn reserve(&mut self, pool: &Pool, page_tokens: usize) -> bool {
        // The last token is computed even if it is cached, for its logits.
        let prefix = &self.shared[..self.shared.len().min((self.tokens - 1) / page_tokens)];
        self.pages = pool.try_reserve_with_prefix(prefix, self.pages_needed(page_tokens)).ok();
        self.pages.as_ref().inspect(|pages| self.done = pages.cached() * page_tokens).is_some()
    }

    /// Whether it has, or could take, the page for its next token.
    pub(super) fn make_room(&mut self, page_tokens: usize) -> bool {
        let tokens = self.tokens;
        self.pages
            .as_mut()
            .is_some_and(|pages| tokens <= pages.tokens() * page_tokens || pages.grow(pages.tokens() + 1).is_ok())
    }

    /// Offers its prompt to the prefix cache.
    pub(super) fn publish(&mut self) {
        self.pages.iter_mut().for_each(|pages| pages.publish(&self.shared));
    }

    pub(super) fn preempt(&mut self) {
        (self.pages, self.done, self.state) = (None, 0, State::Waiting);
    }

    /// Ends its present stage, and says how long that took.
    pub(super) fn lap(&mut self, now: Seconds) -> Seconds {
        now - std::mem::replace(&mut self.mark, now)
    }
}
