//! `kvfabric store` as a process, and `bench store`.

mod common;
#[path = "../fabric/tests/common/mod.rs"]
mod pages;

use std::{
    fs::OpenOptions,
    io::{BufRead, BufReader},
    os::unix::fs::FileExt,
    path::Path,
    process::Child,
    time::{Duration, Instant},
};

use common::{assert_fails, json, kvfabric};
use fastrand::Rng;
use kvfabric::{Fabric, Pool};
use kvfabric_store::{Client, ClientOptions, Error, Key, Scope};
use pages::{LAYOUT, filled, holds};
use pollster::block_on;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const BLOCKS: usize = 4;
const DEVICE_BYTES: u64 = 16 << 20;

struct Store {
    process: Child,
    ready: Value,
}

impl Store {
    fn start(flags: &[&str]) -> Self {
        let mut process = kvfabric(&["store", "--json", "--listen", "127.0.0.1:0"]).args(flags).spawn().unwrap();
        let mut documents = serde_json::Deserializer::from_reader(process.stdout.take().unwrap()).into_iter();
        let Some(Ok(ready)) = documents.next() else {
            panic!("{:?}", BufReader::new(process.stderr.take().unwrap()).lines().next());
        };
        Self { process, ready }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    fn metric(&self, name: &str) -> u64 {
        let url = format!("http://{}/metrics", self.ready["metrics"].as_str().unwrap());
        let page = ureq::get(url).call().unwrap().into_body().read_to_string().unwrap();
        let value = page.lines().find_map(|line| line.strip_prefix(&format!("kvfabric_store_{name} ")));
        value.unwrap_or_else(|| panic!("{name} is not in {page}")).parse().unwrap()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

struct Worker {
    pool: Pool,
    client: Client,
}

impl Worker {
    fn of(store: &Store, lane: &str) -> Self {
        let fabric = Fabric::new(Pool::new(LAYOUT, 4 * BLOCKS).unwrap(), pages::options(lane)).unwrap();
        let stores = ClientOptions::new(store.ready["address"].as_str().unwrap());
        Self { pool: fabric.pool().clone(), client: block_on(Client::connect(&fabric, stores)).unwrap() }
    }

    fn keys(&self, request: u64) -> Vec<Key> {
        self.client.keys(&Scope::default(), (0..BLOCKS).map(|block| format!("{request}/{block}")))
    }

    fn put(&self, request: u64, within: Duration) -> Result<(), Error> {
        let pages = filled(self.pool.try_reserve(16 * BLOCKS).unwrap(), request);
        block_on(self.client.put(&self.keys(request), &pages, Instant::now() + within)).map(drop)
    }

    /// It panics on a wrong byte, and on any error but a miss.
    fn get(&self, request: u64, within: Duration) -> bool {
        let pages = self.pool.try_reserve(16 * BLOCKS).unwrap();
        match block_on(self.client.get(&self.keys(request), pages, Instant::now() + within)) {
            Ok(loaded) => assert!(holds(&loaded.pages, request), "request {request} came back wrong"),
            Err(Error::Miss(_)) => return false,
            Err(error) => panic!("{error}"),
        }
        true
    }
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn flip_a_bit(path: &Path, at: u64, random: &mut Rng) {
    let file = OpenOptions::new().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ (1 << random.u8(..8))], at).unwrap();
}

#[test]
fn a_store_that_is_asked_to_stop_keeps_all_its_blocks() {
    let folder = folder();
    let path = folder.path().join("kv");
    let flags =
        ["--memory", "32MiB", "--dax", path.to_str().unwrap(), "--dax-size", "16 MB", "--metrics", "127.0.0.1:0"];
    let long = Duration::from_secs(60);
    let mut first = Store::start(&flags);
    Worker::of(&first, "shm").put(1, long).unwrap();
    assert_eq!(first.metric("put_bytes_total"), 256 << 10);
    first.signal(Signal::TERM);
    assert!(first.process.wait().unwrap().success());

    let second = Store::start(&flags);
    assert!(Worker::of(&second, "quic").get(1, long));
    assert_eq!(second.metric("dax_read_bytes_total"), 256 << 10);
}

/// `KVFABRIC_SOAK_KILLS` makes it longer. The devices are always full, and each life ends at a random moment.
#[test]
fn kills_full_devices_and_flipped_bits_give_no_wrong_byte() {
    let kills = std::env::var("KVFABRIC_SOAK_KILLS").map_or(12, |text| text.parse().unwrap());
    let folder = folder();
    let paths = ["disk", "dax"].map(|name| folder.path().join(name));
    let [disk, dax] = paths.each_ref().map(|path| path.to_str().unwrap());
    let size = DEVICE_BYTES.to_string();
    let flags = ["--memory", "2MiB", "--disk", disk, "--disk-size", &size, "--dax", dax, "--dax-size", "4MiB"];
    let within = Duration::from_millis(300);
    let mut random = Rng::with_seed(kills);
    let [mut saved, mut hits, mut survivors, mut misses, mut flips] = [0u64; 5];
    for life in 0..kills {
        let store = Store::start(&flags);
        let worker = Worker::of(&store, pages::LANES[life as usize % 3]);
        let before = saved;
        let steps = random.usize(5..60);
        let last_moment = Duration::from_micros(random.u64(..5000));
        std::thread::scope(|scope| {
            for step in 0..=steps {
                if step == steps {
                    scope.spawn(|| {
                        std::thread::sleep(last_moment);
                        store.signal(Signal::KILL);
                    });
                }
                let _ = worker.put(saved, within);
                saved += 1;
                let request = random.u64(saved.saturating_sub(80)..saved);
                let is_hit = worker.get(request, within);
                hits += u64::from(is_hit);
                survivors += u64::from(is_hit && request < before);
                misses += u64::from(!is_hit);
                // The second copy of the header stays whole. Without either, the device would be refused.
                let places = [(0, 8192..DEVICE_BYTES), (0, 8192..73_728), (1, 8192..4 << 20), (0, 20..64)];
                if let Some((path, place)) = places.get(random.usize(..3 * places.len())) {
                    flip_a_bit(&paths[*path], random.u64(place.clone()), &mut random);
                    flips += 1;
                }
            }
        });
    }
    println!("{kills} kills, {flips} flips, {saved} puts: {hits} hits, {survivors} across a kill, {misses} misses");
    assert!(saved * (256 << 10) > 2 * DEVICE_BYTES && survivors > 0 && misses > 0);
}

#[test]
fn real_devices_keep_blocks_across_a_kill() {
    if !pages::in_guest() {
        return pages::say_skipped("an NVMe-oF namespace and a DAX device", "scripts/test-verbs has them");
    }
    assert_eq!(std::fs::read_to_string("/sys/class/nvme/nvme0/transport").unwrap(), "tcp\n");
    let long = Duration::from_secs(60);
    for (medium, device, lane) in [("disk", "/dev/nvme0n1", "rdma"), ("dax", "/dev/dax0.0", "tcp")] {
        let flag = format!("--{medium}");
        let flags = ["--memory", "2MiB", "--metrics", "127.0.0.1:0", "--peer-timeout", "60", &flag, device];
        let first = Store::start(&flags);
        let worker = Worker::of(&first, lane);
        for request in 0..12 {
            worker.put(request, long).unwrap();
            // A DAX device gets a block only when memory has moved on by five eighths.
            let due = request.saturating_sub(5) * BLOCKS as u64;
            while first.metric(&format!("{medium}_written_bytes_total")) < due * (64 << 10) {}
        }
        assert_fails(kvfabric(&["store", "--listen", "127.0.0.1:0"]).args(flags).output().unwrap(), 2, "in use");
        drop(first);

        let second = Store::start(&flags);
        let worker = Worker::of(&second, lane);
        assert!((0..4).all(|request| worker.get(request, long)), "{medium}");
        assert_eq!(second.metric(&format!("{medium}_read_bytes_total")), 4 * (256 << 10));
    }
}

#[test]
fn the_benchmark_verifies_every_medium() {
    for (medium, lane) in [("memory", "shm"), ("disk", "tcp"), ("dax", "quic")] {
        let run = json(&["bench", "store", "--shape", "tiny", "--medium", medium, "--transport", lane]);
        assert_eq!((&run["verified"], &run["medium"]), (&true.into(), &medium.into()));
        assert!(run["put_gb_per_s"].as_f64().unwrap() > 0.0 && run["get_gb_per_s"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn flags_that_cannot_work_are_refused_by_name() {
    let cases: [(&[&str], &str); 7] = [
        (&["store", "--memory", "much"], "a size such as"),
        (&["store", "--memory", "64"], "at least 1 MiB"),
        (&["store", "--memory", "100TiB"], "at most 16 TiB"),
        (&["store", "--listen", "0.0.0.0:0"], "key"),
        (&["store", "--coding", "fp8"], "exact bytes"),
        (&["store", "--listen", "127.0.0.1:0", "--memory", "1MiB", "--disk", "Cargo.toml"], "other than a store"),
        (&["bench", "store", "--path", "kv"], "--medium"),
    ];
    for (arguments, cause) in cases {
        assert_fails(kvfabric(arguments).output().unwrap(), 2, cause);
    }
}
