//! The sending half of the protocol: sends meet their receivers, are released, go slice by slice, and end.

mod progress;
mod send;
mod shares;
mod timing;
mod tombstones;

use std::{
    collections::HashMap,
    mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use progress::Progress;
use send::{Flowing, Kind, Send, Stage};
use shares::{Claim, Shares};
use tombstones::Tombstones;

use super::{
    Action, Ask, Deadlines, Ended, Key, Label, MAX_HANDOFFS, MAX_NOTE_BYTES, Message, Owner, Patience, PeerId, RailId,
    RailSpec, Released, Serial, Terms, Wants, admit, broken,
    link::{Expected, Flight, Link},
    message::Account,
    microseconds_until,
    terms::BATCH,
    tidy,
};
use crate::{
    DType, Error, HandoffId, Report,
    pool::Role,
    transport::{self, Codec, Slice},
};

/// Small releases that come faster than this are merged into one slice. Slower ones hide behind the compute anyway.
const MERGE_WITHIN: Duration = Duration::from_millis(1);
/// How long a send waits for the reason why a slice was not kept. That comes over the session, and can be later.
const REASON_WITHIN: Duration = Duration::from_secs(1);

pub(crate) struct SendSpec {
    /// None for an offer.
    pub(crate) peer: Option<PeerId>,
    pub(crate) id: HandoffId,
    pub(crate) released: Released,
    pub(crate) deadline: Instant,
}

pub(crate) struct WriteSpec {
    pub(crate) peer: PeerId,
    /// A name for this batch alone.
    pub(crate) batch: HandoffId,
    pub(crate) fence: HandoffId,
    /// Addresses and lengths in the peer's memory.
    pub(crate) places: Vec<(usize, usize)>,
    /// What most of the bytes are, so that they can be coded without loss.
    pub(crate) elements: Option<DType>,
    pub(crate) deadline: Instant,
}

pub(crate) struct Sender<S> {
    links: HashMap<PeerId, Link>,
    sends: HashMap<Key, Send<S>>,
    /// Sends that the first peer to ask will get.
    offers: HashMap<HandoffId, Key>,
    /// Given up by this side.
    aborted: Tombstones,
    /// Given up by a receiver.
    declined: Tombstones,
    /// Offers that have been taken, each with no peer and again with every peer that took a share.
    taken: Tombstones,
    deadlines: Deadlines,
    pub(super) actions: Vec<Action>,
    pub(crate) ended: Vec<Ended<S, Report>>,
}

impl<S> Sender<S> {
    pub(super) fn new() -> Self {
        Self {
            links: HashMap::new(),
            sends: HashMap::new(),
            offers: HashMap::new(),
            aborted: Tombstones::default(),
            declined: Tombstones::default(),
            taken: Tombstones::default(),
            deadlines: Deadlines::after(1),
            actions: Vec::new(),
            ended: Vec::new(),
        }
    }

    // What its user does.

    /// Starts a send or an offer. A named peer must be present.
    pub(crate) fn start(&mut self, spec: SendSpec, value: S, now: Instant) -> Result<Key, Error> {
        let id = spec.id;
        let Some(peer) = spec.peer else { return self.offer(spec, value, now) };
        let taken = self.key_of(peer, id).is_some();
        if !taken && let Some(reason) = self.declined.take((Some(peer), id), now) {
            return Err(Error::Declined { id, reason });
        }
        let key = self.open(spec, Kind::Push, taken, value, now)?;
        self.meet_if_asked(key, peer, id, now);
        Ok(key)
    }

    /// Starts a send to all of `peers`, which must be present and distinct.
    pub(crate) fn scatter(&mut self, spec: SendSpec, peers: &[PeerId], value: S, now: Instant) -> Result<Key, Error> {
        let id = spec.id;
        let taken = peers.iter().any(|&peer| self.key_of(peer, id).is_some());
        let whole = self.open(SendSpec { peer: None, ..spec }, Kind::Push, taken, value, now)?;
        let shares: Vec<_> = peers.iter().filter_map(|&peer| Some((peer, self.fork(whole, peer, now)?))).collect();
        for &(peer, share) in &shares {
            self.meet_if_asked(share, peer, id, now);
        }
        for (peer, share) in shares {
            if let Some(reason) = self.declined.take((Some(peer), id), now) {
                self.end(share, Error::Declined { id, reason }, now);
            }
        }
        Ok(whole)
    }

    /// Starts a batch write to a peer that is present. Its bytes are the positions of layer 0, and wait for releases.
    pub(crate) fn write(&mut self, spec: WriteSpec, value: S, now: Instant) -> Result<Key, Error> {
        let WriteSpec { peer, batch, fence, places, elements, deadline } = spec;
        let bytes = places.iter().map(|&(_, len)| len).sum();
        let released = Released::new(BATCH.outline.clone(), Vec::from_iter(Some(0..bytes)), 0);
        let spec = SendSpec { peer: Some(peer), id: batch, released, deadline };
        let key = self.open(spec, Kind::Batch(elements), false, value, now)?;
        let within_us = microseconds_until(deadline, now);
        self.tell(peer, Message::Write { batch: batch.0, fence: fence.0, places, within_us });
        Ok(key)
    }

    /// The groups have grown to `held`, provided that `hold` can make the send's value cover them.
    pub(crate) fn extend(
        &mut self,
        key: Key,
        held: &[Range<usize>],
        hold: impl FnOnce(&mut S) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(send) = self.sends.get_mut(&key) else { return Ok(()) };
        let shares = send.shares();
        let Owner::User(value) = &mut send.owner else { return Ok(()) };
        admit(send.id, false, 0, longest(held))?;
        send.released.check_extension(held)?;
        hold(value)?;
        for key in shares.into_iter().chain([key]) {
            let Some(send) = self.sends.get_mut(&key) else { continue };
            send.released.extend(held);
            if let Stage::Flowing(flowing) = &mut send.stage {
                flowing.progress.count_total(&send.released);
            }
        }
        Ok(())
    }

    /// Positions before `end` are final in `layer`.
    pub(crate) fn release(&mut self, key: Key, layer: usize, end: usize, now: Instant) {
        let Some(send) = self.sends.get_mut(&key) else { return };
        if layer >= send.released.layers() {
            let reason = format!("layer {layer} was released, but the layout has only {}", send.released.layers());
            return self.abort(key, Error::Invalid(reason.clone()), reason, now);
        }
        let news = send.release(layer..layer + 1, end, now);
        send.shares().into_iter().for_each(|share| self.release(share, layer, end, now));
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

    pub(super) fn cancel(&mut self, key: Key, reason: &str, now: Instant) {
        if let Some(send) = self.sends.get(&key) {
            let reason = tidy(reason);
            self.abort(key, Error::Aborted { id: send.id, reason: reason.clone() }, reason, now);
        }
    }

    pub(super) fn is_under_way(&self, key: Key) -> bool {
        self.sends.contains_key(&key)
    }

    /// The user's value of a send that is under way, or of the one that it is a share of.
    pub(crate) fn value(&self, key: Key) -> Option<&S> {
        match &self.sends.get(&key)?.owner {
            Owner::User(value) => Some(value),
            Owner::ShareOf(whole) => self.value(*whole),
        }
    }

    pub(crate) fn estimate(&self, peer: PeerId, bytes: usize, now: Instant) -> Option<Duration> {
        Some(self.links.get(&peer)?.estimate(bytes, now))
    }

    pub(crate) fn is_busy_before(&self, horizon: Instant) -> bool {
        self.links.values().any(|link| link.is_busy_before(horizon))
    }

    /// Of the link that a send is on. There is none until the send has met its receiver.
    pub(crate) fn backlog_beside(&self, key: Key) -> Option<usize> {
        let Stage::Flowing(flowing) = &self.sends.get(&key)?.stage else { return None };
        Some(self.links.get(&flowing.peer)?.backlog())
    }

    // What peers say.

    pub(super) fn add_peer(&mut self, peer: PeerId, terms: Arc<Terms>) {
        self.links.insert(peer, Link::new(peer, terms));
    }

    pub(super) fn remove_peer(&mut self, peer: PeerId, cause: &str, now: Instant) {
        let Some(link) = self.links.remove(&peer) else { return };
        let error = Error::PeerLost { address: link.terms.address, cause: cause.to_owned() };
        link.sends.into_values().for_each(|key| self.end(key, error.clone(), now));
    }

    pub(super) fn on_expect(
        &mut self,
        peer: PeerId,
        id: HandoffId,
        expected: Expected,
        now: Instant,
    ) -> Result<(), transport::Error> {
        let Some(link) = self.links.get(&peer) else { return Ok(()) };
        let send = link.sends.get(&id).map(|key| &self.sends[key]);
        let is_met = send.is_some_and(|send| send.serial().is_some() || send.is_batch());
        let repeated = is_met || link.expected.contains_key(&id);
        if repeated || !expected.wants.fit(&link.terms.outgoing) || link.expected.len() >= MAX_HANDOFFS {
            return Err(broken(format!("it asked for hand-off {id} twice, for impossible tokens, or past the limit")));
        }
        self.declined.take((Some(peer), id), now);
        self.answer(peer, id, expected, now);
        Ok(())
    }

    pub(super) fn on_write_ready(&mut self, peer: PeerId, batch: HandoffId, serial: Serial, now: Instant) {
        match self.key_of(peer, batch).map(|key| (key, &self.sends[&key])) {
            Some((key, send @ Send { kind: Kind::Batch(_), stage: Stage::Waiting(_), .. })) => {
                let wants = Wants::all(vec![Ask::up_to(send.released.held()[0].clone())]);
                self.meet(key, Expected { serial, wants, deadline: None, replicas: 0 }, now);
            }
            _ => self.tell(peer, Message::Abort { serial, reason: "the write has ended".into() }),
        }
    }

    pub(super) fn on_written(&mut self, peer: PeerId, batch: HandoffId, now: Instant) {
        let is_placing = |key: &Key| matches!(self.sends[key].stage, Stage::Placing { .. });
        if let Some(key) = self.key_of(peer, batch).filter(is_placing)
            && let Some(Send { owner, stage: Stage::Placing { report, .. }, .. }) = self.forget(key)
        {
            self.settle(key, owner, Ok(*report), now);
        }
    }

    /// Starts an offer's lease again, also while it is being taken.
    pub(super) fn on_renew(&mut self, peer: PeerId, id: HandoffId, now: Instant) {
        let Some(key) = self.key_of(peer, id).or(self.offers.get(&id).copied()) else { return };
        let whole = self.whole_of(key);
        let Some(offer @ &Send { kind: Kind::Offer(lease), .. }) = self.sends.get(&whole) else { return };
        let Some(deadline) = now.checked_add(lease) else { return };
        for key in offer.shares().into_iter().chain([whole]) {
            if let Some(send) = self.sends.get_mut(&key).filter(|send| !matches!(send.stage, Stage::Refused { .. })) {
                self.deadlines.change(key, &mut send.deadline, deadline);
            }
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
        // A batch's receiver has one attempt, and may have forgotten its number by the time that it fails.
        let is_meant = |key: &Key| self.sends[key].serial() == serial || self.sends[key].is_batch();
        if let Some(key) = send.filter(is_meant) {
            if self.sends[&key].peer().is_none() {
                // The other ranks must not wait for an offer that is gone.
                self.aborted.put((None, id), reason.clone(), now);
            }
            self.end(key, Error::Declined { id, reason }, now);
        } else if link.expected.remove(&id).is_some()
            || serial.is_none() && self.aborted.take((Some(peer), id), now).is_none()
        {
            self.declined.put((Some(peer), id), reason, now);
        }
    }

    // What lanes say. An error means that the session must end.

    pub(crate) fn add_rail(&mut self, peer: PeerId, spec: RailSpec, now: Instant) -> Result<(), transport::Error> {
        self.with_link(peer, now, |link, actions| link.add_rail(spec, now, actions))
    }

    pub(crate) fn rail_failed(
        &mut self,
        peer: PeerId,
        rail: RailId,
        error: transport::Error,
        now: Instant,
    ) -> Result<(), transport::Error> {
        let unanswered = matches!(error, transport::Error::Closed(_)).then_some(now);
        self.with_link(peer, now, |link, actions| link.take_down(rail, error, unanswered, actions))
    }

    /// The lane has let go of its port, so it will touch no page again.
    pub(crate) fn rail_cleared(&mut self, peer: PeerId, rail: RailId) {
        self.tell(peer, Message::RailClear { rail });
    }

    /// Whether the rail is up, or the peer has yet to clear it.
    pub(crate) fn has_rail(&self, peer: PeerId, rail: RailId) -> bool {
        self.links.get(&peer).is_some_and(|link| link.rails.all.iter().any(|known| known.spec.id == rail))
    }

    pub(crate) fn check_rails(
        &mut self,
        peer: PeerId,
        patience: Patience,
        now: Instant,
    ) -> Result<(), transport::Error> {
        self.with_link(peer, now, |link, actions| link.check_rails(patience, now, actions))
    }

    /// The value of the send that a queued slice belongs to, and its codec, if it is still under way on that rail.
    pub(crate) fn source(&self, peer: PeerId, rail: RailId, label: &Label) -> Option<(&S, Option<Codec>)> {
        let flight = self.links.get(&peer)?.flight(rail, label.number)?;
        Some((self.value(flight.send)?, flight.codec))
    }

    pub(crate) fn coded(&mut self, peer: PeerId, rail: RailId, label: &Label, wire_bytes: usize) {
        self.links.entry(peer).and_modify(|link| link.set_wire_bytes(rail, label.number, wire_bytes));
    }

    pub(crate) fn delivered(&mut self, peer: PeerId, rail: RailId, slice: Slice, kept: bool, now: Instant) {
        let label = Label::from_tag(&slice.tag);
        let Some(link) = self.links.get_mut(&peer) else { return };
        let Some((flight, rail_name)) = link.land(rail, label.number, kept, now) else { return };
        if let Some(Send { stage, timing, deadline, .. }) = self.sends.get_mut(&flight.send)
            && let Stage::Flowing(flowing) = stage
        {
            if kept {
                timing.wire_bytes += flight.wire_bytes;
                timing.landed(flowing.progress.slice_time(&label.extent, flight.sent, now), &rail_name, slice.len);
                self.advance(flight.send, now);
            } else {
                link.queue.set(flowing.urgency, flight.send, 0);
                *stage = Stage::Refused { peer, serial: flowing.serial };
                self.deadlines.change(flight.send, deadline, (now + REASON_WITHIN).min(*deadline));
            }
        }
        self.pump(peer, now);
    }

    /// Changes a peer's rails, and then feeds those that are up.
    pub(super) fn with_link(
        &mut self,
        peer: PeerId,
        now: Instant,
        change: impl FnOnce(&mut Link, &mut Vec<Action>) -> Result<(), transport::Error>,
    ) -> Result<(), transport::Error> {
        let Some(link) = self.links.get_mut(&peer) else { return Ok(()) };
        change(link, &mut self.actions)?;
        self.pump(peer, now);
        Ok(())
    }

    // What the clock says.

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.next()
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(key) = self.deadlines.pop_due(now) {
            let Some(send) = self.sends.get(&key) else { continue };
            let id = send.id;
            if let Stage::Refused { .. } = send.stage {
                let error = Error::Declined { id, reason: "it did not take one of the slices".into() };
                self.abort(key, error, "one of its slices was not delivered".into(), now);
            } else {
                let slowest = send.shares().first().and_then(|share| self.sends.get(share)).unwrap_or(send);
                let error = Error::Deadline { id, waiting_for: slowest.waiting_for() };
                self.abort(key, error, "its deadline passed".into(), now);
            }
        }
    }

    // Meeting the receiver.

    fn open(&mut self, spec: SendSpec, kind: Kind, taken: bool, value: S, now: Instant) -> Result<Key, Error> {
        let SendSpec { peer, id, released, deadline } = spec;
        admit(id, taken, self.sends.len(), longest(released.held()))?;
        let stage = peer.map_or_else(|| Stage::Shared(Shares::default()), Stage::Waiting);
        let mut send = Send { kind, ..Send::new(Owner::User(value), id, stage, deadline, released, now) };
        if send.released.mark(0).end > 0 {
            send.timing.released(now);
        }
        Ok(self.insert(send))
    }

    fn insert(&mut self, send: Send<S>) -> Key {
        let key = self.deadlines.add(send.deadline);
        if let Some(link) = send.peer().and_then(|peer| self.links.get_mut(&peer)) {
            link.sends.insert(send.id, key);
        }
        self.sends.insert(key, send);
        key
    }

    fn offer(&mut self, spec: SendSpec, value: S, now: Instant) -> Result<Key, Error> {
        let id = spec.id;
        let kind = Kind::Offer(spec.deadline - now);
        let key = self.open(spec, kind, self.offers.contains_key(&id), value, now)?;
        self.offers.insert(id, key);
        self.aborted.take((None, id), now);
        self.taken.take((None, id), now);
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

    /// Gives an offer to a peer that asks for it: all of it, or one rank's share.
    fn take_offer(&mut self, key: Key, peer: PeerId, expected: Expected, now: Instant) {
        let (Some(offer), Some(link)) = (self.sends.get_mut(&key), self.links.get_mut(&peer)) else { return };
        let Stage::Shared(shares) = &mut offer.stage else { return };
        let id = offer.id;
        let claim = match shares.claim(&link.terms, expected.replicas) {
            Ok(claim) => claim,
            Err(reason) => return self.tell(peer, Message::Abort { serial: expected.serial, reason }),
        };
        self.taken.put((Some(peer), id), String::new(), now);
        if claim != Claim::Part {
            self.offers.remove(&id);
            self.taken.put((None, id), "another receiver has taken the offer".into(), now);
        }
        if claim == Claim::All {
            offer.stage = Stage::Waiting(peer);
            link.sends.insert(id, key);
            self.meet(key, expected, now);
        } else if let Some(share) = self.fork(key, peer, now) {
            self.meet(share, expected, now);
        }
    }

    /// A share that starts with all that the whole has released.
    fn fork(&mut self, whole: Key, peer: PeerId, now: Instant) -> Option<Key> {
        let send = self.sends.get(&whole)?;
        let key = self.insert(Send {
            timing: send.timing.clone(),
            note: send.note.clone().filter(|_| send.is_committed()),
            ..Send::new(Owner::ShareOf(whole), send.id, Stage::Waiting(peer), send.deadline, send.released.clone(), now)
        });
        if let Stage::Shared(shares) = &mut self.sends.get_mut(&whole)?.stage {
            shares.under_way.push(key);
        }
        Some(key)
    }

    fn meet_if_asked(&mut self, key: Key, peer: PeerId, id: HandoffId, now: Instant) {
        self.aborted.take((Some(peer), id), now);
        if let Some(expected) = self.links.get_mut(&peer).and_then(|link| link.expected.remove(&id)) {
            self.meet(key, expected, now);
        }
    }

    fn meet(&mut self, key: Key, expected: Expected, now: Instant) {
        let Some(send @ &mut Send { stage: Stage::Waiting(peer), .. }) = self.sends.get_mut(&key) else { return };
        let Some(link) = self.links.get(&peer) else { return };
        let plan = match send.kind {
            Kind::Batch(elements) => BATCH.plan_for(elements),
            Kind::Push | Kind::Offer(_) => link.terms.outgoing.clone(),
        };
        let progress = Progress::new(plan, expected.wants, &send.released);
        let urgency = expected.deadline.map_or(send.deadline, |theirs| theirs.min(send.deadline));
        send.stage = Stage::Flowing(Flowing { peer, serial: expected.serial, urgency, progress });
        self.advance(key, now);
    }

    // Feeding the rails: earliest deadline first, with little in flight.

    fn release_the_rest(&mut self, key: Key, now: Instant) {
        let Some(send) = self.sends.get_mut(&key).filter(|send| send.is_committed()) else { return };
        send.release(0..send.released.layers(), usize::MAX, now);
        let shares: Vec<_> = send.shares().into_iter().map(|share| (share, send.note.clone())).collect();
        shares.into_iter().for_each(|(share, note)| self.commit(share, note.unwrap_or_default(), now));
        self.advance(key, now);
    }

    /// Whether what the send has released is so little, so soon after its last slice, that it should wait for more.
    fn is_worth_merging(&self, key: Key, now: Instant) -> bool {
        let Some(Send { stage: Stage::Flowing(Flowing { peer, progress, .. }), timing, .. }) = self.sends.get(&key)
        else {
            return false;
        };
        let more_soon = !progress.is_all_released() && now - timing.last_sent < MERGE_WITHIN;
        more_soon && self.links.get(peer).is_some_and(|link| progress.ready_bytes() < link.rails.worthwhile())
    }

    /// Commits the send if nothing is left to wait for, and otherwise gives it its place in the queue.
    fn advance(&mut self, key: Key, now: Instant) {
        let Some(send @ Send { stage: Stage::Flowing(flowing), .. }) = self.sends.get(&key) else { return };
        let peer = flowing.peer;
        let Some(link) = self.links.get_mut(&peer) else { return };
        if flowing.progress.ready_bytes() > 0 {
            link.queue.set(flowing.urgency, key, flowing.progress.ready_bytes());
            self.pump(peer, now);
        } else if send.timing.in_flight == 0 && send.is_committed() {
            self.finish(key, now);
        }
    }

    fn pump(&mut self, peer: PeerId, now: Instant) {
        while self.launch_next(peer, now).is_some() {}
    }

    /// Gives none if nothing is ready, or no rail should take it now.
    fn launch_next(&mut self, peer: PeerId, now: Instant) -> Option<()> {
        let link = self.links.get_mut(&peer)?;
        let again = link.stranded.last().map(|flight| (flight.send, flight.slice));
        let key = again.map(|(key, _)| key).or(link.queue.first())?;
        let Some(Send { stage: Stage::Flowing(flowing), timing, .. }) = self.sends.get_mut(&key) else {
            return link.stranded.pop().map(drop);
        };
        let Flowing { serial, urgency, ref mut progress, .. } = *flowing;
        let (rail, size) = link.choose(again.map_or(progress.ready_bytes(), |(_, slice)| slice.len), urgency, now)?;
        let slice = if let Some((_, slice)) = again {
            link.stranded.pop();
            timing.rerouted += slice.len;
            slice
        } else {
            let (extent, len) = progress.cut(size)?;
            link.queue.set(urgency, key, progress.ready_bytes());
            timing.sent(now);
            Slice { tag: Label { serial, number: link.new_number(), extent }.to_tag(), len }
        };
        let track = progress.plan.tracks_of(&Label::from_tag(&slice.tag).extent).first();
        link.launch(Flight::new(key, slice, rail, urgency, now), track, &mut self.actions);
        Some(())
    }

    // Ending.

    /// All has landed. That is a success, unless the receiver needs more than this side had.
    fn finish(&mut self, key: Key, now: Instant) {
        let whole = self.whole_of(key);
        let Some(send) = self.sends.get_mut(&key) else { return };
        let Stage::Flowing(Flowing { peer, serial, ref progress, .. }) = send.stage else { return };
        let Some(link) = self.links.get_mut(&peer) else { return };
        let held = send.released.held().to_vec();
        if let Some(reason) = progress.wants.shortfall(&progress.plan, &held, &link.terms.ours, Role::Sender) {
            let error = Error::Lacking { id: send.id, cause: reason.clone() };
            return self.abort(key, error, tidy(&reason), now);
        }
        link.rails.handoff_ended();
        let groups = progress.wants.moving_by_group(&progress.plan, &held, Role::Sender);
        let report = send.timing.report(link.terms.lane.clone(), groups, progress.sent_bytes());
        let account = Account::of(&report);
        let note = send.note.as_mut().map(mem::take).unwrap_or_default();
        let message = match link.terms.minor {
            0 => Message::Commit { serial, end: report.tokens.end as u32, account, note },
            _ => Message::CommitGroups { serial, held, account, note },
        };
        self.actions.push(Action::Commit(peer, message, whole));
        if send.is_batch() {
            send.stage = Stage::Placing { peer, serial, report: Box::new(report) };
        } else if let Some(send) = self.forget(key) {
            self.settle(key, send.owner, Ok(report), now);
        }
    }

    /// Ends a send, and sees to it that the receiver hears, now or when it asks.
    fn abort(&mut self, key: Key, error: Error, reason: String, now: Instant) {
        let Some(send) = self.sends.get(&key) else { return };
        if let Some((peer, serial)) = send.peer().zip(send.serial()) {
            self.tell(peer, Message::Abort { serial, reason: reason.clone() });
        } else if send.peer().is_some() || self.offers.get(&send.id) == Some(&key) {
            self.aborted.put((send.peer(), send.id), reason.clone(), now);
        }
        self.fail(key, error, reason, now);
    }

    /// Ends a send whose own receiver knows already, or is gone.
    fn end(&mut self, key: Key, error: Error, now: Instant) {
        self.fail(key, error.clone(), tidy(&error.to_string()), now);
    }

    fn fail(&mut self, key: Key, error: Error, reason: String, now: Instant) {
        let Some(send) = self.forget(key) else { return };
        send.shares().into_iter().for_each(|share| self.abort(share, error.clone(), reason.clone(), now));
        self.settle(key, send.owner, Err(error), now);
    }

    fn forget(&mut self, key: Key) -> Option<Send<S>> {
        let send = self.sends.remove(&key)?;
        self.deadlines.remove(key, send.deadline);
        if self.offers.get(&send.id) == Some(&key) {
            self.offers.remove(&send.id);
        } else if let Some(link) = send.peer().and_then(|peer| self.links.get_mut(&peer)) {
            link.sends.remove(&send.id);
            if let Stage::Flowing(flowing) = &send.stage {
                link.queue.set(flowing.urgency, key, 0);
            }
        }
        Some(send)
    }

    /// Reports the end of a send that has been forgotten, to its user or to its whole.
    fn settle(&mut self, key: Key, owner: Owner<S>, outcome: Result<Report, Error>, now: Instant) {
        match (owner, outcome) {
            (Owner::User(value), outcome) => self.ended.push(Ended { key, value, outcome }),
            (Owner::ShareOf(whole), Err(error)) => {
                self.abort(whole, error.clone(), tidy(&format!("another rank's share failed ({error})")), now);
            }
            (Owner::ShareOf(whole), Ok(report)) => {
                if let Some(Send { stage: Stage::Shared(shares), .. }) = self.sends.get_mut(&whole)
                    && let Some(report) = shares.land(key, report)
                    && let Some(send) = self.forget(whole)
                {
                    self.settle(whole, send.owner, Ok(report), now);
                }
            }
        }
    }

    fn key_of(&self, peer: PeerId, id: HandoffId) -> Option<Key> {
        self.links.get(&peer)?.sends.get(&id).copied()
    }

    fn whole_of(&self, key: Key) -> Key {
        if let Some(&Send { owner: Owner::ShareOf(whole), .. }) = self.sends.get(&key) { whole } else { key }
    }

    fn tell(&mut self, peer: PeerId, message: Message) {
        self.actions.push(Action::Tell(peer, message));
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self, with_links: bool) -> bool {
        let links_are_empty = !with_links || self.links.values().all(Link::is_empty);
        self.sends.is_empty() && self.offers.is_empty() && self.deadlines.next().is_none() && links_are_empty
    }
}

fn longest(held: &[Range<usize>]) -> usize {
    held.iter().map(|tokens| tokens.end).max().unwrap_or(0)
}
