//! The sending side of `bench transfer`, which holds the stopwatch.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use kvfabric::{Pages, Peer};
use pollster::block_on;

use super::{
    args::{Mode, Plan},
    memory::{self, Memory},
    talk::{Opening, Series, Talk, Verdict, WARM_UPS},
};
use crate::{
    bench::contents,
    clock::{Stamp, cpu_time, ms},
    failure::Result,
};

pub(super) struct Measured {
    /// In ascending order.
    pub(super) times: Vec<Duration>,
    pub(super) exposed_ms: Option<f64>,
    pub(super) background_bytes: usize,
    /// The bytes that each rail landed in the timed runs, and those that had to go again.
    pub(super) rails: BTreeMap<String, usize>,
    pub(super) rerouted: usize,
    /// Both processes together.
    pub(super) cpu: Duration,
    /// The larger of the two processes' figures.
    pub(super) beyond_pools: Option<usize>,
    pub(super) verified: bool,
}

impl Measured {
    /// By nearest rank.
    pub(super) fn percentile_ms(&self, percent: usize) -> f64 {
        ms(self.times[(self.times.len() * percent).div_ceil(100) - 1])
    }

    pub(super) fn gb_per_s(&self, plan: &Plan) -> f64 {
        plan.shape().bytes() as f64 / self.percentile_ms(50) / 1e6
    }
}

pub(super) fn run(plan: &Plan, peer: &Peer, background_peer: Peer, memory: Memory, one_host: bool) -> Result<Measured> {
    let Memory { pool, mut timed, background } = memory;
    let mut talk = Talk::open(peer, &pool, (plan.shape(), plan.background_blocks()))?;
    contents::fill(&mut timed, 0)?;
    talk.exchange::<()>(&Opening { runs: plan.runs })?;
    let moved = Arc::new(AtomicUsize::new(0));
    if let Some(pages) = background {
        let (peer, moved) = (background_peer.clone(), moved.clone());
        thread::spawn(move || keep_sending(&peer, &pages, &moved));
    }

    let (mut times, mut cpu_before, mut whole) = (Vec::with_capacity(plan.runs), cpu_time(), true);
    let (mut rails, mut rerouted) = (BTreeMap::new(), 0);
    for run in 0..WARM_UPS + plan.runs {
        if run == WARM_UPS {
            times.clear();
            rails.clear();
            rerouted = 0;
            moved.store(0, Relaxed);
            cpu_before = cpu_time();
        }
        // After this, the receiver's pages are known to be waiting.
        talk.exchange::<()>(&())?;
        let start = Instant::now();
        let handoff = peer.send(Series::Timed.id(run), &timed, Series::Timed.deadline())?;
        for layer in 0..pool.layout().layers {
            plan.layer_ms.into_iter().for_each(|ms| thread::sleep(Duration::from_secs_f64(ms / 1e3)));
            if plan.mode == Mode::Layerwise && layer + 1 < pool.layout().layers {
                handoff.release(layer);
            }
        }
        // The commit releases the last layer.
        let report = plan.wait(handoff.commit_with(serde_json::to_vec(&one_host.then(Stamp::now))?))?;
        times.push(start.elapsed());
        report.rails.iter().for_each(|(name, bytes)| *rails.entry(name.to_string()).or_default() += bytes);
        rerouted += report.rerouted;
        whole &= report.bytes == plan.shape().bytes();
    }
    let (cpu, background_bytes) = (cpu_time() - cpu_before, moved.load(Relaxed));
    let verdict: Verdict = talk.exchange(&())?;
    background_peer.close();
    peer.close();
    times.sort();
    let beyond_pools = memory::beyond_pools(plan, &pool).max(verdict.beyond_pools);
    Ok(Measured {
        times,
        exposed_ms: verdict.exposed_ms,
        background_bytes,
        rails,
        rerouted,
        cpu: cpu + verdict.cpu,
        beyond_pools,
        verified: whole && verdict.verified,
    })
}

/// Until the session ends.
fn keep_sending(peer: &Peer, pages: &Pages, moved: &AtomicUsize) -> Result<(), kvfabric::Error> {
    (0..).try_for_each(|number| {
        let handoff = peer.send(Series::Background.id(number), pages, Series::Background.deadline())?;
        moved.fetch_add(block_on(handoff.commit())?.bytes, Relaxed);
        Ok(())
    })
}
