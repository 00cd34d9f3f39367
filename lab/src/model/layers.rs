//! Which blocks each layer has.

use super::{
    attention::{HEADS, Reach},
    config::Config,
    feed_forward::{self, Kind},
};
use crate::failure::{Failure, Result};

const MAX_LAYERS: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub(super) attention: Option<Reach>,
    pub(super) is_recurrent: bool,
    pub(super) feed_forward: Option<Kind>,
}

const NOTHING: Layer = Layer { attention: None, is_recurrent: false, feed_forward: None };
const FULL: Layer = Layer { attention: Some(Reach::Full), ..NOTHING };
const WINDOW: Layer = Layer { attention: Some(Reach::Window), ..NOTHING };
const RECURRENT: Layer = Layer { is_recurrent: true, ..NOTHING };

pub(super) fn read(config: &Config) -> Result<Vec<Layer>> {
    let listed = listed(config)?;
    let count = match &listed {
        Some(layers) if !config.has("num_hidden_layers") => layers.len(),
        _ => config.needed(&["num_hidden_layers", "n_layer", "num_layers", "n_layers"])? as usize,
    };
    if !(1..=MAX_LAYERS).contains(&count) {
        return Err(Failure::input(format!("has {count} layers; from 1 to {MAX_LAYERS} are modelled")));
    }
    // Elsewhere, a feed-forward block follows in every layer.
    let has_one_block_a_layer = config.is_of(&["nemotron_h", "mamba", "falcon_mamba"]);
    let layer = |index: usize| {
        let too_few = || Failure::input(format!("lists the kinds of fewer than its {count} layers; check the file"));
        let mut layer = match &listed {
            Some(layers) => *layers.get(index).ok_or_else(too_few)?,
            None => by_rule(config, index)?,
        };
        if !has_one_block_a_layer {
            layer.feed_forward = Some(feed_forward::kind(config, index)?);
        }
        Ok(layer)
    };
    (0..count).map(layer).collect()
}

/// None if the file does not name each layer's kind.
fn listed(config: &Config) -> Result<Option<Vec<Layer>>> {
    let lists = ["layer_types", "layers_block_type"];
    if let Some(names) = lists.iter().find_map(|list| config.get(list).as_array()) {
        return names.iter().map(|name| named(name.as_str().unwrap_or("?"))).collect::<Result<_>>().map(Some);
    }
    let letters = config.get("hybrid_override_pattern").as_str();
    letters.map(|letters| letters.chars().map(|letter| named(&letter.to_string())).collect()).transpose()
}

fn named(name: &str) -> Result<Layer> {
    match name {
        "full_attention" | "attention" | "deepseek_sparse_attention" | "indexed_attention" | "*" => Ok(FULL),
        "sliding_attention" | "chunked_attention" => Ok(WINDOW),
        "linear_attention" | "mamba" | "M" => Ok(RECURRENT),
        "mlp" | "-" => Ok(Layer { feed_forward: Some(Kind::Dense), ..NOTHING }),
        "moe" | "E" => Ok(Layer { feed_forward: Some(Kind::Experts), ..NOTHING }),
        _ => Err(Failure::input(format!(
            "has a layer of the kind {name:.40}, which is not modelled; measure it with `kvfabric profile`"
        ))),
    }
}

fn by_rule(config: &Config, index: usize) -> Result<Layer> {
    if config.is_of(&["falcon_h1"]) {
        return Ok(Layer { is_recurrent: true, ..FULL });
    }
    if !has_attention(config, index)? {
        return Ok(RECURRENT);
    }
    Ok(if has_window(config, index)? { WINDOW } else { FULL })
}

fn has_attention(config: &Config, index: usize) -> Result<bool> {
    if let Some(period) = config.size(&["attn_layer_period"])? {
        return Ok(index as f64 % period == config.size_or(&["attn_layer_offset"], 0.0)?);
    }
    if let Some(period) = config.size(&["full_attention_interval", "layer_group_size"])? {
        return Ok(is_last_of(period, index));
    }
    if config.has("linear_attn_config") {
        // This list counts from 1.
        return Ok(config.lists("linear_attn_config.full_attn_layers", index + 1));
    }
    if config.has("attn_type_list") {
        return Ok(config.get("attn_type_list")[index] == 1);
    }
    if let Some(list) = ["attn_layer_indices", "full_attn_idxs"].into_iter().find(|list| config.has(list)) {
        return Ok(config.lists(list, index));
    }
    Ok(config.size(HEADS)?.is_some() || !config.has("state_size"))
}

fn has_window(config: &Config, index: usize) -> Result<bool> {
    if config.has("hybrid_layer_pattern") {
        return Ok(config.get("hybrid_layer_pattern")[index] == 1);
    }
    if config.has("attention_chunk_size") {
        return Ok(!is_last_of(4.0, index));
    }
    if !config.has("sliding_window") || config.get("use_sliding_window") == false {
        return Ok(false);
    }
    if let Some(letters) = config.get("sliding_window_pattern").as_str() {
        return Ok(letters.chars().cycle().nth(index) == Some('L'));
    }
    let usual = [("gemma2", 2.0), ("gemma3", 6.0), ("cohere2", 4.0), ("gpt_oss", 2.0)];
    let usual = usual.into_iter().find_map(|(family, period)| config.is_of(&[family]).then_some(period));
    match config.size(&["sliding_window_pattern", "_sliding_window_pattern"])?.or(usual) {
        Some(period) => Ok(!is_last_of(period, index)),
        None => Ok(index as f64 >= config.size_or(&["max_window_layers"], 0.0)?),
    }
}

fn is_last_of(period: f64, index: usize) -> bool {
    (index + 1) as f64 % period == 0.0
}
