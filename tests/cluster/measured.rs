//! The measuring commands, on a real cluster.

use std::{sync::Arc, thread, time::Duration};

use serde_json::Value;

use crate::{
    common::json,
    mock_vllm::{self, Mock},
    rig::*,
};

#[test]
fn a_load_test_has_the_clusters_stages_and_layers_and_its_profile_can_be_simulated() {
    let (server, folder) = (Server::serve(&["--policy", "split"]), tempfile::tempdir().unwrap());
    let [record, profile] = ["record", "profile"].map(|name| folder.path().join(name).display().to_string());
    let run = json(&["bench", "serve", "--url", &server.url, "--requests", "8", "--rate", "50", "--record", &record]);
    let median = |name: &str| run[name]["p50"].as_f64().unwrap();
    assert!(
        run["failed"] == 0 && 0.0 < median("server_ttft_ms") && median("server_ttft_ms") < median("ttft_ms"),
        "{run}"
    );
    let record: Value = serde_json::from_slice(&std::fs::read(record).unwrap()).unwrap();
    assert_eq!(record["serving"], serde_json::json!({ "stack": null, "always_splits": true, "sends_in_bulk": false }));
    let last_layer =
        |kind: &str| record["layers"][kind].as_array().unwrap().iter().filter_map(|span| span[0].as_u64()).max();
    assert_eq!(
        (["compute", "transfer"].map(last_layer), record["cold_starts"].as_array().unwrap().len()),
        ([Some(2); 2], 2)
    );

    assert_eq!(json(&["profile", &profile, "--url", &server.url])["layers"], 3);
    let simulated = json(&["simulate", "--profile", &profile, "--requests", "8"]);
    assert_eq!(simulated["source"], "simulated");
    for tokens in ["prompt_tokens", "output_tokens"] {
        assert_eq!(simulated[tokens].as_u64().unwrap(), run[tokens].as_u64().unwrap());
    }
}

#[test]
fn a_slow_step_of_vllms_decode_server_is_not_blamed_on_the_link() {
    let [prefill, decode] = [Mock::start(), Mock::start()];
    let server = mock_vllm::router(&[&prefill], &[&decode], &["--policy", "split"]);
    decode.state().stand_in = Some(Arc::new(move |seen| {
        if seen.body["stream"] != true {
            return (200, String::new());
        }
        while prefill.take_requests().is_empty() {
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_millis(500));
        (200, "data: {\"choices\":[{\"text\":\"a\",\"finish_reason\":\"length\"}]}\n\ndata: [DONE]\n\n".into())
    }));
    let run = json(&["bench", "serve", "--url", &server.url, "--model", "m", "--requests", "1", "--warm-up", "0"]);
    let share = |stage: &str| run["slowest_stage_shares"][stage].as_f64().unwrap();
    assert!(share("decode_queue") > 10.0 * share("transfer"), "{run}");
    let finding = run["finding"].as_str().unwrap();
    assert!(finding.contains("the router's estimate") && !finding.contains("faster link"), "{finding}");
}
