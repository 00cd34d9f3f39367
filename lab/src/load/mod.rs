//! `kvfabric bench serve`: a load test of any server with the OpenAI API.

mod account;
mod stream;
mod sweep;
mod target;

use std::time::Duration;

use kvfabric_scheduler::Slo;
use serde::Deserialize;
use serde_json::Value;
use sweep::Sweep;
use target::Pass;
pub(crate) use target::{Target, TargetFlags};

use crate::{
    cluster::messages::{ColdStart, Layers},
    failure::{Failure, Result},
    flags::{SloFlags, count},
    output::{self, Output},
    results::{Level, Record, ResultFlags, Source, Summary, WorkerStart},
    workload::{Workload, WorkloadFlags},
};

const USUAL_REQUESTS: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: TargetFlags,
    /// Keep this many requests under way, whatever their times
    #[arg(long, value_name = "N", value_parser = count::<65_536>, conflicts_with_all = ["rate", "arrivals", "sweep"])]
    concurrency: Option<usize>,
    /// Start at --rate, and search for the highest at which --attainment of the requests meet the SLO
    #[arg(long)]
    sweep: bool,
    /// Requests to send first, one by one, and to report apart
    #[arg(long, value_name = "N", default_value_t = 2)]
    warm_up: u16,
    #[command(flatten, next_help_heading = "Workload")]
    workload: WorkloadFlags,
    #[command(flatten, next_help_heading = "SLO")]
    slo: SloFlags,
    #[command(flatten, next_help_heading = "Results")]
    results: ResultFlags,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let workload = args.workload.build(USUAL_REQUESTS)?;
    let results = args.results.prepare()?;
    if args.sweep && workload.rate().is_none() {
        return Err(Failure::input(
            "those requests all come at once, so they have no rate to sweep; use more --requests",
        ));
    }
    let record =
        tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(measure(&args, workload))?;
    results.give(&record, output)?;
    match record.summary.failed == record.summary.requests {
        true => Err(Failure::runtime(format!(
            "every request failed: {}",
            record.samples[0].error.as_deref().unwrap_or_default()
        ))),
        false => Ok(()),
    }
}

async fn measure(args: &Args, workload: Workload) -> Result<Record> {
    let target = args.target.find().await?;
    let slo = args.slo.get();
    let first = Vec::from_iter(workload.items.iter().cycle().take(args.warm_up.into()).cloned());
    let warm_up = target.send_all(&first, Some(1)).await;
    let mut record = match args.sweep {
        true => sweep(&target, workload, slo, args.slo.attainment).await,
        false => pass(&target, &workload, args.concurrency, slo).await,
    };
    record.warm_up = (!first.is_empty()).then(|| Summary::new(&warm_up.samples, &warm_up.gaps_ms, slo));
    let workers = extra(&target, "/workers").await;
    record.cold_starts.extend(workers.as_array().into_iter().flatten().filter_map(cold_start));
    Ok(record)
}

async fn pass(target: &Target, workload: &Workload, concurrency: Option<usize>, slo: Slo) -> Record {
    let pace = concurrency.map_or_else(|| workload.describe(), |count| format!("{}, {count} at a time", workload.name));
    output::progress(&format!("Sending {} requests: {pace}", workload.items.len()));
    let Pass { samples, names, gaps_ms, serving } = target.send_all(&workload.items, concurrency).await;
    // The router remembers only its latest decisions.
    let split =
        samples.iter().zip(names).rev().take(1000).filter(|(sample, _)| sample.route.as_deref() == Some("split"));
    let slowest = split
        .max_by(|(a, _), (b, _)| a.ttft_ms.unwrap_or(0.0).total_cmp(&b.ttft_ms.unwrap_or(0.0)))
        .map(|(_, name)| name);
    let mut record = Record::new(
        Source::Measured,
        format!("{} at {}; {pace}", target.model, target.client.url),
        slo,
        samples,
        gaps_ms,
    );
    record.serving = serving;
    if let Some(name) = slowest {
        record.layers = Layers::deserialize(&extra(target, &format!("/decisions/{name}")).await["layers"]).ok();
    }
    record
}

/// The record is that of the highest rate that passed, or else of the lowest.
async fn sweep(target: &Target, mut workload: Workload, slo: Slo, attainment: f64) -> Record {
    let mut search = Sweep::default();
    let mut levels = Vec::new();
    let mut best = None;
    loop {
        let rate = workload.rate().unwrap_or(1.0);
        let record = pass(target, &workload, None, slo).await;
        let passed = record.summary.slo_attainment >= attainment;
        levels.push(Level { rate, summary: record.summary.clone() });
        let kept = best.take().filter(|_| !passed && search.passed.is_some()).unwrap_or(record);
        let Some(next) = search.after(rate, passed) else {
            let mut record: Record = kept;
            levels.sort_by(|a, b| a.rate.total_cmp(&b.rate));
            record.levels = levels;
            record.highest_rate = search.passed;
            return record;
        };
        workload = workload.at_rate(next);
        best = Some(kept);
    }
}

/// From a route that only kvfabric's router has.
async fn extra(target: &Target, path: &str) -> Value {
    tokio::time::timeout(Duration::from_secs(5), target.client.get(path))
        .await
        .ok()
        .and_then(|got| got.ok())
        .unwrap_or_default()
}

fn cold_start(worker: &Value) -> Option<WorkerStart> {
    let name = format!("{} {}", worker["role"].as_str()?, worker["address"].as_str()?);
    Some(WorkerStart { worker: name, seconds: ColdStart::from_ms(&worker["cold_start_ms"])? })
}
