//! Shares between unlike ranks, under seeded orderings of every event.

use std::collections::HashSet;

use fastrand::Rng;

use super::*;

const ID: HandoffId = HandoffId(7);
const HEADS: usize = 4;
const TOKENS: usize = 9;

struct Rank {
    machine: Machine<(), ()>,
    layout: Layout,
    shape: Shape,
    replicas: usize,
    peers: Vec<PeerId>,
    key: Option<Key>,
    /// A sender's tokens so far. It commits when it has them all.
    written: usize,
    /// A receiver's (layer, head, token), by the model's numbers.
    cells: HashSet<[usize; 3]>,
    succeeded: Option<bool>,
}

enum Item {
    Message(Message),
    Slice(Slice),
    Answer(Slice, bool),
}

fn worker(random: &mut Rng) -> Vec<Rank> {
    let (tensor, stages) = (1 << random.usize(..4), random.usize(1..4));
    let rank = |(stage, rank): (usize, usize)| {
        let layers = stage * LAYERS / stages..(stage + 1) * LAYERS / stages;
        let layout = Layout::new(layers.len(), HEADS.div_ceil(tensor), 64, DType::F16).with_first_layer(layers.start);
        let (layout, replicas) = (layout.with_first_head(rank * HEADS / tensor), tensor.div_ceil(HEADS));
        let (peers, key, written, cells, succeeded) = Default::default();
        Rank { machine: Machine::new(), layout, shape: shape(layout), replicas, peers, key, written, cells, succeeded }
    };
    (0..stages).flat_map(|stage| (0..tensor).map(move |rank| (stage, rank))).map(rank).collect()
}

struct World {
    now: Instant,
    ranks: Vec<Rank>,
    senders: usize,
    pull: bool,
    /// From, to, and what is on its way, in order.
    wires: Vec<(usize, usize, VecDeque<Item>)>,
}

impl World {
    fn new(random: &mut Rng) -> Self {
        let (mut ranks, now, mut wires) = (worker(random), Instant::now(), Vec::new());
        let senders = ranks.len();
        let minor = random.u32(..2);
        ranks.extend(worker(random));
        for (a, b) in
            (0..senders).flat_map(|a| (senders..ranks.len()).flat_map(move |b| [(a, b), (b, a)])).collect::<Vec<_>>()
        {
            let Ok(terms) = Terms::new(([127, 0, 0, 1], 1).into(), minor, &ranks[a].shape, &ranks[b].shape) else {
                continue;
            };
            ranks[a].machine.add_peer(PeerId(b as u64), terms.into());
            ranks[a].machine.sends.add_rail(PeerId(b as u64), spec(0, gigabyte_lane(), false), now).unwrap();
            ranks[a].peers.push(PeerId(b as u64));
            wires.push((a, b, VecDeque::new()));
        }
        Self { now, ranks, senders, pull: random.bool(), wires }
    }

    fn act(&mut self, index: usize) {
        let (now, deadline, rank) = (self.now, self.now + Duration::from_secs(9), &mut self.ranks[index]);
        let spec = SendSpec { peer: None, id: ID, released: released(&rank.shape, 0, 0), deadline };
        let started = match rank.key {
            None if index >= self.senders => {
                let spec = ReceiveSpec { id: ID, asks: vec![Ask::up_to(2..TOKENS)], deadline, replicas: rank.replicas };
                rank.machine.receives.start(spec, &rank.peers, (), now)
            }
            None if self.pull => rank.machine.sends.start(spec, (), now),
            None => rank.machine.sends.scatter(spec, &rank.peers, (), now),
            Some(key) if index < self.senders && rank.written < TOKENS => {
                rank.written += 3;
                rank.machine.sends.extend(key, std::slice::from_ref(&(0..rank.written)), |()| Ok(())).unwrap();
                rank.machine.sends.release(key, rank.written % rank.layout.layers, usize::MAX, now);
                if rank.written == TOKENS {
                    rank.machine.sends.commit(key, vec![1], now);
                }
                return;
            }
            Some(_) => return,
        };
        rank.key = Some(started.unwrap());
    }

    fn carry(&mut self, wire: usize) {
        let (from, to, item) = (self.wires[wire].0, self.wires[wire].1, self.wires[wire].2.pop_front());
        let (peer, theirs, written) = (PeerId(from as u64), self.ranks[from].layout, self.ranks[from].written);
        let rank = &mut self.ranks[to];
        match item {
            Some(Item::Message(message)) => rank.machine.on_message(peer, message, self.now).unwrap(),
            Some(Item::Answer(slice, kept)) => rank.machine.sends.delivered(peer, 0, slice, kept, self.now),
            Some(Item::Slice(slice)) => {
                let label = Label::from_tag(&slice.tag);
                if rank.machine.receives.sink(peer, &label, slice.len).unwrap().is_some() {
                    assert!(rank.succeeded.is_none() && label.extent.steps.end <= written);
                    for (layer, token) in
                        label.extent.tracks.clone().flat_map(|l| label.extent.steps.clone().map(move |t| (l, t)))
                    {
                        for head in rank.layout.shared_heads(&theirs).unwrap() {
                            assert!(rank.cells.insert([theirs.first_layer + layer, head, token]), "a cell moved twice");
                        }
                    }
                }
                let kept = rank.machine.receives.landed(peer, &label);
                self.post(to, peer, Item::Answer(slice, kept));
            }
            None => {}
        }
    }

    fn post(&mut self, from: usize, to: PeerId, item: Item) {
        self.wires.iter_mut().find(|wire| (wire.0, wire.1 as u64) == (from, to.0)).unwrap().2.push_back(item);
    }

    fn collect(&mut self) {
        for index in 0..self.ranks.len() {
            let Rank { machine, succeeded, .. } = &mut self.ranks[index];
            let sends = machine.sends.ended.drain(..).map(|ended| ended.outcome.is_ok());
            for well in sends.chain(machine.receives.ended.drain(..).map(|ended| ended.outcome.is_ok())) {
                assert!(succeeded.replace(well).is_none(), "ended twice");
            }
            for action in Vec::from_iter(machine.take_actions()) {
                match action {
                    Action::Tell(peer, message) | Action::Commit(peer, message, _) => {
                        self.post(index, peer, Item::Message(message))
                    }
                    Action::Send(peer, _, slice, _) => self.post(index, peer, Item::Slice(slice)),
                    Action::DropRail(..) => unreachable!(),
                }
            }
        }
    }

    fn is_quiet(&self) -> bool {
        let (senders, wires) = (&self.ranks[..self.senders], &self.wires);
        self.ranks.iter().all(|rank| rank.key.is_some())
            && senders.iter().all(|rank| rank.written == TOKENS)
            && wires.iter().all(|wire| wire.2.is_empty())
    }
}

/// Returns the share of runs in which every rank succeeded. No deadline ever passes.
fn explore(cancels: bool) -> f64 {
    let run = |seed: &u64| {
        let mut random = Rng::with_seed(*seed);
        let mut world = World::new(&mut random);
        let cancel_at = random.usize(..60 * world.wires.len());
        for step in 0.. {
            let index = random.usize(..world.ranks.len());
            match (random.u8(..4), world.ranks[index].key) {
                (_, Some(key)) if cancels && step == cancel_at => {
                    world.ranks[index].machine.cancel(key, "no", world.now)
                }
                (0, _) => world.act(index),
                _ => world.carry(random.usize(..world.wires.len())),
            }
            world.collect();
            if world.is_quiet() {
                break;
            }
        }
        for (index, Rank { machine, layout, cells, succeeded, .. }) in world.ranks.iter().enumerate() {
            if succeeded.unwrap_or_else(|| panic!("rank {index} hangs with seed {seed}")) && index >= world.senders {
                assert_eq!(cells.len(), layout.layers * layout.heads * (TOKENS - 2), "seed {seed}");
            }
            assert!(machine.is_empty(true), "seed {seed} leaks");
        }
        world.ranks.iter().all(|rank| rank.succeeded == Some(true))
    };
    (0..1000).filter(run).count() as f64 / 1000.0
}

#[test]
fn between_any_two_workers_each_head_of_each_layer_lands_exactly_once() {
    assert_eq!(explore(false), 1.0);
}

#[test]
fn when_one_rank_gives_up_no_other_waits_for_a_deadline() {
    assert!((0.1..0.9).contains(&explore(true)), "the seeds no longer reach both outcomes");
}
