//! More requests than the pools hold.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;

use crate::rig::*;

#[test]
fn two_hundred_long_prompts_all_finish_in_pools_that_hold_twenty() {
    for policy in ["split", "adaptive"] {
        let server = Server::serve(&["--policy", policy, "--pool-tokens", "10240", "--default-slo", "batch"]);
        for answer in together(200, |index| server.ask(TEXT, &request(index, 500, 12))) {
            assert!(answer["usage"]["completion_tokens"] == 12 && answer["kvfabric"]["attempts"] == 1, "{answer}");
        }
        assert_eq!(server.metric("preemptions_total"), 0.0);
        server.assert_nothing_is_held();
    }
}

#[test]
fn a_request_holds_no_decode_page_while_it_queues_for_prefill_and_an_urgent_one_goes_first() {
    // The prefill worker holds one prompt, and needs over a second to send it.
    let prefill = worker("prefill", &["--pool-tokens", "512", "--link-gbps", "0.001"]);
    let decode = worker("decode", &[]);
    let server = Server::router(&[&prefill, &decode], &["--policy", "split", "--no-link-feedback"]);
    let urgent_is_done = AtomicBool::new(false);
    let ask = |index, class| server.ask(TEXT, &with(request(index, 400, 1), json!({ "slo": class })));
    let held = || server.worker(&decode)["pages"]["held"].as_u64().unwrap();
    let overtaken = together(5, |index| {
        if index < 4 {
            ask(index, "batch");
            return urgent_is_done.load(Relaxed);
        }
        eventually("the others have been placed", || server.document("/decisions").as_array().unwrap().len() == 4);
        eventually("one of them has pages", || held() > 0);
        // One prompt, and perhaps the one before it, which is giving its token.
        assert!(held() <= 2 * 26);
        ask(index, "agent");
        urgent_is_done.swap(true, Relaxed)
    });
    assert!(overtaken.contains(&true));
}

#[test]
fn answers_that_outgrow_the_pool_are_preempted_and_come_out_the_same() {
    let ask = |index| with(request(index, 40, 900), json!({ "temperature": 1, "seed": index }));
    let roomy = Server::serve(&["--prefill", "0"]);
    let tight = Server::serve(&["--policy", "split", "--pool-tokens", "1024", "--default-slo", "batch"]);
    for (index, answer) in together(12, |index| tight.ask(TEXT, &ask(index))).iter().enumerate() {
        assert_eq!(tokens(answer), tokens(&roomy.ask(TEXT, &ask(index))));
    }
    assert!(tight.metric("preemptions_total") > 0.0);
    tight.assert_nothing_is_held();
}
