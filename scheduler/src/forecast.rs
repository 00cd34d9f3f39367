//! A worker's future: its queue played forward once, so that a new job's fate costs only its own part of the play.

use crate::{
    Job, Load, Seconds, Streams, Task,
    playback::{Playback, Turn, as_worker_job},
    worker::Admission,
};

#[derive(Clone, Debug)]
pub(crate) struct Forecast {
    /// The prompts that wait or prefill, the first due first.
    queue: Vec<Job>,
    /// The worker before it has served any of them. It is not kept while there are none.
    before: Option<Playback>,
    /// And once it has served them all.
    after: Playback,
    /// The room that is left beside all its jobs, if no stream ever ends.
    admission: Admission,
    free: usize,
}

impl Forecast {
    /// The jobs have times on the clock of `reported`. `on_turn` hears of each that waits or prefills, in order.
    pub(crate) fn new(load: &Load, reported: Seconds, mut on_turn: impl FnMut(&Job, Turn)) -> Self {
        let mut after = Playback::new(load, reported);
        let mut admission = Admission::new(load.pace, Streams::default());
        let mut queue = Vec::new();
        let mut free = load.free;
        for job in &load.jobs {
            admission.count(&as_worker_job(job, 0));
            match job.task {
                Task::Receive { arrives } if !job.admitted => after.expect(job, arrives),
                Task::Receive { .. } => after.add_running(job),
                _ if !job.admitted || job.done < job.tokens => queue.push(*job),
                Task::Send { .. } => {
                    free += job.pages;
                    after.add_running(job);
                }
                Task::Whole => after.add_running(job),
            }
        }
        queue.sort_by(|a, b| a.due.total_cmp(&b.due));
        let before = (!queue.is_empty()).then(|| after.clone());
        for job in &queue {
            on_turn(job, after.serve(job));
        }
        Self { queue, before, after, admission, free }
    }

    /// Whether the job would be served after all the others.
    pub(crate) fn comes_last(&self, job: &Job) -> bool {
        self.queue.last().is_none_or(|last| last.due <= job.due)
    }

    /// Adds a job that [comes last](Self::comes_last), and came `now`. Gives its turn if it has a prompt to compute.
    pub(crate) fn push(&mut self, job: Job, now: Seconds) -> Option<Turn> {
        self.admission.count(&as_worker_job(&job, 0));
        if let Task::Receive { arrives } = job.task {
            self.before.iter_mut().chain([&mut self.after]).for_each(|playback| playback.expect(&job, arrives));
            return None;
        }
        self.after.play_until(now);
        self.before.get_or_insert_with(|| self.after.clone());
        self.queue.push(job);
        Some(self.after.serve(&job))
    }

    /// When a job that came `now` would prefill.
    pub(crate) fn turn(&self, job: &Job, now: Seconds) -> Turn {
        let mut playback = self.up_to(job);
        playback.play_until(now);
        playback.serve(job)
    }

    /// When a receiver could have its pages. It needs no compute, so it waits only if room is short.
    pub(crate) fn room(&self, job: &Job, now: Seconds) -> Seconds {
        let receiver = as_worker_job(job, 0);
        if self.admission.has_pages_for(&receiver, self.free) && self.admission.has_seat_for(&receiver) {
            return now;
        }
        // The prompts ahead of it claim room while they wait, and the receivers ahead of it from when they begin.
        let mut playback = self.up_to(job);
        let prompts_through = playback.time;
        playback.play_until_none_is_expected();
        let turn = playback.serve(job);
        now.max(if turn.admitted > turn.reached { turn.admitted } else { prompts_through })
    }

    /// When the whole queue is through.
    pub(crate) fn busy_until(&self) -> Seconds {
        self.after.time
    }

    /// The pages that no job holds or waits for.
    pub(crate) fn unclaimed(&self) -> usize {
        self.admission.unclaimed(self.free)
    }

    /// The share of its pool of `pages`, or of its largest batch if that is more, that its jobs hold or wait for.
    pub(crate) fn fullness(&self, pages: usize) -> f64 {
        self.admission.batch_fullness().max(1.0 - self.unclaimed() as f64 / pages as f64)
    }

    /// The worker once it has served the jobs that are due before this one.
    fn up_to(&self, job: &Job) -> Playback {
        let Some(before) = self.before.as_ref().filter(|_| !self.comes_last(job)) else { return self.after.clone() };
        let mut playback = before.clone();
        for ahead in self.queue.iter().take_while(|other| other.due <= job.due) {
            playback.serve(ahead);
        }
        playback
    }
}
