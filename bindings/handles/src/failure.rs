use kvfabric::{Error, cuda, pool, transport};

/// The result of any call.
pub type Result<T> = std::result::Result<T, Failure>;

/// What a caller can tell failures apart by. Each is an exception in Python and a code in C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the bindings document them")]
pub enum Kind {
    Argument,
    Tensor,
    Page,
    Mismatch,
    Peer,
    Deadline,
    Cancelled,
    Resource,
    Closed,
    Miss,
}

/// A kind, and a sentence that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{1}")]
pub struct Failure(pub Kind, pub String);

impl Kind {
    /// A failure of this kind.
    pub fn because(self, cause: impl ToString) -> Failure {
        Failure(self, cause.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Pool(error) => return error.clone().into(),
            Error::Invalid(_) | Error::Transport(transport::Error::Invalid(_)) => Kind::Argument,
            Error::ModelMismatch { .. } | Error::Ranks(_) | Error::Lacking { .. } => Kind::Mismatch,
            Error::Deadline { .. } => Kind::Deadline,
            Error::Aborted { .. } | Error::Declined { .. } => Kind::Cancelled,
            Error::TooMany { .. } => Kind::Resource,
            _ => Kind::Peer,
        };
        kind.because(error)
    }
}

impl From<pool::Error> for Failure {
    fn from(error: pool::Error) -> Self {
        kind_of(&error).because(error)
    }
}

fn kind_of(error: &pool::Error) -> Kind {
    use pool::Error::*;
    match error {
        In { cause, .. } => kind_of(cause),
        Mismatch { .. } | Disjoint { .. } | NothingShared { .. } => Kind::Mismatch,
        PageOutOfRange { .. } | PageInUse { .. } => Kind::Page,
        Memory(_) | Cuda(_) => Kind::Resource,
        _ => Kind::Argument,
    }
}

impl From<cuda::Error> for Failure {
    fn from(error: cuda::Error) -> Self {
        Kind::Resource.because(error)
    }
}
