//! One request's pages in every group of a cache.

use std::ops::Range;

use super::{Cache, GroupOutline, Unit};
use crate::{
    Error, PageId, Readers,
    error::{below, within},
};

/// Where a request lies in one group, and which of its positions take part in a hand-off.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Table {
    /// The pages from position 0, or the one slot.
    pub pages: Vec<PageId>,
    /// The length of the sequence. For a slot, the length that its contents belong to.
    pub tokens: usize,
    /// The positions before this one do not move: a receiver has them or needs none, and a sender lacks them.
    pub start: usize,
    /// What a receiver cannot do without. None for all from `start` on.
    pub needed: Option<Range<usize>>,
}

impl Table {
    /// A sequence of `tokens` tokens. Pages past its end are ignored.
    pub fn new(pages: impl Into<Vec<PageId>>, tokens: usize) -> Self {
        Self { pages: pages.into(), tokens, start: 0, needed: None }
    }

    /// Leaves out the positions before `start`, such as a cached prefix or what a sliding window has dropped.
    #[must_use]
    pub fn with_start(self, start: usize) -> Self {
        Self { start, ..self }
    }

    /// Lets a receive succeed if the sender has at least these positions. Its report says which came.
    #[must_use]
    pub fn with_needed(self, needed: Range<usize>) -> Self {
        Self { needed: Some(needed), ..self }
    }

    pub(super) fn need_whole_slot(&mut self) -> Result<(), Error> {
        if self.tokens == 0 && !self.pages.is_empty() {
            return Err(Error::Description("the slot has no token count; give the length that it belongs to".into()));
        }
        if self.start == self.tokens {
            self.start = 0;
        }
        self.needed = None;
        Ok(())
    }

    /// Checks the numbers, and drops the pages past the end. The first `skipped` pages are left out.
    pub(super) fn fit(&mut self, group: &GroupOutline, skipped: usize) -> Result<(), Error> {
        within("the token count", self.tokens, 0, u32::MAX as usize)?;
        let pages = skipped + self.pages.len();
        if group.block_tokens.is_none() && self.tokens > 0 && pages != 1 {
            return Err(Error::Description(format!("the table has {pages} slots; give one")));
        }
        if group.pages_for(self.tokens) > pages {
            let room = group.stripe.position(pages * group.block_tokens.unwrap_or(0));
            within("the token count for these pages", self.tokens, 0, room)?;
        }
        within("the cached token count", self.start, 0, self.tokens)?;
        if let Some(needed) = &self.needed {
            within("the first needed position", needed.start, self.start, self.tokens)?;
            within("the end of the needed positions", needed.end, needed.start, self.tokens)?;
        }
        self.pages.truncate(group.pages_for(self.tokens).saturating_sub(skipped));
        Ok(())
    }
}

/// The end of a table that has grown, so that growing costs no more than what is added.
#[derive(Debug)]
pub struct Tail {
    /// How many leading pages are left out.
    pub skipped: usize,
    /// The rest.
    pub table: Table,
}

impl Tail {
    /// The pages that follow `known`, unless it differs from that.
    fn beyond(&self, known: &[PageId]) -> Option<&[PageId]> {
        self.table.pages.strip_prefix(known.get(self.skipped..)?)
    }
}

/// One request's pages, with a [`Table`] for each group of a [`Cache`].
///
/// Dropping it returns each page to the cache, unless another request or a hand-off holds that page.
#[derive(Debug)]
pub struct State {
    cache: Cache,
    tables: Vec<Table>,
    /// For each table, how many leading pages are read-only.
    read_only: Vec<usize>,
    readers: Readers,
}

/// The rows of one unit of one plane.
struct Rows {
    first: usize,
    stride: usize,
    bytes: usize,
    head_bytes: usize,
    head_stride: usize,
    writable: bool,
    unit: Unit,
}

impl State {
    pub(crate) fn empty(cache: Cache) -> Self {
        Self { cache, tables: Vec::new(), read_only: Vec::new(), readers: Readers::default() }
    }

    /// Takes over a hold on the next group's pages.
    pub(crate) fn push(&mut self, table: Table, read_only: usize) {
        self.tables.push(table);
        self.read_only.push(read_only);
    }

    /// The cache that the pages belong to.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// A table for each group.
    pub fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// A second, read-only hold on the same pages.
    #[doc(hidden)]
    pub fn pin(&self) -> Self {
        let mut pinned = Self::empty(self.cache.clone());
        for (group, table) in self.tables.iter().enumerate() {
            self.cache.ledger(group).share(&table.pages);
            pinned.push(table.clone(), table.pages.len());
        }
        pinned
    }

    /// Lengthens a [pin](Self::pin), in every group or in none. With `are_held`, the caller holds the new pages.
    /// Otherwise they are claimed read-only.
    #[doc(hidden)]
    pub fn extend_pin(&mut self, mut tails: Vec<Tail>, are_held: bool) -> Result<(), Error> {
        self.cache.check_table_count(tails.len())?;
        let mut added = Self::empty(self.cache.clone());
        for (index, (tail, group)) in tails.iter_mut().zip(&self.cache.outline().groups).enumerate() {
            let in_group = |error| self.cache.in_group(index, error);
            tail.table.fit(group, tail.skipped).map_err(in_group)?;
            let pages = tail.beyond(&self.tables[index].pages).ok_or_else(|| {
                Error::Description("the pages do not start with the hand-off's own; only add to them".into())
            })?;
            if are_held {
                self.cache.ledger(index).share(pages);
            } else {
                self.cache.ledger(index).claim(pages, pages.len()).map_err(in_group)?;
            }
            added.push(Table::new(pages, tail.table.tokens).with_start(tail.table.start), pages.len());
        }
        for (index, more) in std::mem::take(&mut added.tables).into_iter().enumerate() {
            let table = &mut self.tables[index];
            table.pages.extend(more.pages);
            table.tokens = table.tokens.max(more.tokens);
            table.start = more.start;
            self.read_only[index] = table.pages.len();
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn readers(&self) -> &Readers {
        &self.readers
    }

    /// Checks that this alone holds the pages that a receive would fill, and may write them.
    #[doc(hidden)]
    pub fn check_unshared(&self) -> Result<(), Error> {
        for (index, (table, group)) in self.tables.iter().zip(&self.cache.outline().groups).enumerate() {
            let unit = group.block_tokens.map_or(Unit::Slot, Unit::Tokens);
            let filled = unit.covering(group.stripe, &(table.start..table.tokens));
            if !filled.is_empty() && filled.start < self.read_only[index] {
                return Err(Error::Description("the pages were claimed to send; claim them to be written".into()));
            } else if let Some(page) = self.cache.ledger(index).first_shared(&table.pages[filled]) {
                return Err(Error::PageInUse { page });
            }
        }
        Ok(())
    }

    /// Copies what a plane keeps for `token` into `bytes`: its row, or else its whole opaque page or slot, row after
    /// row. On a GPU this waits for its own copies, and for no other stream.
    pub fn read(&self, layer: usize, plane: &str, token: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let rows = self.locate(layer, plane, token, bytes.len())?;
        for (row, bytes) in bytes.chunks_mut(rows.bytes).enumerate() {
            let first = rows.first + row * rows.stride;
            // SAFETY: the row lies in a page that we hold, which no other holder may write.
            unsafe { self.cache.window().read(first, rows.head_bytes, rows.head_stride, bytes)? };
        }
        Ok(())
    }

    /// Fills what [`read`](Self::read) would read, unless that has been released to a hand-off which is under way.
    pub fn write(&mut self, layer: usize, plane: &str, token: usize, bytes: &[u8]) -> Result<(), Error> {
        let rows = self.locate(layer, plane, token, bytes.len())?;
        if !rows.writable {
            return Err(Error::Description(format!("token {token} lies in a page that was claimed read-only")));
        }
        self.readers.unless_released(layer, rows.unit, token, || {
            for (row, bytes) in bytes.chunks(rows.bytes).enumerate() {
                let first = rows.first + row * rows.stride;
                // SAFETY: the row lies in a page that we alone may write, and no lane reads it.
                unsafe { self.cache.window().write(first, rows.head_bytes, rows.head_stride, bytes)? };
            }
            Ok(())
        })
    }

    /// Checks every argument.
    fn locate(&self, layer: usize, plane: &str, token: usize, given: usize) -> Result<Rows, Error> {
        let number = self.cache.plane(layer, plane)?;
        let outline = self.cache.outline();
        let plane = &outline.planes[number];
        let view = self.cache.0.views[number];
        let index = outline.layers[layer].group;
        let group = &outline.groups[index];
        below("token", token, self.tables[index].tokens)?;
        if given != plane.unit_bytes() {
            return Err(Error::BufferSize { given, needed: plane.unit_bytes() });
        }
        let own = group.stripe.count(token);
        if group.stripe.position(own) != token {
            return Err(Error::Description(format!("token {token} lies in another rank's stripe")));
        }
        let place = group.place(plane.unit, own);
        Ok(Rows {
            first: view.address + self.tables[index].pages[place.page].index() * view.page + place.row * view.row,
            stride: view.row,
            bytes: given / plane.rows,
            head_bytes: plane.head_bytes,
            head_stride: view.head,
            writable: place.page >= self.read_only[index],
            unit: plane.unit,
        })
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for (group, (table, &read_only)) in self.tables.iter().zip(&self.read_only).enumerate() {
            self.cache.release(group, &table.pages, &table.pages[read_only..]);
        }
    }
}
