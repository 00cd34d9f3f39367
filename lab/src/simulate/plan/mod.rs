//! `kvfabric plan`: the cheapest cluster that meets an SLO, found by simulating.

mod bounds;
mod fewest;
mod search;
mod text;

use bounds::Bounds;
use kvfabric_scheduler::Policy;
use search::{Cluster, Prices, Search};
use serde::Serialize;

use super::{Hardware, HardwareFlags, MAX_WORKERS, StoreFlags};
use crate::{
    digits::rough,
    failure::{Failure, Result},
    flags::{SloFlags, number},
    output::{self, Output},
    results::{Percentiles, Record, ResultFlags, Source},
    workload::{Workload, WorkloadFlags},
};

/// A workload should last this long, and this many times the TTFT limit. In a shorter one, a cluster that is too slow
/// meets the limit because the requests stop before its queues have grown.
const LEAST_SECONDS: f64 = 120.0;
const LEAST_TTFT_LIMITS: f64 = 10.0;
/// Unless the flags say, it has requests within these numbers.
const LEAST_REQUESTS: usize = 2000;
const MOST_REQUESTS: usize = 100_000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    hardware: HardwareFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// What one GPU costs for an hour
    #[arg(long, value_name = "X", default_value_t = 2.0, value_parser = number::<1_000_000>)]
    gpu_hour_cost: f64,
    /// Another cost for a prefill worker's GPUs
    #[arg(long, value_name = "X", value_parser = number::<1_000_000>)]
    prefill_gpu_hour_cost: Option<f64>,
    #[command(flatten, next_help_heading = "Workload")]
    workload: WorkloadFlags,
    #[command(flatten, next_help_heading = "SLO")]
    slo: SloFlags,
    #[command(flatten, next_help_heading = "Results, of the chosen cluster")]
    results: ResultFlags,
}

/// Without splitting, all workers count as decode workers. The options are none if nothing meets the SLO.
#[derive(Default, Serialize)]
struct Plan {
    feasible: bool,
    reason: Option<String>,
    /// Why the answer may not hold.
    cautions: Vec<String>,
    modelled: bool,
    token_bytes: usize,
    /// The GPUs in a worker.
    prefill_tp: usize,
    tp: usize,
    max_batch: usize,
    max_batch_bound: &'static str,
    /// The fewest of each way, as prefill and decode workers.
    split_workers: Option<(usize, usize)>,
    adaptive_workers: Option<(usize, usize)>,
    local_workers: Option<usize>,
    /// The slowest link with which the split cluster still meets the SLO.
    link_gbps: Option<f64>,

    /// From here on, of the cheapest.
    policy: Option<&'static str>,
    prefill_workers: Option<usize>,
    decode_workers: Option<usize>,
    gpus: Option<usize>,
    ttft_ms: Option<Percentiles>,
    tpot_ms: Option<Percentiles>,
    slo_attainment: Option<f64>,
    cost_per_hour: Option<f64>,
    cost_per_1k_tokens: Option<f64>,
    cost_per_1k_output_tokens: Option<f64>,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let slo = args.slo.get();
    let seconds = LEAST_SECONDS.max(LEAST_TTFT_LIMITS * slo.ttft);
    let requests_at = |rate: f64| ((seconds * rate).round() as usize).min(MOST_REQUESTS);
    let mut workload = args.workload.build(requests_at(args.workload.rate.unwrap_or(1.0)).max(LEAST_REQUESTS))?;
    let no_rate = Failure::input("those requests all come at once, so they have no rate to plan for");
    let rate = workload.rate().ok_or(no_rate)?;
    if args.workload.requests.is_none() {
        workload.repeat_up_to(requests_at(rate));
    }
    let hardware = args.hardware.read(&workload, slo)?;
    let results = args.results.prepare()?;
    let prices = Prices {
        prefill: hardware.prefill.gpus as f64 * args.prefill_gpu_hour_cost.unwrap_or(args.gpu_hour_cost),
        decode: hardware.decode.gpus as f64 * args.gpu_hour_cost,
    };

    let (max_batch, max_batch_bound) = hardware.decode.largest_batch(&workload, slo);
    let bounds = Bounds::new(&hardware, &workload, slo);
    let mut plan = Plan {
        reason: bounds.obstacle(args.slo.attainment),
        modelled: hardware.source == Source::Modelled,
        token_bytes: hardware.token_bytes,
        prefill_tp: hardware.prefill.gpus,
        tp: hardware.decode.gpus,
        max_batch,
        max_batch_bound,
        cautions: hardware.cautions.clone(),
        ..Plan::default()
    };
    let lasts = workload.items.len() as f64 / rate;
    if lasts < seconds / 2.0 {
        plan.cautions.push(format!(
            "The requests last only {} s. A lasting load may need more workers, and takes {} requests to show",
            rough(lasts),
            rough(seconds * rate),
        ));
    }

    let mut chosen = None;
    if plan.reason.is_none() {
        let search = Search::new(&hardware, args.store, &workload, slo, args.slo.attainment, prices);
        let found = plan.search(&search, bounds.prefill_workers(rate), bounds.decode_workers(rate, max_batch))?;
        match prices.cheapest(found) {
            Some(cluster) => {
                let record = search.record(cluster)?;
                plan.choose(cluster, &record, prices.of(cluster), &workload, rate);
                chosen = Some(record);
            }
            None => plan.reason = Some(format!("no cluster of up to {MAX_WORKERS} workers is fast enough")),
        }
    }

    match chosen {
        Some(mut record) => {
            record.plan = plan.rows(&hardware);
            results.save(&record)?;
        }
        None if args.results.names_a_file() => output::progress("There is no cluster to write a report or a record of"),
        None => {}
    }
    output.result(&plan, &plan.describe(&hardware, &(workload.describe() + &args.store.describe())))
}

impl Plan {
    /// Gives the fewest workers for each policy that can meet the SLO, with the simplest policy first.
    fn search(&mut self, search: &Search, prefill_guess: f64, decode_guess: f64) -> Result<Vec<Cluster>> {
        let local = search.local(prefill_guess + decode_guess)?;
        let split = search.split(local, prefill_guess, decode_guess)?;
        let find_link = || split.map(|cluster| search.slowest_link(cluster)).transpose();
        let (adaptive, link_gbps) = rayon::join(|| search.adaptive(local, split), find_link);
        let adaptive = adaptive?;
        self.link_gbps = link_gbps?;
        self.local_workers = local.map(|cluster| cluster.decode);
        self.split_workers = split.map(|cluster| (cluster.prefill, cluster.decode));
        self.adaptive_workers = adaptive.map(|cluster| (cluster.prefill, cluster.decode));
        Ok([local, split, adaptive].into_iter().flatten().collect())
    }

    fn choose(&mut self, cluster: Cluster, record: &Record, cost_per_hour: f64, workload: &Workload, rate: f64) {
        let cost_per_1k = |tokens_a_request: f64| 1e3 * cost_per_hour / (3600.0 * rate * tokens_a_request);
        self.feasible = true;
        self.policy = Some(policy_name(cluster.policy));
        self.prefill_workers = Some(cluster.prefill);
        self.decode_workers = Some(cluster.decode);
        self.gpus = Some(cluster.prefill * self.prefill_tp + cluster.decode * self.tp);
        self.ttft_ms = Some(record.summary.ttft_ms);
        self.tpot_ms = Some(record.summary.tpot_ms);
        self.slo_attainment = Some(record.summary.slo_attainment);
        self.cost_per_hour = Some(cost_per_hour);
        self.cost_per_1k_tokens = Some(cost_per_1k(workload.mean(|item| item.prompt + item.output)));
        self.cost_per_1k_output_tokens = Some(cost_per_1k(workload.mean(|item| item.output)));
    }
}

fn policy_name(policy: Policy) -> &'static str {
    match policy {
        Policy::Local => "local",
        Policy::Split => "split",
        _ => "adaptive",
    }
}
