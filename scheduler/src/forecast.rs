//! A worker's future: its queue played forward once, so that a new job's fate costs only its own part of the play.

use crate::{
    Job, Load, Seconds, Streams, Task,
    playback::{Playback, Turn, as_worker_job},
    worker::Admission,
};

#[derive(Clone, Debug)]
pub(crate) struct Forecast {
    /// The jobs that wait or prefill, the first due first.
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
        let mut running = Playback::new(load, reported);
        let mut queue = Vec::new();
        let mut seats = Streams::default();
        let mut free = load.free;
        for job in &load.jobs {
            if !job.admitted || (job.done < job.tokens && !matches!(job.task, Task::Receive { .. })) {
                queue.push(*job);
                continue;
            }
            running.add_running(job);
            match job.task {
                Task::Send { .. } => free += job.pages,
                _ => seats = seats.with(job.tokens, job.limit),
            }
        }
        queue.sort_by(|a, b| a.due.total_cmp(&b.due));

        let admission = Admission::new(load.pace, seats);
        let mut forecast = Self { queue: Vec::new(), before: None, after: running, admission, free };
        for job in &queue {
            on_turn(job, forecast.serve(job));
        }
        forecast.queue = queue;
        forecast
    }

    /// Whether the job would be served after all the others.
    pub(crate) fn comes_last(&self, job: &Job) -> bool {
        self.queue.last().is_none_or(|last| last.due <= job.due)
    }

    /// Adds a job that [comes last](Self::comes_last), and came `now`.
    pub(crate) fn push(&mut self, job: Job, now: Seconds) -> Turn {
        self.before.get_or_insert_with(|| self.after.clone());
        self.after.decode_until(now);
        self.queue.push(job);
        self.serve(&job)
    }

    /// When a job that came `now` would prefill.
    pub(crate) fn turn(&self, job: &Job, now: Seconds) -> Turn {
        let mut playback = self.up_to(job);
        playback.decode_until(now);
        playback.serve(job)
    }

    /// When a hand-off could have its pages. It needs no compute, so it waits only if room is short.
    pub(crate) fn room(&self, job: &Job, now: Seconds) -> Seconds {
        let job = Job { task: Task::Receive { arrives: now }, ..*job };
        let receiver = as_worker_job(&job, 0);
        if self.admission.has_pages_for(&receiver, self.free) && self.admission.has_seat_for(&receiver) {
            return now;
        }
        self.up_to(&job).serve(&job).admitted.max(now)
    }

    /// When the whole queue is through.
    pub(crate) fn busy_until(&self) -> Seconds {
        self.after.time
    }

    /// The pages that no job holds or waits for.
    pub(crate) fn unclaimed(&self) -> usize {
        self.admission.unclaimed(self.free)
    }

    fn serve(&mut self, job: &Job) -> Turn {
        self.before.get_or_insert_with(|| self.after.clone());
        self.admission.count(&as_worker_job(job, 0));
        self.after.serve(job)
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
