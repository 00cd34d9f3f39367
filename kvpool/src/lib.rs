//! Paged KV-cache memory.
//!
//! A [`Layout`] says how K and V lie in a page. A [`Pool`] lends out [`Pages`], which return to it when dropped, and
//! remembers finished prompts in a prefix cache. [`map_runs`] turns one layout's pages into another's as byte runs.
//!
//! A model whose layers differ, or that keeps more than K and V, has a [`Cache`], which lends out a [`State`].
//!
//! ```
//! use kvfabric_pool::{DType, Layout, Pool};
//!
//! let pool = Pool::new(Layout::new(4, 2, 64, DType::Bf16), 32)?;
//! let prompt: Vec<u32> = (0..40).collect();
//! let mut pages = pool.try_reserve(prompt.len())?;
//! pages.publish(&prompt);
//! drop(pages);
//! assert_eq!(pool.try_reserve_with_prefix(&prompt, 40)?.cached(), 32);
//! # Ok::<(), kvfabric_pool::Error>(())
//! ```

mod cache;
mod device;
mod error;
mod format;
mod free_memory;
mod host;
mod layout;
mod ledger;
mod mapping;
mod marks;
mod memory;
mod pages;
mod placement;
mod pool;
mod prefix;

pub use cache::{Cache, Group, Plane, State, Stripe, Table};
#[doc(hidden)]
pub use cache::{End, GroupOutline, LayerOutline, Outline, Packed, PlaneOutline, Role, Track, Unit, pair};
pub use error::Error;
pub use format::Format;
pub use host::HostMemory;
pub use layout::{DType, Layout, Order, Part, Parts, Strides};
pub use mapping::{Run, Selection, Side, map_runs};
pub use memory::{Borrowed, Device, Memory, Segment};
pub use pages::{PageId, Pages, Pinned};
pub use placement::Placement;
pub use pool::{Pool, Usage};
pub use prefix::block_keys;
#[doc(hidden)]
pub use {
    cache::Tail,
    marks::{Marks, Readers},
};
