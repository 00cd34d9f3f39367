//! Parses what arrives on one socket, as far as it has arrived.

use std::{
    mem,
    task::{Poll, Waker},
};

use super::{
    Socket,
    record::{Dialect, Record},
    references::{self, PeerRegions, Pull},
};
use crate::{Codec, Error, Port, Sink, Slice, codec, frame::EMPTY_HEADER};

/// A buffer that has grown past this is freed after its frame, so that an idle peer costs little.
const KEPT_BUFFER: usize = 4096;

/// What one step has brought.
pub(crate) enum Event {
    /// Nothing, until the socket has more or the owner has room.
    Blocked,
    /// A part of a record.
    Progress,
    /// The slice is in its sink.
    Arrived(Slice),
    /// The slice is to be copied out of the peer's memory.
    Offered(Pull),
    Answer(Slice, bool),
    /// For the oldest slice that has had none.
    NextAnswer(u8),
    Message(Vec<u8>),
}

/// What comes next.
enum Part {
    Header,
    Message(usize),
    Place(Slice, Option<Codec>),
    Bytes(Slice, Sink),
    BlockSize(Slice, Sink, Codec),
    Block(Slice, Sink, Codec, usize),
    SpanCount(Slice, Sink),
    Spans(Slice, Sink, usize),
}

pub(crate) struct Reader {
    dialect: Dialect,
    next: Part,
    buffer: Vec<u8>,
    filled: usize,
}

impl Reader {
    pub(crate) fn new(dialect: Dialect) -> Self {
        Self { dialect, next: Part::Header, buffer: Vec::new(), filled: 0 }
    }

    /// The place for the bytes that come next, or none if the next step is brief.
    pub(super) fn sink(&self) -> Option<&Sink> {
        match &self.next {
            Part::Bytes(_, sink) | Part::BlockSize(_, sink, _) | Part::Block(_, sink, ..) => Some(sink),
            _ => None,
        }
    }

    /// With `regions`, a frame's body points into them. `waker` is called when the owner has room again.
    pub(crate) fn step(
        &mut self,
        socket: &Socket,
        port: &dyn Port,
        regions: Option<&PeerRegions>,
        waker: &Waker,
    ) -> Result<Event, Error> {
        if !self.fill(socket)? {
            return Ok(Event::Blocked);
        }
        let mut event = Event::Progress;
        self.next = match mem::replace(&mut self.next, Part::Header) {
            Part::Header if self.dialect == Dialect::OnlySends => return Ok(Event::NextAnswer(self.buffer[0])),
            Part::Header => match self.dialect.parse(self.buffer.first_chunk().copied().unwrap_or(EMPTY_HEADER))? {
                Record::Frame(_, Some(_)) if regions.is_some() => {
                    return Err(Error::Protocol("it sent a coded slice on a lane that reads its memory".into()));
                }
                Record::Frame(slice, codec) => Part::Place(slice, codec),
                Record::Answer(slice, kept) => return Ok(Event::Answer(slice, kept)),
                Record::Message(len) => Part::Message(len),
            },
            Part::Message(_) => return Ok(Event::Message(mem::take(&mut self.buffer))),
            Part::Place(slice, codec) => match (codec::poll_place(slice, codec, port, waker)?, codec) {
                (Poll::Pending, _) => {
                    event = Event::Blocked;
                    Part::Place(slice, codec)
                }
                (Poll::Ready(sink), Some(codec)) => Part::BlockSize(slice, sink, codec),
                (Poll::Ready(sink), None) if regions.is_some() => Part::SpanCount(slice, sink),
                (Poll::Ready(sink), None) => Part::Bytes(slice, sink),
            },
            Part::Bytes(slice, mut sink) => {
                if socket.read_sink(&mut sink)? == 0 {
                    event = Event::Blocked;
                } else if sink.remaining() == 0 {
                    return Ok(Event::Arrived(slice));
                }
                Part::Bytes(slice, sink)
            }
            Part::BlockSize(slice, sink, codec) => Part::Block(slice, sink, codec, codec::block_len(self.word())?),
            Part::Block(slice, mut sink, codec, _) => {
                codec::unpack(codec, &self.buffer, &mut sink)?;
                if sink.remaining() == 0 {
                    self.free_buffer();
                    return Ok(Event::Arrived(slice));
                }
                Part::BlockSize(slice, sink, codec)
            }
            Part::SpanCount(slice, sink) => Part::Spans(slice, sink, references::list_len(self.word())?),
            Part::Spans(slice, sink, _) => {
                let regions = regions.expect("a frame has spans only if there are regions");
                let pull = Pull::new(slice, &self.buffer, regions, sink)?;
                self.free_buffer();
                return Ok(Event::Offered(pull));
            }
        };
        Ok(event)
    }

    /// Reads into the buffer. Returns whether that holds all of the next part.
    fn fill(&mut self, socket: &Socket) -> Result<bool, Error> {
        let len = match self.next {
            Part::Header => self.dialect.header_len(),
            Part::Place(..) | Part::Bytes(..) => return Ok(true),
            Part::BlockSize(..) | Part::SpanCount(..) => size_of::<u32>(),
            Part::Message(len) | Part::Block(.., len) | Part::Spans(.., len) => len,
        };
        self.buffer.resize(len, 0);
        while self.filled < len {
            match socket.read(&mut self.buffer[self.filled..])? {
                0 => return Ok(false),
                read => self.filled += read,
            }
        }
        self.filled = 0;
        Ok(true)
    }

    fn word(&self) -> [u8; 4] {
        self.buffer.first_chunk().copied().unwrap_or_default()
    }

    fn free_buffer(&mut self) {
        if self.buffer.capacity() > KEPT_BUFFER {
            self.buffer = Vec::new();
        }
    }
}
