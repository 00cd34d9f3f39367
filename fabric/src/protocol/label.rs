//! What a slice carries, and how that is written into its tag.

use std::ops::Range;

use super::Serial;
use crate::transport::Tag;

/// The same steps of some consecutive tracks. Between pools, those are the sender's layers and token positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) tracks: Range<usize>,
    pub(crate) steps: Range<usize>,
}

/// A slice names its place by position, so no page table ever crosses the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub(crate) serial: Serial,
    /// The sender's count of slices on this lane.
    pub(crate) number: u32,
    pub(crate) extent: Extent,
}

impl Label {
    /// Little-endian: serial (8 bytes), number (4), first and end track (2 each), first and end step (4 each).
    pub(crate) fn to_tag(&self) -> Tag {
        let Extent { tracks, steps } = &self.extent;
        let tracks = tracks.start as u32 | (tracks.end as u32) << 16;
        let (low, high) = (self.serial as u32, (self.serial >> 32) as u32);
        let words = [low, high, self.number, tracks, steps.start as u32, steps.end as u32].map(u32::to_le_bytes);
        std::array::from_fn(|at| words[at / 4][at % 4])
    }

    pub(crate) fn from_tag(tag: &Tag) -> Self {
        let word = |index: usize| u32::from_le_bytes(std::array::from_fn(|at| tag[4 * index + at]));
        let tracks = (word(3) & 0xFFFF) as usize..(word(3) >> 16) as usize;
        let extent = Extent { tracks, steps: word(4) as usize..word(5) as usize };
        Self { serial: u64::from(word(0)) | u64::from(word(1)) << 32, number: word(2), extent }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_tags_keep_their_bytes() {
        let label = Label { serial: 1 << 56 | 2, number: 3, extent: Extent { tracks: 4..261, steps: 6..1 << 24 } };
        let tag = [2, 0, 0, 0, 0, 0, 0, 1, 3, 0, 0, 0, 4, 0, 5, 1, 6, 0, 0, 0, 0, 0, 0, 1];
        assert_eq!((label.to_tag(), Label::from_tag(&tag)), (tag, label));
    }
}
