//! How large a worker's batch and prompt chunks may be, so that its streams keep their inter-token limit.

use serde::{Deserialize, Serialize};

use crate::{Seconds, Step, StepCost};

/// The share of the inter-token limit that a step is planned to take. The rest covers the cost model's error.
const SAFETY: f64 = 0.75;
/// The share of such a step that streams may fill. Prompts always get the rest, so they never starve.
const STREAMS_SHARE: f64 = 0.8;
/// Streams may always fill this share of the time between one stream's step and the limit. Without it, a worker whose
/// weights take most of a planned step to read would have batches of one or two.
const HEADROOM_SHARE: f64 = 0.4;
/// A worker that cannot keep a limit even for one stream plans steps this many times as long as that stream's, since
/// batches of one would then lose throughput for nothing.
const BEST_EFFORT: f64 = 3.0;

/// Sequences that decode together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Streams {
    pub(crate) count: usize,
    pub(crate) context: usize,
    /// The tightest inter-token limit.
    pub(crate) limit: Seconds,
}

impl Default for Streams {
    fn default() -> Self {
        Self { count: 0, context: 0, limit: Seconds::INFINITY }
    }
}

impl Streams {
    /// Adds a sequence of `context` tokens with this inter-token limit.
    #[must_use]
    pub fn with(self, context: usize, limit: Seconds) -> Self {
        Self { count: self.count + 1, context: self.context + context, limit: self.limit.min(limit) }
    }

    /// Keeps steps short enough for a stream that is about to join.
    #[must_use]
    pub fn expecting(self, limit: Seconds) -> Self {
        Self { limit: self.limit.min(limit), ..self }
    }
}

/// One worker's speed, and the steps that follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pace {
    /// What its steps cost.
    pub cost: StepCost,
    /// The most prompt tokens in a step.
    pub chunk_tokens: usize,
}

impl Pace {
    /// See the fields.
    pub const fn new(cost: StepCost, chunk_tokens: usize) -> Self {
        Self { cost, chunk_tokens }
    }

    /// Whether these streams may run as one batch. One alone always may.
    pub fn fits(&self, streams: &Streams) -> bool {
        streams.count <= 1 || self.decode_time(streams) <= STREAMS_SHARE * self.step_time(streams)
    }

    /// The share of the largest batch that these streams are.
    pub(crate) fn fullness(&self, streams: &Streams) -> f64 {
        let room = STREAMS_SHARE * self.step_time(streams) - self.cost.fixed;
        (self.decode_time(streams) - self.cost.fixed) / room.max(1e-9)
    }

    /// How long a step takes that only decodes.
    pub fn decode_time(&self, streams: &Streams) -> Seconds {
        self.cost.of(&Step::decoding(streams))
    }

    /// The room for prompts in the next step. `waited` is the longest that one of the streams has gone without a token.
    pub fn budget(&self, streams: &Streams, waited: Seconds) -> Budget {
        let time = self.prompt_time(streams) - if streams.count > 0 { waited } else { 0.0 };
        Budget { cost: self.cost, tokens: self.chunk_tokens, time, shared: self.decode_time(streams), used: false }
    }

    /// The longest that a step beside these streams is planned to take.
    pub fn step_time(&self, streams: &Streams) -> Seconds {
        let alone = Streams::default().with(streams.context / streams.count.max(1), streams.limit);
        let alone = self.decode_time(&alone);
        if alone > streams.limit {
            return BEST_EFFORT * alone;
        }
        let with_headroom = alone + HEADROOM_SHARE * (streams.limit - alone);
        (SAFETY * streams.limit).max(with_headroom / STREAMS_SHARE)
    }

    /// What such a step leaves for prompts.
    fn prompt_time(&self, streams: &Streams) -> Seconds {
        let decode = self.decode_time(streams);
        (self.step_time(streams) - decode).max(decode * (1.0 / STREAMS_SHARE - 1.0))
    }
}

/// What is left of one step for prompts. Offer it the most urgent prompt first.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    cost: StepCost,
    tokens: usize,
    time: Seconds,
    /// No prompt gets its token before the step ends, so a second joins only a step that is still this short.
    shared: Seconds,
    used: bool,
}

impl Budget {
    /// Whether [`take`](Self::take) would give a prompt at `position` anything.
    pub fn has_room(&self, position: usize) -> bool {
        self.tokens > 0 && (!self.used || self.most(position) > 0)
    }

    /// How many of the `left` tokens from `position` on go into this step. The first prompt gets at least one.
    pub fn take(&mut self, position: usize, left: usize) -> usize {
        let most = self.most(position);
        // Even chunks, since a full one and a crumb take the same two steps.
        let tokens = if most == 0 || self.used { left.min(most) } else { left.div_ceil(left.div_ceil(most).max(1)) };
        self.time = self.time.min(self.shared) - self.cost.of_chunk(position, tokens);
        self.tokens = if tokens < left { 0 } else { self.tokens - tokens };
        self.used = true;
        tokens
    }

    fn most(&self, position: usize) -> usize {
        self.cost.chunk_within(position, self.time.max(0.0)).max(usize::from(!self.used)).min(self.tokens)
    }
}
