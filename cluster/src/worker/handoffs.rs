//! A job's hand-off, on either side.

use std::time::Instant;

use kvfabric::{Error, HandoffId, Received, Report};
use kvfabric_scheduler::{Streams, WorkerId};

use super::{
    admission::Door,
    compute::Sequence,
    foreman::{Foreman, Input},
    job::State,
};
use crate::{
    Task,
    messages::{Blame, JobId, Layers, Part, Prefilled, Update},
};

impl Foreman {
    /// Makes the job run with this sequence, with a hand-off if it is a sender. It gives none if the job has failed.
    pub(super) fn open_handoff(&mut self, id: JobId, mut sequence: Sequence) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        if let Part::Send { to, .. } = job.part {
            let send = |peer: &kvfabric::Peer| peer.send(HandoffId(id.into()), &sequence.pages, job.handoff_deadline());
            let lost = || Error::Invalid("the link to the decode worker is down".into());
            match self.peers.get(to).ok_or_else(lost).and_then(send) {
                Ok(handoff) => sequence.handoff = Some(handoff),
                Err(error) => {
                    self.fail(id, error, Blame::Peer);
                    return None;
                }
            }
            self.routers.update(job, Update::Started);
        }
        job.state = State::Running(sequence);
        Some(())
    }

    pub(super) fn commit(&mut self, id: JobId, token: u32) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(mut sequence) = job.take_sequence(State::InStep) else { return };
        let (Some(handoff), inputs) = (sequence.handoff.take(), self.inputs.clone()) else { return };
        let landing = handoff.commit_with(token.to_le_bytes());
        job.prefilled.prefill = job.lap();
        job.publish(&mut sequence);
        let wait = async move { drop(inputs.send(Input::Sent(id, landing.await))) };
        job.state = State::Committed { _handoff: Task::spawn(wait) };
    }

    pub(super) fn sent(&mut self, id: JobId, outcome: Result<Report, Error>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match outcome {
            Ok(report) => {
                self.routers.update(job, Update::Layers(timeline(&job.layers, &report)));
                let prefilled = Prefilled { exposed: job.lap(), bytes: report.bytes, ..job.prefilled };
                self.end(id, Some(Update::Prefilled(prefilled)));
            }
            Err(error) => self.fail(id, error, Blame::Peer),
        }
    }

    pub(super) fn receive(&mut self, id: JobId, from: WorkerId, door: &mut Door<'_>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        // The sender has its end of the session, so ours is about to come, or the sender is about to fail.
        let Some(peer) = self.peers.get(from) else { return };
        let Some(Sequence { pages, .. }) = door.admit(job) else { return };
        let (arriving, inputs) =
            (peer.receive(HandoffId(id.into()), pages, job.handoff_deadline()), self.inputs.clone());
        job.arrival.reserve = job.lap();
        let wait = async move { drop(inputs.send(Input::Received(id, arriving.await))) };
        job.state = State::Receiving { _handoff: Task::spawn(wait) };
        self.reports.changed = true;
    }

    pub(super) fn received(&mut self, id: JobId, outcome: Result<Received, Error>) {
        let pace = self.pace();
        let streams =
            self.jobs.values().filter(|job| job.is_stream()).fold(Streams::default(), |all, job| job.joining(all));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Received { pages, note, .. } = match outcome {
            Ok(received) => received,
            Err(error) => return self.fail(id, error, Blame::Peer),
        };
        let token = note.try_into().map(u32::from_le_bytes).ok().filter(|&token| (token as usize) < self.config.vocab);
        let Some(token) = token.filter(|_| pages.tokens() == job.tokens.len()) else {
            return self.fail(
                id,
                "the hand-off came without its first token, or without some of its prompt",
                Blame::Peer,
            );
        };
        job.done = job.tokens.len();
        job.state = State::Arrived(Sequence { pages, sampler: job.sampler(), handoff: None }, token);
        job.lap();

        // The second token comes after the rest of this step and one more.
        let gap = self.underway.as_ref().map_or(0.0, |underway| {
            let rest = pace.cost.of(&underway.step) - underway.started.elapsed().as_secs_f64();
            rest + pace.decode_time(&job.joining(streams))
        });
        if gap <= pace.step_time(&job.joining(streams)) || job.spec.max_tokens == 1 {
            self.emit(id, token);
        }
    }
}

fn timeline(computed: &[(usize, Instant, Instant)], report: &Report) -> Layers {
    let sent =
        report.slices.iter().flat_map(|slice| slice.layers.clone().map(|layer| (layer, slice.sent, slice.landed)));
    let Some((_, start, _)) = computed.first().copied().or(sent.clone().next()) else { return Layers::default() };
    let ms = |moment: Instant| (moment - start).as_micros() as f64 / 1e3;
    let span = |(layer, from, until): (usize, Instant, Instant)| (layer as u16, ms(from), ms(until));
    Layers { compute: computed.iter().copied().map(span).collect(), transfer: sent.map(span).collect() }.shortened()
}
