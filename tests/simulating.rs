//! `simulate` and `plan`, against what can be worked out by hand from a profile of round numbers.

mod common;

use std::fs;

use common::*;
use serde_json::{Value, json};

fn run(command: &str, flags: &str) -> Value {
    let profile = format!("{GOLDENS}/profile-1.json");
    json(&[vec![command, "--profile", &profile], flags.split_whitespace().collect()].concat())
}

/// Each request is its time in ms, its prompt, its answer and its blocks. Gives each one's sample.
fn replay(requests: &[(u32, u32, u32, &[u32])], flags: &str) -> Vec<Value> {
    let folder = tempfile::tempdir().unwrap();
    let [trace, record] = ["trace", "record"].map(|name| folder.path().join(name).display().to_string());
    let line = |(at, prompt, output, blocks): &(u32, u32, u32, &[u32])| {
        format!("{}\n", json!({ "timestamp": at, "input_length": prompt, "output_length": output, "hash_ids": blocks }))
    };
    fs::write(&trace, requests.iter().map(line).collect::<String>()).unwrap();
    run("simulate", &format!("--trace {trace} --record {record} {flags}"));
    serde_json::from_slice::<Value>(&fs::read(record).unwrap()).unwrap()["samples"].as_array().unwrap().clone()
}

fn rounded(ms: &Value) -> f64 {
    (ms.as_f64().unwrap() * 10.0).round() / 10.0
}

fn stages(sample: &Value) -> Vec<f64> {
    sample["stages_ms"].as_array().unwrap().iter().map(rounded).collect()
}

#[test]
fn one_request_takes_what_its_profile_says() {
    // Prefill is 110 ms, and the bytes take 50 ms at 20 Gb/s. At 5 they take 200, from 1.1 ms into prefill.
    for (flags, route, transfer) in
        [("", 0.0, 1.0), ("--mode bulk", 0.0, 51.0), ("--link-gbps 5", 0.0, 92.1), ("--cold", 10_000.0, 1.0)]
    {
        let sample = &replay(&[(0, 1000, 11, &[])], &format!("--policy split {flags}"))[0];
        assert_eq!(stages(sample), [0.0, route, 0.0, 110.0, 0.0, transfer, 0.0, 2.0], "{flags}");
        assert_eq!(
            [rounded(&sample["ttft_ms"]), rounded(&sample["total_ms"])],
            [112.0, 222.0].map(|ms| ms + route + transfer)
        );
    }
    assert_ne!(replay(&[(0, 1000, 11, &[])], "--link-gbps 5")[0]["route"], "split");
}

#[test]
fn a_cached_prefix_is_neither_computed_nor_sent() {
    let samples = replay(&[(0, 1024, 2, &[1, 2]), (1000, 1024, 2, &[1, 3])], "--policy split --mode bulk");
    assert_eq!(stages(&samples[1])[3..6], [61.2, 0.0, 26.6]);
}

#[test]
fn two_senders_share_the_receivers_link() {
    let samples = replay(&[(0, 1000, 2, &[]), (0, 1000, 2, &[])], "--policy split --mode bulk --prefill 2");
    assert_eq!([0, 1].map(|at| stages(&samples[at])[5]), [51.0, 101.0]);
}

#[test]
fn bytes_take_a_link_only_once_they_are_ready() {
    // The short prompt comes second and is computed first, 240 ms before the long one. Its bytes take 5 ms.
    let requests = [(0, 3000, 2, &[][..]), (50, 100, 2, &[][..])];
    let transfers = |flags: &str| {
        let samples = replay(&requests, &format!("--policy split --prefill 2 {flags}"));
        [0, 1].map(|at| stages(&samples[at])[5])
    };
    assert_eq!(transfers("--mode bulk"), [151.0, 6.0]);
    // With no time for the bytes, only the link's latency is left, however they are sent.
    assert_eq!(transfers("--mode bulk --link-gbps 1000000"), [1.0, 1.0]);
    assert_eq!(transfers("--mode layerwise --link-gbps 1000000"), [1.0, 1.0]);
    // Layer by layer, the short prompt's bytes fit between the long one's layers.
    assert_eq!(transfers("--mode layerwise --link-gbps 40"), [1.0, 1.0]);
}

#[test]
fn short_memory_makes_a_request_wait_or_yield_and_one_that_never_fits_fails() {
    let samples = replay(&[(0, 2500, 101, &[]), (0, 2500, 2, &[]), (0, 4000, 100, &[])], "--policy split");
    assert!(
        stages(&samples[1])[4] > 800.0 && samples[2]["error"].as_str().unwrap().contains("fit in no worker's pool")
    );
    let grown = replay(&[(0, 1000, 2000, &[]), (0, 1000, 2000, &[])], "--prefill 0");
    assert!(grown.iter().all(|sample| sample["output_tokens"] == 2000));
    assert!(rounded(&grown[1]["total_ms"]) > rounded(&grown[0]["total_ms"]) + 9000.0);
}

/// A debug build also checks that every request ends and that no page is left.
#[test]
fn one_seed_gives_one_result_and_stages_add_up_on_every_workload() {
    for (workload, policy) in
        ["chat", "long", "bursts", "multi-turn", "rag"].into_iter().zip(["adaptive", "split", "local"].iter().cycle())
    {
        let flags = format!(
            "--workload {workload} --policy {policy} --prefill 3 --decode 4 --routers 2 --rate 12 --requests 300"
        );
        let [first, again, other] = [1, 1, 2].map(|seed| run("simulate", &format!("{flags} --seed {seed}")));
        assert!(first == again && first != other && first["requests"] == 300);
        assert_eq!(rounded(&first["ttft_ms"]["p95"]), rounded(&first["server_ttft_ms"]["p95"]), "{workload}");
    }
}

#[test]
fn a_plan_is_the_least_that_meets_the_slo_and_costs_what_its_workers_do() {
    let load = "--rate 30 --requests 600 --pool-tokens 100000";
    let plan = run("plan", &format!("{load} --gpu-hour-cost 3.6"));
    // A step may take 0.6 of 40 ms, which is 10 ms and 14 streams, to within rounding.
    assert!(plan["max_batch"] == 13 || plan["max_batch"] == 14, "{plan}");
    let meets = |flags: String| run("simulate", &format!("{load} {flags}"))["slo_attainment"].as_f64().unwrap() >= 0.95;
    let (all, link) = (plan["local_workers"].as_u64().unwrap(), plan["link_gbps"].as_f64().unwrap());
    assert_eq!([all - 1, all].map(|all| meets(format!("--policy local --prefill 0 --decode {all}"))), [false, true]);
    let split = format!("--policy split --prefill {} --decode {}", plan["split_workers"][0], plan["split_workers"][1]);
    assert_eq!([link / 2.0, link].map(|gbps| meets(format!("{split} --link-gbps {gbps}"))), [false, true]);

    let (workers, made) = (
        plan["prefill_workers"].as_f64().unwrap() + plan["decode_workers"].as_f64().unwrap(),
        run("simulate", &format!("{load} --decode 8")),
    );
    let tokens_a_second =
        30.0 * (made["prompt_tokens"].as_f64().unwrap() + made["output_tokens"].as_f64().unwrap()) / 600.0;
    assert!((plan["cost_per_1k_tokens"].as_f64().unwrap() * tokens_a_second / workers - 1.0).abs() < 1e-9);
}

#[test]
fn a_plan_says_why_nothing_meets_the_slo() {
    for (flags, why) in
        [("--ttft-ms 20", "to prefill"), ("--inter-token-ms 5", "even alone"), ("--workload long", "do not fit")]
    {
        let plan = run("plan", flags);
        assert!(
            plan["feasible"] == false
                && plan["decode_workers"].is_null()
                && plan["reason"].as_str().unwrap().contains(why)
        );
    }
}

#[test]
fn a_named_profile_is_labelled_as_modelled_and_a_record_of_version_1_opens() {
    assert_eq!(json(&["simulate", "--profile", "A100", "--requests", "3"])["source"], "modelled");
    let saved = json(&["report", &format!("{GOLDENS}/record-1.json")]);
    assert!(saved["requests"] == 4 && saved["finding"].as_str().unwrap().starts_with("Transfer is "), "{saved}");
    for (flags, cause) in
        [(["--profile", "tpu"], "use a100"), (["--routers", "2"], "at most 1"), (["--pool-tokens", "3"], "pool_tokens")]
    {
        assert_fails(kvfabric(&["simulate"]).args(flags).output().unwrap(), 2, cause);
    }
}

#[test]
fn an_evicted_prefix_comes_from_the_store_if_it_is_still_there_and_that_is_sooner() {
    // The second prompt pushes the first out of a pool of 4,096 tokens.
    let filler = Vec::from_iter(10..18);
    let requests = [(0, 1024, 1, &[1, 2][..]), (1000, 4090, 1, &filler), (3000, 1536, 1, &[1, 2, 3])];
    // Its 1,024 tokens take 102.4 ms to compute, or 51.2 and a latency to load over the worker's 20 Gb/s.
    for (flags, prefill_ms) in [
        ("", 163.6),
        ("--store-gb 1", 113.4),
        ("--store-gb 1 --store-gbps 16", 126.2),
        ("--store-gb 1 --store-gbps 5", 163.6),
        ("--store-gb 0.5", 163.6),
    ] {
        assert_eq!(stages(&replay(&requests, &format!("--policy split {flags}"))[2])[3], prefill_ms, "{flags}");
    }
}

#[test]
fn each_role_runs_at_its_own_profiles_speed_and_price() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prefill.json").display().to_string();
    let mut profile: Value = serde_json::from_slice(&fs::read(format!("{GOLDENS}/profile-1.json")).unwrap()).unwrap();
    profile["gpus"] = json!(2);
    profile["step_cost_s"]["fixed"] = json!(0.004);
    profile["step_cost_s"]["per_prompt_token"] = json!(0.000_06);
    fs::write(&path, profile.to_string()).unwrap();
    let sample = &replay(&[(0, 1000, 11, &[])], &format!("--policy split --prefill-profile {path}"))[0];
    let decoding_ms = rounded(&sample["total_ms"]) - rounded(&sample["ttft_ms"]);
    assert_eq!((stages(sample)[3], decoding_ms.round()), (64.0, 110.0));

    // Only the prefill workers are fast enough for this limit.
    let load = "--rate 2 --requests 100 --ttft-ms 45 --gpu-hour-cost 1 --prefill-gpu-hour-cost 10";
    let plan = run("plan", &format!("--prefill-profile {path} {load}"));
    let [prefill, decode] = ["prefill_workers", "decode_workers"].map(|role| plan[role].as_f64().unwrap());
    assert!(plan["local_workers"].is_null() && plan["cost_per_hour"] == 20.0 * prefill + decode, "{plan}");
}

#[test]
fn large_models_are_sized_from_their_configurations_and_the_plan_predicts_its_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let [report, profile] = ["plan.html", "profile.json"].map(|name| folder.path().join(name).display().to_string());
    let run = |command: &str| json(&Vec::from_iter(command.split(' ')));
    let load = "--workload long --rate 6 --requests 200";
    for (model, gpu, tp, token_bytes) in [("deepseek-v3", "h200", 8, 70_272), ("llama-3-70b", "h100", 4, 327_680)] {
        let model = format!("--model {GOLDENS}/models/{model}.json");
        let plan = run(&format!("plan --profile {gpu} {model} {load} --report {report}"));
        let [prefill, decode] = ["prefill_workers", "decode_workers"].map(|role| plan[role].as_u64().unwrap());
        assert!(plan["token_bytes"] == token_bytes && plan["gpus"] == tp * (prefill + decode), "{plan}");
        assert!(plan["modelled"] == true && plan["adaptive_workers"].is_array(), "{plan}");
        assert!(fs::read_to_string(&report).unwrap().contains("Largest batch"));

        // The printed profile is the built-in one.
        run(&format!("profile {profile} --show {gpu} {model}"));
        let cluster = format!("--prefill {prefill} --decode {decode} --policy {}", plan["policy"].as_str().unwrap());
        let simulated = run(&format!("simulate --profile {profile} {cluster} {load}"));
        for field in ["ttft_ms", "tpot_ms", "slo_attainment", "token_bytes"] {
            assert_eq!(plan[field], simulated[field], "{field}");
        }
        assert!(plan["slo_attainment"].as_f64().unwrap() >= 0.95);
    }
}

#[test]
fn hardware_that_cannot_be_is_refused_with_the_cure() {
    let large = format!("--model {GOLDENS}/models/llama-3-70b.json");
    let file = format!("{GOLDENS}/profile-1.json");
    for (flags, cause) in [
        (format!("{large} --tp 1"), "use --tp 4"),
        (format!("{large} --prefill-tp 1"), "use --prefill-tp 4"),
        (format!("--profile {file} --tp 2"), "leave out --tp"),
        (format!("--prefill-profile {file}"), "profiles of one model"),
        (format!("--model {file}"), "lacks num_hidden_layers"),
        ("--store-gbps 5".into(), "--store-gb"),
    ] {
        assert_fails(kvfabric(&["plan"]).args(flags.split(' ')).output().unwrap(), 2, cause);
    }
}

#[test]
fn nothing_in_the_releases_record_is_lost_when_it_is_opened() {
    fn assert_holds(new: &Value, old: &Value) {
        match old {
            Value::Object(fields) => fields.iter().for_each(|(name, old)| assert_holds(&new[name], old)),
            Value::Array(all) => all.iter().enumerate().for_each(|(place, old)| assert_holds(&new[place], old)),
            Value::Number(number) => assert!((new.as_f64().unwrap() - number.as_f64().unwrap()).abs() < 1e-9),
            _ => assert_eq!(new, old),
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("copy.json").display().to_string();
    let released = format!("{GOLDENS}/record-1.json");
    json(&["report", &released, "--record", &copy]);
    let [new, old] = [copy, released].map(|path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap());
    assert_holds(&new, &old);
}

#[test]
fn adaptive_keeps_up_with_the_better_fixed_policy_on_any_link_and_under_overload() {
    for (rate, link) in [(12, 200), (12, 10), (30, 200), (30, 2)] {
        let [adaptive, split, local] = ["adaptive", "split", "local"].map(|policy| {
            let cluster = format!("--profile a100 --prefill 2 --decode 2 --link-gbps {link} --policy {policy}");
            let command = format!("simulate {cluster} --workload rag --requests 500 --rate {rate}");
            json(&Vec::from_iter(command.split(' ')))["ttft_ms"]["p95"].as_f64().unwrap()
        });
        assert!(adaptive <= 1.05 * split.min(local), "{rate} a second at {link} Gb/s: {adaptive}, {split}, {local}");
    }
}

#[test]
fn a_greedy_worker_batches_past_the_inter_token_limit() {
    // Forty streams make a step of 50 ms. A paced worker has at most 14.
    let requests = [(0, 10, 50, &[][..]); 40];
    let last_first_token = |flags: &str| {
        let samples = replay(&requests, &format!("--prefill 0 --policy local {flags}"));
        samples.iter().map(|sample| rounded(&sample["ttft_ms"])).fold(0.0, f64::max)
    };
    assert!(last_first_token("") > 2000.0 && last_first_token("--batching greedy") < 200.0);
    let samples = replay(&requests, "--prefill 0 --requests-per-worker 30");
    assert_eq!(samples.iter().filter(|sample| sample["error"].is_string()).count(), 10);
}

#[test]
fn a_plan_is_for_a_lasting_load_or_says_why_it_may_not_hold() {
    let folder = tempfile::tempdir().unwrap();
    let [trace, profile] = ["trace", "profile"].map(|name| folder.path().join(name).display().to_string());
    // Each prompt takes 110 ms, so 30 a second keep more than three workers busy.
    let line = |at| format!("{}\n", json!({ "timestamp": at, "input_length": 1000, "output_length": 1 }));
    fs::write(&trace, String::from_iter((0..6).map(line))).unwrap();
    let lasting = run("plan", &format!("--trace {trace} --rate 30"));
    assert!(lasting["local_workers"] == 4 && lasting["cautions"] == json!([]), "{lasting}");
    let burst = run("plan", &format!("--trace {trace} --rate 30 --requests 6"));
    assert!(burst["local_workers"] == 1 && burst["cautions"][0].as_str().unwrap().contains("takes 3600 requests"));

    let text = fs::read_to_string(format!("{GOLDENS}/profile-1.json")).unwrap();
    fs::write(&profile, text.replacen('{', r#"{"gpu": 4, "assumed": ["link_gbps"],"#, 1)).unwrap();
    let cautions = json(&["plan", "--profile", &profile, "--requests", "200"])["cautions"].to_string();
    assert!(cautions.contains("assumes its link_gbps") && cautions.contains("gpu"), "{cautions}");
}

#[test]
fn a_trace_whose_times_are_unlikely_is_doubted() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace").display().to_string();
    let said = |time: fn(f64) -> f64| {
        let line = |at: u32| format!("{},10,1\n", time(at.into()));
        fs::write(&trace, format!("timestamp,input_length,output_length\n{}", String::from_iter((0..30).map(line))))
            .unwrap();
        String::from_utf8(kvfabric(&["simulate", "--trace", &trace]).output().unwrap().stderr).unwrap()
    };
    assert_eq!(said(|at| 300.0 * at), "");
    assert!(said(|at| at / 4.0).contains("4000 requests a second; if not, give --trace-time-unit"));
    assert!(said(|at| if at == 0.0 { 0.0 } else { 1e12 + 300.0 * at }).contains("one pause"));
}
