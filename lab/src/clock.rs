//! Moments that the processes of one host can compare, which `Instant` does not allow.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp(Duration);

impl Stamp {
    pub fn now() -> Self {
        Self(read(ClockId::Monotonic))
    }

    pub fn of(past: Instant) -> Self {
        Self(Self::now().0.saturating_sub(past.elapsed()))
    }

    pub fn ms_since(self, earlier: Self) -> f64 {
        ms(self.0.saturating_sub(earlier.0))
    }
}

/// The CPU time that all threads of this process have used, in the kernel too.
pub fn cpu_time() -> Duration {
    read(ClockId::ProcessCPUTime)
}

pub fn ms(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e6
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}
