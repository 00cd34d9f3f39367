//! Two machines joined in memory, with time stepped by hand.

mod offers;
mod orderings;
mod rails;
mod ranks;
mod scheduling;
mod strictness;

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::LazyLock,
    time::{Duration, Instant},
};

use super::{
    Action, Ask, Key, Label, Landing, Machine, Message, Patience, PeerId, RailId, RailSpec, ReceiveSpec, Released,
    SendSpec, Shape, Terms,
};
use crate::{
    DType, Error, HandoffId, Layout, Pool, Report,
    pool::Borrowed,
    transport::{Capacity, Slice},
};

const PEER: PeerId = PeerId(0);
const LAYERS: usize = 4;
/// K and V of one token in one layer.
const CELL: usize = 4096;

static SHAPE: LazyLock<Shape> = LazyLock::new(|| shape(Layout::new(LAYERS, 2, 1024, DType::Fp8).with_block_tokens(4)));

fn shape(layout: Layout) -> Shape {
    let memory = Borrowed::from_buffers(vec![vec![0; layout.layers * layout.layer_bytes(1)]]);
    Shape::of(&Pool::wrap(layout, 1, memory).unwrap().into())
}

fn released(shape: &Shape, tokens: usize, cached: usize) -> Released {
    Released::new(shape.outline.clone(), Vec::from_iter(Some(0..tokens)), cached)
}

/// Each hand-off's value is its id.
struct Pair {
    now: Instant,
    sender: Machine<u128, u128>,
    receiver: Machine<u128, u128>,
    to_receiver: VecDeque<Message>,
    to_sender: VecDeque<Message>,
    lane: VecDeque<(RailId, Slice)>,
    /// Lanes that the sender, and the receiver, have dropped but that have not let go yet.
    dropped: [Vec<RailId>; 2],
    sent: HashMap<u128, Result<Report, Error>>,
    received: HashMap<u128, Result<Landing, Error>>,
}

impl Pair {
    fn new(capacity: Capacity) -> Self {
        Self::speaking(1, capacity)
    }

    fn speaking(minor: u32, capacity: Capacity) -> Self {
        let now = Instant::now();
        let terms = Terms::new(([127, 0, 0, 1], 1).into(), minor, &SHAPE, &SHAPE).unwrap();
        let [sender, receiver] = [(); 2].map(|()| {
            let mut machine = Machine::new();
            machine.add_peer(PEER, terms.clone().into());
            machine
        });
        let (to_receiver, to_sender, lane, dropped, sent, received) = Default::default();
        let mut pair = Self { now, sender, receiver, to_receiver, to_sender, lane, dropped, sent, received };
        pair.add_rail(0, capacity, false);
        pair
    }

    fn add_rail(&mut self, id: RailId, capacity: Capacity, standby: bool) {
        for machine in [&mut self.sender, &mut self.receiver] {
            machine.sends.add_rail(PEER, spec(id, capacity, standby), self.now).unwrap();
        }
    }

    fn after(&self, seconds: u64) -> Instant {
        self.now + Duration::from_secs(seconds)
    }

    fn send(&mut self, id: u128, tokens: usize, seconds: u64) -> Result<Key, Error> {
        let deadline = self.after(seconds);
        let spec = SendSpec { peer: Some(PEER), id: HandoffId(id), released: released(&SHAPE, tokens, 0), deadline };
        self.sender.sends.start(spec, id, self.now)
    }

    fn receive(&mut self, id: u128, tokens: Range<usize>, seconds: u64) -> Result<Key, Error> {
        let spec = ReceiveSpec {
            id: HandoffId(id),
            asks: vec![Ask::up_to(tokens)],
            deadline: self.after(seconds),
            replicas: 0,
        };
        self.receiver.receives.start(spec, &[PEER], id, self.now)
    }

    /// Moves what the machines ask for into the queues.
    fn collect(&mut self) {
        let sides = [(&mut self.sender, &mut self.to_receiver), (&mut self.receiver, &mut self.to_sender)];
        for ((machine, outbox), dropped) in sides.into_iter().zip(&mut self.dropped) {
            for action in machine.take_actions() {
                match action {
                    Action::Tell(_, message) | Action::Commit(_, message, _) => outbox.push_back(message),
                    Action::Send(_, rail, slice, _) => self.lane.push_back((rail, slice)),
                    Action::DropRail(_, rail, _) => dropped.push(rail),
                }
            }
            for ended in machine.sends.ended.drain(..) {
                assert!(self.sent.insert(ended.value, ended.outcome).is_none(), "ended twice");
            }
            for ended in machine.receives.ended.drain(..) {
                assert!(self.received.insert(ended.value, ended.outcome).is_none(), "ended twice");
            }
        }
    }

    /// Delivers every control message, and no slice.
    fn talk(&mut self) {
        self.collect();
        while !(self.to_sender.is_empty() && self.to_receiver.is_empty()) {
            self.to_sender.drain(..).for_each(|message| self.sender.on_message(PEER, message, self.now).unwrap());
            self.to_receiver.drain(..).for_each(|message| self.receiver.on_message(PEER, message, self.now).unwrap());
            self.collect();
        }
    }

    /// Carries the oldest slice at `rate` bytes a second.
    fn carry(&mut self, rate: f64) -> Option<Label> {
        self.talk();
        let (rail, slice) = self.lane.pop_front()?;
        let label = Label::from_tag(&slice.tag);
        self.now += Duration::from_secs_f64(slice.len as f64 / rate);
        self.receiver.receives.sink(PEER, &label, slice.len).unwrap();
        let kept = self.receiver.receives.landed(PEER, &label);
        self.sender.sends.delivered(PEER, rail, slice, kept, self.now);
        self.talk();
        Some(label)
    }

    fn carry_all(&mut self, rate: f64) -> Vec<Label> {
        std::iter::from_fn(|| self.carry(rate)).collect()
    }

    /// Starts both sides of a hand-off, with everything released.
    fn start(&mut self, id: u128, tokens: usize, seconds: u64) {
        self.receive(id, 0..tokens, seconds).unwrap();
        let key = self.send(id, tokens, seconds).unwrap();
        self.sender.sends.commit(key, Vec::new(), self.now);
        self.talk();
    }
}

fn gigabyte_lane() -> Capacity {
    Capacity::new(2, 1 << 20, 1e9)
}

fn spec(id: RailId, capacity: Capacity, standby: bool) -> RailSpec {
    RailSpec {
        id,
        name: id.to_string().into(),
        capacity,
        round_trip: Duration::from_micros(10),
        standby,
        switch: Default::default(),
    }
}
