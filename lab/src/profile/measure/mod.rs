//! Measures a running fleet: kvfabric's own workers, or vLLM or SGLang servers with any connector.

mod fleet;
mod metrics;
mod server;
mod timing;
mod workers;

use std::path::PathBuf;

use workers::Workers;

use super::{ModelFlags, Profile};
use crate::{
    cluster::client::Url,
    failure::{Failure, Result},
    flags::{count, number},
    load::{Target, TargetFlags},
    results::{Sample, quantiles},
    workload::Item,
};

#[derive(clap::Args)]
#[group(id = "measuring")]
pub(super) struct Flags {
    /// The longest prompt to try. Make it like those that you will simulate
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count::<131_072>)]
    pub(super) prompt_tokens: usize,
    /// The largest batch to try on each vLLM or SGLang decode server
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(2..=1024))]
    streams: u16,
    /// Each vLLM or SGLang prefill server behind --url, for its metrics
    #[arg(long, value_name = "U,…", value_delimiter = ',', value_parser = Url::parse)]
    prefill_url: Vec<Url>,
    /// Each vLLM or SGLang decode server behind --url, for its pool and metrics [default: --url itself]
    #[arg(long, value_name = "U,…", value_delimiter = ',', value_parser = Url::parse)]
    decode_url: Vec<Url>,
    /// Their model's config.json, a folder with one, or a hub id [default: the model that they name]
    #[arg(long, value_name = "M")]
    model_config: Option<PathBuf>,
    /// A worker's link, where you know it better than it can be measured
    #[arg(long, value_name = "X", value_parser = number::<1_000_000>)]
    link_gbps: Option<f64>,
}

pub(super) async fn profile(target: &TargetFlags, flags: &Flags, model: &ModelFlags) -> Result<Profile> {
    let target = target.find().await?;
    let mut profile = match Workers::ask(&target.client).await {
        Some(workers) if workers.are_kvfabrics_own() => workers::profile(&target, flags, model).await?,
        workers => fleet::profile(&target, workers, flags, model).await?,
    };
    profile.link_gbps = flags.link_gbps.unwrap_or(profile.link_gbps);
    let senseless =
        |field| Failure::runtime(format!("the measured {field} makes no sense; try longer --prompt-tokens"));
    profile.check().map_err(senseless)?;
    Ok(profile)
}

fn request(prompt: usize, output: usize) -> Item {
    Item { at: 0.0, prompt: prompt.max(1), output, shared: Vec::new() }
}

/// It fails if any request does.
async fn send(target: &Target, items: &[Item], at_once: usize) -> Result<Vec<Sample>> {
    succeeded(target.send_all(items, Some(at_once)).await.samples)
}

fn succeeded(samples: Vec<Sample>) -> Result<Vec<Sample>> {
    match samples.iter().find_map(|sample| sample.error.as_ref()) {
        Some(error) => Err(Failure::runtime(format!("a request failed: {error}"))),
        None => Ok(samples),
    }
}

fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantiles(values.into_iter().collect()).get(50).copied()
}
