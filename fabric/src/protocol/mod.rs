//! The hand-off protocol, as a state machine that opens no socket, reads no clock and touches no page.
//!
//! The receiver sends `Expect`. Once that has met a send of the same id, the sender cuts what has been released into
//! slices. When every slice has been answered as kept and its user has committed, it sends `Commit`. Either side can
//! end the hand-off before that, and then tells the other.
//!
//! Each hand-off carries a value of the driver's, `S` for a send and `R` for a receive. The machine gives that value
//! back exactly once, with the outcome.

mod cover;
mod failover;
mod flow;
mod gather;
mod label;
mod link;
mod message;
mod progress;
mod pump;
mod rails;
mod receiver;
mod released;
mod scatter;
mod sender;
mod switch;
mod terms;
#[cfg(test)]
mod tests;
mod timing;
mod tombstones;
mod wants;

use std::{
    collections::{BTreeSet, HashMap},
    slice,
    time::{Duration, Instant},
};

use gather::Gather;
pub(crate) use gather::ReceiveSpec;
pub(crate) use label::{Label, Patch};
use link::{Expected, Link};
pub(crate) use message::{MAX_NOTE_BYTES, Message, Serial, tidy};
pub(crate) use rails::{RailId, RailSpec};
use receiver::Receive;
pub(crate) use released::Released;
use sender::Send;
pub(crate) use sender::SendSpec;
pub(crate) use switch::Switch;
pub(crate) use terms::{Shape, Terms};
use tombstones::Tombstones;
pub(crate) use wants::{Ask, Wants};

use crate::{
    Error, HandoffId, Report,
    transport::{self, Slice},
};

/// The most sends, and the most receives, that one fabric has under way.
pub(crate) const MAX_HANDOFFS: usize = 65_536;

/// One session with a peer. A peer that comes back has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerId(pub(crate) u64);

/// This fabric's number for a hand-off, never used twice. A receive's key is its serial.
pub(crate) type Key = u64;

/// What the machine asks of its driver, in order.
pub(crate) enum Action<S, R> {
    Tell(PeerId, Message),
    Send(PeerId, RailId, Slice),
    /// Drop the lane, and call [`Machine::rail_cleared`] when it has let go.
    DropRail(PeerId, RailId, transport::Error),
    SendEnded(S, Result<Report, Error>),
    /// With the sender's note.
    ReceiveEnded(R, Result<(Report, Vec<u8>), Error>),
}

pub(crate) struct Machine<S, R> {
    links: HashMap<PeerId, Link>,
    sends: HashMap<Key, Send<S>>,
    receives: HashMap<Key, Receive<R>>,
    gathers: HashMap<Key, Gather<R>>,
    /// Sends that the first peer to ask will get.
    offers: HashMap<HandoffId, Key>,
    /// Given up by this side as the sender.
    aborted: Tombstones,
    /// Given up by a peer as the receiver.
    declined: Tombstones,
    /// Offers that have been taken, each with no peer and again with every peer that took a share.
    taken: Tombstones,
    deadlines: BTreeSet<(Instant, Key)>,
    last_key: Key,
    pub(crate) actions: Vec<Action<S, R>>,
}

impl<S, R> Machine<S, R> {
    pub(crate) fn new() -> Self {
        Self {
            links: HashMap::new(),
            sends: HashMap::new(),
            receives: HashMap::new(),
            gathers: HashMap::new(),
            offers: HashMap::new(),
            aborted: Tombstones::default(),
            declined: Tombstones::default(),
            taken: Tombstones::default(),
            deadlines: BTreeSet::new(),
            last_key: 0,
            actions: Vec::new(),
        }
    }

    pub(crate) fn add_peer(&mut self, peer: PeerId, terms: Terms) {
        self.links.insert(peer, Link::new(terms));
    }

    /// Fails every hand-off with this peer.
    pub(crate) fn remove_peer(&mut self, peer: PeerId, cause: &str, now: Instant) {
        let Some(link) = self.links.remove(&peer) else { return };
        let error = Error::PeerLost { address: link.terms.address, cause: cause.to_owned() };
        for key in link.sends.into_values() {
            self.end_send(key, error.clone(), now);
        }
        let receives: Vec<_> = self.receives.iter().filter(|(_, r)| r.peer == peer).map(|(&key, _)| key).collect();
        for key in receives {
            self.end_receive(key, Err(error.clone()));
        }
    }

    /// An error means that the session must end.
    pub(crate) fn on_message(&mut self, peer: PeerId, message: Message, now: Instant) -> Result<(), transport::Error> {
        match message {
            Message::Expect { id, serial, tokens, within_us, replicas } => {
                let wants = Wants::all(vec![Ask::up_to(tokens.start as usize..tokens.end as usize)]);
                self.on_message(peer, Message::ExpectGroups { id, serial, wants, within_us, replicas }, now)?;
            }
            Message::ExpectGroups { id, serial, wants, within_us, replicas } => {
                let deadline = now.checked_add(Duration::from_micros(within_us));
                let expected = Expected { serial, wants, deadline, replicas: replicas as usize };
                self.on_expect(peer, HandoffId(id), expected, now)?;
            }
            Message::Renew { id } => self.on_renew(peer, HandoffId(id), now),
            Message::Decline { id, serial, reason } => self.on_decline(peer, HandoffId(id), serial, tidy(&reason), now),
            Message::Commit { serial, end, account, note } => {
                self.on_commit(peer, serial, slice::from_ref(&(0..end as usize)), account, note)?;
            }
            Message::CommitGroups { serial, held, account, note } => {
                self.on_commit(peer, serial, &held, account, note)?
            }
            Message::RailDown { rail, reason } => self.on_rail_down(peer, rail, &reason, now)?,
            Message::RailClear { rail } => self.on_rail_clear(peer, rail, now),
            Message::Abort { serial, reason } => self.on_abort(peer, serial, tidy(&reason)),
            Message::Goodbye { reason } => {
                return Err(transport::Error::Closed(format!("it closed the session ({})", tidy(&reason))));
            }
        }
        Ok(())
    }

    /// Ends a send or a receive at its user's wish, unless it has ended already.
    pub(crate) fn cancel(&mut self, key: Key, reason: &str, now: Instant) {
        let reason = tidy(reason);
        if let Some(send) = self.sends.get(&key) {
            self.abort(key, Error::Aborted { id: send.id, reason: reason.clone() }, reason, now);
        } else if let Some(receive) = self.receives.get(&key) {
            self.give_up(key, Error::Declined { id: receive.id, reason: reason.clone() }, reason);
        } else if let Some(gather) = self.gathers.get(&key) {
            self.fail_gather(key, Error::Declined { id: gather.id, reason: reason.clone() }, reason);
        }
    }

    pub(crate) fn is_under_way(&self, key: Key) -> bool {
        self.sends.contains_key(&key)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Ends every hand-off whose deadline has come.
    pub(crate) fn expire(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.deadlines.pop_first();
            let reason = "its deadline passed".to_owned();
            if let Some(send) = self.sends.get(&key) {
                let slowest = send.shares.under_way.first().and_then(|share| self.sends.get(share)).unwrap_or(send);
                self.abort(key, Error::Deadline { id: send.id, waiting_for: slowest.waiting_for() }, reason, now);
            } else if let Some(receive) = self.receives.get(&key) {
                self.give_up(key, Error::Deadline { id: receive.id, waiting_for: receive.waiting_for() }, reason);
            }
        }
    }

    fn new_key(&mut self, deadline: Instant) -> Key {
        self.last_key += 1;
        self.deadlines.insert((deadline, self.last_key));
        self.last_key
    }

    fn tell(&mut self, peer: PeerId, message: Message) {
        self.actions.push(Action::Tell(peer, message));
    }
}

/// Who hears of the end of a send or a receive.
enum Holder<T> {
    User(T),
    /// It is one rank's share of this hand-off, which has the user's value.
    ShareOf(Key),
}

impl<T> Holder<T> {
    fn value<'a>(&'a self, of_whole: impl FnOnce(Key) -> Option<&'a T>) -> Option<&'a T> {
        match self {
            Self::User(value) => Some(value),
            Self::ShareOf(whole) => of_whole(*whole),
        }
    }
}

/// The checks that a new send and a new receive share.
fn admit(id: HandoffId, taken: bool, under_way: usize, tokens: usize) -> Result<(), Error> {
    if taken {
        Err(Error::Invalid(format!("hand-off {id} is under way already; give each hand-off an id of its own")))
    } else if under_way >= MAX_HANDOFFS {
        Err(Error::TooMany { limit: MAX_HANDOFFS })
    } else if u32::try_from(tokens).is_err() {
        Err(Error::Invalid(format!("the pages hold {tokens} tokens, but a hand-off's limit is {}", u32::MAX)))
    } else {
        Ok(())
    }
}

fn broken(what: impl Into<String>) -> transport::Error {
    transport::Error::Protocol(what.into())
}
