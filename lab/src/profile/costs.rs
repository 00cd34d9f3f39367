//! A profile as a simulation uses it: for one workload, and with every token alike.

use kvfabric_scheduler::{Pace, Seconds, Slo, Step, StepCost, Streams};

use super::file::{Batching, Experts, MAX_POOL_TOKENS, MIN_POOL_TOKENS, Profile};
use crate::{
    cluster::messages::ColdStart,
    workload::{Item, Workload},
};

/// Its "time" for a step is the number of tokens in it.
const TOKEN_COUNT: StepCost = StepCost::new(0.0, 1.0, 0.0, 1.0, 0.0);
/// A loaded worker's decoding takes about this share of the inter-token limit.
const USUAL_LOAD: f64 = 0.5;
const MAX_BATCH: usize = 4096;

/// Windows and recurrent states are spread over the workload's tokens, so they are exact only on average.
#[derive(Clone)]
pub(crate) struct Costs {
    pub(crate) gpus: usize,
    pub(crate) layers: usize,
    /// What a hand-off moves for a token of a prompt.
    pub(crate) token_bytes: usize,
    pub(crate) pool_tokens: usize,
    pub(crate) link_gbps: f64,
    pub(crate) link_latency_s: Seconds,
    pub(crate) overhead_s: Seconds,
    pub(crate) cold_start_s: ColdStart,
    pub(crate) batching: Batching,
    step_cost: StepCost,
    experts: Option<Experts>,
    pace: Pace,
}

impl Costs {
    pub(super) fn new(profile: &Profile, workload: &Workload, slo: Slo) -> Self {
        let moved = bytes_a_token(profile, workload, |item| item.prompt);
        let held = bytes_a_token(profile, workload, |item| item.prompt + item.output);
        let pool_tokens = (profile.pool_tokens as f64 * profile.token_bytes as f64 / held).round() as usize;
        let step_cost = within_windows(profile, workload);
        let mut costs = Self {
            gpus: profile.gpus,
            layers: profile.layers,
            token_bytes: (moved.round() as usize).max(1),
            pool_tokens: pool_tokens.clamp(MIN_POOL_TOKENS, MAX_POOL_TOKENS),
            link_gbps: profile.link_gbps,
            link_latency_s: profile.link_latency_s,
            overhead_s: profile.overhead_s,
            cold_start_s: profile.cold_start_s,
            batching: profile.batching,
            step_cost,
            experts: profile.experts,
            pace: Pace::new(step_cost, profile.chunk_tokens),
        };
        if let Some(experts) = profile.experts {
            costs.pace.cost = tangent(step_cost, experts, costs.usual_batch(workload, slo) as f64);
        }
        costs
    }

    /// What the scheduler knows. Its costs are linear, so with experts they are exact only at the usual batch.
    pub(crate) fn pace(&self) -> Pace {
        self.pace
    }

    /// The SLO that the worker's rules are told. A greedy worker's has an inter-token limit that no step comes near.
    pub(crate) fn told(&self, slo: Slo) -> Slo {
        if self.batching == Batching::Paced {
            return slo;
        }
        let cost = self.pace.cost;
        let decoding = cost.per_stream * MAX_BATCH as f64 + cost.per_context_token * self.pool_tokens as f64;
        let prefilling = cost.of(&Step::default().with_chunk(0, self.pace.chunk_tokens));
        Slo::new(slo.ttft, 2.0 * (decoding + prefilling))
    }

    /// How long a step really takes.
    pub(crate) fn step_time(&self, step: &Step) -> Seconds {
        self.step_cost.of(step) - self.experts.map_or(0.0, |experts| experts.unread_s(TOKEN_COUNT.of(step)))
    }

    fn usual_batch(&self, workload: &Workload, slo: Slo) -> usize {
        let context = workload.mean(|item| item.prompt + item.output / 2).ceil() as usize;
        let batches = batches(context, slo).take((self.pool_tokens / context).min(MAX_BATCH));
        let is_quick = |streams: &Streams| self.step_time(&Step::decoding(streams)) <= USUAL_LOAD * slo.inter_token;
        batches.take_while(is_quick).count().max(1)
    }

    /// Of streams of the workload's mean length, and what keeps it from being larger.
    pub(crate) fn largest_batch(&self, workload: &Workload, slo: Slo) -> (usize, &'static str) {
        let context = workload.mean(|item| item.prompt + item.output).ceil() as usize;
        let room = self.pool_tokens / context;
        let fits = |streams: &Streams| self.pace.fits(streams) && self.pace.decode_time(streams) <= slo.inter_token;
        let in_time = batches(context, self.told(slo)).take(room).take_while(fits).count();
        (in_time, if in_time == room { "KV memory" } else { "the inter-token limit" })
    }
}

/// One stream of this context, then two, and so on.
fn batches(context: usize, slo: Slo) -> impl Iterator<Item = Streams> {
    let grown = move |streams: &Streams| Some(streams.with(context, slo.inter_token));
    std::iter::successors(Some(Streams::default()), grown).skip(1)
}

/// The linear cost that touches the true one at this batch, and lies above it at any other.
fn tangent(mut cost: StepCost, experts: Experts, batch: f64) -> StepCost {
    let unread = experts.unread_s(batch);
    let slope = -unread * (1.0 - experts.share).ln();
    cost.fixed -= unread + slope * batch;
    cost.per_stream += slope;
    cost
}

fn bytes_a_token(profile: &Profile, workload: &Workload, length: fn(&Item) -> usize) -> f64 {
    let forgotten = profile
        .windows
        .iter()
        .map(|window| window.token_bytes as f64 * workload.mean(|item| length(item).saturating_sub(window.tokens)));
    profile.token_bytes as f64 + (profile.state_bytes as f64 - forgotten.sum::<f64>()) / workload.mean(length)
}

/// The cost, less the attention to tokens that have left a window.
fn within_windows(profile: &Profile, workload: &Workload) -> StepCost {
    // Of all that is attended to, when the first `skipped` tokens of each context are not.
    let context_tokens = |skipped: usize| {
        let of = |item: &Item| item.output as f64 * (item.prompt + item.output / 2).saturating_sub(skipped) as f64;
        workload.items.iter().map(of).sum::<f64>().max(1.0)
    };
    let pairs = |skipped: usize| {
        workload.items.iter().map(|item| (item.prompt.saturating_sub(skipped) as f64).powi(2)).sum::<f64>().max(1.0)
    };
    let mut cost = profile.step_cost_s;
    for window in &profile.windows {
        let context_saved = window.per_context_token * context_tokens(window.tokens) / context_tokens(0);
        let pairs_saved = window.per_pair * pairs(window.tokens) / pairs(0);
        cost.per_context_token = (cost.per_context_token - context_saved).max(0.0);
        cost.per_pair = (cost.per_pair - pairs_saved).max(0.0);
    }
    cost
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The golden profile of round numbers with these fields, for prompts of 1,000 tokens.
    fn costs(fields: Value) -> Costs {
        let mut profile: Value = serde_json::from_str(include_str!("../../../tests/goldens/profile-1.json")).unwrap();
        profile.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let items = vec![Item { at: 0.0, prompt: 1000, output: 1, shared: Vec::new() }];
        Costs::new(&serde_json::from_value(profile).unwrap(), &Workload { name: String::new(), items }, Slo::CHAT)
    }

    #[test]
    fn tokens_beyond_a_window_cost_neither_bytes_nor_attention() {
        let costs = costs(json!({
            "step_cost_s": StepCost::new(0.01, 0.0, 4.0, 1.0, 4.0),
            "windows": [{ "tokens": 500, "token_bytes": 100_000, "per_context_token": 2.0, "per_pair": 2.0 }],
        }));
        assert_eq!((costs.token_bytes, costs.pool_tokens), (75_000, 6831));
        assert_eq!(costs.pace().cost, StepCost::new(0.01, 0.0, 3.0, 1.0, 3.5));
    }

    #[test]
    fn a_recurrent_state_is_moved_and_held_once_for_a_request() {
        let costs = costs(json!({ "state_bytes": 125_000_000 }));
        assert_eq!((costs.token_bytes, costs.pool_tokens), (250_000, 2049));
    }

    #[test]
    fn a_step_reads_only_the_experts_that_its_tokens_choose() {
        let costs = costs(json!({ "experts": { "read_s": 0.008, "share": 0.5 } }));
        let micros = |seconds: Seconds| (seconds * 1e6).round();
        let steps = Vec::from_iter(batches(1000, Slo::CHAT).take(4).map(|streams| Step::decoding(&streams)));
        let real = Vec::from_iter(steps.iter().map(|step| micros(costs.step_time(step))));
        assert_eq!(real, [7000.0, 10_000.0, 12_000.0, 13_500.0]);
        assert_eq!(micros(costs.step_time(&Step::default().with_chunk(0, 100))), 20_000.0);
        // The pool holds four streams, so that is where the scheduler's costs are exact.
        assert_eq!(micros(costs.pace().cost.of(&steps[3])), 13_500.0);
        assert!(micros(costs.pace().cost.of(&steps[0])) > 7000.0);
    }
}
