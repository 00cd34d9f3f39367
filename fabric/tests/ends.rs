//! Hearing of a hand-off's end, and what its handles allow before and after.

mod common;

use std::time::Duration;

use common::*;
use kvfabric::{Completions, Error, HandoffId, pool, pool::Part};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const ID: HandoffId = HandoffId(7);

#[tokio::test]
async fn the_queue_gives_each_end_once_and_its_descriptor_is_readable_only_then() {
    let (a, b) = pair(options("shm"), 64).await;
    let queue = Completions::new().unwrap();
    let is_readable =
        |tv_sec| poll(&mut [PollFd::new(&queue, PollFlags::IN)], Some(&Timespec { tv_sec, tv_nsec: 0 })).unwrap() == 1;
    for id in (0..50).map(HandoffId) {
        queue.add(id, b.peer.receive(id, b.pool.try_reserve(1).unwrap(), far()));
    }
    assert!(!is_readable(0) && queue.next(Duration::ZERO).is_none());

    a.peer.send(HandoffId(31), &filled(a.pool.try_reserve(1).unwrap(), 31), far()).unwrap().commit().await.unwrap();
    assert!(is_readable(60));
    let (id, received) = queue.next(Duration::ZERO).unwrap();
    assert!(id == HandoffId(31) && holds(&received.unwrap().pages, 31) && !is_readable(0));
    a.peer.reject(ID, "no");
    assert!(matches!(queue.next(Duration::MAX), Some((ID, Err(Error::Aborted { .. })))));
    drop(queue);
    eventually("the rest are cancelled", || b.pool.usage().held == 0).await;
}

#[tokio::test]
async fn both_sides_may_spin_on_every_lane() {
    for lane in LANES {
        let (a, b) = pair(options(lane), 64).await;
        let arriving = b.peer.receive(ID, b.pool.try_reserve(1000).unwrap(), far());
        let receiver = std::thread::spawn(|| arriving.spin());
        a.peer.send(ID, &filled(a.pool.try_reserve(1000).unwrap(), 1), far()).unwrap().commit().spin().unwrap();
        assert!(holds(&receiver.join().unwrap().unwrap().pages, 1));
    }
}

#[tokio::test]
async fn a_send_wakes_its_user_when_it_fails_before_its_commit() {
    let (a, b) = pair(options("tcp"), 1).await;
    let mut sending = a.peer.send(ID, &a.pool.try_reserve(1).unwrap(), far()).unwrap();
    b.peer.decline(ID, "the client left");
    sending.failed().await;
    sending.failed().await;
    assert!(sending.has_failed() && a.pool.usage().held == 0);
    assert_eq!(sending.commit().await, Err(Error::Declined { id: ID, reason: "the client left".into() }));
}

#[tokio::test]
async fn a_cancel_after_the_end_changes_nothing() {
    let (a, b) = pair(options("shm"), 1).await;
    let mut arriving = b.peer.receive(ID, b.pool.try_reserve(1).unwrap(), far());
    let mut sending = a.peer.send(ID, &filled(a.pool.try_reserve(1).unwrap(), 1), far()).unwrap().commit();
    let (_, received) = tokio::try_join!(&mut sending, &mut arriving).unwrap();
    tokio::join!(sending.cancel("late"), arriving.cancel("late"));
    assert!(holds(&received.pages, 1));
}

#[tokio::test]
async fn what_has_been_released_cannot_be_written_until_the_handoff_ends() {
    let (a, _b) = pair(options("shm"), 4).await;
    let mut pages = a.pool.try_reserve(20).unwrap();
    let may_write = |pages: &mut kvfabric::Pages, layer, token| match pages.write(layer, Part::V, token, &[1; 512]) {
        Err(error) => {
            assert_eq!(error, pool::Error::Released { layer, token });
            false
        }
        Ok(()) => true,
    };
    let sending = a.peer.send(ID, &pages, far()).unwrap();
    sending.release_tokens(0, 10);
    sending.release(1);
    pages.grow(40).unwrap();
    sending.extend(&pages).unwrap();
    let places = [(0, 9), (0, 10), (1, 19), (1, 20), (2, 0), (2, 40)];
    pages.grow(41).unwrap();
    assert_eq!(
        places.map(|(layer, token)| may_write(&mut pages, layer, token)),
        [false, true, false, true, true, true]
    );
    let pending = sending.commit();
    assert_eq!(
        places.map(|(layer, token)| may_write(&mut pages, layer, token)),
        [false, false, false, false, false, true]
    );
    pending.cancel("enough").await;
    assert!(places.iter().all(|&(layer, token)| may_write(&mut pages, layer, token)));
}

#[tokio::test]
async fn a_slot_and_a_part_full_opaque_page_become_read_only_with_a_release_that_has_no_end() {
    use kvfabric::{Cache, DType, Fabric, Group, Plane};
    let plane = Plane::new("p", DType::Fp8, 1, 2);
    let groups = vec![
        Group::paged("paged", 2, 4).with_layer("0", [plane.clone().opaque()]),
        Group::slots("slots", 1).with_layer("1", [plane]),
    ];
    let fabric = Fabric::with_cache(Cache::new(groups).unwrap(), options("shm")).unwrap();
    let mut state = fabric.cache().try_reserve(6).unwrap();
    let sending = fabric.offer_state(ID, &state, far()).unwrap();
    let mut may_write =
        || [(0, 3), (0, 4), (1, 0)].map(|(layer, token)| state.write(layer, "p", token, &[1; 2]).is_ok());
    (0..2).for_each(|layer| sending.release_tokens(layer, 6));
    assert_eq!(may_write(), [false, true, true]);
    (0..2).for_each(|layer| sending.release(layer));
    assert_eq!(may_write(), [false; 3]);
}
