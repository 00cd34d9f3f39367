//! The handles to a hand-off. Dropping any of them before the end cancels it.

use std::{
    fmt,
    ops::Range,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use tokio::sync::oneshot;

use crate::{
    Error, Pages, Peer, Report, State, Table,
    cuda::Event,
    driver::{Awaited, Inbound, Outbound, Outcome, Running},
    protocol::{Ask, Key, ReceiveSpec, Released, SendSpec},
};

/// The name that both sides give a hand-off. Use a new one for each attempt at each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandoffId(pub u128);

impl fmt::Display for HandoffId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a receive ends with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received<P = Pages> {
    /// Whole in every layer up to [`Pages::tokens`], which is less than was reserved if the sender had fewer. The
    /// pages beyond stay reserved, for [`Pages::grow`]. A [`State`] has all that its tables needed.
    pub pages: P,
    /// What moved, and how long it took.
    pub report: Report,
    /// What the sender passed to [`Sending::commit_with`].
    pub note: Vec<u8>,
}

/// The sender's side of a hand-off. Its methods return at once, so a compute thread may call them.
///
/// Dropping it cancels the hand-off: the receiver gets an error, and the hold on the pages is let go.
#[derive(Debug)]
#[must_use = "dropping it cancels the hand-off"]
pub struct Sending(Pending<Report>);

impl Sending {
    /// With no peers, it is an offer.
    pub(crate) fn of_pages(
        running: &Arc<Running>,
        peers: &[Peer],
        id: HandoffId,
        pages: &Pages,
        deadline: Instant,
    ) -> Result<Self, Error> {
        Self::start(running, peers, id, pin_pages(running, pages)?, pages.cached(), deadline)
    }

    /// With no peers, it is an offer.
    pub(crate) fn of_state(
        running: &Arc<Running>,
        peers: &[Peer],
        id: HandoffId,
        state: &State,
        deadline: Instant,
    ) -> Result<Self, Error> {
        check_cache(running, state)?;
        Self::start(running, peers, id, state.pin(), 0, deadline)
    }

    /// The first `cached` positions count as released.
    fn start(
        running: &Arc<Running>,
        peers: &[Peer],
        id: HandoffId,
        pinned: State,
        cached: usize,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let ids = Peer::ids(peers, running)?;
        let peer = if let [only] = ids[..] { Some(only) } else { None };
        let released = Released::new(pinned.cache().outline().clone(), positions(&pinned), cached);
        let spec = SendSpec { peer, id, released, deadline };
        let (loan, outcome) = Outbound::new(pinned);
        let key = running.core().with(|machine, now| {
            Peer::check_all(peers)
                .inspect_err(|lost| ids.iter().for_each(|&peer| machine.reject(peer, id, &lost.to_string(), now)))?;
            if ids.len() > 1 { machine.scatter(spec, &ids, loan, now) } else { machine.send(spec, loan, now) }
        })?;
        Ok(Self(Pending { outcome, key: Some(key), running: running.clone() }))
    }

    /// Lengthens the hand-off to `pages`, whose table must start with the one that it has. It releases nothing.
    ///
    /// This is for chunked prefill that takes its pages chunk by chunk.
    pub fn extend(&self, pages: &Pages) -> Result<(), Error> {
        self.hold(pin_pages(&self.0.running, pages)?)
    }

    /// Like [`extend`](Self::extend), in each group. One that has had no positions so far may now start anywhere.
    pub fn extend_state(&self, state: &State) -> Result<(), Error> {
        check_cache(&self.0.running, state)?;
        self.hold(state.pin())
    }

    fn hold(&self, pinned: State) -> Result<(), Error> {
        let Some(key) = self.0.key else { return Ok(()) };
        let held = positions(&pinned);
        self.0.running.core().with(|machine, _| machine.extend(key, &held, |loan| loan.extend(pinned)))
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
        if let Some(key) = self.0.key {
            self.0.running.core().with(|machine, now| machine.release(key, layer, end, now));
        }
    }

    /// Like [`release_tokens`](Self::release_tokens), but only once `event` has passed. Record it on the compute stream
    /// right after the kernel that writes the layer's KV. Neither that stream nor this thread waits.
    ///
    /// A commit waits for these events before it releases anything more. A fabric waits for them one by one, in the
    /// order of these calls, so one that is far down its stream holds up those of other streams.
    pub fn release_after(&self, event: Event, layer: usize, end: usize) {
        if let Some(key) = self.0.key {
            self.0.running.watch(Awaited { event, key, layer, end });
        }
    }

    /// Whether the hand-off has failed already, so that computing more for it is wasted. The commit says why.
    pub fn has_failed(&self) -> bool {
        !self.0.key.is_some_and(|key| self.0.running.core().with(|machine, _| machine.is_under_way(key)))
    }

    /// Releases whatever is left, and lets the receiver have the pages once every byte has landed.
    ///
    /// Success means that they all landed and that the commit is on its way. The receiver's own deadline may still
    /// pass before it arrives.
    pub fn commit(self) -> Pending<Report> {
        self.commit_with(Vec::new())
    }

    /// Like [`commit`](Self::commit), with a note of up to 64 KiB for the receiver, such as the first token.
    pub fn commit_with(self, note: impl Into<Vec<u8>>) -> Pending<Report> {
        let note = note.into();
        if let Some(key) = self.0.key {
            self.0.running.core().with(|machine, now| machine.commit(key, note, now));
        }
        self.0
    }

    /// See [`Pending::cancel`].
    pub fn cancel(self, reason: &str) -> impl Future<Output = ()> + Send + use<> {
        self.0.cancel(reason)
    }
}

/// The end of a hand-off, as a future. The hand-off goes on whether or not this is polled.
///
/// Dropping it cancels the hand-off. The pages then return to the pool as soon as any copy under way has ended.
#[must_use = "dropping it cancels the hand-off"]
pub struct Pending<T> {
    outcome: Outcome<T>,
    /// None once the hand-off is known to have ended.
    key: Option<Key>,
    running: Arc<Running>,
}

/// The other side of a receive, and its terms.
pub(crate) struct Request<'a> {
    pub(crate) running: &'a Arc<Running>,
    pub(crate) peers: &'a [Peer],
    /// See [`ReceiveSpec::replicas`].
    pub(crate) replicas: usize,
    pub(crate) id: HandoffId,
    pub(crate) deadline: Instant,
}

impl Request<'_> {
    pub(crate) fn fill_pages(&self, mut pages: Pages) -> Pending<Received> {
        let start = || {
            if !self.running.core().cache.pool().is_some_and(|pool| pool.is(pages.pool())) {
                return Err(foreign_pages());
            }
            pages.check_unshared()?;
            let cached = pages.cached();
            let table = Table::new(pages.ids(), pages.tokens()).with_start(cached).with_needed(cached..cached);
            self.start([table].into(), move |report, note| {
                pages.truncate(report.tokens.end);
                Received { pages, report, note }
            })
        };
        start().unwrap_or_else(|error| self.refuse(error))
    }

    pub(crate) fn fill_state(&self, state: State) -> Pending<Received<State>> {
        let start = || {
            check_cache(self.running, &state)?;
            state.check_unshared()?;
            self.start(state.tables().into(), move |report, note| Received { pages: state, report, note })
        };
        start().unwrap_or_else(|error| self.refuse(error))
    }

    fn start<T: Send + 'static>(
        &self,
        tables: Arc<[Table]>,
        deliver: impl FnOnce(Report, Vec<u8>) -> T + Send + 'static,
    ) -> Result<Pending<T>, Error> {
        let &Self { running, peers, replicas, id, deadline } = self;
        let ids = Peer::ids(peers, running)?;
        let ask = |table: &Table| {
            let tokens = table.start..table.tokens;
            Ask { needed: table.needed.clone().unwrap_or(tokens.clone()), tokens }
        };
        let spec = ReceiveSpec { id, asks: tables.iter().map(ask).collect(), deadline, replicas };
        let (loan, outcome) = Inbound::new(&running.core().cache, tables, deliver);
        let key = running.core().with(|machine, now| {
            Peer::check_all(peers)
                .inspect_err(|lost| ids.iter().for_each(|&peer| machine.decline(peer, id, &lost.to_string(), now)))?;
            machine.gather(spec, &ids, loan, now)
        })?;
        Ok(Pending { outcome, key: Some(key), running: running.clone() })
    }

    fn refuse<T>(&self, error: Error) -> Pending<T> {
        let (user, outcome) = oneshot::channel();
        let _ = user.send(Err(error));
        Pending { outcome, key: None, running: self.running.clone() }
    }
}

impl<T: Send> Pending<T> {
    /// Cancels the hand-off now, unless it has ended, and tells the peer `reason`.
    ///
    /// The returned future is ready once the hand-off has let the pages go, which never depends on the peer. A caller
    /// that allocates pages itself must wait for it before reusing them. Others may drop it.
    pub fn cancel(mut self, reason: &str) -> impl Future<Output = ()> + Send + use<T> {
        self.stop(reason);
        async move { drop(self.await) }
    }
}

impl<T> Pending<T> {
    fn stop(&mut self, reason: &str) {
        if let Some(key) = self.key.take() {
            self.running.core().with(|machine, now| machine.cancel(key, reason, now));
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.outcome).poll(context).map(|outcome| {
            self.key = None;
            outcome.expect("a hand-off ends with an outcome, and this handle keeps its fabric running")
        })
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.stop("it was cancelled");
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// What each group has pages for.
fn positions(state: &State) -> Vec<Range<usize>> {
    state.tables().iter().map(|table| table.start..table.tokens).collect()
}

fn pin_pages(running: &Running, pages: &Pages) -> Result<State, Error> {
    pages.pin_in(&running.core().cache).ok_or_else(foreign_pages)
}

fn check_cache(running: &Running, state: &State) -> Result<(), Error> {
    if state.cache().is(&running.core().cache) { Ok(()) } else { Err(foreign_pages()) }
}

fn foreign_pages() -> Error {
    Error::Invalid("the pages belong to another pool; take them from this fabric's pool".into())
}
