//! The server under test, and the sending of a workload to it.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::stream::Tally;
use crate::{
    cluster::{
        self,
        client::{Client, Events, Fault, Url},
    },
    failure::{Failure, Result},
    flags::seconds,
    results::{Sample, Serving, quantiles},
    workload::Item,
};

/// Ids that every vocabulary has, past its special ones.
const TOKEN_IDS: std::ops::Range<u32> = 20..250;
/// Each is one token in most vocabularies.
const WORDS: &str = "the of and to in is that for it as was with be by on not he this are or his from at which but have an \
                     had they you were their one all we can her has there been if more when will would who so no";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Api {
    /// Prompts are token ids, so their lengths are exact
    Completions,
    /// Prompts are words of about one token each
    Chat,
}

#[derive(clap::Args)]
pub(crate) struct TargetFlags {
    /// The server
    #[arg(long, value_name = "U", default_value = "http://127.0.0.1:8000", value_parser = Url::parse)]
    url: Url,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Option<String>,
    /// Sent as a bearer token
    #[arg(long, value_name = "KEY", env = "KVFABRIC_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    #[arg(long, value_enum, default_value = "completions")]
    api: Api,
    /// Send only OpenAI's own parameters, so not ignore_eos and return_token_ids
    #[arg(long)]
    plain: bool,
    /// A request fails if no token comes for this long
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds::<86_400>)]
    timeout: Duration,
}

#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) client: Client,
    pub(crate) model: Arc<str>,
    api: Api,
    plain: bool,
    patience: Duration,
}

/// What one pass over a workload gave, in the order of its requests.
pub(crate) struct Pass {
    pub(crate) samples: Vec<Sample>,
    pub(super) names: Vec<String>,
    pub(crate) gaps_ms: Vec<f64>,
    pub(super) serving: Serving,
}

impl TargetFlags {
    pub(crate) async fn find(&self) -> Result<Target> {
        cluster::allow_all_files();
        let client =
            Client::new(self.url.clone(), self.api_key.as_deref()).map_err(|fault| Failure::input(fault.message))?;
        let listed = timeout(self.timeout.min(Duration::from_secs(30)), client.models()).await;
        let model = match (&self.model, listed.unwrap_or_else(|_| Err(Fault::new("it does not answer")))) {
            (Some(model), _) => model.as_str().into(),
            (None, Ok((_, cards))) => cards[0]["id"].as_str().unwrap_or_default().into(),
            (None, Err(Fault { message })) => {
                let cure = "check --url and --api-key, or name the model with --model";
                return Err(Failure::runtime(format!("the server at {} lists no model ({message}); {cure}", self.url)));
            }
        };
        Ok(Target { client, model, api: self.api, plain: self.plain, patience: self.timeout })
    }
}

impl Target {
    /// Each request leaves at its time, or with `concurrency`, as soon as one of that many has ended.
    ///
    /// Every pass has new text, so that none finds an earlier one's prompts in a cache.
    pub(crate) async fn send_all(&self, items: &[Item], concurrency: Option<usize>) -> Pass {
        let salt = fastrand::u64(..);
        let start = Instant::now();
        let bar = ProgressBar::new(items.len() as u64);
        #[allow(clippy::async_yields_async, reason = "the request runs on, while the next waits for its time")]
        let begin = async |item: &Item| {
            let body = self.body(item, salt);
            let planned = start + Duration::from_secs_f64(item.at.min(1e9));
            let due = if concurrency.is_some() { Instant::now() } else { planned };
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let sample = Sample { due_s: (due - start).as_secs_f64(), prompt_tokens: item.prompt, ..Sample::default() };
            tokio::spawn(self.clone().send(body, Tally::new(due, sample, item.output)))
        };
        let ended =
            stream::iter(items).then(begin).buffer_unordered(concurrency.unwrap_or(usize::MAX)).inspect(|_| bar.inc(1));
        let mut all: Vec<_> = ended.map(|ended| ended.expect("a request does not panic")).collect().await;
        bar.finish_and_clear();
        all.sort_by(|(a, _), (b, _)| a.sample.due_s.total_cmp(&b.sample.due_s));
        let gaps_ms = quantiles(all.iter_mut().flat_map(|(_, gaps)| std::mem::take(gaps)).collect());
        let serving = all.iter().find_map(|(tally, _)| tally.serving).unwrap_or_default();
        let (samples, names) = all.into_iter().map(|(tally, _)| (tally.sample, tally.name)).unzip();
        Pass { samples, names, gaps_ms, serving }
    }

    async fn send(self, body: Value, mut tally: Tally) -> (Tally, Vec<f64>) {
        let path = if self.api == Api::Chat { "/v1/chat/completions" } else { "/v1/completions" };
        let outcome = match timeout(self.patience, self.client.call(path, Some(&body))).await {
            Ok(Ok(answer)) => tally.follow(&mut Events::new(answer.into_body()), self.patience).await,
            Ok(Err(fault)) => Err(fault),
            Err(_) => Err(Fault::new(format!("no answer came for {:?}", self.patience))),
        };
        let gaps = tally.close(outcome);
        (tally, gaps)
    }

    fn body(&self, item: &Item, salt: u64) -> Value {
        let contents = item.contents(salt, fastrand::u64(..));
        let mut body = json!({
            "model": *self.model, "max_tokens": item.output, "temperature": 0,
            "stream": true, "stream_options": { "include_usage": true },
        });
        match self.api {
            Api::Completions => {
                body["prompt"] = contents.map(|n| TOKEN_IDS.start + n % TOKEN_IDS.len() as u32).collect()
            }
            Api::Chat => {
                let words = Vec::from_iter(WORDS.split(' '));
                let text = Vec::from_iter(contents.map(|n| words[n as usize % words.len()])).join(" ");
                body["messages"] = json!([{ "role": "user", "content": text }]);
            }
        }
        if !self.plain {
            body["ignore_eos"] = json!(true);
        }
        // SGLang refuses this in a streamed chat.
        if !self.plain && matches!(self.api, Api::Completions) {
            body["return_token_ids"] = json!(true);
        }
        body
    }
}
