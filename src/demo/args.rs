//! The demo's flags.

use std::path::PathBuf;

use clap::ValueEnum;
use kvfabric_lab::demo::SamplingFlags;
use serde::{Deserialize, Serialize};

use crate::{
    failure::{Failure, Result},
    flags::{EngineFlags, LaneFlags, count},
    text_file,
};

/// Far more than any context holds, and little enough to tokenize in seconds.
const MAX_PROMPT_BYTES: usize = 4 << 20;

/// Long enough that there is something to move.
const PROMPT: &str = "A large language model answers in two phases. Prefill reads the whole prompt at once and \
    writes a key and a value for every token in every layer. Decode then produces the answer one token at a time, \
    and reads all of those keys and values at each step. Prefill is limited by arithmetic and decode by memory, so \
    large services run them on separate machines. The keys and values must then cross a network before the first \
    word of the answer can appear. If they are sent only when prefill has ended, the user waits for the whole \
    transfer. If each layer is sent while the next one is computed, almost none of that wait is left.\n\n\
    In one sentence, why does sending each layer early help?";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The prompt [default: a question about split serving]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a text file of up to 4 MiB
    #[arg(long, value_name = "F", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Use the prompt as it stands, without the model's chat template
    #[arg(long)]
    pub(super) raw: bool,
    /// The most tokens to generate [default: 64, or what the context has room for]
    #[arg(long, value_name = "N", value_parser = count::<1_000_000>)]
    pub(super) max_tokens: Option<usize>,
    /// When the KV moves
    #[arg(long, value_enum, default_value = "layerwise")]
    pub(super) mode: Mode,
    /// Give up if the workers stay silent for this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = count::<86_400>)]
    pub(super) timeout: usize,
    #[command(flatten, next_help_heading = "Engine")]
    pub(super) engine: EngineFlags,
    #[command(flatten, next_help_heading = "Lane")]
    pub(super) lane: LaneFlags,
    #[command(flatten, next_help_heading = "Sampling")]
    pub(super) sampling: SamplingFlags,
}

impl Args {
    pub(super) fn prompt(&self) -> Result<String> {
        match (&self.prompt, &self.prompt_file) {
            (Some(text), _) => Ok(text.clone()),
            (_, Some(path)) => match text_file::read(path, "prompt file", MAX_PROMPT_BYTES)? {
                text if text.is_empty() => {
                    Err(Failure::input(format!("the prompt file {} is empty; give it some text", path.display())))
                }
                text => Ok(text),
            },
            _ => Ok(PROMPT.into()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// Each layer while the next is computed
    Layerwise,
    /// All of it when prefill has ended
    Bulk,
    /// Never: one worker prefills and decodes
    Local,
}
