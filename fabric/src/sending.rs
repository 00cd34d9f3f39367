//! The sender's handle to a hand-off.

use std::{
    future::poll_fn,
    ops::Range,
    sync::{Arc, Weak},
    time::Instant,
};

use crate::{
    Cache, Error, HandoffId, Pages, Peer, Pending, Report, State, Table,
    cuda::{Event, Mark},
    driver::{Awaited, Counted, Outbound, Outcome, Running},
    pool::{Marks, PageId, Readers, Tail},
    protocol::{Key, Released, SendSpec},
    region::{Found, foreign_pages},
};

/// The sender's side of a hand-off. Its methods return at once, so a compute thread may call them.
///
/// Dropping it cancels the hand-off: the receiver gets an error, and the hold on the pages is let go.
#[derive(Debug)]
#[must_use = "dropping it cancels the hand-off"]
pub struct Sending {
    pending: Pending<Report>,
    /// They last as long as a lane may read the pages.
    marks: Weak<Marks>,
    counted: Arc<Counted>,
}

/// What a send starts with.
struct Start<'a> {
    pinned: State,
    found: Found,
    /// Of the user's own handle.
    readers: &'a Readers,
    /// The positions that count as released.
    cached: usize,
}

/// One table of a handle that has grown.
struct Longer<'a> {
    pages: &'a [PageId],
    positions: Range<usize>,
}

impl Sending {
    /// With no peers, it is an offer.
    pub(crate) fn of_pages(
        running: &Arc<Running>,
        peers: &[Peer],
        id: HandoffId,
        pages: &Pages,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let found = Found::pool(running, pages.pool())?;
        let pinned = pages.pin_in(&found.cache).ok_or_else(foreign_pages)?;
        Self::start(
            running,
            peers,
            id,
            Start { pinned, found, readers: pages.readers(), cached: pages.cached() },
            deadline,
        )
    }

    /// With no peers, it is an offer.
    pub(crate) fn of_state(
        running: &Arc<Running>,
        peers: &[Peer],
        id: HandoffId,
        state: &State,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let found = Found::cache(running, state.cache())?;
        Self::start(
            running,
            peers,
            id,
            Start { pinned: state.pin(), found, readers: state.readers(), cached: 0 },
            deadline,
        )
    }

    /// For memory that no handle of the user's could write.
    pub(crate) fn without_marks(running: &Arc<Running>, key: Key, outcome: Outcome<Report>) -> Self {
        Self::new(running, key, outcome, Weak::new())
    }

    fn new(running: &Arc<Running>, key: Key, outcome: Outcome<Report>, marks: Weak<Marks>) -> Self {
        Self { pending: Pending::new(running, key, outcome), marks, counted: Counted::new(running.core(), key) }
    }

    fn start(
        running: &Arc<Running>,
        peers: &[Peer],
        id: HandoffId,
        start: Start,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let Start { pinned, found, readers, cached } = start;
        let ids = Peer::ids(peers, running)?;
        found.check_peers(peers)?;
        let outline = pinned.cache().outline().clone();
        let marks = Marks::new(outline.clone(), pinned.tables());
        readers.add(&marks);
        let held = pinned.tables().iter().map(|table| table.start..table.tokens).collect();
        let spec =
            SendSpec { peer: ids.first().copied(), id, released: Released::new(outline, held, cached), deadline };
        let (loan, outcome) = Outbound::of_pages(pinned, marks.clone(), found.claims());
        let key = found.start(running, |machine, now| {
            let sends = &mut machine.sends;
            Peer::check_all(peers)
                .inspect_err(|lost| ids.iter().for_each(|&peer| sends.reject(peer, id, &lost.to_string(), now)))?;
            if ids.len() > 1 { sends.scatter(spec, &ids, loan, now) } else { sends.start(spec, loan, now) }
        })?;
        Ok(Self::new(running, key, outcome, Arc::downgrade(&marks)))
    }

    /// Lengthens the hand-off to `pages`, whose table must start with the one that it has. It releases nothing.
    ///
    /// This is for chunked prefill that takes its pages chunk by chunk.
    pub fn extend(&self, pages: &Pages) -> Result<(), Error> {
        let is_its_cache = |cache: &Cache| cache.pool().is_some_and(|pool| pool.is(pages.pool()));
        self.follow(pages.readers(), is_its_cache, &[Longer { pages: pages.ids(), positions: 0..pages.tokens() }])
    }

    /// Like [`extend`](Self::extend), in each group. One that has had no positions so far may now start anywhere.
    pub fn extend_state(&self, state: &State) -> Result<(), Error> {
        let tables = state.tables().iter().map(|it| Longer { pages: &it.pages, positions: it.start..it.tokens });
        self.follow(state.readers(), |cache| cache.is(state.cache()), &Vec::from_iter(tables))
    }

    /// Like [`extend_state`](Self::extend_state), for a caller that does its own allocation.
    #[doc(hidden)]
    pub fn extend_claiming(&self, tails: Vec<Tail>) -> Result<(), Error> {
        self.add(tails, false)
    }

    /// How many pages each of its tables has. It gives none once the hand-off has ended.
    #[doc(hidden)]
    pub fn page_counts(&self) -> Option<Vec<usize>> {
        self.with_pinned(|pinned| pinned.tables().iter().map(|table| table.pages.len()).collect())
    }

    /// The bytes of all sends to its peer that are released and have not landed, once it has met its receiver.
    #[doc(hidden)]
    pub fn backlog(&self) -> Option<usize> {
        self.pending.with(|machine, key, _| machine.sends.backlog_beside(key))?
    }

    fn follow(&self, readers: &Readers, is_its_cache: impl Fn(&Cache) -> bool, tables: &[Longer]) -> Result<(), Error> {
        let (Some(marks), Some(mut known)) = (self.marks.upgrade(), self.page_counts()) else { return Ok(()) };
        if self.with_pinned(|pinned| is_its_cache(pinned.cache())) == Some(false) {
            return Err(foreign_pages());
        }
        // A handle only ever gains pages, so those of one that the hand-off has followed need no second look.
        if !readers.has(&marks) {
            known.fill(0);
        }
        let tail = |(longer, known): (&Longer, usize)| {
            let skipped = known.min(longer.pages.len());
            let table = Table::new(&longer.pages[skipped..], longer.positions.end).with_start(longer.positions.start);
            Tail { skipped, table }
        };
        self.add(tables.iter().zip(known).map(tail).collect(), true)?;
        readers.add(&marks);
        Ok(())
    }

    fn add(&self, tails: Vec<Tail>, are_held: bool) -> Result<(), Error> {
        let held: Vec<_> = tails.iter().map(|tail| tail.table.start..tail.table.tokens).collect();
        let extended =
            self.pending.with(|machine, key, _| machine.sends.extend(key, &held, |loan| loan.extend(tails, are_held)));
        extended.unwrap_or(Ok(()))
    }

    fn with_pinned<T>(&self, look: impl FnOnce(&State) -> T) -> Option<T> {
        self.pending.with(|machine, key, _| machine.sends.value(key)?.pinned().map(look))?
    }

    /// From now on, the user's handle refuses to write these positions.
    fn mark(&self, layers: Range<usize>, end: usize) {
        self.marks.upgrade().inspect(|marks| marks.release(layers, end));
    }

    /// Lets a layer go: all its planes are written for every token, and will not be written again.
    ///
    /// Layers may be released in any order. One that the layout lacks fails the hand-off. On a GPU, a kernel that is
    /// only queued has written nothing yet: use [`release_after`](Self::release_after).
    pub fn release(&self, layer: usize) {
        self.release_tokens(layer, usize::MAX);
    }

    /// Like [`release`](Self::release), but only for the positions before `end`, as chunked prefill needs.
    ///
    /// A slot waits for a release with no end, and so does a row or an opaque page that goes on past `end`.
    pub fn release_tokens(&self, layer: usize, end: usize) {
        self.mark(layer..layer.saturating_add(1), end);
        self.pending.with(|machine, key, now| machine.sends.release(key, layer, end, now));
    }

    /// Like [`release_tokens`](Self::release_tokens), but only once `event` has passed. Record it on the compute stream
    /// right after the kernel that writes the layer's KV. Neither that stream nor this thread waits.
    ///
    /// A commit waits for these events before it releases anything more. A fabric waits for them one by one, in the
    /// order of these calls, so one that is far down its stream holds up those of other streams.
    pub fn release_after(&self, event: Event, layer: usize, end: usize) {
        self.mark(layer..layer.saturating_add(1), end);
        if let Some(key) = self.pending.key {
            self.pending.running.watch(Awaited { event, key, layer, end });
        }
    }

    /// Like [`release_after`](Self::release_after), for a mark of a [`Counter`](crate::cuda::Counter), which also works
    /// inside a CUDA graph. During the mark's step, this call neither allocates nor calls the system.
    pub fn release_at(&self, mark: &Mark, layer: usize, end: usize) {
        self.mark(layer..layer.saturating_add(1), end);
        self.counted.release_at(mark, layer, end);
    }

    /// Whether the hand-off has failed already, so that computing more for it is wasted. The commit says why.
    pub fn has_failed(&self) -> bool {
        self.pending.with(|machine, key, _| machine.is_under_way(key)) != Some(true)
    }

    /// Waits until the hand-off has failed and let its pages go. Dropping the future changes nothing.
    pub async fn failed(&mut self) {
        poll_fn(|context| self.pending.poll_ended(context)).await;
    }

    /// Releases whatever is left, and lets the receiver have the pages once every byte has landed.
    ///
    /// Success means that they all landed and that the commit has left this process, which may then end. The
    /// receiver's own deadline may still pass before it arrives.
    pub fn commit(self) -> Pending<Report> {
        self.commit_with(Vec::new())
    }

    /// Like [`commit`](Self::commit), with a note of up to 64 KiB for the receiver, such as the first token.
    pub fn commit_with(self, note: impl Into<Vec<u8>>) -> Pending<Report> {
        let note = note.into();
        self.mark(0..usize::MAX, usize::MAX);
        self.pending.with(|machine, key, now| {
            self.counted.hold_commit_back(machine);
            machine.sends.commit(key, note, now);
        });
        self.pending
    }

    /// See [`Pending::cancel`].
    pub fn cancel(self, reason: &str) -> impl Future<Output = ()> + Send + use<> {
        self.pending.cancel(reason)
    }
}
