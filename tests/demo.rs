//! `kvfabric demo`, as real processes.

mod common;

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    process::Child,
    time::{Duration, Instant},
};

use common::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Every lane in both split modes, and no lane at all.
fn routes() -> Vec<[&'static str; 4]> {
    let split =
        LANES.into_iter().flat_map(|lane| ["layerwise", "bulk"].map(|mode| ["--transport", lane, "--mode", mode]));
    split.chain([["--transport", "auto", "--mode", "local"]]).collect()
}

fn assert_matches_golden(model: &str, golden: &Value, route: &[&str; 4]) {
    let (prompt, max_tokens) = (golden["prompt"].as_str().unwrap(), golden["max_tokens"].to_string());
    let mut arguments =
        vec!["demo", "--model", model, "--kv-dtype", "f32", "--prompt", prompt, "--max-tokens", &max_tokens];
    arguments.extend(route.iter().chain(golden["raw"].as_bool().unwrap().then_some(&"--raw")));
    let result = json(&arguments);
    for field in ["prompt_ids", "output_ids"] {
        assert_eq!(result[field], golden[field], "{model}, {}, {route:?}", golden["name"]);
    }
    assert_eq!(result["transport"], if route[3] == "local" { "none" } else { route[1] });
}

#[test]
fn every_family_gives_the_tokens_of_transformers_on_every_lane_and_in_every_mode() {
    let families: Vec<_> =
        fs::read_dir(format!("{GOLDENS}/tiny")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(families.len() >= 8);
    for folder in families {
        let goldens: Vec<Value> = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        for (route, golden) in routes().iter().zip(goldens.iter().cycle()) {
            assert_matches_golden(folder.to_str().unwrap(), golden, route);
        }
    }
}

#[test]
fn a_real_model_gives_the_tokens_of_transformers_on_every_lane_and_in_every_mode() {
    const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    if let Err(error) = kvfabric_engine::Checkpoint::open(MODEL).and_then(|model| model.fetch_weights(|_| {})) {
        return skip("the demo with a real model", error);
    }
    let goldens = fs::read_to_string(format!("{GOLDENS}/smollm2.jsonl")).unwrap();
    // Each prompt and each route at least once.
    for (route, golden) in routes().iter().zip(goldens.lines().cycle()) {
        assert_matches_golden(MODEL, &serde_json::from_str(golden).unwrap(), route);
    }
}

#[test]
fn every_dtype_arrives_bit_equal_and_gives_the_same_tokens_in_every_mode_even_when_sampled() {
    for ((dtype, bytes), lane) in [("bf16", 2), ("f16", 2), ("f32", 4)].into_iter().zip(LANES) {
        let flags = ["demo", "--model", TINY, "--kv-dtype", dtype, "--transport", lane, "--chunk-tokens", "100"];
        let [layerwise, bulk, local] = ["layerwise", "bulk", "local"]
            .map(|mode| json(&[&flags[..], &["--mode", mode, "--temperature", "1", "--seed", "3"]].concat()));
        let config: Value = serde_json::from_slice(&fs::read(format!("{TINY}/config.json")).unwrap()).unwrap();
        let size = |field: &str| config[field].as_u64().unwrap();
        let head = config["head_dim"].as_u64().unwrap_or(size("hidden_size") / size("num_attention_heads"));
        let tokens = local["prompt_ids"].as_array().unwrap().len() as u64;
        for split in [layerwise, bulk] {
            assert_eq!((&split["output_ids"], &split["kv_identical"]), (&local["output_ids"], &Value::Bool(true)));
            assert_eq!(
                split["kv_bytes"],
                tokens * size("num_hidden_layers") * 2 * size("num_key_value_heads") * head * bytes
            );
        }
    }
}

#[test]
fn the_stages_add_up_to_the_time_to_first_token() {
    for mode in ["layerwise", "bulk", "local"] {
        let result = json(&["demo", "--model", TINY, "--mode", mode, "--max-tokens", "1"]);
        let stages = result["stages_ms"].as_object().unwrap();
        let names = ["tokenize", "route", "reserve", "prefill_queue", "prefill", "transfer", "decode_queue", "emit"];
        assert!(stages.keys().eq(names));
        let sum: f64 = stages.values().map(|ms| ms.as_f64().unwrap()).sum();
        assert!((sum - result["ttft_ms"].as_f64().unwrap()).abs() < 1e-6);
    }
}

#[test]
fn the_text_has_a_timeline_and_says_that_the_lane_was_paced() {
    let output = kvfabric(&["demo", "--model", TINY, "--link-gbps", "0.5"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.lines().any(|line| line.starts_with("    1 │") && line.contains('█')), "{text}");
    assert!(text.contains("over shm, paced to 0.5 Gb/s,") && !text.contains('\x1b'), "{text}");
    assert!(text.contains("Sent again in bulk it took "), "{text}");
}

#[test]
fn the_prompt_is_shown_and_a_long_one_is_shortened() {
    let shown = |prompt: &str| {
        let output =
            kvfabric(&["demo", "--model", TINY, "--mode", "local", "--raw", "--prompt", prompt]).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(shown("Who\nare you?").starts_with("\n> Who\n> are you?\n\n"));
    let long = shown(&format!("{}?", " the".repeat(252)));
    assert!(long.lines().any(|line| line.contains(" [9 characters] ") && line.ends_with("the?")), "{long}");
}

#[test]
fn only_a_layerwise_run_sends_all_its_kv_again_in_bulk() {
    let run = |mode| json(&["demo", "--model", TINY, "--mode", mode, "--link-gbps", "0.01", "--max-tokens", "1"]);
    let layerwise = run("layerwise");
    // The pacer lets no byte through early, but for a first burst.
    let paced_ms = layerwise["wire_bytes"].as_f64().unwrap() * 8.0 / 1e4;
    assert!(layerwise["bulk_ms"].as_f64().unwrap() > paced_ms / 2.0, "{layerwise}");
    assert!(run("bulk")["bulk_ms"].is_null() && run("local")["bulk_ms"].is_null());
}

#[test]
fn a_prompt_file_reads_the_same_however_it_was_saved() {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), "Grüße,\nwho are you?");
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let windows = format!("\u{FEFF}{}", prompt.replace('\n', "\r\n"));
    let ids =
        |flag, value: &str| json(&["demo", "--model", TINY, "--mode", "local", flag, value])["prompt_ids"].clone();
    for bytes in [prompt.into(), windows.clone().into(), utf16(windows), prompt.replace('\n', "\r").into()] {
        let path = folder.path().join("a prompt.txt");
        fs::write(&path, bytes).unwrap();
        assert_eq!(ids("--prompt-file", path.to_str().unwrap()), ids("--prompt", prompt));
    }
}

/// A demo whose transfer takes seconds, and its decode and prefill workers, once they have met.
fn slow_demo() -> (Child, Vec<Pid>) {
    let arguments = ["demo", "--model", TINY, "--kv-dtype", "f32", "--link-gbps", "0.001", "--timeout", "20"];
    let mut demo = kvfabric(&arguments).spawn().unwrap();
    let mut said = BufReader::with_capacity(1, demo.stderr.as_mut().unwrap()).lines();
    assert!(said.any(|line| line.unwrap().starts_with("Lane")));
    let stat = |entry: std::io::Result<fs::DirEntry>| fs::read_to_string(entry.ok()?.path().join("stat")).ok();
    let stats = fs::read_dir("/proc").unwrap().filter_map(stat);
    let children = stats.filter(|stat| stat.split(' ').nth(3) == Some(&demo.id().to_string()));
    let workers: Vec<_> = children.filter_map(|stat| Pid::from_raw(stat.split(' ').next()?.parse().ok()?)).collect();
    assert_eq!(workers.len(), 2);
    (demo, workers)
}

#[test]
fn a_worker_that_is_killed_is_reported() {
    for index in 0..2 {
        let (demo, workers) = slow_demo();
        kill_process(workers[index], Signal::KILL).unwrap();
        let output = demo.wait_with_output().unwrap();
        // Either the demo or the other worker may notice first.
        let cause = if String::from_utf8_lossy(&output.stderr).contains("died") { "worker died" } else { "is gone" };
        assert_fails(output, 1, cause);
    }
}

#[test]
fn no_worker_outlives_the_demo() {
    let (mut demo, _) = slow_demo();
    demo.kill().and_then(|()| demo.wait()).unwrap();
    // The workers share this pipe, so it ends only when they have.
    let mut pipe = demo.stderr.take().unwrap();
    let (reader, start) = (std::thread::spawn(move || pipe.read_to_end(&mut Vec::new())), Instant::now());
    while !reader.is_finished() {
        assert!(start.elapsed() < Duration::from_secs(60), "a worker is still running");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_handoff_over_real_verbs_gives_the_tokens_of_a_local_run() {
    if std::env::var_os("KVFABRIC_GUEST").is_none() {
        return writeln!(std::io::stderr(), "SKIPPED the demo over rdma: it runs in scripts/guest").unwrap();
    }
    let demo = |more: &[&str]| json(&[&["demo", "--model", TINY, "--max-tokens", "8"], more].concat());
    let (local, split) = (demo(&["--mode", "local"]), demo(&["--transport", "rdma", "--rdma-devices", "rxe0a,rxe1a"]));
    assert!(split["transport"] == "rdma" && split["kv_identical"] == true, "{split}");
    assert_eq!(split["output_ids"], local["output_ids"]);
}
