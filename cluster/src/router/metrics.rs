//! What Prometheus reads. Labels hold only addresses and the program's own words, never a client's or a worker's text.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use super::{
    fleet::Workers,
    record::{Record, STAGES},
};
use crate::worker::role_name;

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

pub(super) struct Metrics {
    registry: Registry,
    ttft: Histogram,
    stages: Family<Labels, Histogram, fn() -> Histogram>,
    pub(super) inter_token: Histogram,
    prediction_error: Histogram,
    requests: Family<Labels, Counter>,
    deflections: Counter,
    pub(super) retries: Counter,
    errors: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    kv_bytes: Counter,
}

/// From 100 µs to two minutes.
fn times() -> Histogram {
    Histogram::new(exponential_buckets(1e-4, 2.0, 21))
}

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub(super) fn new() -> Self {
        let mut registry = Registry::with_prefix("kvfabric");
        let (all, errors) = (&mut registry, Histogram::new([0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 1.0, 2.0]));
        let stages = Family::new_with_constructor(times as fn() -> Histogram);
        STAGES.iter().for_each(|stage| drop(stages.get_or_create(&label("stage", stage))));
        Self {
            ttft: add(all, "ttft_seconds", "Time to first token", times()),
            stages: add(all, "ttft_stage_seconds", "Its stages, which add up to it", stages),
            inter_token: add(all, "inter_token_seconds", "Gaps between later tokens", times()),
            prediction_error: add(
                all,
                "prediction_error_ratio",
                "The predicted time's error over the real one",
                errors,
            ),
            requests: add(all, "requests", "Requests that were placed, by their last route", Family::default()),
            deflections: add(all, "deflections", "Those that a decode worker prefilled", Counter::default()),
            retries: add(all, "retries", "Times that a request was placed again", Counter::default()),
            errors: add(all, "errors", "Requests that were refused or failed, by status", Family::default()),
            tokens: add(all, "tokens", "Tokens of prompts, cached ones among them, and answers", Family::default()),
            kv_bytes: add(all, "handoff_bytes", "KV handed off for requests", Counter::default()),
            registry,
        }
    }

    pub(super) fn count(&self, record: &Record, prompt_tokens: usize, answer_tokens: usize) {
        self.requests.get_or_create(&label("route", record.chosen.route)).inc();
        self.deflections.inc_by(u64::from(record.chosen.route == "deflected"));
        let Some(actual) = &record.actual else { return };
        self.ttft.observe(actual.ttft);
        for (stage, span) in STAGES.iter().zip(actual.stages) {
            self.stages.get_or_create(&label("stage", stage)).observe(span);
        }
        self.prediction_error.observe(actual.prediction_error);
        for (kind, tokens) in [("prompt", prompt_tokens), ("cached", actual.cached), ("answer", answer_tokens)] {
            self.tokens.get_or_create(&label("kind", kind)).inc_by(tokens as u64);
        }
        self.kv_bytes.inc_by(actual.bytes as u64);
    }

    pub(super) fn count_error(&self, status: u16) {
        self.errors.get_or_create(&label("status", status)).inc();
    }

    /// In the OpenMetrics text format. `present` comes from [`snapshot`].
    pub(super) fn encode(&self, present: &Registry) -> String {
        let mut page = String::new();
        let written = text::encode_registry(&mut page, &self.registry).and_then(|()| text::encode(&mut page, present));
        written.expect("a string takes any text");
        page
    }
}

/// The workers as they are now, so that one which has left leaves no stale series.
pub(super) fn snapshot(workers: &Workers, under_way: usize) -> Registry {
    let mut registry = Registry::with_prefix("kvfabric");
    let all = &mut registry;
    let preemptions: Family<Labels, Counter> =
        add(all, "preemptions", "Requests that gave up their pages", Family::default());
    let mut gauges = |name: &str, help: &str| add(all, name, help, Gauges::default());
    gauges("requests_under_way", "Requests that this router has let in").get_or_create(&vec![]).set(under_way as f64);
    let jobs = gauges("worker_jobs", "Requests on a worker, from any router");
    let pages = gauges("pool_pages", "A worker's pages that are held, only cached, or free");
    let cold_start = gauges("cold_start_seconds", "The phases of a worker's start");
    let rate = gauges("link_bytes_per_second", "The sender's estimate of a link");
    let latency = gauges("link_latency_seconds", "What an empty hand-off takes");
    let backlog = gauges("link_backlog_seconds", "What the link needs for the bytes released to it");

    for worker in workers.values() {
        let (status, load) = (&worker.status, &worker.status.load);
        let named = [label("worker", &worker.name), label("role", role_name(worker.hello.role))].concat();
        let with = |name, value: &str| [named.clone(), label(name, value)].concat();
        jobs.get_or_create(&named).set(load.jobs.len() as f64);
        preemptions.get_or_create(&named).inc_by(status.preemptions);
        for (state, count) in status.pages() {
            pages.get_or_create(&with("state", state)).set(count as f64);
        }
        for (phase, seconds) in worker.hello.cold_start.phases() {
            cold_start.get_or_create(&with("phase", phase)).set(seconds);
        }
        for (to, link) in worker.links.iter().filter_map(|(to, link)| Some((workers.get(to)?, link.estimate))) {
            let ends = [label("from", &worker.name), label("to", &to.name)].concat();
            for (gauge, value) in [(&rate, link.rate), (&latency, link.latency), (&backlog, link.backlog)] {
                gauge.get_or_create(&ends).set(value);
            }
        }
    }
    registry
}
