//! The routes that only tell how things stand.

use std::sync::atomic::Ordering::Relaxed;

use axum::{
    Json,
    extract::{Path, State},
    http::{StatusCode, header},
    response::IntoResponse,
};
use serde_json::{Value, json};

use super::{
    Shared,
    error::{ApiError, Result},
};
use crate::router::{
    fleet::{Worker, Workers},
    metrics,
};

pub(super) async fn health(State(router): Shared) -> (StatusCode, Json<Value>) {
    match router.fleet.is_ready() {
        true => (StatusCode::OK, Json(json!({ "status": "ready" }))),
        false if router.fleet.is_closed() => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "status": "stopping" }))),
        false => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "status": "waiting for workers" }))),
    }
}

pub(super) async fn live() -> Json<Value> {
    Json(json!({ "status": "alive" }))
}

pub(super) async fn metrics(State(router): Shared) -> impl IntoResponse {
    let present = router.fleet.view(|workers| metrics::snapshot(workers, router.under_way()));
    ([(header::CONTENT_TYPE, crate::OPEN_METRICS)], router.metrics.encode(&present))
}

pub(super) async fn workers(State(router): Shared) -> Json<Value> {
    Json(router.fleet.view(|workers| {
        let mut sorted = Vec::from_iter(workers.values());
        sorted.sort_by_key(|worker| &worker.name);
        sorted.into_iter().map(|worker| describe(worker, workers, router.layers.load(Relaxed))).collect()
    }))
}

pub(super) async fn decisions(State(router): Shared) -> Json<Vec<Value>> {
    Json(router.records.explain(None))
}

pub(super) async fn decision(State(router): Shared, Path(id): Path<String>) -> Result<Json<Value>> {
    let unknown = || ApiError::new(StatusCode::NOT_FOUND, "not_found", "no recent response has that id");
    router.records.explain(Some(&id)).pop().map(Json).ok_or_else(unknown)
}

fn describe(Worker { name, hello, status, links, .. }: &Worker, all: &Workers, layers: usize) -> Value {
    let links = links.iter().filter_map(|(to, link)| {
        let (to, estimate) = (&all.get(to)?.name, link.estimate);
        let [latency_ms, backlog_ms] = [estimate.latency, estimate.backlog].map(|seconds| seconds * 1e3);
        let gbps = estimate.rate * 8.0 / 1e9;
        Some(json!({ "to": to, "lane": link.lane, "gbps": gbps, "latency_ms": latency_ms, "backlog_ms": backlog_ms }))
    });
    json!({
        "address": name,
        "role": hello.role,
        "device": hello.device,
        "layers": layers,
        "token_bytes": hello.model.token_bytes,
        "pool_tokens": status.load.pages * hello.model.block_tokens,
        "chunk_tokens": status.load.pace.chunk_tokens,
        "draining": status.load.draining,
        "jobs": status.load.jobs.len(),
        "pages": Value::from_iter(status.pages()),
        "preemptions": status.preemptions,
        "step_cost_s": status.load.pace.cost,
        "cold_start_ms": hello.cold_start.in_ms(),
        "links": Value::from_iter(links),
    })
}
