use std::net::SocketAddr;

use crate::{HandoffId, pool, transport};

/// Why a fabric, a connection or a hand-off failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum Error {
    /// An option or an argument cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The pool refused, or the two sides' layouts do not fit together.
    #[error(transparent)]
    Pool(#[from] pool::Error),
    /// A session could not be set up.
    #[error(transparent)]
    Transport(#[from] transport::Error),
    /// The two sides run different models.
    #[error("the two sides differ in model ({ours:?} here, {theirs:?} there); give both the same model")]
    ModelMismatch { ours: String, theirs: String },
    /// No lane that both sides allow could be opened.
    #[error("no lane reaches the peer ({0})")]
    NoLane(String),
    /// The peer is gone. Connect again for a new one.
    #[error("the peer at {address} is gone: {cause}")]
    PeerLost { address: SocketAddr, cause: String },
    /// This side's deadline passed.
    #[error("hand-off {id} missed its deadline while it waited for {waiting_for}")]
    Deadline { id: HandoffId, waiting_for: &'static str },
    /// The sender gave the hand-off up.
    #[error("the sender ended hand-off {id}: {reason}")]
    Aborted { id: HandoffId, reason: String },
    /// The receiver gave the hand-off up.
    #[error("the receiver ended hand-off {id}: {reason}")]
    Declined { id: HandoffId, reason: String },
    /// The sending ranks do not add up to the receiver's share, or sent different things.
    #[error("the sending ranks do not fit together: {0}")]
    Ranks(String),
    /// Too many hand-offs are under way.
    #[error("{limit} hand-offs are under way already, which is the limit; wait until some have ended")]
    TooMany { limit: usize },
    /// The sender lacks positions that the receiver needs, or its slot belongs to another token count.
    #[error("hand-off {id} cannot be whole: {cause}")]
    Lacking { id: HandoffId, cause: String },
}
