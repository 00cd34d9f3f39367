//! What is known of one request of a run.

use std::borrow::Cow;

use kvfabric_scheduler::{Seconds, Slo};
use serde::{Deserialize, Serialize};

/// One request. Times count from when it was due.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// From the start of the run.
    pub(crate) due_s: Seconds,
    pub(crate) prompt_tokens: usize,
    pub(crate) output_tokens: usize,
    pub(crate) ttft_ms: Option<f64>,
    /// Until its last token, or its failure.
    pub(crate) total_ms: f64,
    /// The server's own account, in the order of [`STAGES`](crate::cluster::STAGES).
    pub(crate) stages_ms: Option<[f64; 8]>,
    pub(crate) route: Option<Cow<'static, str>>,
    pub(crate) error: Option<Cow<'static, str>>,
    /// The server ended it in good order, but counted fewer tokens than were asked for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_short: bool,
}

impl Sample {
    pub(crate) fn good_ttft(&self) -> Option<f64> {
        self.ttft_ms.filter(|_| self.error.is_none())
    }

    /// Whether it succeeded, with its TTFT and TPOT within the limits.
    pub(crate) fn meets(&self, slo: Slo) -> bool {
        let within = |ms: f64, limit: Seconds| ms <= 1e3 * limit;
        self.good_ttft().is_some_and(|ms| within(ms, slo.ttft))
            && self.tpot_ms().is_none_or(|ms| within(ms, slo.inter_token))
    }

    pub(super) fn tpot_ms(&self) -> Option<f64> {
        let ttft = self.good_ttft().filter(|_| self.output_tokens > 1)?;
        Some((self.total_ms - ttft) / (self.output_tokens - 1) as f64)
    }
}
