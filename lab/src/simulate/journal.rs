//! What happened to each simulated request.

use hdrhistogram::Histogram;
use kvfabric_scheduler::{Seconds, Slo};

use crate::{cluster::messages::Layers, results::Sample, workload::Item};

/// Its place in [`STAGES`](crate::cluster::STAGES).
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Route = 1,
    PrefillQueue,
    Prefill,
    Reserve,
    Transfer,
    DecodeQueue,
    Emit,
}

pub(super) struct Journal {
    pub(super) samples: Vec<Sample>,
    /// In microseconds, to three digits.
    pub(super) gaps: Histogram<u64>,
    pub(super) ended: usize,
    /// The requests that have ended outside the SLO.
    pub(super) misses: usize,
    slo: Slo,
    overhead: Seconds,
    /// The hand-off that took longest from the start of its prefill, and that time.
    pub(super) slowest: Option<(Seconds, Layers)>,
}

impl Journal {
    pub(super) fn new(items: &[&Item], slo: Slo, overhead: Seconds) -> Self {
        let sample = |item: &&Item| Sample { due_s: item.at, prompt_tokens: item.prompt, ..Sample::default() };
        let gaps = Histogram::new(3).expect("three digits are allowed");
        Self { samples: items.iter().map(sample).collect(), gaps, ended: 0, misses: 0, slo, overhead, slowest: None }
    }

    pub(super) fn add(&mut self, request: usize, stage: Stage, took: Seconds) {
        self.samples[request].stages_ms.get_or_insert_default()[stage as usize] += 1e3 * took;
    }

    pub(super) fn first_token(&mut self, request: usize, now: Seconds) {
        self.add(request, Stage::Emit, self.overhead);
        self.samples[request].ttft_ms = Some(self.since_due(request, now));
    }

    pub(super) fn last_token(&mut self, request: usize, now: Seconds, tokens: usize) {
        self.samples[request].total_ms = self.since_due(request, now);
        self.samples[request].output_tokens = tokens;
        self.misses += usize::from(!self.samples[request].meets(self.slo));
        self.ended += 1;
    }

    pub(super) fn refuse(&mut self, request: usize, why: &'static str) {
        self.samples[request].error = Some(why.into());
        self.misses += 1;
        self.ended += 1;
    }

    /// Notes that `streams` have each waited `gap` for a token.
    pub(super) fn gaps(&mut self, gap: Seconds, streams: usize) {
        if streams > 0 {
            // It grows to hold any value.
            let _ = self.gaps.record_n((gap * 1e6 + 0.5) as u64, streams as u64);
        }
    }

    fn since_due(&self, request: usize, now: Seconds) -> f64 {
        1e3 * (now + self.overhead - self.samples[request].due_s)
    }
}
