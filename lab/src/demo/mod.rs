//! One request through a prefill process and a decode process, with the time of each step.

mod cluster;
mod layer_times;
mod messages;
mod sampling;
mod worker;

pub use cluster::{Cluster, Trace};
pub use messages::{Prefill, Setup, Transfer};
pub use sampling::SamplingFlags;
pub use worker::work;
