//! Gets and puts, each of which is one hand-off.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kvfabric::{HandoffId, Lent, Sending};
use tokio::time::{timeout, timeout_at};

use super::{
    Shared,
    entry::Held,
    fetch::fetch,
    ranks::Rank,
    session::Replier,
    tiers::{MEMORY, State},
};
use crate::{
    client::NO_HURRY,
    form::Form,
    protocol::{MAX_KEYS, MISSING, Move, Reply},
    shelf::{Stage, UNIT},
};

/// While the rest is still being read, pages leave in steps of this size.
const RELEASE_BYTES: usize = 4 << 20;
/// How long a put waits for a device that has fallen behind, before it goes on without that device.
const CATCH_UP: Duration = Duration::from_secs(1);

/// A request that has been checked.
pub(super) struct Checked {
    rank: Arc<Rank>,
    form: Arc<Form>,
    request: Move,
    deadline: Instant,
}

pub(super) fn check(shared: &Shared, request: Move) -> Result<Checked, String> {
    let rank = shared.ranks.get(request.rank).ok_or("the client's fabric has no session with it")?;
    let form = rank.forms.get(request.group).filter(|form| form.bytes > 0).ok_or("there is no such group")?.clone();
    let fitting = (shared.welcome.handoff_bytes / form.bytes.next_multiple_of(UNIT)).clamp(1, MAX_KEYS);
    let most = if form.span().is_some() { fitting } else { 1 };
    if !(1..=most).contains(&request.keys.len()) {
        return Err(format!("a hand-off of this group has 1 to {most} pages"));
    }
    let deadline = Instant::now() + Duration::from_millis(request.within_ms.into());
    Ok(Checked { rank, form, request, deadline })
}

pub(super) async fn get(shared: &Shared, id: HandoffId, get: Checked) {
    let sent = timeout_at(get.deadline.into(), send(shared, id, &get)).await;
    match sent.unwrap_or(Err("the store could not read it in time".into())) {
        Ok(bytes) => shared.tiers.state.lock().totals.got_bytes += bytes as u64,
        Err(why) => get.rank.peer.reject(id, &why),
    }
}

async fn send(shared: &Shared, id: HandoffId, get: &Checked) -> Result<usize, String> {
    let Checked { rank, form, request, deadline } = get;
    let entries = fetch(&shared.tiers, form, &request.keys, *deadline).await.ok_or("a block is not in the store")?;
    let entries = Arc::new(entries);
    let tables = rank.tables(request.group, entries.iter().map(Held::page).collect());
    let lent = Lent { cache: rank.cache.clone(), tables, keeper: Box::new(entries.clone()) };
    // SAFETY: the keeper holds the entries, and each is released only once it is whole.
    let sending = unsafe { rank.peer.send_lent(id, lent, *deadline) }.map_err(|error| error.to_string())?;
    let mut whole = 0;
    let mut released = 0;
    loop {
        whole += count_whole(&shared.tiers.state.lock(), &entries[whole..]);
        let Some(next) = entries.get(whole) else { break };
        if (whole - released) * form.bytes >= RELEASE_BYTES {
            release(&sending, get, whole);
            released = whole;
        }
        if !next.filled().await {
            sending.cancel("a block was damaged, or has just been evicted").await;
            return Ok(0);
        }
    }
    drop(entries);
    // The client has heard of a failure already.
    Ok(sending.commit().await.map_or(0, |report| report.bytes))
}

fn count_whole(state: &State, entries: &[Held]) -> usize {
    entries.iter().take_while(|entry| entry.stage(state) == Stage::Whole).count()
}

fn release(sending: &Sending, get: &Checked, pages: usize) {
    let layers = get.rank.cache.outline().layers.iter().enumerate();
    for (number, _) in layers.filter(|(_, layer)| layer.group == get.request.group) {
        sending.release_tokens(number, pages * get.form.span().unwrap_or(0));
    }
}

pub(super) async fn put(shared: &Shared, id: HandoffId, put: Checked, replier: &Replier) -> Result<Reply, String> {
    let taken = timeout_at(put.deadline.into(), take(shared, id, &put, replier)).await;
    taken.unwrap_or(Err("the store could not take it in time".into())).map(|()| Reply::Done)
}

async fn take(shared: &Shared, id: HandoffId, put: &Checked, replier: &Replier) -> Result<(), String> {
    let Checked { rank, form, request, .. } = put;
    let tiers = &shared.tiers;
    let finder = tiers.forms.finder(form);
    let places = finder.find(&mut tiers.state.lock(), &request.keys);
    let mut wanted = Vec::from_iter(places.tiers.iter().map(|&tier| tier == MISSING));
    let units = wanted.iter().filter(|&&is_wanted| is_wanted).count() * form.bytes.div_ceil(UNIT);
    let mut room = None;
    if units > 0 {
        room = tiers.room_for_puts.clone().acquire_many_owned(units as u32).await.ok();
        let has_caught_up = |state: &mut State| (MEMORY + 1..state.tiers.len()).all(|tier| !state.is_behind(tier));
        let _ = timeout(CATCH_UP, tiers.wait_for(|state| has_caught_up(state).then_some(()))).await;
    }
    let mut entries = Vec::new();
    for (&page, is_wanted) in request.keys.iter().zip(&mut wanted).filter(|(_, is_wanted)| **is_wanted) {
        // Another rank may be putting the same page.
        let (_, entry) = tiers.claim(form.id_of(page), form.bytes, false).await;
        *is_wanted = entry.is_some();
        entries.extend(entry);
    }
    if entries.is_empty() {
        replier.send(Reply::Wanted(wanted)).await;
        return Ok(());
    }
    let entries = Arc::new(entries);
    let tables = rank.tables(request.group, entries.iter().map(|entry| entry.page()).collect());
    let lent = Lent { cache: rank.cache.clone(), tables, keeper: Box::new(entries.clone()) };
    // SAFETY: the keeper has the sole right to write the entries.
    let arriving = unsafe { rank.peer.receive_lent(id, lent, Instant::now() + NO_HURRY) };
    replier.send(Reply::Wanted(wanted)).await;
    let report = arriving.await.map_err(|error| error.to_string())?;
    let entries = Arc::into_inner(entries).ok_or("a lane still has the pages")?;
    entries.into_iter().for_each(|entry| entry.complete(true));
    tiers.state.lock().totals.put_bytes += report.bytes as u64;
    drop(room);
    Ok(())
}
