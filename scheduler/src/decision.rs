//! A decision, with all that it takes to explain it.

use std::fmt;

use crate::{Seconds, WorkerId};

/// Where a request runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each field is the worker of that role")]
pub enum Route {
    /// Its KV is handed off.
    Split { prefill: WorkerId, decode: WorkerId },
    /// A decode worker prefills it too, in chunks between its streams' tokens.
    Deflected { decode: WorkerId },
    /// A prefill worker decodes it too.
    Kept { prefill: WorkerId },
}

impl Route {
    /// The worker that prefills, and the one that decodes.
    pub fn workers(self) -> (WorkerId, WorkerId) {
        match self {
            Self::Split { prefill, decode } => (prefill, decode),
            Self::Deflected { decode: worker } | Self::Kept { prefill: worker } => (worker, worker),
        }
    }

    /// `split`, `deflected` or `kept`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Split { .. } => "split",
            Self::Deflected { .. } => "deflected",
            Self::Kept { .. } => "kept",
        }
    }
}

/// The time from a decision to the first token, in stages that do not overlap.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// Behind other prompts.
    pub prefill_queue: Seconds,
    /// Computing the tokens that are not cached.
    pub prefill: Seconds,
    /// The wait for pages and a place in the batch, as far as prefill does not hide it.
    pub reserve: Seconds,
    /// What is left of the transfer after those, the link's backlog included.
    pub transfer: Seconds,
}

impl Prediction {
    /// The sum of the stages.
    pub fn ttft(&self) -> Seconds {
        self.prefill_queue + self.prefill + self.reserve + self.transfer
    }
}

/// One way to serve a request.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// Where.
    pub route: Route,
    /// How soon.
    pub predicted: Prediction,
    /// The prompt tokens that the worker which prefills has cached.
    pub cached: usize,
    /// What would be handed off.
    pub bytes: usize,
    /// What `adaptive` takes the least of: the predicted time, what the route costs later requests, and small amounts
    /// that settle near ties.
    pub score: Seconds,
}

/// Where a request goes, and where else it could have gone.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Decision {
    /// What the policy took.
    pub chosen: Candidate,
    /// Best first: every candidate if there are at most 64, or else the best of each kind of route.
    pub candidates: Vec<Candidate>,
}

/// Why a request has no place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unplaced {
    /// No worker is ready, or no linked pair if the policy needs one.
    NoWorker,
    /// The prompt and the longest answer fit in no such worker's pool.
    TooLarge,
}

impl fmt::Display for Unplaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoWorker => "no worker, or no linked pair of them, is ready",
            Self::TooLarge => "the prompt and the answer fit in no worker's pool",
        })
    }
}

impl std::error::Error for Unplaced {}
