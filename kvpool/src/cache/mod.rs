//! A model's whole cache: groups of pages, with planes of any shape in each layer.

mod grid;
mod group;
mod outline;
mod packed;
mod pairing;
mod placing;
mod state;
mod stripe;
mod track;

use std::{fmt, sync::Arc};

use group::View;
pub use group::{Group, Plane};
pub use outline::{GroupOutline, LayerOutline, Outline, PlaneOutline, Unit};
pub use packed::Packed;
pub use pairing::pair;
use parking_lot::{Mutex, MutexGuard};
pub use state::{State, Table, Tail};
pub use stripe::Stripe;
pub use track::{End, Role, Track};

use crate::{
    Device, Error, HostMemory, Memory, PageId, Pool, Segment, Usage,
    device::{DeviceMemory, Window},
    error::below,
    ledger::Ledger,
    placement::check_covered,
};

/// All that a model keeps for its requests on one rank. Clones share it, and its memory lives until the last clone and
/// the last [`State`] are dropped.
///
/// A [`Pool`] is the cache with one group, `kv`. Its layers are named by the model's numbers, and have the planes `k`
/// and `v`, or `latent`.
///
/// ```
/// use kvfabric_pool::{Cache, DType, Group, Plane};
///
/// let keys = Plane::new("k", DType::Bf16, 8, 384);
/// let values = Plane::new("v", DType::Bf16, 8, 256);
/// let cache = Cache::new(vec![
///     Group::paged("attention", 64, 16).with_layer("0", [keys, values]),
///     Group::slots("recurrent", 4).with_layer("1", [Plane::new("state", DType::F32, 32, 4096)]),
/// ])?;
/// let state = cache.try_reserve(100)?;
/// assert_eq!(state.tables()[0].pages.len(), 7);
/// assert_eq!(state.tables()[1].pages.len(), 1);
/// # Ok::<(), kvfabric_pool::Error>(())
/// ```
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    outline: Arc<Outline>,
    /// One for each plane.
    views: Vec<View>,
    storage: Storage,
}

enum Storage {
    Pool(Pool),
    Groups { window: Window, memory: Box<dyn Memory>, ledgers: Vec<Mutex<Ledger>> },
}

impl Cache {
    /// Allocates a zeroed cache in host memory.
    pub fn new(groups: Vec<Group>) -> Result<Self, Error> {
        Self::on_device(groups, Device::Host)
    }

    /// Like [`new`](Self::new), in the memory of `device`.
    pub fn on_device(groups: Vec<Group>, device: Device) -> Result<Self, Error> {
        let packing = placing::pack(&groups)?;
        let outline = Outline::new(&groups, &packing.views)?;
        let memory: Box<dyn Memory> = match device {
            Device::Host => Box::new(HostMemory::new(packing.bytes)?),
            Device::Cuda(ordinal) => Box::new(DeviceMemory::new(ordinal, packing.bytes)?),
        };
        let start = memory.segments()[0].address;
        let views = packing.views.into_iter().map(|view| View { address: start + view.address, ..view });
        Self::build(&groups, outline, views.collect(), memory)
    }

    /// Builds a cache over the caller's tensors. Every plane says [where it is](Plane::at), within `memory`.
    ///
    /// # Safety
    ///
    /// The planes of one group must not overlap. Groups may lie in the same memory, as they do in vLLM, but then no two
    /// pages that overlap may be claimed at once.
    pub unsafe fn place(groups: Vec<Group>, memory: impl Memory) -> Result<Self, Error> {
        let views = placing::views(&groups)?;
        let outline = Outline::new(&groups, &views)?;
        check_covered(&placing::segments(&groups, &views)?, &memory)?;
        Self::build(&groups, outline, views, Box::new(memory))
    }

    /// The memory that placed planes reach, for [`Borrowed::new`](crate::Borrowed::new).
    pub fn segments(groups: &[Group]) -> Result<Vec<Segment>, Error> {
        let views = placing::views(groups)?;
        Outline::new(groups, &views)?;
        placing::segments(groups, &views)
    }

    fn build(groups: &[Group], outline: Outline, views: Vec<View>, memory: Box<dyn Memory>) -> Result<Self, Error> {
        let ledgers = groups.iter().map(|group| Mutex::new(Ledger::new(group.pages))).collect();
        let storage = Storage::Groups { window: Window::open(&*memory)?, memory, ledgers };
        Ok(Self(Arc::new(Shared { outline: Arc::new(outline), views, storage })))
    }

    /// The pool that it was made from, if it was.
    pub fn pool(&self) -> Option<&Pool> {
        match &self.0.storage {
            Storage::Pool(pool) => Some(pool),
            Storage::Groups { .. } => None,
        }
    }

    /// The memory beneath the cache.
    pub fn memory(&self) -> &dyn Memory {
        match &self.0.storage {
            Storage::Pool(pool) => pool.memory(),
            Storage::Groups { memory, .. } => &**memory,
        }
    }

    /// The layers' names. Calls that take a layer mean its place in this list, which goes through the groups in order.
    pub fn layers(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.outline.layers.iter().map(|layer| layer.name.as_str())
    }

    /// Where a plane starts on the memory's device, and the strides in bytes of a page, a row and a head.
    pub fn address(&self, layer: usize, plane: &str) -> Result<(usize, [usize; 3]), Error> {
        let view = self.0.views[self.plane(layer, plane)?];
        Ok((view.address, [view.page, view.row, view.head]))
    }

    /// How each group's pages are used right now.
    pub fn usage(&self) -> Vec<Usage> {
        (0..self.0.outline.groups.len()).map(|group| self.ledger(group).usage()).collect()
    }

    /// Takes pages for `tokens` tokens in every group, or none at all.
    pub fn try_reserve(&self, tokens: usize) -> Result<State, Error> {
        let mut state = State::empty(self.clone());
        for (index, group) in self.0.outline.groups.iter().enumerate() {
            let mut pages = Vec::new();
            self.ledger(index).extend(&mut pages, group.pages_for(tokens))?;
            state.push(Table::new(pages, tokens), 0);
        }
        Ok(state)
    }

    /// Takes exactly these pages, for a caller that does its own allocation. There is a table for each group.
    ///
    /// Pages that lie wholly before a table's [`start`](Table::start) are read-only, and may be shared with other
    /// claims. All others must be unused. A slot is filled whole, whatever its table's start.
    pub fn claim(&self, mut tables: Vec<Table>) -> Result<State, Error> {
        for (table, group) in tables.iter_mut().zip(&self.0.outline.groups) {
            if group.block_tokens.is_none() {
                table.need_whole_slot().map_err(|error| error.in_group(&group.name))?;
            }
        }
        self.claim_from(tables, |table| table.start)
    }

    /// Like [`claim`](Self::claim), but all pages are read-only. It is for a sender whose own kernels write them.
    pub fn claim_to_send(&self, tables: Vec<Table>) -> Result<State, Error> {
        self.claim_from(tables, |table| table.tokens)
    }

    fn claim_from(&self, tables: Vec<Table>, first_written: impl Fn(&Table) -> usize) -> Result<State, Error> {
        let groups = &self.0.outline.groups;
        self.check_table_count(tables.len())?;
        let mut state = State::empty(self.clone());
        for (index, (mut table, group)) in tables.into_iter().zip(groups).enumerate() {
            let in_group = |error| self.in_group(index, error);
            table.fit(group, 0).map_err(in_group)?;
            let read_only = match group.block_tokens {
                _ if first_written(&table) == table.tokens => table.pages.len(),
                Some(block_tokens) => group.stripe.count(first_written(&table)) / block_tokens,
                None => 0,
            };
            self.ledger(index).claim(&table.pages, read_only).map_err(in_group)?;
            state.push(table, read_only);
        }
        Ok(state)
    }

    /// Whether both handles name the same cache.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.pool().zip(other.pool()).is_some_and(|(one, other)| one.is(other))
    }

    #[doc(hidden)]
    pub fn outline(&self) -> &Arc<Outline> {
        &self.0.outline
    }

    fn check_table_count(&self, tables: usize) -> Result<(), Error> {
        let groups = self.0.outline.groups.len();
        if tables != groups {
            return Err(Error::Description(format!(
                "there are {tables} page tables for {groups} groups; give one for each"
            )));
        }
        Ok(())
    }

    /// Says where an error lies, if there is more than one place.
    fn in_group(&self, group: usize, error: Error) -> Error {
        if self.pool().is_some() { error } else { error.in_group(&self.0.outline.groups[group].name) }
    }

    fn plane(&self, layer: usize, name: &str) -> Result<usize, Error> {
        let outline = &self.0.outline;
        below("layer", layer, outline.layers.len())?;
        let layer = &outline.layers[layer];
        let missing = || Error::Description(format!("layer {:?} has no plane {name:?}", layer.name));
        layer.planes.clone().find(|&plane| outline.planes[plane].name == name).ok_or_else(missing)
    }

    fn window(&self) -> &Window {
        match &self.0.storage {
            Storage::Pool(pool) => pool.window(),
            Storage::Groups { window, .. } => window,
        }
    }

    fn ledger(&self, group: usize) -> MutexGuard<'_, Ledger> {
        match &self.0.storage {
            Storage::Pool(pool) => pool.ledger(),
            Storage::Groups { ledgers, .. } => ledgers[group].lock(),
        }
    }

    /// Gives up one hold on `table`, and the right to write to `written`.
    fn release(&self, group: usize, table: &[PageId], written: &[PageId]) {
        match &self.0.storage {
            Storage::Pool(pool) => pool.release(table, written),
            Storage::Groups { ledgers, .. } => {
                let mut ledger = ledgers[group].lock();
                ledger.seal(written);
                ledger.release(table);
            }
        }
    }
}

impl From<Pool> for Cache {
    fn from(pool: Pool) -> Self {
        let groups = [placing::group_of(&pool)];
        let views = placing::views(&groups).expect("a pool has placed its planes");
        let outline = Outline::new(&groups, &views).expect("a layout's limits lie within a cache's");
        Self(Arc::new(Shared { outline: Arc::new(outline), views, storage: Storage::Pool(pool) }))
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.outline.groups.iter().map(|group| &group.name);
        f.debug_map().entries(names.zip(self.usage())).finish()
    }
}
