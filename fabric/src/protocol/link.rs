//! The way to one peer: its rails, what is in flight on them, and what waits its turn.
//!
//! Each side says `RailDown` when it stops using a rail, and `RailClear` once its lane can no longer write a page. Only
//! then does the other side send the slices again. Were it earlier, a stalled read on the old rail could wake after the
//! commit, and bring in whatever the sender's pages hold by then.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Action, Key, Label, Message, PeerId, RailId, RailSpec, Serial, Terms, Wants,
    flow::Flow,
    rails::{Rail, Rails, State},
    tidy,
};
use crate::{
    HandoffId,
    pool::Track,
    transport::{Codec, Error, Slice},
};

/// A receiver's request.
pub(super) struct Expected {
    pub(super) serial: Serial,
    pub(super) wants: Wants,
    pub(super) deadline: Option<Instant>,
    pub(super) replicas: usize,
}

/// A slice that the lane has not answered yet.
pub(super) struct Flight {
    pub(super) send: Key,
    pub(super) slice: Slice,
    pub(super) rail: RailId,
    pub(super) urgency: Instant,
    pub(super) sent: Instant,
    pub(super) codec: Option<Codec>,
    pub(super) wire_bytes: usize,
}

impl Flight {
    pub(super) fn new(send: Key, slice: Slice, rail: RailId, urgency: Instant, sent: Instant) -> Self {
        Self { send, slice, rail, urgency, sent, codec: None, wire_bytes: slice.len }
    }
}

/// How long a rail may have slices in flight and land none.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    /// While another rail is up.
    pub(crate) stall: Duration,
    /// If it is the last.
    pub(crate) last_rail: Duration,
}

/// The sends that have bytes ready, most urgent first.
#[derive(Default)]
pub(super) struct SendQueue {
    ready: BTreeMap<(Instant, Key), usize>,
    bytes: usize,
}

impl SendQueue {
    /// With no bytes, the send leaves the queue.
    pub(super) fn set(&mut self, urgency: Instant, key: Key, bytes: usize) {
        let before =
            if bytes > 0 { self.ready.insert((urgency, key), bytes) } else { self.ready.remove(&(urgency, key)) };
        self.bytes = self.bytes + bytes - before.unwrap_or(0);
    }

    pub(super) fn first(&self) -> Option<Key> {
        self.ready.first_key_value().map(|(&(_, key), _)| key)
    }
}

pub(crate) struct Link {
    peer: PeerId,
    pub(super) terms: Arc<Terms>,
    pub(super) rails: Rails,
    /// Requests that no send has met yet.
    pub(super) expected: HashMap<HandoffId, Expected>,
    /// Sends to this peer, met or not.
    pub(super) sends: HashMap<HandoffId, Key>,
    pub(super) queue: SendQueue,
    /// By the number in their labels.
    flights: HashMap<u32, Flight>,
    flights_by_urgency: BTreeSet<(Instant, u32)>,
    /// Flights of rails that are gone, which go again before anything new.
    pub(super) stranded: Vec<Flight>,
    next_number: u32,
}

impl Link {
    pub(super) fn new(peer: PeerId, terms: Arc<Terms>) -> Self {
        Self {
            peer,
            terms,
            rails: Rails::default(),
            expected: HashMap::new(),
            sends: HashMap::new(),
            queue: SendQueue::default(),
            flights: HashMap::new(),
            flights_by_urgency: BTreeSet::new(),
            stranded: Vec::new(),
            next_number: 0,
        }
    }

    /// Whether a send that is due before `horizon` has bytes in flight or waiting.
    pub(super) fn is_busy_before(&self, horizon: Instant) -> bool {
        let waiting = self.queue.ready.keys().next().map(|(urgency, _)| urgency);
        let in_flight = self.flights_by_urgency.first().map(|(urgency, _)| urgency);
        waiting.into_iter().chain(in_flight).any(|&urgency| urgency < horizon)
    }

    /// The bytes that are released and have not landed.
    pub(super) fn backlog(&self) -> usize {
        self.queue.bytes + self.flights.values().chain(&self.stranded).map(|flight| flight.slice.len).sum::<usize>()
    }

    pub(super) fn new_number(&mut self) -> u32 {
        let number = self.next_number;
        self.next_number = number.wrapping_add(1);
        number
    }

    /// The rail for the next slice of `ready` bytes, and that slice's size. It gives none if no rail should take it now.
    pub(super) fn choose(&mut self, ready: usize, urgency: Instant, now: Instant) -> Option<(RailId, usize)> {
        let overtakes = self.flights_by_urgency.last().is_some_and(|&(ahead, _)| ahead > urgency);
        if overtakes {
            self.rails.all.iter_mut().for_each(|rail| rail.flow.hurry(now));
        }
        self.rails.choose(ready, overtakes)
    }

    /// `track` is the slice's first.
    pub(super) fn launch(&mut self, mut flight: Flight, track: Option<&Track>, actions: &mut Vec<Action>) {
        if let Some(rail) = self.rails.get(flight.rail) {
            rail.flow.sent(flight.slice.len, flight.sent);
            flight.codec = rail.spec.switch.coding().zip(track).and_then(|(coding, track)| coding.codec(track));
        }
        actions.push(Action::Send(self.peer, flight.rail, flight.slice, flight.urgency));
        let number = Label::from_tag(&flight.slice.tag).number;
        self.flights_by_urgency.insert((flight.urgency, number));
        self.flights.insert(number, flight);
    }

    pub(super) fn flight(&self, rail: RailId, number: u32) -> Option<&Flight> {
        self.flights.get(&number).filter(|flight| flight.rail == rail)
    }

    pub(super) fn set_wire_bytes(&mut self, rail: RailId, number: u32, wire_bytes: usize) {
        if let Some(flight) = self.flights.get_mut(&number).filter(|flight| flight.rail == rail) {
            flight.wire_bytes = wire_bytes;
        }
    }

    /// Ends a flight, and gives it with its rail's name. What a rail says once it is down does not count, since its
    /// slices will go again.
    pub(super) fn land(&mut self, rail: RailId, number: u32, kept: bool, now: Instant) -> Option<(Flight, Arc<str>)> {
        let rail = self.rails.get(rail).filter(|rail| rail.state == State::Up)?;
        let flight = self.flights.remove(&number)?;
        self.flights_by_urgency.remove(&(flight.urgency, number));
        let took = rail.flow.delivered(flight.slice.len, kept, flight.sent, now);
        if kept {
            rail.spec.switch.delivered(flight.codec.is_some(), flight.slice.len, took);
        }
        Some((flight, rail.spec.name.clone()))
    }

    /// How long `bytes` more would take to reach the peer, behind all that is released and waiting.
    pub(super) fn estimate(&self, bytes: usize, now: Instant) -> Duration {
        let stranded: usize = self.stranded.iter().map(|flight| flight.slice.len).sum();
        self.rails.estimate(bytes.saturating_add(self.queue.bytes + stranded), now)
    }

    pub(super) fn add_rail(&mut self, spec: RailSpec, now: Instant, actions: &mut Vec<Action>) -> Result<(), Error> {
        let id = spec.id;
        let flow = Flow::new(spec.capacity, spec.round_trip, now);
        self.rails.all.push(Rail { spec, flow, state: State::Up });
        if self.rails.given_up_early.take() == Some(id) {
            self.take_down(id, Error::Closed("the peer gave it up".into()), None, actions)?;
            self.on_rail_clear(id);
        }
        Ok(())
    }

    /// Gives up each rail that has run out of patience. It also fails if the peer's end of a rail closed and the peer has
    /// said nothing since, which is how a killed process looks.
    pub(super) fn check_rails(
        &mut self,
        patience: Patience,
        now: Instant,
        actions: &mut Vec<Action>,
    ) -> Result<(), Error> {
        let is_unanswered = |rail: &Rail| match rail.state {
            State::Down { unanswered: Some(since) } => now - since > 2 * patience.stall,
            _ => false,
        };
        if self.rails.all.iter().any(is_unanswered) {
            return Err(Error::Closed("the peer closed the lane".into()));
        }
        loop {
            let is_last = self.rails.up().count() == 1;
            let limit = if is_last { patience.last_rail } else { patience.stall };
            let is_stalled = |rail: &&Rail| (is_last || !rail.spec.standby) && rail.flow.quiet(now) > limit;
            let Some(Rail { spec, .. }) = self.rails.up().find(is_stalled) else { return Ok(()) };
            let why = match is_last {
                true => format!("nothing landed on {} for {limit:?}; check that path's firewall and MTU", spec.name),
                false => format!("nothing landed for {limit:?}"),
            };
            self.take_down(spec.id, Error::Io(why), None, actions)?;
        }
    }

    pub(super) fn on_rail_down(&mut self, id: RailId, reason: &str, actions: &mut Vec<Action>) -> Result<(), Error> {
        match self.rails.get(id) {
            Some(Rail { state: State::Down { unanswered }, .. }) => *unanswered = None,
            Some(_) => self.take_down(id, Error::Closed(format!("on the peer, {}", tidy(reason))), None, actions)?,
            None => self.rails.given_up_early = Some(id),
        }
        Ok(())
    }

    pub(super) fn on_rail_clear(&mut self, id: RailId) {
        let Some(index) = self.rails.all.iter().position(|rail| rail.spec.id == id && rail.state != State::Up) else {
            return;
        };
        self.rails.all.remove(index);
        for (number, flight) in self.flights.extract_if(|_, flight| flight.rail == id) {
            self.flights_by_urgency.remove(&(flight.urgency, number));
            self.stranded.push(flight);
        }
    }

    /// `why` comes back if that would leave no rail, and the session must then end.
    pub(super) fn take_down(
        &mut self,
        id: RailId,
        why: Error,
        unanswered: Option<Instant>,
        actions: &mut Vec<Action>,
    ) -> Result<(), Error> {
        if self.rails.up().all(|rail| rail.spec.id == id) {
            return Err(why);
        }
        if let Some(rail) = self.rails.get(id).filter(|rail| rail.state == State::Up) {
            rail.state = State::Down { unanswered };
            actions.push(Action::Tell(self.peer, Message::RailDown { rail: id, reason: tidy(&why.to_string()) }));
            actions.push(Action::DropRail(self.peer, id, why));
        }
        Ok(())
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.expected.len() + self.sends.len() + self.queue.bytes + self.flights.len() + self.flights_by_urgency.len()
            == 0
    }
}
