//! Hand-offs over shared links. Each worker has one link, and bytes need the sender's and the receiver's at once.
//!
//! Nothing is booked ahead: bytes take the links only once they are ready and both links are idle. Of the hand-offs that
//! could then go, the one that is due first does.

use std::collections::BTreeMap;

use kvfabric_scheduler::{Link, Seconds};

use super::{
    Mode,
    agenda::{Agenda, Event},
    handoff::{Handoff, Pair, PrefillStep, Wire},
    journal::{Journal, Stage},
};
use crate::profile::Costs;

/// One worker's link.
#[derive(Clone, Copy)]
struct Port {
    /// Bytes a second.
    rate: f64,
    latency: Seconds,
    /// The end of the last bytes that it has taken.
    idle_from: Seconds,
    /// What it needs for the bytes that are released and wait for it.
    backlog: Seconds,
}

/// The hand-offs between two workers that have something to send.
struct Queue {
    /// In order of request, which is the order in which they are due.
    requests: Vec<usize>,
    /// The time of its next [`Event::Send`]. Any other on the agenda is out of date.
    next_look: Seconds,
}

pub(super) struct Network {
    mode: Mode,
    layers: usize,
    token_bytes: f64,
    ports: Vec<Port>,
    /// By request.
    handoffs: BTreeMap<usize, Box<Handoff>>,
    queues: BTreeMap<Pair, Queue>,
}

impl Network {
    /// `profiles` has each worker's, and they are of one model.
    pub(super) fn new(profiles: &[&Costs], mode: Mode) -> Self {
        let port = |profile: &&Costs| Port {
            rate: profile.link_gbps * 1e9 / 8.0,
            latency: profile.link_latency_s,
            idle_from: 0.0,
            backlog: 0.0,
        };
        Self {
            mode,
            layers: profiles[0].layers,
            token_bytes: profiles[0].token_bytes as f64,
            ports: profiles.iter().map(port).collect(),
            handoffs: BTreeMap::new(),
            queues: BTreeMap::new(),
        }
    }

    pub(super) fn open(&mut self, request: usize, pair: Pair, prompt: usize) {
        let per_token = self.token_bytes / self.path(pair).rate;
        let wire = Wire { mode: self.mode, layers: self.layers, per_token };
        self.handoffs.insert(request, Box::new(Handoff::new(pair, wire, prompt)));
    }

    pub(super) fn pair(&self, request: usize) -> Pair {
        self.handoffs[&request].pair
    }

    /// The scheduler expects bytes to leave during prefill. In bulk they do not, which it sees as latency.
    pub(super) fn estimate(&self, pair: Pair, usual_tokens: f64, now: Seconds) -> Link {
        let path = self.path(pair);
        let unhidden = if self.mode == Mode::Bulk { usual_tokens * self.token_bytes / path.rate } else { 0.0 };
        Link::new(path.latency + unhidden, path.rate, (path.idle_from - now).max(0.0) + path.backlog)
    }

    /// The sender begins a step.
    pub(super) fn computing(&mut self, request: usize, step: PrefillStep, agenda: &mut Agenda) {
        self.handoff(request).add_step(step);
        self.release(request, step.start, agenda);
    }

    /// The receiver has pages, and lacks the tokens from `cached` on.
    pub(super) fn room(&mut self, request: usize, cached: usize, now: Seconds, agenda: &mut Agenda) {
        self.handoff(request).give_room(cached, now);
        self.release(request, now, agenda);
    }

    /// Sends what is ready between two workers, if their links are idle.
    pub(super) fn send(&mut self, pair: Pair, now: Seconds, agenda: &mut Agenda) {
        let Some(queue) = self.queues.get(&pair).filter(|queue| queue.next_look == now) else { return };
        let is_ready = |request: &&usize| self.handoffs[request].next_ready().is_some_and(|ready| ready <= now);
        if self.path(pair).idle_from <= now
            && let Some(&request) = queue.requests.iter().find(is_ready)
        {
            self.send_one(request, now, agenda);
        }
        self.look_again(pair, now, agenda);
    }

    /// Accounts for the time since its prefill ended.
    pub(super) fn close(&mut self, request: usize, now: Seconds, journal: &mut Journal) {
        let Some(handoff) = self.handoffs.remove(&request) else { return };
        let (Some(start), Some(prefilled), Some(room)) = (handoff.start(), handoff.prefill_end(), handoff.room_since())
        else {
            return;
        };
        journal.add(request, Stage::Reserve, (room - prefilled).max(0.0));
        journal.add(request, Stage::Transfer, now - room.max(prefilled));
        if journal.slowest.as_ref().is_none_or(|(longest, _)| now - start > *longest) {
            journal.slowest = Some((now - start, handoff.timeline()));
        }
    }

    fn release(&mut self, request: usize, now: Seconds, agenda: &mut Agenda) {
        let handoff = self.handoff(request);
        let time = handoff.release();
        let pair = handoff.pair;
        let Some(look) = handoff.next_look() else { return };
        self.ports[pair.sender].backlog += time;
        self.ports[pair.receiver].backlog += time;

        let look = look.max(now).max(self.path(pair).idle_from);
        let queue = self.queues.entry(pair).or_insert(Queue { requests: Vec::new(), next_look: Seconds::INFINITY });
        if let Err(place) = queue.requests.binary_search(&request) {
            queue.requests.insert(place, request);
        }
        if look < queue.next_look {
            queue.next_look = look;
            agenda.add(look, Event::Send { first_request: queue.requests[0], pair });
        }
    }

    fn send_one(&mut self, request: usize, now: Seconds, agenda: &mut Agenda) {
        let pair = self.pair(request);
        let path = self.path(pair);
        let handoff = self.handoff(request);
        let (idle_from, busy) = handoff.send(path.idle_from, now);
        if handoff.next_ready().is_none() {
            if let Some(prefilled) = handoff.prefill_end() {
                agenda.add(idle_from.max(prefilled).max(now) + path.latency, Event::Landed { request });
            }
            self.queues.entry(pair).and_modify(|queue| queue.requests.retain(|&other| other != request));
        }
        for worker in [pair.sender, pair.receiver] {
            let port = &mut self.ports[worker];
            port.idle_from = idle_from;
            port.backlog = (port.backlog - busy).max(0.0);
        }
    }

    fn look_again(&mut self, pair: Pair, now: Seconds, agenda: &mut Agenda) {
        let earliest = self.path(pair).idle_from.max(now);
        let Some(queue) = self.queues.get_mut(&pair) else { return };
        let Some(&first_request) = queue.requests.first() else { return drop(self.queues.remove(&pair)) };
        queue.next_look = Seconds::INFINITY;
        for look in queue.requests.iter().filter_map(|request| self.handoffs[request].next_look()) {
            queue.next_look = queue.next_look.min(look.max(earliest));
            if look <= earliest {
                break;
            }
        }
        agenda.add(queue.next_look, Event::Send { first_request, pair });
    }

    /// Two links in a row, which are as bad as the worse one in every way.
    fn path(&self, pair: Pair) -> Port {
        let sender = &self.ports[pair.sender];
        let receiver = &self.ports[pair.receiver];
        Port {
            rate: sender.rate.min(receiver.rate),
            latency: sender.latency.max(receiver.latency),
            idle_from: sender.idle_from.max(receiver.idle_from),
            backlog: sender.backlog.max(receiver.backlog),
        }
    }

    fn handoff(&mut self, request: usize) -> &mut Handoff {
        self.handoffs.get_mut(&request).expect("a hand-off is open until it lands")
    }
}
