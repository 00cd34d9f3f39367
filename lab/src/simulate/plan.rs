//! `kvfabric plan`: the fewest workers that meet an SLO, found by simulating.

use kvfabric_scheduler::{Policy, Slo, Step, Streams};
use serde::Serialize;

use super::{MAX_WORKERS, Mode, Profile, ProfileFlags, Setup};
use crate::{
    failure::{Failure, Result},
    flags::{SloFlags, number},
    output::Output,
    workload::{Item, Workload, WorkloadFlags},
};

/// Two minutes of a made-up workload, within these bounds.
const REQUESTS: (f64, f64) = (2000.0, 100_000.0);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    profile: ProfileFlags,
    /// What one worker costs for an hour
    #[arg(long, value_name = "X", default_value_t = 2.0, value_parser = number::<1_000_000>)]
    gpu_hour_cost: f64,
    #[command(flatten, next_help_heading = "Workload")]
    workload: WorkloadFlags,
    #[command(flatten, next_help_heading = "SLO")]
    slo: SloFlags,
}

/// Without splitting, all workers count as decode workers. The options are none if nothing meets the SLO.
#[derive(Default, Serialize)]
struct Plan {
    feasible: bool,
    reason: Option<String>,
    modelled: bool,
    max_batch: usize,
    max_batch_bound: &'static str,
    policy: Option<&'static str>,
    prefill_workers: Option<usize>,
    decode_workers: Option<usize>,
    /// The fewest of each way.
    split_workers: Option<(usize, usize)>,
    local_workers: Option<usize>,
    /// The slowest link with which the split cluster still meets the SLO.
    link_gbps: Option<f64>,
    cost_per_1k_tokens: Option<f64>,
    cost_per_1k_output_tokens: Option<f64>,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let requests = (120.0 * args.workload.rate.unwrap_or(1.0)).clamp(REQUESTS.0, REQUESTS.1);
    let (profile, workload, slo) = (args.profile.read()?, args.workload.build(requests as usize)?, args.slo.get());
    let rate =
        workload.rate().ok_or(Failure::input("those requests all come at once, so they have no rate to plan for"))?;
    let (max_batch, max_batch_bound) = largest_batch(&profile, &workload, slo);
    let mut plan = Plan { modelled: profile.modelled, max_batch, max_batch_bound, ..Plan::default() };
    plan.reason = obstacle(&profile, &workload, slo, args.slo.attainment);

    let search = Search { profile: &profile, workload: &workload, slo, attainment: args.slo.attainment };
    if plan.reason.is_none() {
        plan.local_workers = fewest(MAX_WORKERS.min(workload.items.len()), |all| search.meets(0, all, None))?;
        // A split cluster of more than twice that would interest nobody.
        plan.split_workers =
            search.split(plan.local_workers.map_or(MAX_WORKERS.min(workload.items.len()), |all| 2 * all + 2))?;
        plan.link_gbps = plan.split_workers.map(|workers| search.slowest_link(workers)).transpose()?;
    }
    let ways =
        [plan.local_workers.map(|all| ("local", (0, all))), plan.split_workers.map(|workers| ("split", workers))];
    match ways.into_iter().flatten().min_by_key(|(_, (prefill, decode))| prefill + decode) {
        Some((policy, (prefill, decode))) => {
            let cost =
                |tokens: f64| Some(1e3 * (prefill + decode) as f64 * args.gpu_hour_cost / (3600.0 * rate * tokens));
            (plan.feasible, plan.policy, plan.prefill_workers, plan.decode_workers) =
                (true, Some(policy), Some(prefill), Some(decode));
            plan.cost_per_1k_tokens = cost(workload.mean(|item| item.prompt + item.output));
            plan.cost_per_1k_output_tokens = cost(workload.mean(|item| item.output));
        }
        None => plan.reason = plan.reason.or(Some(format!("no cluster of up to {MAX_WORKERS} workers is fast enough"))),
    }
    let label = if profile.modelled { "modelled from public figures" } else { "from a measured profile" };
    output.result(&plan, &format!("{} ({label}); {}\n\n{}", profile.name, workload.describe(), plan.describe()))
}

/// Of streams of the workload's mean length, and what keeps it from being larger.
fn largest_batch(profile: &Profile, workload: &Workload, slo: Slo) -> (usize, &'static str) {
    let (pace, context) = (profile.pace(), workload.mean(|item| item.prompt + item.output).ceil() as usize);
    let batches = (1..).scan(Streams::default(), |streams, _| {
        *streams = streams.with(context, slo.inter_token);
        Some(*streams)
    });
    let room = profile.pool_tokens / context;
    let in_time = batches
        .take(room)
        .take_while(|streams| pace.fits(streams) && pace.decode_time(streams) <= slo.inter_token)
        .count();
    (in_time, if in_time == room { "KV memory" } else { "the inter-token limit" })
}

/// Why too many requests would miss the SLO even with a worker each.
fn obstacle(profile: &Profile, workload: &Workload, slo: Slo, attainment: f64) -> Option<String> {
    let pace = profile.pace();
    // At best, all that earlier prompts had in common with it is cached.
    let mut seen = std::collections::HashMap::new();
    let mut prefill = |item: &Item| {
        let mut known = Vec::from_iter(
            item.shared.iter().map(|passage| (passage.tokens, seen.insert(passage.name, passage.tokens))),
        );
        known.truncate(
            known.iter().position(|(tokens, was)| was.is_none_or(|was| was < *tokens)).map_or(known.len(), |at| at + 1),
        );
        let cached =
            known.iter().map(|(tokens, was)| was.unwrap_or(0).min(*tokens)).sum::<usize>().min(item.prompt - 1);
        pace.cost.of(&Step::default().with_chunk(cached, item.prompt - cached)) + profile.overhead_s
    };
    let step = |item: &Item| pace.decode_time(&Streams::default().with(item.prompt + item.output / 2, slo.inter_token));
    let (mut missed, mut by_cause) = (0, [0usize; 3]);
    for item in &workload.items {
        let causes = [
            item.prompt + item.output > profile.pool_tokens,
            prefill(item) > slo.ttft,
            item.output > 1 && step(item) > slo.inter_token,
        ];
        missed += usize::from(causes.contains(&true));
        by_cause.iter_mut().zip(causes).for_each(|(count, hit)| *count += usize::from(hit));
    }
    let causes = [
        format!("do not fit a worker's pool of {} tokens", profile.pool_tokens),
        format!("take more than the TTFT limit of {} ms to prefill on an idle worker", 1e3 * slo.ttft),
        format!("take more than the inter-token limit of {} ms for a step even alone", 1e3 * slo.inter_token),
    ];
    let (count, cause) = by_cause.into_iter().zip(causes).max_by_key(|(count, _)| *count)?;
    let all = workload.items.len() as f64;
    (1.0 - missed as f64 / all < attainment)
        .then(|| format!("{:.1}% of the requests {cause}", 100.0 * count as f64 / all))
}

/// The least count from 1 to `most` that is enough, if more is never worse.
fn fewest(most: usize, mut enough: impl FnMut(usize) -> Result<bool>) -> Result<Option<usize>> {
    let (mut short, mut ample) = (0, 1);
    while !enough(ample)? {
        if ample >= most {
            return Ok(None);
        }
        (short, ample) = (ample, most.min(2 * ample));
    }
    while ample - short > 1 {
        let middle = short.midpoint(ample);
        *if enough(middle)? { &mut ample } else { &mut short } = middle;
    }
    Ok(Some(ample))
}

struct Search<'a> {
    profile: &'a Profile,
    workload: &'a Workload,
    slo: Slo,
    attainment: f64,
}

impl Search<'_> {
    fn meets(&self, prefill: usize, decode: usize, link_gbps: Option<f64>) -> Result<bool> {
        let profile = &Profile { link_gbps: link_gbps.unwrap_or(self.profile.link_gbps), ..self.profile.clone() };
        let policy = if prefill == 0 { Policy::Local } else { Policy::Split };
        let setup = Setup {
            profile,
            prefill,
            decode,
            policy,
            mode: Mode::Layerwise,
            slo: self.slo,
            cold: false,
            routers: None,
        };
        Ok(setup.simulate(self.workload)?.summary.slo_attainment >= self.attainment)
    }

    /// The fewest prefill workers beside plenty of decode workers, and then one more, which may save several of those.
    fn split(&self, most: usize) -> Result<Option<(usize, usize)>> {
        let Some(least) = fewest(most, |prefill| self.meets(prefill, most, None))? else { return Ok(None) };
        let with =
            |prefill| Ok(fewest(most, |decode| self.meets(prefill, decode, None))?.map(|decode| (prefill, decode)));
        let mixes = [least, least + 1].map(with).into_iter().collect::<Result<Vec<_>>>()?;
        Ok(mixes.into_iter().flatten().min_by_key(|(prefill, decode)| prefill + decode))
    }

    /// To within a tenth.
    fn slowest_link(&self, (prefill, decode): (usize, usize)) -> Result<f64> {
        let (mut slow, mut ample) = (self.profile.link_gbps / 10_000.0, self.profile.link_gbps);
        while ample / slow > 1.1 {
            let middle = (slow * ample).sqrt();
            *if self.meets(prefill, decode, Some(middle))? { &mut ample } else { &mut slow } = middle;
        }
        Ok(ample)
    }
}

impl Plan {
    fn describe(&self) -> String {
        let batch = format!("Largest batch  {} streams, bound by {}\n", self.max_batch, self.max_batch_bound);
        let (Some(cost), Some(output_cost)) = (self.cost_per_1k_tokens, self.cost_per_1k_output_tokens) else {
            return format!("Nothing meets this SLO: {}.\n\n{batch}", self.reason.as_deref().unwrap_or_default());
        };
        let verdict = match (self.policy, self.split_workers, self.local_workers) {
            (Some("split"), ..) => "Splitting is cheaper.",
            (_, Some((prefill, decode)), Some(all)) if prefill + decode == all => {
                "Splitting and not splitting cost the same."
            }
            _ => "Not splitting is cheaper.",
        };
        let split = self.split_workers.zip(self.link_gbps).map_or(
            "no cluster of a like size meets the SLO".into(),
            |((prefill, decode), gbps)| {
                format!("{prefill} prefill and {decode} decode, with links of {gbps:.2} Gb/s or more")
            },
        );
        let local = self.local_workers.map_or("no cluster meets the SLO".into(), |all| format!("{all} in all"));
        let cost = format!("{cost:.6} for 1,000 tokens, or {output_cost:.6} for 1,000 of output");
        format!("{verdict}\n\nSplit          {split}\nNot split      {local}\n{batch}Cost           {cost}\n")
    }
}
