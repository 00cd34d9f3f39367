//! `kvfabric profile`: exercises a running cluster, and saves what its workers have learnt of their own speed.

use std::path::PathBuf;

use kvfabric_scheduler::{Role, StepCost};
use serde::Deserialize;
use serde_json::Value;

use super::profile::{Profile, VERSION};
use crate::{
    cluster::messages::ColdStart,
    failure::{Failure, Result},
    flags::count,
    load::TargetFlags,
    output::{self, Output},
    results::{self, quantiles},
    workload::Item,
};

const REQUESTS: usize = 24;
const AT_ONCE: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write
    #[arg(value_name = "F.json")]
    file: PathBuf,
    /// The longest prompt to try. Make it like those that you will simulate
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count::<131_072>)]
    prompt_tokens: usize,
    #[command(flatten)]
    target: TargetFlags,
}

/// As the router's `/workers` has it.
#[derive(Deserialize)]
struct Worker {
    role: Role,
    device: String,
    layers: usize,
    token_bytes: usize,
    pool_tokens: usize,
    chunk_tokens: usize,
    step_cost_s: StepCost,
    cold_start_ms: Value,
    links: Vec<Link>,
}

#[derive(Deserialize)]
struct Link {
    gbps: f64,
    latency_ms: f64,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    results::check_writable(&args.file)?;
    let profile = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure(&args))?;
    results::write(&args.file, |file| Ok(serde_json::to_writer_pretty(file, &profile)?))?;
    let (StepCost { fixed, per_stream, per_prompt_token, per_pair, .. }, file) =
        (profile.step_cost_s, args.file.display());
    let per_token = per_prompt_token + per_pair * args.prompt_tokens as f64 / 2.0;
    let speed = format!("{:.1} ms a step, {:.0} prompt tokens a second", 1e3 * (fixed + per_stream), 1.0 / per_token);
    output
        .result(&profile, &format!("Wrote {file}: {}, {speed}, links of {:.3} Gb/s\n", profile.name, profile.link_gbps))
}

async fn measure(args: &Args) -> Result<Profile> {
    let target = args.target.find().await?;
    let workers = async || {
        let all = target.client.get("/workers").await.ok().and_then(|all| Vec::<Worker>::deserialize(all).ok());
        let refusal = format!("{} is no kvfabric router, or has no worker; check --url", target.client.url);
        all.filter(|all| !all.is_empty()).ok_or(Failure::input(refusal))
    };
    workers().await?;
    output::progress(&format!("Sending {REQUESTS} requests, {AT_ONCE} at a time"));
    let item = |index: usize| Item {
        at: 0.0,
        prompt: (args.prompt_tokens >> (index % 4)).max(1),
        output: 24,
        shared: Vec::new(),
    };
    let samples = target.send_all(&Vec::from_iter((0..REQUESTS).map(item)), Some(AT_ONCE)).await.samples;
    if let Some(error) = samples.iter().find_map(|sample| sample.error.as_ref()) {
        return Err(Failure::runtime(format!("a request failed: {error}")));
    }

    let workers = workers().await?;
    let median = |values: Vec<f64>| quantiles(values).get(50).copied();
    // Each role has seen most of its own kind of step.
    let [prompts, streams] =
        [Role::Prefill, Role::Decode].map(|role| workers.iter().find(|one| one.role == role).unwrap_or(&workers[0]));
    let mut step_cost_s = streams.step_cost_s;
    (step_cost_s.per_prompt_token, step_cost_s.per_pair) =
        (prompts.step_cost_s.per_prompt_token, prompts.step_cost_s.per_pair);
    let links = |of: fn(&Link) -> f64| median(workers.iter().flat_map(|worker| &worker.links).map(of).collect());
    let overheads =
        samples.iter().filter_map(|sample| Some(sample.ttft_ms? - sample.stages_ms?[2..7].iter().sum::<f64>()));
    let profile = Profile {
        version: VERSION,
        name: format!("{} on {}", target.model, streams.device),
        modelled: false,
        layers: streams.layers,
        token_bytes: streams.token_bytes,
        pool_tokens: streams.pool_tokens,
        chunk_tokens: prompts.chunk_tokens,
        step_cost_s,
        link_gbps: links(|link| link.gbps)
            .ok_or(Failure::input("the cluster has no link to measure; start a worker of each role"))?,
        link_latency_s: links(|link| link.latency_ms / 1e3).unwrap_or(0.0),
        overhead_s: median(overheads.collect()).map_or(0.0, |ms| ms.max(0.0) / 1e3),
        cold_start_s: ColdStart::from_ms(&streams.cold_start_ms).unwrap_or_default(),
    };
    profile.check().map_err(|field| {
        Failure::runtime(format!("the measured {field} makes no sense; try longer --prompt-tokens"))
    })?;
    Ok(profile)
}
