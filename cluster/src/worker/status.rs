//! Keeping the routers' view of this worker fresh: its load, its links and its cache.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use kvfabric_scheduler::{self as scheduler, Load, Role, Seconds, Task};

use super::{
    foreman::Foreman,
    job::{Job, State},
    routers::{Router, RouterId},
};
use crate::messages::{Event, Part, Status};

/// The least time between two reports, unless a job has ended.
const REPORT_EVERY: Duration = Duration::from_millis(10);
/// How often it looks for what changes with no word: pages that a cancelled hand-off lets go, and a lane's backlog.
const BUSY_LOOK: Duration = Duration::from_millis(50);
const IDLE_LOOK: Duration = Duration::from_millis(500);
const BLOCKS_PER_MESSAGE: usize = 16_384;

pub(super) struct Reports {
    pub(super) changed: bool,
    urgent: bool,
    /// Jobs' last words. They follow a report, so that a client's next request finds the router up to date.
    after: Vec<(RouterId, Event)>,
    last: Instant,
    last_held: usize,
    /// The prefix cache, as the routers know it.
    blocks: HashSet<u64>,
}

impl Reports {
    pub(super) fn new() -> Self {
        let (after, blocks) = (Vec::new(), HashSet::new());
        Self { changed: false, urgent: false, after, last: Instant::now(), last_held: 0, blocks }
    }

    pub(super) fn urge(&mut self, then: Option<(RouterId, Event)>) {
        self.urgent = true;
        self.after.extend(then);
    }
}

impl Foreman {
    /// How long the loop may sleep.
    pub(super) fn patience(&self) -> Duration {
        match self.reports.changed {
            true => REPORT_EVERY.saturating_sub(self.reports.last.elapsed()),
            false if self.jobs.is_empty() && self.reports.last_held == 0 => IDLE_LOOK,
            false => BUSY_LOOK,
        }
    }

    pub(super) fn welcome(&mut self, id: RouterId, router: Router) {
        self.routers.add(id, router);
        self.routers.tell(id, Event::Hello(Box::new(self.hello.clone())));
        let blocks = Vec::from_iter(self.reports.blocks.iter().map(|&block| (block, true)));
        blocks.chunks(BLOCKS_PER_MESSAGE).for_each(|blocks| self.routers.tell(id, Event::Cache(blocks.to_vec())));
        self.reports.urge(None);
    }

    /// Reports, if that is due.
    pub(super) fn report(&mut self) {
        let (usage, since) = (self.fabric.pool().usage(), self.reports.last.elapsed());
        let reports = &mut self.reports;
        reports.changed |= usage.held != reports.last_held || !self.jobs.is_empty() && since >= BUSY_LOOK;
        if !(reports.urgent || reports.changed && since >= REPORT_EVERY) {
            return;
        }
        (reports.changed, reports.urgent, reports.last, reports.last_held) = (false, false, Instant::now(), usage.held);

        for changes in self.fabric.pool().cache_changes().chunks(BLOCKS_PER_MESSAGE) {
            for &(block, held) in changes {
                _ = if held { reports.blocks.insert(block) } else { reports.blocks.remove(&block) };
            }
            self.routers.tell_all(|_| Event::Cache(changes.to_vec()));
        }
        for job in self.jobs.values().filter(|job| job.held > 0) {
            if let Part::Send { to, .. } = job.part {
                self.peers.touch(to);
            }
        }
        for (to, link) in self.peers.take_estimates().into_iter().filter(|_| self.hello.role == Role::Prefill) {
            self.routers.tell_all(|_| Event::Link(to, link.clone()));
        }

        let mut load = Load::idle(self.pace(), usage.total);
        (load.free, load.answers, load.draining) = (usage.total - usage.held, self.answers, self.drain_by.is_some());
        load.step_age = self.underway.as_ref().map_or(0.0, |underway| underway.started.elapsed().as_secs_f64());
        load.jobs.extend(self.jobs.values().map(|job| self.describe(job)));
        let (cached_pages, preemptions) = (usage.cached, self.preemptions);
        self.routers
            .tell_all(|seen| Event::Status(Box::new(Status { load: load.clone(), seen, cached_pages, preemptions })));
        self.reports.after.drain(..).for_each(|(router, event)| self.routers.tell(router, event));
    }

    fn describe(&self, job: &Job) -> scheduler::Job {
        let (layout, now) = (self.fabric.pool().layout(), Instant::now());
        let from_now = |at: Instant| -> Seconds { (at - now).as_secs_f64() - (now - at).as_secs_f64() };
        let task = match job.part {
            Part::Send { to, bytes } if job.held > 0 => {
                Task::Send { to, bytes: bytes.min(job.left() * layout.token_bytes()) }
            }
            Part::Send { to, bytes } => Task::Send { to, bytes },
            Part::Receive { arrives_in, .. } if !matches!(job.state, State::Arrived(..)) => {
                Task::Receive { arrives: from_now(job.came) + arrives_in }
            }
            _ => Task::Whole,
        };
        let pages = if job.held > 0 { job.held } else { job.pages_needed(layout.block_tokens) };
        let mut seen = scheduler::Job::new(task, from_now(job.due), job.spec.slo.inter_token, job.tokens.len(), pages);
        (seen.done, seen.admitted) = (if job.is_stream() { job.tokens.len() } else { job.done }, job.held > 0);
        seen.output = self.answers.expect(job.produced.max(1), job.spec.max_tokens, !job.spec.ignore_eos);
        seen
    }
}
