//! What a router and a worker say to each other. Times are spans in seconds, since their clocks differ.

use std::net::SocketAddr;

use kvfabric_engine::{Config, Sampling};
use kvfabric_scheduler::{Link, Load, Role, Seconds, Slo, WorkerId};
use serde::{Deserialize, Serialize};

/// A prompt of this many tokens still fits one message.
pub const MAX_PROMPT_TOKENS: usize = 131_072;
/// A status with this many jobs still does.
pub const MAX_JOBS: usize = 4096;

/// One attempt at one request. It is random, so that routers need not agree on it, and it names the hand-off too.
pub type JobId = u64;

/// A worker's first message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub id: WorkerId,
    pub role: Role,
    pub model: Model,
    pub device: String,
    /// Its fabric's UDP port, on the address at which the router reached it.
    pub kv_port: u16,
    pub cold_start: ColdStart,
    pub load: Load,
}

/// All workers of a cluster have the same.
#[derive(Clone, Serialize, Deserialize)]
pub struct Model {
    pub shape: Shape,
    pub fingerprint: String,
    pub kv_dtype: String,
    pub block_tokens: usize,
    pub token_bytes: usize,
}

impl Model {
    /// The bytes of a token may differ, where ranks hold replicas of its KV.
    pub fn matches(&self, other: &Self) -> bool {
        (&self.shape, &self.fingerprint, &self.kv_dtype, self.block_tokens)
            == (&other.shape, &other.fingerprint, &other.kv_dtype, other.block_tokens)
    }
}

/// What a router, which has no weights, can check of a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub(crate) layers: usize,
    hidden: usize,
    vocab: usize,
    context: usize,
}

impl Shape {
    pub fn of(&Config { layers, hidden, vocab, context, .. }: &Config) -> Self {
        Self { layers, hidden, vocab, context }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ColdStart {
    pub fetch: Seconds,
    pub weight_load: Seconds,
    pub device_setup: Seconds,
    pub warm_up: Seconds,
}

impl ColdStart {
    pub fn in_ms(self) -> serde_json::Value {
        self.phases().into_iter().map(|(phase, seconds)| (phase, seconds * 1e3)).collect()
    }

    pub fn from_ms(phases: &serde_json::Value) -> Option<Self> {
        let seconds = Self::default().phases().map(|(phase, _)| Some(phases[phase].as_f64()? / 1e3));
        let [Some(fetch), Some(weight_load), Some(device_setup), Some(warm_up)] = seconds else { return None };
        Some(Self { fetch, weight_load, device_setup, warm_up })
    }

    pub fn phases(self) -> [(&'static str, Seconds); 4] {
        let Self { fetch, weight_load, device_setup, warm_up } = self;
        [("fetch", fetch), ("weight_load", weight_load), ("device_setup", device_setup), ("warm_up", warm_up)]
    }
}

/// What to generate.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub ignore_eos: bool,
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub seed: u64,
    pub slo: Slo,
}

impl Spec {
    /// A prompt that no cache has, for one token.
    pub fn trial(tokens: usize, shape: &Shape) -> Self {
        let prompt = (0..tokens).map(|_| fastrand::u32(..shape.vocab as u32)).collect();
        Self {
            prompt,
            max_tokens: 1,
            ignore_eos: true,
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: 0,
            slo: Slo::BATCH,
        }
    }

    pub fn sampling(&self) -> Sampling {
        let sampling = Sampling::default().with_temperature(self.temperature).with_seed(self.seed);
        sampling.with_top_k(self.top_k).with_top_p(self.top_p)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Whole,
    Send { to: WorkerId, bytes: usize },
    Receive { from: WorkerId, arrives_in: Seconds },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub id: JobId,
    pub part: Part,
    pub spec: Spec,
    /// How long ago the request came.
    pub age: Seconds,
    /// How long a hand-off may go on after the first token was due.
    pub patience: Seconds,
    /// The tokens that the router expects to be cached.
    pub cached: usize,
}

/// From a router.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Run(Assignment),
    /// The sender has started to prefill, so the receiver should take pages now.
    Begin(JobId),
    Cancel(JobId),
    /// Keep a session with this worker's fabric.
    Meet(WorkerId, SocketAddr),
    Forget(WorkerId),
    /// Send, or receive, a hand-off that only measures the link.
    Probe {
        id: JobId,
        peer: WorkerId,
        tokens: usize,
    },
}

/// From a worker.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Hello(Box<Hello>),
    Status(Box<Status>),
    /// The link to this decode worker, or none if it is down.
    Link(WorkerId, Option<LinkStatus>),
    /// Blocks that the prefix cache has gained (true) or lost.
    Cache(Vec<(u64, bool)>),
    Job(JobId, Update),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub load: Load,
    /// How many of this router's assignments the load covers.
    pub seen: u64,
    /// Of the load's free pages, those that the prefix cache keeps.
    pub cached_pages: usize,
    pub preemptions: u64,
}

impl Status {
    pub fn pages(&self) -> [(&'static str, usize); 3] {
        let (pages, free, cached) = (self.load.pages, self.load.free, self.cached_pages);
        [("held", pages.saturating_sub(free)), ("cached", cached), ("free", free.saturating_sub(cached))]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LinkStatus {
    pub lane: String,
    pub estimate: Link,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    /// A sender has started to prefill.
    Started,
    /// The prompt is computed, and its hand-off has landed if it has one.
    Prefilled(Prefilled),
    /// Comes just before that, from a sender.
    Layers(Layers),
    /// A receiver is about to give the first token.
    Received(Arrival),
    Token(u32),
    Done(Finish),
    Failed {
        message: String,
        blame: Blame,
    },
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Prefilled {
    pub queue: Seconds,
    /// The wait for room on this worker, if it decodes too.
    pub reserve: Seconds,
    pub prefill: Seconds,
    /// From the end of prefill until the last slice had landed.
    pub exposed: Seconds,
    pub cached: usize,
    pub bytes: usize,
}

/// One hand-off's timeline. Each span is a layer, and its start and end in ms from the start of prefill.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Layers {
    pub compute: Vec<(u16, f64, f64)>,
    pub transfer: Vec<(u16, f64, f64)>,
}

impl Layers {
    /// Keeps the end of a long one, which is what decides the time to first token.
    pub fn shortened(mut self) -> Self {
        for spans in [&mut self.compute, &mut self.transfer] {
            spans.drain(..spans.len().saturating_sub(512));
        }
        self
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Arrival {
    /// From [`Order::Begin`] until it had room.
    pub reserve: Seconds,
    /// From the commit until it gave the token.
    pub held: Seconds,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Stop,
    Length,
}

/// Whom another attempt should avoid.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blame {
    /// It would fail anywhere.
    Request,
    Worker,
    /// The other end of the hand-off.
    Peer,
}

#[cfg(test)]
mod tests {
    use kvfabric_scheduler::{Job, Pace, StepCost, Task};

    use super::*;

    #[test]
    fn the_messages_of_version_1_keep_their_meaning() {
        for line in include_str!("../../tests/goldens/cluster-1.jsonl").lines() {
            let again = match serde_json::from_str::<Order>(line) {
                Ok(order) => serde_json::to_string(&order),
                Err(_) => serde_json::to_string(&serde_json::from_str::<Event>(line).expect(line)),
            };
            assert_eq!(again.unwrap(), line);
        }
    }

    #[test]
    fn the_largest_status_fits_one_message() {
        let task = Task::Send { to: WorkerId(u64::MAX), bytes: 1 << 40 };
        let mut job = Job::new(task, -1.0 / 3e6, 1.0 / 3e3, MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS);
        (job.done, job.output) = (MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS);
        let mut load = Load::idle(Pace::new(StepCost::default(), 1), 1);
        load.jobs = vec![job; MAX_JOBS];
        assert!(serde_json::to_string(&load).unwrap().len() < 1_000_000);
    }
}
