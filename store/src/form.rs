//! The shape of an entry: one rank's page of one group. It is stored, so its fields stay as they are.
//!
//! A rank reads the entries of its own form as they lie. Those of other ranks' forms are first put together.

use std::ops::Range;

use kvfabric::pool::{Packed, Unit};
use serde::{Deserialize, Serialize};

use crate::{Key, key::shorten};

/// What the index knows an entry by: a page's key, and its form.
pub(crate) type EntryId = u128;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Form {
    /// It is not stored, but follows from the rest.
    #[serde(skip)]
    pub(crate) digest: u128,
    pub(crate) bytes: usize,
    /// None for a slot.
    page_tokens: Option<usize>,
    /// The tokens of a turn, the ranks that take turns, and this one's number.
    stripe: [usize; 3],
    /// In the order of their names.
    planes: Vec<PlaneForm>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct PlaneForm {
    /// The layer's name, and its own.
    names: [String; 2],
    kind: Kind,
    heads: Range<usize>,
    offset: usize,
    row_stride: usize,
    head_stride: usize,
}

/// What two planes must share, for one's heads to serve the other.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Kind {
    format: String,
    /// What a row or an opaque page stands for. It is 0 for a slot.
    unit_tokens: usize,
    rows: usize,
    head_bytes: usize,
}

impl Form {
    pub(crate) fn of_group(packed: &Packed, group: usize) -> Self {
        let outline = &packed.outline;
        let page_tokens = outline.groups[group].block_tokens;
        let stripe = outline.groups[group].stripe;
        let mut planes = Vec::new();
        for layer in outline.layers.iter().filter(|layer| layer.group == group) {
            for number in layer.planes.clone() {
                let plane = &outline.planes[number];
                let kind = Kind {
                    format: plane.format.into(),
                    unit_tokens: if let Unit::Tokens(tokens) = plane.unit { tokens } else { 0 },
                    rows: plane.page_rows(page_tokens),
                    head_bytes: plane.head_bytes,
                };
                planes.push(PlaneForm {
                    names: [layer.name.clone(), plane.name.clone()],
                    kind,
                    heads: plane.heads.clone(),
                    offset: packed.offsets[number],
                    row_stride: plane.row_stride,
                    head_stride: plane.head_stride,
                });
            }
        }
        planes.sort_by(|a, b| a.names.cmp(&b.names));
        let stripe = [stripe.tokens, stripe.ranks, stripe.rank];
        Self { digest: 0, bytes: packed.page_bytes[group], page_tokens, stripe, planes }.with_digest()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector takes any length")
    }

    /// Bytes past its end are ignored.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok().map(Self::with_digest)
    }

    fn with_digest(self) -> Self {
        Self { digest: shorten(blake3::hash(&self.encode())), ..self }
    }

    pub(crate) fn id_of(&self, page: Key) -> EntryId {
        page.0 ^ self.digest
    }

    /// The positions that a page stands for, over all the ranks that take turns. A slot has none.
    pub(crate) fn span(&self) -> Option<usize> {
        Some(self.page_tokens? * self.stripe[1])
    }

    /// Whether an entry of the other form has some of what this one's has.
    pub(crate) fn is_related_to(&self, other: &Self) -> bool {
        self.planes.iter().any(|plane| self.counterpart(plane, other).is_some())
    }

    /// Whether entries of these forms have, between them, all that this one's has.
    pub(crate) fn is_covered_by(&self, others: &[&Self]) -> bool {
        self.planes.iter().all(|plane| {
            let mut shares = Vec::from_iter(others.iter().filter_map(|other| self.counterpart(plane, other)));
            shares.sort_by_key(|share| share.heads.start);
            let reach =
                |end: usize, share: &&PlaneForm| if share.heads.start <= end { end.max(share.heads.end) } else { end };
            shares.iter().fold(plane.heads.start, reach) >= plane.heads.end
        })
    }

    /// Copies into `entry` all that it shares with `source`, an entry of the form `other`.
    pub(crate) fn fill_from(&self, entry: &mut [u8], other: &Self, source: &[u8]) {
        for to in &self.planes {
            let Some(from) = self.counterpart(to, other) else { continue };
            let len = to.kind.head_bytes;
            for head in to.heads.start.max(from.heads.start)..to.heads.end.min(from.heads.end) {
                for row in 0..to.kind.rows {
                    entry[to.place(head, row)..][..len].copy_from_slice(&source[from.place(head, row)..][..len]);
                }
            }
        }
    }

    /// The other form's plane that has some of the heads of one of ours.
    fn counterpart<'a>(&self, ours: &PlaneForm, other: &'a Self) -> Option<&'a PlaneForm> {
        if self.page_tokens != other.page_tokens || self.stripe != other.stripe {
            return None;
        }
        let theirs = &other.planes[other.planes.binary_search_by(|plane| plane.names.cmp(&ours.names)).ok()?];
        let overlap = ours.heads.start < theirs.heads.end && theirs.heads.start < ours.heads.end;
        (overlap && ours.kind == theirs.kind).then_some(theirs)
    }
}

impl PlaneForm {
    fn place(&self, head: usize, row: usize) -> usize {
        self.offset + (head - self.heads.start) * self.head_stride + row * self.row_stride
    }
}
