//! The client's choice between loading and computing, beside each of them alone, on links and disks of any speed.
//!
//! Computing is a sleep, as it is for a host whose GPU does it. The disk is a stand-in that sleeps too.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use kvfabric::{Coding, DType, Fabric, Layout, Options, Pool};
use kvfabric_store::{Blocking, Client, ClientOptions, Key, Media, Scope, Server};
use parking_lot::Mutex;
use pollster::block_on;

/// 256 KiB a block.
const LAYOUT: Layout = Layout::new(16, 4, 64, DType::Bf16);
const BLOCKS: usize = 128;
const BYTES: usize = BLOCKS * (256 << 10);
const COMPUTE_A_BLOCK: Duration = Duration::from_millis(8);
const REQUESTS: usize = 6;
const PATIENCE: Duration = Duration::from_secs(600);

struct SlowDisk {
    bytes: Mutex<Vec<u8>>,
    /// 0 for no limit.
    bytes_a_second: AtomicU64,
}

impl Blocking for SlowDisk {
    fn bytes(&self) -> u64 {
        self.bytes.lock().len() as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let bytes = self.bytes.lock();
        if let rate @ 1.. = self.bytes_a_second.load(Relaxed) {
            thread::sleep(Duration::from_secs_f64(into.len() as f64 / rate as f64));
        }
        into.copy_from_slice(&bytes[offset as usize..][..into.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.bytes.lock()[offset as usize..][..from.len()].copy_from_slice(from);
        Ok(())
    }
}

struct Worker {
    pool: Pool,
    client: Client,
    server: Server,
}

fn compute_time(blocks: Range<usize>) -> Duration {
    COMPUTE_A_BLOCK * blocks.len() as u32
}

impl Worker {
    /// With a store that has nothing in memory, and has measured nothing.
    fn start(disk: &Arc<SlowDisk>, link_gbps: Option<f64>) -> Self {
        let options = Options::new("model").with_lane("tcp").with_coding(Coding::Off);
        let media = Media::new(1 << 30).with_stand_in_for_disk(disk.clone());
        let server = Server::start(media, options.clone().with_listen(([127, 0, 0, 1], 0)).with_link_gbps(link_gbps));
        let server = server.unwrap();
        let fabric = Fabric::new(Pool::new(LAYOUT, BLOCKS).unwrap(), options).unwrap();
        let client = block_on(Client::connect(&fabric, ClientOptions::new(&server.address().to_string()))).unwrap();
        Self { pool: fabric.pool().clone(), client, server }
    }

    fn keys(&self, request: usize) -> Vec<Key> {
        self.client.keys(&Scope::default(), (0..BLOCKS).map(|block| format!("{request}/{block}")))
    }

    fn pages(&self, blocks: usize) -> kvfabric::Pages {
        self.pool.try_reserve(blocks * LAYOUT.block_tokens).unwrap()
    }

    fn only_load(&self, request: usize, blocks: usize) {
        block_on(self.client.get(&self.keys(request), self.pages(blocks), Instant::now() + PATIENCE)).unwrap();
    }

    /// Computes the front while the back loads, and then what has not come.
    fn choose(&self, request: usize) {
        let keys = self.keys(request);
        let back = block_on(self.client.look_up(&keys)).unwrap().worth_loading(0, compute_time);
        let loading = self.client.load(&keys[back.clone()], self.pages(back.len()), compute_time(back.clone()));
        thread::sleep(compute_time(0..back.start));
        thread::sleep(compute_time(back.start + block_on(loading).unwrap().blocks..BLOCKS));
    }
}

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn main() {
    let disk = Arc::new(SlowDisk { bytes: Mutex::new(vec![0; (REQUESTS + 1) * BYTES]), bytes_a_second: 0.into() });
    let saver = Worker::start(&disk, None);
    for request in 0..REQUESTS {
        block_on(saver.client.put(&saver.keys(request), &saver.pages(BLOCKS), Instant::now() + PATIENCE)).unwrap();
        assert!(saver.server.flush(PATIENCE));
    }
    drop(saver);

    let computing = seconds(|| thread::sleep(compute_time(0..BLOCKS)));
    println!(
        "Computing takes {computing:.2} s. The choice is given as a share of the better of loading and computing."
    );
    println!("| slow | MB/s | loading, s | first request | worst of the next four |\n|---|--:|--:|--:|--:|");
    for (slow, megabytes) in ["link", "disk"].into_iter().flat_map(|it| [1, 8, 24, 33, 50, 200].map(|rate| (it, rate)))
    {
        disk.bytes_a_second.store(0, Relaxed);
        let worker = Worker::start(&disk, (slow == "link").then_some(megabytes as f64 * 8e-3));
        disk.bytes_a_second.store(if slow == "disk" { megabytes * 1_000_000 } else { 0 }, Relaxed);
        let chosen = Vec::from_iter((1..REQUESTS).map(|request| seconds(|| worker.choose(request))));
        // Where loading is hopeless, a part shows its rate.
        let part = if megabytes < 20 { BLOCKS / 16 } else { BLOCKS };
        let loading = seconds(|| worker.only_load(0, part)) * (BLOCKS / part) as f64;
        let better = loading.min(computing);
        let later = chosen[1..].iter().copied().fold(0.0, f64::max);
        println!("| {slow} | {megabytes} | {loading:.2} | {:.2} | {:.2} |", chosen[0] / better, later / better);
    }
}
