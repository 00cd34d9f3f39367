//! The routes whose prompts are handed off, and all in which they differ.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder};
use serde_json::Value;

use super::document::Document;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Completions,
    Chat,
    Responses,
    /// Anthropic's.
    Messages,
}

/// What a server counted, as far as it has said.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) prompt: Option<usize>,
    pub(super) answer: Option<usize>,
    pub(super) cached: Option<usize>,
}

static FINISH_REASON: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""finish_reason":"#));
static USAGE: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""usage":"#));
static ERROR: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""error":"#));

impl Api {
    pub(super) const ALL: [Self; 4] = [Self::Completions, Self::Chat, Self::Responses, Self::Messages];

    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    /// In the order in which templates usually write them.
    pub(super) fn prompt_fields(self) -> &'static [&'static str] {
        match self {
            Self::Completions => &["prompt"],
            Self::Chat => &["tools", "documents", "messages"],
            Self::Responses => &["tools", "instructions", "input"],
            Self::Messages => &["tools", "system", "messages"],
        }
    }

    /// The first one that is given counts.
    fn limit_fields(self) -> &'static [&'static str] {
        match self {
            Self::Chat => &["max_completion_tokens", "max_tokens"],
            Self::Responses => &["max_output_tokens"],
            Self::Completions | Self::Messages => &["max_tokens"],
        }
    }

    pub(super) fn max_tokens(self, request: &Document) -> Option<usize> {
        self.limit_fields().iter().find_map(|name| request.get(name))
    }

    /// The same prompt, for one token that nobody reads.
    pub(super) fn for_prefill(self, request: &Document) -> Document {
        let mut request = request.clone();
        for name in ["stream", "stream_options", "n", "min_tokens"].iter().chain(self.limit_fields()) {
            request.remove(name);
        }
        request.set(self.limit_fields()[0], 1);
        if self == Self::Responses {
            request.set("store", false);
        }
        request
    }

    /// Whether these events show that the prompt has been computed. Only one API sends any before that.
    pub(super) fn has_output(self, events: &[u8]) -> bool {
        let mut data = events.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"data:"));
        let is_early = |line: &[u8]| has_any(line, &[r#""response.created""#, r#""response.in_progress""#]);
        data.any(|line| self != Self::Responses || !is_early(line))
    }

    /// Whether these events may end an answer. Quotes in a model's text are escaped, so that text never matches.
    pub(super) fn has_end(self, events: &[u8]) -> bool {
        match self {
            Self::Completions | Self::Chat => has_field(events, &FINISH_REASON, b'"'),
            Self::Responses => has_any(events, &[r#""response.completed""#, r#""response.incomplete""#]),
            Self::Messages => has_any(events, &[r#""message_delta""#]),
        }
    }
}

pub(super) fn has_usage(events: &[u8]) -> bool {
    has_field(events, &USAGE, b'{')
}

pub(super) fn has_error(events: &[u8]) -> bool {
    has_field(events, &ERROR, b'{')
}

/// Whether the field stands somewhere with a value that starts with `first`, as opposed to null.
fn has_field(json: &[u8], name: &Finder, first: u8) -> bool {
    name.find_iter(json).any(|at| json[at + name.needle().len()..].trim_ascii_start().first() == Some(&first))
}

fn has_any(json: &[u8], texts: &[&str]) -> bool {
    texts.iter().any(|text| memmem::find(json, text.as_bytes()).is_some())
}

/// A stream's events for `/v1/responses` and `/v1/messages` hold the answer's own fields one level down.
pub(super) fn inner(event: &Document) -> Option<Document> {
    Document::parse(event.raw("response").or(event.raw("message"))?).ok()
}

impl Usage {
    pub(super) fn read(&mut self, answer: &Document) {
        let Some(usage) = answer.get::<Value>("usage") else { return };
        let count =
            |paths: &[&str]| paths.iter().find_map(|path| Some(usage.pointer(path)?.as_u64()?.min(1 << 30) as usize));
        // Anthropic counts these apart from the other tokens of the prompt.
        let read_apart = count(&["/cache_read_input_tokens"]);
        let apart = read_apart.unwrap_or(0) + count(&["/cache_creation_input_tokens"]).unwrap_or(0);
        let cached = count(&["/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens"]);
        self.prompt = count(&["/prompt_tokens", "/input_tokens"]).map(|tokens| tokens + apart).or(self.prompt);
        self.answer = count(&["/completion_tokens", "/output_tokens"]).or(self.answer);
        self.cached = cached.or(read_apart).or(self.cached);
    }
}
