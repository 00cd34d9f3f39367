//! What the placer keeps of one worker: its last report, and what has been placed there since.

use std::collections::{HashMap, VecDeque};

use crate::{Job, Load, Role, Seconds, Task, WorkerId, forecast::Forecast, link::Path, playback::Turn};

/// A worker that has not acknowledged a job after this long may be dead, and counts as ever slower.
const ANSWER_WITHIN: Seconds = 0.2;
const SILENCE_COST: f64 = 100.0;

/// Each worker's place among the placer's members.
pub(crate) type Slots = HashMap<WorkerId, usize>;

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) id: WorkerId,
    pub(crate) role: Role,
    /// Its jobs have times on the placer's clock, and end with the unseen ones.
    pub(crate) load: Load,
    reported: Seconds,
    /// When each job was placed that the last report does not cover.
    unseen: VecDeque<Seconds>,
    placed: u64,
    /// The number of the last decision that chose it.
    pub(crate) last_chosen: u64,
    /// When it was last given a prompt to compute.
    pub(crate) last_prompt: Seconds,
    pub(crate) forecast: Forecast,
    /// By the receiver's slot.
    pub(crate) paths: Vec<Option<Path>>,
    /// No path is better than this in any way.
    pub(crate) best_path: Option<Path>,
}

impl Member {
    pub(crate) fn new(id: WorkerId, role: Role, mut load: Load, now: Seconds) -> Self {
        shift(&mut load, now);
        Self {
            id,
            role,
            forecast: Forecast::new(&load, now, |_, _| {}),
            load,
            reported: now,
            unseen: VecDeque::new(),
            placed: 0,
            last_chosen: 0,
            last_prompt: now,
            paths: Vec::new(),
            best_path: None,
        }
    }

    pub(crate) fn report(&mut self, mut load: Load, seen: u64, now: Seconds, slots: &Slots) {
        let unseen = (self.placed.saturating_sub(seen) as usize).min(self.unseen.len());
        self.unseen.drain(..self.unseen.len() - unseen);
        shift(&mut load, now);
        load.jobs.extend(&self.load.jobs[self.load.jobs.len() - unseen..]);
        self.load = load;
        self.reported = now;
        self.foresee(slots);
    }

    pub(crate) fn add(&mut self, job: Job, now: Seconds, slots: &Slots) {
        // An idle worker need not report, so its last report may be old and still true.
        if self.load.jobs.is_empty() {
            self.reported = now;
            self.load.step_age = 0.0;
        }
        self.load.jobs.push(job);
        self.unseen.push_back(now);
        self.placed += 1;
        if !matches!(job.task, Task::Receive { .. }) {
            self.last_prompt = now;
        }
        if !self.forecast.comes_last(&job) {
            self.foresee(slots);
        } else if let Some(turn) = self.forecast.push(job, now) {
            occupy_path(&mut self.paths, slots, &job, turn);
        }
    }

    /// Plays its queue forward, and its links with it.
    fn foresee(&mut self, slots: &Slots) {
        let paths = &mut self.paths;
        paths.iter_mut().flatten().for_each(|path| path.free = path.drained);
        self.forecast = Forecast::new(&self.load, self.reported, |job, turn| occupy_path(paths, slots, job, turn));
    }

    pub(crate) fn set_path(&mut self, slot: usize, path: Option<Path>) {
        self.paths.resize(self.paths.len().max(slot + 1), None);
        self.paths[slot] = path;
        self.best_path = self.paths.iter().flatten().copied().reduce(|best, path| Path {
            latency: best.latency.min(path.latency),
            per_byte: best.per_byte.min(path.per_byte),
            ..best
        });
        self.best_path.iter_mut().for_each(|best| best.free = Seconds::NEG_INFINITY);
    }

    pub(crate) fn path(&self, slot: usize) -> Option<&Path> {
        self.paths.get(slot)?.as_ref()
    }

    /// What its silence adds to every prediction.
    pub(crate) fn doubt(&self, now: Seconds) -> Seconds {
        self.unseen.front().map_or(0.0, |placed| SILENCE_COST * (now - placed - ANSWER_WITHIN).max(0.0))
    }
}

/// A sender's bytes follow those that are on its link already.
fn occupy_path(paths: &mut [Option<Path>], slots: &Slots, job: &Job, turn: Turn) {
    if let Task::Send { to, bytes } = job.task
        && let Some(Some(path)) = slots.get(&to).and_then(|&slot| paths.get_mut(slot))
    {
        path.free = path.crossed(turn.admitted, bytes);
    }
}

fn shift(load: &mut Load, now: Seconds) {
    for job in &mut load.jobs {
        job.due += now;
        if let Task::Receive { arrives } = &mut job.task {
            *arrives += now;
        }
    }
}
