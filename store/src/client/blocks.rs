//! From a request's pages and its keys to the hand-offs that move them.

use std::{ops::Range, sync::Arc};

use kvfabric::{
    Cache, Pages, State, Table,
    pool::{GroupOutline, Marks, Outline, PageId},
};

use super::{check_count, link::Link, members::Stores};
use crate::{
    Error, Key,
    protocol::{MAX_KEYS, MAX_PAGES_IN_A_BLOCK},
    shelf::UNIT,
};

/// A request's pages: the [`Pages`] of a pool, or the [`State`] of a cache with groups.
pub trait Blocks: sealed::Sealed + Send + Sync + 'static {}

impl Blocks for Pages {}
impl Blocks for State {}

mod sealed {
    use super::*;

    pub trait Sealed {
        /// A second hold that only reads, if they belong to `cache`.
        fn pin_to_read(&self, cache: &Cache) -> Option<State>;
        /// Tells the handle to refuse writes where these marks do.
        fn add_reader(&self, marks: &Arc<Marks>);
        /// Where they may be filled, if they belong to `cache`.
        fn tables_to_fill(&self, cache: &Cache) -> Option<Result<Vec<Table>, kvfabric::pool::Error>>;
    }

    impl Sealed for Pages {
        fn pin_to_read(&self, cache: &Cache) -> Option<State> {
            self.pin_in(cache)
        }

        fn add_reader(&self, marks: &Arc<Marks>) {
            self.readers().add(marks);
        }

        fn tables_to_fill(&self, cache: &Cache) -> Option<Result<Vec<Table>, kvfabric::pool::Error>> {
            cache.pool().filter(|pool| pool.is(self.pool()))?;
            Some(self.check_unshared().map(|()| vec![Table::new(self.ids(), self.tokens()).with_start(self.cached())]))
        }
    }

    impl Sealed for State {
        fn pin_to_read(&self, cache: &Cache) -> Option<State> {
            self.cache().is(cache).then(|| self.pin())
        }

        fn add_reader(&self, marks: &Arc<Marks>) {
            self.readers().add(marks);
        }

        fn tables_to_fill(&self, cache: &Cache) -> Option<Result<Vec<Table>, kvfabric::pool::Error>> {
            self.cache().is(cache).then(|| self.check_unshared().map(|()| self.tables().to_vec()))
        }
    }
}

pub(super) fn foreign_pages() -> Error {
    Error::Invalid("the pages belong to another cache; take them from the one that the fabric started with".into())
}

/// The positions that a page stands for. A slot has none.
fn span(group: &GroupOutline) -> Option<usize> {
    Some(group.block_tokens? * group.stripe.ranks)
}

/// Checks a block size, or chooses the smallest.
pub(super) fn block_tokens(outline: &Outline, given: Option<usize>) -> Result<usize, Error> {
    let spans = Vec::from_iter(outline.groups.iter().filter_map(span));
    let largest = spans.iter().copied().max();
    let fits = |tokens: &usize| {
        *tokens > 0 && spans.iter().all(|&span| tokens.is_multiple_of(span) && tokens / span <= MAX_PAGES_IN_A_BLOCK)
    };
    let is_uneven = |group: &&GroupOutline| {
        group.stripe.ranks > 1 && group.block_tokens.is_some_and(|it| !it.is_multiple_of(group.stripe.tokens))
    };
    if let Some(group) = outline.groups.iter().find(is_uneven) {
        return Err(Error::Invalid(format!("a page of group {:?} is not whole turns of its stripe", group.name)));
    }
    let smallest = || (1..=MAX_PAGES_IN_A_BLOCK).filter_map(|times| Some(times * largest?)).find(fits);
    given.or_else(smallest).filter(fits).ok_or(Error::Invalid(format!(
        "a block must be 1 to {MAX_PAGES_IN_A_BLOCK} whole pages in each group, whose pages have {spans:?} tokens; give such a size"
    )))
}

/// Of a hand-off that moves these pages of one group, as if they were a sequence.
pub(crate) fn tables(outline: &Outline, group: usize, pages: Vec<PageId>) -> Vec<Table> {
    let mut tables = vec![Table::default(); outline.groups.len()];
    let tokens = pages.len() * span(&outline.groups[group]).unwrap_or(1);
    tables[group] = Table::new(pages, tokens);
    tables
}

#[derive(Clone, Copy)]
pub(super) struct Page {
    pub(super) block: usize,
    pub(super) group: usize,
    /// The block's, which decides the store.
    pub(super) block_key: Key,
    pub(super) key: Key,
    pub(super) id: PageId,
}

/// The pages that a call moves, in the order of their blocks.
pub(super) struct Selection {
    pub(super) pages: Vec<Page>,
    /// For each group.
    pub(super) page_bytes: Vec<usize>,
    is_slot: Vec<bool>,
}

/// One hand-off.
pub(super) struct Transfer {
    pub(super) group: usize,
    pub(super) keys: Vec<Key>,
    pub(super) pages: Vec<PageId>,
}

impl Selection {
    /// A page in which a table starts is filled whole, but is not saved.
    pub(super) fn new(
        outline: &Outline,
        tables: &[Table],
        keys: &[Key],
        block_tokens: usize,
        is_to_fill: bool,
    ) -> Result<Self, Error> {
        check_count(keys)?;
        let page_bytes = outline.packed().page_bytes;
        let mut pages = Vec::new();
        for (group, (table, shape)) in tables.iter().zip(&outline.groups).enumerate() {
            let page = |block: usize, number: usize, id: PageId| Page {
                block,
                group,
                block_key: keys[block],
                key: keys[block].page(number),
                id,
            };
            let blocks = table.tokens / block_tokens;
            match span(shape) {
                _ if table.start >= table.tokens || page_bytes[group] == 0 => {}
                Some(span) => {
                    let each = block_tokens / span;
                    let first = if is_to_fill { table.start / span } else { table.start.div_ceil(span) };
                    let numbers = first..blocks.min(keys.len()) * each;
                    pages.extend(numbers.map(|number| page(number / each, number % each, table.pages[number])));
                }
                None if table.tokens.is_multiple_of(block_tokens) && blocks <= keys.len() => {
                    pages.push(page(blocks - 1, 0, table.pages[0]));
                }
                None => {
                    return Err(Error::Invalid(format!(
                        "the slot of group {:?} belongs to {} tokens, which is not the end of a block of {block_tokens} that has a key",
                        shape.name, table.tokens
                    )));
                }
            }
        }
        pages.sort_by_key(|page| page.block);
        let is_slot = outline.groups.iter().map(|group| group.block_tokens.is_none()).collect();
        Ok(Self { pages, page_bytes, is_slot })
    }

    /// From the first block that has a page to the last.
    pub(super) fn blocks(&self) -> Range<usize> {
        self.pages.first().map_or(0, |page| page.block)..self.pages.last().map_or(0, |page| page.block + 1)
    }

    pub(super) fn has_slot(&self) -> bool {
        self.pages.iter().any(|page| self.is_slot[page.group])
    }

    /// The leading blocks that take no more than this in a store.
    pub(super) fn front(&self, mut room: u64) -> Range<usize> {
        let does_not_fit = |page: &&Page| {
            let left = room.checked_sub(self.page_bytes[page.group].next_multiple_of(UNIT) as u64);
            room = left.unwrap_or(0);
            left.is_none()
        };
        let blocks = self.blocks();
        blocks.start..self.pages.iter().find(does_not_fit).map_or(blocks.end, |page| page.block.max(blocks.start + 1))
    }

    pub(super) fn within(&self, blocks: &Range<usize>) -> &[Page] {
        let before = |block: usize| self.pages.partition_point(|page| page.block < block);
        &self.pages[before(blocks.start)..before(blocks.end)]
    }

    /// For each store, the hand-offs that move its share of these blocks, earliest first.
    pub(super) fn transfers<'a>(&self, blocks: &Range<usize>, stores: &'a Stores) -> Vec<(&'a Link, Vec<Transfer>)> {
        let mut all = Vec::from_iter(stores.0.iter().map(|link| (&**link, Vec::<Transfer>::new())));
        // For each store and group, the hand-off that still has room.
        let mut open = vec![vec![None; self.page_bytes.len()]; all.len()];
        for page in self.within(blocks) {
            let store = stores.home(page.block_key);
            let (link, transfers) = &mut all[store];
            let fitting = link.welcome.handoff_bytes / self.page_bytes[page.group].next_multiple_of(UNIT);
            let most = if self.is_slot[page.group] { 1 } else { fitting.clamp(1, MAX_KEYS) };
            let place = &mut open[store][page.group];
            let number = place.filter(|&number: &usize| transfers[number].keys.len() < most).unwrap_or(transfers.len());
            if number == transfers.len() {
                transfers.push(Transfer { group: page.group, keys: Vec::new(), pages: Vec::new() });
            }
            *place = Some(number);
            transfers[number].keys.push(page.key);
            transfers[number].pages.push(page.id);
        }
        all
    }
}
