//! A hand-off or a meeting that is under way.

use std::{
    ffi::c_void,
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::{Arc, Weak},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use kvfabric::{
    Cache, Device, Pending, Received, Report, Sending, State,
    cuda::{Event, Gpu, Stream},
    pool::Tail,
    transport::work_until,
};

use crate::{Failure, Kind, Location, Remote, Result, Step, node::Member, signal::Signal, slot::Slot};

/// An extension repeats the whole table, and only this many of its known pages are compared, so that it costs no more
/// than what it adds.
const PAGES_COMPARED: usize = 64;

/// What an operation ends with.
#[derive(Clone)]
pub enum Outcome {
    /// With the sender's note, for a receiver.
    Handoff(Arc<(Report, Vec<u8>)>),
    /// Of a meeting.
    Peers(Vec<Remote>),
    /// Of a call on a store.
    #[cfg(feature = "store")]
    Store(crate::Answer),
}

type Boxed = Pin<Box<dyn Future<Output = Result<Outcome>> + Send>>;

/// Work that holds pages until it has ended, or has been cancelled.
pub(crate) trait Call: Send {
    fn poll(&mut self, context: &mut Context) -> Poll<Result<Outcome>>;
    /// The future is ready once the pages have been let go.
    fn cancel(self: Box<Self>) -> Pin<Box<dyn Future<Output = ()> + Send>>;
}

pub(crate) enum Work {
    Open(Sending, Cache),
    /// A batch that is released part by part.
    Writing(Sending),
    Committed(Pending<Report>),
    Receiving(Pending<Received<State>>),
    Meeting(Boxed),
    #[cfg_attr(not(feature = "store"), expect(dead_code, reason = "only a store makes calls"))]
    Calling(Box<dyn Call>),
    Cancelling(Boxed),
    Ended(Result<Outcome>),
}

/// Dropping it cancels it, and waits until its pages have been let go.
pub struct Operation(Arc<Shared>);

struct Shared {
    work: Slot<Work>,
    signal: Arc<Signal>,
}

impl Operation {
    pub(crate) fn new(work: Work) -> Self {
        let operation = Self(Arc::new(Shared { work: Slot::new(work), signal: Arc::default() }));
        // A meeting starts when it is first polled.
        operation.poll();
        operation
    }

    pub(crate) fn member(&self) -> Weak<dyn Member> {
        Arc::downgrade(&self.0) as _
    }

    /// How it ended, if it has.
    pub fn poll(&self) -> Option<Result<Outcome>> {
        self.0.poll()
    }

    /// Gives none if it has not ended within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<Outcome>> {
        self.0.wait(timeout)
    }

    /// Like [`wait`](Self::wait), but it never sleeps, and moves slices meanwhile.
    pub fn spin(&self, timeout: Duration) -> Option<Result<Outcome>> {
        let began = Instant::now();
        work_until(|| self.poll().map(Some).or((began.elapsed() >= timeout).then_some(None)))
    }

    /// It does not keep the operation.
    pub(crate) fn ended(&self) -> impl Future<Output = ()> + Send + use<> {
        let shared = Arc::downgrade(&self.0);
        poll_fn(move |context| {
            let Some(shared) = shared.upgrade().filter(|shared| shared.work.lock().is_ok()) else {
                return Poll::Ready(());
            };
            shared.signal.pass_on_to(context.waker());
            if shared.poll().is_some() { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    /// Returns once the pages have been let go, which never depends on the peer.
    pub fn cancel(&self, reason: &str) {
        self.0.cancel(Kind::Cancelled.because(reason));
    }

    /// Lets the positions before `end` of `layer` go. On a GPU, that is once `stream` has done what it has queued.
    ///
    /// # Safety
    ///
    /// On a GPU, `stream` must be null or a live stream of its primary context.
    pub unsafe fn release(&self, layer: usize, end: usize, stream: *mut c_void) -> Result<()> {
        self.while_open(|sending, cache| {
            check_layer(cache, layer)?;
            // SAFETY: the caller vouches for the stream.
            match unsafe { mark(cache, stream)? } {
                Some(event) => sending.release_after(event, layer, end),
                None => sending.release_tokens(layer, end),
            }
            Ok(())
        })
    }

    /// Lets the positions before `end` of `layer` go, once `step` has reached `count`.
    pub fn release_at(&self, step: &Step, count: u32, layer: usize, end: usize) -> Result<()> {
        let mark = step.mark(count)?;
        self.while_open(|sending, cache| check_layer(cache, layer).map(|()| sending.release_at(&mark, layer, end)))
    }

    /// Like [`release_batch`](Self::release_batch), once `step` has reached `count`.
    pub fn release_batch_at(&self, step: &Step, count: u32, bytes: usize) -> Result<()> {
        let mark = step.mark(count)?;
        self.0.work.with(|work| {
            if let Work::Writing(batch) = work {
                batch.release_at(&mark, 0, bytes);
            }
            Ok(())
        })
    }

    /// For each group of a send, how many leading pages an [extension](Self::extend) may leave out.
    pub fn pages_to_skip(&self) -> Vec<usize> {
        let counts =
            self.0.work.with(|work| Ok(if let Work::Open(sending, _) = work { sending.page_counts() } else { None }));
        counts.into_iter().flatten().flatten().map(|known| known.saturating_sub(PAGES_COMPARED)).collect()
    }

    /// Lengthens a send. Each table comes without as many leading pages as `skipped` says.
    pub fn extend(&self, location: Location, skipped: &[usize]) -> Result<()> {
        self.while_open(|sending, cache| {
            let tail = |(group, table)| Tail { skipped: skipped.get(group).copied().unwrap_or(0), table };
            Ok(sending.extend_claiming(location.tables(cache)?.into_iter().enumerate().map(tail).collect())?)
        })
    }

    /// Releases the rest, and commits.
    ///
    /// # Safety
    ///
    /// As for [`release`](Self::release).
    pub unsafe fn commit(&self, note: &[u8], stream: *mut c_void) -> Result<()> {
        // A release of no tokens, which holds the commit back.
        // SAFETY: the caller vouches for the stream.
        unsafe { self.release(0, 0, stream)? };
        self.0.work.with(|work| {
            work.commit(note);
            Ok(())
        })?;
        self.0.signal.clone().wake();
        Ok(())
    }

    /// Lets the first `bytes` of an open batch go, which must be written already. With none, it commits the batch.
    ///
    /// A batch that is committed or has ended takes the call in silence.
    pub fn release_batch(&self, bytes: Option<usize>) -> Result<()> {
        self.0.work.with(|work| {
            match (&*work, bytes) {
                (Work::Writing(batch), Some(bytes)) => batch.release_tokens(0, bytes),
                (Work::Writing(_), None) => work.commit(&[]),
                _ => {}
            }
            Ok(())
        })?;
        if bytes.is_none() {
            self.0.signal.clone().wake();
        }
        Ok(())
    }

    /// A send that has failed takes such calls in silence, so that a compute loop hears of it in one place, its wait.
    fn while_open(&self, call: impl FnOnce(&Sending, &Cache) -> Result<()>) -> Result<()> {
        self.0.work.with(|work| match work {
            Work::Open(sending, cache) => call(sending, cache),
            Work::Ended(Err(failure @ Failure(Kind::Closed, _))) => Err(failure.clone()),
            Work::Cancelling(_) | Work::Ended(Err(_)) => Ok(()),
            _ => Err(Kind::Argument.because("only a send that has not been committed takes this call")),
        })
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.cancel("it was dropped before it had ended");
    }
}

fn check_layer(cache: &Cache, layer: usize) -> Result<()> {
    match cache.layers().len() {
        layers if layer < layers => Ok(()),
        layers => Err(Kind::Argument.because(format!("layer {layer} is out of range: there are {layers}"))),
    }
}

/// # Safety
///
/// On a GPU, `stream` must be null or a live stream of its primary context.
unsafe fn mark(cache: &Cache, stream: *mut c_void) -> Result<Option<Event>> {
    let Device::Cuda(ordinal) = cache.memory().device() else { return Ok(None) };
    // SAFETY: the caller vouches for the stream, which is not kept.
    Ok(Some(unsafe { Stream::from_raw(Gpu::open(ordinal)?, stream) }.record()?))
}

impl Shared {
    fn poll(&self) -> Option<Result<Outcome>> {
        let waker = Waker::from(self.signal.clone());
        self.work.with(|work| Ok(work.poll(&waker))).unwrap_or_else(|failure| Some(Err(failure)))
    }

    fn wait(&self, timeout: Duration) -> Option<Result<Outcome>> {
        let began = Instant::now();
        loop {
            if let Err(forked) = self.work.lock() {
                return Some(Err(forked));
            }
            let seen = self.signal.count();
            match (self.poll(), timeout.saturating_sub(began.elapsed())) {
                (None, left) if !left.is_zero() => self.signal.sleep(seen, left),
                (outcome, _) => return outcome,
            }
        }
    }

    fn cancel(&self, failure: Failure) {
        if self.poll().is_none() {
            let _ = self.work.with(|work| {
                work.cancel(failure);
                Ok(())
            });
            self.wait(Duration::MAX);
            self.signal.clone().wake();
        }
    }
}

impl Member for Shared {
    fn close(&self, why: &str) {
        self.cancel(Kind::Closed.because(why));
    }
}

impl Work {
    fn replace(&mut self, next: impl FnOnce(Self) -> Self) {
        *self = next(mem::replace(self, Self::Ended(Err(Kind::Closed.because("an earlier call on it panicked")))));
    }

    fn commit(&mut self, note: &[u8]) {
        self.replace(|work| match work {
            Self::Open(sending, _) | Self::Writing(sending) => Self::Committed(sending.commit_with(note)),
            other => other,
        });
    }

    fn cancel(&mut self, failure: Failure) {
        fn after(let_go: impl Future<Output = ()> + Send + 'static, failure: Failure) -> Work {
            Work::Cancelling(Box::pin(async move {
                let_go.await;
                Err(failure)
            }))
        }
        self.replace(|work| match work {
            Self::Open(sending, _) | Self::Writing(sending) => after(sending.cancel(&failure.1), failure),
            Self::Committed(pending) => after(pending.cancel(&failure.1), failure),
            Self::Receiving(pending) => after(pending.cancel(&failure.1), failure),
            Self::Calling(call) => after(call.cancel(), failure),
            Self::Meeting(_) => Self::Ended(Err(failure)),
            other => other,
        });
    }

    fn poll(&mut self, waker: &Waker) -> Option<Result<Outcome>> {
        let context = &mut Context::from_waker(waker);
        let has_failed = match self {
            Self::Open(sending, _) | Self::Writing(sending) => pin!(sending.failed()).poll(context).is_ready(),
            _ => false,
        };
        if has_failed {
            // Only its commit says why.
            self.commit(&[]);
        }
        let handoff = |report, note| Outcome::Handoff(Arc::new((report, note)));
        let polled = match self {
            Self::Open(..) | Self::Writing(_) => Poll::Pending,
            Self::Committed(pending) => Pin::new(pending).poll(context).map(|end| Ok(handoff(end?, Vec::new()))),
            Self::Receiving(pending) => Pin::new(pending).poll(context).map(|end| {
                let Received { report, note, .. } = end?;
                Ok(handoff(report, note))
            }),
            Self::Calling(call) => call.poll(context),
            Self::Meeting(future) | Self::Cancelling(future) => future.as_mut().poll(context),
            Self::Ended(outcome) => return Some(outcome.clone()),
        };
        let Poll::Ready(outcome) = polled else { return None };
        *self = Self::Ended(outcome.clone());
        Some(outcome)
    }
}
