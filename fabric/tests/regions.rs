//! Pools that come and go while hand-offs run.

mod common;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use common::*;
use kvfabric::{
    Device, Fabric, HandoffId, Pool,
    pool::{Borrowed, HostMemory},
    transport::{BoxFuture, Error, Lane, Setup, Shm, Transport},
};

async fn hand_off(from: (&Side, &Pool), to: (&Side, &Pool), id: u64) {
    let arriving = to.0.peer.receive(HandoffId(id.into()), to.1.try_reserve(100).unwrap(), far());
    let pages = filled(from.1.try_reserve(100).unwrap(), id);
    from.0.peer.send(HandoffId(id.into()), &pages, far()).unwrap().commit().await.unwrap();
    assert!(holds(&arriving.await.unwrap().pages, id));
}

fn callers_pool(pages: usize) -> Pool {
    Pool::wrap(LAYOUT, pages, Borrowed::from_buffers(vec![vec![0; LAYOUT.layers * LAYOUT.layer_bytes(pages)]])).unwrap()
}

#[tokio::test]
async fn pools_of_any_size_come_and_go_on_both_sides_and_no_other_handoff_notices() {
    for lane in LANES {
        let (a, b) = pair(options(lane), 64).await;
        let is_done = AtomicBool::new(false);
        let traffic = async {
            for id in (1000..).take_while(|_| !is_done.load(SeqCst)) {
                round_trip(&a, &b, id, 500).await;
            }
        };
        let churn = async {
            for id in 0..6 {
                let memory = Arc::new(HostMemory::new(LAYOUT.layers * LAYOUT.layer_bytes(20)).unwrap());
                let pools = [Pool::wrap(LAYOUT, 20, memory.clone()).unwrap(), callers_pool(8)];
                let added =
                    tokio::try_join!(a.fabric.add_cache(pools[0].clone()), b.fabric.add_cache(pools[1].clone()));
                let (in_a, in_b) = added.unwrap();
                hand_off((&a, &pools[0]), (&b, &pools[1]), 3 * id).await;
                hand_off((&b, &pools[1]), (&a, &a.pool), 3 * id + 1).await;
                in_a.close().await;
                drop(in_b);
                let refused = b.peer.send(HandoffId(0), &pools[1].try_reserve(1).unwrap(), far()).unwrap_err();
                assert!(refused.to_string().contains("belong to another pool"));
                drop(pools);
                eventually("the memory is let go", || Arc::strong_count(&memory) == 1).await;
            }
            is_done.store(true, SeqCst);
        };
        tokio::join!(traffic, churn);
    }
}

#[tokio::test]
async fn a_handoff_outlives_the_drop_of_its_pools_region_and_a_later_peer_reaches_the_pool() {
    let fabric = Fabric::new(Pool::new(LAYOUT, 1).unwrap(), options("shm")).unwrap();
    let pool = callers_pool(8);
    let region = fabric.add_cache(pool.clone()).await.unwrap();
    let offer = fabric.offer(HandoffId(1), &filled(pool.try_reserve(100).unwrap(), 1), far()).unwrap().commit();
    drop(region);
    let later = Fabric::new(Pool::new(LAYOUT, 8).unwrap(), options("shm")).unwrap();
    let peer = later.connect(fabric.local_address().unwrap()).await.unwrap();
    assert!(holds(&peer.receive(HandoffId(1), later.pool().try_reserve(100).unwrap(), far()).await.unwrap().pages, 1));
    offer.await.unwrap();
}

/// As a card does at its limit of locked memory.
struct TakesOneRegion;

impl Transport for TakesOneRegion {
    fn name(&self) -> &str {
        "narrow"
    }

    fn probe(&self) -> Result<String, Error> {
        Shm::default().probe()
    }

    fn open<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Lane>, Error>> {
        Box::pin(async {
            if setup.regions.len() > 1 {
                return Err(Error::Unavailable("there is no room".into()));
            }
            Shm::default().open(setup).await
        })
    }
}

#[tokio::test]
async fn memory_that_cannot_be_added_is_refused_with_the_cause_and_costs_no_session() {
    let (a, b) = pair(options("narrow").with_transport(TakesOneRegion), 8).await;
    for side in [&a, &b, &a] {
        let told = side.fabric.add_cache(callers_pool(1)).await.unwrap_err().to_string();
        assert!(told.starts_with("narrow to ") && told.ends_with("there is no room"), "{told}");
        round_trip(&a, &b, 1, 100).await;
    }
    let unlike = Pool::new(LAYOUT.with_block_tokens(8), 1).unwrap();
    assert!(a.fabric.add_cache(unlike).await.unwrap_err().to_string().contains("more than its page counts"));
    if kvfabric_stand_in::load() {
        let on_gpu = Pool::on_device(LAYOUT, 1, Device::Cuda(0)).unwrap();
        assert!(a.fabric.add_cache(on_gpu).await.unwrap_err().to_string().contains("a fabric of its own"));
    }
}
