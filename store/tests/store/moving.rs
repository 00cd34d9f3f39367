//! Blocks come back as they were saved, to whoever may have them.

use std::time::Duration;

use fastrand::Rng;
use kvfabric::{
    DType, Device, Fabric, Layout, Pool,
    pool::{Order, Part, Parts},
};
use kvfabric_store::{Client, Error, Media, Scope};

use crate::{
    common::{LANES, LAYOUT, eventually, far, filled, holds, hybrid, options},
    rig::{BLOCK_BYTES, LONG, MIB, Worker, listing, medium, store},
};

#[tokio::test]
async fn blocks_come_back_bit_equal_on_every_lane_and_device() {
    let devices = [Device::Host].into_iter().chain(kvfabric_stand_in::load().then_some(Device::Cuda(0)));
    for (device, lane) in devices.flat_map(|device| LANES.map(|lane| (device, lane))) {
        let store = store(Media::new(8 * MIB));
        let fabric = Fabric::new(Pool::on_device(LAYOUT, 64, device).unwrap(), options(lane)).unwrap();
        let worker = Worker::with(fabric, listing(&[&store])).await;
        assert_eq!(worker.found(1, 40).await, 0);
        assert_eq!(worker.put(1, 30).await, 30 * BLOCK_BYTES, "{lane}");
        assert_eq!(worker.put(1, 40).await, 10 * BLOCK_BYTES, "only what is new is sent");
        assert_eq!(worker.found(1, 50).await, 40);
        worker.get(1, 40).await.unwrap();
        assert!(matches!(worker.get(1, 41).await, Err(Error::Miss(_))));
        eventually("the pages are back", || worker.fabric.cache().usage()[0].held == 0).await;
    }
}

#[tokio::test]
async fn no_other_tenant_adapter_model_or_format_finds_a_block() {
    let store = store(Media::new(8 * MIB));
    let worker = Worker::of(&[&store]).await;
    let tokens = Vec::from_iter(0..64);
    let ours = Scope::default().with_salt("ours");
    worker.client.put(&worker.client.keys_of_tokens(&ours, &tokens), &worker.pages(4), far()).await.unwrap();

    let found = async |layout: Layout, model: &str, scope: &Scope| {
        let fabric = Fabric::new(Pool::new(layout, 4).unwrap(), kvfabric::Options::new(model)).unwrap();
        let client = Client::connect(&fabric, listing(&[&store])).await.unwrap();
        client.look_up(&client.keys_of_tokens(scope, &tokens)).await.unwrap().blocks()
    };
    assert_eq!(found(LAYOUT, "model", &ours).await, 4);
    assert_eq!(found(LAYOUT, "model", &Scope::default()).await, 0);
    assert_eq!(found(LAYOUT, "model", &ours.clone().with_adapter("lora")).await, 0);
    assert_eq!(found(LAYOUT, "other", &ours).await, 0);
    assert_eq!(found(Layout::new(4, 4, 64, DType::F16), "model", &ours).await, 0);
}

#[tokio::test]
async fn a_worker_with_another_order_reads_the_same_blocks() {
    let store = store(Media::new(8 * MIB));
    Worker::of(&[&store]).await.put(1, 9).await;
    let layout = LAYOUT.with_order(Order::HeadMajor).with_parts(Parts::Together);
    let fabric = Fabric::new(Pool::new(layout, 32).unwrap(), options("shm")).unwrap();
    let other = Worker::with(fabric, listing(&[&store])).await;
    assert_eq!(other.found(1, 9).await, 9);
    other.get(1, 9).await.unwrap();
}

#[tokio::test]
async fn any_ranks_read_the_whole_state_that_any_others_saved() {
    // Whole pages for each of the seeded workers.
    const TOKENS: usize = 192;
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let turns = random.usize(1..3);
        let page_tokens = 8 * random.usize(1..3);
        let mut worker = || hybrid::worker_with_pages(&mut random, LANES[seed as usize % 2], turns, page_tokens);
        let savers = worker();
        let readers = worker();
        let store = store(Media::new(64 * MIB));
        let connect = async |rank: &hybrid::Rank| {
            let client = Client::connect(&rank.fabric, listing(&[&store]).with_block_tokens(TOKENS)).await.unwrap();
            let keys = client.keys(&Scope::default(), ["a"]);
            (client, keys)
        };
        for rank in &savers {
            let (client, keys) = connect(rank).await;
            let mut state = rank.claim(&mut random, TOKENS, 0);
            rank.each_unit(0..TOKENS, |layer, plane, token, bytes| state.write(layer, plane, token, bytes).unwrap());
            client.put(&keys, &state, far()).await.unwrap();
        }
        for rank in &readers {
            let (client, keys) = connect(rank).await;
            assert_eq!(client.look_up(&keys).await.unwrap().blocks(), 1, "seed {seed}");
            let loaded = client.get(&keys, rank.claim(&mut random, TOKENS, 0), far()).await.unwrap();
            rank.each_unit(0..TOKENS, |layer, plane, token, expected| {
                let mut bytes = vec![0; expected.len()];
                loaded.pages.read(layer, plane, token, &mut bytes).unwrap();
                assert!(bytes == expected, "seed {seed}: token {token} of {plane} in layer {}", rank.layers[layer]);
            });
        }
    }
}

#[tokio::test]
async fn a_scheduler_finds_a_block_only_once_all_its_ranks_have_saved_it() {
    let store = store(Media::new(8 * MIB));
    let mut ranks = Vec::new();
    for first_head in [0, 2] {
        let layout = Layout::new(4, 2, 64, DType::Bf16).with_first_head(first_head);
        ranks.push(
            Worker::with(Fabric::new(Pool::new(layout, 8).unwrap(), options("tcp")).unwrap(), listing(&[&store])).await,
        );
    }
    let ids = Vec::from_iter(ranks.iter().map(|rank| rank.client.rank()));
    let stores = listing(&[&store]).with_block_tokens(16);
    let scheduler = Client::connect_for_ranks(&ids, &options("tcp"), stores).await.unwrap();
    let keys = ranks[0].keys(1, 5);

    ranks[0].put(1, 5).await;
    assert_eq!(scheduler.look_up(&keys).await.unwrap().blocks(), 0);
    ranks[1].put(1, 3).await;
    assert_eq!(scheduler.look_up(&keys).await.unwrap().blocks(), 3);
}

#[tokio::test]
async fn keys_spread_over_the_stores_by_their_sizes() {
    let small = store(Media::new(16 * MIB));
    let large = store(Media::new(48 * MIB));
    let worker = Worker::of(&[&small, &large]).await;
    worker.put(1, 200).await;
    worker.get(1, 200).await.unwrap();
    // The bounds are five standard deviations wide.
    let shares = [&small, &large].map(|store| medium(store, "memory").entries);
    assert!(shares[0] + shares[1] == 200 && (20..80).contains(&shares[0]), "{shares:?}");
    assert_eq!(Worker::of(&[&large, &small]).await.found(1, 200).await, 200);
}

#[tokio::test]
async fn a_full_store_evicts_all_but_what_is_pinned() {
    let store = store(Media::new(4 * MIB));
    let worker = Worker::of(&[&store]).await;
    worker.put(1, 8).await;
    worker.put(2, 8).await;
    assert_eq!(worker.client.pin(&worker.keys(1, 8), LONG).await.unwrap().blocks(), 8);
    let flood = async |requests: std::ops::Range<u64>| {
        for request in requests {
            worker.put(request, 8).await;
        }
    };
    flood(10..30).await;
    assert_eq!(worker.found(2, 8).await, 0);
    worker.get(1, 8).await.unwrap();

    worker.client.pin(&worker.keys(1, 8), Duration::ZERO).await.unwrap();
    flood(30..60).await;
    assert_eq!(worker.found(1, 8).await, 0);

    worker.put(3, 30).await;
    assert!(worker.client.pin(&worker.keys(3, 30), LONG).await.unwrap().blocks() <= 16, "a quarter may be pinned");
}

#[tokio::test]
async fn a_prefix_that_is_larger_than_the_store_keeps_its_front() {
    let store = store(Media::new(4 * MIB));
    let worker = Worker::of(&[&store]).await;
    assert_eq!(worker.put(1, 100).await, 56 * BLOCK_BYTES);
    assert_eq!(worker.found(1, 100).await, 56);
}

#[tokio::test]
async fn a_load_keeps_the_blocks_that_came_before_a_miss() {
    let store = store(Media::new(8 * MIB));
    let worker = Worker::of(&[&store]).await;
    worker.put(1, 1).await;
    let mut loaded = worker.client.load(&worker.keys(1, 2), worker.pages(2), 10 * LONG).await.unwrap();
    assert!(loaded.blocks == 1 && matches!(loaded.stopped, Some(Error::Miss(_))), "{:?}", loaded.stopped);
    loaded.pages.truncate(16);
    assert!(holds(&loaded.pages, 1));
}

#[tokio::test]
async fn blocks_cannot_be_written_while_they_are_saved_but_those_after_them_can() {
    let store = store(Media::new(8 * MIB));
    let slow = options("tcp").with_link_gbps(0.001);
    let worker = Worker::with(Fabric::new(Pool::new(LAYOUT, 64).unwrap(), slow).unwrap(), listing(&[&store])).await;
    let mut pages = filled(worker.pages(60), 1);
    let saving = worker.client.put(&worker.keys(1, 59), &pages, far());
    assert!(pages.write(0, Part::K, 0, &[0; 512]).is_err());
    pages.write(0, Part::K, 59 * 16, &[0; 512]).unwrap();
    saving.cancel().await;
    pages.write(0, Part::K, 0, &[0; 512]).unwrap();
}

#[tokio::test]
async fn calls_that_cannot_work_name_the_cause() {
    let store = store(Media::new(MIB));
    let worker = Worker::of(&[&store]).await;
    let foreign = Pool::new(LAYOUT, 1).unwrap().try_reserve(16).unwrap();
    let connect = async |stores| Client::connect(&worker.fabric, stores).await.unwrap_err();
    let huge = Fabric::new(Pool::new(LAYOUT.with_block_tokens(64), 1).unwrap(), options("tcp")).unwrap();
    let huge = Worker::with(huge, listing(&[&store])).await;
    let refusals = [
        (worker.client.put(&worker.keys(1, 1), &foreign, far()).await.unwrap_err(), "another cache"),
        (worker.client.pin(&[], Duration::MAX).await.unwrap_err(), "up to 7 days"),
        (connect(listing(&[&store]).with_block_tokens(24)).await, "whole pages"),
        (connect(kvfabric_store::ClientOptions::new("a b")).await, "names no store"),
        (connect(kvfabric_store::ClientOptions::new("")).await, "names no store"),
        (huge.client.put(&huge.keys(1, 1), &huge.pages(1), far()).await.unwrap_err(), "memory"),
    ];
    for (error, cause) in refusals {
        assert!(error.to_string().contains(cause), "{error}");
    }
}
