//! How many bytes a weight and a cached value take.

use serde_json::Value;

use super::config::Config;
use crate::failure::{Failure, Result};

/// Of what is not quantised. vLLM and SGLang run even a 32-bit checkpoint in 16 bits.
pub(crate) const PLAIN_BYTES: f64 = 2.0;
/// With a byte of scale for every 16 values.
const NVFP4_BYTES: f64 = 0.5 + 1.0 / 16.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum WeightDtype {
    #[default]
    Bf16,
    Fp8,
    /// Also 4-bit integers
    Fp4,
    Nvfp4,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum KvDtype {
    F32,
    #[default]
    Bf16,
    Fp8,
    /// Also 4-bit integers
    Fp4,
}

/// The two tables are never quantised.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Precision {
    pub(crate) mixing: WeightDtype,
    pub(crate) dense: WeightDtype,
    pub(crate) experts: WeightDtype,
    pub(crate) kv: KvDtype,
}

impl WeightDtype {
    pub(crate) fn bytes(self) -> f64 {
        match self {
            Self::Bf16 => PLAIN_BYTES,
            Self::Fp8 => 1.0,
            // With a byte of scale for every 32 weights.
            Self::Fp4 => 0.5 + 1.0 / 32.0,
            Self::Nvfp4 => NVFP4_BYTES,
        }
    }
}

impl KvDtype {
    pub(crate) fn bytes(self) -> f64 {
        match self {
            Self::F32 => 4.0,
            Self::Bf16 => PLAIN_BYTES,
            Self::Fp8 => 1.0,
            Self::Fp4 => NVFP4_BYTES,
        }
    }
}

impl Precision {
    /// What is given overrides the file.
    pub(super) fn read(config: &Config, weights: Option<WeightDtype>, kv: Option<KvDtype>) -> Result<Self> {
        let scheme = config.get_anywhere("quantization_config");
        let has_8_bit_kv = scheme["kv_cache_scheme"]["num_bits"] == 8 || scheme["kv_cache_quant_algo"] == "FP8";
        // Both stacks keep DeepSeek-V4's latents in 8 bits, whatever the file says.
        let is_compressed = config.has("compress_ratios");
        let kv = kv.unwrap_or(if has_8_bit_kv || is_compressed { KvDtype::Fp8 } else { KvDtype::Bf16 });
        if let Some(all) = weights {
            return Ok(Self { mixing: all, dense: all, experts: all, kv });
        }
        let stored = stored_as(scheme)?;
        Ok(Self {
            mixing: if spares_attention(scheme) { WeightDtype::Bf16 } else { stored },
            dense: stored,
            experts: if config.get("expert_dtype") == "fp4" { WeightDtype::Fp4 } else { stored },
            kv,
        })
    }
}

fn stored_as(scheme: &Value) -> Result<WeightDtype> {
    if scheme.is_null() {
        return Ok(WeightDtype::Bf16);
    }
    let method = scheme["quant_algo"].as_str().or(scheme["quant_method"].as_str()).unwrap_or("an unnamed format");
    let groups = scheme["config_groups"].as_object().into_iter().flatten();
    let mut bits = Vec::from_iter(groups.filter_map(|(_, group)| group["weights"]["num_bits"].as_u64()));
    bits.extend(scheme["bits"].as_u64());
    bits.dedup();
    let method = method.to_lowercase();
    let mut groups = scheme["config_groups"].as_object().into_iter().flatten();
    let is_nvfp4 = method == "nvfp4" || groups.any(|(_, group)| group["weights"]["group_size"] == 16);
    let four_bits = if is_nvfp4 { WeightDtype::Nvfp4 } else { WeightDtype::Fp4 };
    match bits[..] {
        _ if method == "mixed_precision" => {}
        [8] => return Ok(WeightDtype::Fp8),
        [4] => return Ok(four_bits),
        [] if method.contains("fp8") => return Ok(WeightDtype::Fp8),
        [] if method.contains("fp4") => return Ok(four_bits),
        _ => {}
    }
    Err(Failure::input(format!("has weights in {method:.40}, whose size is not known; give --weight-dtype")))
}

/// A list that spares only some of its projections counts as sparing all.
fn spares_attention(scheme: &Value) -> bool {
    let lists = ["ignore", "exclude_modules", "modules_to_not_convert"];
    let mut spared = lists.iter().filter_map(|list| scheme[list].as_array()).flatten().filter_map(Value::as_str);
    spared.any(|pattern| pattern.trim_end_matches(['.', '*']).ends_with("attn") || pattern.contains("self_attn.q_"))
}
