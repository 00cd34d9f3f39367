//! How the requests of a run were served, as far as that decides what can be said of them.

use serde::{Deserialize, Serialize};

/// The default claims nothing, and is that of a record which does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Serving {
    /// What stood behind the router, unless that was our own workers.
    pub(crate) stack: Option<Stack>,
    /// The policy was `split`.
    pub(crate) always_splits: bool,
    /// KV left only when prefill had ended.
    pub(crate) sends_in_bulk: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stack {
    Vllm,
    Sglang,
}
