//! Flags that several commands share.

use std::time::Duration;

pub mod config;
mod device;
mod engine;
mod lane;
mod remote;
mod slo;

pub use device::{Device, DeviceFlags, Side};
pub use engine::{DEFAULT_MODEL, EngineFlags, KvDtype};
pub use kvfabric_discovery::host;
pub use lane::{LaneFlags, lane_name};
pub use remote::{Addresses, KeyFlag, RemoteFlags, address, addresses};
pub use slo::SloFlags;

/// Parses a count of 1 to `MAX`.
pub fn count<const MAX: usize>(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|count| (1..=MAX).contains(count)).ok_or(format!("use a whole number from 1 to {MAX}"))
}

/// Parses a number from 0.0001 to `MAX`.
pub fn number<const MAX: u32>(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (1e-4..=f64::from(MAX)).contains(number));
    number.ok_or(format!("use a number from 0.0001 to {MAX}"))
}

/// Parses a size in bytes.
pub fn bytes(text: &str) -> Result<u64, &'static str> {
    parse_size::parse_size(text).map_err(|_| "use a size such as 512MiB, 64GiB or 2TB")
}

/// A choice as the command line spells it.
pub fn label(choice: impl clap::ValueEnum) -> String {
    choice.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}

/// Parses a time of 0.1 to `MAX` seconds.
pub fn seconds<const MAX: u32>(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=f64::from(MAX)).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(format!("use a number of seconds from 0.1 to {MAX}"))
}

pub fn name(text: &str) -> Result<String, &'static str> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    (plain && (1..=64).contains(&text.len())).then(|| text.into()).ok_or("use 1 to 64 letters, digits, '-', '_' or '.'")
}
