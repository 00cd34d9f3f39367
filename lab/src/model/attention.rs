//! One attention block: its weights, and what it caches.

use super::{KvDtype, config::Config};
use crate::failure::Result;

pub(super) const HEADS: &[&str] = &["num_attention_heads", "n_head", "n_heads"];
/// The scale beside each of an indexer's keys, which are always in 8 bits.
const INDEX_SCALE_BYTES: f64 = 4.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Full,
    Window,
}

/// What one layer keeps for each token, and the work of attending to it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cache {
    /// In the KV format.
    values: f64,
    /// In a format of their own.
    other_bytes: f64,
    /// Tensor parallelism divides it into at most this many parts. Further ranks hold copies.
    pub(crate) shards: f64,
    /// Operations for one prompt token to attend to one earlier token.
    pub(crate) pair_flops: f64,
    /// The most tokens that a new one attends to.
    pub(crate) reach: Option<usize>,
    /// Whether tokens out of reach are dropped. Sparse attention keeps them, since it chooses anew for each token.
    pub(crate) forgets: bool,
}

pub(super) struct Attention {
    pub(super) weights: f64,
    pub(super) caches: Vec<Cache>,
}

impl Cache {
    pub(crate) fn token_bytes(&self, kv: KvDtype) -> f64 {
        self.values * kv.bytes() + self.other_bytes
    }
}

pub(super) fn read(config: &Config, index: usize, reach: Reach) -> Result<Attention> {
    if config.has("compress_ratios") {
        return compressed(config, index);
    }
    let mut attention = if config.has("kv_lora_rank") { latent(config)? } else { grouped(config, index, reach)? };
    if reach == Reach::Window {
        attention.caches[0].reach = Some(config.needed(&["sliding_window", "attention_chunk_size"])? as usize);
        attention.caches[0].forgets = true;
    } else if let Some(chosen) = config.size(&["index_topk"])? {
        attention.caches[0].reach = Some(chosen as usize);
        if config.get("indexer_types")[index] != "shared" {
            attention.add_indexer(config, 1.0)?;
        }
    }
    Ok(attention)
}

/// K and V for each of some heads, which groups of query heads share.
fn grouped(config: &Config, index: usize, reach: Reach) -> Result<Attention> {
    let hidden = config.hidden()?;
    let heads = config.needed(HEADS)?;
    let is_multi_query = config.is_on("multi_query") && !config.is_on("new_decoder_architecture");
    let kv_names = ["num_key_value_heads", "num_kv_heads", "multi_query_group_num", "num_attention_groups"];
    let kv_heads = if is_multi_query { 1.0 } else { config.size_or(&kv_names, heads)? };
    let key = config.size_or(&["head_dim", "attention_head_dim", "kv_channels"], (hidden / heads).floor())?;

    // Some models give one kind of layer a shape of its own.
    let [own_kv_heads, own_key] = match reach {
        Reach::Full => ["num_global_key_value_heads", "global_head_dim"],
        Reach::Window => ["swa_num_key_value_heads", "swa_head_dim"],
    };
    let kv_heads = config.size_or(&[own_kv_heads], kv_heads)?;
    let key = config.size_or(&[own_key], key)?;
    let value = config.size_or(&["v_head_dim"], key)?;

    let has_gate = config.is_on("attn_output_gate") || config.is_of(&["qwen3_next"]);
    let gate = if has_gate { heads * value } else { 0.0 };
    let values = kv_heads * (key + value);
    let weights = hidden * (heads * key + values + heads * value + gate);

    // The last layers of some models attend to an earlier layer's cache.
    let borrowers = config.size_or(&["num_kv_shared_layers"], 0.0)?;
    let borrows = borrowers > 0.0 && index as f64 + borrowers >= config.needed(&["num_hidden_layers"])?;
    let cache = Cache {
        values: if borrows { 0.0 } else { values },
        shards: kv_heads,
        pair_flops: 2.0 * heads * (key + value),
        ..Cache::default()
    };
    Ok(Attention { weights, caches: vec![cache] })
}

/// MLA: one latent, from which every head's K and V follow.
fn latent(config: &Config) -> Result<Attention> {
    let hidden = config.hidden()?;
    let heads = config.needed(HEADS)?;
    let rank = config.needed(&["kv_lora_rank"])?;
    let rotated = config.size_or(&["qk_rope_head_dim"], 0.0)?;
    let unrotated = config.needed(&["qk_nope_head_dim"])?;
    let value = config.needed(&["v_head_dim"])?;

    let queries = heads * (unrotated + rotated);
    let to_queries = config.size(&["q_lora_rank"])?.map_or(hidden * queries, |rank| rank * (hidden + queries));
    let to_latent = hidden * (rank + rotated);
    let from_latent = rank * heads * (unrotated + value);
    let to_output = heads * value * hidden;
    let gate = if config.is_on("mla_use_output_gate") { to_output } else { 0.0 };

    let pair_flops = 2.0 * (queries + heads * value);
    let cache = Cache { values: rank + rotated, shards: 1.0, pair_flops, ..Cache::default() };
    Ok(Attention { weights: to_queries + to_latent + from_latent + to_output + gate, caches: vec![cache] })
}

/// DeepSeek-V4: a window of latents, and in most layers one more latent for every few tokens before it.
fn compressed(config: &Config, index: usize) -> Result<Attention> {
    /// Layers with this ratio have an indexer, and compress tokens in overlapping groups.
    const INDEXED_RATIO: f64 = 4.0;
    let hidden = config.hidden()?;
    let latent = config.needed(&["head_dim"])?;
    let queries = config.needed(HEADS)? * latent;
    let to_queries = config.needed(&["q_lora_rank"])? * (hidden + queries);
    let to_output = config.needed(&["o_lora_rank"])? * (queries + config.needed(&["o_groups"])? * hidden);

    let whole = Cache { values: latent, shards: 1.0, pair_flops: 4.0 * queries, ..Cache::default() };
    let window = Cache { reach: Some(config.needed(&["sliding_window"])? as usize), forgets: true, ..whole };
    let mut attention = Attention { weights: to_queries + hidden * latent + to_output, caches: vec![window] };

    let Some(ratio) = config.get("compress_ratios")[index].as_f64().filter(|&ratio| ratio >= 1.0) else {
        return Ok(attention);
    };
    let mut older = Cache { values: latent / ratio, pair_flops: whole.pair_flops / ratio, ..whole };
    attention.weights += 2.0 * hidden * latent;
    if ratio == INDEXED_RATIO {
        older.reach = Some((ratio * config.needed(&["index_topk"])?) as usize);
        attention.weights += 2.0 * hidden * latent;
        attention.add_indexer(config, ratio)?;
    }
    attention.caches.push(older);
    Ok(attention)
}

impl Attention {
    /// It scores one key for every `ratio` tokens, to choose those that attention reads.
    fn add_indexer(&mut self, config: &Config, ratio: f64) -> Result<()> {
        let hidden = config.hidden()?;
        let key = config.needed(&["index_head_dim"])?;
        let heads = config.needed(&["index_n_heads"])?;
        self.weights += config.size_or(&["q_lora_rank"], hidden)? * heads * key + hidden * (key + heads);
        self.caches.push(Cache {
            other_bytes: (key + INDEX_SCALE_BYTES) / ratio,
            shards: 1.0,
            pair_flops: 2.0 * heads * key / ratio,
            ..Cache::default()
        });
        Ok(())
    }
}
