//! When each layer's KV was written, for the timeline.

use std::{
    sync::mpsc,
    thread::{self, JoinHandle},
};

use kvfabric::{Device, cuda::Event};
use kvfabric_engine::Written;

use crate::clock::Stamp;

type Times = Vec<(usize, Stamp)>;
type Queue = mpsc::Sender<(usize, Event)>;

pub(super) struct LayerTimes {
    times: Times,
    /// A GPU writes a layer long after it was queued, so a thread waits for each.
    watcher: Option<(Queue, JoinHandle<Times>)>,
}

impl LayerTimes {
    pub(super) fn new(device: Device) -> Self {
        let watcher = (device != Device::Host).then(|| {
            let (queue, queued) = mpsc::channel();
            let passed = |(layer, event): (usize, Event)| event.wait().ok().map(|()| (layer, Stamp::now()));
            (queue, thread::spawn(move || queued.into_iter().map_while(passed).collect()))
        });
        Self { times: Vec::new(), watcher }
    }

    pub(super) fn note(&mut self, kv: Written) {
        match (kv.ready, &self.watcher) {
            (Some(event), Some((queue, _))) => drop(queue.send((kv.layer, event))),
            _ => self.times.push((kv.layer, Stamp::now())),
        }
    }

    pub(super) fn finish(mut self) -> Times {
        if let Some((queue, thread)) = self.watcher {
            drop(queue);
            self.times.extend(thread.join().unwrap_or_default());
        }
        self.times.sort_by_key(|&(_, time)| time);
        self.times
    }
}
