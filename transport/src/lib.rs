//! Moves bytes between the registered memory of two processes. It knows nothing of KV.
//!
//! Two processes meet in an authenticated session, over which a [`Transport`] opens a [`Lane`]. The lane's owner
//! queues [`Slice`]s on it, and tells it through a [`Port`] where each slice's bytes come from and go to.
//!
//! [`CudaIpc`], [`Shm`], [`Rdma`], [`Libfabric`], [`Tcp`], [`Quic`] and [`Ucx`] are built in. To add a lane, implement
//! [`Transport`] and [`Lane`], and run the suite in the `conformance` module, which the feature of that name turns on.

mod cards;
mod codec;
#[cfg(feature = "conformance")]
pub mod conformance;
mod copiers;
mod copy;
mod copy_choice;
mod cuda_ipc;
mod error;
mod fork;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod lane;
mod libfabric;
mod locked_memory;
mod memory_file;
mod payload;
mod per_process;
mod pieces;
mod quic;
mod rdma;
mod region;
mod room;
mod session;
mod setup;
mod shm;
mod staging;
mod stream;
mod tcp;
mod ucx;
mod workers;

pub use codec::{Codec, Float};
pub use cuda_ipc::CudaIpc;
pub use error::Error;
pub use lane::{BoxFuture, Capacity, Lane, Port, Reach, Slice, Tag, Transport};
pub use libfabric::Libfabric;
pub use payload::{Gate, Lease, Payload, Sink, Source, Span};
pub use quic::Quic;
pub use rdma::Rdma;
pub use region::Region;
pub use session::{Channel, Inbox, Key, Outbox, Role};
#[doc(hidden)]
pub use session::{Endpoint, Greeting, Session};
pub use setup::Setup;
pub use shm::Shm;
pub use tcp::Tcp;
pub use ucx::Ucx;
#[doc(hidden)]
pub use workers::work_until;
