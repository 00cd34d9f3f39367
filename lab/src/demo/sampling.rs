//! How the demo's workers choose tokens.

use kvfabric_engine::{Sampler, Sampling};
use serde::{Deserialize, Serialize};

use crate::failure::Result;

#[derive(Clone, Copy, clap::Args, Serialize, Deserialize)]
pub struct SamplingFlags {
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Choose among only this many of the likeliest tokens
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Choose among only the likeliest tokens whose probabilities add up to this
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_negative_numbers = true)]
    top_p: f32,
    /// The same seed gives the same answer in every mode [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingFlags {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: None, top_p: 1.0, seed: None };

    pub fn sampler(self) -> Result<Sampler> {
        let sampling = Sampling::default().with_temperature(self.temperature).with_top_k(self.top_k);
        Ok(Sampler::new(sampling.with_top_p(self.top_p).with_seed(self.seed))?)
    }
}
