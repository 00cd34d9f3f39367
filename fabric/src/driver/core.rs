//! The machine behind its lock, and the carrying out of what it asks.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::{Inbound, Outbound, board::Board};
use crate::{
    Cache, Error, Layout,
    protocol::{self, Action, Message, PeerId, Terms, tidy},
};

type Machine = protocol::Machine<Outbound, Inbound>;

/// One session with a peer, as its handles and tasks see it.
pub(crate) struct Contact {
    pub(crate) id: PeerId,
    pub(crate) terms: Terms,
    /// See [`Peer::layout`](crate::Peer::layout).
    pub(crate) layout: Layout,
    /// The lane in words, and why faster ones were passed over.
    pub(crate) choice: String,
    pub(crate) board: Board,
    /// Why the session ended. It is set under the core's lock.
    cause: OnceLock<String>,
    ended: Notify,
}

impl Contact {
    pub(super) fn new(id: PeerId, terms: Terms, layout: Layout, choice: String, board: Board) -> Self {
        Self { id, terms, layout, choice, board, cause: OnceLock::new(), ended: Notify::new() }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.terms.address
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.cause.get().map_or(Ok(()), |cause| Err(Error::PeerLost { address: self.address(), cause: cause.clone() }))
    }

    pub(crate) async fn ended(&self) -> Error {
        loop {
            let ended = self.ended.notified();
            match self.check() {
                Ok(()) => ended.await,
                Err(error) => return error,
            }
        }
    }
}

/// The ways out to one peer.
struct Outlet {
    control: mpsc::UnboundedSender<Message>,
    contact: Arc<Contact>,
}

struct State {
    machine: Machine,
    outlets: HashMap<PeerId, Outlet>,
    /// When the timer will wake by itself.
    alarm: Option<Instant>,
}

pub(crate) struct Core {
    pub(crate) cache: Cache,
    state: Mutex<State>,
    earlier_deadline: Notify,
}

impl Core {
    pub(super) fn new(cache: Cache) -> Self {
        let state = State { machine: Machine::new(), outlets: HashMap::new(), alarm: None };
        Self { cache, state: Mutex::new(state), earlier_deadline: Notify::new() }
    }

    /// Gives the machine an event. It never blocks for longer than other such calls take.
    pub(crate) fn with<T>(&self, event: impl FnOnce(&mut Machine, Instant) -> T) -> T {
        self.with_state(|state, now| event(&mut state.machine, now))
    }

    fn with_state<T>(&self, event: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut guard = self.state.lock();
        let (state, now) = (&mut *guard, Instant::now());
        // A process that was frozen must not act on a hand-off whose deadline passed meanwhile.
        state.machine.expire(now);
        let result = event(state, now);

        // Messages and slices are queued under the lock, which keeps them in order. Ends wake users, so they wait.
        let (mut sends, mut receives, mut lanes) = (Vec::new(), Vec::new(), Vec::new());
        for action in state.machine.actions.drain(..) {
            match action {
                Action::Tell(peer, message) => {
                    if let Some(outlet) = state.outlets.get(&peer) {
                        drop(outlet.control.send(message));
                    }
                }
                Action::Send(peer, rail, slice) => {
                    state.outlets.get(&peer).into_iter().for_each(|out| out.contact.board.send(rail, slice));
                }
                Action::DropRail(peer, rail, why) => {
                    lanes.extend(
                        state.outlets.get(&peer).and_then(|out| out.contact.board.remove(rail, why.to_string())),
                    );
                }
                Action::SendEnded(loan, outcome) => sends.push((loan, outcome)),
                Action::ReceiveEnded(loan, outcome) => receives.push((loan, outcome)),
            }
        }
        if let Some(next) = state.machine.next_deadline().filter(|&next| state.alarm.is_none_or(|alarm| next < alarm)) {
            state.alarm = Some(next);
            self.earlier_deadline.notify_one();
        }
        drop(guard);
        drop(lanes);
        sends.into_iter().for_each(|(loan, outcome)| loan.end(outcome));
        receives.into_iter().for_each(|(loan, outcome)| loan.end(outcome));
        result
    }

    pub(super) fn add(&self, contact: Arc<Contact>, control: mpsc::UnboundedSender<Message>) {
        self.with_state(|state, _| {
            state.machine.add_peer(contact.id, contact.terms.clone());
            state.outlets.insert(contact.id, Outlet { control, contact });
        });
    }

    /// Fails the peer's hand-offs and takes leave of it, unless that has been done.
    pub(crate) fn end(&self, contact: &Contact, cause: &str) {
        let outlet = self.with_state(|state, now| {
            state.machine.remove_peer(contact.id, contact.cause.get_or_init(|| cause.to_owned()), now);
            state.outlets.remove(&contact.id)
        });
        if let Some(outlet) = outlet {
            let _ = outlet.control.send(Message::Goodbye { reason: tidy(cause) });
        }
        contact.ended.notify_waiters();
    }

    /// Wakes the machine at each deadline.
    pub(super) async fn keep_time(&self) {
        loop {
            let alarm = self.with_state(|state, now| {
                // An alarm is left standing after its hand-off ends, so that the next one need not wake this task.
                state.alarm = state.alarm.filter(|&alarm| alarm > now).or(state.machine.next_deadline());
                state.alarm
            });
            let earlier = self.earlier_deadline.notified();
            match alarm {
                Some(alarm) => drop(tokio::time::timeout_at(alarm.into(), earlier).await),
                None => earlier.await,
            }
        }
    }
}
