//! A profile as it is stored. Within its version, the file may only gain fields that have a default.

use std::{collections::BTreeMap, path::Path};

use kvfabric_scheduler::{Seconds, Step, StepCost, Streams};
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{
    cluster::messages::ColdStart,
    digits::{rough, significant},
    failure::Result,
    text_file,
};

pub(super) const VERSION: u32 = 1;
pub(super) const MAX_POOL_TOKENS: usize = 1 << 28;
pub(super) const MIN_POOL_TOKENS: usize = 16;
pub(super) const MAX_GPUS: usize = 64;
const MAX_BYTES: usize = 1 << 20;
const MAX_SECONDS: Seconds = 1e5;

/// One worker, with all its GPUs. `docs/profiles.md` describes each field.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Profile {
    pub(super) version: u32,
    pub(super) name: String,
    pub(super) modelled: bool,
    #[serde(default = "one")]
    pub(super) gpus: usize,
    pub(super) layers: usize,
    pub(super) token_bytes: usize,
    #[serde(default)]
    pub(super) state_bytes: usize,
    pub(super) pool_tokens: usize,
    pub(super) chunk_tokens: usize,
    #[serde(default)]
    pub(super) batching: Batching,
    pub(super) step_cost_s: StepCost,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) experts: Option<Experts>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) windows: Vec<Window>,
    pub(super) link_gbps: f64,
    pub(super) link_latency_s: Seconds,
    /// What the router and its messages add to each first token.
    pub(super) overhead_s: Seconds,
    pub(super) cold_start_s: ColdStart,
    /// The fields of a measured profile that could not be measured.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) assumed: Vec<String>,
    /// Fields of a later release, or mistyped ones.
    #[serde(flatten, skip_serializing)]
    pub(super) unknown: BTreeMap<String, IgnoredAny>,
}

/// How a worker fills its steps.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Batching {
    /// Only as far as keeps the inter-token limit, as kvfabric's own workers do
    #[default]
    Paced,
    /// With all that memory and a chunk allow, as vLLM and SGLang do
    Greedy,
}

/// A step reads only the experts that its tokens choose.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Experts {
    /// The part of a step's fixed cost that reads all of them.
    pub(super) read_s: Seconds,
    /// The share of them that one token chooses.
    pub(super) share: f64,
}

/// The parts of a profile's sizes and costs that count only for a context's last `tokens`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Window {
    pub(super) tokens: usize,
    pub(super) token_bytes: usize,
    pub(super) per_context_token: Seconds,
    pub(super) per_pair: Seconds,
}

fn one() -> usize {
    1
}

/// In the order of [`StepCost::new`].
pub(super) fn terms(cost: &StepCost) -> [Seconds; 5] {
    [cost.fixed, cost.per_stream, cost.per_context_token, cost.per_prompt_token, cost.per_pair]
}

/// The terms, to the three digits that a profile keeps.
pub(super) fn rounded_cost(terms: [Seconds; 5]) -> StepCost {
    let [fixed, per_stream, per_context_token, per_prompt_token, per_pair] = terms.map(rounded);
    StepCost::new(fixed, per_stream, per_context_token, per_prompt_token, per_pair)
}

pub(super) fn rounded(value: f64) -> f64 {
    significant(value, 3)
}

impl Experts {
    /// What a step of this many tokens saves, if each token chooses at random.
    pub(super) fn unread_s(&self, tokens: f64) -> Seconds {
        self.read_s * (1.0 - self.share).powf(tokens)
    }
}

impl Profile {
    pub(super) fn read(path: &Path) -> Result<Self> {
        text_file::read_json(path, "profile", VERSION, MAX_BYTES)
    }

    /// Gives the field that is wrong.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        let is_time = |seconds: Seconds| (0.0..MAX_SECONDS).contains(&seconds);
        let cost = &self.step_cost_s;
        let steps_take_time = cost.fixed + cost.per_stream > 0.0 && cost.per_prompt_token + cost.per_pair > 0.0;
        let are_sound =
            |experts: Experts| (0.0..=cost.fixed).contains(&experts.read_s) && (1e-6..1.0).contains(&experts.share);
        let is_sound =
            |window: &Window| window.tokens > 0 && is_time(window.per_context_token) && is_time(window.per_pair);
        let window_bytes: f64 = self.windows.iter().map(|window| window.token_bytes as f64).sum();
        let fields = [
            ("gpus", (1..=MAX_GPUS).contains(&self.gpus)),
            ("layers", (1..=4096).contains(&self.layers)),
            ("token_bytes", (1..=1 << 32).contains(&self.token_bytes)),
            ("state_bytes", self.state_bytes <= 1 << 36),
            ("pool_tokens", (MIN_POOL_TOKENS..=MAX_POOL_TOKENS).contains(&self.pool_tokens)),
            ("chunk_tokens", (1..=1 << 24).contains(&self.chunk_tokens)),
            ("step_cost_s", terms(cost).into_iter().all(is_time) && steps_take_time),
            ("experts", self.experts.is_none_or(are_sound)),
            ("windows", self.windows.iter().all(is_sound) && window_bytes <= self.token_bytes as f64),
            ("link_gbps", (1e-4..=1e6).contains(&self.link_gbps)),
            ("link_latency_s", is_time(self.link_latency_s)),
            ("overhead_s", is_time(self.overhead_s)),
            ("cold_start_s", self.cold_start_s.phases().iter().all(|(_, seconds)| is_time(*seconds))),
        ];
        fields.into_iter().find(|(_, is_sound)| !is_sound).map_or(Ok(()), |(field, _)| Err(field))
    }

    /// What a result from it may owe to a guess or a slip.
    pub(super) fn cautions(&self) -> impl Iterator<Item = String> {
        let assumed = self.assumed.join(", ");
        let assumed = (!assumed.is_empty()).then(|| format!("The profile only assumes its {assumed:.200}"));
        let unknown =
            |field| format!("The profile's field {:?} is unknown, and is passed over", format!("{field:.40}"));
        assumed.into_iter().chain(self.unknown.keys().take(8).map(unknown))
    }

    /// Its speeds, for one prompt of this length.
    pub(super) fn describe(&self, prompt_tokens: usize) -> String {
        let unread_s = self.experts.map_or(0.0, |experts| experts.unread_s(1.0));
        let step_s = self.step_cost_s.of(&Step::decoding(&Streams::default().with(prompt_tokens, 1.0))) - unread_s;
        let prefill_s = self.step_cost_s.of(&Step::default().with_chunk(0, prompt_tokens));
        let mut text = format!(
            "{}, {} ms a step, {} prompt tokens a second, links of {} Gb/s\n",
            self.name,
            rough(1e3 * step_s),
            rough(prompt_tokens as f64 / prefill_s),
            rough(self.link_gbps),
        );
        if !self.assumed.is_empty() {
            text += &format!("Assumed, so correct them in the file if you know better: {}\n", self.assumed.join(", "));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn every_field_of_the_releases_profile_is_read() {
        let text = include_str!("../../../tests/goldens/profile-1.json");
        let profile: Profile = serde_json::from_str(text).unwrap();
        assert_eq!(profile.check(), Ok(()));
        let mut expected: Value = serde_json::from_str(text).unwrap();
        expected["gpus"] = json!(1);
        expected["state_bytes"] = json!(0);
        expected["batching"] = json!("paced");
        assert_eq!(json!(profile), expected);
    }
}
