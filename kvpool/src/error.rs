use std::ops::Range;

use crate::PageId;

/// Why a pool, a layout or a mapping refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum Error {
    /// A layout, or a pool's size, is outside the limits.
    #[error("{field} is {value}, but must be between {min} and {max}")]
    OutOfLimits { field: &'static str, value: usize, min: usize, max: usize },
    /// Two layouts differ in a way that copying bytes cannot bridge.
    #[error("the two sides differ in {field} ({ours} here, {theirs} there); give both the same {field}")]
    Mismatch { field: &'static str, ours: String, theirs: String },
    /// Two ranks hold no head, or no layer, in common.
    #[error("the two sides share nothing of their {field} ({ours:?} here, {theirs:?} there); join ranks that overlap")]
    Disjoint { field: &'static str, ours: Range<usize>, theirs: Range<usize> },
    /// The request could not be served even by an empty pool.
    #[error("{tokens} tokens need {needed} pages, but the pool has only {total}; use a larger pool or fewer tokens")]
    TooLarge { tokens: usize, needed: usize, total: usize },
    /// Other requests hold too many pages, and did not give them back in time.
    #[error("the request needs {needed} pages, but only {available} are free; retry later or use a larger pool")]
    Exhausted { needed: usize, available: usize },
    /// A page id lies past the pool's end.
    #[error("page {page} is out of range: the pool has {total} pages")]
    PageOutOfRange { page: PageId, total: usize },
    /// A claimed page is being written by another holder, or would be written while another holder reads it.
    #[error("page {page} is still in use; list it only once, and only after its earlier holder or hand-off has ended")]
    PageInUse { page: PageId },
    /// A layer, head or token lies outside the pages.
    #[error("{what} {index} is out of range: there are {count}")]
    OutOfRange { what: &'static str, index: usize, count: usize },
    /// A cached prefix may be shared, so nothing writes to it.
    #[error("token {token} lies in the cached prefix of {cached} tokens, which is read-only")]
    ReadOnly { token: usize, cached: usize },
    /// A buffer does not have the size of one token's heads.
    #[error("the buffer has {given} bytes, but one token's heads take {needed}")]
    BufferSize { given: usize, needed: usize },
    /// The pool's memory could not be had, or does not fit the layout.
    #[error("{0}")]
    Memory(String),
    /// The GPU is missing, is out of memory, or failed.
    #[error(transparent)]
    Cuda(#[from] kvfabric_cuda::Error),
    /// Two caches have no layer in common, or no head or position of one.
    #[error("the two sides share nothing (layers from {ours:?} here, from {theirs:?} there); join ranks that overlap")]
    NothingShared { ours: String, theirs: String },
    /// A cache's description, or a call that refers to it, makes no sense.
    #[error("{0}")]
    Description(String),
    /// The cause lies in one group, layer or plane of a cache.
    #[error("in {place}, {cause}")]
    In { place: String, cause: Box<Error> },
    /// A lane may be reading what a write would change.
    #[error("token {token} of layer {layer} has been released to a hand-off, so it is read-only until that ends")]
    Released { layer: usize, token: usize },
}

impl Error {
    pub(crate) fn in_group(self, group: &str) -> Self {
        Self::In { place: format!("group {group:?}"), cause: Box::new(self) }
    }

    pub(crate) fn in_layer(self, layer: &str) -> Self {
        Self::In { place: format!("layer {layer:?}"), cause: Box::new(self) }
    }

    pub(crate) fn in_plane(self, layer: &str, plane: &str) -> Self {
        Self::In { place: format!("plane {plane:?} of layer {layer:?}"), cause: Box::new(self) }
    }
}

pub(crate) fn within(field: &'static str, value: usize, min: usize, max: usize) -> Result<(), Error> {
    if (min..=max).contains(&value) { Ok(()) } else { Err(Error::OutOfLimits { field, value, min, max }) }
}

pub(crate) fn below(what: &'static str, index: usize, count: usize) -> Result<(), Error> {
    if index < count { Ok(()) } else { Err(Error::OutOfRange { what, index, count }) }
}
