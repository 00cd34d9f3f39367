//! A plan in words, for the terminal and for the report.

use super::{Hardware, Plan};
use crate::{
    digits::{rough, significant},
    profile::Batching,
    results::Percentiles,
};

const NO_CLUSTER: &str = "no cluster of a like size meets the SLO";

impl Plan {
    pub(super) fn describe(&self, hardware: &Hardware, workload: &str) -> String {
        let source = if self.modelled { "modelled from data sheets, not measured" } else { "from a measured profile" };
        let rows = String::from_iter(self.rows(hardware).iter().map(|(name, value)| format!("{name:<15}{value}\n")));
        format!("{} ({source}); {workload}\n\n{}\n\n{rows}", hardware.name, self.verdict())
    }

    fn verdict(&self) -> String {
        let (Some(policy), Some(prefill), Some(decode), Some(gpus)) =
            (self.policy, self.prefill_workers, self.decode_workers, self.gpus)
        else {
            return format!("Nothing meets this SLO: {}.", self.reason.as_deref().unwrap_or_default());
        };
        let workers = match prefill {
            0 => counted(decode, "worker"),
            _ => format!("{prefill} prefill and {}", counted(decode, "decode worker")),
        };
        format!("The cheapest is {workers} with the policy {policy}, on {}.", counted(gpus, "GPU"))
    }

    /// Each is a name and its value.
    pub(super) fn rows(&self, hardware: &Hardware) -> Vec<(String, String)> {
        let roles = |(prefill, decode)| format!("{prefill} prefill and {decode} decode");
        let split = self.split_workers.zip(self.link_gbps);
        let split = split.map(|(workers, gbps)| format!("{}, with links of {gbps} Gb/s or more", roles(workers)));
        let local = self.local_workers.map(|all| format!("{all} in all"));
        let or_none = |found: Option<String>| self.feasible.then(|| found.unwrap_or(NO_CLUSTER.into()));
        // It is rounded down, so that a miss never reads as 100%.
        let attainment =
            self.slo_attainment.map(|share| format!("{}% of the requests", (100.0 * share + 1e-9).floor()));
        let rows = [
            ("TTFT", self.ttft_ms.and_then(times)),
            ("TPOT", self.tpot_ms.and_then(times)),
            ("Within the SLO", attainment),
            ("Cost", self.costs()),
            ("Local", or_none(local)),
            ("Split", or_none(split)),
            ("Adaptive", or_none(self.adaptive_workers.map(roles))),
            ("Largest batch", Some(self.largest_batch(hardware))),
            ("Batching", Some(batching(hardware.decode.batching).into())),
            ("Model", hardware.model.clone()),
        ];
        let cautions = self.cautions.iter().map(|caution| ("Caution", Some(caution.clone())));
        rows.into_iter().chain(cautions).filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    fn largest_batch(&self, hardware: &Hardware) -> String {
        let mut text = format!("{}, bound by {}", counted(self.max_batch, "stream"), self.max_batch_bound);
        if self.max_batch > hardware.requests_per_worker {
            text += &format!(", but --requests-per-worker is {}", hardware.requests_per_worker);
        }
        text
    }

    fn costs(&self) -> Option<String> {
        Some(format!(
            "{} an hour: {} for a million tokens, or {} for a million of output",
            significant(self.cost_per_hour?, 4),
            rough(1e3 * self.cost_per_1k_tokens?),
            rough(1e3 * self.cost_per_1k_output_tokens?),
        ))
    }
}

fn batching(batching: Batching) -> &'static str {
    match batching {
        Batching::Paced => "paced, as by kvfabric's own workers. For vLLM or SGLang, give --batching greedy",
        Batching::Greedy => "greedy, as by vLLM and SGLang",
    }
}

fn times(ms: Percentiles) -> Option<String> {
    Some(format!("{} ms at P50, {} at P95, {} at P99", rough(ms.p50?), rough(ms.p95?), rough(ms.p99?)))
}

fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
