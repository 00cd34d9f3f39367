//! A store that workers share. It keeps the prompts that they compute, and gives back what their caches have lost.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use kvfabric_scheduler::{Seconds, Step, StoreAccess};

use crate::{flags::number, profile::Costs};

#[derive(Clone, Copy, clap::Args)]
pub(super) struct StoreFlags {
    /// Give the workers a shared KV store of this size
    #[arg(long, value_name = "GB", value_parser = number::<1_000_000_000>)]
    store_gb: Option<f64>,
    /// How fast the store is read, by all workers together
    #[arg(long, value_name = "X", default_value_t = 100.0, requires = "store_gb", value_parser = number::<1_000_000>)]
    store_gbps: f64,
}

/// The number that stands for a prompt's text so far, and the page's place in the prompt.
type Key = (u32, usize);

/// Writing to it takes no time, and it reads for one worker at a time.
pub(super) struct Store {
    page_tokens: usize,
    most_pages: usize,
    gbps: f64,
    busy_until: Seconds,
    /// When each page was last used, as a count of uses, and the same the other way round.
    last_use: HashMap<Key, u64>,
    by_use: BTreeMap<u64, Key>,
    uses: u64,
}

pub(super) struct Load {
    pub(super) tokens: Range<usize>,
    pub(super) ends: Seconds,
}

impl StoreFlags {
    /// One router's share of the store, if there is a store.
    pub(super) fn build(self, routers: usize, page_tokens: usize, token_bytes: usize) -> Option<Store> {
        let bytes = 1e9 * self.store_gb? / routers as f64;
        Some(Store {
            page_tokens,
            most_pages: (bytes / (page_tokens * token_bytes) as f64) as usize,
            gbps: self.store_gbps / routers as f64,
            busy_until: 0.0,
            last_use: HashMap::new(),
            by_use: BTreeMap::new(),
            uses: 0,
        })
    }

    /// For the end of a title.
    pub(super) fn describe(self) -> String {
        self.store_gb.map_or(String::new(), |gb| format!(", with a store of {gb} GB at {} Gb/s", self.store_gbps))
    }
}

impl Store {
    /// As the worker reports it to its router.
    pub(super) fn access(&self, worker: &Costs) -> StoreAccess {
        let per_token = (8 * worker.token_bytes) as f64 / 1e9 / self.gbps.min(worker.link_gbps);
        StoreAccess::new(self.most_pages * self.page_tokens, per_token)
    }

    /// Takes in a prompt's first pages, and drops those that have gone unused for longest.
    pub(super) fn keep(&mut self, pages: &[u32]) {
        // A prompt's end is of no use without its start, so it counts as older.
        for (place, &text) in pages.iter().enumerate().rev() {
            self.uses += 1;
            if let Some(earlier) = self.last_use.insert((text, place), self.uses) {
                self.by_use.remove(&earlier);
            }
            self.by_use.insert(self.uses, (text, place));
        }
        while self.by_use.len() > self.most_pages
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.last_use.remove(&oldest);
        }
    }

    /// Starts to read what follows the `cached` pages, if the worker would have that sooner than by computing it.
    pub(super) fn load(&mut self, pages: &[u32], cached: usize, worker: &Costs, now: Seconds) -> Option<Load> {
        let found = (cached..pages.len()).take_while(|&place| self.last_use.contains_key(&(pages[place], place)));
        let tokens = cached * self.page_tokens..(found.last()? + 1) * self.page_tokens;
        let gigabits = (8 * tokens.len() * worker.token_bytes) as f64 / 1e9;
        let starts = self.busy_until.max(now);
        let ends = starts + gigabits / self.gbps.min(worker.link_gbps) + worker.link_latency_s;

        // The rest of the prompt takes a step anyway.
        let cost = worker.pace().cost;
        let computing = cost.of(&Step::default().with_chunk(tokens.start, tokens.len())) - cost.fixed;
        if ends - now >= computing {
            return None;
        }
        self.busy_until = starts + gigabits / self.gbps;
        Some(Load { tokens, ends })
    }
}
