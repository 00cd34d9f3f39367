//! What is known of a workload without simulating: each request alone, on an idle worker.

use std::collections::HashMap;

use kvfabric_scheduler::{Seconds, Slo, Step, Streams};

use super::Hardware;
use crate::{
    digits::rough,
    workload::{Item, Workload},
};

pub(super) struct Bounds<'a> {
    hardware: &'a Hardware,
    workload: &'a Workload,
    slo: Slo,
    /// For each request, if all that earlier prompts had in common with it is cached.
    prefill_times: Vec<Seconds>,
}

impl<'a> Bounds<'a> {
    pub(super) fn new(hardware: &'a Hardware, workload: &'a Workload, slo: Slo) -> Self {
        let mut seen = HashMap::new();
        let prefill_time = |item: &Item| {
            let cached = seen_before(item, &mut seen).min(item.prompt - 1);
            let step = Step::default().with_chunk(cached, item.prompt - cached);
            hardware.prefill.step_time(&step).min(hardware.decode.step_time(&step))
        };
        Self { hardware, workload, slo, prefill_times: workload.items.iter().map(prefill_time).collect() }
    }

    /// Why too many requests would miss the SLO even with a worker each.
    pub(super) fn obstacle(&self, attainment: f64) -> Option<String> {
        let Self { slo, workload, .. } = self;
        let decode = &self.hardware.decode;
        let mut missed = 0;
        let mut by_cause = [0usize; 3];
        for (item, prefill_time) in workload.items.iter().zip(&self.prefill_times) {
            let alone = Streams::default().with(item.prompt + item.output / 2, slo.inter_token);
            let causes = [
                item.prompt + item.output > decode.pool_tokens,
                prefill_time + decode.overhead_s > slo.ttft,
                item.output > 1 && decode.step_time(&Step::decoding(&alone)) > slo.inter_token,
            ];
            missed += usize::from(causes.contains(&true));
            by_cause.iter_mut().zip(causes).for_each(|(count, applies)| *count += usize::from(applies));
        }
        let causes = [
            format!("do not fit a worker's pool of {} tokens", decode.pool_tokens),
            format!("take more than the TTFT limit of {} ms to prefill on an idle worker", 1e3 * slo.ttft),
            format!("take more than the inter-token limit of {} ms for a step even alone", 1e3 * slo.inter_token),
        ];
        let (count, cause) = by_cause.into_iter().zip(causes).max_by_key(|(count, _)| *count)?;
        let all = workload.items.len() as f64;
        let percent = rough(100.0 * count as f64 / all);
        (1.0 - missed as f64 / all < attainment).then(|| format!("{percent}% of the requests {cause}"))
    }

    /// The workers that prefill alone would keep busy. A search starts from it.
    pub(super) fn prefill_workers(&self, rate: f64) -> f64 {
        rate * self.prefill_times.iter().sum::<Seconds>() / self.prefill_times.len() as f64
    }

    /// The same for decoding, in full batches.
    pub(super) fn decode_workers(&self, rate: f64, max_batch: usize) -> f64 {
        let context = self.workload.mean(|item| item.prompt + item.output) as usize;
        let batch = max_batch.max(1);
        let streams = (0..batch).fold(Streams::default(), |streams, _| streams.with(context, self.slo.inter_token));
        let token_time = self.hardware.decode.step_time(&Step::decoding(&streams)) / batch as f64;
        rate * self.workload.mean(|item| item.output) * token_time
    }
}

/// How many of the prompt's first tokens earlier prompts had. `seen` has each passage's longest use so far.
fn seen_before(item: &Item, seen: &mut HashMap<u64, usize>) -> usize {
    let mut tokens = 0;
    let mut is_unbroken = true;
    for passage in &item.shared {
        let longest = seen.entry(passage.name).or_default();
        if is_unbroken {
            tokens += passage.tokens.min(*longest);
        }
        is_unbroken &= *longest >= passage.tokens;
        *longest = passage.tokens.max(*longest);
    }
    tokens
}
