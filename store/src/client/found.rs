//! What a look-up finds, and whether loading that beats computing it.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Shared, link::Link};
use crate::{
    Key,
    protocol::{Holdings, MAX_KEYS, Query, Reply, Request},
};

/// Which blocks the stores had for every rank, and how long they would have taken to load.
///
/// A block may be evicted before it is loaded, unless it is pinned.
#[derive(Clone, Debug, Default)]
pub struct Found {
    groups: Vec<Group>,
    /// What even an empty load would take, in seconds.
    wait: f32,
}

#[derive(Clone, Debug)]
struct Group {
    name: String,
    is_slot: bool,
    /// For each block, the seconds that it adds to a load. They are infinite if it is missing.
    times: Vec<f32>,
}

impl Found {
    /// The longest prefix whose whole state is there: every block of each group with pages, and each slot at its end.
    ///
    /// A sliding window needs less, which [`has`](Self::has) can tell.
    pub fn blocks(&self) -> usize {
        let unbroken = |group: &Group| match group.is_slot {
            true => group.times.len(),
            false => group.times.iter().take_while(|time| time.is_finite()).count(),
        };
        let longest = self.groups.iter().map(unbroken).min().unwrap_or(0);
        (1..=longest).rfind(|&end| self.groups.iter().all(|group| group.times[end - 1].is_finite())).unwrap_or(0)
    }

    /// Whether one group has a block. A group of slots has it if it has the state at that block's end.
    pub fn has(&self, group: &str, block: usize) -> bool {
        let group = self.groups.iter().find(|known| known.name == group);
        group.and_then(|group| group.times.get(block)).is_some_and(|time| time.is_finite())
    }

    /// The groups that the stores have told of. There are none if no store has answered.
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().map(|group| group.name.as_str())
    }

    /// How long it would take to load what is there of these blocks, by the measured rates of the links and the media.
    pub fn load_time(&self, blocks: Range<usize>) -> Duration {
        let pages: f32 = blocks.clone().map(|block| self.time_of(block, false)).sum();
        let slots = blocks.clone().last().map_or(0.0, |last| self.time_of(last, true));
        if blocks.is_empty() { Duration::ZERO } else { duration(self.wait + pages + slots) }
    }

    /// The blocks to load so that the [prefix](Self::blocks) is there soonest, if the first `cached` are there already.
    ///
    /// `compute` says how long blocks take to compute. Compute those before the range while it loads. It is empty if
    /// computing all is fastest, and starts at `cached` if loading all is.
    pub fn worth_loading(&self, cached: usize, compute: impl Fn(Range<usize>) -> Duration) -> Range<usize> {
        let end = self.blocks().max(cached);
        let mut best = (compute(cached..end), end);
        let mut load = self.wait + end.checked_sub(1).map_or(0.0, |last| self.time_of(last, true));
        for start in (cached..end).rev() {
            load += self.time_of(start, false);
            let front = if start > cached { compute(cached..start) } else { Duration::ZERO };
            best = best.min((front.max(duration(load)), start));
        }
        best.1..end
    }

    fn time_of(&self, block: usize, of_slots: bool) -> f32 {
        let groups = self.groups.iter().filter(|group| group.is_slot == of_slots);
        groups.filter_map(|group| group.times.get(block)).filter(|time| time.is_finite()).sum()
    }

    /// Takes in one store's answer for the blocks with these numbers. Its media work beside those of the other `stores`.
    fn add(&mut self, holdings: Holdings, numbers: &[usize], blocks: usize, stores: usize) {
        let mut slowest = 0;
        for told in holdings.groups {
            let place = self.groups.iter().position(|known| known.name == told.name).unwrap_or(self.groups.len());
            if place == self.groups.len() {
                self.groups.push(Group { name: told.name, is_slot: told.is_slot, times: vec![f32::INFINITY; blocks] });
            }
            for (&block, &tier) in numbers.iter().zip(&told.places) {
                if let Some(medium) = holdings.media.get(usize::from(tier)) {
                    let read_time = medium.per_byte * told.block_bytes as f32 / stores as f32;
                    self.groups[place].times[block] = told.link_time.max(read_time).min(f32::MAX);
                    slowest = slowest.max(usize::from(tier));
                }
            }
        }
        self.wait = self.wait.max(holdings.link_wait + holdings.media.get(slowest).map_or(0.0, |medium| medium.wait));
    }
}

fn duration(seconds: f32) -> Duration {
    Duration::try_from_secs_f32(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

/// Asks each store for its share of the keys. What one refuses, or does not answer in time, is missing.
pub(super) async fn ask(shared: Arc<Shared>, keys: Vec<Key>, request: impl Fn(Query) -> Request) -> Found {
    let stores = shared.members.up();
    let mut shares = vec![Vec::new(); stores.0.len()];
    for (number, &key) in keys.iter().enumerate().filter(|_| !stores.0.is_empty()) {
        shares[stores.home(key)].push(number);
    }
    let mut asked = Vec::new();
    for (link, share) in stores.0.iter().zip(&shares) {
        for numbers in share.chunks(MAX_KEYS) {
            let keys = numbers.iter().map(|&number| keys[number]).collect();
            let query = Query { ranks: shared.ranks.clone(), block_tokens: shared.block_tokens, keys };
            let patience = shared.look_up_within.saturating_mul(share.len().div_ceil(MAX_KEYS) as u32);
            asked.push(ask_one(link, request(query), numbers, patience));
        }
    }
    let mut found = Found::default();
    for (holdings, numbers) in join_all(asked).await.into_iter().flatten() {
        found.add(holdings, numbers, keys.len(), stores.0.len());
    }
    found
}

async fn ask_one<'a>(
    link: &Link,
    request: Request,
    numbers: &'a [usize],
    patience: Duration,
) -> Option<(Holdings, &'a [usize])> {
    let mut call = link.call(request).ok()?;
    match timeout(patience, call.reply()).await {
        Ok(Ok(Reply::Found(holdings))) => return Some((holdings, numbers)),
        Ok(_) => {}
        // Its answer clears this. That cannot come in between, since one thread does both.
        Err(_) => link.is_late.store(true, Relaxed),
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const GONE: f32 = f32::INFINITY;

    fn found(pages: &[f32], slots: Option<&[f32]>) -> Found {
        let group = |is_slot, times: &[f32]| Group { name: String::new(), is_slot, times: times.into() };
        Found { groups: [group(false, pages)].into_iter().chain(slots.map(|it| group(true, it))).collect(), wait: 0.0 }
    }

    #[test]
    fn the_prefix_ends_at_the_last_state_before_the_first_missing_page() {
        assert_eq!(found(&[1.0, 1.0, 1.0, GONE, 1.0], None).blocks(), 3);
        assert_eq!(found(&[1.0, 1.0, 1.0, GONE, 1.0], Some(&[GONE, 1.0, GONE, GONE, 1.0])).blocks(), 2);
        assert_eq!(Found::default().blocks(), 0);
    }

    #[test]
    fn the_split_between_computing_and_loading_follows_their_rates() {
        let compute = |blocks: Range<usize>| Duration::from_secs(blocks.len() as u64);
        let plan = |seconds: f32| found(&[seconds; 14], None).worth_loading(2, compute);
        assert_eq!([0.01, 0.5, 1.0, 3.0, 100.0].map(plan), [2..14, 6..14, 8..14, 11..14, 14..14]);
        assert_eq!(found(&[1.0], None).worth_loading(5, compute), 5..5);
    }
}
