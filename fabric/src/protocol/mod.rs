//! The hand-off protocol, as a state machine that opens no socket, reads no clock and touches no page.
//!
//! The receiver sends `Expect`. Once that has met a send of the same id, the sender cuts what has been released into
//! slices. When every slice has been answered as kept and its user has committed, it sends `Commit`. Either side can
//! end the hand-off before that, and then tells the other.
//!
//! A batch write is a hand-off of plain bytes. Its sender speaks first, with `Write`, and its receiver has the last
//! word, `Written`.
//!
//! A [`Machine`] is a [`Sender`] and a [`Receiver`]. Each hand-off carries a value of the driver's, which they give back
//! exactly once, with the outcome.

mod flow;
mod label;
mod link;
mod message;
mod rails;
mod receiver;
mod released;
mod sender;
mod switch;
mod terms;
#[cfg(test)]
mod tests;
mod wants;

use std::{
    collections::BTreeSet,
    slice,
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use label::{Extent, Label};
pub(crate) use link::Patience;
pub(crate) use message::{MAX_NOTE_BYTES, Message, Serial, tidy};
pub(crate) use rails::{RailId, RailSpec};
pub(crate) use receiver::{Landing, ReceiveSpec, Receiver};
pub(crate) use released::Released;
pub(crate) use sender::{SendSpec, Sender, WriteSpec};
pub(crate) use switch::Switch;
pub(crate) use terms::{Shape, Terms};
pub(crate) use wants::{Ask, Wants};

use crate::{
    Error, HandoffId,
    transport::{self, Slice},
};

/// The most sends, and the most receives, that one fabric has under way.
pub(crate) const MAX_HANDOFFS: usize = 65_536;

/// One session with a peer. A peer that comes back has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerId(pub(crate) u64);

/// This fabric's number for a hand-off, never used twice. Sends have odd ones. A receive's is its serial.
pub(crate) type Key = u64;

/// What the machine asks of its driver, in order.
pub(crate) enum Action {
    Tell(PeerId, Message),
    /// Like `Tell`. The send with this key has not succeeded until the message has left the process.
    Commit(PeerId, Message, Key),
    /// With the slice's deadline.
    Send(PeerId, RailId, Slice, Instant),
    /// Drop the lane, and call [`Sender::rail_cleared`] when it has let go.
    DropRail(PeerId, RailId, transport::Error),
}

impl Action {
    pub(crate) fn peer(&self) -> PeerId {
        let (Self::Tell(peer, ..) | Self::Commit(peer, ..) | Self::Send(peer, ..) | Self::DropRail(peer, ..)) = self;
        *peer
    }
}

/// A hand-off that is over, with the driver's value.
pub(crate) struct Ended<V, T> {
    pub(crate) key: Key,
    pub(crate) value: V,
    pub(crate) outcome: Result<T, Error>,
}

pub(crate) struct Machine<S, R> {
    pub(crate) sends: Sender<S>,
    pub(crate) receives: Receiver<R>,
}

impl<S, R> Machine<S, R> {
    pub(crate) fn new() -> Self {
        Self { sends: Sender::new(), receives: Receiver::new() }
    }

    pub(crate) fn add_peer(&mut self, peer: PeerId, terms: Arc<Terms>) {
        self.sends.add_peer(peer, terms.clone());
        self.receives.add_peer(peer, terms);
    }

    /// Fails every hand-off with this peer.
    pub(crate) fn remove_peer(&mut self, peer: PeerId, cause: &str, now: Instant) {
        self.sends.remove_peer(peer, cause, now);
        self.receives.remove_peer(peer, cause);
    }

    /// An error means that the session must end.
    pub(crate) fn on_message(&mut self, peer: PeerId, message: Message, now: Instant) -> Result<(), transport::Error> {
        let Self { sends, receives } = self;
        match message {
            Message::Expect { id, serial, tokens, within_us, replicas } => {
                let wants = Wants::all(vec![Ask::up_to(tokens.start as usize..tokens.end as usize)]);
                self.on_message(peer, Message::ExpectGroups { id, serial, wants, within_us, replicas }, now)?;
            }
            Message::ExpectGroups { id, serial, wants, within_us, replicas } => {
                let deadline = now.checked_add(Duration::from_micros(within_us));
                let expected = link::Expected { serial, wants, deadline, replicas: replicas as usize };
                sends.on_expect(peer, HandoffId(id), expected, now)?;
            }
            Message::Renew { id } => sends.on_renew(peer, HandoffId(id), now),
            Message::Decline { id, serial, reason } => {
                sends.on_decline(peer, HandoffId(id), serial, tidy(&reason), now)
            }
            Message::Commit { serial, end, account, note } => {
                receives.on_commit(peer, serial, slice::from_ref(&(0..end as usize)), account, note)?;
            }
            Message::CommitGroups { serial, held, account, note } => {
                receives.on_commit(peer, serial, &held, account, note)?;
            }
            Message::Abort { serial, reason } => receives.on_abort(peer, serial, tidy(&reason)),
            Message::WriteReady { batch, serial } => sends.on_write_ready(peer, HandoffId(batch), serial, now),
            Message::Written { batch } => sends.on_written(peer, HandoffId(batch), now),
            Message::RailDown { rail, reason } => {
                sends.with_link(peer, now, |link, actions| link.on_rail_down(rail, &reason, actions))?;
            }
            Message::RailClear { rail } => sends.with_link(peer, now, |link, _| {
                link.on_rail_clear(rail);
                Ok(())
            })?,
            Message::Goodbye { reason } => {
                return Err(transport::Error::Closed(format!("it closed the session ({})", tidy(&reason))));
            }
            // These are about memory, so the driver takes them.
            Message::Write { .. } | Message::Reopen { .. } => {}
        }
        Ok(())
    }

    /// Ends a send or a receive at its user's wish, unless it has ended already.
    pub(crate) fn cancel(&mut self, key: Key, reason: &str, now: Instant) {
        self.sends.cancel(key, reason, now);
        self.receives.cancel(key, reason);
    }

    pub(crate) fn is_under_way(&self, key: Key) -> bool {
        self.sends.is_under_way(key) || self.receives.is_under_way(key)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.sends.next_deadline().into_iter().chain(self.receives.next_deadline()).min()
    }

    /// Ends every hand-off whose deadline has come.
    pub(crate) fn expire(&mut self, now: Instant) {
        self.sends.expire(now);
        self.receives.expire(now);
    }

    pub(crate) fn take_actions(&mut self) -> impl Iterator<Item = Action> {
        self.sends.actions.drain(..).chain(self.receives.actions.drain(..))
    }

    /// Whether nothing is left of any hand-off. `with_links` also counts what waits for a peer's next word.
    #[cfg(test)]
    fn is_empty(&self, with_links: bool) -> bool {
        self.sends.is_empty(with_links) && self.receives.is_empty()
    }
}

/// Gives hand-offs their keys, and knows whose deadline is next.
struct Deadlines {
    by_time: BTreeSet<(Instant, Key)>,
    last_key: Key,
}

impl Deadlines {
    /// All keys will be odd if `last_key` is, and else even.
    fn after(last_key: Key) -> Self {
        Self { by_time: BTreeSet::new(), last_key }
    }

    fn new_key(&mut self) -> Key {
        self.last_key += 2;
        self.last_key
    }

    fn add(&mut self, deadline: Instant) -> Key {
        let key = self.new_key();
        self.by_time.insert((deadline, key));
        key
    }

    fn remove(&mut self, key: Key, deadline: Instant) {
        self.by_time.remove(&(deadline, key));
    }

    fn change(&mut self, key: Key, deadline: &mut Instant, new: Instant) {
        self.remove(key, *deadline);
        self.by_time.insert((new, key));
        *deadline = new;
    }

    fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(deadline, _)| deadline)
    }

    fn pop_due(&mut self, now: Instant) -> Option<Key> {
        self.next().filter(|&deadline| deadline <= now)?;
        self.by_time.pop_first().map(|(_, key)| key)
    }
}

/// Who hears of the end of a send or a receive.
enum Owner<V> {
    User(V),
    /// It is one rank's share of this hand-off, which has the user's value.
    ShareOf(Key),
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

fn microseconds_until(deadline: Instant, now: Instant) -> u64 {
    (deadline - now).as_micros().try_into().unwrap_or(u64::MAX)
}
