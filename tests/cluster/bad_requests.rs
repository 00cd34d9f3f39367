//! What a client hears when its request cannot be served.

use std::{io::Write, net::TcpStream};

use serde_json::{Value, json};

use crate::rig::*;

#[test]
fn a_bad_request_gets_a_4xx_that_names_its_fault() {
    let server = Server::serve(&["--pool-tokens", "512"]);
    let refused = |path, body: &[u8], status, param: Value, cause: &str| {
        let (got, response) = server.post(path, body);
        let error = &response["error"];
        assert!(got == status && error["param"] == param && error["type"] == "invalid_request_error", "{got} {error}");
        assert!(error["message"].as_str().unwrap().contains(cause), "expected {cause:?} in {error}");
    };
    refused(TEXT, b"{\"prompt\": ", 400, Value::Null, "line 1 column 11");
    refused(TEXT, b"[]", 400, Value::Null, "JSON object");
    refused(TEXT, b"{\"prompt\": \"\xff\"}", 400, Value::Null, "UTF-8");
    refused(TEXT, &[b'['; 100_000], 400, Value::Null, "recursion");
    refused(TEXT, &vec![b' '; 5 << 20], 413, Value::Null, "2097152");
    refused("/v1/embeddings", b"", 404, Value::Null, "/v1/embeddings");
    refused("/v1/models", b"", 405, Value::Null, "POST /v1/models");

    let image = json!([{ "role": "user", "content": [{ "type": "image_url" }] }]);
    for (param, value, status, cause) in [
        ("model", json!("gpt-4"), 404, "gpt-4"),
        ("prompt", Value::Null, 400, "missing"),
        ("prompt", json!(""), 400, "empty"),
        ("prompt", json!([]), 400, "empty"),
        ("prompt", json!(["a", "b"]), 400, "one text"),
        ("prompt", json!([1, 259]), 400, "vocabulary"),
        ("prompt", json!(vec![5; 2000]), 400, "2000 tokens"),
        ("max_tokens", json!(600), 400, "pool of 512"),
        ("max_tokens", json!(u64::MAX), 400, "leaves"),
        ("max_tokens", json!(0), 400, "1 or more"),
        ("temperature", json!("hot"), 400, "0 to 2"),
        ("top_p", json!(1e300), 400, "0 to 1"),
        ("seed", json!(0.5), 400, "whole number"),
        ("stop", json!(vec!["a"; 17]), 400, "up to 16"),
        ("slo", json!("gold"), 400, "agent, batch, chat"),
        ("n", json!(2), 400, "cannot honour"),
        ("logprobs", json!(0), 400, "cannot honour"),
        ("max_token", json!(5), 400, "cannot honour"),
        ("messages", json!([]), 400, "list of messages"),
        ("messages", json!([7]), 400, "messages[0] needs the role"),
        ("messages", image, 400, "only text"),
    ] {
        let (path, base) = if param == "messages" { (CHAT, json!({})) } else { (TEXT, json!({ "prompt": "Hi" })) };
        refused(path, with(base, json!({ param: value })).to_string().as_bytes(), status, json!(param), cause);
    }

    let harmless = json!({ "n": 1, "presence_penalty": 0, "stop": null, "user": "u", "top_p": 0, "echo": false });
    let saved = format!("\u{feff}{:#}\n", with(request(1, 5, 5), harmless)).replace('\n', "\r\n");
    let utf16 = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
    for body in [saved.as_bytes(), &utf16] {
        assert_eq!(tokens(&server.post(TEXT, body).1), tokens(&server.ask(TEXT, &request(1, 5, 5))));
    }
    let endless = server.ask(CHAT, &json!({ "messages": [{ "role": "user", "content": "Hi" }], "ignore_eos": true }));
    assert_eq!(endless["usage"]["total_tokens"], 512);
    server.assert_nothing_is_held();
}

#[test]
fn only_health_needs_no_api_key() {
    let server = Server::serve(&["--prefill", "0", "--api-key", "sesame"]);
    let statuses = ["/health", "/v1/models", "/metrics", "/workers", "/decisions"].map(|path| server.get(path).0);
    assert_eq!((statuses, server.post(TEXT, "").0), ([200, 401, 401, 401, 401], 401));
    let with_key = server.agent.get(format!("{}/v1/models", server.url)).header("authorization", "bearer sesame");
    assert_eq!(with_key.call().unwrap().status(), 200);
}

#[test]
fn overload_gets_429_and_clients_that_hang_up_free_everything_at_any_stage() {
    let model = endless_model();
    let flags = ["--model", model.path().to_str().unwrap(), "--policy", "split", "--pool-tokens", "262144"];
    let server = Server::serve(&[&flags[..], &["--max-requests", "3", "--link-gbps", "0.001"]].concat());
    let mut decoding = server.stream(TEXT, &request(1, 10, 200_000));
    assert!(decoding.next().is_some());
    // The first is in mid-transfer for a minute, and the second queues behind it.
    let waiting = [2, 3].map(|seed| {
        let (body, mut socket) = (request(seed, 20_000, 5).to_string(), TcpStream::connect(&server.url[7..]).unwrap());
        write!(socket, "POST {TEXT} HTTP/1.1\r\nhost: h\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    });
    eventually("both workers hold pages", || {
        server.workers().iter().all(|worker| worker["pages"]["held"].as_u64() > Some(1200))
    });
    eventually("all three are under way", || server.metric("requests_under_way") == 3.0);
    let (status, refusal) = server.post(TEXT, request(4, 5, 5).to_string());
    assert!(status == 429 && refusal["error"]["type"] == "rate_limit_error", "{refusal}");

    drop((decoding, waiting));
    server.assert_nothing_is_held();
    assert_eq!(server.metric("ttft_seconds_count"), 1.0, "the waiting requests ran on");
    server.ask(TEXT, &request(4, 5, 5));
}

#[test]
fn a_request_that_gets_no_token_in_time_gets_504() {
    let server = Server::serve(&["--policy", "split", "--link-gbps", "0.001", "--timeout", "0.2"]);
    assert_eq!(server.post(TEXT, request(1, 1000, 5).to_string()).0, 504);
    server.assert_nothing_is_held();
}

#[test]
fn silent_and_slow_connections_keep_no_request_out_and_cut_no_answer() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let server = Server::serve(&[]);
    let files = Rlimit { current: Some(128), maximum: Some(128) };
    prlimit(Pid::from_raw(server.process.id() as i32), Resource::Nofile, files).unwrap();
    let crowd = |index: usize| {
        let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        let said = ["", "POST /v1/com", "POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"][index % 3];
        socket.write_all(said.as_bytes()).unwrap();
        socket
    };
    std::thread::scope(|scope| {
        let long = scope.spawn(|| server.ask(TEXT, &request(1, 8, 1000)));
        eventually("the long answer is under way", || long.is_finished() || server.metric("requests_under_way") > 0.0);
        let mut crowd = Vec::from_iter((0..200).map(crowd));
        assert_eq!(tokens(&server.ask(TEXT, &request(2, 8, 4))).as_array().unwrap().len(), 4);
        assert_eq!(tokens(&long.join().unwrap()).as_array().unwrap().len(), 1000);
        // Long before any time-out, the oldest was dropped to make room.
        crowd[0].set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
        assert_eq!(std::io::Read::read(&mut crowd[0], &mut [0]).unwrap(), 0);
    });
}

#[test]
fn a_prompt_far_past_the_context_is_refused_before_all_of_it_is_tokenized() {
    let server = Server::serve(&["--prefill", "0"]);
    let text = "ab cd é".repeat(200_000);
    for (path, body) in
        [(TEXT, json!({ "prompt": text })), (CHAT, json!({ "messages": [{ "role": "user", "content": text }] }))]
    {
        let (status, refusal) = server.post(path, body.to_string());
        assert_eq!(
            (status, &refusal["error"]["message"]),
            (400, &json!("the prompt has more than the limit of 1024 tokens"))
        );
    }
}

#[test]
fn stalled_uploads_give_way_to_a_request_that_arrives() {
    let server = Server::serve(&["--prefill", "0", "--max-requests", "1"]);
    let mut stalled = Vec::from_iter((0..3).map(|_| {
        let mut socket = TcpStream::connect(&server.url[7..]).unwrap();
        socket.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
        let _ = socket.write_all(
            format!("POST {TEXT} HTTP/1.1\r\ncontent-length: 2000001\r\n\r\n{}", " ".repeat(2_000_000)).as_bytes(),
        );
        socket
    }));
    let padded = request(1, 5, 5).to_string() + &" ".repeat(1_000_000);
    eventually("a whole request gets in", || server.post(TEXT, &padded).0 == 200);
    // It ends long before the time-out for a body, with an answer or a reset.
    let ended = std::io::Read::read(&mut stalled[0], &mut [0; 12]);
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
}

#[test]
fn a_client_that_stops_reading_loses_its_place() {
    let model = endless_model();
    let flags = ["--model", model.path().to_str().unwrap(), "--prefill", "0", "--pool-tokens", "262144"];
    let server = Server::serve(&[&flags[..], &["--max-requests", "1", "--timeout", "3"]].concat());
    let mut socket = TcpStream::connect(&server.url[7..]).unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 4096).unwrap();
    let body = with(request(1, 5, 200_000), json!({ "stream": true })).to_string();
    write!(socket, "POST {TEXT} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    std::io::Read::read_exact(&mut socket, &mut [0; 12]).unwrap();
    server.assert_nothing_is_held();
    server.ask(TEXT, &request(2, 5, 5));
}
