//! One request's candidates, and the best of them without looking at every pair.

use crate::{
    Candidate, Job, Prediction, Request, Role, Route, Seconds, Streams, Task, WorkerId, burden, link::Path,
    member::Member, pages_to_reserve, playback::Turn,
};

/// A difference under this share of the request's TTFT limit is noise, and must not decide.
const INDIFFERENCE: f64 = 0.005;
/// In units of that. Near a tie a request is split, since that keeps prompts and streams out of each other's way. Next
/// it is deflected, since a stream on a prefill worker slows every prompt that comes during its life.
const SPLIT_MARGIN: f64 = 1.0;
const DEFLECT_MARGIN: f64 = 1.5;
const KEEP_MARGIN: f64 = 2.0;
/// A hand-off takes a decode worker's memory and none of its compute. So once that memory holds fewer than this many such
/// requests, it is kept for prompts that the worker can compute too, and near a tie a split comes last.
const SCARCE_BELOW: usize = 4;
const SCARCE_MARGIN: f64 = 1.5;
/// The most that a worker's number of jobs counts, so that streams spread out.
const SPREAD: f64 = 0.4;
const LAST_RESORT: Seconds = 1e5;

/// The sizes that all workers share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(crate) block_tokens: usize,
    pub(crate) token_bytes: usize,
}

/// A prefill worker as one end of a pair.
struct Sender<'a> {
    member: &'a Member,
    cached: usize,
    turn: Turn,
    /// What the prompt alone takes to compute.
    compute: Seconds,
    doubt: Seconds,
}

/// A decode worker as the other.
struct Receiver<'a> {
    member: &'a Member,
    slot: usize,
    terms: Terms,
    doubt: Seconds,
}

/// All that a pair's score takes from its receiver. Less is never worse.
#[derive(Clone, Copy)]
struct Terms {
    bytes: usize,
    room: Seconds,
    /// The share of its room that the request would take from others.
    contested: f64,
    bias: Seconds,
}

pub(crate) struct Search<'a> {
    request: &'a Request<'a>,
    geometry: Geometry,
    now: Seconds,
    unit: Seconds,
    /// Every worker that could serve the request alone.
    pub(crate) whole: Vec<Candidate>,
    senders: Vec<Sender<'a>>,
    receivers: Vec<Receiver<'a>>,
    /// Whether a worker was passed over for the size of its pool.
    pub(crate) too_large: bool,
    best_whole_score: Seconds,
    /// What a hand-off spares later requests, if the best other way is a stream on a prefill worker.
    relief: Seconds,
}

impl<'a> Search<'a> {
    pub(crate) fn new(request: &'a Request<'a>, geometry: Geometry, now: Seconds) -> Self {
        Self {
            request,
            geometry,
            now,
            unit: INDIFFERENCE * request.slo.ttft,
            whole: Vec::new(),
            senders: Vec::new(),
            receivers: Vec::new(),
            too_large: false,
            best_whole_score: Seconds::INFINITY,
            relief: 0.0,
        }
    }

    /// Takes in a worker that has `depth` of the prompt's blocks, and was last chosen `since` decisions ago.
    /// The stores have `stored` of them.
    pub(crate) fn add(&mut self, member: &'a Member, slot: usize, depth: usize, stored: usize, since: u64) {
        let Request { tokens, max_tokens, .. } = *self.request;
        let block_tokens = self.geometry.block_tokens;
        // The last token is always computed, for its logits.
        let in_tokens = |blocks: usize| blocks.min(tokens.saturating_sub(1) / block_tokens) * block_tokens;
        let compute_per_token = member.load.pace.cost.per_prompt_token;
        let spared = member.load.store.map_or(0, |store| store.spared(stored.saturating_sub(depth), compute_per_token));
        let cached = in_tokens(depth + spared);
        let pool_tokens = member.load.pages * block_tokens;
        let doubt = member.doubt(self.now) + if self.request.avoid == Some(member.id) { LAST_RESORT } else { 0.0 };
        if member.role == Role::Prefill && tokens <= pool_tokens {
            self.add_sender(member, cached, doubt);
        }
        if tokens.saturating_add(max_tokens) > pool_tokens {
            self.too_large = true;
            return;
        }

        let crowd = member.load.jobs.len() as f64 + 1.0 / (2.0 + since as f64);
        let bias = self.unit * SPREAD * crowd / (crowd + 8.0) + doubt;
        if member.role == Role::Decode {
            let terms = self.terms(member, in_tokens(depth), bias);
            self.receivers.push(Receiver { member, slot, terms, doubt });
        }
        if !self.request.needs_pair {
            self.add_whole(member, cached, bias);
        }
    }

    fn add_sender(&mut self, member: &'a Member, cached: usize, doubt: Seconds) {
        let job = self.job(member, Task::Send { to: WorkerId(0), bytes: 0 }, cached);
        let turn = member.forecast.turn(&job, self.now);
        let compute = member.load.pace.cost.of_chunk(job.done, job.tokens - job.done);
        self.senders.push(Sender { member, cached, turn, compute, doubt });
    }

    /// A receiver loads nothing from a store, so `cached` is what it holds itself.
    fn terms(&self, member: &Member, cached: usize, bias: Seconds) -> Terms {
        let Member { load, forecast, .. } = member;
        let job = self.job(member, Task::Receive { arrives: self.now }, cached);
        let is_scarce = forecast.unclaimed() < SCARCE_BELOW.saturating_mul(job.pages);
        let of_batch = load.pace.fullness(&Streams::default().with(job.tokens, job.limit));
        let of_pool = job.pages as f64 / load.pages as f64;
        Terms {
            bytes: (job.tokens - cached) * self.geometry.token_bytes,
            room: forecast.room(&job, self.now),
            contested: burden::contested(of_batch.max(of_pool), forecast.fullness(load.pages)),
            bias: bias + if is_scarce { SCARCE_MARGIN * self.unit } else { 0.0 },
        }
    }

    fn add_whole(&mut self, member: &Member, cached: usize, bias: Seconds) {
        let job = self.job(member, Task::Whole, cached);
        let Turn { reached, admitted, prefilled } = member.forecast.turn(&job, self.now);
        let predicted = Prediction {
            prefill_queue: reached - self.now,
            prefill: prefilled - admitted,
            reserve: admitted - reached,
            transfer: 0.0,
        };
        let (route, margin) = match member.role {
            Role::Prefill => (Route::Kept { prefill: member.id }, KEEP_MARGIN),
            Role::Decode => (Route::Deflected { decode: member.id }, DEFLECT_MARGIN),
        };
        let score = predicted.ttft() + margin * self.unit + bias;
        if score < self.best_whole_score {
            self.best_whole_score = score;
            self.relief = match member.role {
                Role::Prefill => burden::of_keeping(&member.load.pace, &job, &predicted, self.request.slo.ttft),
                Role::Decode => 0.0,
            };
        }
        self.whole.push(Candidate { route, predicted, cached, bytes: 0, score });
    }

    /// The request as a job of this worker, with times on the placer's clock.
    pub(crate) fn job(&self, member: &Member, task: Task, cached: usize) -> Job {
        let Request { tokens, max_tokens, may_stop, slo, .. } = *self.request;
        let more = if matches!(task, Task::Send { .. }) { 0 } else { max_tokens };
        let pages = pages_to_reserve(tokens, more, self.geometry.block_tokens);
        let output = member.load.answers.expect(1, more, may_stop);
        Job { done: cached, output, ..Job::new(task, self.request.due(), slo.inter_token, tokens, pages) }
    }

    /// None if the two have no link.
    fn pair(&self, sender: &Sender<'_>, receiver: &Receiver<'_>) -> Option<Candidate> {
        let (path, terms) = (sender.member.path(receiver.slot)?, receiver.terms);
        let Turn { admitted, prefilled, .. } = sender.turn;
        let reserve = (terms.room - prefilled).max(0.0);
        let predicted = Prediction {
            prefill_queue: admitted - self.now,
            prefill: prefilled - admitted,
            reserve,
            transfer: landed(sender, path, terms) - prefilled - reserve,
        };
        let route = Route::Split { prefill: sender.member.id, decode: receiver.member.id };
        let score = self.score(sender, path, terms);
        Some(Candidate { route, predicted, cached: sender.cached, bytes: terms.bytes, score })
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = Candidate> {
        self.senders.iter().flat_map(|sender| self.receivers.iter().filter_map(|receiver| self.pair(sender, receiver)))
    }

    /// The best of [`pairs`](Self::pairs). A sender's row ends once its best link could not beat the best so far with
    /// the best terms that are left, which for most senders is at once.
    pub(crate) fn best_pair(&mut self) -> Option<Candidate> {
        self.senders.sort_unstable_by(|a, b| a.turn.prefilled.total_cmp(&b.turn.prefilled));
        self.receivers.sort_unstable_by(|Receiver { terms: a, .. }, Receiver { terms: b, .. }| {
            a.bytes.cmp(&b.bytes).then(a.bias.total_cmp(&b.bias))
        });
        let mut best_left: Vec<_> = self.receivers.iter().map(|receiver| receiver.terms).collect();
        for index in (1..best_left.len()).rev() {
            let later = best_left[index];
            let terms = &mut best_left[index - 1];
            terms.room = terms.room.min(later.room);
            terms.contested = terms.contested.min(later.contested);
            terms.bias = terms.bias.min(later.bias);
        }

        let (mut best, mut least) = (None, Seconds::INFINITY);
        for sender in &self.senders {
            let Some(best_path) = &sender.member.best_path else { continue };
            for (receiver, &best_terms) in self.receivers.iter().zip(&best_left) {
                if self.score(sender, best_path, best_terms) >= least {
                    break;
                }
                let score = sender.member.path(receiver.slot).map(|path| self.score(sender, path, receiver.terms));
                if let Some(score) = score.filter(|&score| score < least) {
                    (best, least) = (Some((sender, receiver)), score);
                }
            }
        }
        best.and_then(|(sender, receiver)| self.pair(sender, receiver))
    }

    /// The sender whose queue ends first, and of the receivers that it reaches, the one with the fewest jobs. Silent
    /// workers come last, and equals take turns.
    pub(crate) fn least_loaded_pair(&mut self) -> Option<Candidate> {
        let now = self.now;
        let busy = |sender: &Sender<'_>| sender.member.forecast.busy_until().max(now) + sender.doubt;
        self.senders.sort_by(|a, b| busy(a).total_cmp(&busy(b)).then(a.member.last_chosen.cmp(&b.member.last_chosen)));
        self.receivers.sort_by_key(|to| (to.doubt > 0.0, to.member.load.jobs.len(), to.member.last_chosen));
        self.pairs().next()
    }

    /// The most candidates that there can be.
    pub(crate) fn size(&self) -> usize {
        self.senders.len() * self.receivers.len() + self.whole.len()
    }

    fn score(&self, sender: &Sender<'_>, path: &Path, terms: Terms) -> Seconds {
        let Turn { admitted, prefilled, .. } = sender.turn;
        let landed = landed(sender, path, terms);
        let ttft = landed.max(prefilled + SPLIT_MARGIN * self.unit) - self.now;
        let holding = burden::of_holding(terms.contested, prefilled - admitted, landed - prefilled);
        let relieves = burden::relieves(terms.bytes as f64 * path.per_byte, sender.compute);
        ttft + holding - if relieves { self.relief } else { 0.0 } + terms.bias + sender.doubt
    }
}

/// Layers leave from the start of prefill, once the receiver has room, and the commit follows the last of both.
fn landed(sender: &Sender<'_>, path: &Path, terms: Terms) -> Seconds {
    path.crossed(sender.turn.admitted.max(terms.room), terms.bytes).max(sender.turn.prefilled) + path.latency
}
