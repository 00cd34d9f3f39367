use fastrand::Rng;
use kvfabric_scheduler::{Link, Placer, Policy, Request, Role, Route, Slo, Task, Unplaced, WorkerId};

use crate::cluster::{FAST, SLOW, TOKEN_BYTES, busy, idle, load, prompt, stream};

fn route(placer: &mut Placer, now: f64) -> Route {
    placer.place(&Request::new(2000, 100, Slo::CHAT, now), now).unwrap().chosen.route
}

/// The decode workers of `count` requests, each of which has ended before the next.
fn receivers(placer: &mut Placer, count: usize) -> Vec<u64> {
    let one = |_| {
        let Route::Split { prefill, decode } = route(placer, 0.0) else { panic!("it was not split") };
        [prefill, decode].into_iter().for_each(|worker| placer.report(worker, load([]), u64::MAX, 0.0));
        decode.0
    };
    (0..count).map(one).collect()
}

#[test]
fn the_search_finds_what_looking_at_every_pair_finds() {
    let (mut random, blocks) = (Rng::with_seed(4), Vec::from_iter(0..128));
    for round in 0..200 {
        let mut placer = busy(Policy::Adaptive, random.u64(18..80), [1e8, 1e9, 1e10][round % 3], &mut random);
        for turn in 0..5 {
            let (slo, now) = ([Slo::CHAT, Slo::AGENT, Slo::BATCH][random.usize(..3)], turn as f64 / 50.0);
            let mut request = Request::new(random.usize(2048..8000), 100, slo, now);
            request.blocks = &blocks;
            let (all, decision) = (placer.candidates(&request, now), placer.place(&request, now).unwrap());
            let best_pair = |candidates: &[kvfabric_scheduler::Candidate]| {
                candidates.iter().find(|candidate| candidate.route.name() == "split").unwrap().score
            };
            assert_eq!(decision.chosen.score, all[0].score);
            assert_eq!(best_pair(&decision.candidates), best_pair(&all));
        }
    }
}

#[test]
fn traffic_leaves_a_slow_link_and_returns_only_with_feedback() {
    for (feedback, while_slow) in [(true, [2, 2, 2, 2]), (false, [1, 2, 1, 2])] {
        let mut placer = idle(Policy::Adaptive, 1, 2).with_link_feedback(feedback);
        let set = |placer: &mut Placer, link| placer.link(WorkerId(0), WorkerId(1), Some(link), 0.0);
        assert_eq!(receivers(&mut placer, 2), [1, 2]);
        set(&mut placer, SLOW);
        assert_eq!(receivers(&mut placer, 4), while_slow);
        set(&mut placer, FAST);
        assert_eq!(receivers(&mut placer, 4), [1, 2, 1, 2]);
    }
}

#[test]
fn unused_links_are_probed_in_turn_until_the_cluster_is_idle() {
    let mut placer = idle(Policy::Adaptive, 1, 2);
    let mut probed = |now| placer.probes(now).iter().map(|probe| probe.to.0).collect::<Vec<_>>();
    assert_eq!([0.5, 1.1, 1.2, 1.3, 2.15, 100.0].map(&mut probed), [vec![], vec![1], vec![2], vec![], vec![1], vec![]]);
    assert!(idle(Policy::Adaptive, 1, 2).with_link_feedback(false).probes(5.0).is_empty());
}

#[test]
fn an_idle_worker_that_looks_slow_gets_a_trial_now_and_then() {
    let mut placer = idle(Policy::Local, 0, 3);
    let mut slow = load([]);
    slow.pace.cost.per_prompt_token *= 2.0;
    placer.report(WorkerId(2), slow.clone(), 0, 0.0);
    route(&mut placer, 0.0);
    let mut tried = |now| {
        placer.report(WorkerId(2), slow.clone(), u64::MAX, now);
        placer.trials(now).iter().map(|trial| trial.worker.0).collect::<Vec<_>>()
    };
    assert_eq!([1.0, 5.0, 6.0, 10.0, 100.0].map(&mut tried), [vec![], vec![2], vec![], vec![2], vec![]]);

    let mut placer = idle(Policy::Split, 1, 2);
    route(&mut placer, 0.0);
    placer.report(WorkerId(2), slow.clone(), u64::MAX, 5.0);
    assert_eq!(placer.trials(5.0), [], "a worker that never prefills needs no trial");
    placer.report(WorkerId(0), slow, u64::MAX, 6.0);
    assert_eq!(placer.trials(20.0), [], "and it takes no prompt from a slower one");
}

#[test]
fn a_long_prefill_queue_deflects_and_a_full_decode_pool_keeps() {
    for (policy, expected) in [(Policy::Adaptive, ["deflected", "kept"]), (Policy::Split, ["split"; 2])] {
        let mut placer = idle(policy, 1, 1);
        placer.report(WorkerId(0), load([prompt(1, 8000, 0.0)]), 0, 0.0);
        placer.report(WorkerId(1), load([stream(1000, 100)]), 0, 0.0);
        let queued = route(&mut placer, 0.0);
        let mut placer = idle(policy, 1, 1);
        placer.report(WorkerId(1), load([stream(16 * 16_380, 100)]), 0, 0.0);
        assert_eq!([queued.name(), route(&mut placer, 0.0).name()], expected);
    }
}

#[test]
fn a_request_that_needs_a_pair_gets_one_or_no_place() {
    let mut request = Request::new(1000, 10, Slo::CHAT, 0.0);
    request.needs_pair = true;
    let mut placer = idle(Policy::Adaptive, 1, 1);
    placer.report(WorkerId(0), load([prompt(1, 8000, 0.0)]), 0, 0.0);
    let decision = placer.place(&request, 0.0).unwrap();
    assert_eq!((decision.chosen.route.name(), decision.candidates.len()), ("split", 1));
    assert_eq!(idle(Policy::Adaptive, 0, 2).place(&request, 0.0).unwrap_err(), Unplaced::NoWorker);
}

#[test]
fn local_uses_every_worker_and_never_hands_off() {
    let mut placer = idle(Policy::Local, 1, 1);
    let routes = [route(&mut placer, 0.0), route(&mut placer, 0.0)];
    assert_eq!(routes, [Route::Deflected { decode: WorkerId(1) }, Route::Kept { prefill: WorkerId(0) }]);
}

#[test]
fn a_request_goes_where_its_prefix_is_until_that_is_evicted() {
    let blocks = Vec::from_iter(0..125);
    let mut request = Request::new(2000, 100, Slo::CHAT, 0.0);
    request.blocks = &blocks;
    let chosen = |held: &[(u64, u64)], evicted: &[(u64, u64)]| {
        let mut placer = idle(Policy::Adaptive, 70, 70);
        held.iter().for_each(|&(id, depth)| (0..depth).for_each(|block| placer.cache(WorkerId(id), block, true)));
        evicted.iter().for_each(|&(id, block)| placer.cache(WorkerId(id), block, false));
        let chosen = placer.place(&request, 0.0).unwrap().chosen;
        (chosen.route.workers().0.0, chosen.cached, chosen.bytes / TOKEN_BYTES)
    };
    assert_eq!(chosen(&[(69, 100)], &[]), (69, 1600, 2000));
    assert_eq!(chosen(&[(69, 100), (139, 125)], &[]), (139, 1984, 0));
    assert_eq!(chosen(&[(69, 100), (139, 125)], &[(139, 3)]).0, 69);
}

#[test]
fn a_report_sent_before_a_job_arrived_does_not_erase_it() {
    let mut placer = idle(Policy::Split, 1, 1);
    let queue = |placer: &Placer| placer.candidates(&Request::new(10, 10, Slo::CHAT, 0.0), 0.0)[2].predicted;
    route(&mut placer, 0.0);
    placer.report(WorkerId(0), load([]), 0, 0.0);
    assert!(queue(&placer).prefill_queue > 0.1);
    placer.report(WorkerId(0), load([]), 1, 0.0);
    assert_eq!(queue(&placer).prefill_queue, 0.0);
}

#[test]
fn a_worker_that_acknowledges_nothing_gets_no_more() {
    for policy in [Policy::Adaptive, Policy::Split] {
        let mut placer = idle(policy, 1, 2);
        assert_eq!(route(&mut placer, 0.0).workers().1, WorkerId(1));
        for now in [0.5, 0.6, 0.7] {
            placer.report(WorkerId(0), load([]), u64::MAX, now);
            placer.report(WorkerId(2), load([stream(100, 100); 8]), u64::MAX, now);
            assert_eq!(route(&mut placer, now).workers().1, WorkerId(2));
        }
    }
}

#[test]
fn a_worker_to_avoid_is_used_only_if_there_is_no_other() {
    let mut request = Request::new(2000, 100, Slo::CHAT, 0.0);
    request.avoid = Some(WorkerId(1));
    let decode = |policy, decode| idle(policy, 1, decode).place(&request, 0.0).unwrap().chosen.route.workers().1.0;
    assert_eq!([decode(Policy::Adaptive, 1), decode(Policy::Split, 2), decode(Policy::Split, 1)], [0, 2, 1]);
}

#[test]
fn workers_that_drain_leave_or_are_too_small_are_passed_over() {
    let request = Request::new(2000, 100, Slo::CHAT, 0.0);
    let mut placer = idle(Policy::Split, 1, 1);
    assert_eq!(placer.place(&Request::new(2000, usize::MAX, Slo::CHAT, 0.0), 0.0), Err(Unplaced::TooLarge));
    let mut draining = load([]);
    draining.draining = true;
    placer.report(WorkerId(1), draining, 0, 0.0);
    assert_eq!(placer.place(&request, 0.0), Err(Unplaced::NoWorker));

    placer.cache(WorkerId(1), 7, true);
    placer.leave(WorkerId(1));
    placer.join(WorkerId(9), Role::Decode, load([]), 0.0);
    assert_eq!(placer.place(&request, 0.0), Err(Unplaced::NoWorker), "the new worker took over the old one's link");
    let mut cached = request;
    cached.blocks = &[7];
    assert!(placer.candidates(&cached, 0.0).iter().all(|candidate| candidate.cached == 0));
}

#[test]
fn scarce_decode_memory_goes_to_prompts_that_its_worker_computes() {
    for (held_tokens, expected) in [(200_000, "split"), (256_000, "deflected")] {
        let (mut placer, mut holder) = (idle(Policy::Adaptive, 1, 1), stream(1, 1));
        holder.pages = held_tokens / 16;
        placer.report(WorkerId(1), load([holder]), 0, 0.0);
        assert_eq!(route(&mut placer, 1.0).name(), expected);
    }
}

#[test]
fn a_busy_prefill_worker_hands_off_where_keeping_would_be_a_little_sooner() {
    let route_over = |link| {
        let mut placer = idle(Policy::Adaptive, 1, 1);
        placer.link(WorkerId(0), WorkerId(1), Some(link), 0.0);
        let mut ahead = prompt(1, 8000, 0.0);
        ahead.task = Task::Send { to: WorkerId(1), bytes: 0 };
        placer.report(WorkerId(0), load([ahead]), 0, 0.0);
        ahead.task = Task::Whole;
        placer.report(WorkerId(1), load([ahead, ahead]), 0, 0.0);
        let decision = placer.place(&Request::new(2000, 100, Slo::CHAT, 0.0), 0.0).unwrap();
        let soonest = decision.candidates.iter().min_by(|a, b| a.predicted.ttft().total_cmp(&b.predicted.ttft()));
        assert_eq!(soonest.unwrap().route.name(), "kept");
        decision.chosen.route.name()
    };
    assert_eq!(route_over(Link::new(1e-4, 1.25e9, 0.0)), "split");
    assert_eq!(route_over(SLOW), "kept");
}
