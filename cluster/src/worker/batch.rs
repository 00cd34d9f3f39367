//! Continuous batching: what goes into the next step, and what comes out of it.

use std::time::Instant;

use kvfabric_command::failure::Result;
use kvfabric_scheduler::{Budget, Seconds, Step, Streams};

use super::{
    admission::Door,
    compute::{Piece, Sequence, Stepped},
    foreman::Foreman,
    job::{Job, State},
};
use crate::messages::{Arrival, Blame, Finish, JobId, Part, Prefilled, Update};

/// The step that the compute thread is taking.
pub(super) struct Underway {
    pub(super) started: Instant,
    pub(super) step: Step,
}

struct Batch {
    pieces: Vec<Piece>,
    step: Step,
    budget: Budget,
}

impl Foreman {
    /// Lets in the jobs that can start, and begins a step unless one is under way.
    pub(super) fn plan(&mut self) {
        let mut order = Vec::from_iter(self.jobs.values().map(|job| (job.due, job.id)));
        order.sort_unstable();
        let order = Vec::from_iter(order.into_iter().map(|(_, id)| id));
        let mut batch = self.underway.is_none().then(|| self.batch_streams(&order));

        let pool = self.fabric.pool().clone();
        let mut door = Door::new(&pool, self.pace(), self.jobs.values());
        for &id in &order {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let batch = batch.as_mut().filter(|batch| batch.budget.has_room(job.done));
            match (&job.state, job.part, batch) {
                (State::Waiting, Part::Receive { from, .. }, _) => self.receive(id, from, &mut door),
                (State::Waiting, _, Some(batch)) => self.start(id, &mut door, batch),
                (State::Waiting, _, None) => door.pass(job),
                (State::Running(_), _, Some(batch)) => batch.add_chunk(job),
                _ => {}
            }
        }
        if let Some(Batch { pieces, step, .. }) = batch.filter(|batch| !batch.pieces.is_empty()) {
            self.underway = Some(Underway { started: Instant::now(), step });
            self.reports.changed = true;
            let _ = self.batches.send(pieces);
        }
    }

    pub(super) fn stepped(&mut self, Stepped { pieces, tokens, took, layers }: Stepped) -> Result<()> {
        for piece in pieces.iter().filter(|piece| piece.sequence.handoff.is_some()) {
            self.jobs.entry(piece.id).and_modify(|job| job.layers.extend(&layers));
        }
        let step = self.underway.take().map(|underway| underway.step).unwrap_or_default();
        match tokens {
            Ok(tokens) => {
                self.fit.observe(&step, took);
                self.advance(pieces, tokens);
            }
            // The device or the system has failed, and would fail every later step.
            Err(error @ kvfabric_engine::Error::System(_)) => return Err(error.into()),
            Err(error) => pieces.iter().for_each(|piece| self.fail(piece.id, &error, Blame::Worker)),
        }
        let held = |job: &Job| if let State::Arrived(_, token) = job.state { Some((job.id, token)) } else { None };
        Vec::from_iter(self.jobs.values().filter_map(held)).into_iter().for_each(|(id, token)| self.emit(id, token));
        Ok(())
    }

    fn advance(&mut self, pieces: Vec<Piece>, tokens: Vec<Option<u32>>) {
        for (Piece { id, sequence, tokens, .. }, token) in pieces.into_iter().zip(tokens) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.done += tokens.len();
            let broken = sequence.handoff.as_ref().is_some_and(kvfabric::Sending::has_failed);
            job.state = State::Running(sequence);
            match token {
                _ if job.cancelled => self.end(id, None),
                Some(token) if job.stays() => self.emit(id, token),
                Some(token) => self.commit(id, token),
                // The commit says why.
                None if broken => self.commit(id, 0),
                None => {}
            }
        }
    }

    /// Gives the router a token of a job that is at rest, and ends the job if that was its last.
    pub(super) fn emit(&mut self, id: JobId, token: u32) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (Some(mut sequence), lap) = (job.take_sequence(State::InStep), job.lap()) else { return };
        let times = match (job.produced, job.part) {
            (0, Part::Whole) => Some(Update::Prefilled(Prefilled { prefill: lap, ..job.prefilled })),
            (0, _) => Some(Update::Received(Arrival { held: lap, ..job.arrival })),
            _ => None,
        };
        times.into_iter().chain([Update::Token(token)]).for_each(|update| self.routers.update(job, update));
        if job.produced == 0 {
            job.publish(&mut sequence);
        }
        job.tokens.push(token);
        (job.state, job.part, job.produced) = (State::Running(sequence), Part::Whole, job.produced + 1);

        let stops = !job.spec.ignore_eos && self.config.end_tokens.contains(&token);
        if stops || job.produced == job.spec.max_tokens {
            if stops {
                self.answers.observe(job.produced);
            }
            self.end(id, Some(Update::Done(if stops { Finish::Stop } else { Finish::Length })));
        }
    }

    /// A step with a token of every stream, and the room that their limits leave for prompts.
    fn batch_streams(&mut self, order: &[JobId]) -> Batch {
        for &id in order {
            while self.jobs.get_mut(&id).is_some_and(|job| !make_room(job)) {
                self.preempt(order);
            }
        }
        let (mut pieces, mut streams, mut waited) = (Vec::new(), Streams::default(), 0.0);
        for id in order {
            match self.jobs.get_mut(id) {
                Some(job) if job.is_stream() => {
                    (streams, waited) = (job.joining(streams), Seconds::max(waited, job.waited()));
                    pieces.extend(piece(job, 1));
                }
                Some(job) if matches!(job.part, Part::Receive { .. }) => {
                    streams = streams.expecting(job.spec.slo.inter_token);
                }
                _ => {}
            }
        }
        Batch { pieces, step: Step::decoding(&streams), budget: self.pace().budget(&streams, waited) }
    }

    /// The job that is due last gives up its pages, and later computes again whatever the cache has lost of them.
    fn preempt(&mut self, order: &[JobId]) {
        let may_yield = |job: &Job| job.stays() && matches!(job.state, State::Running(_));
        let victim = order.iter().rev().find(|id| self.jobs.get(id).is_some_and(may_yield));
        let Some(job) = victim.and_then(|id| self.jobs.get_mut(id)) else { return };
        job.take_sequence(State::Waiting).iter_mut().for_each(|sequence| job.publish(sequence));
        job.held = 0;
        self.preemptions += 1;
    }

    fn start(&mut self, id: JobId, door: &mut Door<'_>, batch: &mut Batch) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (admitted, lap) = (door.admit(job), job.lap());
        match job.refused && job.stays() {
            true => job.prefilled.reserve += lap,
            false => job.prefilled.queue += lap,
        }
        let Some(sequence) = admitted else { return job.refused = true };
        job.prefilled.cached = job.done;
        if self.open_handoff(id, sequence).is_some() {
            self.jobs.entry(id).and_modify(|job| batch.add_chunk(job));
        }
    }
}

impl Batch {
    fn add_chunk(&mut self, job: &mut Job) {
        let tokens = self.budget.take(job.done, job.left());
        self.step = self.step.with_chunk(job.done, tokens);
        self.pieces.extend(piece(job, tokens));
    }
}

/// Whether a stream has, or could take, the page for its next token. Any other job needs none.
fn make_room(job: &mut Job) -> bool {
    let State::Running(Sequence { pages, .. }) = &mut job.state else { return true };
    let grown = pages.grow(job.tokens.len()).is_ok();
    job.held = pages.ids().len();
    grown
}

fn piece(job: &mut Job, tokens: usize) -> Option<Piece> {
    let (sequence, samples) = (job.take_sequence(State::InStep)?, tokens == job.left());
    Some(Piece { id: job.id, sequence, position: job.done, tokens: job.tokens[job.done..][..tokens].to_vec(), samples })
}
