//! One queue for the ends of any number of hand-offs.

use std::{
    collections::{HashMap, VecDeque},
    fmt, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::{Error, HandoffId, transport};

/// Gives the results of hand-offs as they end, each with its id, to a caller that has no executor.
///
/// Its [descriptor](AsFd) is readable while a result may be waiting, for `poll` or `epoll`. Never read from it. Dropping
/// the queue drops what is in it, which cancels that.
///
/// ```
/// use kvfabric::{Completions, HandoffId};
///
/// let queue = Completions::new()?;
/// // Any future will do, such as `peer.receive(id, pages, deadline)`.
/// queue.add(HandoffId(7), async { "whole" });
/// assert_eq!(queue.next(std::time::Duration::from_secs(1)), Some((HandoffId(7), "whole")));
/// # Ok::<(), kvfabric::Error>(())
/// ```
pub struct Completions<T> {
    entries: Mutex<Entries<T>>,
    woken: Arc<Woken>,
}

struct Entries<T> {
    by_number: HashMap<u64, Arc<Entry<T>>>,
    last_number: u64,
}

struct Entry<T> {
    id: HandoffId,
    waker: Waker,
    /// None once it has given its result.
    future: Mutex<Option<Pin<Box<dyn Future<Output = T> + Send>>>>,
}

/// The entries to look at. The descriptor is readable exactly while there are any.
struct Woken {
    numbers: Mutex<VecDeque<u64>>,
    descriptor: OwnedFd,
}

struct EntryWaker {
    number: u64,
    woken: Arc<Woken>,
}

impl<T: Send + 'static> Completions<T> {
    /// An empty queue.
    pub fn new() -> Result<Self, Error> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let descriptor = descriptor.map_err(|error| transport::Error::from(io::Error::from(error)))?;
        let entries = Mutex::new(Entries { by_number: HashMap::new(), last_number: 0 });
        Ok(Self { entries, woken: Arc::new(Woken { numbers: Mutex::default(), descriptor }) })
    }

    /// `id` is only given back with the result, and need not be unique.
    pub fn add(&self, id: HandoffId, future: impl Future<Output = T> + Send + 'static) {
        let mut entries = self.entries.lock();
        entries.last_number += 1;
        let number = entries.last_number;
        let waker = Arc::new(EntryWaker { number, woken: self.woken.clone() }).into();
        let entry = Arc::new(Entry { id, waker, future: Mutex::new(Some(Box::pin(future))) });
        let mut future = entry.future.lock();
        entries.by_number.insert(number, entry.clone());
        drop(entries);
        if let Some(result) = poll_once(&mut future, &entry.waker) {
            *future = Some(Box::pin(async { result }));
            entry.waker.wake_by_ref();
        }
    }

    /// The next result, or none if there is none within `timeout`. Its cost does not grow with what is still under way.
    pub fn next(&self, timeout: Duration) -> Option<(HandoffId, T)> {
        let began = Instant::now();
        loop {
            if let Some(ended) = self.take_ended() {
                return Some(ended);
            }
            let left = timeout.checked_sub(began.elapsed())?;
            // It fails only if a signal interrupts it.
            let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], Timespec::try_from(left).ok().as_ref());
        }
    }

    fn take_ended(&self) -> Option<(HandoffId, T)> {
        loop {
            let number = self.woken.pop()?;
            let Some(entry) = self.entries.lock().by_number.get(&number).cloned() else { continue };
            let Some(result) = poll_once(&mut entry.future.lock(), &entry.waker) else { continue };
            self.entries.lock().by_number.remove(&number);
            return Some((entry.id, result));
        }
    }
}

fn poll_once<T>(slot: &mut Option<Pin<Box<dyn Future<Output = T> + Send>>>, waker: &Waker) -> Option<T> {
    let Poll::Ready(result) = slot.as_mut()?.as_mut().poll(&mut Context::from_waker(waker)) else { return None };
    *slot = None;
    Some(result)
}

impl Woken {
    fn pop(&self) -> Option<u64> {
        let mut numbers = self.numbers.lock();
        let number = numbers.pop_front()?;
        if numbers.is_empty() {
            // It fails only if the user has read it, against the rule.
            let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        }
        Some(number)
    }
}

impl Wake for EntryWaker {
    fn wake(self: Arc<Self>) {
        let mut numbers = self.woken.numbers.lock();
        if numbers.is_empty() {
            // The count is zero, so it cannot be full.
            let _ = rustix::io::write(&self.woken.descriptor, &1u64.to_ne_bytes());
        }
        numbers.push_back(self.number);
    }
}

impl<T> AsFd for Completions<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.woken.descriptor.as_fd()
    }
}

impl<T> fmt::Debug for Completions<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completions").field("under_way", &self.entries.lock().by_number.len()).finish()
    }
}
