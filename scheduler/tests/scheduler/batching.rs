use fastrand::Rng;
use kvfabric_scheduler::{Slo, Step, Streams};

use crate::cluster::{COST, PACE};

fn largest_batch(context: usize, limit: f64) -> (usize, Streams) {
    let batches = std::iter::successors(Some(Streams::default()), |streams| Some(streams.with(context, limit)));
    batches.enumerate().take_while(|(_, streams)| PACE.fits(streams)).last().unwrap()
}

#[test]
fn a_tighter_class_gets_a_smaller_batch() {
    let [agent, chat, batch] = [Slo::AGENT, Slo::CHAT, Slo::BATCH].map(|slo| largest_batch(2000, slo.inter_token).0);
    assert!(1 < agent && agent < chat && chat < batch, "{agent} {chat} {batch}");
}

#[test]
fn chunks_keep_the_limit_and_always_make_progress() {
    let mut random = Rng::with_seed(2);
    for _ in 0..2000 {
        let (context, limit) = (random.usize(1..8000), 0.02 + random.f64() / 10.0);
        let count = random.usize(1..=largest_batch(context, limit).0);
        let streams = (0..count).fold(Streams::default(), |streams, _| streams.with(context, limit));
        let (mut budget, mut step) = (PACE.budget(&streams, 0.0), Step::decoding(&streams));
        for first in [true, false, false] {
            let (position, left) = (random.usize(..8000), random.usize(1..600));
            let has_room = budget.has_room(position);
            let tokens = budget.take(position, left);
            assert!(tokens <= left && has_room == (tokens > 0) && (tokens > 0 || !first));
            step = step.with_chunk(position, tokens);
        }
        assert!(COST.of(&step) <= limit);
    }
}

#[test]
fn a_stream_that_has_waited_or_is_expected_shortens_the_chunk() {
    let chunk = |streams: Streams, waited| PACE.budget(&streams, waited).take(0, 100_000);
    let one = Streams::default().with(100, 0.04);
    assert!(chunk(Streams::default(), 0.0) > 2000);
    assert!(chunk(Streams::default().expecting(0.04), 0.0) < 400);
    assert!(chunk(one, 0.015) < chunk(one, 0.0) / 2);
    assert_eq!(chunk(one, 1.0), 1);
}

#[test]
fn short_prompts_share_a_step_but_none_joins_a_long_one() {
    let mut budget = PACE.budget(&Streams::default(), 0.0);
    assert_eq!([budget.take(0, 20), budget.take(0, 20)], [20, 20]);
    let mut budget = PACE.budget(&Streams::default(), 0.0);
    assert_eq!([budget.take(0, 1000), budget.take(0, 20)], [1000, 0]);
}

#[test]
fn a_limit_that_cannot_be_kept_does_not_end_batching() {
    assert!(largest_batch(100, 1e-3).0 > 8);
}

#[test]
fn every_limit_that_can_be_kept_is_kept_and_a_looser_one_never_shrinks_the_batch() {
    let alone = PACE.decode_time(&Streams::default().with(500, 1.0));
    let mut before = 0;
    for percent in 101..600 {
        let limit = alone * f64::from(percent) / 100.0;
        let (count, streams) = largest_batch(500, limit);
        assert!(count >= before && PACE.decode_time(&streams) <= limit, "{count} streams at {percent}%");
        before = count;
    }
}
