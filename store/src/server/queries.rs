//! Look-ups, pins and prefetches: the requests that move no page to or from a client.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Shared,
    fetch::fetch,
    forms::Places,
    ranks::Rank,
    tiers::{MEMORY, State, Tiers},
};
use crate::{
    Key,
    form::{EntryId, Form},
    protocol::{GroupHoldings, Holdings, MAX_GROUPS, MAX_KEYS, MAX_PAGES_IN_A_BLOCK, MAX_RANKS, MISSING, Query, Speed},
    shelf::UNIT,
};

/// The size for which a link's estimate is asked.
const SAMPLE_BYTES: usize = 16 << 20;
const PREFETCH_WITHIN: Duration = Duration::from_secs(30);

/// Pages of one form that lie below memory.
type Cold = (Arc<Form>, Vec<Key>);

pub(super) fn look_up(shared: &Shared, query: &Query) -> Result<Holdings, String> {
    let holdings = survey(shared, query, |_, _, _, _| {})?;
    let paged = Vec::from_iter(holdings.groups.iter().filter(|group| !group.is_slot));
    let is_whole = |&key: &usize| !paged.is_empty() && paged.iter().all(|group| group.places[key] != MISSING);
    let found = (0..query.keys.len()).filter(is_whole).count();
    let totals = &mut shared.tiers.state.lock().totals;
    totals.asked_blocks += query.keys.len() as u64;
    totals.found_blocks += found as u64;
    Ok(holdings)
}

/// What could not be pinned is shown as missing.
pub(super) fn pin(shared: &Shared, query: &Query, time: Duration) -> Result<Holdings, String> {
    let now = Instant::now();
    survey(shared, query, |state, form, pages, places| {
        for (number, (&page, tier)) in pages.iter().zip(&mut places.tiers).enumerate() {
            let forms = places.parts.get(&number).map_or(std::slice::from_ref(form), |parts| parts);
            if !forms.iter().all(|form| pin_entry(state, form.id_of(page), now + time, now)) {
                *tier = MISSING;
            }
        }
    })
}

/// In the slowest tier that has it and has room for the pin, since that is the largest.
fn pin_entry(state: &mut State, id: EntryId, end: Instant, now: Instant) -> bool {
    let mut is_pinned = false;
    for tier in state.tiers.iter_mut().rev() {
        match tier.find_whole(id) {
            Some(slot) if is_pinned || end <= now => tier.shelf.unpin(slot),
            Some(slot) => is_pinned = tier.shelf.pin(slot, end, now),
            None => {}
        }
    }
    is_pinned || end <= now
}

/// The future reads the pages into memory, as far as half of that holds them.
pub(super) fn prefetch(shared: &Shared, query: &Query) -> Result<(Holdings, impl Future<Output = ()> + use<>), String> {
    let mut cold = Vec::new();
    let holdings = survey(shared, query, |_, form, pages, places| {
        let is_cold = |(_, tier): &(&Key, &u8)| ![MEMORY as u8, MISSING].contains(tier);
        cold.push((form.clone(), pages.iter().zip(&places.tiers).filter(is_cold).map(|(page, _)| *page).collect()));
    })?;
    Ok((holdings, bring_up(shared.tiers.clone(), cold, shared.welcome.handoff_bytes)))
}

async fn bring_up(tiers: Arc<Tiers>, cold: Vec<Cold>, bytes_at_once: usize) {
    let deadline = Instant::now() + PREFETCH_WITHIN;
    let mut room = tiers.state.lock().tiers[MEMORY].shelf.capacity() as usize * UNIT / 2;
    let work = async {
        for (form, mut pages) in cold {
            let bytes = form.bytes.next_multiple_of(UNIT).max(1);
            pages.truncate(room / bytes);
            room -= pages.len() * bytes;
            // A quarter of a hand-off at a time, so that a get does not queue behind much.
            for some in pages.chunks((bytes_at_once / 4 / bytes).max(1)) {
                for held in fetch(&tiers, &form, some, deadline).await.unwrap_or_default() {
                    held.filled().await;
                }
            }
        }
    };
    let _ = tokio::time::timeout_at(deadline.into(), work).await;
}

/// Finds the query's pages in each group of each rank, and shows them to `visit`.
fn survey(
    shared: &Shared,
    query: &Query,
    mut visit: impl FnMut(&mut State, &Arc<Form>, &[Key], &mut Places),
) -> Result<Holdings, String> {
    if query.keys.len() > MAX_KEYS || query.ranks.len() > MAX_RANKS {
        return Err(format!("a request may have {MAX_KEYS} keys and {MAX_RANKS} ranks"));
    }
    let tiers = &shared.tiers;
    let media = [Speed::default()].into_iter().chain(tiers.devices.iter().map(|device| device.volume.speed()));
    let mut holdings = Holdings { link_wait: 0.0, media: media.collect(), groups: Vec::new() };
    for &node in &query.ranks {
        let rank = shared.ranks.get(node).ok_or("a rank has no session with it")?;
        let link = speed_of_link(&rank);
        holdings.link_wait = holdings.link_wait.max(link.wait);
        for (form, outline) in rank.forms.iter().zip(&rank.cache.outline().groups).filter(|(form, _)| form.bytes > 0) {
            let each = pages_in_a_block(form, query.block_tokens)?;
            let pages = Vec::from_iter(query.keys.iter().flat_map(|key| (0..each).map(|page| key.page(page))));
            let finder = tiers.forms.finder(form);
            let mut state = tiers.state.lock();
            let mut places = finder.find(&mut state, &pages);
            visit(&mut state, form, &pages, &mut places);
            drop(state);

            let group = group_named(&mut holdings.groups, &outline.name, form, query.keys.len())?;
            group.block_bytes += (each * form.bytes) as u64;
            group.link_time = group.link_time.max((each * form.bytes) as f32 * link.per_byte);
            for (place, tiers) in group.places.iter_mut().zip(places.tiers.chunks(each)) {
                *place = tiers.iter().copied().fold(*place, u8::max);
            }
        }
    }
    Ok(holdings)
}

fn group_named<'a>(
    groups: &'a mut Vec<GroupHoldings>,
    name: &str,
    form: &Form,
    keys: usize,
) -> Result<&'a mut GroupHoldings, String> {
    let place = groups.iter().position(|group| group.name == name).unwrap_or(groups.len());
    if place == MAX_GROUPS {
        return Err(format!("the ranks have over {MAX_GROUPS} groups between them"));
    } else if place == groups.len() {
        let is_slot = form.span().is_none();
        let places = vec![MEMORY as u8; keys];
        groups.push(GroupHoldings { name: name.into(), is_slot, block_bytes: 0, link_time: 0.0, places });
    }
    Ok(&mut groups[place])
}

fn pages_in_a_block(form: &Form, block_tokens: usize) -> Result<usize, String> {
    let Some(span) = form.span() else { return Ok(1) };
    Some(block_tokens / span)
        .filter(|pages| (1..=MAX_PAGES_IN_A_BLOCK).contains(pages) && block_tokens.is_multiple_of(span))
        .ok_or(format!("a block of {block_tokens} tokens is not 1 to {MAX_PAGES_IN_A_BLOCK} pages of {span}"))
}

/// The store is the sender of a get, so it is its fabric that has measured the link.
fn speed_of_link(rank: &Rank) -> Speed {
    let wait = rank.peer.estimate(0);
    let sample = rank.peer.estimate(SAMPLE_BYTES).saturating_sub(wait);
    Speed { wait: wait.as_secs_f32(), per_byte: sample.as_secs_f32() / SAMPLE_BYTES as f32 }
}
