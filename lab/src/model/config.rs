//! The fields of a `config.json`, which each family of models names in its own way.

use serde_json::Value;

use crate::failure::{Failure, Result};

const MAX_SIZE: u64 = 1 << 28;
/// Where a model that also takes images or sound keeps its language model.
const NESTS: [&str; 4] = ["thinker_config", "text_config", "llm_config", "language_config"];
/// The families whose tables are tied unless the file says otherwise.
const TIED: [&str; 8] = ["gemma", "gpt2", "gpt_bigcode", "bloom", "cohere", "starcoder2", "falcon_mamba", "opt"];
/// Gemma 3's files leave out whatever has the default of transformers.
const GEMMA_3: [(&str, f64); 4] =
    [("vocab_size", 262_208.0), ("num_attention_heads", 8.0), ("num_key_value_heads", 4.0), ("head_dim", 256.0)];

pub(super) struct Config<'a> {
    whole: &'a Value,
    /// The language model's part.
    text: &'a Value,
}

impl<'a> Config<'a> {
    pub(super) fn new(whole: &'a Value) -> Result<Self> {
        let text = NESTS.iter().fold(whole, |outer, nest| if outer[nest].is_object() { &outer[nest] } else { outer });
        let config = Self { whole, text };
        if config.is_on("is_encoder_decoder") {
            return Err(Failure::input("is of a model with an encoder; only decoders are modelled"));
        }
        if config.has("block_configs") {
            return Err(Failure::input(
                "has block_configs, which are not modelled; measure it with `kvfabric profile`",
            ));
        }
        Ok(config)
    }

    /// Null if it is absent. A dot in the name goes into an object.
    pub(super) fn get(&self, name: &str) -> &'a Value {
        name.split('.').fold(self.text, |outer, part| &outer[part])
    }

    /// For a field that may also stand outside the language model's part.
    pub(super) fn get_anywhere(&self, name: &str) -> &'a Value {
        if self.has(name) { self.get(name) } else { &self.whole[name] }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !self.get(name).is_null()
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        self.get(name) == true
    }

    /// Whether the `model_type` starts with one of these.
    pub(super) fn is_of(&self, families: &[&str]) -> bool {
        let model_type = self.get_anywhere("model_type").as_str().unwrap_or_default();
        families.iter().any(|family| model_type.starts_with(family))
    }

    /// The first of these fields that is set and is not 0.
    pub(super) fn size(&self, names: &[&str]) -> Result<Option<f64>> {
        for name in names {
            let value = self.get(name);
            match value.as_u64() {
                Some(size @ 1..=MAX_SIZE) => return Ok(Some(size as f64)),
                Some(0) => {}
                None if value.is_null() || value == "auto" => {}
                _ => {
                    let found = value.to_string();
                    return Err(Failure::input(format!(
                        "has {found:.40} for {name}; use one whole number of up to {MAX_SIZE}"
                    )));
                }
            }
        }
        let default = GEMMA_3.iter().find(|(name, _)| names.contains(name) && self.is_of(&["gemma3"]));
        Ok(default.map(|(_, size)| *size))
    }

    pub(super) fn size_or(&self, names: &[&str], default: f64) -> Result<f64> {
        Ok(self.size(names)?.unwrap_or(default))
    }

    pub(super) fn needed(&self, names: &[&str]) -> Result<f64> {
        self.size(names)?.ok_or_else(|| Failure::input(format!("lacks {}; add it to a copy of the file", names[0])))
    }

    /// Whether the field is a list that has this layer's number.
    pub(super) fn lists(&self, name: &str, layer: usize) -> bool {
        self.get(name).as_array().is_some_and(|list| list.iter().any(|entry| entry == layer))
    }

    pub(super) fn hidden(&self) -> Result<f64> {
        self.needed(&["hidden_size", "n_embd", "d_model", "n_embed"])
    }

    pub(super) fn is_tied(&self) -> bool {
        self.get_anywhere("tie_word_embeddings").as_bool().unwrap_or_else(|| self.is_of(&TIED))
    }
}
