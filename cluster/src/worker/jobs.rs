//! The real driver of the worker's rules: it does with real pages, peers and routers what they decide.

use std::collections::HashMap;

use kvfabric::{Error, Pool, Report};
use kvfabric_engine::Config;
use kvfabric_scheduler::worker::{self as rules, Driver, Event, Reserved};

use super::{
    compute::Piece,
    input::Inputs,
    job::Job,
    peers::Peers,
    routers::{RouterId, Routers},
    store::Store,
};
use crate::messages::{Arrival, Blame, Finish, JobId, Part, Prefilled, Update};

/// A job that has left, of which the rules and its router have yet to hear.
pub(super) struct Ended {
    pub(super) id: JobId,
    pub(super) router: RouterId,
    pub(super) last_word: Option<Update>,
}

pub(super) struct Jobs {
    pub(super) table: HashMap<JobId, Job>,
    /// Of the step that is being formed.
    pub(super) pieces: Vec<Piece>,
    pub(super) ended: Vec<Ended>,
    pub(super) preemptions: u64,
    pub(super) routers: Routers,
    pub(super) peers: Peers,
    pub(super) store: Option<Store>,
    pub(super) pool: Pool,
    pub(super) config: Config,
    pub(super) inputs: Inputs,
}

impl Jobs {
    /// Removes a job, and leaves what it has computed to the cache, and to the store if it ended well.
    pub(super) fn end(&mut self, id: JobId, last_word: Option<Update>) {
        let Some(mut job) = self.table.remove(&id) else { return };
        job.publish();
        if let (Some(store), Some(Update::Prefilled(_) | Update::Done(_))) = (&self.store, &last_word) {
            let keys = store.keys(&job.tokens[..job.done]);
            if let Some(sequence) = job.sequence() {
                store.save(&keys, &sequence.pages);
            }
        }
        if let Part::Send { to, .. } = job.part {
            self.peers.touch(to);
        }
        self.ended.push(Ended { id, router: job.router, last_word });
    }

    pub(super) fn fail(&mut self, id: JobId, message: impl ToString, blame: Blame) {
        self.end(id, Some(Update::Failed { message: message.to_string(), blame }));
    }

    pub(super) fn cancel(&mut self, id: JobId) {
        if !self.table.get_mut(&id).is_some_and(Job::cancel_after_step) {
            self.end(id, None);
        }
    }

    pub(super) fn sent(&mut self, id: JobId, outcome: Result<Report, Error>) {
        let Some(job) = self.table.get_mut(&id) else { return };
        match outcome {
            Ok(report) => {
                self.routers.update(job, Update::Layers(job.timeline(&report)));
                let prefilled = Prefilled { exposed: job.lap(), bytes: report.bytes, ..job.prefilled };
                self.end(id, Some(Update::Prefilled(prefilled)));
            }
            Err(error) => self.fail(id, error, Blame::Peer),
        }
    }

    /// Adds a stream's next token to the step that is being formed.
    pub(super) fn add_stream(&mut self, stream: &rules::Job) {
        let Some(job) = self.table.get_mut(&stream.id) else { return };
        // The rules have seen to the page.
        job.grow();
        self.pieces.extend(job.lend(stream.done, 1));
    }

    /// Gives the router a job's next token, and ends the job if that token stops the answer.
    pub(super) fn give_token(&mut self, id: JobId) {
        let Some(job) = self.table.get_mut(&id) else { return };
        let Some(token) = job.next_token.take() else { return };
        self.routers.update(job, Update::Token(token));
        job.tokens.push(token);
        if !job.spec.ignore_eos && self.config.end_tokens.contains(&token) {
            self.end(id, Some(Update::Done(Finish::Stop)));
        }
    }

    /// Saves hold pages, which jobs need more.
    pub(super) fn cancel_saves_unless_free(&self, pages: usize) {
        if let Some(store) = &self.store
            && self.free_pages() < pages
        {
            store.cancel_saves();
        }
    }

    /// Adds `count` tokens of a prompt to the step. A sender opens its hand-off as soon as it has all its pages.
    fn add_chunk(&mut self, id: JobId, position: usize, count: usize) {
        let Some(job) = self.table.get_mut(&id) else { return };
        if job.reunite_pages()
            && let Part::Send { to, .. } = job.part
            && job.handoff().is_none()
        {
            let lost = || Error::Invalid("the link to the decode worker is down".into());
            if let Err(error) = self.peers.get(to).ok_or_else(lost).and_then(|peer| job.open_handoff(peer)) {
                return self.fail(id, error, Blame::Peer);
            }
            self.routers.update(job, Update::Started);
        }
        self.pieces.extend(job.lend(position, count));
    }
}

impl Driver for Jobs {
    fn free_pages(&self) -> usize {
        let usage = self.pool.usage();
        usage.total - usage.held
    }

    fn reserve(&mut self, ruled: &rules::Job) -> Option<Reserved> {
        let job = self.table.get_mut(&ruled.id)?;
        let sender = match job.part {
            // The sender has its end of the session, so ours is about to come, or the sender is about to fail.
            Part::Receive { from, .. } if ruled.receives() => Some(self.peers.get(from)?),
            _ => None,
        };
        if job.reserve(&self.pool, ruled.pages).is_none() {
            self.cancel_saves_unless_free(ruled.pages);
            return None;
        }
        let mut reserved = Reserved::new(job.done);
        match (sender, &mut self.store) {
            (Some(sender), _) => job.receive(sender, &self.inputs),
            (None, Some(store)) => reserved.loading = job.start_load(store),
            (None, None) => {}
        }
        Some(reserved)
    }

    fn grow(&mut self, ruled: &rules::Job) -> bool {
        self.table.get_mut(&ruled.id).is_some_and(Job::grow)
    }

    fn notice(&mut self, ruled: &rules::Job, event: Event) {
        let Some(job) = self.table.get_mut(&ruled.id) else { return };
        match event {
            Event::Refused => {
                if !ruled.receives() {
                    job.prefilled.queue += job.lap();
                }
                self.cancel_saves_unless_free(ruled.pages);
            }
            Event::Admitted if !ruled.receives() => {
                match ruled.was_refused && ruled.stays() {
                    true => job.prefilled.reserve += job.lap(),
                    false => job.prefilled.queue += job.lap(),
                }
                job.prefilled.cached = ruled.done;
            }
            Event::Chunk(count) => self.add_chunk(ruled.id, ruled.done, count),
            Event::Prefilled => job.commit(&self.inputs),
            Event::Token if ruled.produced == 1 => {
                let times = match ruled.receives() {
                    true => Update::Received(Arrival { held: job.lap(), ..job.arrival }),
                    false => Update::Prefilled(Prefilled { prefill: job.lap(), ..job.prefilled }),
                };
                self.routers.update(job, times);
                job.publish();
                self.give_token(ruled.id);
            }
            Event::Token => self.give_token(ruled.id),
            Event::Preempted => {
                job.release();
                self.preemptions += 1;
            }
            Event::Finished => self.end(ruled.id, Some(Update::Done(Finish::Length))),
            _ => {}
        }
    }
}
