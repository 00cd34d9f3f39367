//! The flags that say what a simulated cluster's workers are.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use kvfabric_scheduler::{Seconds, Slo};

use super::{
    Costs,
    file::{Batching, MAX_GPUS, MAX_POOL_TOKENS, Profile},
    gpu::{self, Gpu},
    modelled,
};
use crate::{
    digits::significant,
    failure::{Failure, Result},
    flags::{count, number},
    model::{KvDtype, Model, WeightDtype},
    results::Source,
    workload::Workload,
};

/// How a model is run.
#[derive(clap::Args)]
pub(super) struct ModelFlags {
    /// GPUs in each worker, by tensor parallelism [default: the fewest that leave room for KV]
    #[arg(long, value_name = "N", value_parser = count::<MAX_GPUS>)]
    pub(super) tp: Option<usize>,
    /// The format of the layers' weights [default: the checkpoint's]
    #[arg(long, value_enum)]
    pub(super) weight_dtype: Option<WeightDtype>,
    /// The format of KV [default: the checkpoint's, or bf16]
    #[arg(long, value_enum)]
    pub(super) kv_dtype: Option<KvDtype>,
}

#[derive(clap::Args)]
pub(crate) struct HardwareFlags {
    /// A GPU to model (a100, h100, h200, b200 or mi300x), or a file from `kvfabric profile`
    #[arg(long, value_name = "GPU|F", default_value = "h100")]
    profile: PathBuf,
    /// The model on such a GPU: a config.json, a folder with one, or a hub id [default: Llama 3 8B]
    #[arg(long, value_name = "M")]
    model: Option<PathBuf>,
    #[command(flatten)]
    running: ModelFlags,
    /// Another GPU or file for the prefill workers
    #[arg(long, value_name = "GPU|F")]
    prefill_profile: Option<PathBuf>,
    /// Another number of GPUs in each prefill worker
    #[arg(long, value_name = "N", value_parser = count::<MAX_GPUS>)]
    prefill_tp: Option<usize>,
    /// Each worker's link, which all its hand-offs share [default: the profile's]
    #[arg(long, value_name = "X", value_parser = number::<1_000_000>)]
    link_gbps: Option<f64>,
    /// Each worker's KV pool [default: the profile's]
    #[arg(long, value_name = "N", value_parser = count::<MAX_POOL_TOKENS>)]
    pool_tokens: Option<usize>,
    /// How workers fill their steps [default: the profile's, or paced for a GPU]
    #[arg(long, value_enum, value_name = "HOW")]
    batching: Option<Batching>,
    /// A router refuses requests past this many for each of its workers
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count::<4096>)]
    requests_per_worker: usize,
}

/// The workers of both roles, for one workload.
#[derive(Clone)]
pub(crate) struct Hardware {
    pub(crate) name: String,
    pub(crate) source: Source,
    /// What one token adds to the KV of all layers.
    pub(crate) token_bytes: usize,
    /// The model's size in words, if its configuration was read.
    pub(crate) model: Option<String>,
    /// What a result may owe to a guess or a slip in a profile.
    pub(crate) cautions: Vec<String>,
    pub(crate) requests_per_worker: usize,
    pub(crate) prefill: Costs,
    pub(crate) decode: Costs,
}

impl ModelFlags {
    pub(super) fn open(&self, name: Option<&Path>) -> Result<Model> {
        let model = Model::open(name.unwrap_or(Path::new("random:llama-8b")), self.weight_dtype, self.kv_dtype)?;
        Ok(if name.is_some() { model } else { Model { name: "Llama 3 8B".into(), ..model } })
    }
}

impl HardwareFlags {
    pub(crate) fn read(&self, workload: &Workload, slo: Slo) -> Result<Hardware> {
        let prefill_name = self.prefill_profile.as_ref().unwrap_or(&self.profile);
        let is_modelled = [prefill_name, &self.profile].iter().any(|name| gpu_named(name).is_some());
        let model = is_modelled.then(|| self.running.open(self.model.as_deref())).transpose()?;
        self.refuse_unused(is_modelled, prefill_name)?;

        let decode = self.profile(&self.profile, model.as_ref(), self.running.tp)?;
        let prefill = self.profile(prefill_name, model.as_ref(), self.prefill_tp.or(self.running.tp));
        let prefill = prefill.map_err(|failure| Failure::input(failure.message.replace("--tp", "--prefill-tp")))?;
        if prefill.token_bytes != decode.token_bytes {
            return Err(Failure::input(format!(
                "a token takes {} bytes for prefill and {} for decode; use profiles of one model and KV format",
                prefill.token_bytes, decode.token_bytes
            )));
        }

        let costs = |profile: &Profile| {
            let mut costs = Costs::new(profile, workload, slo);
            costs.pool_tokens = self.pool_tokens.unwrap_or(costs.pool_tokens);
            costs
        };
        let is_alike = prefill.name == decode.name;
        let prefill_hardware = prefill.name.rsplit(" on ").next().unwrap_or_default();
        Ok(Hardware {
            name: if is_alike {
                decode.name.clone()
            } else {
                format!("{}, with prefill on {prefill_hardware}", decode.name)
            },
            source: if prefill.modelled || decode.modelled { Source::Modelled } else { Source::Simulated },
            token_bytes: decode.token_bytes,
            model: model.as_ref().map(describe),
            cautions: Vec::from_iter(BTreeSet::from_iter(prefill.cautions().chain(decode.cautions()))),
            requests_per_worker: self.requests_per_worker,
            prefill: costs(&prefill),
            decode: costs(&decode),
        })
    }

    /// A flag that would change nothing is a mistake.
    fn refuse_unused(&self, is_modelled: bool, prefill_name: &Path) -> Result<()> {
        let flags = [
            ("--model", self.model.is_some() && !is_modelled),
            ("--tp", self.running.tp.is_some() && !is_modelled),
            ("--weight-dtype", self.running.weight_dtype.is_some() && !is_modelled),
            ("--kv-dtype", self.running.kv_dtype.is_some() && !is_modelled),
            ("--prefill-tp", self.prefill_tp.is_some() && gpu_named(prefill_name).is_none()),
        ];
        match flags.into_iter().find(|(_, is_unused)| *is_unused) {
            Some((flag, _)) if prefill_name.exists() => {
                Err(Failure::input(format!("a profile's file has its own model and GPUs; leave out {flag}")))
            }
            _ => Ok(()),
        }
    }

    fn profile(&self, name: &Path, model: Option<&Model>, tp: Option<usize>) -> Result<Profile> {
        let mut profile = match gpu_named(name).zip(model) {
            Some((gpu, model)) => modelled::profile(model, gpu, tp)?,
            None if name.exists() => Profile::read(name)?,
            None => {
                let cure = format!("use {} or a file's path", gpu::NAMES);
                return Err(Failure::input(format!("the profile {} is no file; {cure}", name.display())));
            }
        };
        profile.link_gbps = self.link_gbps.unwrap_or(profile.link_gbps);
        profile.pool_tokens = self.pool_tokens.unwrap_or(profile.pool_tokens);
        profile.batching = self.batching.unwrap_or(profile.batching);
        let out_of_range = |field| Failure::input(format!("the profile's {field} is out of range; correct it"));
        profile.check().map_err(out_of_range)?;
        Ok(profile)
    }
}

impl Hardware {
    pub(crate) fn with_links_up_to(mut self, gbps: f64) -> Self {
        self.prefill.link_gbps = self.prefill.link_gbps.min(gbps);
        self.decode.link_gbps = self.decode.link_gbps.min(gbps);
        self
    }

    /// Until the workers of both roles are ready.
    pub(crate) fn cold_start_s(&self) -> Seconds {
        let total = |costs: &Costs| costs.cold_start_s.phases().iter().map(|(_, seconds)| seconds).sum::<Seconds>();
        total(&self.prefill).max(total(&self.decode))
    }
}

fn gpu_named(name: &Path) -> Option<&'static Gpu> {
    Gpu::parse(name.to_str()?).ok()
}

fn describe(model: &Model) -> String {
    let billions = |count: f64| significant(count / 1e9, 3);
    let mut text = format!("{} billion parameters", billions(model.parameters()));
    if model.experts.all > 0.0 {
        text += &format!(" ({} active)", billions(model.active_parameters()));
    }
    text += &format!(" in {} GB, {:.0} bytes of KV a token", billions(model.weight_bytes()), model.token_bytes());
    if model.state_bytes > 0.0 {
        text += &format!(", {} MB of state a request", significant(model.state_bytes / 1e6, 3));
    }
    text
}
