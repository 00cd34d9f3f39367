//! A send's life: meeting its receiver, being released, and ending.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    Holder, Key, MAX_HANDOFFS, MAX_NOTE_BYTES, Machine, Message, PeerId, Released, Serial, admit, broken,
    link::Expected, message::Account, progress::Progress, scatter::Shares, tidy, timing::Timing,
};
use crate::{Error, HandoffId, pool::Role, transport};

pub(crate) struct SendSpec {
    /// None for an offer.
    pub(crate) peer: Option<PeerId>,
    pub(crate) id: HandoffId,
    pub(crate) released: Released,
    pub(crate) deadline: Instant,
}

/// A send's receiver, once it has asked.
pub(super) struct Met {
    pub(super) serial: Serial,
    pub(super) progress: Progress,
}

pub(super) struct Send<S> {
    pub(super) holder: Holder<S>,
    pub(super) id: HandoffId,
    /// None while it is an offer that nobody has asked for, and for one that goes in shares.
    pub(super) peer: Option<PeerId>,
    pub(super) met: Option<Met>,
    pub(super) shares: Shares,
    pub(super) deadline: Instant,
    /// For an offer, the time that a renewal grants.
    lease: Option<Duration>,
    /// The earlier of the two sides' deadlines.
    pub(super) urgency: Instant,
    pub(super) released: Released,
    pub(super) timing: Timing,
    /// Releases that have been promised and not yet made, because a device is still writing their KV.
    promised: usize,
    /// Set once the user has committed.
    pub(super) note: Option<Vec<u8>>,
}

impl<S> Send<S> {
    pub(super) fn new(holder: Holder<S>, id: HandoffId, deadline: Instant, released: Released, now: Instant) -> Self {
        Self {
            holder,
            id,
            peer: None,
            met: None,
            shares: Shares::default(),
            deadline,
            lease: None,
            urgency: deadline,
            released,
            timing: Timing::new(now),
            promised: 0,
            note: None,
        }
    }

    pub(super) fn serial(&self) -> Option<Serial> {
        self.met.as_ref().map(|met| met.serial)
    }

    /// The bytes that the receiver has asked for, and that are released and not yet sent.
    pub(super) fn ready_bytes(&self) -> usize {
        self.met.as_ref().map_or(0, |met| met.progress.ready_bytes())
    }

    /// Returns whether the release is news.
    fn release(&mut self, layers: Range<usize>, end: usize, now: Instant) -> bool {
        let mut news = false;
        for layer in layers {
            let marked = self.released.release(layer, end);
            news |= marked && self.met.as_mut().is_none_or(|met| met.progress.release(layer, &self.released));
        }
        if news {
            self.timing.released(now);
        }
        news
    }

    pub(super) fn is_committed(&self) -> bool {
        self.note.is_some() && self.promised == 0
    }

    pub(super) fn waiting_for(&self) -> &'static str {
        match (&self.met, &self.note) {
            (None, _) => "the receiver to ask for it",
            (_, None) => "its commit",
            _ if self.promised > 0 => "the GPU to write its KV",
            _ => "its slices to land",
        }
    }
}

impl<S, R> Machine<S, R> {
    /// Starts a send or an offer. A named peer must be present.
    pub(crate) fn send(&mut self, spec: SendSpec, value: S, now: Instant) -> Result<Key, Error> {
        let SendSpec { peer, id, .. } = spec;
        let taken =
            peer.and_then(|peer| self.links.get(&peer)).map_or(&self.offers, |link| &link.sends).contains_key(&id);
        if let Some(reason) = peer.filter(|_| !taken).and_then(|peer| self.declined.take((Some(peer), id), now)) {
            return Err(Error::Declined { id, reason });
        }
        let key = self.open(spec, taken, value, now)?;
        self.aborted.take((peer, id), now);
        if let Some(peer) = peer {
            self.links.entry(peer).and_modify(|link| _ = link.sends.insert(id, key));
            self.meet_if_asked(key, peer, id, now);
            return Ok(key);
        }
        self.offers.insert(id, key);
        self.taken.take((None, id), now);
        self.sends.entry(key).and_modify(|offer| offer.lease = Some(offer.deadline - now));
        let peers: Vec<_> = self.links.keys().copied().collect();
        for &peer in &peers {
            if let Some(expected) = self.links.get_mut(&peer).and_then(|link| link.expected.remove(&id)) {
                self.answer(peer, id, expected, now);
            }
        }
        let still_open = peers.into_iter().filter(|_| self.offers.contains_key(&id));
        if let Some(reason) = still_open.filter_map(|peer| self.declined.take((Some(peer), id), now)).last() {
            self.abort(key, Error::Declined { id, reason: reason.clone() }, reason, now);
        }
        Ok(key)
    }

    /// Makes a send that no peer can find yet.
    pub(super) fn open(&mut self, spec: SendSpec, taken: bool, value: S, now: Instant) -> Result<Key, Error> {
        let SendSpec { peer, id, released, deadline } = spec;
        admit(id, taken, self.sends.len(), longest(released.held()))?;
        let mut send = Send::new(Holder::User(value), id, deadline, released, now);
        send.peer = peer;
        if send.released.mark(0).end > 0 {
            send.timing.released(now);
        }
        let key = self.new_key(deadline);
        self.sends.insert(key, send);
        Ok(key)
    }

    /// The groups have grown to `held`, provided that `hold` can make the send's value cover them.
    pub(crate) fn extend(
        &mut self,
        key: Key,
        held: &[Range<usize>],
        hold: impl FnOnce(&mut S) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(Send { holder: Holder::User(value), id, shares, released, .. }) = self.sends.get_mut(&key) else {
            return Ok(());
        };
        admit(*id, false, 0, longest(held))?;
        released.check_extension(held)?;
        hold(value)?;
        for key in shares.under_way.clone().into_iter().chain([key]) {
            let Some(send) = self.sends.get_mut(&key) else { continue };
            send.released.extend(held);
            send.met.iter_mut().for_each(|met| met.progress.count_total(&send.released));
        }
        Ok(())
    }

    /// Says that there will be no send of this id to this peer.
    pub(crate) fn reject(&mut self, peer: PeerId, id: HandoffId, reason: &str, now: Instant) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        if let Some(&key) = link.sends.get(&id) {
            self.cancel(key, reason, now);
        } else if let Some(Expected { serial, .. }) = link.expected.remove(&id) {
            self.tell(peer, Message::Abort { serial, reason: tidy(reason) });
        } else if self.declined.take((Some(peer), id), now).is_none() {
            self.aborted.put((Some(peer), id), tidy(reason), now);
        }
    }

    /// Positions before `end` are final in `layer`.
    pub(crate) fn release(&mut self, key: Key, layer: usize, end: usize, now: Instant) {
        let Some(send) = self.sends.get_mut(&key) else { return };
        if layer >= send.released.layers() {
            let reason = format!("layer {layer} was released, but the layout has only {}", send.released.layers());
            return self.abort(key, Error::Invalid(reason.clone()), reason, now);
        }
        let news = send.release(layer..layer + 1, end, now);
        send.shares.under_way.clone().into_iter().for_each(|share| self.release(share, layer, end, now));
        if news && !self.is_worth_merging(key, now) {
            self.advance(key, now);
        }
    }

    /// One more call of [`fulfil`](Self::fulfil) is to come, and a commit must release nothing before it.
    pub(crate) fn promise(&mut self, key: Key) {
        self.sends.entry(key).and_modify(|send| send.promised += 1);
    }

    pub(crate) fn fulfil(&mut self, key: Key, layer: usize, end: usize, now: Instant) {
        self.release(key, layer, end, now);
        self.sends.entry(key).and_modify(|send| send.promised -= 1);
        self.release_the_rest(key, now);
    }

    /// Releases whatever is left, and commits once it has all landed.
    pub(crate) fn commit(&mut self, key: Key, note: Vec<u8>, now: Instant) {
        let Some(send) = self.sends.get_mut(&key) else { return };
        if note.len() > MAX_NOTE_BYTES {
            let reason = format!("the note has {} bytes, but the limit is {MAX_NOTE_BYTES}", note.len());
            return self.abort(key, Error::Invalid(reason.clone()), reason, now);
        }
        send.note = Some(note);
        self.release_the_rest(key, now);
    }

    fn release_the_rest(&mut self, key: Key, now: Instant) {
        let Some(send) = self.sends.get_mut(&key).filter(|send| send.is_committed()) else { return };
        send.release(0..send.released.layers(), usize::MAX, now);
        let shares: Vec<_> = send.shares.under_way.iter().map(|&share| (share, send.note.clone())).collect();
        shares.into_iter().for_each(|(share, note)| self.commit(share, note.unwrap_or_default(), now));
        self.advance(key, now);
    }

    pub(super) fn on_expect(
        &mut self,
        peer: PeerId,
        id: HandoffId,
        expected: Expected,
        now: Instant,
    ) -> Result<(), transport::Error> {
        let Some(link) = self.links.get(&peer) else { return Ok(()) };
        let met = link.sends.get(&id).is_some_and(|key| self.sends[key].met.is_some());
        let repeated = met || link.expected.contains_key(&id);
        if repeated || !expected.wants.fit(&link.terms.outgoing) || link.expected.len() >= MAX_HANDOFFS {
            return Err(broken(format!("it asked for hand-off {id} twice, for impossible tokens, or past the limit")));
        }
        self.declined.take((Some(peer), id), now);
        self.answer(peer, id, expected, now);
        Ok(())
    }

    /// Gives a receiver its send or its offer, tells it why there is none, or else keeps its request.
    fn answer(&mut self, peer: PeerId, id: HandoffId, expected: Expected, now: Instant) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        // The peer that took an offer may be asking early for the next one of that id.
        let went_elsewhere =
            self.taken.read((None, id), now).filter(|_| self.taken.read((Some(peer), id), now).is_none());
        if let Some(&key) = link.sends.get(&id) {
            self.meet(key, expected, now);
        } else if let Some(&key) = self.offers.get(&id) {
            self.take_offer(key, peer, expected, now);
        } else if let Some(reason) =
            self.aborted.take((Some(peer), id), now).or(self.aborted.read((None, id), now)).or(went_elsewhere)
        {
            self.tell(peer, Message::Abort { serial: expected.serial, reason });
        } else {
            link.expected.insert(id, expected);
        }
    }

    /// Starts an offer's lease again, also while it is being taken.
    pub(super) fn on_renew(&mut self, peer: PeerId, id: HandoffId, now: Instant) {
        let asked = self.links.get(&peer).and_then(|link| link.sends.get(&id));
        let Some(&key) = asked.or(self.offers.get(&id)) else { return };
        let whole = if let Holder::ShareOf(whole) = self.sends[&key].holder { whole } else { key };
        let Some(offer) = self.sends.get(&whole) else { return };
        let Some(deadline) = offer.lease.and_then(|lease| now.checked_add(lease)) else { return };
        for key in offer.shares.under_way.clone().into_iter().chain([whole]) {
            let Some(send) = self.sends.get_mut(&key) else { continue };
            self.deadlines.remove(&(send.deadline, key));
            self.deadlines.insert((deadline, key));
            send.deadline = deadline;
        }
    }

    pub(super) fn on_decline(
        &mut self,
        peer: PeerId,
        id: HandoffId,
        serial: Option<Serial>,
        reason: String,
        now: Instant,
    ) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        let send = link.sends.get(&id).or(self.offers.get(&id)).copied();
        if let Some(key) = send.filter(|key| self.sends[key].serial() == serial) {
            if self.sends[&key].peer.is_none() {
                // The other ranks must not wait for an offer that is gone.
                self.aborted.put((None, id), reason.clone(), now);
            }
            self.end_send(key, Error::Declined { id, reason }, now);
        } else if link.expected.remove(&id).is_some()
            || serial.is_none() && self.aborted.take((Some(peer), id), now).is_none()
        {
            self.declined.put((Some(peer), id), reason, now);
        }
    }

    pub(super) fn meet_if_asked(&mut self, key: Key, peer: PeerId, id: HandoffId, now: Instant) {
        if let Some(expected) = self.links.get_mut(&peer).and_then(|link| link.expected.remove(&id)) {
            self.meet(key, expected, now);
        }
    }

    pub(super) fn meet(&mut self, key: Key, expected: Expected, now: Instant) {
        let Some(send) = self.sends.get_mut(&key) else { return };
        let Some(link) = send.peer.and_then(|peer| self.links.get(&peer)) else { return };
        let progress = Progress::new(link.terms.outgoing.clone(), expected.wants, &send.released);
        send.met = Some(Met { serial: expected.serial, progress });
        send.urgency = expected.deadline.map_or(send.deadline, |theirs| theirs.min(send.deadline));
        self.advance(key, now);
    }

    /// Commits the send if nothing is left to wait for, and otherwise gives it its place in the lane's queue.
    pub(super) fn advance(&mut self, key: Key, now: Instant) {
        let Some(send @ &Send { peer: Some(peer), met: Some(_), .. }) = self.sends.get(&key) else { return };
        let Some(link) = self.links.get_mut(&peer) else { return };
        if send.ready_bytes() > 0 {
            link.queue.insert((send.urgency, key));
            self.pump(peer, now);
        } else if send.timing.in_flight == 0 && send.is_committed() {
            self.finish_send(key, peer, now);
        }
    }

    /// All has landed. That is a success, unless the receiver needs more than this side had.
    fn finish_send(&mut self, key: Key, peer: PeerId, now: Instant) {
        let (Some(send), Some(link)) = (self.sends.get(&key), self.links.get_mut(&peer)) else { return };
        let Some(Met { serial, progress }) = &send.met else { return };
        let serial = *serial;
        let terms = &link.terms;
        let held = send.released.held().to_vec();
        if let Some(reason) = progress.wants.shortfall(&terms.outgoing, &held, &terms.ours, Role::Sender) {
            return self.abort(key, Error::Lacking { id: send.id, cause: reason.clone() }, tidy(&reason), now);
        }
        link.rails.handoff_ended();
        let groups = progress.wants.moving_by_group(&terms.outgoing, &held, Role::Sender);
        let bytes = progress.sent_bytes();
        let lane = terms.lane.clone();
        let minor = terms.minor;
        let Some(send) = self.forget_send(key) else { return };
        let report = send.timing.report(lane, groups, bytes);
        let account = Account::of(&report);
        let note = send.note.unwrap_or_default();
        let message = match minor {
            0 => Message::Commit { serial, end: report.tokens.end as u32, account, note },
            _ => Message::CommitGroups { serial, held, account, note },
        };
        self.tell(peer, message);
        self.settle_send(key, send.holder, Ok(report), now);
    }

    /// Ends a send, and sees to it that the receiver hears, now or when it asks.
    pub(super) fn abort(&mut self, key: Key, error: Error, reason: String, now: Instant) {
        match self.sends.get(&key) {
            Some(&Send { peer: Some(peer), met: Some(Met { serial, .. }), .. }) => {
                self.tell(peer, Message::Abort { serial, reason: reason.clone() });
            }
            Some(send) if send.peer.is_some() || self.offers.get(&send.id) == Some(&key) => {
                self.aborted.put((send.peer, send.id), reason.clone(), now);
            }
            _ => {}
        }
        self.fail_send(key, error, reason, now);
    }

    /// Ends a send whose own receiver knows already, or is gone.
    pub(super) fn end_send(&mut self, key: Key, error: Error, now: Instant) {
        self.fail_send(key, error.clone(), tidy(&error.to_string()), now);
    }

    fn fail_send(&mut self, key: Key, error: Error, reason: String, now: Instant) {
        let Some(send) = self.forget_send(key) else { return };
        send.shares.under_way.into_iter().for_each(|share| self.abort(share, error.clone(), reason.clone(), now));
        self.settle_send(key, send.holder, Err(error), now);
    }

    pub(super) fn forget_send(&mut self, key: Key) -> Option<Send<S>> {
        let send = self.sends.remove(&key)?;
        self.deadlines.remove(&(send.deadline, key));
        if self.offers.get(&send.id) == Some(&key) {
            self.offers.remove(&send.id);
        } else if let Some(link) = send.peer.and_then(|peer| self.links.get_mut(&peer)) {
            link.sends.remove(&send.id);
            link.queue.remove(&(send.urgency, key));
        }
        Some(send)
    }
}

fn longest(held: &[Range<usize>]) -> usize {
    held.iter().map(|tokens| tokens.end).max().unwrap_or(0)
}
