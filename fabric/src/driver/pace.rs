//! A lane slowed to a given rate, to stand in for a network.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::mpsc, task::JoinSet, time::Instant};

use crate::transport::{Capacity, Error, Lane, Port, Slice};

/// Timers tick once a millisecond, so shorter slices would gain nothing.
const SLICE_SECONDS: f64 = 2e-3;
/// Enough that the pace holds when a busy host wakes the pacer late.
const WINDOW_SECONDS: f64 = 16e-3;

struct Waiting {
    slice: Slice,
    deadline: std::time::Instant,
    came: Instant,
}

pub(super) struct Paced {
    /// Until the lane starts, when the task takes both over.
    idle: Option<(Box<dyn Lane>, mpsc::UnboundedReceiver<Waiting>)>,
    queue: mpsc::UnboundedSender<Waiting>,
    /// Bytes a second.
    rate: f64,
    saved: Arc<AtomicUsize>,
    capacity: Capacity,
    description: String,
    task: JoinSet<()>,
}

impl Paced {
    /// What is added to `saved` did not cross after all, and later slices get its time.
    pub(super) fn new(lane: Box<dyn Lane>, gbps: f64, saved: Arc<AtomicUsize>) -> Self {
        let (inner, rate) = (lane.capacity(), gbps * 1e9 / 8.0);
        let slice_bytes = inner.slice_bytes.min((rate * SLICE_SECONDS) as usize);
        let mut capacity = Capacity::new(1, slice_bytes, rate.min(inner.nominal_rate));
        capacity.min_window = ((rate * WINDOW_SECONDS) as usize).min(16 << 20);
        (capacity.distance, capacity.codes) = (inner.distance, inner.codes);
        let (description, (queue, queued)) =
            (format!("{}, paced to {gbps} Gb/s", lane.describe()), mpsc::unbounded_channel());
        Self { idle: Some((lane, queued)), queue, rate, saved, capacity, description, task: JoinSet::new() }
    }
}

impl Lane for Paced {
    fn start(&mut self, port: Arc<dyn Port>) -> Result<(), Error> {
        let (Some((mut lane, mut queued)), rate) = (self.idle.take(), self.rate) else { return Ok(()) };
        lane.start(port)?;
        let saved = self.saved.clone();
        self.task.spawn(async move {
            // A slice goes when its last byte would have crossed. Idle time earns no credit.
            let mut free = Instant::now();
            while let Some(Waiting { slice, deadline, came }) = queued.recv().await {
                let credit = Duration::from_secs_f64(saved.swap(0, Relaxed) as f64 / rate);
                free = free.checked_sub(credit).unwrap_or(came).max(came)
                    + Duration::from_secs_f64(slice.len as f64 / rate);
                tokio::time::sleep_until(free).await;
                lane.queue(slice, deadline);
                lane.flush();
            }
        });
        Ok(())
    }

    fn send(&self, slice: Slice) {
        self.queue(slice, std::time::Instant::now());
    }

    fn queue(&self, slice: Slice, deadline: std::time::Instant) {
        let _ = self.queue.send(Waiting { slice, deadline, came: Instant::now() });
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self) -> String {
        self.description.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fast lane on another NUMA node.
    struct Far;

    impl Lane for Far {
        fn start(&mut self, _: Arc<dyn Port>) -> Result<(), Error> {
            Ok(())
        }
        fn send(&self, _: Slice) {}
        fn capacity(&self) -> Capacity {
            let mut capacity = Capacity::new(4, 1 << 20, 1e10);
            capacity.distance = 2;
            capacity
        }
        fn describe(&self) -> String {
            "far".into()
        }
    }

    #[test]
    fn a_paced_lane_is_slower_but_no_nearer() {
        let capacity = Paced::new(Box::new(Far), 8.0, Arc::default()).capacity();
        assert_eq!((capacity.nominal_rate, capacity.distance), (1e9, 2));
    }
}
