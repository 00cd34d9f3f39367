//! A model's hand-off from GPU to GPU on each lane, through the demo's two workers.

use std::{fmt, time::Duration};

use kvfabric::transport::Transport;
use serde::Serialize;

use super::median;
use kvfabric_lab::demo::{Cluster, SamplingFlags, Setup, Trace};

use crate::{
    child,
    failure::{Failure, Result},
    flags::{EngineFlags, LaneFlags},
};

pub(super) const OUTPUT_TOKENS: usize = 8;

#[derive(Serialize)]
pub(super) struct Trial {
    lane: String,
    pub(super) passed: bool,
    reason: Option<String>,
    #[serde(flatten)]
    figures: Option<Figures>,
}

#[derive(Serialize)]
struct Figures {
    /// In bulk, with the GPU otherwise idle.
    gb_per_s: f64,
    prefill_ms: f64,
    /// Layer by layer: what is left after prefill, and prefill's time over its time in bulk.
    exposed_ms: f64,
    prefill_ratio: f64,
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Figures { gb_per_s, prefill_ms, exposed_ms, prefill_ratio }) = self.figures else {
            return write!(f, "{:<10}FAILED: {}", self.lane, self.reason.as_deref().unwrap_or_default());
        };
        let change = 100.0 * (prefill_ratio - 1.0);
        write!(f, "{:<10}ok {gb_per_s:>8.1} GB/s in bulk; layer by layer, {exposed_ms:.2} ms exposed ", self.lane)?;
        write!(f, "and {change:+.1}% on a prefill of {prefill_ms:.1} ms")
    }
}

/// Calls `report` as each lane's trial ends. One that fails does not stop the others.
pub(super) fn try_lanes(
    engine: EngineFlags,
    lane: LaneFlags,
    vocab: usize,
    tokens: usize,
    runs: usize,
    report: impl Fn(&Trial) -> Result<()>,
) -> Result<Vec<Trial>> {
    let (options, asked) = (lane.options("")?, lane.transport.clone());
    let mut random = fastrand::Rng::with_seed(0);
    let prompt: Vec<_> = (0..tokens).map(|_| random.u32(..vocab as u32)).collect();
    let mut setup = Setup {
        engine,
        lane,
        sampling: SamplingFlags::GREEDY,
        local: true,
        secret: child::new_secret()?,
        max_tokens: OUTPUT_TOKENS,
        prompt_tokens: tokens,
        timeout: Duration::from_secs(600),
    };
    let expected = Cluster::start(&setup)?.generate(&prompt, false, |_| Ok(()))?.tokens;

    let trial = |lane: &str| {
        (setup.local, setup.lane.transport) = (false, lane.into());
        let outcome = try_lane(&setup, &prompt, &expected, runs);
        let reason = outcome.as_ref().err().map(|failure| failure.message.clone());
        let trial = Trial { lane: lane.into(), passed: outcome.is_ok(), reason, figures: outcome.ok() };
        report(&trial).map(|()| trial)
    };
    // Unasked, it leaves out the lanes that this host lacks.
    let wanted = |lane: &&dyn Transport| if asked == "auto" { lane.probe().is_ok() } else { lane.name() == asked };
    options.transports().filter(wanted).map(|lane| lane.name()).map(trial).collect()
}

fn try_lane(setup: &Setup, prompt: &[u32], expected: &[u32], runs: usize) -> Result<Figures> {
    let (mut cluster, mut bulk, mut layerwise) = (Cluster::start(setup)?, Vec::new(), Vec::new());
    for _ in 0..runs {
        bulk.push(cluster.generate(prompt, false, |_| Ok(()))?);
        layerwise.push(cluster.generate(prompt, true, |_| Ok(()))?);
    }
    if cluster.compare_kv()? != Some(true) {
        return Err(Failure::runtime("the two workers' KV differs"));
    }
    if bulk.iter().chain(&layerwise).any(|trace| trace.tokens != expected) {
        return Err(Failure::runtime("the tokens differ from those of one process alone"));
    }
    let prefill_ms =
        |traces: &[Trace]| median(traces.iter().map(|trace| trace.prefill.ended.ms_since(trace.prefill.started)));
    let transfers = bulk.iter().filter_map(|trace| trace.transfer.as_ref());
    Ok(Figures {
        gb_per_s: median(transfers.map(|transfer| transfer.bytes as f64 / transfer.wire.as_secs_f64() / 1e9)),
        prefill_ms: prefill_ms(&bulk),
        exposed_ms: median(layerwise.iter().map(|trace| trace.arrived.ms_since(trace.prefill.ended))),
        prefill_ratio: prefill_ms(&layerwise) / prefill_ms(&bulk),
    })
}
