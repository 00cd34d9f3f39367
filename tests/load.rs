//! `bench serve` and its report, against a scripted server.

mod common;

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use common::*;
use serde_json::{Value, json};

const NAME: &str = "<script>console.error('ran')</script><img src=http://127.0.0.1:9/x>";

/// It answers by `max_tokens`: 1 gets status 429, 2 is cut, 3 stalls, and any other gets that many tokens.
fn server() -> (String, Arc<Mutex<Vec<Value>>>) {
    let (listener, bodies) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<Value>>>::default());
    let (url, seen) = (format!("http://{}", listener.local_addr().unwrap()), bodies.clone());
    thread::spawn(move || {
        for socket in listener.incoming() {
            let seen = seen.clone();
            thread::spawn(move || answer(socket?, &seen));
        }
    });
    (url, bodies)
}

fn answer(mut socket: TcpStream, seen: &Mutex<Vec<Value>>) -> std::io::Result<()> {
    let mut reader = BufReader::new(socket.try_clone()?);
    let head = Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let mut reply = |status: u16, body: &str| write!(socket, "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{body}");
    if head[0].starts_with("GET") {
        return reply(200, &json!({ "data": [{ "id": NAME }] }).to_string());
    }
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
    let body: Value = serde_json::from_reader(reader.by_ref().take(length))?;
    seen.lock().unwrap().push(body.clone());
    let token = "data: {\"choices\": [{\"text\": \"é\"}]}\n\n";
    let stages = json!({ "route": "split", "stages_ms": { "prefill": 1, "transfer": 30 } });
    let end = json!({ "choices": [{ "text": "", "finish_reason": "length" }], "kvfabric": stages });
    match body["max_tokens"].as_u64().unwrap() as usize {
        1 => reply(429, &json!({ "error": { "message": NAME } }).to_string()),
        2 => reply(200, token),
        3 => reply(200, token).and(reader.read_to_end(&mut Vec::new()).map(drop)),
        tokens => {
            thread::sleep(Duration::from_millis(40));
            reply(200, &format!("{}data: {end}\n\ndata: [DONE]\n\n", token.repeat(tokens)))
        }
    }
}

fn write_trace(folder: &Path, outputs: &[usize]) -> String {
    let line = |(at, output)| json!({ "timestamp": at, "input_length": 600, "output_length": output, "hash_ids": [0, at + 1] });
    fs::write(
        folder.join("trace"),
        outputs.iter().enumerate().map(|one| format!("{}\n", line(one))).collect::<String>(),
    )
    .unwrap();
    folder.join("trace").display().to_string()
}

#[test]
fn failures_count_against_goodput_and_the_report_shows_a_servers_text_as_text() {
    let ((url, bodies), folder) = (server(), tempfile::tempdir().unwrap());
    let [record, page, timeline] =
        ["run.json", "run.html", "trace.json"].map(|name| folder.path().join(name).display().to_string());
    let trace = write_trace(folder.path(), &[9, 1, 2, 3, 5]);
    let flags = ["--slo", "batch", "--timeout", "5", "--warm-up", "1", "--record", &record, "--perfetto", &timeline];
    let run = json(&[&["bench", "serve", "--url", &url, "--trace", &trace], &flags[..]].concat());
    let counts = ["requests", "failed", "output_tokens", "slo_attainment"].map(|name| run[name].as_f64().unwrap());
    assert_eq!((counts, &run["warm_up"]["output_tokens"]), ([5.0, 3.0, 14.0, 0.4], &json!(9)));
    assert!(run["ttft_ms"]["p50"].as_f64().unwrap() >= 40.0 && run["server_ttft_ms"]["p50"] == 31.0);

    let prompts = Vec::from_iter(bodies.lock().unwrap().iter().map(|body| body["prompt"].as_array().unwrap().clone()));
    let shared = |a: usize, b: usize| (prompts[a][..512] == prompts[b][..512], prompts[a][512..] == prompts[b][512..]);
    assert_eq!((prompts[1].len(), shared(1, 2), shared(0, 1)), (600, (true, false), (false, false)));
    let events = serde_json::from_slice::<Value>(&fs::read(timeline).unwrap()).unwrap();
    assert_eq!(events["traceEvents"].as_array().unwrap().iter().filter(|event| event["dur"] == 30_000.0).count(), 2);

    let saved = format!("{GOLDENS}/record-1.json");
    assert_eq!(json(&["report", &record, "--compare", &saved, "--report", &page]), run);
    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr", "--dump-dom"]);
    chromium.args(["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]);
    let shown = match chromium
        .arg(format!("--user-data-dir={}", folder.path().display()))
        .arg(format!("file://{page}"))
        .output()
    {
        Ok(shown) => shown,
        Err(why) => return skip("the report in Chromium", why),
    };
    let [dom, log] = [shown.stdout, shown.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!log.contains("CONSOLE"), "{log}");
    assert!(dom.contains("&lt;script&gt;console") && !dom.contains("<script") && !dom.contains("<img"));
    assert_eq!(dom.matches("<svg").count(), 4 + 6);
}

#[test]
fn a_sweep_doubles_while_it_passes_and_a_closed_loop_ignores_the_times() {
    let ((url, bodies), folder) = (server(), tempfile::tempdir().unwrap());
    let trace = write_trace(folder.path(), &[4, 4]);
    let run =
        |more: &[&str]| json(&[&["bench", "serve", "--url", &url, "--trace", &trace, "--slo", "batch"], more].concat());
    let swept = run(&["--sweep", "--rate", "128"]);
    assert_eq!(
        (swept["highest_rate"].as_f64().unwrap().round(), swept["levels"].as_array().unwrap().len()),
        (65_536.0, 10)
    );
    assert!(run(&["--concurrency", "1", "--api", "chat", "--plain"])["duration_s"].as_f64().unwrap() >= 0.08);
    let last = bodies.lock().unwrap().pop().unwrap();
    assert!(last["ignore_eos"].is_null() && last["messages"][0]["content"].as_str().unwrap().split(' ').count() == 600);

    run(&["--concurrency", "1", "--api", "chat"]);
    let last = bodies.lock().unwrap().pop().unwrap();
    assert!(last["ignore_eos"] == true && last["return_token_ids"].is_null(), "SGLang would refuse {last}");
}

#[test]
fn what_cannot_work_is_refused_before_any_request() {
    let ((url, bodies), folder) = (server(), tempfile::tempdir().unwrap());
    let newer = folder.path().join("newer.json").display().to_string();
    fs::write(&newer, "{\"version\": 2}").unwrap();
    for (flags, cause) in [
        (["--report", "/nowhere/r.html"], "cannot be written"),
        (["--compare", &newer], "has version 2"),
        (["--trace", &newer], "line 1"),
        (["--rate", "0"], "use a number"),
    ] {
        assert_fails(kvfabric(&["bench", "serve", "--url", &url]).args(flags).output().unwrap(), 2, cause);
    }
    assert!(bodies.lock().unwrap().is_empty());
    let refused = write_trace(folder.path(), &[1]);
    assert_fails(kvfabric(&["bench", "serve", "--url", &url, "--trace", &refused]).output().unwrap(), 1, "status 429");
}
