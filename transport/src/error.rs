use std::{io, net::SocketAddr, time::Duration};

/// Why a session or a lane could not be set up, or broke.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option has a value that cannot work.
    #[error("{0}")]
    Invalid(String),
    /// Another socket has the address.
    #[error("{0} is already in use; stop what listens there or choose another port")]
    AddressInUse(SocketAddr),
    /// Only loopback may be used without a key.
    #[error("{0} is not a loopback address, so it needs a cluster key; give both sides the same one")]
    KeyNeeded(SocketAddr),
    /// The two sides do not hold the same key.
    #[error("the peer at {0} has a different cluster key; give both sides the same one")]
    WrongKey(SocketAddr),
    /// Nothing that speaks our protocol answered.
    #[error(
        "no kvfabric peer answered at {0} within {1:?}; check the address, that its UDP port is open, and that the path's MTU is 1,248 or more"
    )]
    NoAnswer(SocketAddr, Duration),
    /// The two sides speak different protocols, or major versions of one.
    #[error("this side speaks {ours:?}, and the peer {theirs:?}; check the port, or upgrade the older side")]
    #[allow(missing_docs, reason = "the message documents its fields")]
    Incompatible { ours: String, theirs: String },
    /// The lane cannot be used here, or with this peer.
    #[error("{0}")]
    Unavailable(String),
    /// The peer sent something that the protocol does not allow.
    #[error("the peer broke the protocol: {0}")]
    Protocol(String),
    /// The connection is gone.
    #[error("{0}")]
    Closed(String),
    /// The operating system refused.
    #[error("{0}")]
    Io(String),
    /// The GPU is missing, is out of memory, or failed.
    #[error(transparent)]
    Cuda(#[from] kvfabric_cuda::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed("the peer closed the lane".into()),
            _ => Self::Io(error.to_string()),
        }
    }
}

impl Error {
    pub(crate) fn os(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}
