//! Moves paged KV-cache blocks from LLM prefill workers to decode workers, each layer while the next is computed.
//!
//! A [`Fabric`] joins one [`Pool`] to its [`Peer`]s. Both sides of a hand-off name the same [`HandoffId`], in either
//! order. The sender releases layers through a [`Sending`] as it computes them, and then commits. The receiver gets its
//! pages back only when they are whole.
//!
//! ```
//! use std::time::{Duration, Instant};
//! use kvfabric::{DType, Fabric, HandoffId, Layout, Options, Pool};
//!
//! # #[tokio::main] async fn main() -> Result<(), kvfabric::Error> {
//! let layout = Layout::new(32, 8, 128, DType::Bf16);
//! let decode = Fabric::new(Pool::new(layout, 16)?, Options::new("my-model").with_listen(([127, 0, 0, 1], 0)))?;
//! let prefill = Fabric::new(Pool::new(layout, 16)?, Options::new("my-model"))?;
//! let to_decode = prefill.connect(decode.local_address().unwrap()).await?;
//! let to_prefill = decode.accept().await?;
//!
//! let (id, deadline) = (HandoffId(7), Instant::now() + Duration::from_secs(30));
//! let arriving = to_prefill.receive(id, decode.pool().try_reserve(100)?, deadline);
//!
//! let pages = prefill.pool().try_reserve(100)?;
//! let handoff = to_decode.send(id, &pages, deadline)?;
//! for layer in 0..layout.layers {
//!     // Write the layer's K and V into `pages` here.
//!     handoff.release(layer);
//! }
//! let report = handoff.commit().await?;
//!
//! assert_eq!(arriving.await?.pages.tokens(), 100);
//! assert_eq!(report.bytes, 100 * layout.token_bytes());
//! # Ok(()) }
//! ```
//!
//! A model with recurrent states, sliding windows or layers that differ describes them as a [`Cache`], and hands off a
//! request's whole [`State`] in the same way.
//!
//! A stack with a protocol of its own [registers](Fabric::register) memory and [writes](Peer::write) batches of ranges.
//!
//! A fabric runs on threads of its own. No call but the last drop blocks, and its futures work on any executor, or
//! through [`Completions`] with none.

mod batch;
mod coding;
mod completions;
mod driver;
mod error;
mod fabric;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handoff;
mod lending;
mod options;
mod peer;
mod protocol;
mod receiving;
mod region;
mod report;
mod sending;

pub use batch::{Fence, WriteRange};
pub use coding::Coding;
pub use completions::Completions;
pub use error::Error;
pub use fabric::Fabric;
pub use handoff::{HandoffId, Pending};
pub use kvfabric_pool::{self as pool, Cache, DType, Device, Group, Layout, Pages, Plane, Pool, State, Table};
pub use kvfabric_transport::{self as transport, Key};
#[doc(hidden)]
pub use lending::Lent;
pub use options::Options;
pub use peer::Peer;
pub use receiving::Received;
pub use region::Region;
pub use report::{Rail, Report, SliceTime};
pub use sending::Sending;

/// What it takes to [release a layer](Sending::release_at) when a CUDA stream has written it.
pub mod cuda {
    pub use kvfabric_cuda::{Counter, Error, Event, Gpu, Mark, Step, Stream};
}
