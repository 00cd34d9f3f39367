//! What a machine refuses of its user and of its peer.

use super::{
    super::{Extent, MAX_HANDOFFS, MAX_NOTE_BYTES},
    *,
};

#[test]
fn a_commit_before_every_cell_has_landed_ends_the_session() {
    let mut pair = Pair::new(gigabyte_lane());
    let serial = pair.receive(1, 0..8, 10).unwrap();
    pair.receiver
        .receives
        .landed(PEER, &Label { serial, number: 0, extent: Extent { tracks: 0..LAYERS - 1, steps: 0..8 } });
    let commit = Message::Commit { serial, end: 8, account: Default::default(), note: Vec::new() };
    assert!(pair.receiver.on_message(PEER, commit, pair.now).is_err());
    pair.collect();
    assert!(pair.received.is_empty());
}

#[test]
fn a_slice_outside_what_was_asked_for_gets_no_place() {
    let mut pair = Pair::new(gigabyte_lane());
    let serial = pair.receive(1, 4..8, 10).unwrap();
    let sink = |peer, layers, tokens, len| {
        pair.receiver.receives.sink(
            peer,
            &Label { serial, number: 0, extent: Extent { tracks: layers, steps: tokens } },
            len,
        )
    };
    assert_eq!(sink(PEER, 0..1, 4..8, 4 * CELL), Ok(Some((&1, pair.after(10)))));
    assert_eq!(sink(PeerId(9), 0..1, 4..8, 4 * CELL), Ok(None));
    for (layers, tokens, len) in [(0..1, 3..7, 4), (0..1, 5..9, 4), (LAYERS..LAYERS + 1, 4..8, 4), (0..1, 4..8, 5)] {
        assert!(sink(PEER, layers, tokens, len * CELL).is_err());
    }
}

#[test]
fn slices_that_overlap_do_not_make_up_for_one_that_is_missing() {
    for (parts, is_whole) in [([0..3, 2..5, 6..8], false), ([5..8, 0..3, 3..5], true), ([0..5, 0..5, 5..8], true)] {
        let mut pair = Pair::new(gigabyte_lane());
        let serial = pair.receive(1, 0..8, 10).unwrap();
        for (number, steps) in (0..).zip(parts) {
            pair.receiver.receives.landed(PEER, &Label { serial, number, extent: Extent { tracks: 0..LAYERS, steps } });
        }
        let commit = Message::Commit { serial, end: 8, account: Default::default(), note: Vec::new() };
        assert_eq!(pair.receiver.on_message(PEER, commit, pair.now).is_ok(), is_whole);
    }
}

#[test]
fn a_slice_that_the_lane_drops_fails_both_sides_within_a_second() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.start(1, 1000, 10);
    let (rail, dropped) = pair.lane.pop_back().unwrap();
    pair.sender.sends.delivered(PEER, rail, dropped, false, pair.now);
    pair.sender.expire(pair.after(1));
    pair.talk();
    assert!(pair.sent[&1].is_err() && matches!(pair.received[&1], Err(Error::Aborted { .. })));
}

#[test]
fn the_sender_hears_the_receivers_reason_even_if_a_slices_answer_overtakes_it() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.start(1, 1000, 10);
    pair.receiver.receives.decline(PEER, HandoffId(1), "the client hung up");
    let (rail, refused) = pair.lane.pop_front().unwrap();
    pair.sender.sends.delivered(PEER, rail, refused, false, pair.now);
    pair.talk();
    assert_eq!(pair.sent[&1], Err(Error::Declined { id: HandoffId(1), reason: "the client hung up".into() }));
}

#[test]
fn slices_of_a_cancelled_attempt_never_count_towards_the_next_with_that_id() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.start(1, 8, 10);
    pair.receiver.receives.decline(PEER, HandoffId(1), "again");
    pair.talk();
    let (stale, _, _) = (std::mem::take(&mut pair.lane), pair.sent.remove(&1), pair.received.remove(&1));
    pair.start(1, 8, 10);
    assert!(
        !stale.is_empty()
            && stale.iter().all(|(_, slice)| !pair.receiver.receives.landed(PEER, &Label::from_tag(&slice.tag)))
    );
    pair.carry_all(1e9);
    assert!(pair.received[&1].is_ok());
}

#[test]
fn an_id_in_use_a_missing_layer_and_a_long_note_are_named() {
    let mut pair = Pair::new(gigabyte_lane());
    let keys = [1, 2].map(|id| pair.send(id, 8, 10).unwrap());
    pair.receive(1, 0..8, 10).unwrap();
    for twice in [pair.send(1, 8, 10), pair.receive(1, 0..8, 10)] {
        assert!(twice.unwrap_err().to_string().starts_with("hand-off 1 is under way already"));
    }
    pair.sender.sends.release(keys[0], LAYERS, 8, pair.now);
    pair.sender.sends.commit(keys[1], vec![0; MAX_NOTE_BYTES + 1], pair.now);
    pair.talk();
    let told = pair.received[&1].clone().unwrap_err().to_string();
    assert_eq!(told, "the sender ended hand-off 1: layer 4 was released, but the layout has only 4");
    assert_eq!(pair.sent[&2].clone().unwrap_err().to_string(), "the note has 65537 bytes, but the limit is 65536");
}

#[test]
fn past_the_limit_a_handoff_is_refused_and_the_rest_go_on() {
    let mut pair = Pair::new(gigabyte_lane());
    (0..MAX_HANDOFFS as u128).for_each(|id| pair.start(id, 1, 100));
    let too_many = Err(Error::TooMany { limit: MAX_HANDOFFS });
    assert_eq!((pair.send(u128::MAX, 1, 100), pair.receive(u128::MAX, 0..1, 100)), (too_many.clone(), too_many));
    pair.carry_all(1e9);
    assert_eq!(pair.received.values().filter(|outcome| outcome.is_ok()).count(), MAX_HANDOFFS);
}
