//! One lane's soak: keeps hand-offs going, strikes faults among them, and checks what is left.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde::Serialize;

use super::{
    census::Census,
    faults::{self, Fault, Kind},
    messages::{Event, Half, Order, Outcome, Setting},
    star::{HUB, Star},
};
use crate::{
    failure::{Failure, Result},
    output::size,
};

const AT_ONCE: usize = 24;
/// One hand-off in this many comes with the order to add a cache.
const CACHE_EVERY: u16 = 250;
/// A half that has not ended this many beats after it began is hung. Its deadline is three.
const HUNG: u32 = 100;

#[derive(Default, Serialize)]
pub struct Tally {
    lane: String,
    handoffs: usize,
    /// As the receivers saw them.
    outcomes: BTreeMap<Outcome, usize>,
    faults: BTreeMap<Kind, usize>,
    peers: usize,
    /// Those that were added, used and taken out again.
    caches: usize,
    /// The worker that lived through it all.
    before: Census,
    after: Census,
    seconds: f64,
}

impl Tally {
    pub fn to_text(&self) -> String {
        fn list(counts: &impl Serialize) -> String {
            let text = serde_json::to_string(counts).unwrap_or_default().replace(['{', '}', '"'], "");
            text.replace([':', '_'], " ").replace(',', ", ")
        }
        let held = |of: &Census| {
            let Census { pages, descriptors, threads, mappings, heap_bytes } = *of;
            format!(
                "{pages} pages, {descriptors} descriptors, {threads} threads, {mappings} mappings, {}",
                size(heap_bytes)
            )
        };
        let Self { lane, handoffs, outcomes, faults, peers, caches, before, after, seconds } = self;
        let [outcomes, faults, before, after] = [list(outcomes), list(faults), held(before), held(after)];
        format!(
            "{lane}: {handoffs} hand-offs with {peers} peers in {seconds:.0} s, while {caches} caches came and went\n  Ends    {outcomes}\n  Faults  {faults}\n  Before  {before}\n  After   {after}\n"
        )
    }
}

struct Round {
    star: Star,
    beat: Duration,
    random: Rng,
    last_id: u64,
    /// By hand-off and place: when the half began, and whether it sends.
    open: HashMap<(u64, usize), (Instant, bool)>,
    outcomes: BTreeMap<Outcome, usize>,
    caches: usize,
    counts: BTreeMap<usize, Census>,
}

#[derive(Clone, Copy)]
pub struct Counts {
    pub peers: usize,
    pub handoffs: usize,
    pub faults: usize,
}

pub(super) fn run(setting: &Setting, Counts { peers, handoffs, faults }: Counts, seed: u64) -> Result<Tally> {
    let mut round = Round {
        star: Star::start(setting, peers, seed)?,
        beat: setting.beat,
        random: Rng::with_seed(seed),
        last_id: 0,
        open: HashMap::new(),
        outcomes: BTreeMap::new(),
        caches: 0,
        counts: BTreeMap::new(),
    };
    let began = Instant::now();
    let before = round.settle()?;
    round.outcomes.clear();
    let faults = round.storm(handoffs, faults, Rng::with_seed(!seed))?;
    let outcomes = round.outcomes.clone();
    let give_up = Instant::now() + HUNG * setting.beat;
    loop {
        let after = round.settle()?;
        match (0..=peers).find(|&place| after[place].exceeds(&before[place])) {
            None => {
                return Ok(Tally {
                    lane: setting.lane.clone(),
                    handoffs,
                    outcomes,
                    faults,
                    peers,
                    caches: round.caches,
                    before: before[HUB],
                    after: after[HUB],
                    seconds: began.elapsed().as_secs_f64(),
                });
            }
            Some(place) if Instant::now() > give_up => {
                let (before, after) = (before[place], after[place]);
                return Err(Failure::runtime(format!("worker {place} leaks: it had {before:?}, and has {after:?}")));
            }
            Some(_) => {}
        }
    }
}

impl Round {
    fn storm(&mut self, handoffs: usize, faults: usize, mut random: Rng) -> Result<BTreeMap<Kind, usize>> {
        let (mut started, mut struck, mut kinds, mut fault) = (0, 0, BTreeMap::new(), None::<Fault>);
        let mut deck = faults::deck(random.fork());
        while started < handoffs || struck < faults || fault.is_some() || !self.open.is_empty() {
            // Each fault has its share of the hand-offs, and strikes in the middle of it.
            let due = if struck < faults { ((2 * struck + 1) * handoffs).div_ceil(2 * faults) } else { handoffs };
            if let Some(over) = fault.take_if(|fault| fault.ends <= Instant::now()) {
                over.heal(&self.star)?;
            } else if started < due + AT_ONCE && started < handoffs && self.open.len() < 2 * AT_ONCE {
                self.start_any()?;
                started += 1;
            } else if struck < faults
                && started >= due
                && fault.is_none()
                && let Some(kind) = deck.next()
            {
                let Fault { kind, place, .. } =
                    *fault.insert(Fault::strike(kind, &mut self.star, &mut random, self.beat)?);
                *kinds.entry(kind).or_default() += 1;
                struck += 1;
                let dead = self.open.keys().filter(|(_, at)| kind == Kind::Kill && *at == place);
                Vec::from_iter(dead.copied()).into_iter().for_each(|half| self.end(half, Outcome::Killed));
            } else {
                self.hear(fault.as_ref().map_or(Instant::now() + self.beat, |fault| fault.ends))?;
            }
        }
        Ok(kinds)
    }

    /// Mostly short prompts. One in ten is cancelled by a side, and one in thirty has next to no time.
    fn start_any(&mut self) -> Result<()> {
        let random = &mut self.random;
        let tokens = if random.u8(..30) == 0 { random.usize(1..=2000) } else { random.usize(1..=128) };
        let mut soon = |one_in: u8| (random.u8(..one_in) == 0).then(|| self.beat.mul_f64(random.f64() / 20.0));
        let limits = [(); 2].map(|()| (soon(60), soon(20)));
        let way = random.usize(..2 * self.star.peers());
        if random.u16(..CACHE_EVERY) == 0 {
            let place = if random.bool() { HUB } else { 1 + way / 2 };
            let order = Order::AddCache { lasts: self.beat.mul_f64(random.f64()), closes: random.bool() };
            self.star.order(place, &order)?;
        }
        self.start(way, tokens, limits)
    }

    /// Each peer has two ways, to the hub and from it. `limits` are each side's short deadline and its moment to cancel, if any.
    fn start(&mut self, way: usize, tokens: usize, limits: [(Option<Duration>, Option<Duration>); 2]) -> Result<()> {
        let peer = 1 + way / 2;
        let (from, to) = if way.is_multiple_of(2) { (peer, HUB) } else { (HUB, peer) };
        self.last_id += 1;
        for ((place, with), (within, cancel_after)) in [(from, to), (to, from)].into_iter().zip(limits) {
            let (id, sends, within) = (self.last_id, place == from, within.unwrap_or(3 * self.beat));
            self.open.insert((id, place), (Instant::now(), sends));
            self.star.order(place, &Order::Handoff(Half { id, sends, with, tokens, within, cancel_after }))?;
        }
        Ok(())
    }

    fn end(&mut self, half: (u64, usize), outcome: Outcome) {
        if let Some((_, false)) = self.open.remove(&half) {
            *self.outcomes.entry(outcome).or_default() += 1;
        }
    }

    fn hear(&mut self, until: Instant) -> Result<()> {
        match self.star.next(until)? {
            Some(Event::Ended { place, id, outcome }) => self.end((id, place), outcome),
            Some(Event::Counted { place, census }) => _ = self.counts.insert(place, census),
            Some(Event::CacheWent) => self.caches += 1,
            Some(Event::Listening) | None => {}
        }
        match self.open.iter().find(|(_, (began, _))| began.elapsed() > HUNG * self.beat) {
            Some(((id, place), _)) => Err(Failure::runtime(format!("hand-off {id} hangs in worker {place}"))),
            None => Ok(()),
        }
    }

    /// Waits until a hand-off arrives whole each way, and counts what the workers then hold.
    fn settle(&mut self) -> Result<Vec<Census>> {
        let peers = self.star.peers();
        let give_up = Instant::now() + HUNG * self.beat;
        let in_time = |what: &str| (Instant::now() < give_up).then_some(()).ok_or(Failure::runtime(what));
        self.outcomes.clear();
        while self.outcomes.get(&Outcome::Whole) != Some(&(2 * peers)) {
            in_time("the workers do not reach each other, though nothing is wrong; try `kvfabric doctor`")?;
            self.outcomes.clear();
            (0..2 * peers).try_for_each(|way| self.start(way, (1000 / peers).clamp(1, 500), Default::default()))?;
            while !self.open.is_empty() {
                self.hear(give_up)?;
            }
        }
        self.counts.clear();
        (0..=peers).try_for_each(|place| self.star.order(place, &Order::Count))?;
        while self.counts.len() <= peers {
            in_time("a worker hangs")?;
            self.hear(give_up)?;
        }
        Ok(self.counts.values().copied().collect())
    }
}
