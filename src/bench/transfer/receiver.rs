//! The receiving side of `bench transfer`.

use std::thread;

use kvfabric::{Pages, Peer};
use pollster::block_on;

use super::{
    args::Plan,
    memory::{self, Memory},
    talk::{Opening, Series, Talk, Verdict, WARM_UPS},
};
use crate::{
    bench::contents,
    clock::{Stamp, cpu_time},
    failure::Result,
    results::quantiles,
};

pub(super) fn run(
    plan: &Plan,
    peer: &Peer,
    background_peer: Peer,
    Memory { pool, mut timed, background }: Memory,
) -> Result<Verdict> {
    let mut talk = Talk::open(peer, &pool, (plan.shape(), plan.background_blocks()))?;
    let Opening { runs } = talk.exchange(&())?;
    if let Some(pages) = background {
        thread::spawn(move || keep_receiving(&background_peer, pages));
    }
    let (mut cpu_before, mut exposed) = (cpu_time(), Vec::new());
    for run in 0..WARM_UPS + runs {
        if run == WARM_UPS {
            cpu_before = cpu_time();
        }
        let arriving = peer.receive(Series::Timed.id(run), timed, Series::Timed.deadline());
        talk.exchange::<()>(&())?;
        let (whole, now) = (plan.wait(arriving)?, Stamp::now());
        exposed.extend(serde_json::from_slice(&whole.note).ok().filter(|_| run >= WARM_UPS).map(|at| now.ms_since(at)));
        timed = whole.pages;
    }
    let cpu = cpu_time() - cpu_before;
    let exposed_ms = quantiles(exposed).get(50).copied();
    let verdict = Verdict {
        verified: contents::verify(&timed, 0)?,
        exposed_ms,
        cpu,
        beyond_pools: memory::beyond_pools(plan, &pool),
    };
    talk.exchange::<()>(&verdict)?;
    // The sender leaves first, so that the verdict cannot be lost with this process.
    block_on(peer.closed());
    Ok(verdict)
}

/// Until the session ends.
fn keep_receiving(peer: &Peer, pages: Pages) -> Option<Pages> {
    (0..).try_fold(pages, |pages, number| {
        Some(block_on(peer.receive(Series::Background.id(number), pages, Series::Background.deadline())).ok()?.pages)
    })
}
