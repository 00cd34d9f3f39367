//! What a benchmark's pages hold, and the check that it has arrived.

use kvfabric::{
    Pages, Pool,
    pool::{PageId, Part},
};

use crate::{
    failure::{Failure, Result},
    flags::Side,
};

pub(super) fn shuffled(pool: &Pool, side: Side) -> Vec<PageId> {
    let mut ids: Vec<_> = (0..pool.page_count() as u32).map(PageId).collect();
    fastrand::Rng::with_seed(side as u64).shuffle(&mut ids);
    ids
}

/// Calls `visit` with the bytes that each token should hold, which depend on its place and on the seed.
fn each_token(
    (layers, tokens, len): (usize, usize, usize),
    seed: u64,
    mut visit: impl FnMut(usize, Part, usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), vec![0; len]);
    for (layer, part) in (0..layers).flat_map(|layer| [(layer, Part::K), (layer, Part::V)]) {
        for token in 0..tokens {
            random.fill(&mut bytes);
            visit(layer, part, token, &bytes)?;
        }
    }
    Ok(())
}

fn extent(pages: &Pages) -> (usize, usize, usize) {
    (pages.pool().layout().layers, pages.tokens(), pages.pool().layout().head_bytes())
}

pub(super) fn fill(pages: &mut Pages, seed: u64) -> Result<()> {
    each_token(extent(pages), seed, |layer, part, token, bytes| Ok(pages.write(layer, part, token, bytes)?))
}

/// So that what an earlier sender left cannot pass for this one's.
pub(super) fn scrub(pages: &mut Pages) -> Result<()> {
    let zeros = vec![0; extent(pages).2];
    each_token(extent(pages), 0, |layer, part, token, _| Ok(pages.write(layer, part, token, &zeros)?))
}

/// Whether every byte is what [`fill`] writes.
pub(super) fn verify(pages: &Pages, seed: u64) -> Result<bool> {
    let (mut held, mut same) = (vec![0; extent(pages).2], true);
    each_token(extent(pages), seed, |layer, part, token, bytes| {
        pages.read(layer, part, token, &mut held)?;
        same &= held == bytes;
        Ok(())
    })?;
    Ok(same)
}

pub(super) fn verdict(verified: bool) -> &'static str {
    if verified { "Every byte arrived as it was sent." } else { "SOME BYTES ARRIVED WRONG." }
}

pub(super) fn check(verified: bool) -> Result<()> {
    if verified { Ok(()) } else { Err(Failure::runtime("the received bytes differ from those sent; this is a bug")) }
}
