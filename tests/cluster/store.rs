//! Workers with a store.

use kvfabric::Options;
use kvfabric_store::{Media, Server as Store};
use serde_json::{Value, json};

use crate::rig::*;

const BLOCK: usize = 16;
const PROMPT: usize = 800;
const ANSWER: usize = 65;

/// A prefill and a decode worker with one router. Dropping it ends them.
struct Cluster {
    router: Server,
    _workers: [Process; 2],
}

impl Cluster {
    fn start(flags: &[&str]) -> Self {
        let workers = ["prefill", "decode"].map(|role| worker(role, flags));
        Self { router: Server::router(&[&workers[0], &workers[1]], &["--policy", "split"]), _workers: workers }
    }
}

/// The conversation so far, and a new message.
fn next_turn(asked: &Value, answered: &Value) -> Value {
    let mut prompt = asked["prompt"].as_array().unwrap().clone();
    prompt.extend(tokens(answered).as_array().unwrap().clone());
    prompt.extend([json!(7), json!(8), json!(9)]);
    with(asked.clone(), json!({ "prompt": prompt, "max_tokens": 8 }))
}

fn spared_tokens(response: &Value) -> usize {
    response["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize
}

#[test]
fn a_later_turn_loads_what_other_workers_computed_and_a_dead_store_fails_nothing() {
    let store = Store::start(Media::new(256 << 20), Options::new("").with_listen(([127, 0, 0, 1], 0))).unwrap();
    let address = store.address().to_string();
    let flags: [&[&str]; 3] = [&["--store", &address], &["--store", &address], &[]];
    let clusters = together(3, |index| Cluster::start(flags[index]));
    let [first, second, plain] = [0, 1, 2].map(|index| &clusters[index].router);

    // On a busy host a load may lose to computing, which is no fault. So conversations go on until one has won.
    let mut seed = 0;
    eventually("a second turn finds the whole first, and is spared much of it", || {
        seed += 1;
        let opening = request(seed, PROMPT, ANSWER);
        let turn = next_turn(&opening, &first.ask(TEXT, &opening));
        first.assert_nothing_is_held();
        let found_before = store.stats().found_blocks;
        let answer = second.ask(TEXT, &turn);
        assert_eq!(tokens(&answer), tokens(&plain.ask(TEXT, &turn)));
        // The answer's blocks can only be the decode worker's. Its last token has no KV.
        let found_tokens = BLOCK * (store.stats().found_blocks - found_before) as usize;
        found_tokens == PROMPT + ANSWER - 1 && spared_tokens(&answer) > PROMPT / 4
    });

    let opening = request(0, PROMPT, ANSWER);
    let turn = next_turn(&opening, &first.ask(TEXT, &opening));
    first.assert_nothing_is_held();
    drop(store);
    let answer = second.ask(TEXT, &turn);
    assert_eq!(tokens(&answer), tokens(&plain.ask(TEXT, &turn)));
    assert_eq!(spared_tokens(&answer), 0);
}
