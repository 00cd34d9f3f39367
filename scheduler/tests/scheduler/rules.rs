//! A worker's rules, with a driver whose pool is a number.

use std::{collections::HashMap, ops::Range};

use fastrand::Rng;
use kvfabric_scheduler::{
    Slo, Task, WorkerId,
    worker::{Driver, Event, Job, JobId, Reserved, Worker},
};

use crate::cluster::{COST, PACE};

const BLOCK: usize = 16;
const SEND: Task = Task::Send { to: WorkerId(1), bytes: 0 };
const RECEIVE: Task = Task::Receive { arrives: 0.0 };

#[derive(Default)]
struct Pool {
    pages: usize,
    held: HashMap<JobId, usize>,
    /// What a store gives to the next job that is admitted.
    stored: Range<usize>,
    heard: Vec<(Job, Event)>,
}

impl Driver for Pool {
    fn free_pages(&self) -> usize {
        self.pages - self.held.values().sum::<usize>()
    }

    fn reserve(&mut self, job: &Job) -> Option<Reserved> {
        (job.pages <= self.free_pages()).then(|| {
            assert_eq!(self.held.insert(job.id, job.pages), None);
            let mut reserved = Reserved::new(0);
            reserved.loading = std::mem::take(&mut self.stored);
            reserved
        })
    }

    fn grow(&mut self, job: &Job) -> bool {
        let has_room = self.free_pages() > 0;
        if has_room {
            assert_eq!(self.held.insert(job.id, job.pages), Some(job.pages - 1));
        }
        has_room
    }

    fn notice(&mut self, job: &Job, event: Event) {
        if matches!(event, Event::Preempted | Event::Finished) {
            assert!(self.held.remove(&job.id).is_some());
        }
        self.heard.push((*job, event));
    }
}

struct Bench {
    worker: Worker,
    pool: Pool,
    now: f64,
}

impl Bench {
    fn new(pages: usize) -> Self {
        Self { worker: Worker::new(PACE, BLOCK), pool: Pool { pages, ..Pool::default() }, now: 0.0 }
    }

    /// Jobs are due in the order of their ids.
    fn add(&mut self, id: JobId, task: Task, prompt: usize, max_tokens: usize) {
        self.worker.add(Job::new(id, task, Slo::CHAT, id as f64, prompt, max_tokens));
    }

    /// Says whether there was a step to take.
    fn step(&mut self) -> bool {
        let Some(step) = self.worker.plan(self.now, &mut self.pool) else { return false };
        for stream in self.worker.streams() {
            assert!(stream.tokens <= BLOCK * self.pool.held[&stream.id], "a stream has no page for its token");
        }
        self.now += COST.of(&step);
        self.worker.end_step(self.now, &mut self.pool);
        true
    }

    fn jobs_told(&self, wanted: Event) -> Vec<JobId> {
        self.pool.heard.iter().filter(|(_, event)| *event == wanted).map(|(job, _)| job.id).collect()
    }

    fn chunks(&self) -> Vec<Range<usize>> {
        let chunk = |(job, event): &(Job, Event)| match event {
            Event::Chunk(tokens) => Some(job.done..job.done + tokens),
            _ => None,
        };
        self.pool.heard.iter().filter_map(chunk).collect()
    }
}

#[test]
fn a_small_job_does_not_take_the_pages_that_an_earlier_one_waits_for() {
    let mut bench = Bench::new(100);
    bench.add(0, Task::Whole, 800, 20);
    bench.add(1, Task::Whole, 1500, 2);
    bench.add(2, Task::Whole, 200, 2);
    while bench.step() {}
    assert_eq!(bench.jobs_told(Event::Admitted), [0, 1, 2]);
    assert_eq!(bench.jobs_told(Event::Refused), [1, 2]);
}

#[test]
fn a_receiver_takes_no_room_until_its_sender_starts() {
    let mut bench = Bench::new(100);
    bench.add(0, RECEIVE, 1500, 2);
    bench.add(1, Task::Whole, 1500, 2);
    while bench.step() {}
    bench.worker.begin(0);
    assert!(!bench.step());
    assert_eq!(bench.jobs_told(Event::Admitted), [1, 0]);
}

#[test]
fn a_receiver_shortens_steps_only_once_it_is_near() {
    let first_chunk = |arrives| {
        let mut bench = Bench::new(1000);
        bench.add(0, Task::Receive { arrives }, 100, 2);
        bench.add(1, Task::Whole, 2000, 2);
        bench.step();
        bench.chunks()[0].len()
    };
    assert!(first_chunk(0.05) < 300);
    assert_eq!(first_chunk(10.0), 2000);
}

#[test]
fn a_first_token_is_held_while_the_step_under_way_would_make_the_second_late() {
    let mut bench = Bench::new(1000);
    bench.add(1, Task::Whole, 2000, 2);
    let end = COST.of(&bench.worker.plan(0.0, &mut bench.pool).unwrap());
    for (id, arrives) in [(2, 0.01), (3, end - 0.01)] {
        bench.add(id, RECEIVE, 100, 2);
        bench.worker.begin(id);
        bench.worker.plan(arrives, &mut bench.pool);
        bench.worker.received(id, arrives, &mut bench.pool);
    }
    assert_eq!(bench.jobs_told(Event::Token), [3]);
    bench.worker.end_step(end, &mut bench.pool);
    assert_eq!(bench.jobs_told(Event::Token), [3, 2, 1]);
    assert!(bench.worker.streams().map(|stream| stream.produced).eq([1, 1, 1]));
}

#[test]
fn the_stream_that_is_due_last_yields_its_pages_and_then_finishes() {
    let mut bench = Bench::new(30);
    bench.add(0, Task::Whole, 100, 300);
    bench.add(1, Task::Whole, 100, 300);
    while bench.step() {}
    assert_eq!(bench.jobs_told(Event::Preempted), [1]);
    assert_eq!(bench.jobs_told(Event::Finished), [0, 1]);
}

#[test]
fn the_front_is_computed_while_the_back_loads_and_so_is_whatever_did_not_come() {
    for came_until in [160, 480, 800] {
        let mut bench = Bench::new(100);
        bench.pool.stored = 160..800;
        bench.add(0, SEND, 1000, 2);
        while bench.step() {}
        bench.worker.loaded(0, came_until);
        while bench.step() {}
        assert_eq!(bench.chunks(), [0..160, came_until..1000]);
        assert_eq!(bench.jobs_told(Event::Prefilled), [0]);
    }
}

#[test]
fn in_any_order_of_events_every_job_ends_and_every_page_returns() {
    for seed in 0..50 {
        let mut random = Rng::with_seed(seed);
        let mut bench = Bench::new(random.usize(60..200));
        let mut open = Vec::new();
        for id in 0..30 {
            let task = [Task::Whole, SEND, RECEIVE][random.usize(..3)];
            bench.add(id, task, random.usize(1..600), random.usize(1..300));
            open.push(id);
        }
        for _ in 0..50_000 {
            let Some(&id) = random.choice(&open) else { break };
            bench.step();
            bench.worker.begin(id);
            bench.worker.received(id, bench.now, &mut bench.pool);
            let mut gone = bench.jobs_told(Event::Prefilled);
            gone.extend((random.u8(..) == 0).then_some(id));
            for id in &gone {
                bench.worker.remove(*id);
                bench.pool.held.remove(id);
            }
            for (job, _) in bench.pool.heard.drain(..).filter(|(_, event)| *event == Event::Finished) {
                assert_eq!(job.produced, job.max_tokens);
                gone.push(job.id);
            }
            open.retain(|id| !gone.contains(id));
        }
        assert!(open.is_empty() && bench.pool.held.is_empty(), "seed {seed}: {open:?}");
        assert_eq!(bench.worker.load(bench.now, 0, 0, 1).jobs, []);
    }
}
