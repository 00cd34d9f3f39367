//! Times a fleet through its OpenAI API, and works out a step's cost from that.

use kvfabric_scheduler::{Seconds, Step, StepCost};

use super::{median, request, send, server, succeeded};
use crate::{cluster::client::Client, failure::Result, load::Target, output, results::Sample, workload::Passage};

const TURNS: usize = 5;
const ANSWER_TOKENS: usize = 48;

/// One prompt on an idle fleet.
#[derive(Clone, Copy)]
pub(super) struct Prompt {
    pub(super) tokens: f64,
    pub(super) ttft: Seconds,
    /// By the prefill server's own account, which leaves out the hand-off.
    pub(super) prefill: Option<Seconds>,
}

/// The decoding of streams on one server.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub(super) streams: f64,
    /// Of each stream.
    pub(super) context: f64,
    pub(super) step: Seconds,
}

pub(super) struct Timings {
    /// Short, middling and long.
    pub(super) prompts: [Prompt; 3],
    pub(super) alone: Batch,
    pub(super) many_short: Batch,
    pub(super) many_long: Batch,
}

pub(super) async fn time_prompt(target: &Target, prefill_servers: &[Client], tokens: usize) -> Result<Prompt> {
    output::progress(&format!("Timing prompts of {tokens} tokens"));
    let mut ttfts = Vec::new();
    let mut prefills = Vec::new();
    let mut before = server::metrics(prefill_servers).await;
    for _ in 0..TURNS {
        // With a second token, the request reaches a decode server whatever the router.
        let samples = send(target, &[request(tokens, 2)], 1).await?;
        ttfts.extend(samples[0].ttft_ms.map(|ms| ms / 1e3));
        let after = server::metrics(prefill_servers).await;
        prefills.extend(after.prefill_time_since(&before));
        before = after;
    }
    Ok(Prompt { tokens: tokens as f64, ttft: median(ttfts).unwrap_or_default(), prefill: median(prefills) })
}

/// `streams` on each of so many decode servers.
pub(super) async fn time_batch(target: &Target, servers: usize, streams: usize, tokens: usize) -> Result<Batch> {
    output::progress(&format!("Timing a batch of {streams}, with prompts of {tokens} tokens"));
    let count = if streams == 1 { 1 } else { streams * servers };
    let mut batch = request(tokens, ANSWER_TOKENS + streams);
    // All but the end of the prompts is cached after the first, so that the streams start together.
    batch.shared.push(Passage { name: 0, tokens: tokens - 1 });
    let pass = target.send_all(&vec![batch; count], Some(count)).await;
    let samples = succeeded(pass.samples)?;
    Ok(Batch {
        streams: (overlap(&samples) / servers as f64).max(1.0),
        context: (tokens + (ANSWER_TOKENS + streams) / 2) as f64,
        // The median passes over the steps that also computed a prompt.
        step: pass.gaps_ms.get(50).map_or(0.0, |ms| ms / 1e3),
    })
}

/// How many streams were decoding while one was, on average. It is less than were sent if a server made some wait.
fn overlap(samples: &[Sample]) -> f64 {
    let span = |sample: &Sample| Some(sample.due_s + sample.ttft_ms? / 1e3..sample.due_s + sample.total_ms / 1e3);
    let spans = Vec::from_iter(samples.iter().filter_map(span));
    let beside = |own: &std::ops::Range<Seconds>| {
        let middle = own.start.midpoint(own.end);
        spans.iter().filter(|other| other.contains(&middle)).count() as f64
    };
    median(spans.iter().map(beside)).unwrap_or(1.0)
}

impl Prompt {
    fn compute(&self) -> Seconds {
        self.prefill.unwrap_or(self.ttft)
    }
}

impl Timings {
    /// Each term comes from two timings that differ in it. One that noise makes negative is 0.
    pub(super) fn step_cost(&self, chunk_tokens: usize) -> StepCost {
        let Self { alone, many_short, many_long, .. } = self;
        let slope = |rise: f64, run: f64| if run > 0.0 { (rise / run).max(0.0) } else { 0.0 };
        let all_context = |batch: &Batch| batch.streams * batch.context;

        // The two batches may differ in size as well, so both terms are solved for together.
        let more = |batch: &Batch| (batch.streams - alone.streams, all_context(batch) - all_context(alone));
        let (short_streams, short_context) = more(many_short);
        let (long_streams, long_context) = more(many_long);
        let short_rise = many_short.step - alone.step;
        let long_rise = many_long.step - alone.step;
        let per_context_token = slope(
            long_rise * short_streams - short_rise * long_streams,
            long_context * short_streams - short_context * long_streams,
        );
        let per_stream = slope(short_rise - per_context_token * short_context, short_streams);
        let fixed = (alone.step - per_stream - per_context_token * alone.context).max(0.0);

        // Between two lengths, a token costs `per_prompt_token`, and `per_pair` for each token before their middle.
        let net = |prompt: &Prompt| prompt.compute() - fixed * (prompt.tokens / chunk_tokens as f64).ceil();
        let per_token = |from: &Prompt, to: &Prompt| slope(net(to) - net(from), to.tokens - from.tokens);
        let [short, middling, long] = &self.prompts;
        let middle = short.tokens.midpoint(long.tokens);
        let steepening =
            slope(per_token(middling, long) - per_token(short, middling), (long.tokens - short.tokens) / 2.0);
        let per_pair = steepening.min(per_token(short, long) / middle);
        let per_prompt_token = (per_token(short, long) - per_pair * middle).max(0.0);
        StepCost::new(fixed, per_stream, per_context_token, per_prompt_token, per_pair)
    }

    /// What the shortest prompt took beyond its step.
    pub(super) fn overhead(&self, cost: &StepCost) -> Seconds {
        let short = &self.prompts[0];
        (short.ttft - cost.of(&Step::default().with_chunk(0, short.tokens as usize))).max(0.0)
    }

    /// The time that each token adds after prefill. None unless that stands out from the time that any request adds.
    pub(super) fn wait_a_token(&self) -> Option<Seconds> {
        let [short, _, long] = &self.prompts;
        let short_wait = (short.ttft - short.prefill?).max(0.0);
        let long_wait = long.ttft - long.prefill?;
        (long_wait > 2.0 * short_wait).then(|| (long_wait - short_wait) / (long.tokens - short.tokens))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::file::{rounded, rounded_cost, terms};

    const COST: StepCost = StepCost::new(0.01, 2e-4, 3e-7, 5e-5, 4e-9);

    /// Of a fleet with that cost, chunks of 2,048 tokens, and 3 ms of overhead.
    fn timings(wait_a_token: Seconds) -> Timings {
        let prompt = |tokens: usize| {
            let more_chunks = (tokens.div_ceil(2048) - 1) as f64;
            let prefill = COST.of(&Step::default().with_chunk(0, tokens)) + more_chunks * COST.fixed;
            let tokens = tokens as f64;
            Prompt { tokens, ttft: prefill + 0.003 + wait_a_token * tokens, prefill: Some(prefill) }
        };
        let batch = |streams: f64, context: f64| Batch {
            streams,
            context,
            step: COST.fixed + streams * (COST.per_stream + context * COST.per_context_token),
        };
        Timings {
            prompts: [100, 2000, 4000].map(prompt),
            alone: batch(1.0, 120.0),
            many_short: batch(16.0, 130.0),
            many_long: batch(9.0, 4030.0),
        }
    }

    #[test]
    fn a_fleets_cost_is_found_again_from_its_timings() {
        let timings = timings(0.0);
        assert_eq!(rounded_cost(terms(&timings.step_cost(2048))), COST);
        assert_eq!((rounded(timings.overhead(&COST)), timings.wait_a_token()), (0.003, None));
    }

    #[test]
    fn a_slow_hand_off_is_not_counted_as_prefill() {
        let timings = timings(1e-5);
        assert_eq!(rounded_cost(terms(&timings.step_cost(2048))), COST);
        assert_eq!(timings.wait_a_token().map(rounded), Some(1e-5));
    }
}
