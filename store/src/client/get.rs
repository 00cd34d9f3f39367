//! Loading blocks: all or none, or for as long as that keeps pace with computing them.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use kvfabric::Lent;

use super::{
    Blocks, Client, Shared, Task,
    blocks::{Selection, Transfer, foreign_pages, tables},
    link::Link,
    task::Loan,
};
use crate::{
    Error, Key,
    protocol::{Move, Request},
};

/// With one store. While one hand-off's pages cross the link, the next ones' are read.
const AT_ONCE: usize = 3;
/// The share of its time by which a paced load may fall behind.
const SLACK: f64 = 0.03;
/// Less than this is within the noise of a busy host.
const LEAST_SLACK: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(86_400);

/// What a get or a load ends with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loaded<B> {
    /// As they were given, with the blocks filled.
    pub pages: B,
    /// The blocks before this one are whole. If a load with a slot stops early, none of its own count. Check a window
    /// yourself, since it may then start too late.
    pub blocks: usize,
    /// What moved of those.
    pub bytes: usize,
    /// Why a [load](Client::load) stopped early, if it did.
    pub stopped: Option<Error>,
}

struct Progress {
    blocks: usize,
    bytes: usize,
    stopped: Option<Error>,
}

/// One call's pages.
struct Getting<B> {
    shared: Arc<Shared>,
    selection: Selection,
    loan: Arc<Loan<B>>,
}

pub(super) fn whole<B: Blocks>(
    client: &Client,
    keys: &[Key],
    pages: B,
    deadline: Instant,
) -> Result<Task<Loaded<B>>, Error> {
    start(client, keys, pages, move |getting, blocks| async move {
        Ok(Progress { bytes: getting.get(&blocks, deadline).await?, blocks: blocks.end, stopped: None })
    })
}

pub(super) fn paced<B: Blocks>(
    client: &Client,
    keys: &[Key],
    pages: B,
    time: Duration,
) -> Result<Task<Loaded<B>>, Error> {
    start(
        client,
        keys,
        pages,
        move |getting, blocks| async move { Ok(getting.keep_pace(blocks, time.min(LONGEST)).await) },
    )
}

fn start<B: Blocks, F>(
    client: &Client,
    keys: &[Key],
    pages: B,
    work: impl FnOnce(Getting<B>, Range<usize>) -> F,
) -> Result<Task<Loaded<B>>, Error>
where
    F: Future<Output = Result<Progress, Error>> + Send + 'static,
{
    let shared = client.shared.clone();
    let cache = shared.fabric()?.cache();
    let tables = pages.tables_to_fill(cache).ok_or_else(foreign_pages)?.map_err(kvfabric::Error::from)?;
    let selection = Selection::new(cache.outline(), &tables, keys, shared.block_tokens, true)?;
    let cached = tables.iter().map(|table| table.tokens / shared.block_tokens).fold(0, usize::max).min(keys.len());
    let blocks = if selection.pages.is_empty() { cached..cached } else { selection.blocks() };
    let work = |loan| work(Getting { shared, selection, loan }, blocks);
    let finish = |pages, Progress { blocks, bytes, stopped }| Loaded { pages, blocks, bytes, stopped };
    Ok(Task::with_loan(&client.threads, pages, work, finish))
}

impl<B: Blocks> Getting<B> {
    /// It waits only for as long as the blocks that have come make up for, plus the slack. So each step asks for as many
    /// blocks as would just arrive in that time at the pace, and steps grow only on a store that is faster.
    async fn keep_pace(&self, blocks: Range<usize>, time: Duration) -> Progress {
        let began = Instant::now();
        let each = time.div_f64(blocks.len().max(1) as f64).max(Duration::from_nanos(1));
        let slack = time.mul_f64(SLACK).max(LEAST_SLACK);
        let mut progress = Progress { blocks: blocks.start, bytes: 0, stopped: None };
        while progress.blocks < blocks.end && progress.stopped.is_none() {
            let made_up = each.mul_f64((progress.blocks - blocks.start) as f64);
            let patience = (began + slack + made_up).saturating_duration_since(Instant::now());
            let count = (patience.div_duration_f64(each) as usize).clamp(1, blocks.end - progress.blocks);
            // A block is the least that can be asked for, so it gets its own time even where the slack is less.
            let deadline = Instant::now() + if count == 1 { patience.max(each) } else { patience };
            let step = progress.blocks..progress.blocks + count;
            let outcome = match patience.is_zero() {
                true => Err(Error::miss("the store is slower than computing")),
                false => self.get(&step, deadline).await,
            };
            match outcome {
                Ok(bytes) => progress = Progress { blocks: step.end, bytes: progress.bytes + bytes, stopped: None },
                Err(error) => progress.stopped = Some(error),
            }
        }
        if progress.stopped.is_some() && self.selection.has_slot() {
            progress.blocks = blocks.start;
        }
        progress
    }

    /// Gives the bytes that moved.
    async fn get(&self, blocks: &Range<usize>, deadline: Instant) -> Result<usize, Error> {
        if self.selection.within(blocks).is_empty() {
            return Ok(0);
        }
        let stores = self.shared.members.some_up()?;
        let mut from_each = Vec::new();
        for (link, transfers) in self.selection.transfers(blocks, &stores) {
            let gets = Vec::from_iter(transfers.into_iter().map(|transfer| self.receive(link, transfer, deadline)));
            from_each.push(stream::iter(gets).buffer_unordered(AT_ONCE).try_collect::<Vec<usize>>());
        }
        Ok(try_join_all(from_each).await?.iter().flatten().sum())
    }

    async fn receive(&self, link: &Link, transfer: Transfer, deadline: Instant) -> Result<usize, Error> {
        let Transfer { group, keys, pages } = transfer;
        let fabric = self.shared.fabric()?;
        let peer = link.peer.as_ref().expect("a client with a fabric has peers");
        let mut call = link.call(Request::Get(Move::new(fabric, group, keys, deadline)))?;
        let cache = fabric.cache().clone();
        let lent = Lent { tables: tables(cache.outline(), group, pages), cache, keeper: Box::new(self.loan.clone()) };
        // SAFETY: the loan is the only handle to these pages of the fabric's cache, and no other hand-off has them.
        let arriving = unsafe { peer.receive_lent(call.handoff(), lent, deadline) };
        tokio::select! {
            report = arriving => report.map(|report| report.bytes).map_err(|error| link.miss_from(error)),
            Err(refusal) = call.reply() => Err(refusal),
        }
    }
}

impl Move {
    pub(super) fn new(fabric: &kvfabric::Fabric, group: usize, keys: Vec<Key>, deadline: Instant) -> Self {
        let within = deadline.saturating_duration_since(Instant::now()).min(LONGEST);
        Self { rank: fabric.node(), group, keys, within_ms: within.as_millis() as u32 + 1 }
    }
}
