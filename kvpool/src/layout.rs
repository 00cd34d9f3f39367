//! How K and V lie in memory.

use std::{fmt, ops::Range};

use crate::{
    Format,
    error::{Error, within},
};

/// The type of one element. The pool never interprets it; it only needs the size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// Brain floating point, 16 bits.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Any 8-bit format. [`Layout::with_format`] says which.
    Fp8,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::Fp8 => "fp8",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Where a layer keeps K and V.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Parts {
    /// `[2][pages][page]`: all K pages, then all V pages.
    Apart,
    /// `[pages][2][page]`: each K page beside its V page.
    Together,
    /// `[pages][page]`: one latent vector per token in place of K and V, as in multi-head latent attention (MLA).
    Latent,
    /// `[pages][page]`, where each head of each token has its V right after its K.
    Interleaved,
}

/// The order of elements inside a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// `[tokens][heads][head_dim]`, also known as NHD.
    TokenMajor,
    /// `[heads][tokens][head_dim]`, also known as HND.
    HeadMajor,
}

/// One of the vectors that a token keeps in each layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Part {
    /// The key, or the latent of a [`Parts::Latent`] layout.
    K,
    /// The value.
    V,
}

/// The shape of a KV cache. It is checked when a pool is built from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Layout {
    /// Transformer layers. One page id names a page in each of them.
    pub layers: usize,
    /// The model's number for the first layer held here. Above zero only for a later pipeline stage.
    pub first_layer: usize,
    /// KV heads held here.
    pub heads: usize,
    /// The model's number for the first head held here. Above zero only for a tensor-parallel rank.
    pub first_head: usize,
    /// Elements per head.
    pub head_dim: usize,
    /// The type of each element.
    pub dtype: DType,
    /// The exact format, where the type has several. If either side names none, the types alone must match.
    pub format: Option<Format>,
    /// Tokens per page.
    pub block_tokens: usize,
    /// Where K and V lie.
    pub parts: Parts,
    /// The order inside a page.
    pub order: Order,
}

/// Distances in bytes inside one layer. A head's vector starts at
/// `part * self.part + page * self.page + token_in_page * self.token + head * self.head`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Strides {
    /// From K to V.
    pub part: usize,
    /// From one page id to the next.
    pub page: usize,
    /// From one token of a page to the next.
    pub token: usize,
    /// From one head to the next.
    pub head: usize,
}

impl Layout {
    /// Token-major pages of 16 tokens, with K and V apart.
    pub const fn new(layers: usize, heads: usize, head_dim: usize, dtype: DType) -> Self {
        let (parts, order) = (Parts::Apart, Order::TokenMajor);
        Self {
            layers,
            first_layer: 0,
            heads,
            first_head: 0,
            head_dim,
            dtype,
            format: None,
            block_tokens: 16,
            parts,
            order,
        }
    }

    /// Pages of 16 tokens, each token one latent vector of `latent_dim` elements (MLA).
    pub const fn latent(layers: usize, latent_dim: usize, dtype: DType) -> Self {
        Self::new(layers, 1, latent_dim, dtype).with_parts(Parts::Latent)
    }

    /// Names the exact format, such as `float8_e4m3fn`, so that a peer with another is refused.
    #[must_use]
    pub const fn with_format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Sets the tokens per page.
    #[must_use]
    pub const fn with_block_tokens(self, block_tokens: usize) -> Self {
        Self { block_tokens, ..self }
    }

    /// Sets the model's number for the first head held here.
    #[must_use]
    pub const fn with_first_head(self, first_head: usize) -> Self {
        Self { first_head, ..self }
    }

    /// Sets the model's number for the first layer held here. Calls that take a layer still count from 0.
    #[must_use]
    pub const fn with_first_layer(self, first_layer: usize) -> Self {
        Self { first_layer, ..self }
    }

    /// Sets where K and V lie.
    #[must_use]
    pub const fn with_parts(self, parts: Parts) -> Self {
        Self { parts, ..self }
    }

    /// Sets the order inside a page.
    #[must_use]
    pub const fn with_order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Checks the limits, which keep every size in this crate far from overflow.
    pub fn validate(&self) -> Result<(), Error> {
        within("the layer count", self.layers, 1, 4096)?;
        within("the first layer", self.first_layer, 0, 1 << 16)?;
        within("the KV head count", self.heads, 1, 1024)?;
        within("the first head", self.first_head, 0, 1 << 16)?;
        within("the head size", self.head_dim, 1, 1 << 20)?;
        within("the block size", self.block_tokens, 1, 1 << 16)?;
        within("the size in bytes of one token's heads", self.heads * self.head_bytes(), 1, 1 << 20)
    }

    /// The heads that both layouts hold, or the field that keeps bytes from moving between them.
    pub fn shared_heads(&self, other: &Self) -> Result<Range<usize>, Error> {
        let kind = |layout: &Self| if layout.parts == Parts::Latent { "a latent" } else { "K and V" };
        same("layout", kind(self), kind(other))?;
        same("dtype", self.dtype, other.dtype)?;
        if let (Some(ours), Some(theirs)) = (self.format, other.format) {
            same("element format", ours, theirs)?;
        }
        same("head size", self.head_dim, other.head_dim)?;
        overlap("head range", self.head_range(), other.head_range())
    }

    /// The layers that both layouts hold, by the model's numbers, or an error if there are none.
    pub fn shared_layers(&self, other: &Self) -> Result<Range<usize>, Error> {
        overlap("layer range", self.layer_range(), other.layer_range())
    }

    /// The model's numbers for the layers held here.
    pub const fn layer_range(&self) -> Range<usize> {
        self.first_layer..self.first_layer + self.layers
    }

    /// The model's numbers for the heads held here.
    pub const fn head_range(&self) -> Range<usize> {
        self.first_head..self.first_head + self.heads
    }

    /// The vectors that a token keeps per layer: 2 for K and V, 1 for a latent.
    pub const fn part_count(&self) -> usize {
        if matches!(self.parts, Parts::Latent) { 1 } else { 2 }
    }

    /// The size of one head's vector.
    pub const fn head_bytes(&self) -> usize {
        self.head_dim * self.dtype.bytes()
    }

    /// The size of one K page, or one V page, of one layer.
    pub const fn page_bytes(&self) -> usize {
        self.block_tokens * self.heads * self.head_bytes()
    }

    /// The size of one token's KV over all layers.
    pub const fn token_bytes(&self) -> usize {
        self.layers * self.part_count() * self.heads * self.head_bytes()
    }

    /// The size of one layer in a pool of `pages` pages.
    pub const fn layer_bytes(&self, pages: usize) -> usize {
        pages.saturating_mul(self.part_count() * self.page_bytes())
    }

    /// The pages that `tokens` tokens take.
    pub const fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.block_tokens)
    }

    /// The distances inside a layer, for a pool of `pages` pages.
    pub const fn strides(&self, pages: usize) -> Strides {
        let (page_bytes, head_bytes) = (self.page_bytes(), self.head_bytes());
        let (part, page, cell) = match self.parts {
            Parts::Apart | Parts::Latent => (pages * page_bytes, page_bytes, head_bytes),
            Parts::Together => (page_bytes, 2 * page_bytes, head_bytes),
            Parts::Interleaved => (head_bytes, 2 * page_bytes, 2 * head_bytes),
        };
        let (token, head) = match self.order {
            Order::TokenMajor => (self.heads * cell, cell),
            Order::HeadMajor => (cell, self.block_tokens * cell),
        };
        Strides { part, page, token, head }
    }
}

pub(crate) fn same<T: PartialEq + ToString>(field: &'static str, ours: T, theirs: T) -> Result<(), Error> {
    if ours == theirs {
        return Ok(());
    }
    Err(Error::Mismatch { field, ours: ours.to_string(), theirs: theirs.to_string() })
}

fn overlap(field: &'static str, ours: Range<usize>, theirs: Range<usize>) -> Result<Range<usize>, Error> {
    match ours.start.max(theirs.start)..ours.end.min(theirs.end) {
        none if none.is_empty() => Err(Error::Disjoint { field, ours, theirs }),
        shared => Ok(shared),
    }
}
