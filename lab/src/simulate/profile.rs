//! All that a simulation knows of a worker. Within its version, the file may only gain fields that have a default.

use std::path::{Path, PathBuf};

use kvfabric_engine::{Checkpoint, Config};
use kvfabric_scheduler::{Pace, Seconds, StepCost};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::messages::ColdStart,
    failure::{Failure, Result},
    flags::{count, number},
    text_file,
};

pub(super) const VERSION: u32 = 1;

/// The makers' figures: dense 16-bit FLOP/s, bytes a second, and bytes. Then the Gb/s of the network card beside it.
const GPUS: [(&str, f64, f64, f64, f64); 3] = [
    ("a100", 312e12, 2.039e12, 80e9, 200.0),
    ("h100", 989e12, 3.35e12, 80e9, 400.0),
    ("mi300x", 1307e12, 5.3e12, 192e9, 400.0),
];
/// Assumed shares of those peaks that an engine gets.
const COMPUTE: f64 = 0.55;
const BANDWIDTH: f64 = 0.75;
const MEMORY: f64 = 0.9;
/// Assumed bytes a second from a model store, and from the local disk.
const FETCH: f64 = 1e9;
const LOAD: f64 = 3e9;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(super) version: u32,
    pub(crate) name: String,
    pub(crate) modelled: bool,
    pub(super) layers: usize,
    pub(crate) token_bytes: usize,
    pub(crate) pool_tokens: usize,
    pub(super) chunk_tokens: usize,
    pub(super) step_cost_s: StepCost,
    pub(crate) link_gbps: f64,
    pub(super) link_latency_s: Seconds,
    /// What the router and its messages add to each first token.
    pub(super) overhead_s: Seconds,
    pub(super) cold_start_s: ColdStart,
}

#[derive(clap::Args)]
pub(crate) struct ProfileFlags {
    /// A GPU to model, or a file from `kvfabric profile`
    #[arg(long, value_name = "a100|h100|mi300x|F", default_value = "h100")]
    profile: PathBuf,
    /// The model on such a GPU, of which only the shape is read [default: Llama 3 8B]
    #[arg(long, value_name = "M")]
    model: Option<PathBuf>,
    /// Each worker's link, which all its hand-offs share [default: the profile's]
    #[arg(long, value_name = "X", value_parser = number::<1_000_000>)]
    link_gbps: Option<f64>,
    /// Each worker's KV pool [default: the profile's]
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 28 }>)]
    pool_tokens: Option<usize>,
}

impl ProfileFlags {
    pub(crate) fn read(&self) -> Result<Profile> {
        let mut profile = match GPUS.into_iter().find(|gpu| self.profile.as_os_str().eq_ignore_ascii_case(gpu.0)) {
            Some(gpu) => {
                let name = self.model.as_ref().map_or("Llama 3 8B".into(), |model| model.display().to_string());
                Profile::model(
                    gpu,
                    &name,
                    Checkpoint::open(self.model.as_deref().unwrap_or(Path::new("random:llama-8b")))?.config(),
                )?
            }
            None if self.model.is_some() => {
                return Err(Failure::input("a profile's file has its own model; leave out --model"));
            }
            None if !self.profile.exists() => {
                let given = self.profile.display();
                return Err(Failure::input(format!(
                    "the profile {given} is no file; use a100, h100, mi300x or a file's path"
                )));
            }
            None => text_file::read_json(&self.profile, "profile", VERSION, 1 << 20)?,
        };
        profile.link_gbps = self.link_gbps.unwrap_or(profile.link_gbps);
        profile.pool_tokens = self.pool_tokens.unwrap_or(profile.pool_tokens);
        profile
            .check()
            .map_err(|field| Failure::input(format!("the profile's {field} is out of range; correct it")))?;
        Ok(profile)
    }
}

impl Profile {
    pub(crate) fn pace(&self) -> Pace {
        Pace::new(self.step_cost_s, self.chunk_tokens)
    }

    /// A step reads the weights and its streams' KV once, and does two operations for each weight and token.
    fn model(
        (gpu, flops, bandwidth, memory, link_gbps): (&str, f64, f64, f64, f64),
        name: &str,
        model: &Config,
    ) -> Result<Self> {
        let Config { layers, hidden, intermediate, heads, kv_heads, head_dim, vocab, .. } = *model;
        let in_layers = layers as f64 * hidden as f64 * (2 * (heads + kv_heads) * head_dim + 3 * intermediate) as f64;
        let (table, token_bytes) = (vocab as f64 * hidden as f64, 4 * layers * kv_heads * head_dim);
        let (flops, bandwidth, weights) = (COMPUTE * flops, BANDWIDTH * bandwidth, 2.0 * (in_layers + 2.0 * table));
        if weights >= MEMORY * memory {
            let size = weights / 1e9;
            return Err(Failure::input(format!(
                "{name} takes {size:.0} GB, which leaves one {gpu} no room for KV; use a smaller model"
            )));
        }
        let (read, per_pair) = (2.0 * (in_layers + table), (4 * layers * heads * head_dim) as f64 / flops);
        Ok(Self {
            version: VERSION,
            name: format!("{name} on {}", gpu.to_uppercase()),
            modelled: true,
            layers,
            token_bytes,
            pool_tokens: ((MEMORY * memory - weights) / token_bytes as f64).min(f64::from(1 << 28)) as usize,
            chunk_tokens: 8192,
            step_cost_s: StepCost::new(
                read / bandwidth,
                read / flops,
                token_bytes as f64 / bandwidth,
                2.0 * in_layers / flops,
                per_pair,
            ),
            link_gbps,
            link_latency_s: 1e-4,
            overhead_s: 1e-3,
            cold_start_s: ColdStart {
                fetch: weights / FETCH,
                weight_load: weights / LOAD,
                device_setup: 2.0,
                warm_up: 5.0,
            },
        })
    }

    /// Gives the field that is wrong.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        let (StepCost { fixed, per_stream, per_context_token, per_prompt_token, per_pair, .. }, span) =
            (self.step_cost_s, 0.0..1e5);
        let terms = [fixed, per_stream, per_context_token, per_prompt_token, per_pair];
        let fields = [
            ("layers", (1..=4096).contains(&self.layers)),
            ("token_bytes", (1..=1 << 32).contains(&self.token_bytes)),
            ("pool_tokens", (16..=1 << 28).contains(&self.pool_tokens)),
            ("chunk_tokens", (1..=1 << 24).contains(&self.chunk_tokens)),
            (
                "step_cost_s",
                terms.iter().all(|term| span.contains(term))
                    && fixed + per_stream > 0.0
                    && per_prompt_token + per_pair > 0.0,
            ),
            ("link_gbps", (1e-4..=1e6).contains(&self.link_gbps)),
            ("link_latency_s", span.contains(&self.link_latency_s)),
            ("overhead_s", span.contains(&self.overhead_s)),
            ("cold_start_s", self.cold_start_s.phases().iter().all(|(_, seconds)| span.contains(seconds))),
        ];
        fields.into_iter().find(|(_, sound)| !sound).map_or(Ok(()), |(field, _)| Err(field))
    }
}
