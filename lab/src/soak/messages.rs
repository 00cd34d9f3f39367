//! What the soak and its workers say to each other.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{census::Census, contents::Model};
use crate::flags::DeviceFlags;

/// What all the workers of a round have in common.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setting {
    pub lane: String,
    pub device: DeviceFlags,
    pub model: Model,
    /// The unit of every time-out and fault.
    pub beat: Duration,
}

/// A worker's first order.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) setting: Setting,
    pub(super) place: usize,
    pub(super) secret: Vec<u8>,
    /// Where the worker at each place listens.
    pub(super) addresses: Vec<SocketAddr>,
    /// The places that it dials, and the way to each.
    pub(super) dials: Vec<(usize, SocketAddr)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Handoff(Half),
    /// Take all the pool's pages for this long.
    Hog(Duration),
    /// Add a cache, use it for this long, and then close or only drop it.
    AddCache {
        lasts: Duration,
        closes: bool,
    },
    Count,
}

/// One side's part in a hand-off.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Half {
    pub(super) id: u64,
    pub(super) sends: bool,
    /// The other side's place.
    pub(super) with: usize,
    pub(super) tokens: usize,
    pub(super) within: Duration,
    pub(super) cancel_after: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Listening,
    CacheWent,
    Ended { place: usize, id: u64, outcome: Outcome },
    Counted { place: usize, census: Census },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outcome {
    Whole,
    /// This side or the other gave it up.
    GivenUp,
    PoolFull,
    Deadline,
    PeerLost,
    Killed,
}
