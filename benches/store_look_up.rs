//! A look-up of 1,000 blocks among 10 million, and what their index takes.
//!
//! The blocks are put as any are. Their disk is a stand-in that keeps nothing, since a look-up never reads it.

use std::{
    fs, io,
    sync::Arc,
    time::{Duration, Instant},
};

use kvfabric::{DType, Fabric, Layout, Options, Pool};
use kvfabric_store::{Blocking, Client, ClientOptions, Key, Media, Scope, Server};
use pollster::block_on;

const BLOCKS: usize = 10_000_000;
const ASKED: usize = 1000;
const IN_A_PUT: usize = 10_000;
const RUNS: usize = 2000;
const PATIENCE: Duration = Duration::from_secs(600);

struct Void;

impl Blocking for Void {
    /// A device has a record for each 16 KiB.
    fn bytes(&self) -> u64 {
        (BLOCKS as u64 + 1000) * (16 << 10)
    }

    fn read(&self, _: u64, into: &mut [u8]) -> io::Result<()> {
        into.fill(0);
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

/// The store's own memory is shared, and so is not in this.
fn heap_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

fn keys(client: &Client, first: usize, count: usize) -> Vec<Key> {
    client.keys(&Scope::default(), (first..first + count).map(usize::to_le_bytes))
}

/// In microseconds.
fn time_look_up(client: &Client, count: usize) -> f64 {
    let keys = keys(client, fastrand::usize(..BLOCKS - count), count);
    let began = Instant::now();
    let found = block_on(client.look_up(&keys)).unwrap();
    let time = began.elapsed();
    assert_eq!(found.blocks(), count);
    time.as_secs_f64() * 1e6
}

fn main() {
    let pool = Pool::new(Layout::new(1, 1, 8, DType::Fp8), IN_A_PUT).unwrap();
    let fabric = Fabric::new(pool, Options::new("model")).unwrap();
    let before = heap_bytes();
    let media = Media::new(512 << 20).with_stand_in_for_disk(Arc::new(Void));
    let server = Server::start(media, Options::new("").with_listen(([127, 0, 0, 1], 0))).unwrap();
    let stores = ClientOptions::new(&server.address().to_string()).with_look_up_timeout(PATIENCE);
    let client = block_on(Client::connect(&fabric, stores)).unwrap();

    let pages = fabric.pool().try_reserve(IN_A_PUT * client.block_tokens()).unwrap();
    for first in (0..BLOCKS).step_by(IN_A_PUT) {
        block_on(client.put(&keys(&client, first, IN_A_PUT), &pages, Instant::now() + PATIENCE)).unwrap();
        assert!(server.flush(PATIENCE));
    }
    let [counted, resident] = [server.stats().index_bytes as usize, heap_bytes() - before].map(|bytes| bytes / BLOCKS);
    println!("Index      {counted} bytes a block by its own count, and {resident} by the process's resident heap");

    let (mut ones, mut thousands): (Vec<_>, Vec<_>) =
        (0..RUNS).map(|_| (time_look_up(&client, 1), time_look_up(&client, ASKED))).unzip();
    let [one, thousand] = [&mut ones, &mut thousands].map(|times| {
        times.sort_by(f64::total_cmp);
        times[RUNS / 2]
    });
    println!("Look-up    {thousand:.0} µs for {ASKED} blocks, {one:.0} µs for one: {:.0} µs more", thousand - one);
}
