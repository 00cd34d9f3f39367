//! From a request's body to what the workers are to generate.

use axum::http::StatusCode;
use kvfabric_engine::Message;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Native, fields::Fields};
use crate::{
    messages::{MAX_PROMPT_TOKENS, Spec},
    router::front::error::{ApiError, Result},
};

/// OpenAI's default for `/v1/completions`. A chat may fill the context.
const TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Text,
    Chat,
}

/// How the answer is to be given.
pub(super) struct Form {
    pub(super) api: Api,
    pub(super) stream: bool,
    pub(super) include_usage: bool,
    pub(super) token_ids: bool,
    pub(super) stops: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// It tokenizes, so it blocks. `class` is that of the header, if there is one.
pub(super) fn read(native: &Native, api: Api, body: &[u8], class: Option<String>) -> Result<(Spec, Form)> {
    let mut fields = Fields::parse(body)?;
    fields.take::<String>("model", "a text", |_| true)?.map_or(Ok(()), |name| check_model(native, &name))?;
    let form = form(api, &mut fields)?;
    let class = fields.take("slo", "the name of a class", |_| true)?.or(class);
    let slo = native.router.flags.class(class.as_ref().unwrap_or(&native.router.flags.default_slo));

    let mut limit = |name| Ok::<_, ApiError>(fields.take(name, "1 or more", |&n: &usize| n > 0)?.map(|n| (name, n)));
    let limit = limit("max_completion_tokens")?.or(limit("max_tokens")?);
    let top_k = fields.take("top_k", "1 or more, or 0 or -1 for all", |&k: &i64| k >= -1)?;
    let mut spec = Spec {
        prompt: Vec::new(),
        max_tokens: 0,
        ignore_eos: fields.flag("ignore_eos")?,
        temperature: fields.take("temperature", "from 0 to 2", |t| (0.0..=2.0).contains(t))?.unwrap_or(1.0),
        top_k: top_k.filter(|&k| k > 0).map(|k| k as usize),
        // OpenAI allows 0, for the likeliest token alone.
        top_p: fields.take("top_p", "from 0 to 1", |p| (0.0..=1.0).contains(p))?.unwrap_or(1f32).max(f32::MIN_POSITIVE),
        seed: seed(&mut fields)?,
        slo: slo.map_err(|why| ApiError::invalid("slo", why))?,
    };
    let param = if api == Api::Chat { "messages" } else { "prompt" };
    let tokens = match api {
        Api::Chat => {
            let messages = messages(&mut fields)?;
            fields.finish(harmless)?;
            let text = native.tokenizer.render_chat(&messages).map_err(|error| ApiError::invalid(param, error))?;
            check_length(native, param, &text)?;
            native.tokenizer.encode_chat(&messages)
        }
        Api::Text => {
            let what = "one text or one list of token ids";
            let prompt: OneOrMany<Prompt> = fields.require(param, what, |all: &OneOrMany<_>| all.all().len() == 1)?;
            fields.finish(harmless)?;
            match &prompt.all()[0] {
                Prompt::Text(text) => {
                    check_length(native, param, text)?;
                    native.tokenizer.encode_prompt(text, true)
                }
                Prompt::Tokens(tokens) => Ok(tokens.clone()),
            }
        }
    };
    spec.prompt = tokens.map_err(|error| ApiError::invalid(param, error))?;
    spec.max_tokens = fit(native, api, (param, spec.prompt.len()), limit)?;
    native.config.check_prompt(&spec.prompt, spec.max_tokens).map_err(|error| ApiError::invalid(param, error))?;
    Ok((spec, form))
}

pub(super) fn check_model(native: &Native, name: &str) -> Result<()> {
    if name == native.name {
        return Ok(());
    }
    let message = format!("the model {name:.200} is not served here; use {}", native.name);
    Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
}

fn form(api: Api, fields: &mut Fields) -> Result<Form> {
    let options: Option<StreamOptions> = fields.take("stream_options", "like {\"include_usage\": true}", |_| true)?;
    let fits = |stops: &OneOrMany<String>| stops.all().len() <= 16 && stops.all().iter().all(|stop| stop.len() <= 256);
    let stops = fields.take("stop", "a text, or a list of up to 16, each of up to 256 bytes", fits)?;
    Ok(Form {
        api,
        stream: fields.flag("stream")?,
        include_usage: options.is_some_and(|options| options.include_usage == Some(true)),
        token_ids: fields.flag("return_token_ids")?,
        stops: stops.iter().flat_map(OneOrMany::all).filter(|stop| !stop.is_empty()).cloned().collect(),
    })
}

/// It is drawn here if there is none, so that both workers and every attempt use the same.
fn seed(fields: &mut Fields) -> Result<u64> {
    let seed = fields.take("seed", "a whole number", |seed: &Value| seed.is_i64() || seed.is_u64())?;
    let seed = seed.and_then(|seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)));
    Ok(seed.unwrap_or_else(|| fastrand::u64(..)))
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>> {
    let message = |(index, message): (usize, Value)| {
        let refuse = |why: &str| ApiError::invalid("messages", format!("messages[{index}] {why}"));
        let role = match message["role"].as_str() {
            Some("system" | "developer") => "system",
            Some(role @ ("user" | "assistant")) => role,
            _ => return Err(refuse("needs the role system, developer, user or assistant")),
        };
        if !(message["tool_calls"].is_null() || message["tool_calls"] == json!([])) {
            return Err(refuse("has tool calls, which this server cannot honour"));
        }
        let content = match &message["content"] {
            Value::String(text) => Some(vec![text.as_str()]),
            Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
            _ => None,
        };
        Ok(Message::new(role, content.ok_or_else(|| refuse("needs content that is text, and only text"))?.join("\n")))
    };
    let messages: Vec<Value> = fields.require("messages", "a list of messages", |all: &Vec<_>| !all.is_empty())?;
    messages.into_iter().enumerate().map(message).collect()
}

/// Refuses a text that is far too long without tokenizing all of it, which takes hundreds of times its size in memory.
fn check_length(native: &Native, param: &str, text: &str) -> Result<()> {
    const PIECE_BYTES: usize = 16 << 10;
    // A cut can split a word into more tokens than it would have.
    const TOKENS_OF_A_CUT: usize = 32;
    let most = native.config.context.min(MAX_PROMPT_TOKENS);
    let mut rest = text;
    let mut tokens = 0;
    while rest.len() > PIECE_BYTES && tokens + rest.len() > most {
        let Some((piece, after)) = (PIECE_BYTES..).find_map(|at| rest.split_at_checked(at)) else { break };
        let encoded = native.tokenizer.encode(piece).map_err(|error| ApiError::invalid(param, error))?;
        tokens += encoded.len().saturating_sub(TOKENS_OF_A_CUT);
        if tokens > most {
            return Err(ApiError::too_long(param, format!("the prompt has more than the limit of {most} tokens")));
        }
        rest = after;
    }
    Ok(())
}

/// The answer's limit, if the prompt leaves room for it.
fn fit(native: &Native, api: Api, (param, prompt): (&str, usize), limit: Option<(&str, usize)>) -> Result<usize> {
    let (whose, most) = match native.router.fleet.longest_sequence() {
        Some(pool) if pool < native.config.context => ("the largest worker's pool", pool),
        _ => ("the model's context", native.config.context),
    };
    let too_long = |param, why: String| Err(ApiError::too_long(param, why));
    match (limit, most.saturating_sub(prompt)) {
        (_, 0) => too_long(param, format!("the prompt has {prompt} tokens, but {whose} holds {most} with the answer")),
        _ if prompt > MAX_PROMPT_TOKENS => {
            too_long(param, format!("the prompt has {prompt} tokens, but the limit is {MAX_PROMPT_TOKENS}"))
        }
        (Some((name, limit)), room) if limit > room => {
            too_long(name, format!("{name} is {limit}, but {whose} of {most} tokens leaves {room} after the prompt"))
        }
        (Some((_, limit)), _) => Ok(limit),
        (None, room) => Ok(if api == Api::Chat { room } else { room.min(TEXT_TOKENS) }),
    }
}

/// Parameters that are only labels, or that have the value at which they do nothing.
fn harmless(name: &str, value: &Value) -> bool {
    match name {
        "user" | "metadata" | "safety_identifier" | "prompt_cache_key" | "parallel_tool_calls" => true,
        "n" | "best_of" | "repetition_penalty" => value.as_f64() == Some(1.0),
        "frequency_penalty" | "presence_penalty" | "min_p" | "min_tokens" | "top_logprobs" => {
            value.as_f64() == Some(0.0)
        }
        "logprobs" | "echo" | "store" => *value == false,
        "logit_bias" => *value == json!({}),
        "tools" => *value == json!([]),
        "tool_choice" => *value == "none" || *value == "auto",
        "service_tier" => *value == "auto" || *value == "default",
        "suffix" => *value == "",
        "response_format" => value["type"] == "text",
        _ => false,
    }
}
