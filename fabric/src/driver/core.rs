//! The machine behind its lock, and the carrying out of what it asks.

use std::{
    collections::HashMap,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::{
    Connection, Inbound, Outbound,
    batches::Fences,
    control::{Departure, Outgoing},
    rail_table::Live,
    region_table::RegionTable,
    users::Users,
};
use crate::{
    Cache, Error, Report,
    protocol::{self, Action, Ended, Key, Landing, Message, Patience, PeerId, tidy},
    transport::Lane,
};

pub(crate) type Machine = protocol::Machine<Outbound, Inbound>;

const LONGEST_LOOK_AWAY: Duration = Duration::from_millis(250);

/// The ways out to one peer.
struct Outlet {
    control: mpsc::UnboundedSender<Outgoing>,
    connection: Arc<Connection>,
    /// Commits that have gone by a lane. A lane can be lost, so they follow on the session, with its next message or at
    /// the next look at the rails.
    held_back: Vec<Outgoing>,
}

/// A commit to offer to a lane, which spares both sides the session's wake-ups.
struct Commit {
    connection: Arc<Connection>,
    bytes: Vec<u8>,
    departure: Arc<Departure>,
}

struct State {
    machine: Machine,
    outlets: HashMap<PeerId, Outlet>,
    /// When the timer will wake by itself.
    alarm: Option<Instant>,
}

/// What is left to do once the lock has been let go, since it may call the core or wake a user.
#[derive(Default)]
struct Aftermath {
    to_flush: Vec<Arc<dyn Lane>>,
    commits: Vec<Commit>,
    dropped_rails: Vec<Live>,
    sends: Vec<Ended<Outbound, Report>>,
    receives: Vec<Ended<Inbound, Landing>>,
}

pub(crate) struct Core {
    pub(crate) cache: Cache,
    pub(crate) regions: Arc<RegionTable>,
    pub(crate) fences: Fences,
    state: Mutex<State>,
    earlier_deadline: Notify,
}

impl Core {
    pub(super) fn new(cache: Cache) -> Result<Self, Error> {
        let state = Mutex::new(State { machine: Machine::new(), outlets: HashMap::new(), alarm: None });
        let regions = RegionTable::new(&cache)?;
        Ok(Self { cache, regions, fences: Fences::default(), state, earlier_deadline: Notify::new() })
    }

    /// Gives the machine an event. It never blocks for longer than other such calls take.
    pub(crate) fn with<T>(&self, event: impl FnOnce(&mut Machine, Instant) -> T) -> T {
        self.with_state(|state, now| event(&mut state.machine, now))
    }

    /// Starts a hand-off that uses these regions or fences, unless one has just been closed.
    pub(crate) fn start(
        &self,
        uses: &[&Users],
        start: impl FnOnce(&mut Machine, Instant) -> Result<Key, Error>,
    ) -> Result<Key, Error> {
        self.with(|machine, now| {
            if !uses.iter().all(|users| users.is_open()) {
                return Err(Error::Invalid("its region or its fence has been closed".into()));
            }
            let key = start(machine, now)?;
            uses.iter().for_each(|users| users.add(key, |key| machine.is_under_way(key)));
            Ok(key)
        })
    }

    /// Cancels all that uses a region or a fence, and lets nothing more use it.
    pub(crate) fn close(&self, users: &Users, reason: &str) {
        self.with(|machine, now| users.close().into_iter().for_each(|key| machine.cancel(key, reason, now)));
    }

    pub(super) fn tell(&self, peer: PeerId, message: Message) {
        if let Some(outlet) = self.state.lock().outlets.get_mut(&peer) {
            outlet.tell(message);
        }
    }

    pub(super) fn add(&self, connection: Arc<Connection>, control: mpsc::UnboundedSender<Outgoing>) {
        self.with_state(|state, _| {
            state.machine.add_peer(connection.id, connection.terms.clone());
            state.outlets.insert(connection.id, Outlet { control, connection, held_back: Vec::new() });
        });
    }

    /// Fails the peer's hand-offs and takes leave of it, unless that has been done.
    pub(crate) fn end(&self, connection: &Connection, cause: &str) {
        let outlet = self.with_state(|state, now| {
            state.machine.remove_peer(connection.id, connection.cause.get_or_init(|| cause.to_owned()), now);
            state.outlets.remove(&connection.id)
        });
        if let Some(mut outlet) = outlet {
            outlet.tell(Message::Goodbye { reason: tidy(cause) });
        }
        connection.has_ended.notify_waiters();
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

    /// Looks for stalled rails. One timer serves all peers, so that idle ones cost no wake-ups.
    pub(super) async fn watch_rails(&self, patience: Patience) {
        loop {
            tokio::time::sleep(LONGEST_LOOK_AWAY.min(patience.stall / 4)).await;
            let broken: Vec<_> = self.with_state(|State { machine, outlets, .. }, now| {
                outlets.values_mut().for_each(Outlet::flush);
                let check = |(&peer, outlet): (&PeerId, &Outlet)| {
                    let error = machine.sends.check_rails(peer, patience, now).err()?;
                    Some((outlet.connection.clone(), error))
                };
                outlets.iter().filter_map(check).collect()
            });
            broken.into_iter().for_each(|(connection, error)| self.end(&connection, &error.to_string()));
        }
    }

    fn with_state<T>(&self, event: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let now = Instant::now();
        // A process that was frozen must not act on a hand-off whose deadline passed meanwhile.
        state.machine.expire(now);
        let result = event(&mut state, now);
        let aftermath = state.act();
        if let Some(next) = state.machine.next_deadline().filter(|&next| state.alarm.is_none_or(|alarm| next < alarm)) {
            state.alarm = Some(next);
            self.earlier_deadline.notify_one();
        }
        drop(state);
        aftermath.finish(self);
        result
    }
}

impl State {
    /// Queues the machine's messages and slices, which the lock keeps in order.
    fn act(&mut self) -> Aftermath {
        let mut after = Aftermath {
            sends: mem::take(&mut self.machine.sends.ended),
            receives: mem::take(&mut self.machine.receives.ended),
            ..Aftermath::default()
        };
        for action in Vec::from_iter(self.machine.take_actions()) {
            let Some(outlet) = self.outlets.get_mut(&action.peer()) else { continue };
            match action {
                Action::Tell(_, message) => outlet.tell(message),
                Action::Commit(_, message, key) => {
                    let ended = after.sends.iter().find(|ended| ended.key == key).map(|ended| &ended.value);
                    let departure = Departure::new(ended.or(self.machine.sends.value(key)).map(Outbound::hold));
                    let bytes = postcard::to_stdvec(&message).unwrap_or_default();
                    after.commits.push(Commit {
                        connection: outlet.connection.clone(),
                        bytes,
                        departure: departure.clone(),
                    });
                    outlet.held_back.push(Outgoing { message, departure: Some(departure) });
                }
                Action::Send(_, rail, slice, deadline) => {
                    outlet.connection.rails.queue(rail, slice, deadline, &mut after.to_flush)
                }
                Action::DropRail(_, rail, why) => {
                    after.dropped_rails.extend(outlet.connection.rails.remove(rail, why.to_string()))
                }
            }
        }
        after
    }
}

impl Outlet {
    fn tell(&mut self, message: Message) {
        self.held_back.push(Outgoing { message, departure: None });
        self.flush();
    }

    fn flush(&mut self) {
        for outgoing in self.held_back.drain(..) {
            // The queue closes only when the session is gone, which its reader reports.
            let _ = self.control.send(outgoing);
        }
    }
}

impl Aftermath {
    fn finish(self, core: &Core) {
        for Commit { connection, bytes, departure } in self.commits {
            if connection.rails.post(&bytes) {
                departure.has_left();
            } else if let Some(outlet) = core.state.lock().outlets.get_mut(&connection.id) {
                outlet.flush();
            }
        }
        self.to_flush.into_iter().for_each(|lane| lane.flush());
        drop(self.dropped_rails);
        self.sends.into_iter().for_each(|ended| ended.value.end(ended.outcome));
        self.receives.into_iter().for_each(|ended| ended.value.end(ended.outcome));
    }
}
