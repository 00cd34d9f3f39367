//! Gathers short runs of the caller's own memory into a buffer that the peer has mapped.
//!
//! `process_vm_readv` locks and walks the page tables for each run, which on 4 KiB pages takes as long as the copy. Two
//! plain copies are faster, for a transfer that is large enough to overlap them. Where the buffer is full, the peer reads the runs themselves.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;

use crate::{
    Capacity, Error, Gate, Lane, Port, Region, Sink, Slice, Source, Span, Tag,
    copy::copy_spans,
    copy_choice::Contest,
    memory_file::MemoryFile,
    per_process::PerProcess,
    room::{Holder, Room},
    workers::{Job, Workers},
};

/// Small enough that the peer copies one slice while the next is gathered.
const SLICE_BYTES: usize = 1 << 20;
const WINDOW_BYTES_A_THREAD: usize = 3 * SLICE_BYTES;
/// Below this, the wake-up of another thread costs more than gathering gains.
const LEAST_GATHERED: usize = 256 << 10;

/// Runs of this length are read nearly as fast as they could be gathered.
const LONG_RUN: usize = 32 << 10;
/// Room for all that a lane may have in flight, twice, since one lane gets half.
const BUFFER_BYTES: usize = 2 * (Slice::MAX_BYTES + 2 * SLICE_BYTES);

static CONTEST: Contest = Contest::new();
static OF_THE_PROCESS: PerProcess<(), Buffer> = PerProcess::new();

pub(super) struct Buffer {
    memory: MemoryFile,
    room: Mutex<Room>,
}

impl Buffer {
    pub(super) fn shared() -> Result<Arc<Self>, Error> {
        OF_THE_PROCESS.get_or_make((), || {
            Ok(Self { memory: MemoryFile::sparse(BUFFER_BYTES)?, room: Mutex::new(Room::new(0..BUFFER_BYTES, true)) })
        })
    }

    pub(super) fn region(&self) -> Region {
        self.memory.region()
    }

    /// The peer must have been shown this buffer, and `regions`.
    pub(super) fn around(self: Arc<Self>, lane: Box<dyn Lane>, regions: &[Region]) -> Result<Box<dyn Lane>, Error> {
        let mut capacity = lane.capacity();
        capacity.slice_bytes = SLICE_BYTES;
        capacity.min_window = capacity.streams * WINDOW_BYTES_A_THREAD;
        Ok(Box::new(Gathering {
            mapped: regions.iter().filter(|region| region.file.is_some()).map(|region| region.span).collect(),
            workers: Workers::shared(capacity.streams)?,
            description: lane.describe(),
            buffer: self,
            idle: Some(lane),
            started: None,
            capacity,
        }))
    }
}

struct Gathering {
    buffer: Arc<Buffer>,
    mapped: Vec<Span>,
    workers: Arc<Workers>,
    idle: Option<Box<dyn Lane>>,
    started: Option<Arc<Started>>,
    capacity: Capacity,
    description: String,
}

struct Started {
    lane: Box<dyn Lane>,
    port: Arc<GatherPort>,
    workers: Arc<Workers>,
}

struct GatherPort {
    owner: Arc<dyn Port>,
    buffer: Arc<Buffer>,
    holder: Holder,
    /// The regions that the peer reads as they are.
    mapped: Vec<Span>,
    gathered: Mutex<HashMap<Tag, Arc<Slot>>>,
    /// Whether the last slice was worth gathering. A lane may not look at the next one while it is being queued.
    pays: AtomicBool,
}

/// Dropping it frees the room.
struct Slot {
    buffer: Arc<Buffer>,
    holder: Holder,
    start: usize,
    len: usize,
}

struct Gather {
    lane: Weak<Started>,
    slice: Slice,
    deadline: Instant,
}

impl Lane for Gathering {
    fn start(&mut self, owner: Arc<dyn Port>) -> Result<(), Error> {
        let Some(mut lane) = self.idle.take() else { return Ok(()) };
        let port = Arc::new(GatherPort {
            owner,
            buffer: self.buffer.clone(),
            holder: Holder::new(),
            mapped: std::mem::take(&mut self.mapped),
            gathered: Mutex::default(),
            pays: AtomicBool::new(false),
        });
        lane.start(port.clone())?;
        self.started = Some(Arc::new(Started { lane, port, workers: self.workers.clone() }));
        Ok(())
    }

    fn send(&self, slice: Slice) {
        self.route(slice, Instant::now(), |lane| lane.send(slice));
    }

    fn queue(&self, slice: Slice, deadline: Instant) {
        self.route(slice, deadline, |lane| lane.queue(slice, deadline));
    }

    fn flush(&self) {
        self.started.iter().for_each(|started| started.lane.flush());
    }

    fn post(&self, message: &[u8]) -> bool {
        self.started.as_ref().is_some_and(|started| started.lane.post(message))
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn describe(&self) -> String {
        self.description.clone()
    }
}

impl Gathering {
    fn route(&self, slice: Slice, deadline: Instant, as_it_is: impl FnOnce(&dyn Lane)) {
        let Some(started) = &self.started else { return };
        if slice.len >= LEAST_GATHERED && started.port.pays.load(Relaxed) {
            self.workers.queue(Some(deadline), Arc::new(Gather { lane: Arc::downgrade(started), slice, deadline }));
        } else {
            as_it_is(&*started.lane);
        }
    }
}

impl Job for Gather {
    fn run(self: Arc<Self>) {
        let Some(started) = self.lane.upgrade() else { return };
        if let Some(source) = started.port.look_at(self.slice).filter(|_| started.port.pays.load(Relaxed)) {
            started.workers.before_bytes(source.is_large());
            started.port.gather(self.slice, &source);
        }
        started.lane.queue(self.slice, self.deadline);
        started.lane.flush();
    }
}

impl GatherPort {
    fn look_at(&self, slice: Slice) -> Option<Source> {
        let source = self.owner.source(slice)?;
        let is_mapped =
            |span: &Span| self.mapped.iter().any(|it| (it.address..it.address + it.len).contains(&span.address));
        let pays = |spans: &[Span]| {
            source.is_large() && slice.len < spans.len() * LONG_RUN && !spans.first().is_some_and(is_mapped)
        };
        self.pays.store(source.enter(pays)?, Relaxed);
        Some(source)
    }

    fn gather(&self, slice: Slice, source: &Source) {
        let Some(start) = self.buffer.room.lock().take(self.holder, slice.len) else { return };
        let slot = Slot { buffer: self.buffer.clone(), holder: self.holder, start, len: slice.len };
        // SAFETY: the gate is entered, and the slot is ours alone.
        let copy =
            |spans: &[Span]| CONTEST.run(slice.len, |stores| unsafe { copy_spans(spans, &[slot.span()], stores) });
        if source.enter(copy).is_some() {
            self.gathered.lock().insert(slice.tag, Arc::new(slot));
        }
    }
}

impl Port for GatherPort {
    fn source(&self, slice: Slice) -> Option<Source> {
        let Some(slot) = self.gathered.lock().get(&slice.tag).cloned() else { return self.look_at(slice) };
        // SAFETY: the slot lies in a region that the lane knows, and the gate's value keeps it from being used again.
        Some(unsafe { Source::new(vec![slot.span()], Gate::new(slot)) })
    }

    fn sink(&self, slice: Slice) -> Result<Sink, Error> {
        self.owner.sink(slice)
    }

    fn landed(&self, slice: Slice) -> bool {
        self.owner.landed(slice)
    }

    fn delivered(&self, slice: Slice, kept: bool) {
        self.gathered.lock().remove(&slice.tag);
        self.owner.delivered(slice, kept);
    }

    fn hear(&self, message: &[u8]) {
        self.owner.hear(message);
    }

    fn failed(&self, error: Error) {
        self.owner.failed(error);
    }
}

impl Slot {
    fn span(&self) -> Span {
        Span { address: self.buffer.memory.address() + self.start, len: self.len }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.buffer.room.lock().give_back(self.holder, self.start);
    }
}
