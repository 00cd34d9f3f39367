//! How a caller describes a cache: groups of layers, and each layer's planes.

use crate::{Format, Stripe};

/// Layers that share a page table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Group {
    pub(super) name: String,
    pub(super) pages: usize,
    /// None where a request has one page, its slot.
    pub(super) block_tokens: Option<usize>,
    pub(super) stripe: Stripe,
    pub(super) layers: Vec<(String, Vec<Plane>)>,
}

impl Group {
    /// A group whose pages each hold `block_tokens` tokens.
    pub fn paged(name: impl Into<String>, pages: usize, block_tokens: usize) -> Self {
        Self { block_tokens: Some(block_tokens), ..Self::slots(name, pages) }
    }

    /// A group in which a request has one page, however long it is: a recurrent state, or tensors beside the cache such
    /// as logits. A slot moves whole, and only between sides that agree on the token count that it belongs to.
    pub fn slots(name: impl Into<String>, slots: usize) -> Self {
        Self { name: name.into(), pages: slots, block_tokens: None, stripe: Stripe::WHOLE, layers: Vec::new() }
    }

    /// Adds a layer, whose planes are released together. Peers match layers by name, whatever group they keep them in.
    #[must_use]
    pub fn with_layer(mut self, name: impl Into<String>, planes: impl IntoIterator<Item = Plane>) -> Self {
        self.layers.push((name.into(), planes.into_iter().collect()));
        self
    }

    /// Says that this rank's pages hold only some of a sequence's positions.
    #[must_use]
    pub fn with_stripe(self, stripe: Stripe) -> Self {
        Self { stripe, ..self }
    }
}

/// One tensor of a layer, seen as `[page][row][head][bytes]`. Ranks share it by head.
///
/// | It holds | Say |
/// |---|---|
/// | A vector for each token, such as K, a latent or a scale | Nothing more: a page has a row for each token |
/// | A vector for every few tokens | [`with_rows`](Self::with_rows) |
/// | Bytes that make sense only as a whole page | [`opaque`](Self::opaque) |
/// | A request's state, in a group of [slots](Group::slots) | [`with_rows`](Self::with_rows), if it has several |
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plane {
    pub(super) name: String,
    pub(super) format: Format,
    pub(super) heads: usize,
    pub(super) head_bytes: usize,
    pub(super) first_head: usize,
    pub(super) replicas: usize,
    pub(super) rows: Option<usize>,
    pub(super) opaque: bool,
    pub(super) view: Option<View>,
}

/// Where a plane lies. A head's bytes start at `address + page * self.page + row * self.row + head * self.head`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct View {
    pub(super) address: usize,
    pub(super) page: usize,
    pub(super) row: usize,
    pub(super) head: usize,
}

impl Plane {
    /// A plane of which this rank holds `heads` heads, each with `head_bytes` contiguous bytes in a row.
    pub fn new(name: impl Into<String>, format: impl Into<Format>, heads: usize, head_bytes: usize) -> Self {
        Self {
            name: name.into(),
            format: format.into(),
            heads,
            head_bytes,
            first_head: 0,
            replicas: 1,
            rows: None,
            opaque: false,
            view: None,
        }
    }

    /// Sets the model's number for the first head held here.
    #[must_use]
    pub fn with_first_head(self, first_head: usize) -> Self {
        Self { first_head, ..self }
    }

    /// Says how many ranks of this worker hold these same heads, this one included.
    #[must_use]
    pub fn with_replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// Sets the rows of a page. The default is one for each token, or one in all for a slot or an opaque page.
    #[must_use]
    pub fn with_rows(self, rows: usize) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Moves pages only whole, so both sides need the same block size.
    #[must_use]
    pub fn opaque(self) -> Self {
        Self { opaque: true, ..self }
    }

    /// Says where the plane starts and, in bytes, the strides of a page, a row and a head. See
    /// [`Cache::place`](crate::Cache::place).
    #[must_use]
    pub fn at(self, address: usize, [page, row, head]: [usize; 3]) -> Self {
        Self { view: Some(View { address, page, row, head }), ..self }
    }

    pub(super) fn rows_in(&self, block_tokens: Option<usize>) -> usize {
        self.rows.or(block_tokens.filter(|_| !self.opaque)).unwrap_or(1)
    }
}
