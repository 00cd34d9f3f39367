//! What any model costs to run, from its `config.json`: its weights, and what it keeps for each request.
//!
//! Only matrices are counted. Norms, biases, a vision tower and draft layers are not.

mod attention;
mod config;
mod feed_forward;
mod layers;
mod precision;
mod recurrent;
mod source;
#[cfg(test)]
pub(crate) mod tests;

use std::path::Path;

pub(crate) use attention::Cache;
use config::Config;
use feed_forward::Experts;
use layers::Layer;
pub(crate) use precision::{KvDtype, PLAIN_BYTES, Precision, WeightDtype};

use crate::failure::{Failure, Result};

/// Weights are counted in parameters, and caches in values. [`Precision`] turns both into bytes.
#[derive(Debug, Default)]
pub(crate) struct Model {
    pub(crate) name: String,
    pub(crate) layers: usize,
    pub(crate) hidden: f64,
    /// Tensor parallelism must divide these. A model without attention has none.
    pub(crate) heads: Option<usize>,
    /// The output head. The input table is as large, and is the same matrix if they are tied.
    pub(crate) output_head: f64,
    pub(crate) is_tied: bool,
    /// In attention and in recurrent layers.
    pub(crate) mixing_weights: f64,
    /// In feed-forward blocks that every token passes: dense ones, shared experts and routers.
    pub(crate) dense_weights: f64,
    pub(crate) experts: Experts,
    /// How many times a token's hidden state is summed across tensor-parallel ranks.
    pub(crate) reductions: f64,
    pub(crate) caches: Vec<Cache>,
    /// What the recurrent layers keep for one request, of any length.
    pub(crate) state_bytes: f64,
    pub(crate) precision: Precision,
}

impl Model {
    /// `name` is a `config.json`, a folder with one, a hub id, or a built-in model of the engine.
    pub(crate) fn open(name: &Path, weights: Option<WeightDtype>, kv: Option<KvDtype>) -> Result<Self> {
        let document = source::read(name)?;
        let name = name.display().to_string();
        match Self::parse(&document, weights, kv) {
            Ok(model) => Ok(Self { name, ..model }),
            Err(failure) => Err(Failure::input(format!("the configuration of {name} {}", failure.message))),
        }
    }

    /// An error's message goes on from "the configuration".
    fn parse(document: &serde_json::Value, weights: Option<WeightDtype>, kv: Option<KvDtype>) -> Result<Self> {
        let config = Config::new(document)?;
        let layers = layers::read(&config)?;
        let hidden = config.hidden()?;
        let mut model = Self {
            layers: layers.len(),
            hidden,
            heads: config.size(attention::HEADS)?.map(|heads| heads as usize),
            output_head: hidden * config.needed(&["vocab_size", "padded_vocab_size"])?,
            is_tied: config.is_tied(),
            precision: Precision::read(&config, weights, kv)?,
            ..Self::default()
        };
        for (index, layer) in layers.iter().enumerate() {
            model.add(&config, index, layer)?;
        }
        if model.caches.is_empty() && model.state_bytes == 0.0 {
            return Err(Failure::input("has no layer that keeps KV or a state; check the file"));
        }
        Ok(model)
    }

    fn add(&mut self, config: &Config, index: usize, layer: &Layer) -> Result<()> {
        if let Some(reach) = layer.attention {
            let attention = attention::read(config, index, reach)?;
            self.mixing_weights += attention.weights;
            self.caches.extend(attention.caches);
        }
        if layer.is_recurrent {
            let recurrent = recurrent::read(config)?;
            self.mixing_weights += recurrent.weights;
            self.state_bytes += recurrent.state_bytes;
        }
        if let Some(kind) = layer.feed_forward {
            let block = feed_forward::read(config, kind)?;
            self.dense_weights += block.dense_weights;
            self.experts.all += block.experts.all;
            self.experts.active += block.experts.active;
            self.reductions += 1.0;
        }
        self.reductions += f64::from(layer.attention.is_some() || layer.is_recurrent);
        Ok(())
    }

    pub(crate) fn parameters(&self) -> f64 {
        self.tables() + self.mixing_weights + self.dense_weights + self.experts.all
    }

    /// Those that one token uses.
    pub(crate) fn active_parameters(&self) -> f64 {
        self.parameters() - self.experts.all + self.experts.active
    }

    pub(crate) fn weight_bytes(&self) -> f64 {
        PLAIN_BYTES * self.tables() + self.shared_bytes() + self.expert_bytes()
    }

    /// Of the layers' weights that every token uses.
    pub(crate) fn shared_bytes(&self) -> f64 {
        self.precision.mixing.bytes() * self.mixing_weights + self.precision.dense.bytes() * self.dense_weights
    }

    pub(crate) fn expert_bytes(&self) -> f64 {
        self.precision.experts.bytes() * self.experts.all
    }

    /// What one token adds to the caches of all layers.
    pub(crate) fn token_bytes(&self) -> f64 {
        // An empty sum would be -0.
        self.caches.iter().fold(0.0, |bytes, cache| bytes + cache.token_bytes(self.precision.kv))
    }

    fn tables(&self) -> f64 {
        if self.is_tied { self.output_head } else { 2.0 * self.output_head }
    }
}
