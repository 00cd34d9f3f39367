//! Feeding a peer's rails: earliest deadline first, with little in flight.

use std::{
    collections::HashMap,
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    Action, Key, Label, Machine, PeerId, RailId,
    link::{Flight, Link},
    rails::State,
    sender::Send,
};
use crate::{
    Error, SliceTime,
    pool::{Role, Track},
    transport::{Codec, Slice},
};

/// Small releases that come faster than this are merged into one slice. Slower ones hide behind the compute anyway.
const MERGE_WITHIN: Duration = Duration::from_millis(1);

impl<S, R> Machine<S, R> {
    /// Whether what the send has released is so little, so soon after its last slice, that it should wait for more.
    pub(super) fn is_worth_merging(&self, key: Key, now: Instant) -> bool {
        let Some(send @ Send { met: Some(met), .. }) = self.sends.get(&key) else { return false };
        let small = |link: &Link| send.ready_bytes() < link.rails.worthwhile();
        let more_soon = !met.progress.is_all_released() && now - send.timing.last_sent < MERGE_WITHIN;
        more_soon && send.peer.and_then(|peer| self.links.get(&peer)).is_some_and(small)
    }

    pub(super) fn pump(&mut self, peer: PeerId, now: Instant) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        while let Some(mut flight) = next_flight(link, &mut self.sends, now) {
            let label = Label::from_tag(&flight.slice.tag);
            if let Some(rail) = link.rails.get(flight.rail) {
                rail.flow.sent(flight.slice.len, now);
                let track = link.terms.outgoing.tracks_of(&label.patch).first();
                flight.codec = rail.spec.switch.coding().zip(track).and_then(|(coding, track)| coding.codec(track));
            }
            self.actions.push(Action::Send(peer, flight.rail, flight.slice));
            link.flights.insert(label.number, flight);
        }
    }

    /// The value of the send that a queued slice belongs to, and its codec, if it is still under way on that rail.
    pub(crate) fn source(&self, peer: PeerId, rail: RailId, label: &Label) -> Option<(&S, Option<Codec>)> {
        let flight = self.links.get(&peer)?.flights.get(&label.number).filter(|flight| flight.rail == rail)?;
        let value = self.sends.get(&flight.send)?.holder.value(|whole| self.sends.get(&whole)?.holder.value(|_| None));
        Some((value?, flight.codec))
    }

    pub(crate) fn coded(&mut self, peer: PeerId, rail: RailId, label: &Label, wire_bytes: usize) {
        let flight = self.links.get_mut(&peer).and_then(|link| link.flights.get_mut(&label.number));
        flight.into_iter().filter(|flight| flight.rail == rail).for_each(|flight| flight.wire_bytes = wire_bytes);
    }

    /// What a rail says once it is down does not count, since its slices will go again.
    pub(crate) fn delivered(&mut self, peer: PeerId, rail: RailId, slice: Slice, kept: bool, now: Instant) {
        let Label { number, patch, .. } = Label::from_tag(&slice.tag);
        let Some(link) = self.links.get_mut(&peer) else { return };
        let Some(rail) = link.rails.get(rail).filter(|rail| rail.state == State::Up) else { return };
        let Some(Flight { send: key, sent, codec, wire_bytes, .. }) = link.flights.remove(&number) else { return };
        let took = rail.flow.delivered(slice.len, kept, sent, now);
        match self.sends.get_mut(&key) {
            Some(send) if kept => {
                rail.spec.switch.delivered(codec.is_some(), slice.len, took);
                send.timing.wire_bytes += wire_bytes;
                let time = slice_time(link.terms.outgoing.tracks_of(&patch), &patch.steps, sent, now);
                send.timing.landed(time, &rail.spec.name, slice.len);
                self.advance(key, now);
            }
            Some(send) => {
                let error = Error::Declined { id: send.id, reason: "it did not take one of the slices".into() };
                self.abort(key, error, "one of its slices was not delivered".into(), now);
            }
            None => {}
        }
        self.pump(peer, now);
    }

    /// How long `bytes` more would take to reach the peer, behind all that is released and waiting.
    pub(crate) fn estimate(&self, peer: PeerId, bytes: usize, now: Instant) -> Option<Duration> {
        let link = self.links.get(&peer)?;
        let waiting: usize = link.queue.iter().map(|(_, key)| self.sends[key].ready_bytes()).sum();
        let stranded: usize = link.stranded.iter().map(|flight| flight.slice.len).sum();
        Some(link.rails.estimate(bytes.saturating_add(waiting + stranded), now))
    }
}

/// The next slice and its rail, or none if nothing is ready or no rail should take it now.
fn next_flight<S>(link: &mut Link, sends: &mut HashMap<Key, Send<S>>, now: Instant) -> Option<Flight> {
    link.stranded.retain(|flight| sends.contains_key(&flight.send));
    if let Some(&Flight { send, slice, .. }) = link.stranded.last() {
        let (rail, _) = link.rails.choose(slice.len)?;
        link.stranded.pop();
        sends.get_mut(&send)?.timing.rerouted += slice.len;
        return Some(Flight::new(send, slice, rail, now));
    }
    loop {
        let &(urgency, key) = link.queue.first()?;
        if link.flights.values().any(|flight| sends.get(&flight.send).is_some_and(|ahead| ahead.urgency > urgency)) {
            link.rails.all.iter_mut().for_each(|rail| rail.flow.hurry(now));
        }
        let send = sends.get_mut(&key)?;
        if send.ready_bytes() == 0 {
            // The send's next release puts it back in the queue.
            link.queue.pop_first();
            continue;
        }
        let (rail, size) = link.rails.choose(send.ready_bytes())?;
        let met = send.met.as_mut()?;
        let (patch, len) = met.progress.cut(size)?;
        let label = Label { serial: met.serial, number: link.next_number, patch };
        link.next_number = link.next_number.wrapping_add(1);
        send.timing.sent(now);
        return Some(Flight::new(key, Slice { tag: label.to_tag(), len }, rail, now));
    }
}

fn slice_time(tracks: &[Track], steps: &Range<usize>, sent: Instant, landed: Instant) -> SliceTime {
    let layer = |track: &Track| track.end(Role::Sender).layer;
    let layers = tracks.first().map_or(0, layer)..tracks.last().map_or(0, |track| layer(track) + 1);
    let tokens = tracks.first().map(|track| track.tokens(steps)).unwrap_or_default();
    SliceTime { layers, tokens, sent, landed }
}
