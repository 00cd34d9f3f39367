//! A router's view of the cluster, and its choice for each request.

use crate::{
    Candidate, Decision, Link, Load, Probe, Request, Role, Route, Seconds, Task, Trial, Unplaced, WorkerId,
    cache::CacheIndex,
    link::Path,
    member::{Member, Slots},
    search::{Geometry, Search},
    stores::StoredPrefixes,
    trial,
};

const MAX_EXPLAINED: usize = 64;
/// Nothing is measured again once no request has come for this long.
const IDLE_AFTER: Seconds = 60.0;

/// How requests are placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Wherever the first token is predicted soonest, with or without a hand-off, counting what that costs later requests.
    Adaptive,
    /// Always with a hand-off, from the least loaded prefill worker to the least loaded decode worker.
    Split,
    /// Never with a hand-off, on the worker of either role that is predicted soonest.
    Local,
}

/// Places requests. Every call that takes `now` wants the same clock, and ignores workers that it does not know.
#[derive(Clone, Debug)]
pub struct Placer {
    policy: Policy,
    geometry: Geometry,
    link_feedback: bool,
    members: Vec<Option<Member>>,
    slots: Slots,
    cache: CacheIndex,
    stored: StoredPrefixes,
    decisions: u64,
    /// The last decision or join.
    last_active: Seconds,
    /// The length of the last request's prompt.
    last_tokens: Option<usize>,
}

impl Placer {
    /// For workers with pages of `block_tokens` tokens, and `token_bytes` of KV for each token in all layers.
    pub fn new(policy: Policy, block_tokens: usize, token_bytes: usize) -> Self {
        Self {
            policy,
            geometry: Geometry { block_tokens: block_tokens.max(1), token_bytes: token_bytes.max(1) },
            link_feedback: true,
            members: Vec::new(),
            slots: Slots::new(),
            cache: CacheIndex::default(),
            stored: StoredPrefixes::default(),
            decisions: 0,
            last_active: Seconds::NEG_INFINITY,
            last_tokens: None,
        }
    }

    /// Without feedback every link that is up counts as free, which shows what the feedback is worth.
    #[must_use]
    pub fn with_link_feedback(self, link_feedback: bool) -> Self {
        Self { link_feedback, ..self }
    }

    /// Adds a worker, with no link and an empty cache.
    pub fn join(&mut self, id: WorkerId, role: Role, load: Load, now: Seconds) {
        self.leave(id);
        let slot = self.members.iter().position(Option::is_none).unwrap_or(self.members.len());
        self.members.resize_with(self.members.len().max(slot + 1), || None);
        self.members[slot] = Some(Member::new(id, role, load, now));
        self.slots.insert(id, slot);
        self.last_active = now;
    }

    /// Removes a worker, with its links and its cache.
    pub fn leave(&mut self, id: WorkerId) {
        let Some(slot) = self.slots.remove(&id) else { return };
        self.members[slot] = None;
        self.cache.forget(slot);
        let senders = self.members.iter_mut().flatten().filter(|member| member.path(slot).is_some());
        senders.for_each(|member| member.set_path(slot, None));
    }

    /// Replaces what is known of a worker's work. The report covers the first `seen` jobs that this placer gave it, and
    /// later ones still count on top.
    pub fn report(&mut self, id: WorkerId, load: Load, seen: u64, now: Seconds) {
        if let Some(member) = self.slots.get(&id).and_then(|&slot| self.members[slot].as_mut()) {
            member.report(load, seen, now, &self.slots);
        }
    }

    /// Sets a link's estimate, or says that it is down. A report of the sender's load should follow.
    pub fn link(&mut self, from: WorkerId, to: WorkerId, link: Option<Link>, now: Seconds) {
        let (Some(&from), Some(&to)) = (self.slots.get(&from), self.slots.get(&to)) else { return };
        let path = link.map(|link| Path::new(if self.link_feedback { link } else { Path::FREE }, now));
        self.members[from].iter_mut().for_each(|member| member.set_path(to, path));
    }

    /// Notes that a worker's prefix cache has gained or lost a block.
    pub fn cache(&mut self, id: WorkerId, block: u64, held: bool) {
        match self.slots.get(&id) {
            Some(&slot) if held => self.cache.insert(slot, block),
            Some(&slot) => self.cache.remove(slot, block),
            None => {}
        }
    }

    /// Chooses a route, and counts the request as one job of each of its workers. The caller must send them those jobs.
    pub fn place(&mut self, request: &Request<'_>, now: Seconds) -> Result<Decision, Unplaced> {
        let mut search = self.search(request, now);
        let decision = self.decide(&mut search)?;
        let Candidate { route, predicted, cached, bytes, .. } = decision.chosen;
        let (prefill, decode) = route.workers();
        let tasks = match route {
            Route::Split { .. } => {
                let arrives = now + predicted.ttft();
                vec![(prefill, Task::Send { to: decode, bytes }), (decode, Task::Receive { arrives })]
            }
            _ => vec![(decode, Task::Whole)],
        };
        let job =
            |(id, task)| Some((self.slots[&id], search.job(self.members[self.slots[&id]].as_ref()?, task, cached)));
        let jobs: Vec<_> = tasks.into_iter().filter_map(job).collect();

        (self.decisions, self.last_active, self.last_tokens) = (self.decisions + 1, now, Some(request.tokens));
        for (slot, job) in jobs {
            let Some(member) = &mut self.members[slot] else { continue };
            member.last_chosen = self.decisions;
            member.add(job, now, &self.slots);
            if let Some(store) = member.load.store {
                self.stored.add(request.blocks, store.tokens / self.geometry.block_tokens);
            }
        }
        Ok(decision)
    }

    /// Every way to serve a request, whatever the policy, and without placing it. It looks at every pair.
    pub fn candidates(&self, request: &Request<'_>, now: Seconds) -> Vec<Candidate> {
        let search = self.search(request, now);
        best_first(search.pairs().chain(search.whole.iter().copied()))
    }

    /// For each prefill worker, the link that most needs measuring, if one does. Call it a few times a second.
    ///
    /// Without probes, a link that was slow once would get no traffic, and so would never be found to have recovered.
    pub fn probes(&mut self, now: Seconds) -> Vec<Probe> {
        if !self.link_feedback || self.policy == Policy::Local || now - self.last_active > IDLE_AFTER {
            return Vec::new();
        }
        let open = |member: &Member| (!member.load.draining).then_some((member.id, member.load.pages));
        let open: Vec<_> = self.members.iter().map(|member| member.as_ref().and_then(open)).collect();
        let Geometry { block_tokens, token_bytes } = self.geometry;
        let probe = |(member, from): (&mut Option<Member>, &Option<(WorkerId, usize)>)| {
            let (from, sender_pages) = (*from)?;
            let paths = member.as_mut()?.paths.iter_mut().zip(&open).filter_map(|(path, to)| path.as_mut().zip(*to));
            let due = paths.filter(|(path, _)| path.probe_due() <= now);
            let (path, (to, pages)) = due.min_by(|(a, _), (b, _)| a.probe_due().total_cmp(&b.probe_due()))?;
            path.measured = now;
            let most = pages.min(sender_pages) * block_tokens / 8;
            Some(Probe { from, to, tokens: (path.probe_bytes() / token_bytes).min(most).max(1) })
        };
        self.members.iter_mut().zip(&open).filter_map(probe).collect()
    }

    /// The same for idle workers that look slow. Each counts as a job, which the caller must send.
    pub fn trials(&mut self, now: Seconds) -> Vec<Trial> {
        let Some(tokens) = self.last_tokens.filter(|_| now - self.last_active <= IDLE_AFTER) else { return Vec::new() };
        let may_prefill = |member: &Member| self.policy != Policy::Split || member.role == Role::Prefill;
        let rivals = self.members.iter().flatten().filter(|member| may_prefill(member));
        let fastest = rivals.map(|member| trial::prefill_time(member, tokens)).fold(Seconds::INFINITY, Seconds::min);
        let start = |member: &mut Member| {
            let job = trial::due(member, tokens, fastest, self.geometry.block_tokens, now)?;
            member.add(job, now, &self.slots);
            Some(Trial { worker: member.id, tokens: job.tokens })
        };
        self.members.iter_mut().flatten().filter(|member| may_prefill(member)).filter_map(start).collect()
    }

    fn search<'a>(&'a self, request: &'a Request<'a>, now: Seconds) -> Search<'a> {
        let mut search = Search::new(request, self.geometry, now);
        let depths = self.cache.depths(request.blocks, self.members.len());
        let stored = self.stored.depth(request.blocks);
        for (slot, member) in self.members.iter().enumerate() {
            if let Some(member) = member.as_ref().filter(|member| !member.load.draining) {
                search.add(member, slot, depths[slot], stored, self.decisions - member.last_chosen);
            }
        }
        search
    }

    fn decide(&self, search: &mut Search<'_>) -> Result<Decision, Unplaced> {
        let best_whole = |kept: bool| {
            let of_kind = search.whole.iter().filter(|whole| matches!(whole.route, Route::Kept { .. }) == kept);
            of_kind.min_by(|a, b| a.score.total_cmp(&b.score)).copied()
        };
        let whole = [best_whole(false), best_whole(true)];
        let pair = match self.policy {
            Policy::Adaptive => search.best_pair(),
            Policy::Split => search.least_loaded_pair(),
            Policy::Local => None,
        };
        let whole_allowed = whole.into_iter().flatten().filter(|_| self.policy != Policy::Split);
        let chosen = pair.into_iter().chain(whole_allowed).min_by(|a, b| a.score.total_cmp(&b.score));
        let chosen = chosen.ok_or(if search.too_large { Unplaced::TooLarge } else { Unplaced::NoWorker })?;
        let candidates = match search.size() {
            ..=MAX_EXPLAINED => best_first(search.pairs().chain(search.whole.iter().copied())),
            _ => best_first(pair.into_iter().chain(whole.into_iter().flatten())),
        };
        Ok(Decision { chosen, candidates })
    }
}

fn best_first(candidates: impl Iterator<Item = Candidate>) -> Vec<Candidate> {
    let mut candidates: Vec<_> = candidates.collect();
    candidates.sort_by(|a, b| a.score.total_cmp(&b.score));
    candidates
}
