//! The profile of vLLM or SGLang servers, from their timings and from what they or kvfabric's router say of them.

use std::path::Path;

use kvfabric_scheduler::Role;

use super::{
    Flags, request, send,
    server::{self, Description},
    timing::{Timings, time_batch, time_prompt},
    workers::Workers,
};
use crate::{
    cluster::{
        client::{Client, Url},
        messages::ColdStart,
    },
    failure::{Failure, Result},
    load::Target,
    model::Model,
    output,
    profile::{
        ModelFlags, Profile,
        file::{Batching, MIN_POOL_TOKENS, VERSION, rounded, rounded_cost, terms},
        modelled::{self, CHUNK_TOKENS, LINK_LATENCY},
        sizes::Sizes,
    },
};

/// With shorter prompts, the three lengths would differ by too little to time.
const LEAST_PROMPT_TOKENS: usize = 64;
/// Of a GPU's usual network card.
const USUAL_LINK_GBPS: f64 = 400.0;

/// `router` is there if the fleet is behind kvfabric's.
pub(super) async fn profile(
    target: &Target,
    router: Option<Workers>,
    flags: &Flags,
    model_flags: &ModelFlags,
) -> Result<Profile> {
    if flags.prompt_tokens < LEAST_PROMPT_TOKENS {
        let cure = format!("use --prompt-tokens {LEAST_PROMPT_TOKENS} or more");
        return Err(Failure::input(format!("such short prompts cannot be timed from outside; {cure}")));
    }
    let fleet = Fleet::find(target, router, flags).await?;
    let model = fleet.model(flags, model_flags)?;
    let mut profile = fleet.sizes(target, model.as_ref(), model_flags);

    let (timings, rank_rate) = fleet.time(target, flags).await?;
    let cost = timings.step_cost(profile.chunk_tokens);
    profile.step_cost_s = rounded_cost(terms(&cost));
    profile.overhead_s = rounded(timings.overhead(&cost));

    let router = if fleet.router.is_some() { Workers::ask(&target.client).await } else { None };
    let copies = model.as_ref().map_or(1.0, |model| modelled::kv_copies(model, profile.gpus));
    let ranks = profile.gpus as f64 / copies;
    let by_waiting = timings.wait_a_token().filter(|_| !flags.prefill_url.is_empty());
    let rate = rank_rate.map(|rate| ranks * rate).or(by_waiting.map(|wait| profile.token_bytes as f64 / wait));
    let gbps = flags.link_gbps.or(router.as_ref().and_then(Workers::link_gbps)).or(rate.map(|rate| rate * 8.0 / 1e9));
    let latency = router.as_ref().and_then(Workers::link_latency_s);
    profile.link_gbps = rounded(or_assume(gbps, ranks * USUAL_LINK_GBPS, "link_gbps", &mut profile.assumed));
    profile.link_latency_s = rounded(or_assume(latency, LINK_LATENCY, "link_latency_s", &mut profile.assumed));
    profile.assumed.push("cold_start_s".into());
    let together = timings.many_short.streams;
    if together < 0.75 * f64::from(flags.streams) {
        output::progress(&format!(
            "Only {together:.0} of {} streams ran together. If the server limits its batch, simulations do not know that",
            flags.streams
        ));
    }
    if timings.prompts.iter().any(|prompt| prompt.prefill.is_none()) {
        output::progress("No server gave its prefill times, so they include any hand-off; see --prefill-url");
    }
    Ok(profile)
}

fn or_assume<T>(known: Option<T>, usual: T, field: &str, assumed: &mut Vec<String>) -> T {
    assumed.extend(known.is_none().then(|| field.into()));
    known.unwrap_or(usual)
}

struct Fleet {
    router: Option<Workers>,
    prefill_servers: Vec<Client>,
    decode_servers: Vec<Client>,
    /// Of a decode server, but with a prefill server's chunks.
    description: Description,
}

impl Fleet {
    async fn find(target: &Target, router: Option<Workers>, flags: &Flags) -> Result<Self> {
        let clients = |urls: &[Url]| -> Result<Vec<Client>> {
            let clients = urls.iter().map(|url| target.client.at(url.clone()));
            clients.map(|client| client.map_err(|fault| Failure::input(fault.message))).collect()
        };
        let mut prefill_servers = clients(&flags.prefill_url)?;
        let mut decode_servers = clients(&flags.decode_url)?;
        let mut described = Vec::new();
        for client in prefill_servers.iter().chain(&decode_servers) {
            described.push(server::describe(client).await.ok_or_else(|| {
                Failure::input(format!("{} does not answer as a vLLM or SGLang server; check its address", client.url))
            })?);
        }
        let prefill_chunks = described.first().and_then(|first| first.chunk_tokens);

        let description = match (described.pop().filter(|_| !decode_servers.is_empty()), &router) {
            (Some(description), _) => description,
            (None, Some(router)) => as_description(router),
            (None, None) => {
                decode_servers.push(target.client.clone());
                server::describe(&target.client).await.ok_or_else(|| {
                    Failure::input(format!(
                        "{} is no vLLM or SGLang server, nor a kvfabric router with workers; for another router, name \
                         its servers with --prefill-url and --decode-url",
                        target.client.url
                    ))
                })?
            }
        };
        if flags.prefill_url.is_empty() && flags.decode_url.is_empty() {
            prefill_servers.clone_from(&decode_servers);
        }
        let chunk_tokens = prefill_chunks.or(description.chunk_tokens);
        Ok(Self { router, prefill_servers, decode_servers, description: Description { chunk_tokens, ..description } })
    }

    /// None if kvfabric's router gives the sizes.
    fn model(&self, flags: &Flags, model_flags: &ModelFlags) -> Result<Option<Model>> {
        if self.router.is_some() && flags.model_config.is_none() {
            return Ok(None);
        }
        let kv_dtype =
            if model_flags.kv_dtype.is_some() { model_flags.kv_dtype } else { self.description.kv_dtype()? };
        if kv_dtype.is_none() {
            output::progress("The server does not say its KV format, so it is the checkpoint's; see --kv-dtype");
        }
        // Only its KV matters here, so an unknown format of weights is no obstacle.
        let open = |name: &Path| Model::open(name, Some(Default::default()), kv_dtype);
        if let Some(name) = &flags.model_config {
            return open(name).map(Some);
        }
        let named = self.description.model.as_ref().ok_or(Failure::input("the server names no model"));
        named.and_then(|name| open(Path::new(name))).map(Some).map_err(|failure| {
            let cause = failure.message.split(';').next().unwrap_or_default();
            Failure::input(format!("the size of a token's KV is not known, since {cause}; give --model-config"))
        })
    }

    /// A profile that still lacks its times and its link.
    fn sizes(&self, target: &Target, model: Option<&Model>, model_flags: &ModelFlags) -> Profile {
        let mut assumed = Vec::new();
        let worker = |role| self.router.as_ref().map(|router| router.one(role));
        let chunk_tokens = worker(Role::Prefill).map(|worker| worker.chunk_tokens).or(self.description.chunk_tokens);
        let mut profile = Profile {
            version: VERSION,
            name: format!("{} on {}", target.model, self.description.stack),
            modelled: false,
            gpus: or_assume(model_flags.tp.or(self.description.gpus), 1, "gpus", &mut assumed),
            layers: worker(Role::Decode).map_or(1, |worker| worker.layers.max(1)),
            token_bytes: worker(Role::Decode).map_or(0, |worker| worker.token_bytes),
            state_bytes: 0,
            pool_tokens: self.description.pool_tokens,
            chunk_tokens: or_assume(chunk_tokens, CHUNK_TOKENS, "chunk_tokens", &mut assumed).max(1),
            batching: Batching::Greedy,
            step_cost_s: Default::default(),
            experts: None,
            windows: Vec::new(),
            link_gbps: 0.0,
            link_latency_s: 0.0,
            overhead_s: 0.0,
            cold_start_s: ColdStart::default(),
            assumed,
            unknown: Default::default(),
        };
        if let Some(model) = model {
            self.add_sizes(model, &mut profile);
        }
        profile
    }

    fn add_sizes(&self, model: &Model, profile: &mut Profile) {
        profile.layers = model.layers;
        let Some(length) = self.description.counted_in_length else {
            // SGLang counts tokens of full attention, and has pools apart for the rest.
            profile.token_bytes = (model.token_bytes() as usize).max(1);
            profile.state_bytes = if model.caches.is_empty() { 0 } else { model.state_bytes as usize };
            return;
        };
        let sizes = Sizes::of(model);
        profile.pool_tokens = sizes.pool_tokens(profile.pool_tokens, length).max(MIN_POOL_TOKENS);
        profile.token_bytes = sizes.token_bytes;
        profile.state_bytes = sizes.state_bytes;
        profile.windows = sizes.windows;
    }

    /// With the bytes a second of one rank's transfers, if the connector counts them.
    async fn time(&self, target: &Target, flags: &Flags) -> Result<(Timings, Option<f64>)> {
        let long = flags.prompt_tokens;
        let short = long / 16;
        let streams = usize::from(flags.streams);
        let listed = self.router.as_ref().map_or(self.decode_servers.len(), |router| router.count(Role::Decode));
        let servers = listed.max(1) * self.description.replicas;
        let all = [&self.prefill_servers[..], &self.decode_servers[..]].concat();

        output::progress("Warming up");
        send(target, &vec![request(long, 2); servers], 1).await?;
        let mut rank_rate = None;
        let mut time = async |tokens: usize| {
            let before = server::metrics(&all).await;
            let prompt = time_prompt(target, &self.prefill_servers, tokens).await;
            // SGLang counts the bytes of all of a prompt's chunks, but the time of only the last.
            if tokens == short || self.description.chunk_tokens.is_none_or(|chunk| tokens <= chunk) {
                rank_rate = server::metrics(&all).await.transfer_rate_since(&before);
            }
            prompt
        };
        let timings = Timings {
            prompts: [time(short).await?, time(long / 2).await?, time(long).await?],
            alone: time_batch(target, servers, 1, short).await?,
            many_short: time_batch(target, servers, streams, short).await?,
            many_long: time_batch(target, servers, streams, long).await?,
        };
        Ok((timings, rank_rate))
    }
}

fn as_description(router: &Workers) -> Description {
    let worker = router.one(Role::Decode);
    Description {
        stack: if worker.device == "vllm" { "vllm" } else { "sglang" },
        model: None,
        replicas: 1,
        pool_tokens: worker.pool_tokens,
        counted_in_length: None,
        kv_format: None,
        chunk_tokens: None,
        gpus: None,
    }
}
