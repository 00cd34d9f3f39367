//! What a route costs the requests that come later. On an idle cluster that is nothing.
//!
//! A placer that looked only at each request's own first token would put streams on busy prefill workers, and let long
//! hand-offs fill the decode workers. Under load it would then do worse than never handing off. The weights were chosen
//! in the simulator, on the traces of Azure and Mooncake with links from 2 to 200 Gb/s.

use crate::{Job, Pace, Prediction, Seconds};

/// The most that a stream on a prefill worker counts, as a share of the request's own wait and prefill there.
const KEEPING: f64 = 0.3;
/// Of the prefill's part in that, no more counts than this share of the TTFT limit.
const KEEPING_WITHOUT_QUEUE: f64 = 0.05;
/// A link that needs more than this many times a prompt's compute only moves the queue onto itself.
const SLOWEST_RELIEF: f64 = 1.5;
/// How much a receiver's room counts while its prompt is computed, and after that, when both workers wait for the link.
const HOLDING_IN_PREFILL: f64 = 0.5;
const HOLDING_IN_TRANSFER: f64 = 4.0;
/// From this fullness on, a decode worker's room counts in full.
const CONTENDED: f64 = 0.5;

/// Of a stream on a prefill worker. Each of its tokens is a pass over the weights that prompts must wait for.
pub(crate) fn of_keeping(pace: &Pace, job: &Job, predicted: &Prediction, ttft_limit: Seconds) -> Seconds {
    let passes = job.output as f64 * pace.cost.fixed;
    let own_prefill = (KEEPING * predicted.prefill).min(KEEPING_WITHOUT_QUEUE * ttft_limit);
    passes.min(KEEPING * predicted.prefill_queue + own_prefill)
}

/// Whether a hand-off is a way to avoid that.
pub(crate) fn relieves(on_link: Seconds, compute: Seconds) -> bool {
    on_link <= SLOWEST_RELIEF * compute
}

/// The share of a decode worker's room that a job takes from others, if `fullness` of that room is taken already.
pub(crate) fn contested(share: f64, fullness: f64) -> f64 {
    share * (fullness / CONTENDED).min(1.0)
}

/// Of a receiver that holds such a share and computes nothing with it.
pub(crate) fn of_holding(contested: f64, prefill: Seconds, after_prefill: Seconds) -> Seconds {
    contested * (HOLDING_IN_PREFILL * prefill + HOLDING_IN_TRANSFER * after_prefill)
}
