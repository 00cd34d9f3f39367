//! One request on this worker.

use std::time::{Duration, Instant};

use kvfabric::Pool;
use kvfabric_command::failure::{Failure, Result};
use kvfabric_engine::{Config, Sampler};
use kvfabric_scheduler::{Seconds, Streams, pages_to_reserve};

use super::{compute::Sequence, routers::RouterId};
use crate::{
    Task,
    messages::{Arrival, Assignment, JobId, Part, Prefilled, Spec},
};

/// Longer than any limit that a router allows, and short enough to add to any clock.
const LONGEST: Seconds = 1e6;

pub(super) enum State {
    /// A receiver whose sender has not started. It takes no pages yet.
    Expected,
    /// For room.
    Waiting,
    Receiving {
        _handoff: Task,
    },
    /// Received, but its first token is held until the step under way ends, or the second would be late.
    Arrived(Sequence, u32),
    Running(Sequence),
    /// Its sequence is with the compute thread.
    InStep,
    Committed {
        _handoff: Task,
    },
}

pub(super) struct Job {
    pub(super) id: JobId,
    pub(super) router: RouterId,
    pub(super) part: Part,
    /// Its prompt has moved to `tokens`.
    pub(super) spec: Spec,
    pub(super) state: State,
    /// The prompt, then the answer so far.
    pub(super) tokens: Vec<u32>,
    pub(super) produced: usize,
    /// How many of the tokens have KV. Before it has pages, that is the router's guess at the cache.
    pub(super) done: usize,
    /// The pages that it holds, or none.
    pub(super) held: usize,
    pub(super) came: Instant,
    pub(super) due: Instant,
    patience: Duration,
    /// When it entered its present stage, or gave its last token.
    mark: Instant,
    /// It has reached the head of the queue, and found no room.
    pub(super) refused: bool,
    /// To be dropped once its sequence is back.
    pub(super) cancelled: bool,
    pub(super) prefilled: Prefilled,
    pub(super) arrival: Arrival,
    /// When a sender computed each layer of each chunk.
    pub(super) layers: Vec<(usize, Instant, Instant)>,
}

impl Job {
    pub(super) fn new(router: RouterId, assignment: Assignment, config: &Config, pool: &Pool) -> Result<Self> {
        let Assignment { id, part, mut spec, age, patience, cached } = assignment;
        let (tokens, now) = (std::mem::take(&mut spec.prompt), Instant::now());
        config.check_prompt(&tokens, spec.max_tokens)?;
        Sampler::new(spec.sampling())?;
        let longest = tokens.len() + if matches!(part, Part::Send { .. }) { 0 } else { spec.max_tokens };
        if spec.max_tokens == 0 || pool.layout().pages_for(longest) > pool.page_count() {
            return Err(Failure::input("the request asks for no token, or for more than the worker's pool holds"));
        }
        Ok(Self {
            id,
            router,
            part,
            state: if matches!(part, Part::Receive { .. }) { State::Expected } else { State::Waiting },
            produced: 0,
            done: cached.min(tokens.len() - 1),
            held: 0,
            came: now,
            due: (now + span(spec.slo.ttft)).checked_sub(span(age)).unwrap_or(now),
            patience: span(patience),
            mark: now,
            refused: false,
            cancelled: false,
            prefilled: Prefilled::default(),
            arrival: Arrival::default(),
            layers: Vec::new(),
            tokens,
            spec,
        })
    }

    /// Whether it decodes here.
    pub(super) fn stays(&self) -> bool {
        !matches!(self.part, Part::Send { .. })
    }

    pub(super) fn left(&self) -> usize {
        self.tokens.len() - self.done
    }

    /// Whether its next step is a token of the answer. After a preemption it is a prompt again.
    pub(super) fn is_stream(&self) -> bool {
        self.held > 0 && self.produced > 0 && self.left() == 1
    }

    pub(super) fn joining(&self, streams: Streams) -> Streams {
        streams.with(self.tokens.len(), self.spec.slo.inter_token)
    }

    pub(super) fn pages_needed(&self, block_tokens: usize) -> usize {
        let more = if self.stays() { self.spec.max_tokens - self.produced } else { 0 };
        pages_to_reserve(self.tokens.len(), more, block_tokens)
    }

    /// Takes its pages, starting with what is cached, if there is room.
    pub(super) fn reserve(&mut self, pool: &Pool) -> Option<Sequence> {
        let (tokens, block_tokens) = (self.tokens.len(), pool.layout().block_tokens);
        // The last token is computed even if it is cached, for its logits.
        let pages =
            pool.try_reserve_with_prefix(&self.tokens[..tokens - 1], self.pages_needed(block_tokens) * block_tokens);
        let mut pages = pages.ok()?;
        pages.truncate(tokens);
        (self.done, self.held) = (pages.cached(), pages.ids().len());
        Some(Sequence { pages, sampler: self.sampler(), handoff: None })
    }

    pub(super) fn sampler(&self) -> Sampler {
        Sampler::new(self.spec.sampling()).expect("the job was checked when it came")
    }

    /// Offers its KV to the prefix cache.
    pub(super) fn publish(&self, sequence: &mut Sequence) {
        sequence.pages.publish(&self.tokens[..self.done]);
    }

    /// Lanes serve the earliest deadline first, so this keeps the order of the first tokens that are not yet late.
    pub(super) fn handoff_deadline(&self) -> Instant {
        self.due.max(Instant::now()) + self.patience
    }

    /// Ends its present stage, and says how long that took.
    pub(super) fn lap(&mut self) -> Seconds {
        let now = Instant::now();
        (now - std::mem::replace(&mut self.mark, now)).as_secs_f64()
    }

    pub(super) fn waited(&self) -> Seconds {
        self.mark.elapsed().as_secs_f64()
    }

    /// Takes its sequence if it is at rest, and leaves `next` as the state.
    pub(super) fn take_sequence(&mut self, next: State) -> Option<Sequence> {
        match std::mem::replace(&mut self.state, next) {
            State::Running(sequence) | State::Arrived(sequence, _) => Some(sequence),
            _ => None,
        }
    }
}

fn span(seconds: Seconds) -> Duration {
    Duration::try_from_secs_f64(seconds.min(LONGEST)).unwrap_or_default()
}
