//! The model, and how it runs.

use std::path::PathBuf;

use clap::ValueEnum;
use kvfabric::{DType, cuda::Gpu};
use kvfabric_engine::{Config, Engine};
use serde::{Deserialize, Serialize};

use super::{Device, DeviceFlags, Side, count};
use crate::{failure::Result, output};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Clone, Copy, ValueEnum, Serialize, Deserialize)]
pub enum KvDtype {
    Bf16,
    F16,
    F32,
}

impl From<KvDtype> for DType {
    fn from(dtype: KvDtype) -> Self {
        match dtype {
            KvDtype::Bf16 => Self::Bf16,
            KvDtype::F16 => Self::F16,
            KvDtype::F32 => Self::F32,
        }
    }
}

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct EngineFlags {
    /// A Hugging Face model id, a folder, or, where no text is needed, random:llama-8b
    #[arg(long, value_name = "M", default_value = DEFAULT_MODEL)]
    #[serde(with = "any_path")]
    pub model: PathBuf,
    #[command(flatten)]
    pub place: DeviceFlags,
    /// The type of the KV cache's elements
    #[arg(long, value_enum, default_value = "bf16")]
    pub kv_dtype: KvDtype,
    /// Compute threads [default: one per core]
    #[arg(long, value_name = "N", value_parser = count::<1024>)]
    pub threads: Option<usize>,
    /// The most prompt tokens in one step of prefill [default: 512, or 8192 on a GPU]
    #[arg(long, value_name = "N", value_parser = count::<65_536>)]
    pub chunk_tokens: Option<usize>,
}

impl EngineFlags {
    /// Settles `--device auto`, aloud if a GPU is passed over. A device asked for by name is never swapped for another.
    pub fn choose_device(&mut self, config: &Config) -> Result<()> {
        let on_gpu = DeviceFlags { device: Device::Cuda, ..self.place };
        let check = |side| Engine::check_device(config, on_gpu.of(side), self.kv_dtype.into());
        let check_both = || [Side::Sender, Side::Receiver].into_iter().try_for_each(check);
        match self.place.device {
            Device::Cuda => check_both()?,
            Device::Auto if Gpu::count().is_ok() => match check_both() {
                Ok(()) => self.place = on_gpu,
                Err(why) => output::progress(&format!("Using the CPU, because {why}")),
            },
            _ => {}
        }
        Ok(())
    }

    pub fn options(&self, side: Side) -> kvfabric_engine::Options {
        let options = kvfabric_engine::Options::default().with_device(self.place.of(side));
        // A GPU needs longer chunks to keep all of its multiprocessors busy.
        let chunk_tokens = self.chunk_tokens.unwrap_or(if self.place.device == Device::Cuda { 8192 } else { 512 });
        options.with_threads(self.threads.unwrap_or(options.threads)).with_chunk_tokens(chunk_tokens)
    }
}

/// serde refuses a path that is not UTF-8, but takes any `OsString`.
mod any_path {
    use std::{
        ffi::OsString,
        path::{Path, PathBuf},
    };

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}
