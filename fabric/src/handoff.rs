//! A hand-off's name, and its end.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Instant,
};

use tokio::sync::oneshot;

use crate::{
    Error,
    driver::{Machine, Outcome, Running},
    protocol::Key,
    transport,
};

/// The name that both sides give a hand-off. Use a new one for each attempt at each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandoffId(pub u128);

impl fmt::Display for HandoffId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The end of a hand-off, as a future. The hand-off goes on whether or not this is polled.
///
/// Dropping it cancels the hand-off. The pages then return to the pool as soon as any copy under way has ended.
#[must_use = "dropping it cancels the hand-off"]
pub struct Pending<T> {
    outcome: Outcome<T>,
    /// None once the hand-off is known to have ended.
    pub(crate) key: Option<Key>,
    pub(crate) running: Arc<Running>,
}

impl<T: Send> Pending<T> {
    /// Cancels the hand-off now, unless it has ended, and tells the peer `reason`.
    ///
    /// The returned future is ready once the hand-off has let the pages go, which never depends on the peer. A caller
    /// that allocates pages itself must wait for it before reusing them. Others may drop it.
    pub fn cancel(mut self, reason: &str) -> impl Future<Output = ()> + Send + use<T> {
        self.stop(reason);
        async move {
            if !self.outcome.is_terminated() {
                drop(self.await);
            }
        }
    }
}

impl<T> Pending<T> {
    /// Waits for the end without sleeping, and meanwhile moves slices on this thread.
    ///
    /// That keeps a core busy, and spares a short hand-off over `shm` or `tcp` the wake-ups that are most of its time.
    pub fn spin(mut self) -> Result<T, Error> {
        transport::work_until(|| match Pin::new(&mut self).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        })
    }

    pub(crate) fn new(running: &Arc<Running>, key: Key, outcome: Outcome<T>) -> Self {
        Self { outcome, key: Some(key), running: running.clone() }
    }

    pub(crate) fn failed(running: &Arc<Running>, error: Error) -> Self {
        Self { outcome: known(Err(error)), key: None, running: running.clone() }
    }

    /// Gives the machine an event, unless the hand-off is known to have ended.
    pub(crate) fn with<R>(&self, event: impl FnOnce(&mut Machine, Key, Instant) -> R) -> Option<R> {
        self.key.map(|key| self.running.core().with(|machine, now| event(machine, key, now)))
    }

    /// Leaves the outcome in place.
    pub(crate) fn poll_ended(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.outcome = known(ready!(Pin::new(&mut *self).poll(context)));
        Poll::Ready(())
    }

    fn stop(&mut self, reason: &str) {
        self.with(|machine, key, now| machine.cancel(key, reason, now));
        self.key = None;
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

fn known<T>(result: Result<T, Error>) -> Outcome<T> {
    let (user, outcome) = oneshot::channel();
    let _ = user.send(result);
    outcome
}
