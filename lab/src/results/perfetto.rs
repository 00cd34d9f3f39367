//! A run in Chrome's trace event format, which Perfetto opens. Times in it are microseconds.

use serde_json::{Value, json};

use super::{parts, record::Record};

/// Perfetto's page gets slow past a few hundred thousand slices.
const MAX_REQUESTS: usize = 20_000;

pub(super) fn trace(record: &Record) -> Value {
    let named =
        |kind, pid, tid, name| json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } });
    let slice = |pid, tid: usize, name: &str, from_ms: f64, ms: f64| json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": from_ms * 1e3, "dur": ms * 1e3 });
    let mut events = vec![named("process_name", 1, 0, "Requests"), named("process_name", 2, 0, "One hand-off")];
    // A track takes the next request once its last has ended.
    let mut tracks: Vec<f64> = Vec::new();
    for sample in record.samples.iter().take(MAX_REQUESTS) {
        let mut at = 1e3 * sample.due_s;
        let track = tracks.iter().position(|&free| free <= at).unwrap_or(tracks.len());
        tracks.resize(tracks.len().max(track + 1), 0.0);
        tracks[track] = at + sample.total_ms;
        let ttft = sample.ttft_ms.unwrap_or(sample.total_ms);
        let before = match sample.stages_ms {
            Some(stages) => Vec::from_iter(parts::NAMES.into_iter().zip(parts::of(ttft, stages))),
            None => vec![(if sample.ttft_ms.is_some() { "first token" } else { "failed" }, ttft)],
        };
        for (name, ms) in before.into_iter().chain([("decode", sample.total_ms - ttft)]).filter(|(_, ms)| *ms > 0.0) {
            events.push(slice(1, track + 1, name, at, ms));
            at += ms;
        }
    }
    for (track, (name, spans)) in
        record.layers.iter().flat_map(|all| [("compute", &all.compute), ("transfer", &all.transfer)]).enumerate()
    {
        events.push(named("thread_name", 2, track + 1, name));
        // Slices in flight overlap, which a track cannot show.
        let mut free = 0.0;
        for &(layer, from, until) in spans {
            let from = from.max(free);
            free = until.max(from);
            events.push(slice(2, track + 1, &format!("layer {layer}"), from, free - from));
        }
    }
    json!({ "displayTimeUnit": "ms", "traceEvents": events })
}
