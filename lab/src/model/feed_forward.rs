//! One feed-forward block: a dense one, or experts of which each token uses a few.

use super::config::Config;
use crate::failure::{Failure, Result};

const EXPERTS: &[&str] = &["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"];
const CHOSEN: &[&str] = &[
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_top_k",
    "moe_topk",
];
const DENSE_WIDTH: &[&str] =
    &["intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"];
const EXPERT_WIDTH: &[&str] = &["moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"];
const SHARED_WIDTH: &[&str] = &[
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
];
/// The families whose blocks have two matrices, and no gate.
const UNGATED: [&str; 8] = ["gpt2", "gpt_neo", "gptj", "gpt_bigcode", "bloom", "opt", "starcoder2", "nemotron"];

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Dense,
    Experts,
}

/// The parameters of the experts that a router chooses among.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Experts {
    pub(crate) all: f64,
    /// Those that one token uses.
    pub(crate) active: f64,
}

pub(super) struct FeedForward {
    pub(super) dense_weights: f64,
    pub(super) experts: Experts,
}

pub(super) fn kind(config: &Config, index: usize) -> Result<Kind> {
    Ok(if has_experts(config, index)? { Kind::Experts } else { Kind::Dense })
}

fn has_experts(config: &Config, index: usize) -> Result<bool> {
    if config.size_or(EXPERTS, 1.0)? == 1.0 || config.lists("mlp_only_layers", index) {
        return Ok(false);
    }
    if config.has("mlp_layer_types") {
        return Ok(config.get("mlp_layer_types")[index] != "dense");
    }
    if let Some(numbers) = config.get("moe_layers_enum").as_str() {
        return Ok(numbers.split(',').any(|number| number.trim().parse() == Ok(index)));
    }
    if let Some(marks) = config.get("moe_layer_freq").as_array() {
        return Ok(marks.get(index).is_some_and(|mark| mark == 1));
    }
    let index = index as f64;
    if let Some(period) = config.size(&["expert_layer_period", "moe_layer_freq"])?.filter(|&period| period > 1.0) {
        return Ok(index % period == config.size_or(&["expert_layer_offset"], 0.0)?);
    }
    let first = config.size_or(&["first_k_dense_replace", "moe_layer_start_index", "num_dense_layers"], 0.0)?;
    let period = config.size_or(&["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"], 1.0)?;
    Ok(index >= first && (index + 1.0) % period == 0.0)
}

pub(super) fn read(config: &Config, kind: Kind) -> Result<FeedForward> {
    let hidden = config.hidden()?;
    let is_ungated = config.is_of(&UNGATED) || ["falcon", "phi"].iter().any(|name| config.get("model_type") == name);
    let matrices = if is_ungated { 2.0 } else { 3.0 };
    if let Kind::Dense = kind {
        let width = if is_ungated { config.size_or(DENSE_WIDTH, 4.0 * hidden)? } else { dense_width(config)? };
        return Ok(FeedForward { dense_weights: matrices * hidden * width, experts: Experts::default() });
    }

    let count = config.needed(EXPERTS)?;
    let chosen = config.needed(CHOSEN)?;
    if chosen > count {
        return Err(Failure::input(format!("chooses {chosen} of {count} experts; check the file")));
    }
    let width = config.needed(EXPERT_WIDTH)?;
    // Some models' experts work on a narrower copy of the hidden state.
    let narrowed = config.size(&["moe_latent_size", "routed_expert_hidden_size"])?;
    let narrowing = narrowed.map_or(0.0, |narrowed| 2.0 * hidden * narrowed);
    let expert = matrices * narrowed.unwrap_or(hidden) * width;

    let shared = matrices * hidden * shared_width(config, width)?;
    let router = hidden * count;
    let experts = Experts { all: count * expert, active: chosen * expert };
    Ok(FeedForward { dense_weights: shared + router + narrowing, experts })
}

fn dense_width(config: &Config) -> Result<f64> {
    config.size(DENSE_WIDTH)?.map_or_else(|| config.needed(&["intermediate_size"]), Ok)
}

/// Of what every token passes beside its chosen experts.
fn shared_width(config: &Config, expert_width: f64) -> Result<f64> {
    if config.is_on("enable_moe_block") {
        return dense_width(config);
    }
    let usual = f64::from(config.is_of(&["llama4"]));
    let count = config.size_or(&["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], usual)?;
    config.size_or(SHARED_WIDTH, count * expert_width)
}
