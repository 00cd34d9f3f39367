//! The pool: memory, its ledger, and the queue of requests that wait for pages.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    Device, Error, Layout, Memory, PageId, Pages, Placement, Segment, Side, Strides,
    device::{DeviceMemory, Window},
    error::within,
    host::HostMemory,
    ledger::Ledger,
    placement::check_covered,
    prefix::{BlockHash, block_hashes},
};

/// At most 2^26 pages and 2^48 bytes, the size of an address space.
pub(crate) fn max_pages(layout: &Layout) -> usize {
    ((1 << 48) / (layout.layers * layout.layer_bytes(1))).min(1 << 26)
}

/// The pools whose memory safe code could give to another pool as well.
static OVER_SHARED_MEMORY: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// How a pool's pages are used. The last three fields add up to the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// All pages.
    pub total: usize,
    /// Pages that a request or a hand-off holds.
    pub held: usize,
    /// Pages that only the prefix cache keeps. They are evicted when needed.
    pub cached: usize,
    /// Pages with nothing in them.
    pub free: usize,
}

/// A paged KV cache. Clones share it, and its memory lives until the last clone and the last page are dropped.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    layout: Layout,
    pages: usize,
    window: Window,
    memory: Box<dyn Memory>,
    strides: Strides,
    /// Where each layer's K and V start.
    starts: Vec<[usize; 2]>,
    /// What the pages reach of the memory.
    extent: Vec<Segment>,
    ledger: Mutex<Ledger>,
    /// Fair, so that a large request is not starved by a stream of small ones.
    queue: tokio::sync::Mutex<()>,
    released: Notify,
}

impl Pool {
    /// Allocates a pool of `pages` zeroed pages in host memory. Each page id names a page in every layer.
    pub fn new(layout: Layout, pages: usize) -> Result<Self, Error> {
        Self::on_device(layout, pages, Device::Host)
    }

    /// Like [`new`](Self::new), in the memory of `device`.
    pub fn on_device(layout: Layout, pages: usize, device: Device) -> Result<Self, Error> {
        check_size(&layout, pages)?;
        let bytes = layout.layers * layout.layer_bytes(pages);
        match device {
            Device::Host => Self::wrap(layout, pages, HostMemory::new(bytes)?),
            Device::Cuda(ordinal) => Self::wrap(layout, pages, DeviceMemory::new(ordinal, bytes)?),
        }
    }

    /// Builds a pool over existing memory, such as [`Borrowed`](crate::Borrowed).
    pub fn wrap(layout: Layout, pages: usize, memory: impl Memory) -> Result<Self, Error> {
        check_size(&layout, pages)?;
        let (segments, layer_bytes) = (memory.segments(), layout.layer_bytes(pages));
        if segments.len() != 1 && segments.len() != layout.layers {
            let (given, layers) = (segments.len(), layout.layers);
            return Err(Error::Memory(format!(
                "the memory has {given} segments; give one, or one per layer ({layers})"
            )));
        }
        let layers_each = layout.layers / segments.len();
        if let Some(short) = segments.iter().find(|segment| segment.len < layers_each * layer_bytes) {
            let (given, needed) = (short.len, layers_each * layer_bytes);
            return Err(Error::Memory(format!("a segment has {given} bytes, but {pages} pages need {needed}")));
        }
        let address = |layer: usize| segments[layer / layers_each].address + layer % layers_each * layer_bytes;
        let strides = layout.strides(pages);
        let starts = (0..layout.layers).map(address).map(|k| [k, k + strides.part]).collect();
        let extent = (0..layout.layers).map(|layer| Segment { address: address(layer), len: layer_bytes }).collect();
        Self::build(layout, pages, strides, starts, extent, memory)
    }

    /// Builds a pool over tensors of any strides, which must lie in `memory`.
    ///
    /// The strides decide the pool's [`order`](Layout::order), and its [`parts`](Layout::parts) unless it is a latent.
    pub fn place(layout: Layout, pages: usize, placement: Placement, memory: impl Memory) -> Result<Self, Error> {
        let geometry = placement.resolve(layout, pages)?;
        check_covered(&geometry.segments, &memory)?;
        Self::build(geometry.layout, pages, geometry.strides, placement.starts, geometry.segments, memory)
    }

    fn build(
        layout: Layout,
        pages: usize,
        strides: Strides,
        starts: Vec<[usize; 2]>,
        extent: Vec<Segment>,
        memory: impl Memory,
    ) -> Result<Self, Error> {
        let pool = Self(Arc::new(Shared {
            extent,
            layout,
            pages,
            strides,
            starts,
            window: Window::open(&memory)?,
            memory: Box::new(memory),
            ledger: Mutex::new(Ledger::new(pages)),
            queue: tokio::sync::Mutex::new(()),
            released: Notify::new(),
        }));
        if pool.memory().can_alias() { pool.without_alias() } else { Ok(pool) }
    }

    /// Two ledgers for the same bytes would let two holders write them at once.
    fn without_alias(self) -> Result<Self, Error> {
        let mut known = OVER_SHARED_MEMORY.lock();
        known.retain(|pool| pool.strong_count() > 0);
        let others: Vec<_> = known.iter().filter_map(Weak::upgrade).collect();
        let twin = others.iter().find(|other| other.overlaps(&self.0));
        if twin.is_none() {
            known.push(Arc::downgrade(&self.0));
        }
        // Dropping a pool runs its memory's code, which may build another.
        drop(known);
        match twin {
            None => Ok(self),
            Some(twin) if twin.lies_like(&self.0) => Ok(Self(twin.clone())),
            Some(_) => {
                Err(Error::Memory("another pool lies in this memory; drop that first, or place the two apart".into()))
            }
        }
    }

    /// The pool's layout.
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The number of pages.
    pub fn page_count(&self) -> usize {
        self.0.pages
    }

    /// The memory beneath the pool.
    pub fn memory(&self) -> &dyn Memory {
        &*self.0.memory
    }

    /// Where `layer` starts, on the memory's device. Kernels add [`strides`](Self::strides) to it.
    ///
    /// # Panics
    ///
    /// If the layout has no such layer.
    pub fn layer_address(&self, layer: usize) -> *mut u8 {
        self.0.starts[layer][0] as *mut u8
    }

    /// The address of an offset in `layer`, such as a [`Run`](crate::Run)'s. It holds even where V lies apart from K.
    ///
    /// # Panics
    ///
    /// If the layout has no such layer.
    pub fn address(&self, layer: usize, offset: usize) -> usize {
        let [k, v] = self.0.starts[layer];
        offset.checked_sub(self.0.strides.part).map_or(k + offset, |rest| v + rest)
    }

    /// The pages `table` of this pool as one end of [`map_runs`](crate::map_runs).
    pub fn side<'a>(&'a self, table: &'a [PageId]) -> Side<'a> {
        Side::new(self.layout(), self.page_count(), table).with_strides(self.strides())
    }

    /// The distances inside a layer. In a [placed](Self::place) pool, reach V through [`address`](Self::address).
    pub fn strides(&self) -> Strides {
        self.0.strides
    }

    /// How the pages are used right now.
    pub fn usage(&self) -> Usage {
        self.0.ledger.lock().usage()
    }

    /// The blocks that the prefix cache has gained (true) or lost since the last call, by their
    /// [`block_keys`](crate::block_keys). The first call gives all that it holds.
    pub fn cache_changes(&self) -> Vec<(u64, bool)> {
        self.ledger().cache_changes()
    }

    /// Takes pages for `tokens` tokens if there is room now, even ahead of requests that wait.
    pub fn try_reserve(&self, tokens: usize) -> Result<Pages, Error> {
        self.take(&[], tokens)
    }

    /// Like [`try_reserve`](Self::try_reserve), but starts with the cached pages that match the start of `prefix`.
    ///
    /// To be sure that the last token is left to compute, pass the prompt without it as the prefix.
    pub fn try_reserve_with_prefix(&self, prefix: &[u32], tokens: usize) -> Result<Pages, Error> {
        self.take(&self.hashes(prefix, tokens), tokens)
    }

    /// Takes pages for `tokens` tokens, waiting in turn until `deadline` if memory is short.
    ///
    /// It needs a tokio runtime with timers. Dropping the future gives up the place in the queue and holds no page.
    pub async fn reserve(&self, tokens: usize, deadline: Instant) -> Result<Pages, Error> {
        self.reserve_with_prefix(&[], tokens, deadline).await
    }

    /// Like [`reserve`](Self::reserve), but starts with the cached pages that match the start of `prefix`.
    pub async fn reserve_with_prefix(&self, prefix: &[u32], tokens: usize, deadline: Instant) -> Result<Pages, Error> {
        let needed = self.pages_needed(tokens)?;
        let hashes = self.hashes(prefix, tokens);
        let in_turn = async {
            let _turn = self.0.queue.lock().await;
            loop {
                let released = self.0.released.notified();
                match self.take(&hashes, tokens) {
                    Err(Error::Exhausted { .. }) => released.await,
                    other => return other,
                }
            }
        };
        let late = |_| Error::Exhausted { needed, available: self.0.pages - self.usage().held };
        tokio::time::timeout_at(deadline.into(), in_turn).await.map_err(late)?
    }

    /// Takes exactly the pages `ids`, for a caller that does its own allocation.
    ///
    /// They hold a sequence of `tokens` tokens, of which the first `cached` are filled already. Pages that lie wholly
    /// in that prefix are read-only and may be shared with other claims. All others must be unused.
    pub fn claim(&self, ids: &[PageId], tokens: usize, cached: usize) -> Result<Pages, Error> {
        let block_tokens = self.layout().block_tokens;
        within("the token count for these pages", tokens, 0, ids.len() * block_tokens)?;
        within("the cached token count", cached, 0, tokens)?;
        let shared = if cached == tokens { self.layout().pages_for(cached) } else { cached / block_tokens };
        self.0.ledger.lock().claim(ids, shared)?;
        Ok(Pages::new(self.clone(), ids.to_vec(), tokens, cached, shared))
    }

    /// Whether both handles name the same pool.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn window(&self) -> &Window {
        &self.0.window
    }

    pub(crate) fn ledger(&self) -> parking_lot::MutexGuard<'_, Ledger> {
        self.0.ledger.lock()
    }

    /// Gives up one hold on `table`, and the right to write to `written`.
    pub(crate) fn release(&self, table: &[PageId], written: &[PageId]) {
        let mut ledger = self.ledger();
        ledger.seal(written);
        ledger.release(table);
        drop(ledger);
        self.0.released.notify_waiters();
    }

    pub(crate) fn pages_needed(&self, tokens: usize) -> Result<usize, Error> {
        let (needed, total) = (self.layout().pages_for(tokens), self.0.pages);
        if needed > total { Err(Error::TooLarge { tokens, needed, total }) } else { Ok(needed) }
    }

    pub(crate) fn hashes(&self, prefix: &[u32], tokens: usize) -> Vec<BlockHash> {
        block_hashes(&prefix[..prefix.len().min(tokens)], self.layout().block_tokens)
    }

    fn take(&self, hashes: &[BlockHash], tokens: usize) -> Result<Pages, Error> {
        let (table, hits) = self.ledger().reserve(hashes, self.pages_needed(tokens)?)?;
        Ok(Pages::new(self.clone(), table, tokens, hits * self.layout().block_tokens, hits))
    }
}

impl Shared {
    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: &Segment, b: &Segment| a.address < b.address + b.len && b.address < a.address + a.len;
        self.memory.device() == other.memory.device()
            && self.extent.iter().any(|ours| other.extent.iter().any(|theirs| meet(ours, theirs)))
    }

    fn lies_like(&self, other: &Self) -> bool {
        (self.layout, self.pages, self.strides, &self.starts)
            == (other.layout, other.pages, other.strides, &other.starts)
    }
}

pub(crate) fn check_size(layout: &Layout, pages: usize) -> Result<(), Error> {
    layout.validate()?;
    within("the page count", pages, 1, max_pages(layout))
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("layout", self.layout()).field("usage", &self.usage()).finish()
    }
}
