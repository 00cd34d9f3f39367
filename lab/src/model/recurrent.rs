//! One Mamba or linear-attention block, which keeps a state of one size for a request of any length.

use super::{config::Config, precision::PLAIN_BYTES};
use crate::failure::{Failure, Result};

const STATE_SIZE: &[&str] = &["ssm_state_size", "mamba_d_state", "state_size"];
const KERNEL: &[&str] =
    &["conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim", "linear_attn_config.short_conv_kernel_size"];

pub(super) struct Recurrent {
    pub(super) weights: f64,
    pub(super) state_bytes: f64,
}

struct Shape {
    weights: f64,
    /// The channels that pass a short convolution, whose last inputs are kept.
    convolved: f64,
    state: f64,
}

pub(super) fn read(config: &Config) -> Result<Recurrent> {
    let shape = if config.has("linear_num_value_heads") {
        gated_delta(config)?
    } else if config.has("linear_attn_config") {
        kimi_delta(config)?
    } else if config.size(STATE_SIZE)?.is_some() {
        mamba(config)?
    } else if config.is_of(&["minimax"]) {
        lightning(config)?
    } else {
        return Err(Failure::input(
            "has recurrent layers of a kind that is not modelled; measure it with `kvfabric profile`",
        ));
    };
    let is_wide = ["mamba_ssm_dtype", "mamba_ssm_cache_dtype"].iter().any(|name| config.get(name) == "float32");
    let is_wide_in_vllm = config.has("linear_attn_config") || config.is_of(&["nemotron_h"]);
    let value_bytes = if is_wide || is_wide_in_vllm { 4.0 } else { PLAIN_BYTES };
    let last_inputs = shape.convolved * (config.size_or(KERNEL, 4.0)? - 1.0);
    Ok(Recurrent { weights: shape.weights, state_bytes: value_bytes * shape.state + PLAIN_BYTES * last_inputs })
}

fn gated_delta(config: &Config) -> Result<Shape> {
    let key = config.needed(&["linear_key_head_dim"])?;
    let heads = config.needed(&["linear_num_value_heads"])?;
    let values = heads * config.needed(&["linear_value_head_dim"])?;
    let convolved = 2.0 * key * config.needed(&["linear_num_key_heads"])? + values;
    // Beside Q, K and V there are a gate, the output, and two rates for each head.
    let weights = config.hidden()? * (convolved + 2.0 * values + 2.0 * heads);
    Ok(Shape { weights, convolved, state: key * values })
}

fn kimi_delta(config: &Config) -> Result<Shape> {
    let hidden = config.hidden()?;
    let head = config.needed(&["linear_attn_config.head_dim"])?;
    let inner = head * config.needed(&["linear_attn_config.num_heads"])?;
    let decay = head * (hidden + inner);
    let gate = if config.is_on("linear_attn_config.use_full_rank_gate") { hidden * inner } else { decay };
    Ok(Shape { weights: 4.0 * hidden * inner + decay + gate, convolved: 3.0 * inner, state: head * inner })
}

fn lightning(config: &Config) -> Result<Shape> {
    let head = config.needed(&["head_dim"])?;
    let inner = head * config.needed(&["num_attention_heads"])?;
    Ok(Shape { weights: 5.0 * config.hidden()? * inner, convolved: 0.0, state: head * inner })
}

fn mamba(config: &Config) -> Result<Shape> {
    let hidden = config.hidden()?;
    let state_size = config.needed(STATE_SIZE)?;
    let expanded = hidden * config.size_or(&["mamba_expand", "expand"], 2.0)?;

    // Only Mamba-2 has heads.
    let Some(heads) = config.size(&["mamba_num_heads", "mamba_n_heads", "num_heads"])? else {
        let step_rank = config.size_or(&["mamba_dt_rank", "time_step_rank"], (hidden / 16.0).ceil())?;
        let inner =
            if config.is_of(&["jamba"]) { expanded } else { config.size_or(&["intermediate_size"], expanded)? };
        let weights = inner * (3.0 * hidden + 2.0 * step_rank + 3.0 * state_size);
        return Ok(Shape { weights, convolved: inner, state: inner * state_size });
    };
    let by_heads = config.size(&["mamba_head_dim", "mamba_d_head"])?.map(|head| heads * head);
    let inner = config.size(&["mamba_d_ssm"])?.or(by_heads).unwrap_or(expanded);
    let convolved = inner + 2.0 * state_size * config.size_or(&["n_groups", "mamba_n_groups"], 1.0)?;
    Ok(Shape { weights: hidden * (convolved + 2.0 * inner + heads), convolved, state: inner * state_size })
}
