//! All that can happen to a worker, and the way that it reaches the event loop.

use kvfabric::{Peer, Received, Report};
use kvfabric_scheduler::WorkerId;
use kvfabric_store::Found;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{
    compute::Stepped,
    routers::{Router, RouterId},
};
use crate::{
    Task,
    messages::{JobId, Order},
};

pub(super) enum Input {
    RouterJoined(RouterId, Router),
    RouterLeft(RouterId),
    Order(RouterId, Order),
    /// A session with another worker has begun or ended.
    Peer(WorkerId, Option<Peer>),
    Probed(WorkerId),
    Stepped(Stepped),
    Sent(JobId, Result<Report, kvfabric::Error>),
    Received(JobId, Result<Received, kvfabric::Error>),
    LookedUp(JobId, Found),
    /// A load from the store has ended.
    Loaded(JobId),
    /// A save has let its pages go.
    Saved,
}

#[derive(Clone)]
pub(super) struct Inputs(UnboundedSender<Input>);

impl Inputs {
    pub(super) fn new() -> (Self, UnboundedReceiver<Input>) {
        let (sender, inbox) = unbounded_channel();
        (Self(sender), inbox)
    }

    /// It is lost if the event loop has ended.
    pub(super) fn send(&self, input: Input) {
        drop(self.0.send(input));
    }

    /// Sends what `work` ends with, unless the task is dropped first.
    pub(super) fn when_ready<T>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
        input: impl FnOnce(T) -> Input + Send + 'static,
    ) -> Task {
        let inputs = self.clone();
        Task::spawn(async move {
            let outcome = work.await;
            inputs.send(input(outcome));
        })
    }
}
