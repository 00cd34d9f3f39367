//! The store itself.

mod entry;
mod fetch;
mod forms;
mod moves;
mod queries;
mod ranks;
mod session;
mod stats;
mod tiers;
mod write_down;

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    net::SocketAddr,
    num::NonZero,
    sync::Arc,
    thread,
    time::Duration,
};

use kvfabric::{Fabric, Options};
pub use stats::{MediumStats, Stats};
use tiers::Tiers;

use crate::{Error, Media, protocol::Welcome, shelf::UNIT, threads::Threads};

const SMALLEST_MEMORY: usize = 1 << 20;
const LARGEST_MEMORY: usize = 1 << 44;
/// A larger hand-off is no faster, and keeps more memory from other uses.
const LARGEST_HANDOFF: usize = 128 << 20;

/// A running store. It has threads of its own.
///
/// Dropping it stops it as a crash would. Call [`flush`](Self::flush) first to keep what is only in memory.
pub struct Server {
    // The threads stop first, since their tasks use the rest.
    _sessions: Threads,
    media: Threads,
    shared: Arc<Shared>,
    address: SocketAddr,
}

/// What every session needs.
struct Shared {
    fabric: Fabric,
    tiers: Arc<Tiers>,
    ranks: ranks::Ranks,
    welcome: Welcome,
}

impl Server {
    /// Opens the media, takes in what they hold, and listens. It blocks until then.
    ///
    /// The options must have an address to listen on. Their model does not count, since a store serves every model.
    pub fn start(media: Media, options: Options) -> Result<Self, Error> {
        if media.memory_bytes < SMALLEST_MEMORY {
            return Err(Error::Invalid("a store needs at least 1 MiB of memory, through which all blocks pass".into()));
        }
        if media.memory_bytes > LARGEST_MEMORY {
            return Err(Error::Invalid("a store can have at most 16 TiB of memory".into()));
        }
        let (fabric, guests) = Fabric::for_store(media.memory_bytes / UNIT * UNIT, options)?;
        let address = fabric.address();
        let address = address.ok_or(Error::Invalid("a store must listen; give its options an address".into()))?;
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let media_threads = Threads::start("store-media", (cores / 2).clamp(2, 16))?;
        let opening = Tiers::open(media, fabric.cache().clone(), media_threads.handle.clone());
        let tiers = wait(&media_threads, opening)?;

        let welcome = Welcome {
            id: tiers.id().unwrap_or_else(|| id_without_a_device(address)),
            capacity_bytes: tiers.capacity_bytes(),
            handoff_bytes: tiers.largest_entry().min(LARGEST_HANDOFF),
        };
        let shared = Arc::new(Shared { fabric, tiers, ranks: ranks::Ranks::default(), welcome });
        let sessions = Threads::start("store", (cores / 8).clamp(1, 4))?;
        sessions.handle.spawn(session::listen(shared.clone(), guests));
        Ok(Self { _sessions: sessions, media: media_threads, shared, address })
    }

    /// Where clients reach it, with the real port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What it holds, and what it has done since it started.
    pub fn stats(&self) -> Stats {
        self.shared.tiers.stats(self.shared.ranks.count())
    }

    /// Writes what is only in memory to its devices. It blocks for up to `within`, and says whether that was enough.
    pub fn flush(&self, within: Duration) -> bool {
        let tiers = self.shared.tiers.clone();
        wait(&self.media, async move { tokio::time::timeout(within, tiers.flush()).await.is_ok() })
    }
}

/// Blocks, also inside another runtime.
fn wait<T: Send + 'static>(threads: &Threads, work: impl Future<Output = T> + Send + 'static) -> T {
    let (done, outcome) = std::sync::mpsc::channel();
    threads.handle.spawn(async move { done.send(work.await).is_ok() });
    outcome.recv().expect("the threads run, and the work does not panic")
}

/// A store that comes back at the same place gets the same keys, and so takes none from the others.
fn id_without_a_device(address: SocketAddr) -> u128 {
    let mut hasher = DefaultHasher::new();
    (address, std::fs::read("/proc/sys/kernel/hostname").ok()).hash(&mut hasher);
    hasher.finish().into()
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
