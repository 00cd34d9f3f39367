//! One socket of a lane, and the jobs that read it, write it, and copy what it offers.

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Wake, Waker},
    time::Instant,
};

use parking_lot::Mutex;

use super::{
    Shared, Socket,
    reader::{Event, Reader},
    record::{self, Dialect},
    references::Pull,
    writer::Writer,
};
use crate::{
    Error, Payload, Slice, frame,
    workers::{DeadlineQueue, Due, Job, Turn, Watcher},
};

/// The brief steps in one turn. A step that moves a slice's bytes is a turn by itself.
const STEPS: usize = 32;
/// No more is read while this many slices wait to be copied, which bounds the memory that their spans take.
const MOST_PULLS: usize = 64;
/// A peer that leaves this much of its answers unread is broken.
const MOST_RECORD_BYTES: usize = 16 << 20;

pub(super) struct Connection {
    lane: Arc<Shared>,
    socket: Socket,
    dialect: Dialect,
    /// None once the socket has ended.
    reader: Mutex<Option<Reader>>,
    read_turn: Turn,
    /// Asks for a turn to read.
    waker: Waker,
    writer: Mutex<Writer>,
    write_turn: Turn,
    waits_for_room: AtomicBool,
    outbox: Mutex<Outbox>,
    /// Bytes queued or unanswered.
    load: AtomicUsize,
    pulls: Mutex<Pulls>,
}

#[derive(Default)]
struct Outbox {
    /// Answers and messages, which go before the next frame.
    records: Vec<u8>,
    slices: DeadlineQueue<Slice>,
    /// Oldest first.
    unanswered: VecDeque<Slice>,
}

#[derive(Default)]
struct Pulls {
    waiting: DeadlineQueue<Pull>,
    running: usize,
    /// The reader has stopped until one of them ends.
    hold_up_reader: bool,
}

/// A job of a connection's. It does not keep the connection, so a dropped lane lets go of its port at once.
struct Task(Weak<Connection>, fn(&Arc<Connection>));

impl Job for Task {
    fn run(self: Arc<Self>) {
        self.0.upgrade().inspect(self.1);
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.run();
    }
}

impl Watcher for Connection {
    fn readable(self: Arc<Self>) {
        // What has arrived may be an urgent header. If it is not, the turn makes way.
        self.ask_to_read(None);
    }

    fn writable(self: Arc<Self>) {
        self.ask_to_write(None);
    }
}

impl Connection {
    pub(super) fn new(lane: Arc<Shared>, socket: Socket, dialect: Dialect) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            lane,
            socket,
            dialect,
            reader: Mutex::new(Some(Reader::new(dialect))),
            read_turn: Turn::default(),
            waker: Arc::new(Task(this.clone(), |this| this.ask_to_read(None))).into(),
            writer: Mutex::new(Writer::new(dialect)),
            write_turn: Turn::default(),
            waits_for_room: AtomicBool::new(false),
            outbox: Mutex::default(),
            load: AtomicUsize::new(0),
            pulls: Mutex::default(),
        })
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.socket
    }

    pub(super) fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// The slice waits for one of the next two calls.
    pub(super) fn queue(&self, slice: Slice, deadline: Instant) {
        self.load.fetch_add(slice.len, Relaxed);
        self.outbox.lock().slices.push(Some(deadline), slice);
    }

    /// Has the workers write what is queued.
    pub(super) fn write_soon(self: &Arc<Self>) {
        let earliest = self.outbox.lock().slices.earliest();
        earliest.into_iter().for_each(|due| self.ask_to_write(due));
    }

    /// Writes on this thread, unless another is doing so.
    pub(super) fn write_now(self: &Arc<Self>) {
        if self.outbox.lock().slices.len() > 0 {
            self.write_turn.request(None);
            self.write();
        }
    }

    /// Returns whether the kernel has the message.
    pub(super) fn post(self: &Arc<Self>, message: &[u8]) -> bool {
        if self.dialect != Dialect::Duplex || !(1..=record::MAX_MESSAGE_BYTES).contains(&message.len()) {
            return false;
        }
        self.send_record(|out| record::put_message(message, out))
    }

    fn ask_to_read(self: &Arc<Self>, due: Due) {
        if self.read_turn.request(due) {
            self.run_later(due, Self::read);
        }
    }

    fn ask_to_write(self: &Arc<Self>, due: Due) {
        if self.write_turn.request(due) {
            self.run_later(due, Self::write);
        }
    }

    fn run_later(self: &Arc<Self>, due: Due, job: fn(&Arc<Self>)) {
        self.lane.workers.queue(due, Arc::new(Task(Arc::downgrade(self), job)));
    }

    fn read(self: &Arc<Self>) {
        let Some(due) = self.read_turn.begin() else { return };
        let mut reader = self.reader.lock();
        let more = reader.as_mut().map_or(Ok(None), |reader| self.read_some(reader, due));
        let more = more.unwrap_or_else(|error| {
            *reader = None;
            self.lane.reader_ended(error);
            None
        });
        drop(reader);
        if let Some(due) = self.read_turn.end(more) {
            self.run_later(due, Self::read);
        }
    }

    /// Gives the deadline of what is left to read, if anything may be.
    fn read_some(self: &Arc<Self>, reader: &mut Reader, due: Due) -> Result<Option<Due>, Error> {
        let Shared { port, peer_memory, .. } = &*self.lane;
        let regions = peer_memory.as_ref().map(|memory| memory.regions());
        let mut has_moved_bytes = false;
        for _ in 0..STEPS {
            if regions.is_some() && !self.has_room_for_pulls() {
                return Ok(None);
            }
            if reader.sink().is_some_and(|sink| mem::replace(&mut has_moved_bytes, true) || !self.may_move(sink, due)) {
                break;
            }
            match reader.step(&self.socket, &**port, regions, &self.waker)? {
                Event::Blocked => return Ok(None),
                Event::Progress => {}
                Event::Arrived(slice) => self.answer(slice),
                Event::Offered(pull) => self.add_pull(pull),
                Event::Answer(slice, kept) => self.hear_answer(slice, kept)?,
                Event::NextAnswer(answer) => {
                    let (slice, kept) = frame::answered(&mut self.outbox.lock().unanswered, answer)?;
                    self.finish(slice, kept);
                }
                Event::Message(message) => port.hear(&message),
            }
        }
        Ok(Some(reader.sink().map(Payload::deadline)))
    }

    /// Returns false if a more urgent job should have this thread first. A turn that has waited under a deadline
    /// goes on in any case, or it could starve.
    fn may_move<const WRITABLE: bool>(&self, payload: &Payload<WRITABLE>, turn: Due) -> bool {
        let may_go_on = self.lane.workers.may_go_on(Some(payload.deadline())) || turn.is_some();
        if may_go_on {
            self.lane.workers.before_bytes(payload.is_large());
        }
        may_go_on
    }

    fn hear_answer(&self, slice: Slice, kept: bool) -> Result<(), Error> {
        let mut outbox = self.outbox.lock();
        // Answers come nearly in order.
        let place = outbox.unanswered.iter().position(|sent| *sent == slice).ok_or_else(frame::never_sent)?;
        outbox.unanswered.remove(place);
        drop(outbox);
        self.finish(slice, kept);
        Ok(())
    }

    fn finish(&self, slice: Slice, kept: bool) {
        self.load.fetch_sub(slice.len, Relaxed);
        self.lane.port.delivered(slice, kept);
    }

    fn answer(self: &Arc<Self>, slice: Slice) {
        let kept = self.lane.port.landed(slice);
        self.send_record(|out| self.dialect.put_answer(slice, kept, out));
    }

    /// Writes a record on this thread if the socket is free, and returns whether it did.
    fn send_record(self: &Arc<Self>, put: impl FnOnce(&mut Vec<u8>)) -> bool {
        let writer = self.writer.try_lock().filter(|writer| writer.is_idle());
        let mut outbox = self.outbox.lock();
        put(&mut outbox.records);
        let backlog = outbox.records.len();
        let records = writer.is_some().then(|| mem::take(&mut outbox.records));
        drop(outbox);
        let is_written = writer.zip(records).is_some_and(|(mut writer, records)| {
            writer.start_records(records);
            // An error comes again in the writer's own turn.
            writer.step(&self.socket, &*self.lane.port) == Ok(true)
        });
        if backlog > MOST_RECORD_BYTES {
            self.lane.fail(Error::Protocol("it does not read its answers".into()));
        } else if !is_written {
            self.ask_to_write(None);
        }
        is_written
    }

    fn write(self: &Arc<Self>) {
        let Some(due) = self.write_turn.begin() else { return };
        let more = self.write_some(&mut self.writer.lock(), due);
        let more = more.unwrap_or_else(|error| {
            self.lane.fail(error);
            None
        });
        if let Some(due) = self.write_turn.end(more) {
            self.run_later(due, Self::write);
        }
    }

    /// Gives the deadline of what is left to write, if the socket may have room for it.
    fn write_some(&self, writer: &mut Writer, due: Due) -> Result<Option<Due>, Error> {
        let mut has_moved_bytes = false;
        for _ in 0..STEPS {
            if writer.is_idle() && !self.start_next(writer) {
                return self.wait_for_room(false);
            }
            if writer
                .source()
                .is_some_and(|source| mem::replace(&mut has_moved_bytes, true) || !self.may_move(source, due))
            {
                break;
            }
            if !writer.step(&self.socket, &*self.lane.port)? {
                return self.wait_for_room(true);
            }
        }
        Ok(Some(writer.source().map(Payload::deadline)))
    }

    /// Returns false if nothing is queued.
    fn start_next(&self, writer: &mut Writer) -> bool {
        let mut outbox = self.outbox.lock();
        if !outbox.records.is_empty() {
            writer.start_records(mem::take(&mut outbox.records));
            return true;
        }
        let Some((Some(deadline), slice)) = outbox.slices.pop() else { return false };
        drop(outbox);
        let Some(source) = self.lane.port.source(slice) else {
            self.finish(slice, false);
            return true;
        };
        self.outbox.lock().unanswered.push_back(slice);
        if self.lane.peer_reads_memory {
            writer.start_references(slice, &source);
        } else {
            writer.start_bytes(slice, source.with_deadline(deadline));
        }
        true
    }

    /// Ends a turn to write.
    fn wait_for_room(&self, waits: bool) -> Result<Option<Due>, Error> {
        if self.waits_for_room.swap(waits, Relaxed) != waits {
            self.lane.workers.watch_for_room(&self.socket, waits)?;
        }
        Ok(None)
    }

    fn has_room_for_pulls(&self) -> bool {
        // Answers of protocol 1.0 must keep their order.
        let most = if self.dialect == Dialect::Duplex { MOST_PULLS } else { 1 };
        let mut pulls = self.pulls.lock();
        pulls.hold_up_reader = pulls.waiting.len() + pulls.running >= most;
        !pulls.hold_up_reader
    }

    fn add_pull(self: &Arc<Self>, pull: Pull) {
        let due = pull.due();
        self.pulls.lock().waiting.push(due, pull);
        self.run_later(due, Self::pull);
    }

    /// One step of the most urgent copy, unless the lane has as many threads at work as it may.
    fn pull(self: &Arc<Self>) {
        let Some(memory) = &self.lane.peer_memory else { return };
        let mut pulls = self.pulls.lock();
        if pulls.running == self.lane.copying_threads {
            return;
        }
        let Some((_, mut pull)) = pulls.waiting.pop() else { return };
        pulls.running += 1;
        drop(pulls);

        self.lane.workers.before_bytes(pull.is_large());
        let unfinished = match pull.step(&**memory) {
            Ok(false) => Some(pull),
            Ok(true) => {
                let slice = pull.slice;
                drop(pull);
                self.answer(slice);
                None
            }
            Err(error) => {
                self.lane.fail(error);
                None
            }
        };

        let mut pulls = self.pulls.lock();
        pulls.running -= 1;
        let frees_reader = unfinished.is_none() && mem::take(&mut pulls.hold_up_reader);
        unfinished.into_iter().for_each(|pull| pulls.waiting.push(pull.due(), pull));
        let next = pulls.waiting.earliest();
        drop(pulls);
        next.into_iter().for_each(|due| self.run_later(due, Self::pull));
        if frees_reader {
            self.ask_to_read(None);
        }
    }
}
