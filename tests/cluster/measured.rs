//! The measuring commands, on a real cluster.

use std::{
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use serde_json::Value;

use crate::{
    common::{GOLDENS, assert_fails, json, kvfabric},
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

/// A vLLM with the NIXL connector. By its metrics, a prompt token takes 0.1 ms, and KV moves at 8 Gb/s.
fn vllm_with_nixl() -> Mock {
    let mock = Mock::start();
    let prompts = Mutex::new(Vec::new());
    let model = format!("{GOLDENS}/models/llama-3-70b.json");
    mock.state().stand_in = Some(Arc::new(move |seen| match seen.path.as_str() {
        "/v1/models" => (200, serde_json::json!({ "data": [{ "id": "m", "root": model }] }).to_string()),
        "/v1/completions" => {
            prompts.lock().unwrap().push(seen.body["prompt"].as_array().unwrap().len());
            let tokens = "data: {\"choices\":[{\"text\":\"a\"}]}\n\n".repeat(8);
            (200, tokens + "data: {\"choices\":[{\"finish_reason\":\"length\"}]}\n\ndata: [DONE]\n\n")
        }
        "/metrics" => {
            let prompts = prompts.lock().unwrap();
            let tokens = prompts.iter().sum::<usize>() as f64;
            let page = [
                r#"vllm:cache_config_info{cache_dtype="fp8",kv_cache_size_tokens="5000"} 1"#.into(),
                format!("vllm:request_prefill_time_seconds_count{{}} {}", prompts.len()),
                format!("vllm:request_prefill_time_seconds_sum{{}} {}", 1e-4 * tokens),
                format!("vllm:nixl_bytes_transferred_sum{{}} {}", 1e6 * tokens),
                format!("vllm:nixl_xfer_time_seconds_sum{{}} {}", 1e-3 * tokens),
            ];
            (200, page.join("\n"))
        }
        _ => (404, String::new()),
    }));
    mock
}

#[test]
fn a_fleet_with_another_connector_is_profiled_from_its_servers_metrics() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("profile.json").display().to_string();
    let url = vllm_with_nixl().url();
    let profile = json(&["profile", &file, "--url", &url, "--prefill-url", &url, "--decode-url", &url, "--tp", "2"]);
    let sizes =
        ["layers", "token_bytes", "pool_tokens", "gpus", "link_gbps"].map(|name| profile[name].as_f64().unwrap());
    assert_eq!(sizes, [80.0, 163_840.0, 5000.0, 2.0, 16.0]);
    assert_eq!(profile["step_cost_s"]["per_prompt_token"], 1e-4);
    assert_eq!(profile["assumed"], serde_json::json!(["chunk_tokens", "link_latency_s", "cold_start_s"]));
    assert_eq!(json(&["simulate", "--profile", &file, "--requests", "8"])["failed"], 0);

    let unknown = Mock::start().url();
    assert_fails(kvfabric(&["profile", &file, "--url", &unknown]).output().unwrap(), 2, "--decode-url");
}
