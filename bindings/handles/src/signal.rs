//! Wakes the threads and the queues that wait for an operation, without running any of their code.

use std::{
    mem,
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(crate) struct Signal {
    state: Mutex<State>,
    woken: Condvar,
}

#[derive(Default)]
struct State {
    wakes: u64,
    /// Each hears of the next wake.
    queues: Vec<Waker>,
}

impl Signal {
    pub(crate) fn count(&self) -> u64 {
        self.state.lock().wakes
    }

    pub(crate) fn pass_on_to(&self, waker: &Waker) {
        let queues = &mut self.state.lock().queues;
        if !queues.iter().any(|known| known.will_wake(waker)) {
            queues.push(waker.clone());
        }
    }

    /// Returns at once if there has been a wake since [`count`](Self::count) gave `seen`.
    pub(crate) fn sleep(&self, seen: u64, at_most: Duration) {
        self.woken.wait_while_for(&mut self.state.lock(), |state| state.wakes == seen, at_most);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.wakes += 1;
        let queues = mem::take(&mut state.queues);
        drop(state);
        self.woken.notify_all();
        queues.into_iter().for_each(Waker::wake);
    }
}
