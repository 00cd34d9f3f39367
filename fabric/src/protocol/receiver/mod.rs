//! The receiving half of the protocol: receives ask, check what arrives, and end.

mod gather;
mod ranks;
mod receive;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Instant};

use gather::{Gather, Share};
use ranks::spare_tracks;
use receive::Receive;

use super::{
    Action, Ask, Deadlines, Ended, Key, Label, Message, Owner, PeerId, Serial, Terms, Wants, admit, broken,
    message::Account, microseconds_until, terms::BATCH, tidy,
};
use crate::{Error, HandoffId, Report, pool::Role, transport};

pub(crate) struct ReceiveSpec {
    pub(crate) id: HandoffId,
    /// One for each group.
    pub(crate) asks: Vec<Ask>,
    pub(crate) deadline: Instant,
    /// How many ranks ask for the same share as this one. 0 for a receiver that stands alone.
    pub(crate) replicas: usize,
}

impl ReceiveSpec {
    /// What to ask of a sender that has these tracks to spare, and whether any of its bytes are needed.
    fn wants(&self, terms: &Terms, spare: Vec<usize>) -> (Wants, bool) {
        if spare.len() == terms.incoming.tracks.len() {
            let nothing = self.asks.iter().map(|ask| Ask::up_to(ask.tokens.start..ask.tokens.start));
            return (Wants::all(nothing.collect()), false);
        }
        // A sender of version 1.0 sends all its tracks or none.
        let skipped = if terms.minor == 0 { Vec::new() } else { spare };
        (Wants { groups: self.asks.clone(), skipped }, true)
    }
}

/// What a receive succeeds with.
#[derive(Clone, Debug)]
pub(crate) struct Landing {
    pub(crate) report: Report,
    /// The sender's.
    pub(crate) note: Vec<u8>,
}

struct Source {
    terms: Arc<Terms>,
    receives: HashMap<HandoffId, Key>,
}

pub(crate) struct Receiver<R> {
    peers: HashMap<PeerId, Source>,
    receives: HashMap<Key, Receive<R>>,
    gathers: HashMap<Key, Gather<R>>,
    deadlines: Deadlines,
    pub(super) actions: Vec<Action>,
    pub(crate) ended: Vec<Ended<R, Landing>>,
}

impl<R> Receiver<R> {
    pub(super) fn new() -> Self {
        Self {
            peers: HashMap::new(),
            receives: HashMap::new(),
            gathers: HashMap::new(),
            deadlines: Deadlines::after(0),
            actions: Vec::new(),
            ended: Vec::new(),
        }
    }

    // What its user does.

    /// Asks `peers`, which must be present and distinct, for their shares.
    pub(crate) fn start(&mut self, spec: ReceiveSpec, peers: &[PeerId], value: R, now: Instant) -> Result<Key, Error> {
        let id = spec.id;
        let longest = spec.asks.iter().map(|ask| ask.tokens.end).max().unwrap_or(0);
        admit(id, peers.iter().any(|&peer| self.key_of(peer, id).is_some()), self.receives.len(), longest)?;
        let senders: Vec<_> = peers.iter().filter_map(|peer| Some(&*self.peers.get(peer)?.terms)).collect();
        let mut shares: Vec<_> = match spare_tracks(&senders, id) {
            Ok(spare) => senders.iter().zip(spare).map(|(terms, spare)| spec.wants(terms, spare)).collect(),
            Err(error) => {
                peers.iter().for_each(|&peer| self.decline(peer, id, &error.to_string()));
                return Err(error);
            }
        };
        if let [peer] = *peers {
            let (wants, _) = shares.remove(0);
            return Ok(self.ask(peer, &spec, wants, Owner::User(value), now));
        }
        let whole = self.deadlines.new_key();
        let share =
            |(&peer, (wants, needed))| Share { key: self.ask(peer, &spec, wants, Owner::ShareOf(whole), now), needed };
        let under_way = peers.iter().zip(shares).map(share).collect();
        self.gathers.insert(whole, Gather::new(value, id, under_way));
        Ok(whole)
    }

    /// Lets a peer's batch write begin.
    pub(crate) fn admit_batch(
        &mut self,
        peer: PeerId,
        batch: HandoffId,
        bytes: usize,
        deadline: Instant,
        value: R,
    ) -> Result<Key, Error> {
        if !self.peers.contains_key(&peer) {
            return Err(Error::Invalid("the session has ended".into()));
        }
        admit(batch, self.key_of(peer, batch).is_some(), self.receives.len(), bytes)?;
        let wants = Wants::all(vec![Ask { tokens: 0..bytes, needed: 0..bytes }]);
        let serial = self.insert(Receive::new(Owner::User(value), batch, peer, BATCH.plan.clone(), wants, deadline));
        self.tell(peer, Message::WriteReady { batch: batch.0, serial });
        Ok(serial)
    }

    /// Asks the peer to start the lease of an offer again. A peer of version 1.0 cannot.
    pub(crate) fn renew(&mut self, peer: PeerId, id: HandoffId) {
        if self.peers.get(&peer).is_some_and(|source| source.terms.minor > 0) {
            self.tell(peer, Message::Renew { id: id.0 });
        }
    }

    /// Says that there will be no receive of this id from this peer.
    pub(crate) fn decline(&mut self, peer: PeerId, id: HandoffId, reason: &str) {
        match self.key_of(peer, id) {
            Some(key) => self.cancel(key, reason),
            None => self.tell(peer, Message::Decline { id: id.0, serial: None, reason: tidy(reason) }),
        }
    }

    pub(super) fn cancel(&mut self, key: Key, reason: &str) {
        let declined = |id| Error::Declined { id, reason: tidy(reason) };
        if let Some(receive) = self.receives.get(&key) {
            self.give_up(key, declined(receive.id), tidy(reason));
        } else if let Some(gather) = self.gathers.get(&key) {
            self.fail_gather(key, declined(gather.id), tidy(reason));
        }
    }

    pub(super) fn is_under_way(&self, key: Key) -> bool {
        self.receives.contains_key(&key) || self.gathers.contains_key(&key)
    }

    // What peers and lanes say. An error means that the session must end.

    pub(super) fn add_peer(&mut self, peer: PeerId, terms: Arc<Terms>) {
        self.peers.insert(peer, Source { terms, receives: HashMap::new() });
    }

    pub(super) fn remove_peer(&mut self, peer: PeerId, cause: &str) {
        let Some(Source { terms, receives }) = self.peers.remove(&peer) else { return };
        let error = Error::PeerLost { address: terms.address, cause: cause.to_owned() };
        receives.into_values().for_each(|key| self.end(key, Err(error.clone())));
    }

    /// The value and the deadline of the receive that an arriving slice belongs to, if it is still under way.
    pub(crate) fn sink(
        &self,
        peer: PeerId,
        label: &Label,
        len: usize,
    ) -> Result<Option<(&R, Instant)>, transport::Error> {
        let Some(receive) = self.receive_from(peer, label.serial) else { return Ok(None) };
        if !receive.asked_for(&label.extent, len) {
            return Err(broken(format!("it sent {len} bytes for {:?}, unasked", label.extent)));
        }
        let value = match &receive.owner {
            Owner::User(value) => Some(value),
            Owner::ShareOf(whole) => self.gathers.get(whole).map(|gather| &gather.value),
        };
        Ok(value.map(|value| (value, receive.deadline)))
    }

    /// Returns whether the slice was kept.
    pub(crate) fn landed(&mut self, peer: PeerId, label: &Label) -> bool {
        let receive = self.receives.get_mut(&label.serial).filter(|receive| receive.peer == peer);
        receive.map(|receive| receive.land(&label.extent)).is_some()
    }

    /// A commit may come twice, by the lane and by the session.
    pub(super) fn on_commit(
        &mut self,
        peer: PeerId,
        serial: Serial,
        held: &[Range<usize>],
        account: Account,
        note: Vec<u8>,
    ) -> Result<(), transport::Error> {
        let (Some(Source { terms, .. }), Some(receive)) = (self.peers.get(&peer), self.receive_from(peer, serial))
        else {
            return Ok(());
        };
        let Some(bytes) = receive.bytes_if_whole(held) else {
            return Err(broken(format!("it committed hand-off {} before all of it had landed", receive.id)));
        };
        // A sender of version 1.0 was not told what is needed.
        let outcome = match receive.wants.shortfall(&receive.plan, held, &terms.ours, Role::Receiver) {
            Some(cause) => Err(Error::Lacking { id: receive.id, cause }),
            None => {
                let groups = receive.wants.moving_by_group(&receive.plan, held, Role::Receiver);
                Ok(Landing { report: account.report(terms.lane.clone(), groups, bytes), note })
            }
        };
        self.end(serial, outcome);
        Ok(())
    }

    pub(super) fn on_abort(&mut self, peer: PeerId, serial: Serial, reason: String) {
        if let Some(&Receive { id, .. }) = self.receive_from(peer, serial) {
            self.end(serial, Err(Error::Aborted { id, reason }));
        }
    }

    // What the clock says.

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.next()
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(key) = self.deadlines.pop_due(now) {
            let Some(receive) = self.receives.get(&key) else { continue };
            let error = Error::Deadline { id: receive.id, waiting_for: receive.waiting_for() };
            self.give_up(key, error, "its deadline passed".into());
        }
    }

    // Starting and ending.

    fn ask(&mut self, peer: PeerId, spec: &ReceiveSpec, wants: Wants, owner: Owner<R>, now: Instant) -> Key {
        let terms = self.peers[&peer].terms.clone();
        let serial =
            self.insert(Receive::new(owner, spec.id, peer, terms.incoming.clone(), wants.clone(), spec.deadline));
        let id = spec.id.0;
        let within_us = microseconds_until(spec.deadline, now);
        let replicas = spec.replicas as u32;
        let message = if terms.minor == 0 {
            let tokens = wants.groups[0].tokens.start as u32..wants.groups[0].tokens.end as u32;
            Message::Expect { id, serial, tokens, within_us, replicas }
        } else {
            Message::ExpectGroups { id, serial, wants, within_us, replicas }
        };
        self.tell(peer, message);
        serial
    }

    fn insert(&mut self, receive: Receive<R>) -> Key {
        let key = self.deadlines.add(receive.deadline);
        self.peers.entry(receive.peer).and_modify(|source| _ = source.receives.insert(receive.id, key));
        self.receives.insert(key, receive);
        key
    }

    /// Ends a receive, and tells the sender.
    fn give_up(&mut self, key: Key, error: Error, reason: String) {
        if let Some(&Receive { peer, id, .. }) = self.receives.get(&key) {
            self.tell(peer, Message::Decline { id: id.0, serial: Some(key), reason });
            self.end(key, Err(error));
        }
    }

    fn end(&mut self, key: Key, outcome: Result<Landing, Error>) {
        let Some(receive) = self.receives.remove(&key) else { return };
        self.deadlines.remove(key, receive.deadline);
        self.peers.entry(receive.peer).and_modify(|source| _ = source.receives.remove(&receive.id));
        match receive.owner {
            Owner::User(value) => self.ended.push(Ended { key, value, outcome }),
            Owner::ShareOf(whole) => self.end_share(whole, key, outcome),
        }
    }

    fn end_share(&mut self, whole: Key, key: Key, outcome: Result<Landing, Error>) {
        let Some(gather) = self.gathers.get_mut(&whole) else { return };
        match outcome.and_then(|landing| gather.land(key, landing)) {
            Ok(None) => {}
            Ok(Some(landing)) => {
                let ended = |gather: Gather<R>| Ended { key: whole, value: gather.value, outcome: Ok(landing) };
                self.ended.extend(self.gathers.remove(&whole).map(ended));
            }
            Err(error) => {
                self.fail_gather(whole, error.clone(), tidy(&format!("another rank's share failed ({error})")))
            }
        }
    }

    fn fail_gather(&mut self, whole: Key, error: Error, reason: String) {
        let Some(gather) = self.gathers.remove(&whole) else { return };
        gather.under_way.iter().for_each(|share| self.give_up(share.key, error.clone(), reason.clone()));
        self.ended.push(Ended { key: whole, value: gather.value, outcome: Err(error) });
    }

    fn key_of(&self, peer: PeerId, id: HandoffId) -> Option<Key> {
        self.peers.get(&peer)?.receives.get(&id).copied()
    }

    fn receive_from(&self, peer: PeerId, serial: Serial) -> Option<&Receive<R>> {
        self.receives.get(&serial).filter(|receive| receive.peer == peer)
    }

    fn tell(&mut self, peer: PeerId, message: Message) {
        self.actions.push(Action::Tell(peer, message));
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        let peers_are_empty = self.peers.values().all(|source| source.receives.is_empty());
        self.receives.is_empty() && self.gathers.is_empty() && self.deadlines.next().is_none() && peers_are_empty
    }
}
