//! One answer's stream, turned into times and counts.

use std::time::Duration;

use axum::body::Bytes;
use hyper::body::Body;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::account;
use crate::{
    cluster::client::{Events, Fault, Result},
    results::{Sample, Serving},
};

/// The reasons with which servers end an answer that is whole. Any other, such as `abort`, is a failure.
const GOOD_ENDS: [&str; 7] = ["length", "stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence"];

/// What has come of one request so far.
pub(super) struct Tally {
    due: Instant,
    pub(super) sample: Sample,
    /// The response's id.
    pub(super) name: String,
    pub(super) serving: Option<Serving>,
    asked_tokens: usize,
    chunks: Vec<Chunk>,
    /// The server's count so far.
    counted: Option<usize>,
    finished: bool,
}

/// An event with content.
struct Chunk {
    at_ms: f64,
    /// None unless the server says.
    tokens: Option<usize>,
}

impl Tally {
    pub(super) fn new(due: Instant, sample: Sample, asked_tokens: usize) -> Self {
        Self {
            due,
            sample,
            name: String::new(),
            serving: None,
            asked_tokens,
            chunks: Vec::new(),
            counted: None,
            finished: false,
        }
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
                Ok(Ok(Some(event))) => {
                    if self.take(&event) {
                        deadline = Instant::now() + patience;
                    }
                    self.check_length()?;
                    self.finished |= is_last(&event)?;
                }
                Ok(Err(fault)) => return Err(fault),
                _ if self.finished && self.chunks.is_empty() => return Err(Fault::new("the answer was empty")),
                _ if self.finished => return Ok(()),
                Ok(Ok(None)) if self.chunks.is_empty() => {
                    return Err(Fault::new("the answer was no stream, or was cut short before its first token"));
                }
                Ok(Ok(None)) => return Err(Fault::new("the stream was cut short")),
                Err(_) => return Err(Fault::new(format!("no token came for {patience:?}"))),
            }
        }
    }

    /// A few more may be text that was held back, or a draft's tokens.
    fn check_length(&self) -> Result<()> {
        let tokens = self.chunks.len().max(self.counted.unwrap_or(0));
        if tokens > 2 * self.asked_tokens + 16 {
            return Err(Fault::new(format!(
                "the server gave {tokens} tokens for a max_tokens of {}",
                self.asked_tokens
            )));
        }
        Ok(())
    }

    /// Says whether the event had content.
    fn take(&mut self, event: &Value) -> bool {
        let choice = &event["choices"][0];
        let count = |value: &Value| value.as_u64().map(|count| count.min(1 << 24) as usize);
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
            self.chunks.push(Chunk { at_ms: self.elapsed_ms(), tokens: ids.or(added.filter(|&added| added > 0)) });
        }
        self.counted = counted.or(self.counted);
        self.sample.prompt_tokens = count(&event["usage"]["prompt_tokens"]).unwrap_or(self.sample.prompt_tokens);
        if let Some(stages_ms) = account::stages_ms(&event["kvfabric"]) {
            self.sample.stages_ms = Some(stages_ms);
            self.serving = Some(account::serving(&event["kvfabric"]));
            self.sample.route = event["kvfabric"]["route"].as_str().map(|route| format!("{route:.32}").into());
            self.name = format!("{:.128}", event["id"].as_str().unwrap_or_default());
        }
        content
    }

    /// Completes the sample, and gives the gap before each token but the first, in ms.
    pub(super) fn close(&mut self, outcome: Result<()>) -> Vec<f64> {
        let told: usize = self.chunks.iter().filter_map(|chunk| chunk.tokens).sum();
        let mut untold = self.chunks.iter().filter(|chunk| chunk.tokens.is_none()).count();
        // The chunks that did not say share what is left of the server's count. That may be nothing: a last chunk can
        // be text that the server had held back, such as half a character.
        let mut left = self.counted.filter(|&count| count > 0).map_or(untold, |count| count.saturating_sub(told));
        let mut gaps = Vec::new();
        let mut last = None;
        for &Chunk { at_ms: at, tokens } in &self.chunks {
            let tokens = tokens.unwrap_or_else(|| {
                let share = (left / untold).max(1).min(left);
                left -= share;
                untold -= 1;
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
        self.sample.ttft_ms = self.chunks.first().map(|chunk| chunk.at_ms);
        self.sample.total_ms = last.filter(|_| outcome.is_ok()).unwrap_or_else(|| self.elapsed_ms());
        self.sample.is_short =
            outcome.is_ok() && self.counted.is_some_and(|count| (1..self.asked_tokens).contains(&count));
        self.sample.error = outcome.err().map(|fault| fault.message.into());
        if self.sample.error.is_some() { Vec::new() } else { gaps }
    }

    fn elapsed_ms(&self) -> f64 {
        self.due.elapsed().as_nanos() as f64 / 1e6
    }
}

/// Whether the event ends the answer. It is a fault if the server gave the answer up.
fn is_last(event: &Value) -> Result<bool> {
    match event["choices"][0]["finish_reason"].as_str() {
        None | Some("") => Ok(false),
        Some(reason) if GOOD_ENDS.iter().any(|good| reason.eq_ignore_ascii_case(good)) => Ok(true),
        Some(reason) => Err(Fault::new(format!("the server ended the answer with the reason \"{reason:.40}\""))),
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
        let mut events = Events::new(StreamBody::new(Box::pin(frames)));
        let mut tally = Tally::new(due, Sample::default(), 4);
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
    async fn an_answer_that_the_server_gave_up_has_failed() {
        let ending_with = async |reason: &str| {
            let last = event(json!({ "text": "b", "finish_reason": reason }));
            play(vec![(20, text("a")), (30, last), (30, b"data: [DONE]\n\n".into())]).await.0.error
        };
        for reason in ["abort", "error", "content_filter", "next_years_reason"] {
            assert!(ending_with(reason).await.unwrap().contains(reason));
        }
        assert_eq!(ending_with("").await.unwrap(), "the stream was cut short");
        assert_eq!(ending_with("stop").await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_with_fewer_tokens_than_were_asked_for_is_marked() {
        for (tokens, is_short) in [(3, true), (4, false)] {
            let (sample, _) = play(vec![(20, text("abc")), (30, end(tokens))]).await;
            assert_eq!((sample.is_short, sample.error), (is_short, None));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_that_is_far_too_long_or_no_stream_has_failed() {
        for (script, cause) in [
            (vec![(20, text("a").repeat(1000))], "gave 25 tokens for a max_tokens of 4"),
            (vec![(20, text("a")), (30, end(400))], "gave 400 tokens"),
            (vec![(20, br#"{"choices": [{"text": "a"}]}"#.into())], "no stream"),
            (vec![(20, b"data: {\"object\": \"error\", \"message\": \"too long\"}\n".into())], "too long"),
        ] {
            assert!(play(script).await.0.error.unwrap().contains(cause), "{cause}");
        }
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
