//! A rate beside its ceiling.

use serde::Serialize;

use crate::output;

/// Something that was timed, or that could not be.
#[derive(Default, Serialize)]
pub(super) struct Speed {
    pub(super) name: String,
    pub(super) gb_per_s: Option<f64>,
    pub(super) ceiling_gb_per_s: Option<f64>,
    /// How it ran, or why it did not.
    pub(super) reason: String,
}

impl Speed {
    pub(super) fn row(&self) -> String {
        let figure = |rate: Option<f64>| rate.map_or("-".into(), |rate| format!("{rate:.2}"));
        let reason = output::printable(&self.reason);
        format!("  {:<34}{:>8}{:>9}  {reason}\n", self.name, figure(self.gb_per_s), figure(self.ceiling_gb_per_s))
    }

    pub(super) fn share_of_ceiling(&self) -> Option<f64> {
        Some(self.gb_per_s? / self.ceiling_gb_per_s?)
    }
}
