//! What the router says to vLLM and to our connector in it, and how it reads their answers.

use std::sync::atomic::Ordering::Relaxed;

use axum::{body::Bytes, http::Request};
use serde_json::{Value, json};

use super::{
    document::Document,
    engine::Engine,
    forward::Order,
    load::Page,
    prefill::{PrefillFault, Report},
    server::{Description, Server, VERSION},
    stack::{Handoff, Requests},
};
use crate::client::{self, Fault, Result};

pub(super) const LOAD_PATH: &str = "/metrics";
/// Tells a decode server to load the prompt, however long it is.
const WHOLE_PROMPT: u32 = i32::MAX as u32;

/// It costs each engine a prompt of one token.
pub(super) async fn describe_all(server: &Server) -> Result<Vec<(Option<usize>, Description)>> {
    let any = describe(server, None).await?;
    if any.dp_size <= 1 {
        return Ok(vec![(None, any)]);
    }
    let mut all = Vec::new();
    for rank in 0..any.dp_size {
        all.push((Some(rank), describe(server, Some(rank)).await?));
    }
    Ok(all)
}

async fn describe(server: &Server, rank: Option<usize>) -> Result<Description> {
    let body = json!({ "prompt": [0], "max_tokens": 1, "kv_transfer_params": { "kvfabric": { "describe": true } } });
    let answer = client::json(server.complete(rank, body).await?).await?;
    Description::of(&answer["kv_transfer_params"])
        .ok_or_else(|| Fault::new("it has no kvfabric connector of this version; see --kv-transfer-config"))
}

pub(super) fn requests(order: &Order, handoff: &Handoff<'_>) -> Requests {
    let Description { ranks, siblings, .. } = &handoff.sender.description;
    let mut body = order.api.for_prefill(&order.body);
    let entry = json!({ "id": handoff.id, "describe": true, "siblings": siblings });
    body.set("kv_transfer_params", json!({ "do_remote_decode": true, "kvfabric": entry }));
    let offer =
        json!({ "version": VERSION, "id": handoff.id, "ranks": ranks, "tokens": WHOLE_PROMPT, "siblings": siblings });
    Requests {
        for_prefill: order.head.with(body.to_bytes()),
        for_decode: with_params(order, json!({ "do_remote_prefill": true, "kvfabric": offer })),
    }
}

/// For a server that does it all.
pub(super) fn request_alone(order: &Order) -> Request<Bytes> {
    if order.is_streamed {
        return order.head.with(order.body.to_bytes());
    }
    with_params(order, json!({ "kvfabric": {} }))
}

fn with_params(order: &Order, mut params: Value) -> Request<Bytes> {
    if !order.is_streamed {
        params["kvfabric"]["timed"] = json!(true);
    }
    let mut body = order.body.clone();
    body.set("kv_transfer_params", params);
    order.head.with(body.to_bytes())
}

pub(super) fn read_prefill(engine: &Engine, answer: &Bytes) -> std::result::Result<Report, PrefillFault> {
    let answer =
        Document::parse(answer).map_err(|_| PrefillFault::Unreachable(Fault::new("its answer is not JSON")))?;
    let params: Value = answer.get("kv_transfer_params").unwrap_or_default();
    let described = Description::of(&params).filter(|_| params["do_remote_prefill"] == true);
    let described = described.ok_or_else(|| PrefillFault::NoOffer(Fault::new("a prefill server offered no KV")))?;
    // vLLM 0.32 ignores the choice of an engine on one of its routes.
    if described.dp_rank != engine.description.dp_rank {
        return Err(PrefillFault::NoOffer(Fault::new("another engine than the chosen one computed the prompt")));
    }
    *engine.store.lock() = described.store_access();
    if described.ranks != engine.description.ranks {
        engine.has_restarted.store(true, Relaxed);
        return Err(PrefillFault::Unreachable(Fault::new("it has restarted")));
    }
    Ok(Report {
        usage: answer.get("usage").unwrap_or_default(),
        cached: params["remote_prefill_cached_tokens"].as_u64().map(|cached| cached as usize),
        seconds: described.prefill_seconds,
        links: described.links,
        delivered: None,
    })
}

pub(super) fn read_load(page: &[u8]) -> Page {
    let mut read = Page::default();
    for (name, engine, value) in String::from_utf8_lossy(page).lines().filter_map(sample) {
        let gauges = read.by_engine.entry(engine).or_default();
        match name {
            "num_requests_running" => gauges.running = value as usize,
            "num_requests_waiting" => gauges.waiting = value as usize,
            "kv_cache_usage_perc" => gauges.used = value.clamp(0.0, 1.0),
            "generation_tokens_total" => read.progress += value,
            _ => {}
        }
    }
    read
}

fn sample(line: &str) -> Option<(&str, usize, f64)> {
    let (name, rest) = line.strip_prefix("vllm:")?.split_once('{')?;
    let (labels, value) = rest.rsplit_once('}')?;
    let (engine, _) = labels.split_once("engine=\"")?.1.split_once('"')?;
    Some((name, engine.parse().ok()?, value.trim().parse().ok().filter(|value: &f64| value.is_finite())?))
}

#[cfg(test)]
mod tests {
    use super::{super::load::Gauges, *};

    #[test]
    fn each_engine_has_its_own_gauges() {
        let text = r#"# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a} b"} 3.0
vllm:num_requests_waiting{engine="1",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="1",model_name="m",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="1",model_name="m"} NaN
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 2.5e-01
vllm:generation_tokens_total{engine="0",model_name="m"} 5.0
vllm:generation_tokens_total{engine="1",model_name="m"} 6.0"#;
        let first = Gauges { running: 3, waiting: 0, used: 0.25 };
        let second = Gauges { running: 0, waiting: 2, used: 0.0 };
        assert_eq!(read_load(text.as_bytes()), Page { by_engine: [(0, first), (1, second)].into(), progress: 11.0 });
    }
}
