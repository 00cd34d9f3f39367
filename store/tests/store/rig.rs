//! Stores and workers to test with.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use kvfabric::{Fabric, Pages, Pool};
use kvfabric_store::{Blocking, Client, ClientOptions, Error, Key, Media, MediumStats, Scope, Server};
use parking_lot::Mutex;

use crate::common::{LAYOUT, far, filled, holds, options};

pub(crate) const MIB: usize = 1 << 20;
/// Of a block of `LAYOUT`.
pub(crate) const BLOCK_BYTES: usize = 64 << 10;
pub(crate) const LONG: Duration = Duration::from_secs(60);

pub(crate) fn store(media: Media) -> Server {
    Server::start(media, options("auto")).unwrap()
}

pub(crate) fn medium(store: &Server, name: &str) -> MediumStats {
    store.stats().media.into_iter().find(|medium| medium.name == name).unwrap()
}

pub(crate) fn listing(stores: &[&Server]) -> ClientOptions {
    let addresses = Vec::from_iter(stores.iter().map(|store| store.address().to_string()));
    ClientOptions::new(&addresses.join(",")).with_look_up_timeout(LONG)
}

/// On the disk that the build is on, since `/tmp` may take no direct I/O.
pub(crate) fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub(crate) struct Worker {
    pub(crate) fabric: Fabric,
    pub(crate) client: Client,
}

impl Worker {
    pub(crate) async fn of(stores: &[&Server]) -> Self {
        Self::with(Fabric::new(Pool::new(LAYOUT, 256).unwrap(), options("tcp")).unwrap(), listing(stores)).await
    }

    pub(crate) async fn with(fabric: Fabric, stores: ClientOptions) -> Self {
        Self { client: Client::connect(&fabric, stores).await.unwrap(), fabric }
    }

    pub(crate) fn keys(&self, request: u64, blocks: usize) -> Vec<Key> {
        self.client.keys(&Scope::default(), (0..blocks).map(|block| format!("{request}/{block}")))
    }

    pub(crate) fn pages(&self, blocks: usize) -> Pages {
        self.fabric.pool().try_reserve(blocks * self.client.block_tokens()).unwrap()
    }

    /// Gives the bytes that it sent.
    pub(crate) async fn put(&self, request: u64, blocks: usize) -> usize {
        let pages = filled(self.pages(blocks), request);
        self.client.put(&self.keys(request, blocks), &pages, far()).await.unwrap().bytes
    }

    pub(crate) async fn found(&self, request: u64, blocks: usize) -> usize {
        self.client.look_up(&self.keys(request, blocks)).await.unwrap().blocks()
    }

    /// It panics on a wrong byte.
    pub(crate) async fn get(&self, request: u64, blocks: usize) -> Result<(), Error> {
        let loaded = self.client.get(&self.keys(request, blocks), self.pages(blocks), far()).await?;
        assert!(loaded.blocks == blocks && holds(&loaded.pages, request), "request {request} came back wrong");
        Ok(())
    }
}

/// A disk in memory, which can be made to fail or to hang.
pub(crate) struct Disk {
    pub(crate) bytes: Mutex<Vec<u8>>,
    pub(crate) is_full: AtomicBool,
    pub(crate) hangs: AtomicBool,
}

impl Disk {
    pub(crate) fn new(bytes: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { bytes: Mutex::new(bytes), is_full: false.into(), hangs: false.into() })
    }

    fn wait(&self) {
        while self.hangs.load(SeqCst) {
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn store(self: &Arc<Self>, memory_bytes: usize) -> Server {
        store(Media::new(memory_bytes).with_stand_in_for_disk(self.clone()))
    }
}

impl Blocking for Disk {
    fn bytes(&self) -> u64 {
        self.bytes.lock().len() as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.wait();
        into.copy_from_slice(&self.bytes.lock()[offset as usize..][..into.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.wait();
        if self.is_full.load(SeqCst) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.bytes.lock()[offset as usize..][..from.len()].copy_from_slice(from);
        Ok(())
    }
}
