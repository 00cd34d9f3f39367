//! What kvfabric's router knows of its workers. Its own workers have learnt their speed, so it is only read.

use kvfabric_scheduler::{Role, StepCost};
use serde::Deserialize;
use serde_json::Value;

use super::{Flags, median, request, send, server::ANSWER_WITHIN};
use crate::{
    cluster::{client::Client, messages::ColdStart},
    failure::{Failure, Result},
    load::Target,
    output,
    profile::{
        ModelFlags, Profile,
        file::{Batching, VERSION, rounded, rounded_cost, terms},
    },
    results::Sample,
};

const REQUESTS: usize = 24;
const AT_ONCE: usize = 4;
const ANSWER_TOKENS: usize = 24;
/// The stages from `prefill_queue` to `decode_queue`, which a simulation works out for itself.
const SIMULATED_STAGES: std::ops::Range<usize> = 2..7;

/// The router's `/workers`, with at least one.
pub(super) struct Workers(Vec<Worker>);

#[derive(Deserialize)]
pub(super) struct Worker {
    role: Role,
    pub(super) device: String,
    pub(super) layers: usize,
    pub(super) token_bytes: usize,
    pub(super) pool_tokens: usize,
    pub(super) chunk_tokens: usize,
    step_cost_s: StepCost,
    cold_start_ms: Value,
    links: Vec<Link>,
}

#[derive(Deserialize)]
struct Link {
    gbps: f64,
    latency_ms: f64,
}

impl Workers {
    /// None if the server is not kvfabric's router, or has no worker.
    pub(super) async fn ask(client: &Client) -> Option<Self> {
        let listed = tokio::time::timeout(ANSWER_WITHIN, client.get("/workers")).await.ok()?.ok()?;
        Vec::deserialize(listed).ok().filter(|all| !all.is_empty()).map(Self)
    }

    pub(super) fn are_kvfabrics_own(&self) -> bool {
        !["vllm", "sglang"].contains(&self.0[0].device.as_str())
    }

    /// One of this role, or else any.
    pub(super) fn one(&self, role: Role) -> &Worker {
        self.0.iter().find(|worker| worker.role == role).unwrap_or(&self.0[0])
    }

    pub(super) fn count(&self, role: Role) -> usize {
        self.0.iter().filter(|worker| worker.role == role).count()
    }

    pub(super) fn link_gbps(&self) -> Option<f64> {
        median(self.links().map(|link| link.gbps))
    }

    pub(super) fn link_latency_s(&self) -> Option<f64> {
        median(self.links().map(|link| link.latency_ms / 1e3))
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        self.0.iter().flat_map(|worker| &worker.links)
    }
}

pub(super) async fn profile(target: &Target, flags: &Flags, model: &ModelFlags) -> Result<Profile> {
    output::progress(&format!("Sending {REQUESTS} requests, {AT_ONCE} at a time"));
    let items = Vec::from_iter((0..REQUESTS).map(|index| request(flags.prompt_tokens >> (index % 4), ANSWER_TOKENS)));
    let samples = send(target, &items, AT_ONCE).await?;
    let workers = Workers::ask(&target.client).await.ok_or(Failure::runtime("the router has lost its workers"))?;

    // Each role has seen most of its own kind of step.
    let prefill = workers.one(Role::Prefill);
    let decode = workers.one(Role::Decode);
    let mut cost = decode.step_cost_s;
    cost.per_prompt_token = prefill.step_cost_s.per_prompt_token;
    cost.per_pair = prefill.step_cost_s.per_pair;

    let no_link =
        Failure::input("the cluster has no link to measure; start a worker of each role, or give --link-gbps");
    let overhead_ms = |sample: &Sample| Some(sample.ttft_ms? - sample.stages_ms?[SIMULATED_STAGES].iter().sum::<f64>());
    Ok(Profile {
        batching: Batching::Paced,
        unknown: Default::default(),
        version: VERSION,
        name: format!("{} on {}", target.model, decode.device),
        modelled: false,
        gpus: model.tp.unwrap_or(1),
        layers: decode.layers,
        token_bytes: decode.token_bytes,
        state_bytes: 0,
        pool_tokens: decode.pool_tokens,
        chunk_tokens: prefill.chunk_tokens,
        step_cost_s: rounded_cost(terms(&cost)),
        experts: None,
        windows: Vec::new(),
        link_gbps: rounded(workers.link_gbps().or(flags.link_gbps).ok_or(no_link)?),
        link_latency_s: rounded(workers.link_latency_s().unwrap_or(0.0)),
        overhead_s: rounded(median(samples.iter().filter_map(overhead_ms)).map_or(0.0, |ms| ms.max(0.0) / 1e3)),
        cold_start_s: ColdStart::from_ms(&decode.cold_start_ms).unwrap_or_default(),
        assumed: Vec::new(),
    })
}
