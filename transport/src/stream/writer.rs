//! Writes records to one socket, as far as it has room.

use super::{Dialect, Socket, references};
use crate::{Error, Port, Slice, Source, codec, frame};

pub(super) struct Writer {
    dialect: Dialect,
    /// They go before the rest of `body`.
    bytes: Vec<u8>,
    written: usize,
    body: Option<Body>,
}

/// The part of a frame that is still in its pages.
struct Body {
    slice: Slice,
    source: Source,
    coded_bytes: usize,
}

impl Writer {
    pub(super) fn new(dialect: Dialect) -> Self {
        Self { dialect, bytes: Vec::new(), written: 0, body: None }
    }

    /// Whether it is between two records.
    pub(super) fn is_idle(&self) -> bool {
        self.bytes.is_empty() && self.body.is_none()
    }

    /// The bytes that go next, or none if the next step is brief.
    pub(super) fn source(&self) -> Option<&Source> {
        self.body.as_ref().map(|body| &body.source)
    }

    /// Like the other two ways to start, it needs an idle writer.
    pub(super) fn start_records(&mut self, records: Vec<u8>) {
        self.bytes = records;
    }

    pub(super) fn start_references(&mut self, slice: Slice, source: &Source) {
        self.dialect.put_header(frame::header(slice), &mut self.bytes);
        references::put_list(source, &mut self.bytes);
    }

    pub(super) fn start_bytes(&mut self, slice: Slice, source: Source) {
        self.dialect.put_header(codec::coded_header(slice, source.codec()), &mut self.bytes);
        self.body = Some(Body { slice, source, coded_bytes: 0 });
    }

    /// Returns false if the socket is full.
    pub(super) fn step(&mut self, socket: &Socket, port: &dyn Port) -> Result<bool, Error> {
        if !self.write_bytes(socket)? {
            return Ok(false);
        }
        let Some(body) = &mut self.body else { return Ok(true) };
        let Some(codec) = body.source.codec() else {
            let written = socket.write_source(&mut body.source)?;
            self.body.take_if(|body| body.source.remaining() == 0);
            return Ok(written > 0);
        };
        codec::pack(codec, &mut body.source, &mut self.bytes);
        body.coded_bytes += self.bytes.len();
        // The owner hears of the size before the last block goes, since the answer may then come at once.
        if let Some(body) = self.body.take_if(|body| body.source.remaining() == 0) {
            port.coded(body.slice, body.coded_bytes);
        }
        self.write_bytes(socket)
    }

    fn write_bytes(&mut self, socket: &Socket) -> Result<bool, Error> {
        while self.written < self.bytes.len() {
            match socket.write(&self.bytes[self.written..], self.body.is_some())? {
                0 => return Ok(false),
                written => self.written += written,
            }
        }
        self.bytes = Vec::new();
        self.written = 0;
        Ok(true)
    }
}
