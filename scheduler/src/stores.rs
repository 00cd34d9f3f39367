//! What the workers' stores hold, as guessed from the prompts that were placed.

use std::{collections::HashSet, mem};

use serde::{Deserialize, Serialize};

use crate::Seconds;

/// A prompt is remembered by its last block, and by one in so many of the others.
const BLOCKS_FOR_A_KEY: usize = 16;
/// In one generation. Stores that hold more are taken to hold this.
const MOST_KEYS: usize = 1 << 20;

/// The stores from which a worker loads what its own cache lacks. All workers that have any are taken to share them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoreAccess {
    /// What they hold, together.
    pub tokens: usize,
    /// How long this worker takes to load a token.
    pub per_token: Seconds,
}

impl StoreAccess {
    /// Until a load has been measured, `per_token` is 0.
    pub fn new(tokens: usize, per_token: Seconds) -> Self {
        Self { tokens, per_token }
    }

    /// How many of these blocks a worker is spared, if the time to load them all is counted as computing some.
    pub(crate) fn spared(&self, blocks: usize, compute_per_token: Seconds) -> usize {
        let share = 1.0 - self.per_token / compute_per_token.max(f64::MIN_POSITIVE);
        (blocks as f64 * share.clamp(0.0, 1.0)) as usize
    }
}

/// Each generation has half of what the stores hold. Once the newer is full, the older is forgotten.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoredPrefixes {
    newer: HashSet<u64>,
    older: HashSet<u64>,
    /// The blocks that the newer stands for.
    blocks: usize,
}

impl StoredPrefixes {
    /// How many leading blocks the stores have.
    pub(crate) fn depth(&self, blocks: &[u64]) -> usize {
        if self.newer.is_empty() && self.older.is_empty() {
            return 0;
        }
        depth_by(blocks, |key| self.newer.contains(key) || self.older.contains(key))
    }

    pub(crate) fn add(&mut self, blocks: &[u64], capacity_blocks: usize) {
        if self.blocks >= capacity_blocks / 2 || self.newer.len() >= MOST_KEYS {
            self.older = mem::take(&mut self.newer);
            self.blocks = 0;
        }
        let blocks = &blocks[..blocks.len().min(capacity_blocks)];
        self.blocks += blocks.len() - depth_by(blocks, |key| self.newer.contains(key));
        self.newer.extend(blocks.chunks(BLOCKS_FOR_A_KEY).filter_map(<[u64]>::last));
    }
}

/// A key stands for its block and all before it. Past the first whole run with no key, there can be none.
fn depth_by(blocks: &[u64], is_known: impl Fn(&u64) -> bool) -> usize {
    let whole = blocks.chunks_exact(BLOCKS_FOR_A_KEY).take_while(|run| is_known(&run[BLOCKS_FOR_A_KEY - 1])).count();
    let start = whole * BLOCKS_FOR_A_KEY;
    let rest = &blocks[start..blocks.len().min(start + BLOCKS_FOR_A_KEY)];
    start + rest.iter().rposition(is_known).map_or(0, |last| last + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Load, Pace, Placer, Policy, Request, Role, Route, Slo, StepCost, WorkerId};

    fn prompt(name: u64, blocks: u64) -> Vec<u64> {
        (0..blocks).map(|block| name << 32 | block).collect()
    }

    #[test]
    fn a_later_turn_finds_the_earlier_one_until_the_stores_have_filled() {
        let mut stored = StoredPrefixes::default();
        stored.add(&prompt(0, 37), 400);
        assert_eq!([50, 36, 10].map(|blocks| stored.depth(&prompt(0, blocks))), [37, 32, 0]);
        (1..4).for_each(|name| stored.add(&prompt(name, 100), 400));
        assert_eq!(stored.depth(&prompt(0, 50)), 37);
        (4..6).for_each(|name| stored.add(&prompt(name, 100), 400));
        assert_eq!([0, 4].map(|name| stored.depth(&prompt(name, 100))), [0, 100]);
    }

    /// Worker 1 has the prompt in its own cache, and takes three times as long for a token. Only worker 2 has a store.
    #[test]
    fn a_worker_counts_what_it_can_load_for_the_time_that_it_saves() {
        let blocks = prompt(0, 100);
        let chosen = |per_token| {
            let load = |per_token| Load::idle(Pace::new(StepCost::new(0.0, 0.0, 0.0, per_token, 0.0), 8192), 4096);
            let mut placer = Placer::new(Policy::Local, 16, 1024);
            placer.join(WorkerId(2), Role::Decode, load(1e-3), 0.0);
            let mut with_store = load(1e-3);
            with_store.store = Some(StoreAccess::new(1 << 20, per_token));
            placer.report(WorkerId(2), with_store.clone(), 0, 0.0);
            let mut request = Request::new(1700, 1, Slo::CHAT, 0.0);
            request.blocks = &blocks;
            placer.place(&request, 0.0).unwrap();

            placer.report(WorkerId(2), with_store, 1, 0.0);
            placer.join(WorkerId(1), Role::Decode, load(3e-3), 0.0);
            blocks.iter().for_each(|&block| placer.cache(WorkerId(1), block, true));
            let chosen = placer.place(&request, 0.0).unwrap().chosen;
            (chosen.route, chosen.cached)
        };
        assert_eq!(chosen(0.0), (Route::Deflected { decode: WorkerId(2) }, 1600));
        assert_eq!(chosen(0.5e-3), (Route::Deflected { decode: WorkerId(1) }, 1600));
    }
}
