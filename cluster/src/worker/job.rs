//! One request on this worker: its tokens, its pages and its hand-off. When it runs is up to the worker's rules.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use kvfabric::{Error, HandoffId, Peer, Pool, Received, Report, Sending};
use kvfabric_command::failure::{Failure, Result};
use kvfabric_engine::{Config, Sampler};
use kvfabric_scheduler::{self as scheduler, Seconds, Slo, worker as rules};

use super::{
    compute::{LayerTime, Piece, Sequence},
    input::{Input, Inputs},
    routers::RouterId,
    store::{Prefix, Store},
};
use crate::{
    Task,
    messages::{Arrival, Assignment, JobId, Layers, Part, Prefilled, Spec},
};

/// Longer than any limit that a router allows, and short enough to add to any clock.
const LONGEST: Seconds = 1e6;

/// Where a job's pages are.
enum Custody {
    NoPages,
    AtRest(Sequence),
    /// With the compute thread.
    InStep {
        /// The job ends once they are back.
        is_cancelled: bool,
    },
    Receiving {
        _handoff: Task,
    },
    Committed {
        sequence: Sequence,
        _handoff: Task,
    },
}

pub(super) struct Job {
    pub(super) id: JobId,
    pub(super) router: RouterId,
    pub(super) part: Part,
    /// Its prompt has moved to `tokens`.
    pub(super) spec: Spec,
    /// The prompt, then the answer so far.
    pub(super) tokens: Vec<u32>,
    /// How many leading tokens have KV in its pages.
    pub(super) done: usize,
    /// Sampled or received, and not yet given.
    pub(super) next_token: Option<u32>,
    custody: Custody,
    /// What the store has of its prompt.
    pub(super) stored: Prefix,
    due: Instant,
    patience: Duration,
    /// When it entered its present stage.
    mark: Instant,
    pub(super) prefilled: Prefilled,
    pub(super) arrival: Arrival,
    /// When a sender computed each layer of each chunk.
    layers: Vec<LayerTime>,
}

impl Job {
    /// The job, and what the rules know of it. `now` is on their clock.
    pub(super) fn new(
        router: RouterId,
        assignment: Assignment,
        config: &Config,
        pool: &Pool,
        now: Seconds,
    ) -> Result<(Self, rules::Job)> {
        let Assignment { id, part, mut spec, age, patience, cached } = assignment;
        let tokens = std::mem::take(&mut spec.prompt);
        config.check_prompt(&tokens, spec.max_tokens)?;
        Sampler::new(spec.sampling())?;
        let longest = tokens.len() + if matches!(part, Part::Send { .. }) { 0 } else { spec.max_tokens };
        if spec.max_tokens == 0 || pool.layout().pages_for(longest) > pool.page_count() {
            return Err(Failure::input("the request asks for no token, or for more than the worker's pool holds"));
        }

        let task = match part {
            Part::Whole => scheduler::Task::Whole,
            Part::Send { to, bytes } => scheduler::Task::Send { to, bytes },
            Part::Receive { arrives_in, .. } => scheduler::Task::Receive { arrives: now + arrives_in },
        };
        let ttft = span(spec.slo.ttft);
        let slo = Slo::new(ttft.as_secs_f64(), spec.slo.inter_token);
        let mut ruled = rules::Job::new(id, task, slo, now - span(age).as_secs_f64(), tokens.len(), spec.max_tokens);
        ruled.done = cached.min(tokens.len() - 1);
        ruled.may_stop = !spec.ignore_eos;

        let came = Instant::now();
        let job = Self {
            id,
            router,
            part,
            spec,
            tokens,
            done: 0,
            next_token: None,
            custody: Custody::NoPages,
            stored: Prefix::default(),
            due: (came + ttft).checked_sub(span(age)).unwrap_or(came),
            patience: span(patience),
            mark: came,
            prefilled: Prefilled::default(),
            arrival: Arrival::default(),
            layers: Vec::new(),
        };
        Ok((job, ruled))
    }

    pub(super) fn holds_pages(&self) -> bool {
        !matches!(self.custody, Custody::NoPages)
    }

    /// Its sequence, unless that is with the compute thread or being received.
    pub(super) fn sequence(&mut self) -> Option<&mut Sequence> {
        match &mut self.custody {
            Custody::AtRest(sequence) | Custody::Committed { sequence, .. } => Some(sequence),
            _ => None,
        }
    }

    /// Takes so many pages, starting with what is cached, if there is room.
    pub(super) fn reserve(&mut self, pool: &Pool, pages: usize) -> Option<()> {
        // The last token is computed even if it is cached, for its logits.
        let prefix = &self.tokens[..self.tokens.len() - 1];
        let mut pages = pool.try_reserve_with_prefix(prefix, pages * pool.layout().block_tokens).ok()?;
        pages.truncate(self.tokens.len());
        self.done = pages.cached();
        self.custody = Custody::AtRest(Sequence { pages, sampler: self.sampler(), handoff: None });
        Some(())
    }

    /// Whether its pages hold, or could be made to hold, all its tokens.
    pub(super) fn grow(&mut self) -> bool {
        let tokens = self.tokens.len();
        self.sequence().is_some_and(|sequence| sequence.pages.grow(tokens).is_ok())
    }

    /// Offers its KV to the prefix cache.
    pub(super) fn publish(&mut self) {
        if let Custody::AtRest(sequence) | Custody::Committed { sequence, .. } = &mut self.custody {
            sequence.pages.publish(&self.tokens[..self.done]);
        }
    }

    /// Gives up its pages, and leaves what they hold to the prefix cache.
    pub(super) fn release(&mut self) {
        self.publish();
        self.stored.cancel_load();
        self.custody = Custody::NoPages;
    }

    /// Begins to load from the store what is worth that, and says which tokens those are.
    pub(super) fn start_load(&mut self, store: &mut Store) -> Range<usize> {
        let Custody::AtRest(sequence) = &mut self.custody else { return 0..0 };
        store.load(self.id, &mut self.stored, &mut sequence.pages)
    }

    /// Whether it has all its pages. Those that it lent to a load are taken back once that has ended.
    pub(super) fn reunite_pages(&mut self) -> bool {
        let Custody::AtRest(sequence) = &mut self.custody else { return false };
        self.stored.give_back(&mut sequence.pages)
    }

    /// Lends its sequence to the step that computes `count` tokens from `position` on.
    pub(super) fn lend(&mut self, position: usize, count: usize) -> Option<Piece> {
        let sequence = self.take_sequence(Custody::InStep { is_cancelled: false })?;
        let tokens = self.tokens[position..position + count].to_vec();
        Some(Piece { id: self.id, sequence, position, tokens, samples: position + count == self.tokens.len() })
    }

    /// Takes its sequence back with the step's result, and says whether the job is still wanted.
    pub(super) fn take_back(&mut self, piece: Piece, token: Option<u32>, layers: &[LayerTime]) -> bool {
        let is_cancelled = matches!(self.custody, Custody::InStep { is_cancelled: true });
        if piece.sequence.handoff.is_some() {
            self.layers.extend(layers);
        }
        self.done = piece.position + piece.tokens.len();
        self.next_token = token;
        self.custody = Custody::AtRest(piece.sequence);
        !is_cancelled
    }

    /// If the job is in a step, notes that it is not wanted after that, and says so.
    pub(super) fn cancel_after_step(&mut self) -> bool {
        let Custody::InStep { is_cancelled } = &mut self.custody else { return false };
        *is_cancelled = true;
        true
    }

    pub(super) fn handoff(&mut self) -> Option<&Sending> {
        self.sequence()?.handoff.as_ref()
    }

    pub(super) fn open_handoff(&mut self, receiver: &Peer) -> Result<(), Error> {
        let deadline = self.handoff_deadline();
        if let Custody::AtRest(sequence) = &mut self.custody {
            sequence.handoff = Some(receiver.send(HandoffId(self.id.into()), &sequence.pages, deadline)?);
        }
        Ok(())
    }

    /// Ends its hand-off, with the first token as the note. That of one which has failed says why.
    pub(super) fn commit(&mut self, inputs: &Inputs) {
        let Some(handoff) = self.sequence().and_then(|sequence| sequence.handoff.take()) else { return };
        let landing = handoff.commit_with(self.next_token.unwrap_or(0).to_le_bytes());
        self.prefilled.prefill = self.lap();
        self.publish();
        let Some(sequence) = self.take_sequence(Custody::NoPages) else { return };
        let id = self.id;
        let task = inputs.when_ready(landing, move |outcome| Input::Sent(id, outcome));
        self.custody = Custody::Committed { sequence, _handoff: task };
    }

    pub(super) fn receive(&mut self, sender: &Peer, inputs: &Inputs) {
        let Some(sequence) = self.take_sequence(Custody::NoPages) else { return };
        let arriving = sender.receive(HandoffId(self.id.into()), sequence.pages, self.handoff_deadline());
        self.arrival.reserve = self.lap();
        let id = self.id;
        let task = inputs.when_ready(arriving, move |outcome| Input::Received(id, outcome));
        self.custody = Custody::Receiving { _handoff: task };
    }

    /// Takes the pages and the first token that its hand-off brought.
    pub(super) fn accept(&mut self, received: Received, vocab: usize) -> Result<(), &'static str> {
        let Received { pages, note, .. } = received;
        let token = note.try_into().map(u32::from_le_bytes).ok();
        self.next_token = token.filter(|&token| (token as usize) < vocab);
        if self.next_token.is_none() || pages.tokens() != self.tokens.len() {
            return Err("the hand-off came without its first token, or without some of its prompt");
        }
        self.done = self.tokens.len();
        self.custody = Custody::AtRest(Sequence { pages, sampler: self.sampler(), handoff: None });
        self.lap();
        Ok(())
    }

    /// When a sender computed and sent each layer.
    pub(super) fn timeline(&self, report: &Report) -> Layers {
        let mut sent = Vec::new();
        for slice in &report.slices {
            sent.extend(slice.layers.clone().map(|layer| LayerTime { layer, start: slice.sent, end: slice.landed }));
        }
        let Some(first) = self.layers.first().or(sent.first()) else { return Layers::default() };
        let ms = |moment: Instant| (moment - first.start).as_micros() as f64 / 1e3;
        let span = |time: &LayerTime| (time.layer as u16, ms(time.start), ms(time.end));
        Layers { compute: self.layers.iter().map(span).collect(), transfer: sent.iter().map(span).collect() }
            .shortened()
    }

    /// Ends its present stage, and says how long that took.
    pub(super) fn lap(&mut self) -> Seconds {
        let now = Instant::now();
        (now - std::mem::replace(&mut self.mark, now)).as_secs_f64()
    }

    fn sampler(&self) -> Sampler {
        Sampler::new(self.spec.sampling()).expect("the job was checked when it came")
    }

    /// Lanes serve the earliest deadline first, so this keeps the order of the first tokens that are not yet late.
    fn handoff_deadline(&self) -> Instant {
        self.due.max(Instant::now()) + self.patience
    }

    /// Takes its sequence if it is at rest, and then leaves `next` in its place.
    fn take_sequence(&mut self, next: Custody) -> Option<Sequence> {
        match std::mem::replace(&mut self.custody, next) {
            Custody::AtRest(sequence) => Some(sequence),
            other => {
                self.custody = other;
                None
            }
        }
    }
}

fn span(seconds: Seconds) -> Duration {
    Duration::try_from_secs_f64(seconds.min(LONGEST)).unwrap_or_default()
}
