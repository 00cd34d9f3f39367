//! A slice's memory, and the gate that lets its owner take that memory back at any moment.

use std::{
    any::Any,
    ptr,
    sync::{Arc, OnceLock},
    time::Instant,
};

use parking_lot::Mutex;

use crate::{Codec, Error};

/// One end of a run: contiguous bytes in this process. It has the layout of an `iovec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    /// The address of the first byte.
    pub address: usize,
    /// The length in bytes.
    pub len: usize,
}

/// Takes `bytes` bytes off the front of `spans`. Returns how many spans that used up, and shortens the next one.
pub(crate) fn consume(spans: &mut [Span], mut bytes: usize) -> usize {
    for (index, span) in spans.iter_mut().enumerate() {
        if bytes < span.len {
            *span = Span { address: span.address + bytes, len: span.len - bytes };
            return index;
        }
        bytes -= span.len;
    }
    spans.len()
}

type Hold = Arc<dyn Any + Send + Sync>;

/// Guards memory that lanes read or write.
///
/// The gate owns a value that holds the memory. A lane shares that value only while it copies, and never while it waits
/// for the peer. So once the gate is closed, the value is dropped as soon as the copies under way have ended, whatever
/// the peer does, and nothing touches the memory after that.
#[derive(Clone)]
pub struct Gate(Arc<Guarded>);

struct Guarded {
    hold: Mutex<Option<Hold>>,
    fault: OnceLock<Error>,
}

impl Gate {
    /// An open gate.
    pub fn new(hold: Arc<dyn Any + Send + Sync>) -> Self {
        Self(Arc::new(Guarded { hold: Mutex::new(Some(hold)), fault: OnceLock::new() }))
    }

    /// Lets no further copy start. It does not wait for those under way.
    pub fn close(&self) {
        let hold = self.0.hold.lock().take();
        drop(hold);
    }

    /// Why a copy that was reported as landed failed after all. The answer is final once the value has been dropped.
    pub fn fault(&self) -> Option<&Error> {
        self.0.fault.get()
    }

    fn enter(&self) -> Option<Hold> {
        self.0.hold.lock().clone()
    }
}

/// An entered gate, for a copy that local hardware finishes later. Dropping it says that the copy has ended.
pub struct Lease {
    spans: Vec<Span>,
    gate: Gate,
    _hold: Hold,
}

impl Lease {
    /// The spans not yet moved, which are valid while this lives.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// Ends the lease, and tells the owner that the memory does not hold what it should.
    pub fn fail(self, error: Error) {
        let _ = self.gate.0.fault.set(error);
    }
}

/// The bytes of an outgoing slice.
pub type Source = Payload<false>;
/// The place for an incoming slice.
pub type Sink = Payload<true>;

/// A cursor over a slice's spans, behind a [`Gate`].
pub struct Payload<const WRITABLE: bool> {
    spans: Vec<Span>,
    /// The first unfinished span, whose start moves up as it is used.
    next: usize,
    remaining: usize,
    gate: Option<Gate>,
    large: bool,
    codec: Option<Codec>,
    may_be_rounded: bool,
    deadline: Instant,
}

impl<const WRITABLE: bool> Payload<WRITABLE> {
    /// A payload made of `spans`, in order.
    ///
    /// # Safety
    ///
    /// The spans must lie in a registered [`Region`](crate::Region) and stay valid while the gate's value lives. Nothing
    /// else may write them in that time, nor read them if this is a [`Sink`].
    pub unsafe fn new(mut spans: Vec<Span>, gate: Gate) -> Self {
        spans.retain(|span| span.len > 0);
        Self::with_gate(spans, Some(gate))
    }

    /// A payload of `len` bytes that nobody wants any more.
    pub fn closed(len: usize) -> Self {
        Self::with_gate(vec![Span { address: 0, len }], None)
    }

    fn with_gate(spans: Vec<Span>, gate: Option<Gate>) -> Self {
        let remaining = spans.iter().map(|span| span.len).sum();
        let deadline = Instant::now();
        Self { spans, next: 0, remaining, gate, large: false, codec: None, may_be_rounded: true, deadline }
    }

    /// Says whether the slice is part of a transfer too large to stay in the CPU's caches.
    #[must_use]
    pub fn with_large(self, large: bool) -> Self {
        Self { large, ..self }
    }

    /// See [`with_large`](Self::with_large).
    pub fn is_large(&self) -> bool {
        self.large
    }

    /// Says by when the slice is needed. Without it, slices are served as they come.
    #[doc(hidden)]
    #[must_use]
    pub fn with_deadline(self, deadline: Instant) -> Self {
        Self { deadline, ..self }
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// The bytes not yet moved.
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Calls `copy` with the spans not yet moved, unless the gate is closed.
    ///
    /// The spans are valid only during the call, which must not wait for the peer.
    pub fn enter<T>(&self, copy: impl FnOnce(&[Span]) -> T) -> Option<T> {
        let _hold = self.gate.as_ref()?.enter()?;
        Some(copy(&self.spans[self.next..]))
    }

    /// Like [`enter`](Self::enter), but until the result is dropped, which must happen in bounded time whatever the peer does.
    pub fn into_lease(mut self) -> Option<Lease> {
        let gate = self.gate?;
        self.spans.drain(..self.next);
        Some(Lease { spans: self.spans, _hold: gate.enter()?, gate })
    }

    /// Counts `bytes` more bytes as moved.
    pub fn advance(&mut self, bytes: usize) {
        let bytes = bytes.min(self.remaining);
        self.remaining -= bytes;
        self.next += consume(&mut self.spans[self.next..], bytes);
    }

    /// Calls `copy(address, done, len)` for each piece of the next `bytes` bytes.
    fn step(&mut self, bytes: usize, mut copy: impl FnMut(usize, usize, usize)) {
        self.enter(|spans| {
            let mut done = 0;
            for span in spans {
                let len = span.len.min(bytes - done);
                copy(span.address, done, len);
                done += len;
                if done == bytes {
                    break;
                }
            }
        });
        self.advance(bytes);
    }
}

impl Source {
    /// Asks a lane that [codes](crate::Capacity::codes) to use this codec, if the bytes are whole elements.
    #[must_use]
    pub fn with_codec(self, codec: Option<Codec>) -> Self {
        Self { codec: codec.filter(|codec| codec.fits(self.remaining)), ..self }
    }

    pub(crate) fn codec(&self) -> Option<Codec> {
        self.codec
    }

    /// Appends up to `limit` of the next bytes to `buffer`: zeros, if the gate is closed.
    pub fn read(&mut self, buffer: &mut Vec<u8>, limit: usize) {
        let bytes = limit.min(self.remaining);
        let end = buffer.len() + bytes;
        buffer.reserve(bytes);
        self.step(bytes, |address, _, len| {
            // SAFETY: the gate is entered, so the span is valid and nothing writes it.
            buffer.extend_from_slice(unsafe { std::slice::from_raw_parts(address as *const u8, len) });
        });
        buffer.resize(end, 0);
    }
}

impl Sink {
    /// Says whether the slice may come in a codec that loses bits.
    #[doc(hidden)]
    #[must_use]
    pub fn with_rounding(self, may_be_rounded: bool) -> Self {
        Self { may_be_rounded, ..self }
    }

    pub(crate) fn may_be_rounded(&self) -> bool {
        self.may_be_rounded
    }

    /// Stores `bytes` as the next bytes, or drops them if the gate is closed. Bytes past the slice's end are ignored.
    pub fn write(&mut self, bytes: &[u8]) {
        self.step(bytes.len().min(self.remaining), |address, done, len| {
            // SAFETY: the gate is entered, so the span is valid and ours alone.
            unsafe { ptr::copy_nonoverlapping(bytes[done..done + len].as_ptr(), address as *mut u8, len) };
        });
    }
}
