//! The metrics of a run. Times are of the requests that succeeded, and percentiles are nearest-rank.

use kvfabric_scheduler::{Seconds, Slo};
use serde::{Deserialize, Serialize};

use super::sample::Sample;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Percentiles {
    pub(crate) p50: Option<f64>,
    pub(crate) p95: Option<f64>,
    pub(crate) p99: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) requests: usize,
    pub(crate) failed: usize,
    /// From when the first was due until the last had ended.
    pub(crate) duration_s: Seconds,
    /// The share of all requests, failed ones too, whose TTFT and TPOT were within the limits.
    pub(crate) slo_attainment: f64,
    pub(crate) goodput_rps: f64,
    pub(crate) ttft_ms: Percentiles,
    pub(crate) server_ttft_ms: Percentiles,
    pub(crate) tpot_ms: Percentiles,
    pub(crate) itl_ms: Percentiles,
    /// Output tokens a second, for one request from when it was due, and for the whole run.
    pub(crate) request_tok_s: Percentiles,
    pub(crate) system_tok_s: f64,
    pub(crate) prompt_tokens: usize,
    pub(crate) output_tokens: usize,
    pub(crate) deflected: usize,
    pub(crate) kept: usize,
}

impl Summary {
    /// `gaps_ms` are [`quantiles`].
    pub(crate) fn new(samples: &[Sample], gaps_ms: &[f64], slo: Slo) -> Self {
        let good = || samples.iter().filter(|sample| sample.error.is_none());
        let start = samples.iter().map(|sample| sample.due_s).fold(f64::INFINITY, f64::min);
        let duration_s = samples.iter().map(|sample| sample.due_s - start + sample.total_ms / 1e3).fold(1e-9, f64::max);
        let met = samples.iter().filter(|sample| sample.meets(slo)).count() as f64;
        let output_tokens = good().map(|sample| sample.output_tokens).sum();
        let of = |value: fn(&Sample) -> Option<f64>| Percentiles::of(&quantiles(good().filter_map(value).collect()));
        let routed = |route| samples.iter().filter(|sample| sample.route.as_deref() == Some(route)).count();
        Self {
            requests: samples.len(),
            failed: samples.len() - good().count(),
            duration_s,
            slo_attainment: met / samples.len().max(1) as f64,
            goodput_rps: met / duration_s,
            ttft_ms: of(|sample| sample.ttft_ms),
            server_ttft_ms: of(|sample| Some(sample.stages_ms?.iter().sum())),
            tpot_ms: of(Sample::tpot_ms),
            itl_ms: Percentiles::of(gaps_ms),
            request_tok_s: of(|sample| Some(1e3 * sample.output_tokens as f64 / sample.total_ms.max(1e-6))),
            system_tok_s: output_tokens as f64 / duration_s,
            prompt_tokens: samples.iter().map(|sample| sample.prompt_tokens).sum(),
            output_tokens,
            deflected: routed("deflected"),
            kept: routed("kept"),
        }
    }
}

impl Percentiles {
    fn of(quantiles: &[f64]) -> Self {
        let [p50, p95, p99] = [50, 95, 99].map(|percent| quantiles.get(percent).copied());
        Self { p50, p95, p99 }
    }
}

pub(crate) fn nearest_rank<T>(sorted: &[T], percent: usize) -> Option<&T> {
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
}

/// The value at each percentile from 0 to 100, or nothing if there are no values.
pub fn quantiles(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_unstable_by(f64::total_cmp);
    (0..=100).filter_map(|percent| nearest_rank(&values, percent).copied()).collect()
}
