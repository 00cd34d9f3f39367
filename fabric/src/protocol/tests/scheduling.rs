//! What goes on the lane and when, and what the estimate makes of it.

use super::*;

fn assert_near(estimate: Option<Duration>, seconds: f64) {
    let ratio = estimate.unwrap().as_secs_f64() / seconds;
    assert!((0.85..1.15).contains(&ratio), "the estimate is {ratio} of the truth");
}

#[test]
fn a_short_urgent_prompt_overtakes_a_long_one() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.start(1, 16_384, 100);
    pair.carry(1e9);
    let urgent_since = pair.now;
    pair.start(2, 16, 10);
    while !pair.received.contains_key(&2) {
        pair.carry(1e9).unwrap();
    }
    // The long one needs 268 ms.
    assert!(pair.now - urgent_since < Duration::from_millis(2) && !pair.received.contains_key(&1));
}

#[test]
fn less_is_kept_in_flight_for_a_second_after_an_overtaking() {
    let mut capacity = Capacity::new(2, 64 << 10, 1e8);
    capacity.min_window = CELL;
    let mut pair = Pair::new(capacity);
    pair.start(1, 16_384, 100);
    let mut in_flight_after = |urgent: Option<u128>, ms: u64| {
        let until = pair.now + Duration::from_millis(ms);
        urgent.into_iter().for_each(|id| pair.start(id, 1, 10));
        while pair.now < until {
            pair.carry(1e8).unwrap();
        }
        pair.talk();
        pair.lane.iter().map(|(_, slice)| slice.len).sum::<usize>()
    };
    let [calm, hurried, again] = [in_flight_after(None, 50), in_flight_after(Some(2), 900), in_flight_after(None, 200)];
    assert!(hurried < calm * 2 / 3 && again > calm * 3 / 4, "{calm} {hurried} {again}");
}

#[test]
fn a_pull_is_as_urgent_as_its_receiver() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.start(1, 16_384, 100);
    let key = pair.send(2, 16, 1000).unwrap();
    pair.sender.sends.commit(key, Vec::new(), pair.now);
    pair.receive(2, 0..16, 10).unwrap();
    while pair.received.is_empty() {
        pair.carry(1e9).unwrap();
    }
    assert!(pair.received[&2].is_ok());
}

#[test]
fn small_layers_released_in_quick_succession_go_as_one_slice() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.receive(1, 0..2, 10).unwrap();
    pair.talk();
    let key = pair.send(1, 2, 10).unwrap();
    (0..LAYERS).for_each(|layer| pair.sender.sends.release(key, layer, 2, pair.now));
    let slices = pair.carry_all(1e9);
    assert_eq!(slices.iter().map(|label| label.extent.tracks.clone()).collect::<Vec<_>>(), vec![0..LAYERS; 1]);
}

#[test]
fn a_layer_leaves_while_the_next_is_computed_and_the_report_says_what_was_left() {
    let (mut pair, compute) = (Pair::new(gigabyte_lane()), Duration::from_millis(10));
    let key = pair.send(1, 250, 10).unwrap();
    pair.sender.sends.release(key, 0, 250, pair.now);
    pair.now += compute;
    pair.receive(1, 0..250, 10).unwrap();
    for layer in 0..LAYERS {
        pair.sender.sends.release(key, layer, 250, pair.now);
        assert_eq!(
            pair.carry_all(1.024e9)
                .iter()
                .map(|label| label.extent.tracks.len() * label.extent.steps.len())
                .sum::<usize>(),
            250
        );
        pair.now += compute;
    }
    pair.sender.sends.commit(key, Vec::new(), pair.now);
    pair.talk();
    let Report { queued, wire, exposed, .. } = &pair.received[&1].as_ref().unwrap().report;
    assert_eq!([queued, wire, exposed].map(|time| (time.as_secs_f64() * 1e3).round()), [10.0, 4.0, 1.0]);
}

#[test]
fn the_estimate_follows_the_lane_down_and_up_and_counts_the_backlog() {
    let mut pair = Pair::new(gigabyte_lane());
    assert_near(pair.sender.sends.estimate(PEER, 100_000_000, pair.now), 0.1);
    let mut ids = 0..;
    for (rate, handoffs) in [(4e9, 1), (1e8, 3), (2e9, 9)] {
        for id in ids.by_ref().take(handoffs) {
            pair.start(id, 1000, 100);
            pair.carry_all(rate);
        }
        assert_near(pair.sender.sends.estimate(PEER, 100_000_000, pair.now), 1e8 / rate);
    }
    pair.start(99, 10_000, 100);
    assert_near(pair.sender.sends.estimate(PEER, 0, pair.now), (10_000 * LAYERS * CELL) as f64 / 2e9);
}

#[test]
fn a_lane_that_has_gone_quiet_is_estimated_as_slow() {
    let mut pair = Pair::new(gigabyte_lane());
    pair.start(1, 16, 100);
    assert_near(pair.sender.sends.estimate(PEER, 1, pair.after(3)), 3.0);
}

/// The seconds that the estimate gives an empty hand-off, and its rate, after hand-offs that each waited this long.
fn estimate_after(tokens: usize, rate: f64, waits_us: &[u64]) -> (f64, f64) {
    let mut pair = Pair::new(Capacity::new(1, 8 << 20, 1e10));
    for (id, &wait) in (0..64).zip(waits_us.iter().cycle()) {
        pair.start(id, tokens, 100);
        pair.now += Duration::from_micros(wait);
        pair.carry_all(rate);
    }
    let [empty, full] =
        [0, 1 << 30].map(|bytes| pair.sender.sends.estimate(PEER, bytes, pair.now).unwrap().as_secs_f64());
    (empty, f64::from(1 << 30) / (full - empty))
}

#[test]
fn waits_on_a_busy_host_count_as_latency_and_leave_the_rate_alone() {
    for (tokens, waits_us) in [(1, &[30_000][..]), (32, &[4000, 8000, 10, 4000])] {
        let (latency, rate) = estimate_after(tokens, 1e10, waits_us);
        let mean_wait = waits_us.iter().sum::<u64>() as f64 / waits_us.len() as f64 / 1e6;
        assert!((0.7..1.3).contains(&(latency / mean_wait)) && (0.8e10..1.2e10).contains(&rate), "{latency} {rate}");
    }
}

#[test]
fn a_slow_link_is_found_out_by_handoffs_of_one_slice() {
    let (latency, rate) = estimate_after(8, 1e8, &[0]);
    assert!(latency < 1e-4 && (0.9e8..1.1e8).contains(&rate), "{latency} {rate}");
}
