//! The account of a request: its options, what was predicted for each, and what its first token really took.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use kvfabric_scheduler::{Candidate, Prediction, Seconds};
use parking_lot::Mutex;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Policy, fleet::Placement};
pub(super) use crate::STAGES;
use crate::messages::{Arrival, Layers, Prefilled};

const KEPT: usize = 1024;

/// Moments on the router's clock.
pub(super) struct Clocks {
    pub(super) came: Instant,
    pub(super) tokenized: Instant,
    /// The last attempt.
    pub(super) placed: Instant,
    pub(super) first_token: Option<Instant>,
}

#[derive(Clone, Serialize)]
pub(super) struct Choice {
    pub(super) route: &'static str,
    prefill_worker: Option<Arc<str>>,
    decode_worker: Option<Arc<str>>,
    /// Those that the worker which prefills is thought to have.
    cached_tokens: usize,
    predicted_ttft_ms: f64,
    #[serde(serialize_with = "named_stages")]
    predicted_stages_ms: [Seconds; 4],
    score_ms: f64,
}

/// What a request is known by.
#[derive(Clone)]
pub(super) struct Names {
    /// A client may give two requests one id, so this tells them apart.
    serial: u64,
    request: String,
    pub(super) response: String,
    pub(super) handoff: Option<String>,
}

impl Names {
    pub(super) fn new(request: &str, response: &str) -> Self {
        Self { serial: fastrand::u64(..), request: request.into(), response: response.into(), handoff: None }
    }
}

pub(super) struct Record {
    pub(super) names: Names,
    pub(super) chosen: Choice,
    options: Vec<Choice>,
    policy: Policy,
    attempts: usize,
    /// None until the first token.
    pub(super) actual: Option<Actual>,
    pub(super) layers: Option<Layers>,
}

pub(super) struct Actual {
    pub(super) ttft: Seconds,
    /// In the order of [`STAGES`].
    pub(super) stages: [Seconds; 8],
    /// Of the time from the decision on, as a share of that time.
    pub(super) prediction_error: f64,
    /// What the worker that prefilled did not have to compute. Tokens that were only handed off do not count.
    pub(super) cached: usize,
    pub(super) bytes: usize,
}

impl Record {
    pub(super) fn new(
        names: &Names,
        placed: &Placement,
        attempts: usize,
        clocks: &Clocks,
        times: (Prefilled, Arrival),
    ) -> Self {
        let before = (clocks.placed - clocks.came).as_secs_f64();
        let choice = |&Candidate { route, predicted, score, cached, .. }: &Candidate| {
            let Prediction { prefill_queue, prefill, reserve, transfer, .. } = predicted;
            let [prefill_worker, decode_worker] =
                <[_; 2]>::from(route.workers()).map(|id| placed.names.get(&id).cloned());
            Choice {
                route: route.name(),
                prefill_worker,
                decode_worker,
                cached_tokens: cached,
                predicted_ttft_ms: ms(before + predicted.ttft()),
                predicted_stages_ms: [prefill_queue, prefill, reserve, transfer],
                score_ms: ms(before + score),
            }
        };
        let actual = clocks.first_token.map(|first_token| {
            let (ttft, Prefilled { cached, bytes, .. }) = ((first_token - clocks.came).as_secs_f64(), times.0);
            let prediction_error = (placed.decision.chosen.predicted.ttft() / (ttft - before) - 1.0).abs();
            Actual { ttft, stages: stages(clocks, ttft, times), prediction_error, cached, bytes }
        });
        let (chosen, options) =
            (choice(&placed.decision.chosen), placed.decision.candidates.iter().map(choice).collect());
        Self { names: names.clone(), chosen, options, policy: placed.policy, attempts, actual, layers: None }
    }

    /// What a response carries.
    pub(super) fn summary(&self) -> Value {
        let (chosen, actual) = (&self.chosen, self.actual.as_ref());
        json!({
            "policy": kvfabric_command::flags::label(self.policy),
            "route": chosen.route,
            "prefill_worker": chosen.prefill_worker,
            "decode_worker": chosen.decode_worker,
            "attempts": self.attempts,
            "predicted_ttft_ms": chosen.predicted_ttft_ms,
            "predicted_stages_ms": in_ms(&STAGES[2..], &chosen.predicted_stages_ms),
            "ttft_ms": actual.map(|actual| ms(actual.ttft)),
            "stages_ms": actual.map(|actual| in_ms(&STAGES, &actual.stages)),
            "kv_bytes": actual.map(|actual| actual.bytes),
        })
    }

    fn explain(&self, in_full: bool) -> Value {
        let mut explained = self.summary();
        if in_full {
            explained["layers"] = json!(self.layers);
        }
        explained["id"] = json!(self.names.response);
        explained["request_id"] = json!(self.names.request);
        explained["options"] = json!(self.options);
        explained
    }
}

/// Each span comes from one clock. `emit` is what none of them saw: the messages between router and workers.
fn stages(clocks: &Clocks, ttft: Seconds, (prefilled, arrival): (Prefilled, Arrival)) -> [Seconds; 8] {
    let Prefilled { queue, reserve, prefill, exposed, .. } = prefilled;
    // A receiver waits for room from the start of prefill, which hides that much of the wait.
    let waited = (arrival.reserve - prefill).min(exposed).max(0.0);
    let [tokenize, route] =
        [clocks.tokenized - clocks.came, clocks.placed - clocks.tokenized].map(|span| span.as_secs_f64());
    let mut left = ttft;
    // A sender may note its commit only after the receiver has, so spans can overlap by a moment. The later gives way.
    [tokenize, route, queue, prefill, reserve + waited, exposed - waited, arrival.held, Seconds::INFINITY].map(|span| {
        let span = span.min(left).max(0.0);
        left -= span;
        span
    })
}

fn named_stages<S: Serializer>(predicted: &[Seconds; 4], serializer: S) -> Result<S::Ok, S::Error> {
    in_ms(&STAGES[2..], predicted).serialize(serializer)
}

fn in_ms(names: &[&str], spans: &[Seconds]) -> Value {
    names.iter().zip(spans).map(|(&name, &span)| (name, ms(span))).collect()
}

pub(super) fn ms(seconds: Seconds) -> f64 {
    (seconds * 1e6).round() / 1e3
}

/// The latest requests' records, oldest first. Each has its serial beside it, so that a search touches none of them.
#[derive(Default)]
pub(super) struct Records(Mutex<VecDeque<(u64, Arc<Record>)>>);

impl Records {
    /// Replaces the same request's earlier record.
    pub(super) fn put(&self, record: Arc<Record>) {
        let mut records = self.0.lock();
        match records.iter_mut().rfind(|(serial, _)| *serial == record.names.serial) {
            Some((_, known)) => *known = record,
            None => records.push_back((record.names.serial, record)),
        }
        if records.len() > KEPT {
            records.pop_front();
        }
    }

    pub(super) fn explain(&self, name: Option<&str>) -> Vec<Value> {
        let records = self.0.lock().clone();
        records
            .iter()
            .map(|(_, record)| record)
            .filter(|record| name.is_none_or(|name| name == record.names.response || name == record.names.request))
            .map(|record| record.explain(name.is_some()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn in_whole_ms(ttft: Seconds, times: (Prefilled, Arrival)) -> [u64; 8] {
        let (came, ms) = (Instant::now(), Duration::from_millis(1));
        let clocks = Clocks { came, tokenized: came + ms, placed: came + 3 * ms, first_token: None };
        stages(&clocks, ttft, times).map(|span| (span * 1e3).round() as u64)
    }

    #[test]
    fn only_the_wait_for_room_that_outlasts_prefill_counts_as_reserve() {
        let sent = Prefilled { queue: 0.01, prefill: 0.1, exposed: 0.07, ..Prefilled::default() };
        assert_eq!(in_whole_ms(0.19, (sent, Arrival { reserve: 0.15, held: 0.004 })), [1, 2, 10, 100, 50, 20, 4, 3]);
        assert_eq!(in_whole_ms(0.19, (sent, Arrival { reserve: 0.09, held: 0.0 })), [1, 2, 10, 100, 0, 70, 0, 7]);
        assert_eq!(in_whole_ms(0.18, (sent, Arrival::default())), [1, 2, 10, 100, 0, 67, 0, 0]);
    }
}
