//! An offer's lease, and who may take it.

use super::*;

const ID: HandoffId = HandoffId(1);
const OTHER: PeerId = PeerId(1);

fn offer(pair: &mut Pair, seconds: u64) {
    let spec = SendSpec { peer: None, id: ID, released: released(&SHAPE, 8, 8), deadline: pair.after(seconds) };
    let key = pair.sender.sends.start(spec, 1, pair.now).unwrap();
    pair.sender.sends.commit(key, Vec::new(), pair.now);
}

/// Returns whether the send has ended.
fn renew_and_wait(pair: &mut Pair, seconds: u64) -> bool {
    pair.receiver.receives.renew(PEER, ID);
    pair.talk();
    pair.now = pair.after(seconds);
    pair.sender.expire(pair.now);
    pair.collect();
    pair.sent.contains_key(&1)
}

#[test]
fn a_lease_lasts_while_it_is_renewed_also_during_the_transfer() {
    let mut pair = Pair::new(gigabyte_lane());
    offer(&mut pair, 3);
    assert!(!(0..5).any(|_| renew_and_wait(&mut pair, 2)));
    pair.receive(1, 0..8, 100).unwrap();
    assert!(!(0..5).any(|_| renew_and_wait(&mut pair, 2)));
    pair.carry_all(1e9);
    assert!(pair.received[&1].is_ok());
}

#[test]
fn a_lease_ends_when_the_renewals_stop_and_a_send_has_none() {
    let mut pair = Pair::new(gigabyte_lane());
    offer(&mut pair, 3);
    assert!(renew_and_wait(&mut pair, 3));

    let mut pair = Pair::new(gigabyte_lane());
    pair.send(1, 8, 3).unwrap();
    assert_eq!([2, 2].map(|seconds| renew_and_wait(&mut pair, seconds)), [false, true]);
}

#[test]
fn a_peer_of_version_1_0_is_sent_no_renewal() {
    let mut pair = Pair::speaking(0, gigabyte_lane());
    pair.receiver.receives.renew(PEER, ID);
    assert!(pair.receiver.take_actions().next().is_none());
}

#[test]
fn a_second_receiver_hears_at_once_whenever_it_asks() {
    for asks_at in 0..3 {
        let mut pair = Pair::new(gigabyte_lane());
        pair.sender.add_peer(OTHER, Terms::new(([127, 0, 0, 1], 2).into(), 1, &SHAPE, &SHAPE).unwrap().into());
        let expect = Message::Expect { id: ID.0, serial: 77, tokens: 0..8, within_us: 1 << 30, replicas: 0 };
        pair.receive(1, 0..8, 10).unwrap();
        pair.talk();
        if asks_at > 0 {
            offer(&mut pair, 10);
        }
        if asks_at > 1 {
            pair.carry_all(1e9);
        }
        pair.sender.on_message(OTHER, expect, pair.now).unwrap();
        if asks_at == 0 {
            offer(&mut pair, 10);
        }
        let refused = |action: &Action| matches!(action, Action::Tell(_, Message::Abort { reason, .. }) if reason.contains("has taken the offer"));
        assert_eq!(pair.sender.take_actions().filter(refused).count(), 1, "asking at {asks_at}");
    }
}

#[test]
fn the_receiver_of_an_offer_may_ask_early_for_the_next_of_that_id() {
    let mut pair = Pair::new(gigabyte_lane());
    for _ in 0..2 {
        pair.receive(1, 0..8, 10).unwrap();
        pair.talk();
        offer(&mut pair, 10);
        pair.carry_all(1e9);
        assert!(pair.received.remove(&1).unwrap().is_ok() && pair.sent.remove(&1).unwrap().is_ok());
    }
}
