//! The size of a benchmark's hand-off.

use std::fmt;

use clap::ValueEnum;
use kvfabric::{DType, Layout};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, ValueEnum, Serialize, Deserialize)]
pub(super) enum Named {
    /// 2,048 tokens of Llama 3 8B: 256 MiB in pages of 32 KiB
    #[value(name = "llama8b-2k")]
    Llama8b,
    /// The same for one of 8 ranks of Llama 3 70B: 80 MiB in pages of 4 KiB
    #[value(name = "llama70b-tp8-2k")]
    Llama70bTp8,
    /// 16 tokens of Llama 3 8B: 2 MiB
    Tiny,
}

impl Named {
    pub(super) fn shape(self) -> Shape {
        let (layers, blocks, page_bytes) = match self {
            Self::Llama8b => (32, 128, 32 << 10),
            Self::Llama70bTp8 => (80, 128, 4 << 10),
            Self::Tiny => (32, 1, 32 << 10),
        };
        Shape { layers, blocks, page_bytes }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Shape {
    pub(super) layers: usize,
    pub(super) blocks: usize,
    pub(super) page_bytes: usize,
}

impl Shape {
    pub(super) fn bytes(self) -> usize {
        self.layers * self.blocks * 2 * self.page_bytes
    }

    /// K and V apart, in pages of 16 tokens where the size allows.
    pub(super) fn layout(self) -> Layout {
        let block_tokens = 1 << self.page_bytes.trailing_zeros().min(4);
        Layout::new(self.layers, 1, self.page_bytes / block_tokens, DType::Fp8).with_block_tokens(block_tokens)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} layers × {} blocks × 2 × {} bytes", self.layers, self.blocks, self.page_bytes)
    }
}
