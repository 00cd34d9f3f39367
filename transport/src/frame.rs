//! The framing that the built-in lanes share.
//!
//! A frame is a slice's tag, its length as a little-endian `u32`, and a body. The receiver answers each frame, in order,
//! with one byte: 1 if its owner kept the slice, 0 if not. On a lane that codes, the length's top four bits name the
//! body's codec, or are 0.

use std::{
    collections::VecDeque,
    task::{Poll, Waker, ready},
};

use crate::{Error, Port, Sink, Slice, Tag};

/// The length's bits below the four that give the frame's kind.
const LENGTH_BITS: u32 = 28;
const TAG_BYTES: usize = size_of::<Tag>();
pub(crate) type Header = [u8; TAG_BYTES + 4];
pub(crate) const EMPTY_HEADER: Header = [0; size_of::<Header>()];

pub(crate) fn header(slice: Slice) -> Header {
    header_of_kind(slice, 0)
}

pub(crate) fn header_of_kind(slice: Slice, kind: u8) -> Header {
    let mut header = EMPTY_HEADER;
    header[..TAG_BYTES].copy_from_slice(&slice.tag);
    header[TAG_BYTES..].copy_from_slice(&(slice.len as u32 | u32::from(kind) << LENGTH_BITS).to_le_bytes());
    header
}

/// A header's slice, if that is of a legal size, and its kind.
pub(crate) fn parse(header: Header) -> Result<(Slice, u8), Error> {
    let Slice { tag, len } = slice_of(&header);
    let slice = Slice { tag, len: len % (1 << LENGTH_BITS) };
    check_size(slice)?;
    Ok((slice, (len >> LENGTH_BITS) as u8))
}

/// For a lane whose frames are all plain.
pub(crate) fn slice_of(header: &Header) -> Slice {
    let [tag @ .., a, b, c, d] = *header;
    Slice { tag, len: u32::from_le_bytes([a, b, c, d]) as usize }
}

/// Checks an arriving header, and asks the owner where its body goes.
pub(crate) fn admit(header: &Header, port: &dyn Port) -> Result<(Slice, Sink), Error> {
    let slice = slice_of(header);
    Ok((slice, place_for(slice, port)?))
}

/// The owner's place for an arriving slice, if the slice is of a legal size and fits it.
pub(crate) fn place_for(slice: Slice, port: &dyn Port) -> Result<Sink, Error> {
    check_size(slice)?;
    check_place(slice, port.sink(slice)?)
}

/// Like [`place_for`], without waiting for room.
pub(crate) fn poll_place(slice: Slice, port: &dyn Port, waker: &Waker) -> Poll<Result<Sink, Error>> {
    check_size(slice)?;
    Poll::Ready(check_place(slice, ready!(port.poll_sink(slice, waker))?))
}

pub(crate) fn check_size(slice: Slice) -> Result<(), Error> {
    if !(1..=Slice::MAX_BYTES).contains(&slice.len) {
        return Err(Error::Protocol(format!("a slice of {} bytes is outside 1 to {}", slice.len, Slice::MAX_BYTES)));
    }
    Ok(())
}

fn check_place(slice: Slice, sink: Sink) -> Result<Sink, Error> {
    let room = sink.remaining();
    if room != slice.len {
        return Err(Error::Protocol(format!("a slice has {} bytes, but its place has {room}", slice.len)));
    }
    Ok(sink)
}

pub(crate) fn never_sent() -> Error {
    Error::Protocol("it answered a slice that was never sent".into())
}

/// Matches an answer with the oldest unanswered slice.
pub(crate) fn answered(unanswered: &mut VecDeque<Slice>, answer: u8) -> Result<(Slice, bool), Error> {
    match (unanswered.pop_front(), answer) {
        (Some(slice), 0 | 1) => Ok((slice, answer == 1)),
        _ => Err(never_sent()),
    }
}
