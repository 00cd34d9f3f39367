//! The threads that move bytes for every peer of this process.
//!
//! They wait on all sockets at once, and take jobs from one queue, earliest deadline first. A job does a fraction of a
//! millisecond's work and never waits for a peer, so an urgent hand-off overtakes the others whichever peer it is from.

mod courtesy;
mod queue;
mod turn;

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    mem::MaybeUninit,
    num::NonZero,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use courtesy::Courtesy;
use parking_lot::Mutex;
pub(crate) use queue::{DeadlineQueue, Due};
use rustix::event::{
    EventfdFlags, Timespec,
    epoll::{self, EventData, EventFlags},
    eventfd,
};
pub(crate) use turn::Turn;

use crate::{Error, per_process::PerProcess};

/// More than this many saturate a socket's memory anyway.
const MOST_BY_DEFAULT: usize = 16;
/// The bell's name in events. A socket's is its descriptor.
const BELL: u64 = u64::MAX;
const READABLE: EventFlags = EventFlags::IN.union(EventFlags::ET);

static OF_THE_PROCESS: PerProcess<(), Workers> = PerProcess::new();

thread_local! {
    /// The pool that this thread serves. What it queues there needs no wake-up, since it looks at the queue next.
    static SERVING: Cell<*const Pool> = const { Cell::new(ptr::null()) };
}

pub(crate) trait Job: Send + Sync {
    fn run(self: Arc<Self>);
}

pub(crate) trait Watcher: Send + Sync {
    /// The socket has new bytes, or has ended. It only queues jobs.
    fn readable(self: Arc<Self>);
    fn writable(self: Arc<Self>);
}

/// The threads end when this is dropped.
pub(crate) struct Workers(Arc<Pool>);

struct Pool {
    name: &'static str,
    epoll: OwnedFd,
    bell: OwnedFd,
    state: Mutex<State>,
    watchers: Mutex<HashMap<u64, Arc<dyn Watcher>>>,
}

#[derive(Default)]
struct State {
    jobs: DeadlineQueue<Arc<dyn Job>>,
    /// Jobs that join the queue at a given time.
    timers: BTreeMap<Instant, Vec<Arc<dyn Job>>>,
    courtesy: Courtesy,
    threads: usize,
    asleep: usize,
    closed: bool,
}

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Spins until `result` gives one, and meanwhile does the jobs of the process's threads, which spares their wake-ups.
#[doc(hidden)]
pub fn work_until<T>(mut result: impl FnMut() -> Option<T>) -> T {
    let workers = OF_THE_PROCESS.get(&());
    let serving = SERVING.replace(workers.as_ref().map_or(ptr::null(), |workers| Arc::as_ptr(&workers.0)));
    let result = loop {
        if let Some(result) = result() {
            break result;
        }
        if !workers.as_ref().is_some_and(|workers| workers.0.step(false)) {
            thread::yield_now();
        }
    };
    SERVING.set(serving);
    workers.inspect(|workers| workers.share_queue());
    result
}

impl Workers {
    /// The process's own: one thread for each core, or `threads` if that is more.
    pub(crate) fn shared(threads: usize) -> Result<Arc<Self>, Error> {
        let workers = OF_THE_PROCESS.get_or_make((), || Self::new("kvfabric-io", cores().min(MOST_BY_DEFAULT)))?;
        workers.grow_to(threads)?;
        Ok(workers)
    }

    pub(crate) fn new(name: &'static str, threads: usize) -> Result<Self, Error> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::os)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(Error::os)?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), READABLE).map_err(Error::os)?;
        let workers = Self(Arc::new(Pool { name, epoll, bell, state: Mutex::default(), watchers: Mutex::default() }));
        workers.grow_to(threads)?;
        Ok(workers)
    }

    fn grow_to(&self, threads: usize) -> Result<(), Error> {
        let mut state = self.0.state.lock();
        while state.threads < threads {
            let pool = self.0.clone();
            thread::Builder::new().name(pool.name.into()).spawn(move || pool.serve())?;
            state.threads += 1;
        }
        Ok(())
    }

    pub(crate) fn queue(&self, due: Due, job: Arc<dyn Job>) {
        let mut state = self.0.state.lock();
        state.jobs.push(due, job);
        let must_wake = state.asleep > 0 && SERVING.get() != Arc::as_ptr(&self.0);
        drop(state);
        if must_wake {
            self.0.ring();
        }
    }

    /// Queues a job at a later time. Only a job may call it, in a pool of one thread.
    pub(crate) fn queue_at(&self, time: Instant, job: Arc<dyn Job>) {
        self.0.state.lock().timers.entry(time).or_default().push(job);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.0.state.lock().jobs.len() == 0
    }

    /// A job calls this before it moves some bytes of a transfer. `large` is [`Sink::is_large`](crate::Sink::is_large).
    pub(crate) fn before_bytes(&self, large: bool) {
        let began = Instant::now();
        if self.0.state.lock().courtesy.should_yield(large, began) {
            thread::yield_now();
            self.0.state.lock().courtesy.yielded(began, Instant::now());
        }
    }

    /// Wakes a thread for what a job has queued, before that job takes a long step.
    pub(crate) fn share_queue(&self) {
        self.may_go_on(None);
    }

    /// A job calls this before a long step. It returns false if the job should first make way for a more urgent one.
    pub(crate) fn may_go_on(&self, due: Due) -> bool {
        let state = self.0.state.lock();
        let Some(earliest) = state.jobs.earliest() else { return true };
        let can_wake = state.asleep > 0;
        drop(state);
        if can_wake {
            self.0.ring();
        }
        can_wake || due <= earliest
    }

    /// Keeps `watcher` until [`forget`](Self::forget), which must come before the socket is closed.
    pub(crate) fn watch(&self, socket: impl AsFd, watcher: Arc<dyn Watcher>) -> Result<(), Error> {
        let name = name_of(&socket);
        self.0.watchers.lock().insert(name, watcher);
        epoll::add(&self.0.epoll, socket, EventData::new_u64(name), READABLE).map_err(Error::os)
    }

    /// Turns the calls of [`Watcher::writable`] on or off. While they are on, each read by the peer wakes a thread.
    pub(crate) fn watch_for_room(&self, socket: impl AsFd, on: bool) -> Result<(), Error> {
        let flags = if on { READABLE | EventFlags::OUT } else { READABLE };
        epoll::modify(&self.0.epoll, &socket, EventData::new_u64(name_of(&socket)), flags).map_err(Error::os)
    }

    pub(crate) fn forget(&self, socket: impl AsFd) {
        // It fails only if the socket was never added.
        let _ = epoll::delete(&self.0.epoll, &socket);
        let watcher = self.0.watchers.lock().remove(&name_of(&socket));
        drop(watcher);
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.ring();
    }
}

impl Pool {
    fn serve(self: Arc<Self>) {
        SERVING.set(Arc::as_ptr(&self));
        while self.step(true) {}
        // A ring wakes one thread, so each passes the end on.
        self.ring();
    }

    /// Runs the most urgent job. Returns false if there is none, and the pool is closed or `may_sleep` is not set.
    fn step(&self, may_sleep: bool) -> bool {
        let mut state = self.state.lock();
        let next_timer = state.fire_timers();
        let sleeps = may_sleep && state.jobs.len() == 0;
        if sleeps && state.closed {
            return false;
        }
        state.asleep += usize::from(sleeps);
        drop(state);
        self.look_at_sockets(if sleeps { next_timer } else { Some(Duration::ZERO) });

        let mut state = self.state.lock();
        state.asleep -= usize::from(sleeps);
        let Some((_, job)) = state.jobs.pop() else { return may_sleep };
        let needs_help = state.jobs.len() > 0 && state.asleep > 0;
        drop(state);
        if needs_help {
            self.ring();
        }
        // A port that panics stalls its own lane, and must not take every other peer's thread with it.
        let _ = catch_unwind(AssertUnwindSafe(|| job.run()));
        true
    }

    fn look_at_sockets(&self, timeout: Option<Duration>) {
        let mut room = [MaybeUninit::uninit(); 64];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // It fails only if a signal interrupts it.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, timeout.as_ref()) else { return };
        for &mut epoll::Event { flags, data } in events {
            let Some(watcher) = self.watchers.lock().get(&data.u64()).cloned() else { continue };
            if flags.contains(EventFlags::OUT) {
                watcher.clone().writable();
            }
            if flags != EventFlags::OUT {
                watcher.readable();
            }
        }
    }

    fn ring(&self) {
        // Each write is an event of its own, so the count need never be read. It cannot overflow in a lifetime.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

impl State {
    /// Gives the time until the next.
    fn fire_timers(&mut self) -> Option<Duration> {
        loop {
            let timer = self.timers.first_entry()?;
            match timer.key().checked_duration_since(Instant::now()) {
                Some(wait) => return Some(wait),
                None => timer.remove().into_iter().for_each(|job| self.jobs.push(None, job)),
            }
        }
    }
}

fn name_of(socket: &impl AsFd) -> u64 {
    socket.as_fd().as_raw_fd() as u64
}
