//! A model's shape and limits, read from config.json, and the refusal of what the engine cannot run.

use std::path::Path;

use kvfabric_pool::{DType, Layout, Order, Parts};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::checkpoint::json;
use crate::rope::{Rope, RopeFields};
use crate::{Error, Result};

/// No real model comes near this in any dimension, and below it no product of two sizes overflows.
const MAX_SIZE: usize = 1 << 24;

/// A model's shape and limits.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Transformer layers.
    pub layers: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width of the feed-forward block.
    pub intermediate: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of one head.
    pub head_dim: usize,
    /// Token ids run from zero to just below this.
    pub vocab: usize,
    /// The most tokens that a sequence may have.
    pub context: usize,
    /// Every token that ends an answer.
    pub end_tokens: Vec<u32>,
    pub(crate) norm_epsilon: f32,
    pub(crate) rope: Rope,
    pub(crate) tied_embeddings: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let document: serde_json::Value = json::read(&path)?;
        // First, since other architectures spell their sizes differently.
        let family = Family::named(document["model_type"].as_str())?;
        // From the text again, so that a fault comes with its line.
        let mut fields: Fields = json::read(&path)?;
        let rope = fields.rope_scaling.take().or(fields.rope_parameters.take()).unwrap_or_default();
        let context = fields.max_position_embeddings.unwrap_or(family.default_context());
        if let Some(feature) = fields.unsupported_feature(family, &rope, context) {
            return Err(Error::Unsupported(format!("{feature}, which is not supported; use a model without it")));
        }

        let heads = fields.num_attention_heads;
        let usual_head_dim = if family == Family::Qwen3 { 128 } else { fields.hidden_size / heads.max(1) };
        let attention_bias = matches!(family, Family::Llama | Family::Qwen3) && fields.attention_bias == Some(true);
        let config = Self {
            layers: fields.num_hidden_layers,
            hidden: fields.hidden_size,
            intermediate: fields.intermediate_size,
            heads,
            kv_heads: fields.num_key_value_heads.unwrap_or(heads),
            head_dim: fields.head_dim.unwrap_or(usual_head_dim),
            vocab: fields.vocab_size,
            context,
            end_tokens: end_tokens(folder, fields.eos_token_id)?,
            norm_epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
            rope: Rope::new(&rope, fields.rope_theta)?,
            tied_embeddings: fields.tie_word_embeddings == Some(true),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && fields.mlp_bias == Some(true),
            qk_norm: family == Family::Qwen3,
        };
        config.contradiction().map_or(Ok(config), |fault| Err(Error::malformed(&path, fault)))
    }

    /// The page layout in which this engine is fastest. It accepts any other with the same heads and layers.
    pub fn layout(&self, dtype: DType) -> Layout {
        Layout::new(self.layers, self.kv_heads, self.head_dim, dtype)
            .with_order(Order::HeadMajor)
            .with_parts(Parts::Apart)
    }

    /// Checks that the model can run this prompt and then produce `new_tokens` more.
    pub fn check_prompt(&self, prompt: &[u32], new_tokens: usize) -> Result<()> {
        let (tokens, context) = (prompt.len(), self.context);
        if tokens == 0 {
            return Err(Error::Request("the prompt is empty; give it at least one token".into()));
        }
        if tokens > context {
            return Err(Error::Request(format!(
                "the prompt has {tokens} tokens but the model's context holds {context}; shorten the prompt"
            )));
        }
        if new_tokens > context - tokens {
            return Err(Error::Request(format!(
                "the prompt's {tokens} tokens and {new_tokens} new ones exceed the model's context of {context}; \
                 shorten the prompt or ask for fewer tokens"
            )));
        }
        match prompt.iter().find(|&&token| token as usize >= self.vocab) {
            Some(token) => Err(Error::Request(format!(
                "token id {token} is outside the model's vocabulary of {}; use the model's own tokenizer",
                self.vocab
            ))),
            None => Ok(()),
        }
    }

    /// The values in one layer's matrices.
    pub(crate) fn layer_weights(&self) -> usize {
        self.hidden.saturating_mul(2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate)
    }

    /// The size of all matrices in a 16-bit format.
    pub(crate) fn matrix_bytes(&self) -> usize {
        let tables = if self.tied_embeddings { 1 } else { 2 } * self.vocab * self.hidden;
        self.layer_weights().saturating_mul(self.layers).saturating_add(tables).saturating_mul(2)
    }

    /// What decides the model's outputs besides its tensors, as text that stays the same between versions.
    pub(crate) fn arithmetic(&self) -> String {
        let sizes = [self.layers, self.heads, self.kv_heads, self.head_dim, self.context];
        let switches = [self.tied_embeddings, self.qkv_bias, self.output_bias, self.mlp_bias, self.qk_norm];
        let reals: Vec<_> = self.rope.numbers().into_iter().chain([self.norm_epsilon]).map(f32::to_bits).collect();
        serde_json::json!([sizes, switches, reals]).to_string()
    }

    fn contradiction(&self) -> Option<String> {
        let sizes = [
            ("num_hidden_layers", self.layers),
            ("hidden_size", self.hidden),
            ("intermediate_size", self.intermediate),
            ("num_attention_heads", self.heads),
            ("num_key_value_heads", self.kv_heads),
            ("head_dim", self.head_dim),
            ("vocab_size", self.vocab),
            ("max_position_embeddings", self.context),
        ];
        if let Some((name, size)) = sizes.into_iter().find(|(_, size)| !(1..=MAX_SIZE).contains(size)) {
            Some(format!("{name} is {size}"))
        } else if !self.heads.is_multiple_of(self.kv_heads) {
            Some(format!("{} attention heads cannot share {} KV heads evenly", self.heads, self.kv_heads))
        } else if !self.head_dim.is_multiple_of(2) {
            Some(format!("head_dim is {}, and RoPE needs an even one", self.head_dim))
        } else if self.norm_epsilon < 0.0 {
            Some("rms_norm_eps is negative".into())
        } else {
            None
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

impl Family {
    fn named(model_type: Option<&str>) -> Result<Self> {
        let cure = "use a model whose model_type is llama, mistral, qwen2 or qwen3";
        match model_type {
            Some("llama") => Ok(Self::Llama),
            Some("mistral") => Ok(Self::Mistral),
            Some("qwen2") => Ok(Self::Qwen2),
            Some("qwen3") => Ok(Self::Qwen3),
            Some(other) => Err(Error::Unsupported(format!("the architecture {other:?} is not supported; {cure}"))),
            None => Err(Error::Unsupported(format!("the model's config.json names no model_type; {cure}"))),
        }
    }

    fn default_context(self) -> usize {
        match self {
            Self::Llama => 2048,
            Self::Mistral => 131_072,
            Self::Qwen2 | Self::Qwen3 => 32_768,
        }
    }
}

fn end_tokens(folder: &Path, of_config: Option<TokenIds>) -> Result<Vec<u32>> {
    let generation: Generation = json::read_or_default(&folder.join("generation_config.json"))?;
    let mut all: Vec<_> = [generation.eos_token_id, of_config].into_iter().flat_map(ids).collect();
    all.sort_unstable();
    all.dedup();
    Ok(all)
}

#[derive(Deserialize)]
struct Fields {
    architectures: Option<Vec<String>>,
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    eos_token_id: Option<TokenIds>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeFields>,
    rope_parameters: Option<RopeFields>,
    rope_interleaved: Option<bool>,
    partial_rotary_factor: Option<f32>,
    /// Absent and null differ: only null turns the window off.
    #[serde(default = "usual_window")]
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    quantization_config: Option<IgnoredAny>,
}

fn usual_window() -> Option<usize> {
    Some(4096)
}

impl Fields {
    fn unsupported_feature(&self, family: Family, rope: &RopeFields, context: usize) -> Option<String> {
        let windowed = family == Family::Mistral || (family != Family::Llama && self.use_sliding_window == Some(true));
        if self.quantization_config.is_some() {
            Some("the model uses weight quantization".into())
        } else if let Some(window) = self.sliding_window.filter(|&window| windowed && window < context) {
            Some(format!("the model uses a sliding window of {window} tokens"))
        } else if let Some(name) = self.hidden_act.as_deref().filter(|name| !["silu", "swish"].contains(name)) {
            Some(format!("the model uses the activation {name:?}"))
        } else if rope.partial_rotary_factor.or(self.partial_rotary_factor).is_some_and(|part| part != 1.0) {
            Some("the model uses partial RoPE".into())
        } else if self.rope_interleaved == Some(true) {
            Some("the model uses interleaved RoPE".into())
        } else {
            let class = self.architectures.iter().flatten().find(|class| !class.ends_with("ForCausalLM"))?;
            Some(format!("the model has the output head of {class:?}"))
        }
    }
}

#[derive(Default, Deserialize)]
struct Generation {
    eos_token_id: Option<TokenIds>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a token id or a list of them")]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

fn ids(field: Option<TokenIds>) -> Vec<u32> {
    match field {
        Some(TokenIds::One(id)) => vec![id],
        Some(TokenIds::Many(ids)) => ids,
        None => Vec::new(),
    }
}
