//! A store that keeps KV-cache blocks after their worker has evicted them, and its client.
//!
//! A [`Server`] keeps blocks in memory, in CXL memory and on NVMe. A [`Client`] spreads them over any number of servers,
//! and moves them as hand-offs of its [`Fabric`](kvfabric::Fabric). The store is a cache: whatever it has lost, or does
//! not give in time, is a miss.
//!
//! ```
//! use std::time::{Duration, Instant};
//! use kvfabric::{DType, Fabric, Layout, Options, Pool};
//! use kvfabric_store::{Client, ClientOptions, Media, Scope, Server};
//!
//! # #[tokio::main] async fn main() -> Result<(), kvfabric_store::Error> {
//! let server = Server::start(Media::new(64 << 20), Options::new("").with_listen(([127, 0, 0, 1], 0)))?;
//!
//! let pool = Pool::new(Layout::new(4, 2, 64, DType::Bf16), 16).map_err(kvfabric::Error::from)?;
//! let fabric = Fabric::new(pool, Options::new("my-model"))?;
//! let client = Client::connect(&fabric, ClientOptions::new(&server.address().to_string())).await?;
//! let deadline = Instant::now() + Duration::from_secs(10);
//!
//! let prompt: Vec<u32> = (0..64).collect();
//! let keys = client.keys_of_tokens(&Scope::default().with_salt("tenant-7"), &prompt);
//! let computed = fabric.pool().try_reserve(64).map_err(kvfabric::Error::from)?;
//! client.put(&keys, &computed, deadline).await?;
//!
//! assert_eq!(client.look_up(&keys).await?.blocks(), 4);
//! let pages = fabric.pool().try_reserve(64).map_err(kvfabric::Error::from)?;
//! let loaded = client.get(&keys, pages, deadline).await?;
//! assert_eq!(loaded.blocks, 4);
//! # Ok(()) }
//! ```

mod client;
mod error;
mod form;
mod key;
mod media;
mod protocol;
mod server;
mod shelf;
mod threads;

pub use client::{Blocks, Client, ClientOptions, Found, Loaded, Saved, StoreAddress, StoreStatus, Task};
pub use error::Error;
pub use key::{Key, Scope};
#[doc(hidden)]
pub use media::Blocking;
pub use media::Media;
pub use server::{MediumStats, Server, Stats};

/// The UDP port of a store whose address names none.
pub const DEFAULT_PORT: u16 = 7800;
