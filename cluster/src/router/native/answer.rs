//! A generation's tokens as text, in the documents of either API.

use std::{sync::Arc, time::SystemTime};

use kvfabric_engine::TextStream;
use serde_json::{Value, json};

use super::{
    Native,
    generation::{Generation, Output},
    request::{Api, Form},
    stops::Stops,
};
use crate::{
    messages::Finish,
    router::front::error::{ApiError, Result},
};

/// Some of an answer.
#[derive(Default)]
pub(super) struct Piece {
    pub(super) text: String,
    pub(super) tokens: Vec<u32>,
    pub(super) end: Option<End>,
}

pub(super) struct End {
    reason: Finish,
    pub(super) usage: Value,
    account: Value,
}

pub(super) struct Answer {
    pub(super) native: Arc<Native>,
    pub(super) form: Form,
    name: String,
    created: u64,
    /// None once it has ended.
    running: Option<(Generation, TextStream)>,
    stops: Stops,
    prompt_tokens: usize,
    tokens: usize,
    has_role: bool,
}

impl Answer {
    pub(super) fn new(
        native: Arc<Native>,
        mut form: Form,
        name: String,
        prompt_tokens: usize,
        generation: Generation,
    ) -> Self {
        let (running, stops) =
            (Some((generation, native.tokenizer.stream())), Stops::new(std::mem::take(&mut form.stops)));
        Self { native, form, name, created: unix_time(), running, stops, prompt_tokens, tokens: 0, has_role: false }
    }

    /// One token's worth, or none after the end or an error.
    pub(super) async fn next(&mut self) -> Option<Result<Piece>> {
        let (generation, text) = self.running.take()?;
        Some(self.advance(generation, text).await)
    }

    /// A whole response if `chunk` is false. The last chunk of a stream has the request's account.
    pub(super) fn document(&mut self, piece: &Piece, chunk: bool) -> Value {
        let reason = piece.end.as_ref().map(|end| if end.reason == Finish::Stop { "stop" } else { "length" });
        let mut choice = json!({ "index": 0, "logprobs": null, "finish_reason": reason });
        match (self.form.api, chunk, std::mem::replace(&mut self.has_role, true)) {
            (Api::Text, ..) => choice["text"] = json!(piece.text),
            (Api::Chat, false, _) => choice["message"] = json!({ "role": "assistant", "content": piece.text }),
            (Api::Chat, true, false) => choice["delta"] = json!({ "role": "assistant", "content": piece.text }),
            (Api::Chat, true, true) => choice["delta"] = json!({ "content": piece.text }),
        }
        if self.form.token_ids {
            choice["token_ids"] = json!(piece.tokens);
        }
        let mut document = self.envelope(chunk, vec![choice]);
        if let Some(end) = &piece.end {
            document["kvfabric"] = end.account.clone();
            document["usage"] = if chunk { Value::Null } else { end.usage.clone() };
        }
        document
    }

    pub(super) fn envelope(&self, chunk: bool, choices: Vec<Value>) -> Value {
        let object = match (self.form.api, chunk) {
            (Api::Text, _) => "text_completion",
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
        };
        json!({ "id": self.name, "object": object, "created": self.created, "model": self.native.name, "choices": choices })
    }

    async fn advance(&mut self, mut generation: Generation, mut stream: TextStream) -> Result<Piece> {
        let (tokens, text, finish) = match generation.next().await? {
            Output::Token(token) if self.native.config.end_tokens.contains(&token) => {
                (vec![token], Ok(String::new()), None)
            }
            Output::Token(token) => (vec![token], stream.push(token), None),
            Output::Done(finish) => (vec![], stream.clone().finish(), Some(finish)),
        };
        self.tokens += tokens.len();
        let (text, stopped) = self.stops.push(&text.map_err(ApiError::internal)?, finish.is_some());
        let Some(reason) = stopped.then_some(Finish::Stop).or(finish) else {
            self.running = Some((generation, stream));
            return Ok(Piece { text, tokens, end: None });
        };
        let record = generation.finish().await;
        let usage = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.tokens,
            "total_tokens": self.prompt_tokens + self.tokens,
            "prompt_tokens_details": { "cached_tokens": record.actual.as_ref().map_or(0, |actual| actual.cached) },
        });
        Ok(Piece { text, tokens, end: Some(End { reason, usage, account: record.summary() }) })
    }
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
