//! The handles that hold pages.

use std::fmt;

use crate::{Cache, Error, Part, Pool, Readers, Side, State, Table, Unit, error::below};

/// The number of a page in its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    /// The id as an index.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for PageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One sequence's pages, in token order from position 0.
///
/// Dropping it returns each page to the pool, unless another sequence shares the page or a [`Pinned`] holds it.
#[derive(Debug)]
pub struct Pages {
    pool: Pool,
    table: Vec<PageId>,
    tokens: usize,
    cached: usize,
    /// This many leading pages are read-only.
    shared: usize,
    readers: Readers,
}

impl Pages {
    pub(crate) fn new(pool: Pool, table: Vec<PageId>, tokens: usize, cached: usize, shared: usize) -> Self {
        Self { pool, table, tokens, cached, shared, readers: Readers::default() }
    }

    /// The pool that the pages belong to.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The page table.
    pub fn ids(&self) -> &[PageId] {
        &self.table
    }

    /// The length of the sequence.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// How many leading tokens are filled already and read-only, because the prefix cache may share them.
    pub fn cached(&self) -> usize {
        self.cached
    }

    /// These pages as one end of [`map_runs`](crate::map_runs).
    pub fn side(&self) -> Side<'_> {
        self.pool.side(&self.table)
    }

    /// Lengthens the sequence to `tokens` tokens, taking pages as needed. It does not wait, and on error nothing changes.
    pub fn grow(&mut self, tokens: usize) -> Result<(), Error> {
        if tokens <= self.tokens {
            return Ok(());
        }
        if self.tokens < self.shared * self.pool.layout().block_tokens {
            return Err(Error::PageInUse { page: self.table[self.shared - 1] });
        }
        let missing = self.pool.pages_needed(tokens)?.saturating_sub(self.table.len());
        self.pool.ledger().extend(&mut self.table, missing)?;
        self.tokens = tokens;
        Ok(())
    }

    /// Shortens the sequence to `tokens` tokens, but not into its cached prefix. It keeps its pages, to grow into.
    pub fn truncate(&mut self, tokens: usize) {
        self.tokens = tokens.clamp(self.cached, self.tokens);
    }

    /// Takes the pages from number `page` on away, as a sequence of their own. They must lie past the cached prefix.
    #[doc(hidden)]
    pub fn split_off(&mut self, page: usize) -> Self {
        assert!(page >= self.shared, "page {page} is read-only");
        let front_tokens = self.tokens.min(page * self.pool.layout().block_tokens);
        let back = Self::new(self.pool.clone(), self.table.split_off(page), self.tokens - front_tokens, 0, 0);
        self.tokens = front_tokens;
        back
    }

    /// Undoes [`split_off`](Self::split_off).
    #[doc(hidden)]
    pub fn append(&mut self, mut back: Self) {
        assert!(back.pool.is(&self.pool) && back.shared == 0, "they were not split off");
        self.tokens = self.table.len() * self.pool.layout().block_tokens + back.tokens;
        self.table.append(&mut back.table);
    }

    /// Offers the full pages that hold `token_ids`, the sequence's first tokens, to the prefix cache.
    ///
    /// Call it once their KV is written in every layer. They are read-only from then on.
    pub fn publish(&mut self, token_ids: &[u32]) {
        let hashes = self.pool.hashes(token_ids, self.tokens);
        let shared = self.shared.max(hashes.len());
        let mut ledger = self.pool.ledger();
        ledger.seal(&self.table[self.shared..shared]);
        ledger.publish(&self.table, &hashes);
        self.cached = self.cached.max(hashes.len() * self.pool.layout().block_tokens);
        self.shared = shared;
    }

    /// Keeps these pages from being reused or evicted until the result is dropped too.
    pub fn pin(&self) -> Pinned {
        self.pool.ledger().share(&self.table);
        Pinned { pool: self.pool.clone(), table: self.table.clone() }
    }

    /// Like [`pin`](Self::pin), as a state of `cache`. It gives none unless that was made from these pages' pool.
    #[doc(hidden)]
    pub fn pin_in(&self, cache: &Cache) -> Option<State> {
        cache.pool().filter(|pool| pool.is(&self.pool))?.ledger().share(&self.table);
        let mut state = State::empty(cache.clone());
        state.push(Table::new(self.table.clone(), self.tokens), self.table.len());
        Some(state)
    }

    #[doc(hidden)]
    pub fn readers(&self) -> &Readers {
        &self.readers
    }

    /// Checks that nothing else holds the pages past the cached prefix, so that filling them disturbs no reader.
    #[doc(hidden)]
    pub fn check_unshared(&self) -> Result<(), Error> {
        self.pool
            .ledger()
            .first_shared(&self.table[self.shared..])
            .map_or(Ok(()), |page| Err(Error::PageInUse { page }))
    }

    /// Copies one token's K or V, head after head, into `bytes`.
    ///
    /// On a GPU this waits for its own copy, which takes microseconds, and for no other stream.
    pub fn read(&self, layer: usize, part: Part, token: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let (first, pool) = (self.locate(layer, part, token, bytes.len())?, &self.pool);
        // SAFETY: the heads lie in one page that we hold, which no other holder may write.
        unsafe { pool.window().read(first, pool.layout().head_bytes(), pool.strides().head, bytes) }
    }

    /// Fills one token's K or V, head after head, from `bytes`. On a GPU it waits as [`read`](Self::read) does.
    ///
    /// It fails for a token that has been released to a hand-off which is still under way.
    pub fn write(&mut self, layer: usize, part: Part, token: usize, bytes: &[u8]) -> Result<(), Error> {
        if token < self.cached {
            return Err(Error::ReadOnly { token, cached: self.cached });
        }
        let (first, pool) = (self.locate(layer, part, token, bytes.len())?, &self.pool);
        // SAFETY: the heads lie in a page past the cached prefix, so we alone may write it, and no lane reads them.
        let write = || unsafe { pool.window().write(first, pool.layout().head_bytes(), pool.strides().head, bytes) };
        self.readers.unless_released(layer, Unit::Tokens(1), token, write)
    }

    /// The address of a token's first head, after checking every argument.
    fn locate(&self, layer: usize, part: Part, token: usize, given: usize) -> Result<usize, Error> {
        let (layout, strides) = (self.pool.layout(), self.pool.strides());
        below("layer", layer, layout.layers)?;
        below("part", part as usize, layout.part_count())?;
        below("token", token, self.tokens)?;
        let needed = layout.heads * layout.head_bytes();
        if given != needed {
            return Err(Error::BufferSize { given, needed });
        }
        let page = self.table[token / layout.block_tokens].index();
        let offset = part as usize * strides.part + page * strides.page + token % layout.block_tokens * strides.token;
        Ok(self.pool.address(layer, offset))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.pool.release(&self.table, &self.table[self.shared..]);
    }
}

/// A second hold on a sequence's pages, from [`Pages::pin`]. Dropping it lets them go.
#[derive(Debug)]
pub struct Pinned {
    pool: Pool,
    table: Vec<PageId>,
}

impl Pinned {
    /// These pages as one end of [`map_runs`](crate::map_runs).
    pub fn side(&self) -> Side<'_> {
        self.pool.side(&self.table)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.pool.release(&self.table, &[]);
    }
}
