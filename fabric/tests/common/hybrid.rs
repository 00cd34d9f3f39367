//! A model with a plane of every kind, on seeded workers that differ in all that they may.

use std::ops::Range;

use fastrand::Rng;
use kvfabric::{
    Cache, Coding, Fabric, Group, Plane, State, Table,
    pool::{Borrowed, PageId, Stripe},
};

use super::options;

const PAGES: usize = 40;
const SLOTS: usize = 3;
pub(crate) const OPAQUE_BLOCK: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cut {
    /// A row for so many tokens.
    Tokens(usize),
    /// So many rows that move only together.
    Page(usize),
    Slot(usize),
}

/// A plane of the whole model: its name, format, heads, bytes in a head, and cut.
pub(crate) type Kind = (&'static str, &'static str, usize, usize, Cut);

/// Each layer with its group.
pub(crate) const MODEL: [(usize, &[Kind]); 7] = [
    (0, &[("k", "bf16", 4, 24, Cut::Tokens(1)), ("v", "bf16", 4, 16, Cut::Tokens(1))]),
    (0, &[("k", "int8", 2, 8, Cut::Tokens(1)), ("scale", "f32", 2, 4, Cut::Tokens(1))]),
    (0, &[("latent", "bf16", 1, 72, Cut::Tokens(1)), ("index", "uint8", 1, 33, Cut::Tokens(4))]),
    (1, &[("packed", "nvfp4", 2, 50, Cut::Page(3))]),
    (2, &[("conv", "bf16", 64, 2, Cut::Slot(3)), ("state", "f32", 8, 128, Cut::Slot(1))]),
    (2, &[("conv", "bf16", 4096, 2, Cut::Slot(3))]),
    (2, &[("logits", "f32", 1, 600_000, Cut::Slot(1))]),
];

pub(crate) struct Rank {
    pub(crate) fabric: Fabric,
    /// The model's number for each of its layers.
    pub(crate) layers: Vec<usize>,
    tensor_rank: usize,
    tensor_size: usize,
    stripe: Stripe,
}

fn heads(total: usize, rank: usize, size: usize) -> Range<usize> {
    let first = rank * total / size;
    first..first + total.div_ceil(size)
}

fn rows(cut: Cut, block_tokens: usize) -> usize {
    match cut {
        Cut::Tokens(tokens) => block_tokens / tokens,
        Cut::Page(rows) | Cut::Slot(rows) => rows,
    }
}

/// All its ranks arrange their memory in the same way.
pub(crate) fn worker(random: &mut Rng, lane: &str) -> Vec<Rank> {
    let turns = 1 << random.usize(..3);
    let block_tokens = 4 * random.usize(1..5);
    worker_with_pages(random, lane, turns, block_tokens)
}

pub(crate) fn worker_with_pages(random: &mut Rng, lane: &str, turns: usize, block_tokens: usize) -> Vec<Rank> {
    let tensor_size: usize = 1 << random.usize(..3);
    let stages = random.usize(1..3);
    let seed = random.u64(..);
    let coding = if random.bool() { Coding::Lossless } else { Coding::Off };
    let mut ranks = Vec::new();
    for number in 0..tensor_size * stages * turns {
        let tensor_rank = number % tensor_size;
        let stripe = Stripe::new(OPAQUE_BLOCK, turns, number / tensor_size % turns);
        let stage = number / tensor_size / turns;
        let layers: Vec<_> = (0..MODEL.len()).filter(|layer| layer % stages == stage).collect();
        let mut groups = vec![
            Group::paged("attention", PAGES, block_tokens).with_stripe(stripe),
            Group::paged("packed", PAGES, OPAQUE_BLOCK).with_stripe(stripe),
            Group::slots("state", SLOTS),
        ];
        let mut memory = vec![0u8; 3 << 20];
        let mut address = memory.as_mut_ptr() as usize;
        for &layer in &layers {
            let (group, kinds) = MODEL[layer];
            let mut random = Rng::with_seed(seed ^ layer as u64);
            let woven = layer == 0 && random.bool();
            let head_major = random.bool();
            let mut planes = Vec::new();
            for (index, &(name, format, total, bytes, cut)) in kinds.iter().enumerate() {
                let heads = heads(total, tensor_rank, tensor_size);
                let rows = rows(cut, block_tokens);
                let cell = if woven { kinds[0].3 + kinds[1].3 } else { bytes };
                let page = rows * heads.len() * cell + 8;
                let strides = if head_major { [page, cell, rows * cell] } else { [page, heads.len() * cell, cell] };
                let plane = Plane::new(name, format.parse::<kvfabric::pool::Format>().unwrap(), heads.len(), bytes)
                    .with_first_head(heads.start)
                    .with_replicas(tensor_size.div_ceil(total) * if group == 2 { turns } else { 1 })
                    .with_rows(rows)
                    .at(address, strides);
                planes.push(if matches!(cut, Cut::Page(_)) { plane.opaque() } else { plane });
                address += if woven && index == 0 { bytes } else { page * if group == 2 { SLOTS } else { PAGES } };
            }
            if !woven && random.bool() {
                planes.reverse();
            }
            groups[group] = groups[group].clone().with_layer(layer.to_string(), planes);
        }
        // SAFETY: each plane has memory of its own, or its own bytes of every head.
        let cache = unsafe { Cache::place(groups, Borrowed::from_buffers(vec![memory])) }.unwrap();
        let fabric = Fabric::with_cache(cache, options(lane).with_coding(coding)).unwrap();
        ranks.push(Rank { fabric, layers, tensor_rank, tensor_size, stripe });
    }
    ranks
}

impl Rank {
    pub(crate) fn claim(&self, random: &mut Rng, tokens: usize, start: usize) -> State {
        let table = |count: usize| {
            let mut pages: Vec<_> = (0..count as u32).map(PageId).collect();
            random.shuffle(&mut pages);
            Table::new(pages, tokens).with_start(start)
        };
        let mut tables = [PAGES, PAGES, SLOTS].map(table);
        tables[2].pages.truncate(1);
        self.fabric.cache().claim(tables.into()).unwrap()
    }

    /// Calls `visit` with each unit that this rank keeps for these tokens, and the bytes that belong there.
    pub(crate) fn each_unit(&self, tokens: Range<usize>, mut visit: impl FnMut(usize, &str, usize, &[u8])) {
        for (layer, &number) in self.layers.iter().enumerate() {
            for (plane, &(name, _, total, head_bytes, cut)) in MODEL[number].1.iter().enumerate() {
                let heads = heads(total, self.tensor_rank, self.tensor_size);
                let (size, rows) = match cut {
                    Cut::Tokens(size) => (size, 1),
                    Cut::Page(rows) => (OPAQUE_BLOCK, rows),
                    Cut::Slot(rows) => (usize::MAX, rows),
                };
                let ours =
                    |token: &usize| size == usize::MAX || token / OPAQUE_BLOCK % self.stripe.ranks == self.stripe.rank;
                for token in tokens.clone().filter(ours).filter(|&token| token % size == 0 || token == tokens.start) {
                    let mut bytes = vec![0; rows * heads.len() * head_bytes];
                    for (cell, bytes) in bytes.chunks_mut(head_bytes).enumerate() {
                        let place = [number, plane, token / size, cell / heads.len(), heads.start + cell % heads.len()];
                        Rng::with_seed(place.iter().fold(0, |seed, &at| seed * 8191 + at as u64)).fill(bytes);
                    }
                    visit(layer, name, token, &bytes);
                }
            }
        }
    }
}
