//! A model with a plane of every kind, between seeded workers that differ in all that they may.

mod common;

use common::{
    LANES, far,
    hybrid::{MODEL, OPAQUE_BLOCK, worker},
};
use fastrand::Rng;
use kvfabric::HandoffId;

const ID: HandoffId = HandoffId(1);

async fn hand_off(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let lane = LANES[seed as usize % LANES.len()];
    let senders = worker(&mut random, lane);
    let receivers = worker(&mut random, lane);
    if senders.len() * receivers.len() > 64 {
        return;
    }
    let tokens = random.usize(1..150);
    let cached = random.usize(..tokens);
    let addresses: Vec<_> = senders.iter().map(|rank| rank.fabric.address().unwrap()).collect();

    let mut arriving = Vec::new();
    for rank in &receivers {
        let peers = rank.fabric.connect_ranks(&addresses).await.unwrap();
        arriving.push(rank.fabric.gather_state(&peers, ID, rank.claim(&mut random, tokens, cached), far()));
    }
    let mut leaving = Vec::new();
    for rank in &senders {
        let mut state = rank.claim(&mut random, tokens, 0);
        let sending = rank.fabric.offer_state(ID, &state, far()).unwrap();
        // A unit is written with its last token, so one that left too early would arrive as zeros.
        let chunk = random.usize(..tokens) / OPAQUE_BLOCK * OPAQUE_BLOCK;
        rank.each_unit(0..chunk, |layer, plane, token, bytes| {
            if MODEL[rank.layers[layer]].0 != 2 {
                state.write(layer, plane, token, bytes).unwrap();
            }
        });
        (0..rank.layers.len()).for_each(|layer| sending.release_tokens(layer, chunk));
        rank.each_unit(chunk..tokens, |layer, plane, token, bytes| state.write(layer, plane, token, bytes).unwrap());
        leaving.push(sending.commit_with("note"));
    }

    let mut sent_bytes = 0;
    for pending in leaving {
        sent_bytes += pending.await.unwrap().bytes;
    }
    for (rank, pending) in receivers.iter().zip(arriving) {
        let received = pending.await.unwrap();
        let mut needed_bytes = 0;
        rank.each_unit(cached..tokens, |layer, plane, token, expected| {
            let mut bytes = vec![0; expected.len()];
            received.pages.read(layer, plane, token, &mut bytes).unwrap();
            assert!(bytes == expected, "seed {seed}: token {token} of {plane} in layer {}", rank.layers[layer]);
            needed_bytes += bytes.len();
        });
        assert_eq!(received.report.bytes, needed_bytes, "seed {seed}: a byte moved twice");
        assert_eq!(received.report.tokens, cached..tokens, "seed {seed}");
        assert_eq!(received.note, b"note");
        sent_bytes -= needed_bytes;
    }
    assert_eq!(sent_bytes, 0, "seed {seed}");
    for rank in senders.iter().chain(&receivers) {
        assert!(rank.fabric.cache().usage().iter().all(|usage| usage.held == 0), "seed {seed} leaks pages");
    }
}

#[tokio::test]
async fn every_rank_gets_each_byte_of_every_kind_exactly_once() {
    for seed in 0..60 {
        hand_off(seed).await;
    }
}
