/// Why a store could not start, or why a client's call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option, an argument or a medium cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The fabric refused.
    #[error(transparent)]
    Fabric(#[from] kvfabric::Error),
    /// A block is in no store, or its store did not give or take it in time. Compute it, or go on without.
    #[error("{0}")]
    Miss(String),
}

impl Error {
    pub(crate) fn miss(cause: impl ToString) -> Self {
        Self::Miss(cause.to_string())
    }
}
