//! The parts of a time to first token: the server's stages, and then the rest of what the client saw.

use serde_json::Value;

use super::{record::Record, summary::nearest_rank};
use crate::cluster::STAGES;

pub(super) const NAMES: [&str; 9] = {
    let [a, b, c, d, e, f, g, h] = STAGES;
    [a, b, c, d, e, f, g, h, "client"]
};

/// A figure for each of [`NAMES`].
pub(super) type Parts = [f64; NAMES.len()];

pub(super) fn of(ttft_ms: f64, stages_ms: [f64; 8]) -> Parts {
    let outside = (ttft_ms - stages_ms.iter().sum::<f64>()).max(0.0);
    std::array::from_fn(|at| stages_ms.get(at).copied().unwrap_or(outside))
}

/// Each part's share of the time to first token, over the requests at or past P95.
pub(super) fn shares(record: &Record) -> Option<Parts> {
    let all = record.by_ttft();
    let p95 = nearest_rank(&all, 95)?.0;
    let slowest = all.iter().filter(|(ttft, _)| *ttft >= p95);
    let mut sums = Parts::default();
    for parts in slowest.filter_map(|(ttft, sample)| Some(of(*ttft, sample.stages_ms?))) {
        sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
    }
    let total: f64 = sums.iter().sum();
    (total > 0.0).then(|| sums.map(|sum| sum / total))
}

pub(super) fn by_name(values: Parts) -> Value {
    NAMES.into_iter().zip(values).collect()
}
