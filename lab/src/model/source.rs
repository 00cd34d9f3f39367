//! Finds a model's configuration, and fetches nothing else.

use std::path::{Path, PathBuf};

use kvfabric_engine::{Checkpoint, Hub};
use serde_json::{Value, json};

use crate::{
    failure::{Failure, Result},
    text_file,
};

const CONFIG: &str = "config.json";
/// NVIDIA's quantised checkpoints may describe their format only here.
const QUANTISATION: &str = "hf_quant_config.json";
const MAX_BYTES: usize = 16 << 20;

pub(super) fn read(name: &Path) -> Result<Value> {
    if name.to_string_lossy().starts_with("random:") {
        return built_in(name);
    }
    let path = find(name)?;
    let mut document = read_json(&path)?;
    let beside = path.with_file_name(QUANTISATION);
    if document["quantization_config"].is_null() && beside.exists() {
        document["quantization_config"] = read_json(&beside)?["quantization"].take();
    }
    Ok(document)
}

fn find(name: &Path) -> Result<PathBuf> {
    if name.is_dir() {
        return Ok(name.join(CONFIG));
    }
    if name.exists()
        || name.is_absolute()
        || name.starts_with(".")
        || name.extension().is_some_and(|ending| ending == "json")
    {
        return Ok(name.to_owned());
    }
    let hub = Hub::from_env();
    let id = name.to_string_lossy();
    let config = hub.fetch_file(&id, CONFIG)?;
    let config = config.ok_or_else(|| Failure::input(format!("{id} has no {CONFIG}; name another model")))?;
    match hub.fetch_file(&id, QUANTISATION) {
        // Few models have one, and a cache that another client filled does not say so.
        Err(error) if !hub.offline => Err(error.into()),
        _ => Ok(config),
    }
}

fn read_json(path: &Path) -> Result<Value> {
    let text = text_file::read(path, "model's configuration", MAX_BYTES)?;
    // Python writes Mamba's unlimited time step so, which is not JSON.
    let text = text.replace("Infinity", "1e308");
    let object = serde_json::from_str(&text).map(Value::Object);
    object.map_err(|error| Failure::input(format!("{} is no JSON object ({error}); check the file", path.display())))
}

fn built_in(name: &Path) -> Result<Value> {
    let checkpoint = Checkpoint::open(name)?;
    let shape = checkpoint.config();
    Ok(json!({
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
    }))
}
