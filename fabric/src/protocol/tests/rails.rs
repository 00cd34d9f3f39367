//! Which rail a slice takes, and when a rail is given up.

use super::*;
use crate::transport;

const PATIENCE: Duration = Duration::from_secs(1);

/// Runs each rail at its own rate, side by side, until nothing is left. Returns the seconds that took.
fn race(pair: &mut Pair, rates: &[f64]) -> f64 {
    let (start, mut free, mut landing) = (pair.now, vec![pair.now; rates.len()], Vec::new());
    loop {
        pair.talk();
        for (rail, slice) in pair.lane.drain(..) {
            let free = &mut free[rail as usize];
            *free = pair.now.max(*free) + Duration::from_secs_f64(slice.len as f64 / rates[rail as usize]);
            landing.push((*free, rail, slice));
        }
        landing.sort_by_key(|&(when, ..)| std::cmp::Reverse(when));
        let Some((when, rail, slice)) = landing.pop() else { return (pair.now - start).as_secs_f64() };
        pair.now = when;
        let kept = pair.receiver.receives.landed(PEER, &Label::from_tag(&slice.tag));
        pair.sender.sends.delivered(PEER, rail, slice, kept, pair.now);
    }
}

fn rails_used(pair: &Pair, id: u128) -> Vec<&str> {
    let mut names: Vec<_> = pair.received[&id].as_ref().unwrap().report.rails.iter().map(|(name, _)| &**name).collect();
    names.sort();
    names
}

#[test]
fn unlike_rails_carry_the_sum_of_their_rates_and_the_standby_nothing() {
    for rates in [[125e6, 375e6, 1e9], [1e9, 1e9, 1e9], [1e10, 1e8, 1e9]] {
        let mut pair = Pair::new(gigabyte_lane());
        pair.add_rail(1, gigabyte_lane(), false);
        pair.add_rail(2, gigabyte_lane(), true);
        let [_, seconds] = [1, 2].map(|id| {
            pair.start(id, 5000, 100);
            race(&mut pair, &rates)
        });
        let ideal = (5000 * LAYERS * CELL) as f64 / (rates[0] + rates[1]);
        assert!(ideal / seconds > 0.95 && rails_used(&pair, 2) == ["0", "1"], "{rates:?}: {}", ideal / seconds);
        let estimate = pair.sender.sends.estimate(PEER, 5000 * LAYERS * CELL, pair.now).unwrap().as_secs_f64();
        assert!((0.9..1.1).contains(&(estimate / ideal)));
    }
}

#[test]
fn a_short_prompt_takes_the_nearer_of_two_like_rails() {
    let mut far = gigabyte_lane();
    far.distance = 2;
    let mut pair = Pair::new(far);
    pair.add_rail(1, gigabyte_lane(), false);
    pair.start(1, 4, 100);
    race(&mut pair, &[1e9, 1e9]);
    assert_eq!(rails_used(&pair, 1), ["1"]);
}

#[test]
fn a_stalled_rails_slices_go_again_only_once_the_receiver_has_cleared_it() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.add_rail(1, gigabyte_lane(), true);
    pair.start(1, 4, 100);
    pair.lane.clear();
    pair.sender.sends.check_rails(PEER, LIMITS, pair.now + PATIENCE / 2).unwrap();
    pair.talk();
    assert_eq!(pair.dropped, [[]; 2]);

    pair.now += 2 * PATIENCE;
    pair.sender.sends.check_rails(PEER, LIMITS, pair.now).unwrap();
    pair.sender.sends.rail_cleared(PEER, 0);
    pair.talk();
    assert!(pair.dropped == [[0]; 2] && pair.lane.is_empty());

    pair.receiver.sends.rail_cleared(PEER, 0);
    pair.carry_all(1e9);
    assert_eq!(
        (rails_used(&pair, 1), pair.received[&1].as_ref().unwrap().report.rerouted),
        (vec!["1"], 4 * LAYERS * CELL)
    );
}

#[test]
fn the_last_rail_is_never_given_up_for_a_stall_and_its_failure_ends_the_session() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.start(1, 4, 100);
    assert_eq!(pair.sender.sends.check_rails(PEER, LIMITS, pair.after(50)), Ok(()));
    let cut = transport::Error::Io("cut".into());
    assert_eq!(pair.sender.sends.rail_failed(PEER, 0, cut.clone(), pair.now), Err(cut));
}

#[test]
fn a_peer_whose_lane_closes_and_who_then_says_nothing_is_dead() {
    for answers in [true, false] {
        let mut pair = Pair::new(gigabyte_lane());
        pair.add_rail(1, gigabyte_lane(), true);
        pair.sender.sends.rail_failed(PEER, 0, transport::Error::Closed("closed".into()), pair.now).unwrap();
        if answers {
            pair.talk();
        }
        assert_eq!(pair.sender.sends.check_rails(PEER, LIMITS, pair.after(3)).is_ok(), answers);
    }
}

const LIMITS: Patience = Patience { stall: PATIENCE, last_rail: Duration::from_secs(60) };

#[test]
fn a_last_rail_that_lands_nothing_ends_the_session_and_is_named() {
    let mut pair = Pair::new(gigabyte_lane());
    assert_eq!(pair.sender.sends.check_rails(PEER, LIMITS, pair.after(99)), Ok(()));
    pair.start(1, 4, 100);
    let told = pair.sender.sends.check_rails(PEER, LIMITS, pair.after(61)).unwrap_err().to_string();
    assert_eq!(told, "nothing landed on 0 for 60s; check that path's firewall and MTU");
}
