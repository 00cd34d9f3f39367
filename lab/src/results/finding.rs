//! What a run shows, in a few plain sentences.

use serde_json::Value;

use super::{Record, nearest_rank, terminal::time};
use crate::cluster::STAGES;

/// The server's stages, and then the rest of what the client saw.
pub(super) const PARTS: [&str; 9] = {
    let [a, b, c, d, e, f, g, h] = STAGES;
    [a, b, c, d, e, f, g, h, "client"]
};
const PREFILL: usize = 3;
/// For each part: what to call it, and what to do about it.
const ADVICE: [(&str, &str); 9] = [
    ("Tokenizing", "Give the router more cores."),
    ("Waiting for a worker", "Workers were starting or failing."),
    ("Queueing for prefill", "Add prefill capacity, or let the scheduler deflect."),
    ("Prefill compute", "Only faster compute or more prefix reuse helps."),
    ("Waiting for decode memory", "Add decode memory, or let the scheduler keep requests on prefill workers."),
    ("Transfer", "Send layer by layer, or use a faster link."),
    ("Waiting for a decode step", "Use shorter steps on decode workers."),
    ("Messaging", "Check the path between the router and its workers."),
    ("Time outside the server", "Check the network, and that the load generator keeps up."),
];

pub(super) fn parts(ttft_ms: f64, stages_ms: [f64; 8]) -> [f64; 9] {
    let outside = (ttft_ms - stages_ms.iter().sum::<f64>()).max(0.0);
    std::array::from_fn(|at| stages_ms.get(at).copied().unwrap_or(outside))
}

/// Each part's share of the time to first token, over the requests at or past P95.
pub(super) fn shares(record: &Record) -> Option<[f64; 9]> {
    let all = record.by_ttft();
    let (from, mut sums) = (nearest_rank(&all, 95)?.0, [0.0; 9]);
    for parts in
        all.iter().filter(|(ttft, _)| *ttft >= from).filter_map(|(ttft, one)| Some(parts(*ttft, one.stages_ms?)))
    {
        sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
    }
    let total: f64 = sums.iter().sum();
    (total > 0.0).then(|| sums.map(|sum| sum / total))
}

pub(super) fn by_name(values: [f64; 9]) -> Value {
    PARTS.into_iter().zip(values).collect()
}

pub(super) fn of(record: &Record) -> String {
    let (summary, mut sentences) = (&record.summary, Vec::new());
    match (shares(record), summary.ttft_ms.p95) {
        (Some(shares), _) => {
            let worst = (0..shares.len()).max_by(|&a, &b| shares[a].total_cmp(&shares[b])).unwrap_or_default();
            let ((name, cure), share, saved) = (ADVICE[worst], 100.0 * shares[worst], 50.0 * shares[PREFILL]);
            let queue = if shares[PREFILL - 1] > 0.05 { " in compute, and also shorten the queue" } else { "" };
            sentences.push(format!(
                "{name} is {share:.0}% of the slowest requests' TTFT; a GPU twice as fast would save {saved:.0}%{queue}. {cure}"
            ));
        }
        (None, p95 @ Some(_)) => {
            sentences.push(format!("P95 TTFT is {}; the server gives no stages to blame.", time(p95)))
        }
        (None, None) => {}
    }
    if let Some(error) = record.samples.iter().find_map(|sample| sample.error.as_ref()) {
        sentences.push(format!("{} of {} requests failed, the first with: {error}.", summary.failed, summary.requests));
    }
    match record.highest_rate {
        Some(rate) => sentences.push(format!("The highest rate found within the SLO is {rate:.3} requests a second.")),
        None if !record.levels.is_empty() => sentences.push("No rate that was tried is within the SLO.".into()),
        None => {}
    }
    sentences.join(" ")
}
