//! Chat templates, rendered as transformers renders them.
//!
//! Templates are written for Python's Jinja, and we run them with minijinja. This file finds a model's template and
//! its variables. The modules below close the gaps between the two.

mod environment;
mod rewrite;
mod strings;
mod tojson;

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};

use crate::checkpoint::json;
use crate::{Error, Result};

/// The name under which an environment holds its one template. Errors show it before the line number.
const TEMPLATE_NAME: &str = "template";
/// How deeply lists and dictionaries may be nested, so that walking through them cannot overflow the stack.
const MAX_DEPTH: usize = 100;

type Settings = serde_json::Map<String, serde_json::Value>;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: usually `system`, `user` or `assistant`.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// A message from the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }
}

/// A model's chat template, with the model's special tokens.
pub(super) struct ChatTemplate {
    /// An error waits here for the first chat, so that a template we cannot parse does not stop raw prompts.
    compiled: Result<Environment<'static>, minijinja::Error>,
}

impl ChatTemplate {
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let settings: Settings = json::read_or_default(&folder.join("tokenizer_config.json"))?;
        let Some(source) = read_source(folder, &settings)? else { return Ok(None) };
        let special_tokens = read_special_tokens(folder, settings)?;
        Ok(Some(Self { compiled: compile(&source, special_tokens) }))
    }

    pub(super) fn render(&self, messages: &[Message]) -> Result<String> {
        let jinja = self.compiled.as_ref().map_err(refusal)?;
        let variables = context! {
            messages => Serde(messages),
            add_generation_prompt => true,
            tools => (),
            documents => (),
        };
        let rendered = jinja.get_template(TEMPLATE_NAME).and_then(|template| template.render(variables));
        rendered.map_err(|cause| refusal(&cause))
    }
}

fn read_source(folder: &Path, settings: &Settings) -> Result<Option<String>> {
    let file = folder.join("chat_template.jinja");
    let source = match settings.get("chat_template") {
        _ if file.exists() => Some(json::read_text(&file)?),
        Some(serde_json::Value::Array(named)) => {
            let default = named.iter().find(|entry| entry["name"] == "default");
            default.and_then(|entry| entry["template"].as_str()).map(str::to_owned)
        }
        other => other.and_then(|source| source.as_str()).map(str::to_owned),
    };
    Ok(source.filter(|source| !source.trim().is_empty()))
}

/// `bos_token`, `eos_token` and their like, by name.
fn read_special_tokens(folder: &Path, mut settings: Settings) -> Result<BTreeMap<String, String>> {
    // Checkpoints from before `added_tokens_decoder` keep their special tokens in a file of their own, which wins.
    if !settings.contains_key("added_tokens_decoder") {
        let legacy: Settings = json::read_or_default(&folder.join("special_tokens_map.json"))?;
        settings.extend(legacy);
    }
    let usual = settings.iter().filter(|(name, _)| name.ends_with("_token"));
    let extra = settings.get("extra_special_tokens").and_then(|extra| extra.as_object()).into_iter().flatten();
    let mut tokens = BTreeMap::new();
    for (name, token) in usual.chain(extra) {
        if let Some(text) = token.as_str().or(token["content"].as_str()) {
            tokens.insert(name.clone(), text.to_owned());
        }
    }
    Ok(tokens)
}

fn compile(source: &str, special_tokens: BTreeMap<String, String>) -> Result<Environment<'static>, minijinja::Error> {
    let mut jinja = environment::like_transformers()?;
    for (name, token) in special_tokens {
        jinja.add_global(name, token);
    }
    let source = rewrite::for_minijinja(source, jinja.syntax())?;
    jinja.add_template_owned(TEMPLATE_NAME, source)?;
    Ok(jinja)
}

/// The error with which one of our functions, filters or methods stops a template.
fn invalid(reason: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, reason.into())
}

fn refusal(cause: &minijinja::Error) -> Error {
    let cause = cause.to_string().replace('\n', " ");
    Error::Request(format!(
        "the model's chat template failed ({cause}); change the messages, or send the prompt as raw text"
    ))
}
