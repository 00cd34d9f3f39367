//! One answer's stream, turned into times and counts.

use std::time::Duration;

use axum::body::Bytes;
use hyper::body::Body;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::{
    cluster::{
        STAGES,
        client::{Events, Fault, Result},
    },
    results::Sample,
};

/// What has come of one request so far.
pub(super) struct Tally {
    due: Instant,
    pub(super) sample: Sample,
    /// The response's id.
    pub(super) name: String,
    /// Each chunk with content: its time in ms, and its tokens if the server says.
    chunks: Vec<(f64, Option<usize>)>,
    /// The server's count so far.
    counted: Option<usize>,
    finished: bool,
}

impl Tally {
    pub(super) fn new(due: Instant, sample: Sample) -> Self {
        Self { due, sample, name: String::new(), chunks: Vec::new(), counted: None, finished: false }
    }

    /// Only a token renews `patience`, so keep-alives cannot hide a stall.
    pub(super) async fn follow<B: Body<Data = Bytes> + Unpin>(
        &mut self,
        events: &mut Events<B>,
        patience: Duration,
    ) -> Result<()> {
        let mut deadline = Instant::now() + patience;
        loop {
            match timeout_at(deadline, events.next()).await {
                Ok(Ok(Some(event))) if self.take(&event) => deadline = Instant::now() + patience,
                Ok(Ok(Some(_))) => {}
                Ok(Err(fault)) => return Err(fault),
                _ if self.finished && self.chunks.is_empty() => return Err(Fault::new("the answer was empty")),
                _ if self.finished => return Ok(()),
                Ok(Ok(None)) => return Err(Fault::new("the stream was cut short")),
                Err(_) => return Err(Fault::new(format!("no token came for {patience:?}"))),
            }
        }
    }

    /// Says whether the event had content.
    fn take(&mut self, event: &Value) -> bool {
        let (choice, count) =
            (&event["choices"][0], |value: &Value| value.as_u64().map(|count| count.min(1 << 24) as usize));
        let delta = &choice["delta"];
        let texts = [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
        let ids = choice["token_ids"].as_array().map(Vec::len).filter(|&ids| ids > 0);
        let content = ids.is_some() || texts.iter().any(|text| text.as_str().is_some_and(|text| !text.is_empty()));
        let counted = count(&event["usage"]["completion_tokens"]);
        if content {
            // A running count says what this chunk added. A count that comes only at the end does not.
            let added = counted
                .zip(self.counted.or(self.chunks.is_empty().then_some(0)))
                .map(|(now, was)| now.saturating_sub(was));
            self.chunks.push((self.elapsed_ms(), ids.or(added.filter(|&added| added > 0))));
        }
        self.counted = counted.or(self.counted);
        self.sample.prompt_tokens = count(&event["usage"]["prompt_tokens"]).unwrap_or(self.sample.prompt_tokens);
        self.finished |= choice["finish_reason"].is_string();
        if let Some(stages) = event["kvfabric"]["stages_ms"].as_object() {
            self.sample.stages_ms = Some(STAGES.map(|stage| stages.get(stage).and_then(Value::as_f64).unwrap_or(0.0)));
            self.sample.route = event["kvfabric"]["route"].as_str().map(|route| format!("{route:.32}").into());
            self.name = format!("{:.128}", event["id"].as_str().unwrap_or_default());
        }
        content
    }

    /// Completes the sample, and gives the gap before each token but the first, in ms.
    pub(super) fn close(&mut self, outcome: Result<()>) -> Vec<f64> {
        let told: usize = self.chunks.iter().filter_map(|(_, tokens)| *tokens).sum();
        let mut untold = self.chunks.iter().filter(|(_, tokens)| tokens.is_none()).count();
        // The chunks that did not say share what is left of the server's count. That may be nothing: a last chunk can
        // be text that the server had held back, such as half a character.
        let mut left = self.counted.filter(|&count| count > 0).map_or(untold, |count| count.saturating_sub(told));
        let (mut gaps, mut last) = (Vec::new(), None);
        for &(at, tokens) in &self.chunks {
            let tokens = tokens.unwrap_or_else(|| {
                let share = (left / untold).max(1).min(left);
                (left, untold) = (left - share, untold - 1);
                share
            });
            if tokens == 0 {
                continue;
            }
            self.sample.output_tokens += tokens;
            gaps.extend(match last.replace(at) {
                Some(last) => std::iter::repeat_n((at - last) / tokens as f64, tokens),
                None => std::iter::repeat_n(0.0, tokens - 1),
            });
        }
        self.sample.ttft_ms = self.chunks.first().map(|(at, _)| *at);
        self.sample.total_ms = last.filter(|_| outcome.is_ok()).unwrap_or_else(|| self.elapsed_ms());
        self.sample.error = outcome.err().map(|fault| fault.message.into());
        if self.sample.error.is_some() { Vec::new() } else { gaps }
    }

    fn elapsed_ms(&self) -> f64 {
        self.due.elapsed().as_nanos() as f64 / 1e6
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};
    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use kvfabric_scheduler::Slo;
    use serde_json::json;

    use super::*;
    use crate::results::{Summary, quantiles};

    /// Plays bytes at their times, on the paused clock, for a request that was sent 10 ms after it was due.
    async fn play(script: Vec<(u64, Vec<u8>)>) -> (Sample, Vec<f64>) {
        let due = Instant::now();
        tokio::time::sleep(Duration::from_millis(10)).await;
        let frames = stream::iter(script).then(async |(at, bytes)| {
            tokio::time::sleep_until(due + Duration::from_millis(at)).await;
            Ok::<_, ()>(Frame::data(Bytes::from(bytes)))
        });
        let (mut events, mut tally) =
            (Events::new(StreamBody::new(Box::pin(frames))), Tally::new(due, Sample::default()));
        let outcome = tally.follow(&mut events, Duration::from_secs(1)).await;
        let gaps = tally.close(outcome);
        (tally.sample, gaps)
    }

    fn event(choice: Value) -> Vec<u8> {
        format!("data: {}\r\n\r\n", json!({ "choices": [choice] })).into()
    }

    fn text(text: &str) -> Vec<u8> {
        event(json!({ "delta": { "content": text } }))
    }

    fn end(tokens: usize) -> Vec<u8> {
        let usage = format!(
            "data: {}\n\ndata: [DONE]\n\n",
            json!({ "choices": [], "usage": { "completion_tokens": tokens, "prompt_tokens": 3 } })
        );
        [event(json!({ "finish_reason": "length" })), usage.into()].concat()
    }

    #[tokio::test(start_paused = true)]
    async fn text_that_was_held_back_is_no_further_token() {
        for first in [text("a"), event(json!({ "text": "a", "token_ids": [1] }))] {
            let rest = event(json!({ "text": "\u{FFFD}", "token_ids": [] }));
            let (sample, gaps) = play(vec![(20, first), (30, rest), (30, end(1))]).await;
            assert_eq!((sample.output_tokens, gaps.len()), (1, 0));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn every_metric_of_a_scripted_server_is_exact() {
        let euro = text("€");
        let (head, tail) = euro.split_at(euro.iter().position(|&byte| byte > 127).unwrap() + 1);
        let nothing =
            [event(json!({ "delta": { "role": "assistant" } })), b": ping\n\ndata:\n\n".into(), text("")].concat();
        let three = event(json!({ "text": "abc", "token_ids": [1, 2, 3] }));
        let scripts = [
            vec![(20, nothing), (90, head.into()), (100, tail.into()), (160, three), (200, text("d")), (250, end(5))],
            // Only the final count shows that the chunks had two tokens each.
            vec![(200, text("ab")), (290, text("cd")), (290, end(4))],
            vec![(400, text("a")), (400, end(1))],
            vec![(50, text("a")), (60, head.into())],
            [(30, text("a"))].into_iter().chain((1..9).map(|at| (500 * at, text("")))).collect(),
            vec![(40, b"data: {\"error\": {\"message\": \"no room\"}}\n".into())],
        ];
        let (mut samples, mut gaps) = (Vec::new(), Vec::new());
        for script in scripts {
            let (sample, more) = play(script).await;
            samples.push(sample);
            gaps.extend(more);
        }
        assert_eq!(gaps, [20.0, 20.0, 20.0, 40.0, 0.0, 45.0, 45.0]);
        let errors = Vec::from_iter(samples.iter().filter_map(|sample| sample.error.as_deref()));
        assert_eq!(errors, ["the stream was cut short", "no token came for 1s", "no room"]);
        let spread = |p50: f64, p95: f64| json!({ "p50": p50, "p95": p95, "p99": p95 });
        let expected = json!({
            "requests": 6, "failed": 3, "duration_s": 1.03, "slo_attainment": 1.0 / 6.0, "goodput_rps": 1.0 / 1.03,
            "ttft_ms": spread(200.0, 400.0), "server_ttft_ms": { "p50": null, "p95": null, "p99": null },
            "tpot_ms": spread(25.0, 30.0), "itl_ms": spread(20.0, 45.0), "request_tok_s": spread(4000.0 / 290.0, 25.0),
            "system_tok_s": 10.0 / 1.03, "prompt_tokens": 9, "output_tokens": 10, "deflected": 0, "kept": 0,
        });
        assert_eq!(json!(Summary::new(&samples, &quantiles(gaps), Slo::new(0.3, 0.028))), expected);
    }
}
