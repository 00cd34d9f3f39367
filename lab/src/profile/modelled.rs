//! The profile of a model on some GPUs, from its shape and their data sheet.
//!
//! A step reads the weights and its streams' KV once, and does two operations for each weight that a token uses.

use kvfabric_scheduler::Seconds;

use super::{
    file::{
        Batching, Experts, MAX_GPUS, MAX_POOL_TOKENS, MIN_POOL_TOKENS, Profile, VERSION, Window, rounded, rounded_cost,
    },
    gpu::{GPUS_IN_A_HOST, Gpu},
    sizes::Sizes,
};
use crate::{
    cluster::messages::ColdStart,
    digits::rough,
    failure::{Failure, Result},
    model::{Cache, Model, PLAIN_BYTES, WeightDtype},
};

/// Assumed shares of a GPU's peaks that an engine gets.
const COMPUTE: f64 = 0.55;
const BANDWIDTH: f64 = 0.75;
const MEMORY: f64 = 0.9;
/// Assumed times to sum a few tokens across the GPUs of one host, and of several.
const REDUCTION_IN_HOST: Seconds = 10e-6;
const REDUCTION_ACROSS_HOSTS: Seconds = 40e-6;
/// Assumed bytes a second from a model store, and from the local disk.
const FETCH: f64 = 1e9;
const LOAD: f64 = 3e9;
pub(super) const CHUNK_TOKENS: usize = 8192;
pub(super) const LINK_LATENCY: Seconds = 1e-4;
/// A worker's size is chosen so that at least this share of its memory is left for KV.
const LEAST_FOR_KV: f64 = 0.05;

/// Without `tp`, a worker has the fewest GPUs that leave room for KV.
pub(super) fn profile(model: &Model, gpu: &Gpu, tp: Option<usize>) -> Result<Profile> {
    let sized = |gpus: usize| Worker { model, gpu, gpus };
    let powers_of_two = (0..=MAX_GPUS.ilog2()).map(|power| 1 << power);
    let mut sizes = powers_of_two.chain(1..=MAX_GPUS).map(sized);
    let smallest = sizes.find(|worker| worker.undivided_heads().is_none() && worker.free_share() >= LEAST_FOR_KV);
    let cure = match &smallest {
        Some(worker) => format!("use --tp {}", worker.gpus),
        None => "use a larger GPU or a smaller --weight-dtype, since no tensor parallelism is enough".into(),
    };
    let worker = tp.map(sized).or(smallest).unwrap_or(sized(1));
    if let Some(heads) = worker.undivided_heads() {
        return Err(Failure::input(format!("{} GPUs cannot share {heads} evenly; {cure}", worker.gpus)));
    }
    let profile = worker.profile();
    if profile.pool_tokens < MIN_POOL_TOKENS {
        return Err(Failure::input(format!(
            "the weights of {} take {:.0} GB, which leaves no room for KV in the usable {:.0} GB of {}; {cure}",
            model.name,
            model.weight_bytes() / 1e9,
            worker.memory_bytes() / 1e9,
            worker.describe(),
        )));
    }
    Ok(profile)
}

/// How many of this many GPUs hold each byte of a token's KV, on average.
pub(super) fn kv_copies(model: &Model, gpus: usize) -> f64 {
    let held: f64 = model.caches.iter().map(|cache| held_bytes(model, cache, gpus)).sum();
    if held > 0.0 { held / model.token_bytes() } else { 1.0 }
}

fn held_bytes(model: &Model, cache: &Cache, gpus: usize) -> f64 {
    cache.token_bytes(model.precision.kv) * (gpus as f64 / cache.shards).max(1.0)
}

/// Tensor parallelism divides the weights and the work evenly among its GPUs.
struct Worker<'a> {
    model: &'a Model,
    gpu: &'a Gpu,
    gpus: usize,
}

impl Worker<'_> {
    fn profile(&self) -> Profile {
        let model = self.model;
        let precision = model.precision;
        let copies = kv_copies(model, self.gpus);

        let read_s = self.read_s(model.shared_bytes() + model.expert_bytes() + PLAIN_BYTES * model.output_head);
        let per_token = self.multiply_s(model.mixing_weights, precision.mixing)
            + self.multiply_s(model.dense_weights, precision.dense)
            + self.multiply_s(model.experts.active, precision.experts)
            + model.reductions * self.reduce_token_s();
        let logits_s = self.multiply_s(model.output_head, WeightDtype::Bf16);
        // A recurrent state is read and written.
        let state_s = self.read_s(2.0 * model.state_bytes);
        let step_cost_s = rounded_cost([
            read_s + model.reductions * self.reduction_latency_s(),
            per_token + logits_s + state_s,
            self.read_s(copies * model.token_bytes()),
            per_token,
            model.caches.iter().map(|cache| self.pair_s(cache)).sum(),
        ]);
        let experts = (model.experts.active < model.experts.all).then(|| Experts {
            read_s: rounded(self.read_s(model.expert_bytes())),
            share: rounded(model.experts.active / model.experts.all),
        });

        let Sizes { token_bytes, state_bytes, mut windows } = Sizes::of(model);
        windows.iter_mut().for_each(|window| self.add_costs(window));
        let pool_tokens = self.free_share() * self.memory_bytes() / (copies * token_bytes as f64);

        Profile {
            version: VERSION,
            name: format!("{} on {}", model.name, self.describe()),
            modelled: true,
            gpus: self.gpus,
            layers: model.layers,
            token_bytes,
            state_bytes,
            pool_tokens: (pool_tokens as usize).min(MAX_POOL_TOKENS),
            chunk_tokens: CHUNK_TOKENS,
            batching: Batching::Paced,
            step_cost_s,
            experts,
            windows,
            // Each GPU has a card, which carries that GPU's copy.
            link_gbps: rounded(self.gpus as f64 * self.gpu.link_gbps / copies),
            link_latency_s: LINK_LATENCY,
            overhead_s: 1e-3,
            cold_start_s: ColdStart {
                fetch: rough(model.weight_bytes() / FETCH),
                weight_load: rough(model.weight_bytes() / LOAD),
                device_setup: 2.0,
                warm_up: 5.0,
            },
            assumed: Vec::new(),
            unknown: Default::default(),
        }
    }

    fn add_costs(&self, window: &mut Window) {
        let caches = || self.model.caches.iter().filter(|cache| cache.reach == Some(window.tokens));
        let held = caches().map(|cache| held_bytes(self.model, cache, self.gpus)).sum();
        let per_pair = caches().map(|cache| self.pair_s(cache)).sum();
        window.per_context_token = rounded(self.read_s(held));
        window.per_pair = rounded(per_pair);
    }

    fn describe(&self) -> String {
        if self.gpus == 1 { self.gpu.name.into() } else { format!("{} × {}", self.gpus, self.gpu.name) }
    }

    /// The heads that its GPUs cannot share, in words. Several GPUs may have copies of one KV head.
    fn undivided_heads(&self) -> Option<String> {
        if let Some(heads) = self.model.heads.filter(|heads| heads % self.gpus != 0) {
            return Some(format!("{heads} heads"));
        }
        let mut kv_heads = self.model.caches.iter().map(|cache| cache.shards as usize);
        let undivided = kv_heads.find(|heads| heads % self.gpus != 0 && !self.gpus.is_multiple_of(*heads))?;
        Some(format!("{undivided} KV heads"))
    }

    fn memory_bytes(&self) -> f64 {
        MEMORY * self.gpu.memory_bytes * self.gpus as f64
    }

    fn free_share(&self) -> f64 {
        1.0 - self.model.weight_bytes() / self.memory_bytes()
    }

    fn read_s(&self, bytes: f64) -> Seconds {
        bytes / (BANDWIDTH * self.gpu.memory_rate * self.gpus as f64)
    }

    /// For one token. Weights in 4 bits are taken to be widened to 16.
    fn multiply_s(&self, weights: f64, dtype: WeightDtype) -> Seconds {
        let flops = if dtype == WeightDtype::Fp8 { self.gpu.fp8_flops } else { self.gpu.flops };
        2.0 * weights / (COMPUTE * flops * self.gpus as f64)
    }

    fn pair_s(&self, cache: &Cache) -> Seconds {
        cache.pair_flops / (COMPUTE * self.gpu.flops * self.gpus as f64)
    }

    fn reduction_latency_s(&self) -> Seconds {
        match self.gpus {
            1 => 0.0,
            ..=GPUS_IN_A_HOST => REDUCTION_IN_HOST,
            _ => REDUCTION_ACROSS_HOSTS,
        }
    }

    /// A ring within each host, and then one among the hosts, over all their cards.
    fn reduce_token_s(&self) -> Seconds {
        let bytes = PLAIN_BYTES * self.model.hidden;
        let ring_s = |members: usize, rate: f64| 2.0 * (1.0 - 1.0 / members as f64) * bytes / (BANDWIDTH * rate);
        let cards_rate = GPUS_IN_A_HOST as f64 * self.gpu.link_gbps * 1e9 / 8.0;
        ring_s(self.gpus.min(GPUS_IN_A_HOST), self.gpu.peer_rate)
            + ring_s(self.gpus.div_ceil(GPUS_IN_A_HOST), cards_rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::model;

    fn on(name: &str, gpu: &str, tp: Option<usize>) -> Result<Profile> {
        profile(&model(name), Gpu::parse(gpu).unwrap(), tp)
    }

    #[test]
    fn a_worker_has_the_fewest_gpus_that_leave_room_for_kv() {
        for (name, gpu, gpus) in [
            ("llama-3-70b", "h100", 4),
            ("llama-3-70b", "b200", 1),
            ("deepseek-v3", "h200", 8),
            ("deepseek-v3", "h100", 16),
            ("gpt-oss-120b", "h100", 1),
            // No power of two above 8 divides its 40 heads.
            ("llama-4-maverick", "h100", 40),
        ] {
            assert_eq!(on(name, gpu, None).unwrap().gpus, gpus, "{name} on {gpu}");
        }
    }

    #[test]
    fn too_few_gpus_are_refused_with_the_number_that_would_do() {
        let refusal = |name, tp| on(name, "h200", Some(tp)).err().unwrap().message;
        assert!(refusal("deepseek-v3", 4).ends_with("in the usable 508 GB of 4 × H200; use --tp 8"));
        assert_eq!(refusal("llama-3-70b", 3), "3 GPUs cannot share 64 heads evenly; use --tp 2");
        assert!(refusal("llama-4-maverick", 5).starts_with("5 GPUs cannot share 8 KV heads evenly"));
    }

    #[test]
    fn heads_are_divided_among_gpus_and_a_latent_is_copied_to_each() {
        // Eight GPUs have 1,015 GB. Llama's weights leave 874 of them, and DeepSeek's leave 342.
        let llama = on("llama-3-70b", "h200", Some(8)).unwrap();
        assert_eq!((llama.pool_tokens / 10_000, llama.link_gbps), (874_000_000_000 / 327_680 / 10_000, 3200.0));
        let deepseek = on("deepseek-v3", "h200", Some(8)).unwrap();
        assert_eq!((deepseek.pool_tokens / 10_000, deepseek.link_gbps), (342_000_000_000 / 8 / 70_272 / 10_000, 400.0));
    }

    #[test]
    fn more_gpus_are_faster_by_less_than_their_number() {
        let [four, eight] = [4, 8].map(|tp| on("llama-3-70b", "h100", Some(tp)).unwrap().step_cost_s);
        // 139 GB at 4 × 2.51 TB/s, and 160 sums of 10 µs.
        assert_eq!(four.fixed, 0.0154);
        assert!((1.5..1.9).contains(&(four.per_prompt_token / eight.per_prompt_token)));
    }

    #[test]
    fn a_model_without_kv_has_a_pool_of_states() {
        let profile = on("mamba-codestral-7b", "h100", None).unwrap();
        assert_eq!((profile.check(), profile.windows[0].tokens, profile.pool_tokens / 100), (Ok(()), 1, 4));
    }
}
