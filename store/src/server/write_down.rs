//! The task that copies entries from memory to one device, and keeps that device's table up to date.

use std::{io, sync::Arc, time::Instant};

use futures_util::{StreamExt, future::join_all, stream};

use super::{
    entry::Held,
    tiers::{MEMORY, Tiers},
};
use crate::{media::checksum, shelf::UNIT};

/// One round writes this much at once, which keeps a device busy and lets no read wait long.
const ROUND_UNITS: u64 = (16 << 20) / UNIT as u64;
const ROUND_ENTRIES: usize = 64;
const RECORDS_AT_ONCE: usize = 32;

/// An entry of memory's, and its new place.
struct Copy {
    from: Held,
    to: Held,
}

#[derive(Default)]
struct Round {
    copies: Vec<Copy>,
    /// Of those, and of the entries that were passed over.
    units: u64,
}

pub(super) async fn keep_writing(tiers: Arc<Tiers>, tier: usize) {
    let device = tiers.device(tier);
    let mut is_failing = false;
    loop {
        let Round { copies, units } = next_round(&tiers, tier);
        let has_copies = !copies.is_empty();
        let mut outcomes = join_all(copies.into_iter().map(|copy| write(&tiers, copy))).await;
        outcomes.extend(write_records(&tiers, tier).await);
        match outcomes.into_iter().find_map(Result::err) {
            Some(error) if !std::mem::replace(&mut is_failing, true) => {
                tracing::warn!("the store's {} takes no more entries for now: {error}", device.volume.name);
            }
            Some(_) => {}
            None => is_failing &= !has_copies,
        }
        {
            let mut state = tiers.state.lock();
            state.tiers[tier].unwritten_units -= units;
            state.catch_up(tier);
        }
        tiers.changed.notify_waiters();
        if units == 0 {
            device.has_work.notified().await;
        } else {
            tokio::task::yield_now().await;
        }
    }
}

fn next_round(tiers: &Arc<Tiers>, number: usize) -> Round {
    let state = &mut *tiers.state.lock();
    let hand = state.tiers[MEMORY].shelf.hand();
    let now = Instant::now();
    let mut round = Round::default();
    while round.units < ROUND_UNITS
        && round.copies.len() < ROUND_ENTRIES
        && let Some(&(_, slot)) = state.tiers[number].to_write.front().filter(|(due, _)| *due <= hand)
    {
        let entry = *state.tiers[MEMORY].shelf.slot(slot);
        let tier = &mut state.tiers[number];
        let is_new = tier.shelf.find(entry.record.id).is_none();
        let place =
            is_new.then(|| tier.shelf.reserve(entry.record.id, entry.record.units, entry.is_form, now)).flatten();
        if is_new && place.is_none() && !round.copies.is_empty() {
            // This round itself may hold all of a small device.
            break;
        }
        tier.to_write.pop_front();
        tier.stats.not_written += u64::from(is_new && place.is_none());
        round.units += u64::from(entry.record.units);
        match place {
            Some(place) => round.copies.push(Copy {
                from: Held::adopt(tiers, state, MEMORY, slot),
                to: Held::adopt(tiers, state, number, place),
            }),
            None => state.tiers[MEMORY].shelf.release(slot),
        }
    }
    round
}

async fn write(tiers: &Tiers, Copy { from, to }: Copy) -> io::Result<()> {
    let written = async {
        let from = from.into_whole().await.ok_or(io::ErrorKind::NotFound)?;
        let checksum = checksum(to.record.id, from.bytes());
        tiers.device(to.tier).volume.write_entry(to.record.start, from).await.map(|_| checksum)
    };
    let written = written.await;
    let mut state = tiers.state.lock();
    let tier = &mut state.tiers[to.tier];
    tier.mark_stale(to.slot);
    match written {
        Ok(checksum) => {
            tier.shelf.complete(to.slot, checksum);
            tier.stats.written_bytes += u64::from(to.record.units) * UNIT as u64;
            if tier.shelf.slot(to.slot).is_form {
                // Without it, no rank of another shape could read its entries after a restart.
                tier.shelf.hold(to.slot);
            }
        }
        Err(_) => {
            tier.shelf.discard(to.slot);
            tier.stats.not_written += 1;
        }
    }
    drop(state);
    written.map(drop)
}

/// A unit that fails is not tried again. Its entries are then lost at the next start, and no others.
async fn write_records(tiers: &Tiers, tier: usize) -> Vec<io::Result<()>> {
    let volume = &tiers.device(tier).volume;
    let stale = std::mem::take(&mut tiers.state.lock().tiers[tier].stale_records);
    let write = |unit: usize| {
        let records = volume.encode_records(unit, &tiers.state.lock().tiers[tier].shelf);
        volume.write_records(unit, records)
    };
    stream::iter(stale).map(write).buffer_unordered(RECORDS_AT_ONCE).collect().await
}
