//! What lies on a disk or a DAX device.

use std::{fs, path::Path, sync::atomic::Ordering::SeqCst};

use fastrand::Rng;
use kvfabric::{DType, Fabric, Layout, Pool};
use kvfabric_store::{Error, Media, Server};

use crate::{
    common::{eventually, options},
    rig::{BLOCK_BYTES, Disk, LONG, MIB, Worker, folder, listing, medium, store},
};

fn with_device(name: &str, path: &Path, bytes: impl Into<Option<u64>>) -> Media {
    if name == "dax" { Media::new(2 * MIB).with_dax(path, bytes) } else { Media::new(2 * MIB).with_disk(path, bytes) }
}

/// Four blocks each, one after the other, so that the device never falls behind.
async fn save(store: &Server, requests: std::ops::Range<u64>) -> Worker {
    let worker = Worker::of(&[store]).await;
    for request in requests {
        worker.put(request, 4).await;
        assert!(store.flush(LONG));
    }
    worker
}

#[tokio::test]
async fn cold_blocks_move_down_and_outlive_the_store() {
    for name in ["disk", "dax"] {
        let folder = folder();
        let path = folder.path().join("kv");
        let first = store(with_device(name, &path, 8 << 20));
        let worker = save(&first, 0..24).await;
        worker.get(0, 4).await.unwrap();
        assert_eq!(medium(&first, name).read_bytes, 4 * BLOCK_BYTES as u64);
        drop(first);

        let second = store(with_device(name, &path, None));
        let worker = Worker::of(&[&second]).await;
        for request in 0..24 {
            worker.get(request, 4).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_dax_device_gets_blocks_before_memory_evicts_them() {
    let folder = folder();
    let store = store(with_device("dax", &folder.path().join("kv"), 8 << 20));
    let worker = Worker::of(&[&store]).await;
    worker.put(0, 1).await;
    assert!(medium(&store, "dax").written_bytes < BLOCK_BYTES as u64);
    for request in 1..28 {
        worker.put(request, 1).await;
    }
    eventually("it is written", || medium(&store, "dax").written_bytes >= BLOCK_BYTES as u64).await;
    assert_eq!(medium(&store, "memory").evicted, 0);
}

#[tokio::test]
async fn a_disk_that_fell_behind_gets_what_memory_still_has() {
    let disk = Disk::new(vec![0; 16 * MIB]);
    let store = disk.store(4 * MIB);
    let worker = Worker::of(&[&store]).await;
    disk.hangs.store(true, SeqCst);
    worker.put(1, 50).await;
    disk.hangs.store(false, SeqCst);
    assert!(store.flush(LONG));
    drop(store);
    Worker::of(&[&disk.store(4 * MIB)]).await.get(1, 50).await.unwrap();
}

#[tokio::test]
async fn a_prefetch_reads_what_a_get_then_need_not() {
    let store = Disk::new(vec![0; 8 * MIB]).store(2 * MIB);
    let worker = save(&store, 0..24).await;
    assert_eq!(worker.client.prefetch(&worker.keys(0, 4)).await.unwrap().blocks(), 4);
    eventually("they are read", || medium(&store, "disk").read_bytes == 4 * BLOCK_BYTES as u64).await;
    worker.get(0, 4).await.unwrap();
    assert_eq!(medium(&store, "disk").read_bytes, 4 * BLOCK_BYTES as u64);
}

#[tokio::test]
async fn a_full_disk_evicts_its_oldest_blocks_and_may_shrink_or_grow() {
    let folder = folder();
    let path = folder.path().join("kv");
    let first = store(with_device("disk", &path, 4 << 20));
    let worker = save(&first, 0..40).await;
    assert_eq!([worker.found(0, 4).await, worker.found(39, 4).await], [0, 4]);
    drop(first);
    let mut kept = Vec::new();
    for bytes in [4 << 20, 16 << 20, 2 << 20] {
        let store = store(with_device("disk", &path, bytes));
        let worker = Worker::of(&[&store]).await;
        let mut whole = 0;
        for request in 0..40 {
            whole += usize::from(worker.get(request, 4).await.is_ok());
        }
        kept.push(whole);
    }
    assert!(kept[0] >= 14 && kept[1] == kept[0] && (5..8).contains(&kept[2]), "{kept:?}");
}

#[tokio::test]
async fn a_flipped_bit_anywhere_costs_at_most_its_own_block() {
    let disk = Disk::new(vec![0; 4 * MIB]);
    save(&disk.store(2 * MIB), 0..12).await;
    let whole = disk.bytes.lock().clone();
    let mut random = Rng::with_seed(1);
    // Both headers, the records, the entry that describes the rank, and blocks.
    let places = [0..64, 4096..4160, 8192..8192 + 49 * 64, 65536..65600, 70_000..3 * MIB];
    let mut lost_in_all = 0;
    for place in places.iter().cycle().take(20) {
        let mut bytes = whole.clone();
        let at = random.usize(place.clone());
        bytes[at] ^= 1 << random.usize(..8);
        let store = Disk::new(bytes).store(2 * MIB);
        let worker = Worker::of(&[&store]).await;
        let mut lost = 0;
        for request in 0..12 {
            if let Err(error) = worker.get(request, 4).await {
                assert!(matches!(error, Error::Miss(_)), "{error}");
                assert!(worker.found(request, 4).await < 4, "a damaged block is not offered again");
                lost += 1;
            }
        }
        assert!(lost <= 1, "byte {at} cost {lost} requests");
        lost_in_all += lost;
    }
    assert!(lost_in_all >= 7, "{lost_in_all}");
}

#[tokio::test]
async fn a_disk_that_takes_no_more_loses_nothing_else_and_may_recover() {
    let disk = Disk::new(vec![0; 16 * MIB]);
    let store = disk.store(2 * MIB);
    save(&store, 0..4).await;
    disk.is_full.store(true, SeqCst);
    let worker = save(&store, 4..24).await;
    assert_eq!(medium(&store, "disk").not_written, 80);
    for request in [23, 0, 1, 2, 3] {
        worker.get(request, 4).await.unwrap();
    }
    disk.is_full.store(false, SeqCst);
    save(&store, 24..25).await;
    drop(store);
    let store = disk.store(2 * MIB);
    let worker = Worker::of(&[&store]).await;
    for request in [0, 1, 2, 3, 24] {
        worker.get(request, 4).await.unwrap();
    }
}

#[test]
fn a_device_that_holds_something_else_is_refused_and_left_as_it_was() {
    let folder = folder();
    let path = folder.path().join("kv");
    let with = |at: usize| {
        let mut bytes = vec![0; 4 * MIB];
        bytes[at..at + 2].copy_from_slice(&[0x53, 0xef]);
        bytes
    };
    // Text, an ext4 superblock, and the label of a RAID member at the end.
    for (name, bytes) in [("disk", b"notes".to_vec()), ("disk", with(1080)), ("dax", with(4 * MIB - 8192))] {
        fs::write(&path, &bytes).unwrap();
        let error = Server::start(with_device(name, &path, 8 << 20), options("auto")).unwrap_err();
        assert!(error.to_string().contains("something other than a store"), "{error}");
        assert!(fs::read(&path).unwrap() == bytes);
    }
}

#[test]
fn media_that_cannot_work_are_refused_by_name() {
    let folder = folder();
    let path = folder.path().join("kv");
    let _first = store(with_device("disk", &path, 2 << 20));
    let cases = [
        (with_device("disk", &path, None), "in use by another store"),
        (with_device("disk", &folder.path().join("new"), None), "give it a size"),
        (with_device("disk", &folder.path().join("vast"), 1 << 60), "cannot have"),
        (with_device("disk", Path::new("/dev/nvme77n7"), 1 << 30), "does not exist"),
        (with_device("dax", Path::new("/dev/zero"), None), "neither a DAX device nor a file"),
        (Media::new(5), "at least 1 MiB"),
    ];
    for (media, cause) in cases {
        let error = Server::start(media, options("auto")).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

/// The file is the start of a device of 1 MiB, which is zero from there on. It must never be made again.
#[tokio::test]
async fn a_device_of_format_1_opens_whole() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1.bin");
    let worker = async |store: &Server, heads| {
        let fabric = Fabric::new(Pool::new(Layout::new(2, heads, 16, DType::Bf16), 4).unwrap(), options("tcp"));
        Worker::with(fabric.unwrap(), listing(&[store])).await
    };
    let mut bytes = fs::read(golden).unwrap();
    bytes.resize(MIB, 0);
    let store = Disk::new(bytes).store(MIB);
    // A rank with fewer heads needs the saved description of the one that saved.
    for heads in [1, 2] {
        worker(&store, heads).await.get(1, 3).await.unwrap();
    }
}
