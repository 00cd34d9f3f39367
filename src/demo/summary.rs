//! The demo's result, as JSON and as text.

use std::time::Duration;

use kvfabric_lab::demo::Trace;
use serde::{Serialize, Serializer};

use super::args::{Args, Mode};
use crate::{
    clock::{Stamp, ms},
    output::size,
};

/// A longer prompt is shown by its start and its end.
const SHOWN_CHARACTERS: usize = 1000;

/// What the demo itself knows of the request.
pub(super) struct Request {
    pub(super) model: String,
    pub(super) device: &'static str,
    pub(super) text: String,
    pub(super) prompt: Vec<u32>,
    pub(super) answer: String,
    pub(super) started: Stamp,
    pub(super) tokenized: Stamp,
    pub(super) kv_identical: Option<bool>,
    /// What the same KV took when it was sent again, all at once.
    pub(super) bulk: Option<Duration>,
}

#[derive(Serialize)]
pub(super) struct Summary {
    model: String,
    mode: Mode,
    device: &'static str,
    transport: String,
    lane: Option<String>,
    link_gbps: Option<f64>,
    prompt: String,
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
    text: String,
    kv_bytes: usize,
    wire_bytes: usize,
    kv_identical: Option<bool>,
    ttft_ms: f64,
    #[serde(serialize_with = "as_map")]
    stages_ms: [(&'static str, f64); 8],
    handoff_ms: Option<Handoff>,
    bulk_ms: Option<f64>,
    decode_tok_s: Option<f64>,
}

#[derive(Serialize)]
struct Handoff {
    queued: f64,
    wire: f64,
    exposed: f64,
}

fn as_map<S: Serializer>(stages: &[(&str, f64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(stages.iter().copied())
}

/// The prompt, with a mark before each line.
pub(super) fn quote(prompt: &str) -> String {
    let characters = Vec::from_iter(prompt.chars());
    let shown = match characters.len().saturating_sub(SHOWN_CHARACTERS) {
        0 => prompt.to_owned(),
        left_out => {
            let (start, rest) = characters.split_at(SHOWN_CHARACTERS / 2);
            format!("{} [{left_out} characters] {}", String::from_iter(start), String::from_iter(&rest[left_out..]))
        }
    };
    shown.lines().map(|line| format!("> {line}\n")).collect()
}

impl Summary {
    pub(super) fn new(args: &Args, request: Request, lane: Option<(String, String)>, trace: &Trace) -> Self {
        // Each stage ends where the next begins, so they add up to the whole.
        let ends = [
            ("tokenize", request.tokenized),
            ("route", trace.asked),
            ("reserve", trace.reserved),
            ("prefill_queue", trace.prefill.started),
            ("prefill", trace.prefill.ended),
            ("transfer", trace.arrived),
            ("decode_queue", trace.decoding),
            ("emit", trace.first_token),
        ];
        let mut start = request.started;
        let stages_ms = ends.map(|(stage, end)| (stage, end.ms_since(std::mem::replace(&mut start, end))));
        let later_tokens = trace.tokens.len() - 1;
        let transfer = trace.transfer.as_ref();
        let (transport, lane) = lane.unzip();
        Self {
            model: request.model,
            mode: args.mode,
            device: request.device,
            link_gbps: args.lane.link_gbps.filter(|_| lane.is_some()),
            transport: transport.unwrap_or("none".into()),
            lane,
            prompt: request.text,
            prompt_ids: request.prompt,
            output_ids: trace.tokens.clone(),
            text: request.answer,
            kv_bytes: transfer.map_or(0, |transfer| transfer.bytes),
            wire_bytes: transfer.map_or(0, |transfer| transfer.wire_bytes),
            kv_identical: request.kv_identical,
            ttft_ms: trace.first_token.ms_since(request.started),
            stages_ms,
            handoff_ms: transfer.map(|t| Handoff { queued: ms(t.queued), wire: ms(t.wire), exposed: ms(t.exposed) }),
            bulk_ms: request.bulk.map(ms),
            decode_tok_s: (later_tokens > 0)
                .then(|| 1e3 * later_tokens as f64 / trace.last_token.ms_since(trace.first_token)),
        }
    }

    pub(super) fn to_text(&self) -> String {
        let mut text = format!("Time to first token {:>9.2} ms\n", self.ttft_ms);
        for (stage, ms) in self.stages_ms {
            text += &format!("  {stage:<17} {ms:>9.2} ms {:>5.1}%\n", 100.0 * ms / self.ttft_ms);
        }
        text.push('\n');
        if let Some(Handoff { wire, .. }) = self.handoff_ms {
            let pace = self.link_gbps.map_or(String::new(), |gbps| format!(", paced to {gbps} Gb/s,"));
            let bytes = size(self.kv_bytes);
            let lane = &self.transport;
            let coded =
                if self.wire_bytes < self.kv_bytes { format!(" as {}", size(self.wire_bytes)) } else { String::new() };
            let how = if self.kv_identical == Some(false) { "rounded to fp8" } else { "bit for bit" };
            text += &format!("{bytes} of KV crossed{coded} over {lane}{pace} in {wire:.2} ms, and arrived {how}.\n");
        }
        if let (Some(bulk), Some(Handoff { exposed, .. })) = (self.bulk_ms, &self.handoff_ms) {
            let ttft = self.ttft_ms - exposed + bulk;
            text += &format!("Layer by layer, {exposed:.2} ms of that came after prefill. ");
            text += &format!("Sent again in bulk it took {bulk:.2} ms, for a first token at {ttft:.2} ms.\n");
        }
        if let Some(speed) = self.decode_tok_s {
            text += &format!("Decoding ran at {speed:.0} tokens a second.\n");
        }
        text
    }
}
