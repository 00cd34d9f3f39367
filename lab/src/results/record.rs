//! The record of a run. Within its version it may only gain fields that have a default.

use std::path::Path;

use kvfabric_scheduler::Slo;
use serde::{Deserialize, Serialize};

use super::{sample::Sample, serving::Serving, summary::Summary};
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
    #[serde(default)]
    pub(crate) serving: Serving,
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
    /// Of a simulation: what one token adds to the KV of the whole model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) token_bytes: Option<usize>,
    /// Of the cluster that `plan` chose: the plan's rows, each a name and its value.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) plan: Vec<(String, String)>,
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
        let summary = Summary::new(&samples, &gaps_ms, slo);
        Self {
            version: VERSION,
            source,
            title,
            serving: Serving::default(),
            slo,
            summary,
            warm_up: None,
            gaps_ms,
            levels: Vec::new(),
            highest_rate: None,
            cold_starts: Vec::new(),
            layers: None,
            samples,
            token_bytes: None,
            plan: Vec::new(),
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

impl Source {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Measured => "Measured",
            Self::Simulated => "Simulated from a measured profile",
            Self::Modelled => "Modelled from a GPU's public figures, not measured",
        }
    }
}
