//! The record of a run. Within its version it may only gain fields that have a default.

use std::{borrow::Cow, path::Path};

use kvfabric_scheduler::{Seconds, Slo};
use serde::{Deserialize, Serialize};

use super::Summary;
use crate::{
    cluster::messages::{ColdStart, Layers},
    failure::Result,
    text_file,
};

const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 31;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    Measured,
    /// From a measured profile.
    Simulated,
    /// Simulated, from a GPU's public figures.
    Modelled,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub(crate) source: Source,
    pub(crate) title: String,
    pub(crate) slo: Slo,
    pub(crate) summary: Summary,
    pub(crate) warm_up: Option<Summary>,
    /// The gaps between tokens in ms, at each percentile from 0 to 100. Empty if there were none.
    pub(crate) gaps_ms: Vec<f64>,
    /// Of a sweep, in order of rate.
    pub(crate) levels: Vec<Level>,
    pub(crate) highest_rate: Option<f64>,
    pub(crate) cold_starts: Vec<WorkerStart>,
    /// One slow hand-off.
    pub(crate) layers: Option<Layers>,
    pub(crate) samples: Vec<Sample>,
}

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
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Level {
    pub(crate) rate: f64,
    #[serde(flatten)]
    pub(crate) summary: Summary,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerStart {
    pub(crate) worker: String,
    pub(crate) seconds: ColdStart,
}

impl Record {
    pub(crate) fn new(source: Source, title: String, slo: Slo, samples: Vec<Sample>, gaps_ms: Vec<f64>) -> Self {
        let (warm_up, levels, highest_rate, cold_starts, layers) = Default::default();
        let summary = Summary::new(&samples, &gaps_ms, slo);
        Self {
            version: VERSION,
            source,
            title,
            slo,
            summary,
            warm_up,
            gaps_ms,
            levels,
            highest_rate,
            cold_starts,
            layers,
            samples,
        }
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        text_file::read_json(path, "record", VERSION, MAX_BYTES)
    }

    /// The requests that succeeded, each with its time to first token, fastest first.
    pub(super) fn by_ttft(&self) -> Vec<(f64, &Sample)> {
        let mut all = Vec::from_iter(self.samples.iter().filter_map(|sample| Some((sample.good_ttft()?, sample))));
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all
    }
}

impl Sample {
    pub(crate) fn good_ttft(&self) -> Option<f64> {
        self.ttft_ms.filter(|_| self.error.is_none())
    }

    pub(super) fn tpot_ms(&self) -> Option<f64> {
        let ttft = self.good_ttft().filter(|_| self.output_tokens > 1)?;
        Some((self.total_ms - ttft) / (self.output_tokens - 1) as f64)
    }
}

impl Source {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Measured => "Measured",
            Self::Simulated => "Simulated from a measured profile",
            Self::Modelled => "Modelled from a GPU's public figures, not measured",
        }
    }
}
