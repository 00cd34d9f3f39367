//! How the benchmark's two sides keep in step: by hand-offs of no tokens, whose notes are the messages.

use std::time::{Duration, Instant};

use kvfabric::{HandoffId, Peer, Pool};
use pollster::block_on;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::bench::shape::Shape;
use crate::failure::Result;

pub(super) const WARM_UPS: usize = 2;

/// Each kind of hand-off counts its ids up from its own base.
#[derive(Clone, Copy)]
pub(super) enum Series {
    Messages,
    Timed,
    Background,
}

impl Series {
    pub(super) fn id(self, number: usize) -> HandoffId {
        HandoffId((self as u128) << 64 | number as u128)
    }

    /// A dead peer is noticed by its silence. These only rank the hand-offs, and end one over a hopeless link.
    pub(super) fn deadline(self) -> Instant {
        Instant::now() + Duration::from_secs(if matches!(self, Self::Timed) { 3600 } else { 86_400 })
    }
}

/// The sender's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Opening {
    pub(super) runs: usize,
}

/// What each side expects, exchanged so that both can name a difference.
pub(super) type Sizes = (Shape, usize);

/// The receiver's last message.
#[derive(Serialize, Deserialize)]
pub(super) struct Verdict {
    pub(super) verified: bool,
    /// The median, from the last layer's release until this side had its pages. It needs one clock, and so one host.
    pub(super) exposed_ms: Option<f64>,
    pub(super) cpu: Duration,
    pub(super) beyond_pools: Option<usize>,
}

pub(super) struct Talk<'a> {
    peer: &'a Peer,
    pool: &'a Pool,
    count: usize,
}

impl<'a> Talk<'a> {
    /// Checks that both sides were given the same sizes.
    pub(super) fn open(peer: &'a Peer, pool: &'a Pool, ours: Sizes) -> Result<Self> {
        let mut talk = Self { peer, pool, count: 0 };
        let theirs: Sizes = talk.exchange(&ours)?;
        if theirs == ours {
            return Ok(talk);
        }
        Err(crate::failure::Failure::input(match ours.0 == theirs.0 {
            true => "the two sides differ in --background; give both the same".into(),
            false => format!("the two sides differ in shape ({} here, {} there); give both the same", ours.0, theirs.0),
        }))
    }

    /// Sends a message and receives one, while the peer does the same.
    pub(super) fn exchange<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> Result<T> {
        let (id, deadline) = (Series::Messages.id(self.count), Series::Messages.deadline());
        self.count += 1;
        let theirs = self.peer.receive(id, self.pool.claim(&[], 0, 0)?, deadline);
        let ours = self.peer.send(id, &self.pool.claim(&[], 0, 0)?, deadline)?;
        block_on(ours.commit_with(serde_json::to_vec(message)?))?;
        Ok(serde_json::from_slice(&block_on(theirs)?.note)?)
    }
}
