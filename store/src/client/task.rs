//! A call that is under way, and the loan of its pages.

use std::{
    fmt,
    ops::Deref,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use crate::{Error, threads::Threads};

/// The end of a call, as a future. The call goes on whether or not this is polled.
///
/// Dropping it cancels the call. Its pages then return to their cache as soon as any copy under way has ended.
#[must_use = "dropping it cancels the call"]
pub struct Task<T> {
    outcome: oneshot::Receiver<Result<T, Error>>,
    /// Dropping it stops the work.
    going_on: Option<oneshot::Sender<()>>,
    _threads: Arc<Threads>,
}

impl<T: Send + 'static> Task<T> {
    /// Cancels the call, unless it has ended. The returned future is ready once the call has let its pages go, which
    /// never depends on a store.
    pub fn cancel(mut self) -> impl Future<Output = ()> + Send + use<T> {
        self.going_on = None;
        async move {
            if !self.outcome.is_terminated() {
                drop(self.await);
            }
        }
    }

    pub(super) fn failed(threads: &Arc<Threads>, error: Error) -> Self {
        let (user, outcome) = oneshot::channel();
        let _ = user.send(Err(error));
        Self { outcome, going_on: None, _threads: threads.clone() }
    }

    pub(super) fn start(threads: &Arc<Threads>, work: impl Future<Output = T> + Send + 'static) -> Self {
        Self::with_loan(threads, (), |_| async { Ok(work.await) }, |(), result| result)
    }

    /// `work` may share the loan with hand-offs. The call ends, by `finish`, only when the last of those has let it go.
    pub(super) fn with_loan<P, R, F>(
        threads: &Arc<Threads>,
        pages: P,
        work: impl FnOnce(Arc<Loan<P>>) -> F,
        finish: impl FnOnce(P, R) -> T + Send + 'static,
    ) -> Self
    where
        P: Send + 'static,
        R: Send,
        F: Future<Output = Result<R, Error>> + Send + 'static,
    {
        let (user, outcome) = oneshot::channel();
        let (going_on, stopped) = oneshot::channel();
        let (owner, returned) = oneshot::channel();
        let work = work(Arc::new(Loan(Some((pages, owner)))));
        threads.handle.spawn(async move {
            let result = tokio::select! {
                result = work => result,
                _ = stopped => Err(Error::miss("it was cancelled")),
            };
            let pages = returned.await.expect("a loan is given back when it is dropped");
            drop(user.send(result.map(|result| finish(pages, result))));
        });
        Self { outcome, going_on: Some(going_on), _threads: threads.clone() }
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.outcome).poll(context).map(|outcome| outcome.expect("this handle keeps the thread running"))
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

/// Gives its pages back when it is dropped.
pub(super) struct Loan<P>(Option<(P, oneshot::Sender<P>)>);

impl<P> Deref for Loan<P> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.0.as_ref().expect("only drop takes it").0
    }
}

impl<P> Drop for Loan<P> {
    fn drop(&mut self) {
        if let Some((pages, owner)) = self.0.take() {
            drop(owner.send(pages));
        }
    }
}
