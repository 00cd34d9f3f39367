//! Keeping the routers' view of this worker fresh: its load, its links and its cache.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use kvfabric_scheduler::{Load, Role};

use super::{
    jobs::Jobs,
    routers::{RouterId, Routers},
};
use crate::messages::{Event, Hello, Part, Status};

/// The least time between two reports, unless a job has ended.
const REPORT_EVERY: Duration = Duration::from_millis(10);
/// How often it looks for what changes with no word: pages that a cancelled hand-off lets go, and a lane's backlog.
const BUSY_LOOK: Duration = Duration::from_millis(50);
const IDLE_LOOK: Duration = Duration::from_millis(500);
const BLOCKS_PER_MESSAGE: usize = 16_384;

pub(super) struct Reports {
    role: Role,
    has_changed: bool,
    is_urgent: bool,
    /// Jobs' last words. They follow a report, so that a client's next request finds the router up to date.
    after: Vec<(RouterId, Event)>,
    last: Instant,
    last_held: usize,
    /// The prefix cache, as the routers know it.
    blocks: HashSet<u64>,
}

impl Reports {
    pub(super) fn new(role: Role) -> Self {
        Self {
            role,
            has_changed: false,
            is_urgent: false,
            after: Vec::new(),
            last: Instant::now(),
            last_held: 0,
            blocks: HashSet::new(),
        }
    }

    /// A report follows soon.
    pub(super) fn note_change(&mut self) {
        self.has_changed = true;
    }

    /// A report follows at once, and `then` after it.
    pub(super) fn urge(&mut self, then: Option<(RouterId, Event)>) {
        self.is_urgent = true;
        self.after.extend(then);
    }

    /// How long the event loop may sleep.
    pub(super) fn patience(&self, jobs: &Jobs) -> Duration {
        match self.has_changed {
            true => REPORT_EVERY.saturating_sub(self.last.elapsed()),
            false if jobs.table.is_empty() && self.last_held == 0 => IDLE_LOOK,
            false => BUSY_LOOK,
        }
    }

    pub(super) fn welcome(&mut self, id: RouterId, hello: &Hello, routers: &Routers) {
        routers.tell(id, Event::Hello(Box::new(hello.clone())));
        let blocks = Vec::from_iter(self.blocks.iter().map(|&block| (block, true)));
        for blocks in blocks.chunks(BLOCKS_PER_MESSAGE) {
            routers.tell(id, Event::Cache(blocks.to_vec()));
        }
        self.urge(None);
    }

    pub(super) fn is_due(&mut self, jobs: &Jobs) -> bool {
        let since = self.last.elapsed();
        self.has_changed |= jobs.pool.usage().held != self.last_held;
        self.has_changed |= !jobs.table.is_empty() && since >= BUSY_LOOK;
        self.is_urgent || (self.has_changed && since >= REPORT_EVERY)
    }

    pub(super) fn send(&mut self, load: Load, jobs: &mut Jobs) {
        self.has_changed = false;
        self.is_urgent = false;
        self.last = Instant::now();
        self.last_held = load.pages - load.free;
        self.send_cache_changes(jobs);
        self.send_links(jobs);
        let cached_pages = jobs.pool.usage().cached;
        let status = |seen| Status { load: load.clone(), seen, cached_pages, preemptions: jobs.preemptions };
        jobs.routers.tell_all(|seen| Event::Status(Box::new(status(seen))));
        for (router, event) in self.after.drain(..) {
            jobs.routers.tell(router, event);
        }
    }

    fn send_cache_changes(&mut self, jobs: &Jobs) {
        for changes in jobs.pool.cache_changes().chunks(BLOCKS_PER_MESSAGE) {
            for &(block, held) in changes {
                _ = if held { self.blocks.insert(block) } else { self.blocks.remove(&block) };
            }
            jobs.routers.tell_all(|_| Event::Cache(changes.to_vec()));
        }
    }

    /// Only the sender's estimate of a link counts.
    fn send_links(&self, jobs: &mut Jobs) {
        for job in jobs.table.values().filter(|job| job.holds_pages()) {
            if let Part::Send { to, .. } = job.part {
                jobs.peers.touch(to);
            }
        }
        for (to, link) in jobs.peers.take_estimates().into_iter().filter(|_| self.role == Role::Prefill) {
            jobs.routers.tell_all(|_| Event::Link(to, link.clone()));
        }
    }
}
