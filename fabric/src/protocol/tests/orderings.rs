//! The promises, under seeded orderings of every event.
//!
//! The lane is the harshest that the trait allows: it serves slices in any order, and reads the sender's memory only
//! when a slice lands, by which time the pages may have a new owner.

use fastrand::Rng;

use super::*;

const HANDOFFS: u128 = 4;
/// The one rail that never fails.
const STANDBY: RailId = 1;

#[derive(Clone, Copy, PartialEq)]
enum Faults {
    None,
    /// Rails fail on either side, and new ones come up, on each side in its own time.
    Rails,
    /// Users cancel, reject and decline.
    Users,
    /// Deadlines pass and the session dies, too.
    All,
}

/// One hand-off's two users.
#[derive(Default)]
struct Users {
    offer: bool,
    sender_tokens: usize,
    asked: Range<usize>,
    sender_came: bool,
    receiver_came: bool,
    send: Option<Key>,
    receive: Option<Key>,
    /// Per layer, how many tokens the sender has written.
    written: [usize; LAYERS],
    /// Writes that its device has queued, oldest first.
    queued: VecDeque<(usize, usize)>,
    committed: bool,
    /// For each cell that has landed, whether it held this hand-off's KV.
    cells: HashMap<(usize, usize), bool>,
}

struct World {
    pair: Pair,
    random: Rng,
    users: Vec<Users>,
    /// Slices that the lane has taken from the sender, and then those whose answer is on its way.
    crossing: Vec<(RailId, Slice, u128)>,
    answers: Vec<(RailId, Slice, bool)>,
    capacity: Capacity,
    /// The last rail that each side has added, and those through which the receiver can no longer be written.
    newest: [RailId; 2],
    cleared: Vec<RailId>,
    /// Whether the sender and the receiver still have the session.
    alive: [bool; 2],
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut capacity = Capacity::new(random.usize(1..4), random.usize(1..40) * CELL, 1e6);
        capacity.min_window = random.usize(1..60) * CELL;
        let users = (0..HANDOFFS).map(|_| {
            let (cached, sender_tokens) = (random.usize(..12), random.usize(..24));
            let asked = cached..cached + random.usize(..16);
            let offer = random.bool();
            Users { offer, sender_tokens, asked, ..Users::default() }
        });
        let (mut pair, users) = (Pair::speaking(seed as u32 % 2, capacity), users.collect());
        pair.add_rail(STANDBY, capacity, true);
        pair.add_rail(STANDBY + 1, capacity, false);
        Self {
            pair,
            random,
            users,
            crossing: Vec::new(),
            answers: Vec::new(),
            capacity,
            newest: [STANDBY + 1; 2],
            cleared: Vec::new(),
            alive: [true; 2],
        }
    }

    fn sender_step(&mut self, id: u128) {
        let (pair, user, random) = (&mut self.pair, &mut self.users[id as usize], &mut self.random);
        if !std::mem::replace(&mut user.sender_came, true) && self.alive[0] {
            let (peer, tokens, cached) =
                ((!user.offer).then_some(PEER), user.sender_tokens, random.usize(..=user.sender_tokens));
            user.written = [cached; LAYERS];
            let spec = SendSpec {
                peer,
                id: HandoffId(id),
                released: released(&SHAPE, tokens, cached),
                deadline: pair.after(random.u64(1..9)),
            };
            user.send = pair.sender.sends.start(spec, id, pair.now).ok();
        } else if let Some((key, (layer, end))) =
            user.send.filter(|_| random.bool()).and_then(|key| Some((key, user.queued.pop_front()?)))
        {
            user.written[layer] = user.written[layer].max(end);
            pair.sender.sends.fulfil(key, layer, end, pair.now);
        } else if let Some(key) = user.send.filter(|_| !user.committed) {
            if random.u8(..8) == 0 {
                user.committed = true;
                pair.sender.sends.commit(key, vec![id as u8], pair.now);
            } else {
                let (layer, end) = (random.usize(..LAYERS), random.usize(..=user.sender_tokens + 1));
                if random.bool() {
                    user.queued.push_back((layer, end));
                    pair.sender.sends.promise(key);
                } else {
                    user.written[layer] = user.written[layer].max(end);
                    pair.sender.sends.release(key, layer, end, pair.now);
                }
            }
        }
        if user.committed && user.queued.is_empty() {
            user.written = [user.sender_tokens; LAYERS];
        }
    }

    fn receiver_step(&mut self, id: u128) {
        let user = &mut self.users[id as usize];
        if !std::mem::replace(&mut user.receiver_came, true) && self.alive[1] {
            user.receive = Some(self.pair.receive(id, user.asked.clone(), self.random.u64(1..9)).unwrap());
        }
    }

    fn user_fault(&mut self, id: u128) {
        let (pair, user) = (&mut self.pair, &mut self.users[id as usize]);
        match (self.random.bool(), user.send, user.receive) {
            (true, Some(key), _) => pair.sender.cancel(key, "no", pair.now),
            (false, _, Some(key)) => pair.receiver.cancel(key, "no", pair.now),
            (true, ..) if !std::mem::replace(&mut user.sender_came, true) => {
                pair.sender.sends.reject(PEER, HandoffId(id), "no", pair.now)
            }
            (false, ..) if !std::mem::replace(&mut user.receiver_came, true) => {
                pair.receiver.receives.decline(PEER, HandoffId(id), "no")
            }
            _ => {}
        }
    }

    fn lane_step(&mut self) {
        let (pair, random) = (&mut self.pair, &mut self.random);
        match random.u8(..3) {
            0 if !pair.lane.is_empty() => {
                let (rail, slice) = pair.lane.remove(random.usize(..pair.lane.len())).unwrap();
                match pair.sender.sends.source(PEER, rail, &Label::from_tag(&slice.tag)) {
                    Some((&id, _)) => self.crossing.push((rail, slice, id)),
                    None => self.answers.push((rail, slice, false)),
                }
            }
            1 if !self.crossing.is_empty() => {
                let (rail, slice, from) = self.crossing.swap_remove(random.usize(..self.crossing.len()));
                if self.cleared.contains(&rail) {
                    return;
                }
                let label = Label::from_tag(&slice.tag);
                if let Some((&to, _)) = pair.receiver.receives.sink(PEER, &label, slice.len).unwrap() {
                    assert!(!pair.received.contains_key(&to), "a late write");
                    for (layer, token) in
                        label.extent.tracks.clone().flat_map(|l| label.extent.steps.clone().map(move |t| (l, t)))
                    {
                        let held = !pair.sent.contains_key(&from) && token < self.users[from as usize].written[layer];
                        let earlier = self.users[to as usize].cells.insert((layer, token), held && from == to);
                        assert!(earlier.is_none() || !self.cleared.is_empty(), "a cell moved twice");
                    }
                }
                self.answers.push((rail, slice, pair.receiver.receives.landed(PEER, &label)));
            }
            2 if !self.answers.is_empty() => {
                let (rail, slice, kept) = self.answers.swap_remove(random.usize(..self.answers.len()));
                pair.sender.sends.delivered(PEER, rail, slice, kept, pair.now);
            }
            _ => {}
        }
    }

    /// Until a dropped lane lets go, its slices may still land.
    fn rail_step(&mut self, may_fail: bool) {
        let (side, pair) = (self.random.usize(..2), &mut self.pair);
        let machine = if side == 0 { &mut pair.sender } else { &mut pair.receiver };
        let rail = self.random.u32(..=self.newest[side]);
        match self.random.u8(..8) {
            0 if may_fail && rail != STANDBY => {
                machine.sends.rail_failed(PEER, rail, crate::transport::Error::Io("cut".into()), pair.now).unwrap();
            }
            // Rails are opened one at a time, by both sides.
            1 if self.newest[side] < self.newest[1 - side] + RailId::from(may_fail && rail == 0) => {
                self.newest[side] += 1;
                machine.sends.add_rail(PEER, spec(self.newest[side], self.capacity, false), pair.now).unwrap();
            }
            2 if !pair.dropped[side].is_empty() => {
                let rail = pair.dropped[side].remove(0);
                machine.sends.rail_cleared(PEER, rail);
                self.cleared.extend((side == 1).then_some(rail));
            }
            _ => {}
        }
    }

    fn step(&mut self, faults: Faults) {
        let (id, pair) = (self.random.u128(..HANDOFFS), &mut self.pair);
        pair.now += Duration::from_micros(self.random.u64(..300));
        match self.random.u16(..1000) {
            0..200 => self.sender_step(id),
            200..230 => self.receiver_step(id),
            230..330 => pair.to_sender.pop_front().map_or((), |m| pair.sender.on_message(PEER, m, pair.now).unwrap()),
            330..430 => {
                pair.to_receiver.pop_front().map_or((), |m| pair.receiver.on_message(PEER, m, pair.now).unwrap())
            }
            430..445 if matches!(faults, Faults::Users | Faults::All) => self.user_fault(id),
            445..460 if faults == Faults::All => {
                pair.now += Duration::from_secs(1);
                // Only one side looks at its clock: the other may be frozen.
                if self.random.bool() { &mut pair.sender } else { &mut pair.receiver }.expire(pair.now);
            }
            460..462 if faults == Faults::All => {
                let side = self.random.usize(..2);
                [&mut pair.sender, &mut pair.receiver][side].remove_peer(PEER, "it died", pair.now);
                self.alive[side] = false;
            }
            462..600 => self.rail_step(faults != Faults::None),
            _ => self.lane_step(),
        }
        self.pair.collect();
    }

    fn is_quiet(&self) -> bool {
        let Pair { to_sender, to_receiver, lane, .. } = &self.pair;
        let done = |user: &Users| {
            user.sender_came && user.receiver_came && (user.committed && user.queued.is_empty() || user.send.is_none())
        };
        to_sender.len() + to_receiver.len() + lane.len() + self.crossing.len() + self.answers.len() == 0
            && self.pair.dropped.iter().all(Vec::is_empty)
            && self.newest[0] == self.newest[1]
            && self.users.iter().all(done)
    }

    /// Returns how many receives succeeded.
    fn check_ends(&self) -> usize {
        for (id, user) in (0..).zip(&self.users) {
            assert_eq!(self.pair.sent.contains_key(&id), user.send.is_some(), "send {id} hangs");
            assert_eq!(self.pair.received.contains_key(&id), user.receive.is_some(), "receive {id} hangs");
            if let Some(Ok(Landing { report, note })) = self.pair.received.get(&id) {
                let tokens = user.asked.start..user.sender_tokens.clamp(user.asked.start, user.asked.end);
                let whole = (0..LAYERS).flat_map(|layer| tokens.clone().map(move |token| ((layer, token), true)));
                assert_eq!(user.cells, whole.collect(), "hand-off {id} was committed, but is not whole");
                assert_eq!(
                    (&report.tokens, report.bytes, &note[..]),
                    (&tokens, user.cells.len() * CELL, &[id as u8][..])
                );
                assert!(self.pair.sent[&id].is_ok());
            }
        }
        for machine in [&self.pair.sender, &self.pair.receiver] {
            assert!(machine.is_empty(self.alive == [true; 2]));
        }
        self.pair.received.values().filter(|outcome| outcome.is_ok()).count()
    }
}

/// Returns the share of hand-offs that succeeded.
fn explore(faults: Faults) -> f64 {
    // The three kinds of fault have 102,000 schedules together.
    let seeds = if faults == Faults::None { 3000 } else { 34_000 };
    let run = |seed| {
        let mut world = World::new(seed);
        while !world.is_quiet() {
            world.step(faults);
        }
        if faults == Faults::All {
            world.pair.now += Duration::from_secs(10);
            world.pair.sender.expire(world.pair.now);
            world.pair.receiver.expire(world.pair.now);
            world.pair.talk();
        }
        world.check_ends()
    };
    let whole =
        (0..seeds).map(|seed| std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed} fails")));
    whole.sum::<usize>() as f64 / (seeds as f64 * HANDOFFS as f64)
}

#[test]
fn without_faults_every_handoff_arrives_whole_in_any_ordering() {
    assert_eq!(explore(Faults::None), 1.0);
}

#[test]
fn rails_that_fail_and_come_back_lose_no_byte_and_fail_no_handoff() {
    assert_eq!(explore(Faults::Rails), 1.0);
}

#[test]
fn when_a_user_gives_up_the_other_hears_without_waiting_for_a_deadline() {
    assert!((0.1..0.9).contains(&explore(Faults::Users)), "the seeds no longer reach both outcomes");
}

#[test]
fn under_any_fault_a_handoff_ends_once_and_is_whole_or_an_error() {
    assert!((0.05..0.9).contains(&explore(Faults::All)), "the seeds no longer reach both outcomes");
}
