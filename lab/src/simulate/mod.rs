//! `kvfabric simulate`: a workload on a modelled cluster, with the real scheduler and the real page accounting.

mod agenda;
mod handoff;
mod job;
mod journal;
mod network;
pub mod plan;
mod simulation;
mod store;
mod worker;

use kvfabric_scheduler::{self as scheduler, Slo};
use rayon::prelude::*;
use simulation::Simulation;
use store::StoreFlags;

use crate::{
    digits::significant,
    failure::{Failure, Result},
    flags::{SloFlags, count, label},
    output::{self, Output},
    profile::{Hardware, HardwareFlags},
    results::{Record, ResultFlags, WorkerStart},
    router::Policy,
    workload::{Workload, WorkloadFlags},
};

const USUAL_REQUESTS: usize = 1000;
const MAX_WORKERS: usize = 10_000;
/// A decision takes time in proportion to its router's workers, and gains little from more than this.
const WORKERS_PER_ROUTER: usize = 64;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    /// Each layer leaves as soon as it is written
    Layerwise,
    /// All leaves after prefill
    Bulk,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    hardware: HardwareFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// Prefill workers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(..=MAX_WORKERS as i64))]
    prefill: u16,
    /// Decode workers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<MAX_WORKERS>)]
    decode: usize,
    /// How requests are placed
    #[arg(long, value_enum, default_value = "adaptive")]
    policy: Policy,
    /// How KV is sent
    #[arg(long, value_enum, default_value = "layerwise")]
    mode: Mode,
    /// The workers start when the first request comes
    #[arg(long)]
    cold: bool,
    /// Routers, each with its own share of the workers and the requests [default: one for every 64 workers]
    #[arg(long, value_name = "N", value_parser = count::<MAX_WORKERS>)]
    routers: Option<usize>,
    #[command(flatten, next_help_heading = "Workload")]
    workload: WorkloadFlags,
    #[command(flatten, next_help_heading = "SLO")]
    slo: SloFlags,
    #[command(flatten, next_help_heading = "Results")]
    results: ResultFlags,
}

#[derive(Clone, Copy)]
struct Setup<'a> {
    hardware: &'a Hardware,
    store: StoreFlags,
    prefill: usize,
    decode: usize,
    policy: scheduler::Policy,
    mode: Mode,
    slo: Slo,
    cold: bool,
    routers: Option<usize>,
    /// It gives up, and serves no more, once more requests than this have missed the SLO.
    most_misses: usize,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    if args.prefill == 0 && args.policy == Policy::Split {
        return Err(Failure::input("the policy split needs a prefill worker; give --prefill 1 or more"));
    }
    let slo = args.slo.get();
    let workload = args.workload.build(USUAL_REQUESTS)?;
    let hardware = args.hardware.read(&workload, slo)?;
    hardware.cautions.iter().for_each(|caution| output::progress(caution));
    let results = args.results.prepare()?;
    let setup = Setup {
        hardware: &hardware,
        store: args.store,
        prefill: args.prefill.into(),
        decode: args.decode,
        policy: args.policy.into(),
        mode: args.mode,
        slo,
        cold: args.cold,
        routers: args.routers,
        most_misses: usize::MAX,
    };
    let most = setup.most_routers();
    if args.routers.is_some_and(|routers| routers > most) {
        return Err(Failure::input(format!("each router needs a worker of each role; use at most {most}")));
    }
    let record = setup.simulate(&workload)?;
    results.give(&setup.titled(record, &label(args.policy), &workload), output)
}

impl Setup<'_> {
    fn titled(&self, mut record: Record, policy: &str, workload: &Workload) -> Record {
        let gbps = significant(self.hardware.prefill.link_gbps.min(self.hardware.decode.link_gbps), 4);
        let workers = format!("{} prefill and {} decode", self.prefill, self.decode);
        let cluster = format!("{workers}, {policy}, {} at {gbps} Gb/s{}", label(self.mode), self.store.describe());
        record.title = format!("{}: {cluster}; {}", self.hardware.name, workload.describe());
        record.token_bytes = Some(self.hardware.token_bytes);
        record.serving.always_splits = self.policy == scheduler::Policy::Split;
        record.serving.sends_in_bulk = self.mode == Mode::Bulk;
        record
    }

    fn most_routers(&self) -> usize {
        if self.prefill == 0 { self.decode } else { self.prefill.min(self.decode) }
    }

    fn router_count(&self) -> usize {
        let usual = (self.prefill + self.decode).div_ceil(WORKERS_PER_ROUTER);
        self.routers.unwrap_or(usual.min(self.most_routers()))
    }

    fn simulate(&self, workload: &Workload) -> Result<Record> {
        let routers = self.router_count();
        let share = |all: usize, router: usize| (all + router) / routers;
        let sizes =
            Vec::from_iter((0..routers).map(|router| (share(self.prefill, router), share(self.decode, router))));
        // A seat for each worker, so that a router's requests are in proportion to its workers.
        let seats = Vec::from_iter((0..self.prefill + self.decode).map(|seat| routers - 1 - seat % routers));
        let mut items = vec![Vec::new(); routers];
        for (index, item) in workload.items.iter().enumerate() {
            // Requests go in turn, but those that share more than a first passage, or are one conversation, go together.
            let topic = item
                .shared
                .get(1)
                .or(item.shared.first())
                .map(|passage| fastrand::Rng::with_seed(passage.name).u32(..));
            items[seats[topic.map_or(index, |topic| topic as usize) % seats.len()]].push(item);
        }
        let usual_tokens = workload.mean(|item| item.prompt);
        let journals =
            (sizes, &items).into_par_iter().map(|(size, items)| Simulation::run(self, size, items, usual_tokens));
        let mut journals = journals.collect::<Result<Vec<_>>>()?.into_iter();

        let mut all = journals.next().expect("there is a router");
        for mut journal in journals {
            all.samples.append(&mut journal.samples);
            all.gaps += journal.gaps;
            all.slowest = all.slowest.into_iter().chain(journal.slowest).max_by(|a, b| a.0.total_cmp(&b.0));
        }
        all.samples.sort_by(|a, b| a.due_s.total_cmp(&b.due_s));
        let gaps = (0..=100)
            .filter(|_| !all.gaps.is_empty())
            .map(|percent| all.gaps.value_at_percentile(percent.into()) as f64 / 1e3);
        let mut record = Record::new(self.hardware.source, String::new(), self.slo, all.samples, gaps.collect());
        record.layers = all.slowest.map(|(_, layers)| layers);
        record
            .cold_starts
            .push(WorkerStart { worker: "each worker".into(), seconds: self.hardware.decode.cold_start_s });
        Ok(record)
    }
}
