//! Brings one lane's queued slices to the host, as room and threads come free.

use std::{
    sync::{Arc, Weak},
    task::{Poll, Wake, Waker},
    time::Instant,
};

use parking_lot::Mutex;

use super::relay::Relay;
use crate::{
    Lane, Slice,
    workers::{DeadlineQueue, Due, Job, Workers},
};

/// Dropping it drops the lane beneath.
pub(super) struct Fetcher {
    pub(super) lane: Box<dyn Lane>,
    relay: Arc<Relay>,
    waiting: Mutex<DeadlineQueue<Slice>>,
    /// Asks for a turn.
    waker: Waker,
}

/// A turn for a fetcher, if that is still there.
struct Ticket(Weak<Fetcher>);

impl Job for Ticket {
    fn run(self: Arc<Self>) {
        self.0.upgrade().inspect(Fetcher::fetch_next);
    }
}

impl Wake for Ticket {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(Fetcher::ask_for_next);
    }
}

impl Fetcher {
    pub(super) fn new(lane: Box<dyn Lane>, relay: Arc<Relay>) -> Arc<Self> {
        let waiting = Mutex::default();
        Arc::new_cyclic(|this| Self { lane, relay, waiting, waker: Arc::new(Ticket(this.clone())).into() })
    }

    pub(super) fn queue(self: &Arc<Self>, slice: Slice, deadline: Instant) {
        let mut waiting = self.waiting.lock();
        // Otherwise the slice ahead of it has a turn coming, and asks for the next.
        let is_first = waiting.earliest().is_none_or(|earliest| Some(deadline) < earliest);
        waiting.push(Some(deadline), slice);
        drop(waiting);
        if is_first {
            self.ask(Some(deadline));
        }
    }

    fn ask_for_next(self: &Arc<Self>) {
        let earliest = self.waiting.lock().earliest();
        earliest.into_iter().for_each(|due| self.ask(due));
    }

    fn ask(self: &Arc<Self>, due: Due) {
        self.workers().queue(due, Arc::new(Ticket(Arc::downgrade(self))));
    }

    fn workers(&self) -> &Workers {
        &self.relay.staging.workers
    }

    /// The wait for room comes before the gate.
    fn fetch_next(self: &Arc<Self>) {
        let mut waiting = self.waiting.lock();
        let Some((Some(deadline), slice)) = waiting.pop() else { return };
        let Poll::Ready(slot) = self.relay.poll_room(slice, &self.waker) else {
            return waiting.push(Some(deadline), slice);
        };
        drop(waiting);
        self.ask_for_next();
        self.workers().share_queue();
        if self.relay.fetch(slice, slot) {
            self.lane.queue(slice, deadline);
            self.lane.flush();
        }
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        self.relay.close();
    }
}
