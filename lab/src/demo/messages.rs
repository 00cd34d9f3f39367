//! What the demo and its workers say to each other.

use std::{net::SocketAddr, ops::Range, time::Duration};

use serde::{Deserialize, Serialize};

use super::sampling::SamplingFlags;
use crate::{
    clock::Stamp,
    flags::{EngineFlags, LaneFlags},
};

/// A worker's first order, along with its side.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub engine: EngineFlags,
    pub lane: LaneFlags,
    pub sampling: SamplingFlags,
    /// One worker does everything.
    pub local: bool,
    pub secret: Vec<u8>,
    pub max_tokens: usize,
    pub prompt_tokens: usize,
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Answered by `Connected`.
    Connect(SocketAddr),
    /// Reserve pages for a prompt of this many tokens, receive its KV, and decode.
    Decode { tokens: usize },
    /// Prefill this prompt and send its KV.
    Prefill { prompt: Vec<u32>, layerwise: bool },
    /// Prefill this prompt and decode.
    Local { prompt: Vec<u32> },
    /// Answered by `Digest`.
    Digest,
    /// Send the prompt's KV again, all at once. Answered by `Sent`.
    SendAgain,
    /// Receive it in place of the first copy. Answered by `Reserved`.
    ReceiveAgain,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// The worker is loaded and warm. Unless it works alone, it listens at this address.
    Ready(Option<SocketAddr>),
    Connected {
        lane: String,
        description: String,
    },
    Reserved {
        asked: Stamp,
        reserved: Stamp,
    },
    Prefilled(Prefill),
    Sent(Transfer),
    /// The decode worker has the prompt's KV, and has taken the request up.
    Decoding {
        arrived: Stamp,
        started: Stamp,
    },
    Token(u32),
    Finished,
    /// A hash of the prompt's KV in this worker's pages.
    Digest(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Prefill {
    pub started: Stamp,
    /// Each layer of each chunk, and when its KV was written.
    pub written: Vec<(usize, Stamp)>,
    pub ended: Stamp,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Transfer {
    pub bytes: usize,
    pub wire_bytes: usize,
    pub queued: Duration,
    pub wire: Duration,
    pub exposed: Duration,
    /// Each slice's layers, and its time in flight.
    pub slices: Vec<(Range<usize>, Range<Stamp>)>,
}
