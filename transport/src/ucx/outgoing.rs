//! The records to the peer: gathering them into sends, and matching the answers.

use std::{collections::VecDeque, mem::MaybeUninit};

use super::record::{BYTES, MAX_UNANSWERED_SPANS, SPANS, SPANS_ANSWER};
use crate::{Error, Port, Slice, Source, Span, copy::copy_part, frame};

/// A send takes no further slice past either limit, so that answers do not wait long behind it.
const SEND_BYTES: usize = 256 << 10;
const SEND_SLICES: usize = 64;
/// A read has a fixed cost, so slices whose spans are shorter than this on average are copied instead.
const SHORTEST_READ: usize = 1024;

#[derive(Default)]
pub(super) struct Outgoing {
    peer_reads: bool,
    shares_memory: bool,
    pub(super) queued: VecDeque<Slice>,
    pub(super) answers: Vec<u8>,
    /// The send under way, but for the bodies, and how much of that has gone.
    text: Vec<u8>,
    text_sent: usize,
    /// Each body, and where in the text it belongs.
    bodies: VecDeque<(usize, Source)>,
    unanswered_bytes: VecDeque<Slice>,
    unanswered_reads: VecDeque<Slice>,
    /// For each of those reads, the count of all spans ever sent before it.
    spans_before: VecDeque<usize>,
    spans_sent: usize,
}

impl Outgoing {
    pub(super) fn new(peer_reads: bool, shares_memory: bool) -> Self {
        Self { peer_reads, shares_memory, ..Self::default() }
    }

    pub(super) fn awaits_answers(&self) -> bool {
        !self.unanswered_bytes.is_empty() || !self.unanswered_reads.is_empty()
    }

    /// Gathers the next send, once the one before has been produced. Returns its length, which may be 0.
    pub(super) fn gather(&mut self, port: &dyn Port) -> usize {
        self.text.clear();
        self.text.append(&mut self.answers);
        self.text_sent = 0;
        let mut body_bytes = 0;
        while self.text.len() + body_bytes < SEND_BYTES && self.bodies.len() < SEND_SLICES && self.peer_has_room() {
            let Some(slice) = self.queued.pop_front() else { break };
            let Some(source) = port.source(slice) else {
                port.delivered(slice, false);
                continue;
            };
            match source.enter(|spans| self.point_at(slice, spans)) {
                None => port.delivered(slice, false),
                Some(true) => {}
                Some(false) => {
                    self.text.push(BYTES);
                    self.text.extend(frame::header(slice));
                    body_bytes += source.remaining();
                    self.bodies.push_back((self.text.len(), source));
                    self.unanswered_bytes.push_back(slice);
                }
            }
        }
        self.text.len() + body_bytes
    }

    fn peer_has_room(&self) -> bool {
        let unanswered = self.spans_before.front().map_or(0, |before| self.spans_sent - before);
        unanswered + Slice::MAX_SPANS <= MAX_UNANSWERED_SPANS
    }

    /// Tells the peer where to read the slice, if that is worth it.
    ///
    /// It reads after we have left the gate, when the spans may have a new owner. That is why the lane's owner commits
    /// only if its gate is still open when the answer comes.
    fn point_at(&mut self, slice: Slice, spans: &[Span]) -> bool {
        if !self.peer_reads || spans.len() * SHORTEST_READ > slice.len {
            return false;
        }
        self.text.push(SPANS);
        self.text.extend(frame::header(slice));
        self.text.extend((spans.len() as u32).to_le_bytes());
        for span in spans {
            self.text.extend([span.address, span.len].map(|number| (number as u64).to_le_bytes()).as_flattened());
        }
        self.unanswered_reads.push_back(slice);
        self.spans_before.push_back(self.spans_sent);
        self.spans_sent += spans.len();
        true
    }

    /// Fills the buffer with the next bytes of the send.
    pub(super) fn produce(&mut self, mut buffer: &mut [MaybeUninit<u8>]) {
        while !buffer.is_empty() {
            let filled = match self.bodies.front_mut() {
                Some((at, source)) if *at == self.text_sent => {
                    let len = source.remaining().min(buffer.len());
                    copy_out(source, &mut buffer[..len], self.shares_memory);
                    if source.remaining() == 0 {
                        self.bodies.pop_front();
                    }
                    len
                }
                next => {
                    let text = &self.text[self.text_sent..next.map_or(self.text.len(), |(at, _)| *at)];
                    let len = buffer.iter_mut().zip(text).map(|(place, &byte)| place.write(byte)).count();
                    self.text_sent += len;
                    len
                }
            };
            buffer = &mut buffer[filled..];
        }
    }

    pub(super) fn answered(&mut self, answer: u8, port: &dyn Port) -> Result<(), Error> {
        let unanswered = if answer < SPANS_ANSWER {
            &mut self.unanswered_bytes
        } else {
            self.spans_before.pop_front();
            &mut self.unanswered_reads
        };
        let (slice, kept) = frame::answered(unanswered, answer & 1)?;
        port.delivered(slice, kept);
        Ok(())
    }
}

/// Fills the buffer with the source's next bytes: zeros, if its gate is closed.
fn copy_out(source: &mut Source, buffer: &mut [MaybeUninit<u8>], shares_memory: bool) {
    // The peer's core has just read a shared segment. If it lies on another die, ordinary stores fetch each line back
    // from it, at a quarter of the speed. A socket's segment is read next by this core, so it is best left in the cache.
    let large = shares_memory && source.is_large();
    let to = Span { address: buffer.as_mut_ptr() as usize, len: buffer.len() };
    // SAFETY: the gate is entered, so the spans are valid, and the buffer is borrowed.
    if source.enter(|spans| unsafe { copy_part(spans, &[to], large) }).is_none() {
        buffer.fill(MaybeUninit::new(0));
    }
    source.advance(buffer.len());
}
