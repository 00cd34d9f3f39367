//! Bringing pages into memory, in the form of the rank that asks.

use std::{sync::Arc, time::Instant};

use tokio::time::timeout_at;

use super::{
    entry::{Filling, Held},
    tiers::{MEMORY, Tiers},
};
use crate::{
    Key,
    form::{EntryId, Form},
    media::checksum,
    protocol::MISSING,
    shelf::UNIT,
};

/// Holds the pages in memory, where some may still be being filled. It gives none if one is missing.
///
/// The pages must fit one hand-off. Dropping the future stops no read that has begun.
pub(super) async fn fetch(tiers: &Arc<Tiers>, form: &Arc<Form>, pages: &[Key], deadline: Instant) -> Option<Vec<Held>> {
    let finder = tiers.forms.finder(form);
    let (mut places, at_hand) = {
        let state = &mut *tiers.state.lock();
        let places = finder.find(state, pages);
        if places.tiers.contains(&MISSING) {
            return None;
        }
        // These are held first, so that making room for the others does not evict them.
        let hold = |&page: &Key| {
            let slot = state.tiers[MEMORY].shelf.find(form.id_of(page))?;
            Some(Held::new(tiers, state, MEMORY, slot))
        };
        (places, Vec::from_iter(pages.iter().map(hold)))
    };
    let units = form.bytes.div_ceil(UNIT);
    let lacking = at_hand.iter().filter(|held| held.is_none()).count();
    if lacking == 0 {
        return at_hand.into_iter().collect();
    }
    let mut room = tiers.room_for_reads.clone().acquire_many_owned((lacking * units) as u32).await.ok()?;
    let mut all = Vec::with_capacity(pages.len());
    for (number, (&page, held)) in pages.iter().zip(at_hand).enumerate() {
        let (held, filling) = match held {
            Some(held) => (held, None),
            None => tiers.claim(form.id_of(page), form.bytes, false).await,
        };
        all.push(held);
        if let Some(entry) = filling {
            let fill = fill(tiers.clone(), form.clone(), page, places.parts.remove(&number), entry, deadline);
            let room = room.split(units);
            tiers.runtime.spawn(async move {
                fill.await;
                drop(room);
            });
        }
    }
    Some(all)
}

async fn fill(
    tiers: Arc<Tiers>,
    form: Arc<Form>,
    page: Key,
    parts: Option<Arc<[Arc<Form>]>>,
    entry: Filling,
    deadline: Instant,
) {
    match parts {
        Some(parts) => drop(timeout_at(deadline.into(), reshape(&tiers, &form, page, &parts, entry, deadline)).await),
        None => read(&tiers, form.id_of(page), entry, deadline).await,
    }
}

/// From the fastest device whose copy is sound.
async fn read(tiers: &Arc<Tiers>, id: EntryId, mut entry: Filling, deadline: Instant) {
    for tier in MEMORY + 1..=tiers.devices.len() {
        let source = {
            let state = &mut *tiers.state.lock();
            state.tiers[tier].find_whole(id).map(|slot| Held::new(tiers, state, tier, slot))
        };
        let Some(source) = source.filter(|source| source.record.units as usize * UNIT == entry.bytes().len()) else {
            continue;
        };
        let bytes = entry.bytes().len();
        let Ok(turn) = timeout_at(deadline.into(), tiers.device(tier).volume.turn_to_read(bytes)).await else { return };
        entry = match turn.read_entry(source.record.start, entry).await {
            Ok(entry) => entry,
            Err(error) => return drop_damaged(&source, &error.to_string()),
        };
        if checksum(id, entry.bytes()) == source.record.checksum {
            tiers.state.lock().tiers[tier].stats.read_bytes += bytes as u64;
            return entry.complete(true);
        }
        drop_damaged(&source, "its checksum is wrong");
    }
}

fn drop_damaged(source: &Held, why: &str) {
    let device = source.tiers.device(source.tier);
    let mut state = source.tiers.state.lock();
    let tier = &mut state.tiers[source.tier];
    tier.shelf.discard(source.slot);
    tier.mark_stale(source.slot);
    tier.stats.damaged += 1;
    let damaged = tier.stats.damaged;
    drop(state);
    device.has_work.notify_one();
    if damaged.is_power_of_two() {
        tracing::warn!("an entry on the store's {} is dropped: {why} ({damaged} so far)", device.volume.name);
    }
}

/// The result stays in memory alone, since it can be made again.
async fn reshape(
    tiers: &Arc<Tiers>,
    form: &Form,
    page: Key,
    parts: &[Arc<Form>],
    mut entry: Filling,
    deadline: Instant,
) -> Option<()> {
    let _turn = tiers.turns_to_reshape.acquire().await.ok()?;
    for part in parts {
        let (source, filling) = tiers.claim(part.id_of(page), part.bytes, false).await;
        if let Some(filling) = filling {
            // On a task of its own, since others may come to wait for it too.
            let tiers = tiers.clone();
            let id = part.id_of(page);
            tokio::spawn(async move { read(&tiers, id, filling, deadline).await });
        }
        let source = source.into_whole().await?;
        form.fill_from(entry.bytes(), part, source.bytes());
    }
    entry.complete(false);
    Some(())
}
