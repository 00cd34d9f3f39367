//! What a run shows, in a few plain sentences.

use super::{
    parts::{self, Parts},
    record::{Record, Source},
    serving::{Serving, Stack},
    units::time,
};

/// No model makes a token in less.
const BUFFERED_MS: f64 = 0.05;

pub(super) fn of(record: &Record) -> String {
    let summary = &record.summary;
    let mut sentences = Vec::new();
    match (parts::shares(record), summary.ttft_ms.p95) {
        (Some(shares), _) => sentences.push(largest_part(shares, record.serving)),
        (None, p95 @ Some(_)) => {
            sentences.push(format!("P95 TTFT is {}; the server gives no stages to blame.", time(p95)))
        }
        (None, None) => {}
    }
    let is_split = record.samples.iter().any(|sample| sample.route.as_deref() == Some("split"));
    if record.serving.stack.is_some() && is_split {
        sentences.push("Transfer's share is the router's estimate from its links, since no server times it.".into());
    }
    if let Some(error) = record.samples.iter().find_map(|sample| sample.error.as_ref()) {
        sentences.push(format!("{} of {} requests failed, the first with: {error}.", summary.failed, summary.requests));
    }
    let short = record.samples.iter().filter(|sample| sample.is_short).count();
    if short > 0 {
        sentences.push(format!("{short} of the answers ended early, so the load was lighter than the workload's."));
    }
    if record.source == Source::Measured && summary.tpot_ms.p50.is_some_and(|ms| ms < BUFFERED_MS) {
        sentences.push("Each answer came all at once, so something buffers it, and TTFT includes all of it.".into());
    }
    match record.highest_rate {
        Some(rate) => sentences.push(format!("The highest rate found within the SLO is {rate:.3} requests a second.")),
        None if !record.levels.is_empty() => sentences.push("No rate that was tried is within the SLO.".into()),
        None => {}
    }
    sentences.join(" ")
}

fn largest_part(shares: Parts, serving: Serving) -> String {
    let named = || parts::NAMES.into_iter().zip(shares);
    let share_of = |wanted| named().find(|(name, _)| *name == wanted).map_or(0.0, |(_, share)| share);
    let (part, share) = named().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    let percent = 100.0 * share;
    let what = describe(part, serving);
    let cure = cure(part, serving);
    // Another stack's stages mix compute with waits, so they do not say what a faster GPU would save.
    if serving.stack.is_some() {
        return format!("{what} is {percent:.0}% of the slowest requests' TTFT. {cure}");
    }
    let saved = 50.0 * share_of("prefill");
    let queue = if share_of("prefill_queue") > 0.05 { " in compute, and also shorten the queue" } else { "" };
    format!(
        "{what} is {percent:.0}% of the slowest requests' TTFT; a GPU twice as fast would save {saved:.0}%{queue}. {cure}"
    )
}

fn describe(part: &str, serving: Serving) -> &'static str {
    match (part, serving.stack) {
        ("tokenize", None) => "Tokenizing",
        ("tokenize", Some(_)) => "Reading the prompt",
        ("route", _) => "Waiting for a worker",
        ("prefill_queue", _) => "Queueing for prefill",
        ("prefill", None) => "Prefill compute",
        ("prefill", Some(_)) => "Prefill, with any wait inside its server,",
        ("reserve", None) => "Waiting for decode memory, or for a place in a batch,",
        ("reserve", Some(_)) => "Waiting for decode memory",
        ("transfer", _) => "Transfer",
        ("decode_queue", None) => "Waiting for a decode step",
        ("decode_queue", Some(Stack::Vllm)) => "The decode server's step for the prompt's last token, with its wait,",
        ("decode_queue", Some(Stack::Sglang)) => "Waiting for the decode server's first token",
        ("emit", _) => "Messaging",
        _ => "Time outside the server",
    }
}

/// It names a setting only if that is known to be off, and can be turned on.
fn cure(part: &str, serving: Serving) -> &'static str {
    let could_adapt = serving.always_splits && serving.stack != Some(Stack::Sglang);
    match part {
        "tokenize" if serving.stack.is_some() => "Give the router and the servers more cores.",
        "tokenize" => "Give the router more cores.",
        "route" => "Workers were starting or failing.",
        "prefill_queue" if could_adapt => "Add prefill capacity, or let --policy adaptive deflect.",
        "prefill_queue" => "Add prefill capacity.",
        "prefill" if serving.stack.is_some() => "Add prefill capacity, faster compute or more prefix reuse.",
        "prefill" => "Faster compute or more prefix reuse shortens that.",
        "reserve" if could_adapt => "Add decode workers, or let --policy adaptive keep requests on prefill workers.",
        "reserve" if serving.stack.is_some() => "Add decode memory.",
        "reserve" => "Add decode workers. More memory helps only if the inter-token limit allows a larger batch.",
        "transfer" if serving.sends_in_bulk => "Send layer by layer, or use a faster link.",
        "transfer" => "Use a faster link.",
        "decode_queue" => "Add decode capacity, or use shorter steps there.",
        "emit" => "Check the path between the router and its workers.",
        _ => "Check the path to the server, and that the load generator keeps up.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn when_all_is(part: &str, serving: Serving) -> String {
        largest_part(parts::NAMES.map(|name| f64::from(name == part)), serving)
    }

    #[test]
    fn a_setting_is_advised_only_if_it_is_off_and_can_be_turned_on() {
        let unknown = Serving::default();
        let all_off = Serving { stack: None, always_splits: true, sends_in_bulk: true };
        for (part, setting) in [("transfer", "layer by layer"), ("prefill_queue", "adaptive"), ("reserve", "adaptive")]
        {
            assert!(when_all_is(part, all_off).contains(setting), "{part}");
            assert!(!when_all_is(part, unknown).contains(setting), "{part}");
        }
        assert!(!when_all_is("prefill_queue", Serving { stack: Some(Stack::Sglang), ..all_off }).contains("adaptive"));
    }

    #[test]
    fn every_part_has_its_own_words() {
        for stack in [None, Some(Stack::Vllm), Some(Stack::Sglang)] {
            let serving = Serving { stack, ..Serving::default() };
            for words in [describe, cure] {
                let distinct = std::collections::HashSet::from(parts::NAMES.map(|part| words(part, serving)));
                assert_eq!(distinct.len(), parts::NAMES.len());
            }
        }
    }
}
