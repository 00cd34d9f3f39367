//! Saving blocks, in the time that hand-offs leave.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use kvfabric::{Fabric, Lent, Peer, Sending, State, Table, pool::Marks};
use tokio::time::{sleep, timeout_at};

use super::{
    Blocks, Client, Shared, Task,
    blocks::{Selection, Transfer, foreign_pages, tables},
    link::Link,
    task::Loan,
};
use crate::{
    Error, Key,
    protocol::{Move, Reply, Request},
};

/// The deadline of a save's hand-off, which puts it last wherever hand-offs queue. Both ends keep the real one themselves.
pub(crate) const NO_HURRY: Duration = Duration::from_secs(365 * 86_400);
/// With one store.
const AT_ONCE: usize = 2;
const LOOK_EVERY: Duration = Duration::from_millis(1);
/// What saves may have on a link beyond its latency, and so the longest that a hand-off which starts shares it with them.
const AHEAD: Duration = Duration::from_millis(4);
/// They start with this, since a link that has carried nothing is taken for as fast as its lane can be.
const FIRST_BYTES: usize = 128 << 10;

/// What a put ends with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Saved {
    /// What was sent. The stores had the rest already.
    pub bytes: usize,
}

/// One call's pages. The marks keep their owner from writing them.
struct Putting {
    shared: Arc<Shared>,
    selection: Selection,
    loan: Arc<Loan<(State, Arc<Marks>)>>,
    deadline: Instant,
}

pub(super) fn start(
    client: &Client,
    keys: &[Key],
    pages: &impl Blocks,
    deadline: Instant,
) -> Result<Task<Saved>, Error> {
    let shared = client.shared.clone();
    let cache = shared.fabric()?.cache();
    let pinned = pages.pin_to_read(cache).ok_or_else(foreign_pages)?;
    let selection = Selection::new(cache.outline(), pinned.tables(), keys, shared.block_tokens, false)?;
    let end = selection.blocks().end * shared.block_tokens;
    let saved = |table: &Table| Table::new([], table.tokens.min(end)).with_start(table.start.min(end));
    let marks = Marks::new(cache.outline().clone(), &Vec::from_iter(pinned.tables().iter().map(saved)));
    marks.release(0..usize::MAX, usize::MAX);
    pages.add_reader(&marks);
    let work = |loan| async move {
        let putting = Putting { shared, selection, loan, deadline };
        let late = || Error::miss("the stores did not take the blocks in time");
        timeout_at(deadline.into(), putting.put()).await.map_err(|_| late())?
    };
    Ok(Task::with_loan(&client.threads, (pinned, marks), work, |_, bytes| Saved { bytes }))
}

impl Putting {
    /// A store that fails does not keep the others from getting their share.
    async fn put(&self) -> Result<usize, Error> {
        if self.selection.pages.is_empty() {
            return Ok(0);
        }
        let stores = self.shared.members.some_up()?;
        let mut to_each = Vec::new();
        // More would evict its own first blocks, without which the rest are of no use.
        let room = stores.0.iter().map(|link| link.welcome.capacity_bytes / 8 * 7).sum();
        for (link, transfers) in self.selection.transfers(&self.selection.front(room), &stores) {
            let puts = Vec::from_iter(transfers.into_iter().map(|transfer| self.send(link, transfer)));
            to_each.push(stream::iter(puts).buffer_unordered(AT_ONCE).try_collect::<Vec<usize>>());
        }
        join_all(to_each).await.into_iter().map(|sent| Ok(sent?.iter().sum::<usize>())).sum()
    }

    async fn send(&self, link: &Link, transfer: Transfer) -> Result<usize, Error> {
        let Transfer { group, keys, pages } = transfer;
        let fabric = self.shared.fabric()?;
        let peer = link.peer.as_ref().expect("a client with a fabric has peers");
        let mut call = link.call(Request::Put(Move::new(fabric, group, keys, self.deadline)))?;
        let mut offer = Offer { peer, id: call.handoff(), has_begun: false };
        let Reply::Wanted(wanted) = call.reply().await? else { return Err(link.miss("its answer makes no sense")) };
        let pages = Vec::from_iter(pages.into_iter().zip(wanted).filter_map(|(page, wanted)| wanted.then_some(page)));
        offer.has_begun = true;
        if pages.is_empty() {
            return Ok(0);
        }
        let cache = fabric.cache().clone();
        let tables = tables(cache.outline(), group, pages);
        let pieces = Pieces::new(fabric, group, &tables[group]);
        let lent = Lent { cache, tables, keeper: Box::new(self.loan.clone()) };
        // SAFETY: the loan holds these pages of the fabric's cache, and its marks keep them from being written.
        let sending = unsafe { peer.send_lent(call.handoff(), lent, Instant::now() + NO_HURRY) };
        let sending = sending.map_err(|error| link.miss_from(error))?;
        pieces.release_between_handoffs(fabric, link, peer, &sending).await;
        let report = sending.commit().await.map_err(|error| link.miss_from(error))?;
        link.saved_bytes.fetch_add(report.bytes, Relaxed);
        call.reply().await?;
        Ok(report.bytes)
    }
}

/// Tells the store of a put that is given up before its hand-off begins, so that it keeps no room for that.
struct Offer<'a> {
    peer: &'a Peer,
    id: kvfabric::HandoffId,
    has_begun: bool,
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        if !self.has_begun {
            self.peer.reject(self.id, "the put was given up");
        }
    }
}

/// What is left to release of a save's hand-off.
struct Pieces {
    /// Each with its bytes in one page, the last first.
    layers: Vec<(usize, usize)>,
    pages: usize,
    page_tokens: usize,
    /// Of the layer that is next.
    released_pages: usize,
}

impl Pieces {
    fn new(fabric: &Fabric, group: usize, table: &Table) -> Self {
        let outline = fabric.cache().outline();
        let block_tokens = outline.groups[group].block_tokens;
        let bytes = |layer: usize| -> usize {
            let planes = outline.planes_of(layer).iter();
            planes.map(|plane| plane.page_rows(block_tokens) * plane.heads.len() * plane.head_bytes).sum()
        };
        let layers = (0..outline.layers.len()).rev().filter(|&layer| outline.layers[layer].group == group);
        Self {
            layers: layers.map(|layer| (layer, bytes(layer))).collect(),
            pages: table.pages.len(),
            page_tokens: table.tokens / table.pages.len(),
            released_pages: 0,
        }
    }

    /// Sockets share a link evenly, whatever their deadlines. So a save keeps little on it, and adds nothing to that
    /// while a hand-off is sending.
    async fn release_between_handoffs(mut self, fabric: &Fabric, link: &Link, peer: &Peer, sending: &Sending) {
        let mut released = 0;
        let mut least_wait = Duration::MAX;
        while !sending.has_failed() {
            if !fabric.is_sending_before(Instant::now() + NO_HURRY / 2) {
                let backlog = sending.backlog().unwrap_or(released);
                let wait = peer.estimate(0);
                least_wait = least_wait.min(wait);
                let for_a_mebibyte = peer.estimate(1 << 20).saturating_sub(wait).max(Duration::from_nanos(1));
                let measured = AHEAD.saturating_add(least_wait).div_duration_f64(for_a_mebibyte) * f64::from(1 << 20);
                let landed = link.saved_bytes.load(Relaxed) + released.saturating_sub(backlog);
                let window = (measured as usize).min(FIRST_BYTES + 2 * landed).max(1);
                released += self.release(sending, window.saturating_sub(backlog));
            }
            if self.layers.is_empty() {
                return;
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Gives the bytes that it released, which are at least `room` unless that was all.
    fn release(&mut self, sending: &Sending, room: usize) -> usize {
        let mut released = 0;
        while let Some(&(layer, page_bytes)) = self.layers.last().filter(|_| released < room) {
            let pages = (room - released).div_ceil(page_bytes).min(self.pages - self.released_pages);
            self.released_pages += pages;
            released += pages * page_bytes;
            if self.released_pages < self.pages {
                sending.release_tokens(layer, self.released_pages * self.page_tokens);
            } else {
                sending.release(layer);
                self.layers.pop();
                self.released_pages = 0;
            }
        }
        released
    }
}
