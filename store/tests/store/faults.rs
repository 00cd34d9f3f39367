//! A store that is dead or slow is a miss.

use std::{
    fs,
    net::UdpSocket,
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use kvfabric::{Fabric, Key, Pool};
use kvfabric_store::{ClientOptions, Error, Media, Server};

use crate::{
    common::{LAYOUT, eventually, far, options},
    rig::{Disk, LONG, MIB, Worker, folder, listing, store},
};

fn impatient() -> Fabric {
    Fabric::new(Pool::new(LAYOUT, 64).unwrap(), options("tcp").with_peer_timeout(Duration::from_secs(1))).unwrap()
}

#[tokio::test]
async fn a_store_that_never_answers_is_a_miss() {
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let worker = Worker::with(impatient(), ClientOptions::new(&silent.local_addr().unwrap().to_string())).await;
    assert_eq!(worker.found(1, 4).await, 0);
    let Err(Error::Miss(cause)) = worker.get(1, 4).await else { panic!("it is no miss") };
    assert!(cause.contains("no store is up"), "{cause}");
}

#[tokio::test]
async fn a_store_that_dies_costs_only_its_own_keys_and_is_used_again_when_it_is_back() {
    let folder = folder();
    let media = Media::new(8 * MIB).with_disk(folder.path().join("kv"), 8 << 20);
    let lasting = store(Media::new(8 * MIB));
    let dying = store(media.clone());
    let worker = Worker::with(impatient(), listing(&[&lasting, &dying])).await;
    worker.put(1, 60).await;
    assert!(dying.flush(LONG));
    let address = dying.address();
    drop(dying);

    let up = || worker.client.stores().iter().filter(|store| store.up).count();
    eventually("it counts as down", || up() == 1).await;
    let found = worker.client.look_up(&worker.keys(1, 60)).await.unwrap();
    let group = found.groups().next().unwrap();
    assert!((10..50).contains(&(0..60).filter(|&block| found.has(group, block)).count()));
    worker.put(2, 8).await;
    worker.get(2, 8).await.unwrap();

    let _back = Server::start(media, options("auto").with_listen(address)).unwrap();
    eventually("it is up again", || up() == 2).await;
    worker.get(1, 60).await.unwrap();
}

#[tokio::test]
async fn a_disk_that_hangs_is_a_miss_by_the_deadline_and_the_pages_come_back() {
    let disk = Disk::new(vec![0; 4 * MIB]);
    let first = disk.store(4 * MIB);
    Worker::of(&[&first]).await.put(1, 8).await;
    assert!(first.flush(LONG));
    drop(first);
    let store = disk.store(4 * MIB);
    let worker = Worker::of(&[&store]).await;

    disk.hangs.store(true, SeqCst);
    let soon = Duration::from_millis(50);
    let keys = worker.keys(1, 8);
    let got = worker.client.get(&keys, worker.pages(8), Instant::now() + soon).await.map(drop);
    let loaded = worker.client.load(&keys, worker.pages(8), soon).await.map(|loaded| loaded.blocks);
    worker.client.get(&keys, worker.pages(8), far()).cancel().await;
    let held = worker.fabric.cache().usage()[0].held;
    disk.hangs.store(false, SeqCst);

    assert!(matches!(got, Err(Error::Miss(_))), "{got:?}");
    assert_eq!((loaded, held), (Ok(0), 0));
    worker.get(1, 8).await.unwrap();
}

#[tokio::test]
async fn a_client_follows_a_file_of_stores() {
    let folder = folder();
    let path = folder.path().join("stores");
    let stores = [(); 2].map(|()| store(Media::new(4 * MIB)));
    fs::write(&path, format!("{}\r\n", stores[0].address())).unwrap();
    let worker = Worker::with(impatient(), ClientOptions::new(&format!("file:{}", path.display()))).await;
    worker.put(1, 4).await;

    fs::write(&path, stores[1].address().to_string()).unwrap();
    let up = || Vec::from_iter(worker.client.stores().into_iter().filter(|it| it.up).map(|it| it.address));
    eventually("only the second is used", || up() == [stores[1].address().to_string()]).await;
    assert!(worker.get(1, 4).await.is_err());
}

#[tokio::test]
async fn a_client_without_the_key_is_told_so() {
    let store = Server::start(Media::new(MIB), options("auto").with_key(Key::new([7; 32]).unwrap())).unwrap();
    let status = Worker::of(&[&store]).await.client.stores().remove(0);
    assert!(!status.up && status.description.contains("key"), "{status:?}");
}
