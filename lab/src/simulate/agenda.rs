//! What is to happen in a simulation, in order of time.

use std::{cmp::Reverse, collections::BinaryHeap};

use kvfabric_scheduler::Seconds;

use super::handoff::Pair;

/// Those of one moment happen in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    Stepped {
        worker: usize,
    },
    /// A worker has a prompt's tokens before `until` from the store.
    Loaded {
        worker: usize,
        request: usize,
        until: usize,
    },
    /// Two workers may have bytes to send. Of pairs that wait for one link, that with the first request gets it.
    Send {
        first_request: usize,
        pair: Pair,
    },
    Landed {
        request: usize,
    },
}

/// It keeps times by their bits, which order as the times do.
#[derive(Default)]
pub(super) struct Agenda(BinaryHeap<Reverse<(u64, Event)>>);

impl Agenda {
    pub(super) fn add(&mut self, time: Seconds, event: Event) {
        self.0.push(Reverse((time.to_bits(), event)));
    }

    /// The next event and its time, unless that is after `end`.
    pub(super) fn take_until(&mut self, end: Seconds) -> Option<(Seconds, Event)> {
        let &Reverse((bits, event)) = self.0.peek()?;
        let time = Seconds::from_bits(bits);
        (time <= end).then(|| self.0.pop()).map(|_| (time, event))
    }
}
