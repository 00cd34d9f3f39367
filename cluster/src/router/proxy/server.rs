//! One server: how it is, and what our connector or back end in it says of it.

use std::{
    net::SocketAddr,
    sync::atomic::AtomicUsize,
    time::{Duration, Instant},
};

use axum::{
    body::Bytes,
    http::{Request, Response},
};
use hyper::body::Incoming;
use kvfabric_command::output;
use kvfabric_scheduler::{CostFit, Role, Seconds, Step, StoreAccess, Streams};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Stack, sglang, vllm};
use crate::{
    client::{self, Client, Events, Fault, Result},
    worker::role_name,
};

/// Of the `kvfabric` entry in vLLM's `kv_transfer_params`, and in SGLang's `internal_states`.
pub(super) const VERSION: u32 = 1;
/// Prompts at warm-up grow until one takes this long.
const LONG_STEP: Duration = Duration::from_millis(200);
/// Ids that every vocabulary has, past its special ones.
const TOKEN_IDS: std::ops::Range<u32> = 20..250;

/// For each rank, the KV address of each cache group.
pub(super) type Ranks = Vec<Vec<Option<String>>>;

/// What the connector says of one engine. Those of the first release give only the fields that have no default.
#[derive(Clone, Deserialize)]
pub(super) struct Description {
    pub(super) ranks: Ranks,
    pub(super) token_bytes: usize,
    pub(super) pool_tokens: usize,
    pub(super) chunk_tokens: usize,
    pub(super) links: Vec<RankLink>,
    #[serde(default)]
    pub(super) layers: usize,
    #[serde(default)]
    pub(super) prefill_seconds: Seconds,
    /// Whether it offers every prompt of a list.
    #[serde(default)]
    pub(super) siblings: bool,
    /// The engine's number in its server's reports of load.
    #[serde(default)]
    pub(super) dp_rank: usize,
    /// How many engines a request to this server can choose among.
    #[serde(default)]
    pub(super) dp_size: usize,
    pub(super) kv_events: Option<u16>,
    /// Where it takes orders to probe a link.
    pub(super) control: Option<SocketAddr>,
    /// What another engine needs to probe the link to this one.
    #[serde(default)]
    pub(super) probe: Value,
    /// None if it has no store that is up.
    pub(super) store: Option<Stores>,
    /// Where SGLang's decode servers meet this prefill server.
    pub(super) bootstrap_port: Option<u16>,
    /// How many token ids the model has.
    pub(super) vocabulary: Option<u64>,
}

/// The fabric's live estimate, from one rank to one of another server's.
#[derive(Clone, Deserialize)]
pub(super) struct RankLink {
    pub(super) to: String,
    pub(super) lane: String,
    pub(super) wait: Seconds,
    pub(super) per_token: Seconds,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Health {
    Open,
    /// It gets no new requests, and finishes those that it has.
    Draining,
    /// It has been silent for so long that requests with no answer yet go elsewhere.
    Lost,
}

pub(super) struct Server {
    pub(super) stack: Stack,
    pub(super) client: Client,
    pub(super) address: SocketAddr,
    pub(super) role: Role,
    /// What it calls its model. Any other name that it knows is an adapter's.
    pub(super) names: Vec<String>,
    health: watch::Sender<Health>,
    /// When its metrics last showed new tokens, for any request.
    pub(super) last_progress: Mutex<Instant>,
    /// The requests that it has failed since it last served one.
    pub(super) failures: AtomicUsize,
    /// It gets none until then, however healthy it says it is.
    pub(super) aside_until: Mutex<Instant>,
}

/// The stores that an engine loads from.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Stores {
    bytes: usize,
    per_token: Seconds,
}

impl Description {
    pub(super) fn store_access(&self) -> Option<StoreAccess> {
        self.store.map(|stores| StoreAccess::new(stores.bytes / self.token_bytes.max(1), stores.per_token.max(0.0)))
    }

    /// From the object that has our entry.
    pub(super) fn of(parent: &Value) -> Option<Self> {
        let entry = &parent["kvfabric"];
        Self::deserialize(entry).ok().filter(|_| entry["version"] == VERSION)
    }
}

impl Server {
    pub(super) async fn find(stack: Stack, client: Client, role: Role) -> Result<Self> {
        let (address, cards) = client.models().await?;
        let is_base = |(index, card): &(usize, &Value)| *index == 0 || card["parent"].is_null();
        let names = cards.iter().enumerate().filter(is_base).filter_map(|(_, card)| Some(card["id"].as_str()?.into()));
        let health = watch::Sender::new(Health::Open);
        Ok(Self {
            stack,
            client,
            address,
            role,
            names: names.collect(),
            health,
            last_progress: Mutex::new(Instant::now()),
            failures: AtomicUsize::new(0),
            aside_until: Mutex::new(Instant::now()),
        })
    }

    pub(super) fn is_open(&self) -> bool {
        *self.health.borrow() == Health::Open
    }

    pub(super) fn is_lost(&self) -> bool {
        *self.health.borrow() == Health::Lost
    }

    /// Says whether that changed it. A server that is lost stays so, and joins again as another.
    pub(super) fn set_health(&self, new: Health) -> bool {
        self.health.send_if_modified(|health| *health != Health::Lost && std::mem::replace(health, new) != new)
    }

    pub(super) fn say(&self, news: &str) {
        output::progress(&format!("The {} server at {} {news}", role_name(self.role), self.address));
    }

    /// Ends `work` early if the server is lost.
    pub(super) async fn unless_lost<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut health = self.health.subscribe();
        tokio::select! {
            biased;
            outcome = work => outcome,
            _ = health.wait_for(|health| *health == Health::Lost) => Err(Fault::new("it has gone silent")),
        }
    }

    /// `rank` chooses among its data-parallel engines.
    pub(super) async fn send(&self, rank: Option<usize>, mut request: Request<Bytes>) -> Result<Response<Incoming>> {
        request.headers_mut().extend(rank.map(|rank| (super::headers::RANK, rank.into())));
        self.client.send(request).await
    }

    /// Each engine's rank, if it has several, and its description. There is at least one.
    pub(super) async fn describe_all(&self) -> Result<Vec<(Option<usize>, Description)>> {
        match self.stack {
            Stack::Vllm => vllm::describe_all(self).await,
            Stack::Sglang => sglang::describe_all(self).await,
        }
    }

    /// Times up to four prompts of growing length, and a few tokens after each. Real requests correct that later.
    pub(super) async fn time_steps(&self, rank: Option<usize>, longest: usize) -> Result<CostFit> {
        const ANSWER_TOKENS: usize = 4;
        let mut fit = CostFit::default();
        for tokens in [16, 64, 256, 1024].into_iter().take_while(|&tokens| tokens <= longest.max(16)) {
            let prompt = Vec::from_iter((0..tokens).map(|_| fastrand::u32(TOKEN_IDS)));
            let body = json!({ "prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": true, "stream": true });
            let began = Instant::now();
            // The server's context may be too short.
            let Ok(answer) = self.complete(rank, body).await else { break };
            let mut events = Events::new(answer.into_body());
            events.next().await?;
            let prefill = began.elapsed();
            while events.next().await?.is_some() {}
            let step = (began.elapsed() - prefill).as_secs_f64() / (ANSWER_TOKENS - 1) as f64;
            if self.stack.serves_alone() || self.role == Role::Prefill {
                fit.observe(&Step::default().with_chunk(0, tokens), prefill.as_secs_f64());
            }
            if self.stack.serves_alone() || self.role == Role::Decode {
                fit.observe(&Step::decoding(&Streams::default().with(tokens, 1.0)), step);
            }
            if prefill > LONG_STEP {
                break;
            }
        }
        Ok(fit)
    }

    /// Has it serve a request of the router's own, alone.
    pub(super) async fn complete(&self, rank: Option<usize>, mut body: Value) -> Result<Response<Incoming>> {
        if self.stack == Stack::Sglang {
            sglang::meeting_nobody().into_iter().for_each(|(name, value)| body[name] = value);
        }
        body["model"] = json!(self.names[0]);
        client::succeeded(self.send(rank, client::request("/v1/completions", Some(&body))?).await?).await
    }
}
