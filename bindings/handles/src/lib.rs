//! What kvfabric's C and Python bindings share. It is no part of the public interface.
//!
//! Those languages have no ownership and no futures. So here a [`Config`] starts a [`Node`], whose calls give
//! [`Operation`]s to poll or wait for. Any thread may use a handle, and after a close or a fork it only gives errors.

mod address;
mod config;
mod counter;
mod failure;
mod formats;
mod memory;
mod node;
mod operation;
mod planes;
mod queue;
mod regions;
mod settings;
mod signal;
mod slot;
#[cfg(feature = "store")]
mod store;
mod tensors;

pub use config::Config;
pub use counter::{Counter, Step};
pub use failure::{Failure, Kind, Result};
pub use formats::{element_bytes, format};
pub use memory::Allocation;
pub use node::{Location, Node, Remote, To};
pub use operation::{Operation, Outcome};
pub use planes::{GroupTensors, PlaneTensor};
pub use queue::Queue;
pub use regions::{Extents, Fence, Region};
#[cfg(feature = "store")]
pub use store::{Answer, Store};
pub use tensors::Tensor;
