//! What a stream socket carries.
//!
//! Since protocol 1.1, each socket carries records both ways. A record starts with a [frame's header](crate::frame), padded
//! to 64 bytes, in which the length's top four bits may also say that it is an answer or a message. An answer repeats its slice's tag
//! and length, so answers come in any order. In 1.0, a socket carries frames one way, and their answers of one byte the
//! other way, in order.

use crate::{
    Codec, Error, Slice, codec,
    frame::{self, Header},
};

/// Longer messages are left to the session.
pub(super) const MAX_MESSAGE_BYTES: usize = 4096;

/// The kernel copies with `rep movsb`, which on AMD processors runs at a sixth of its speed if the destination lies 1 to 31
/// bytes further into a page than the source. A bare header before a page would put it just there.
const PADDED_HEADER: usize = 64;

const MESSAGE: u8 = 13;
const NOT_KEPT: u8 = 14;
const KEPT: u8 = 15;

/// What one socket carries, seen from this side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Duplex,
    /// Protocol 1.0.
    OnlySends,
    /// Protocol 1.0.
    OnlyReceives,
}

pub(super) enum Record {
    Frame(Slice, Option<Codec>),
    Answer(Slice, bool),
    /// With the length of the bytes that follow.
    Message(usize),
}

impl Dialect {
    /// The size of what starts each arriving record.
    pub(super) fn header_len(self) -> usize {
        match self {
            Self::Duplex => PADDED_HEADER,
            Self::OnlySends => 1,
            Self::OnlyReceives => size_of::<Header>(),
        }
    }

    pub(super) fn put_header(self, header: Header, out: &mut Vec<u8>) {
        out.extend(header);
        if self == Self::Duplex {
            out.extend([0; PADDED_HEADER - size_of::<Header>()]);
        }
    }

    pub(super) fn parse(self, header: Header) -> Result<Record, Error> {
        let (slice, kind) = frame::parse(header)?;
        Ok(match kind {
            KEPT | NOT_KEPT if self == Self::Duplex => Record::Answer(slice, kind == KEPT),
            MESSAGE if self == Self::Duplex && slice.len <= MAX_MESSAGE_BYTES => Record::Message(slice.len),
            _ => Record::Frame(slice, codec::of_kind(kind, slice)?),
        })
    }

    pub(super) fn put_answer(self, slice: Slice, kept: bool, out: &mut Vec<u8>) {
        match self {
            Self::Duplex => self.put_header(frame::header_of_kind(slice, if kept { KEPT } else { NOT_KEPT }), out),
            Self::OnlySends | Self::OnlyReceives => out.push(kept.into()),
        }
    }
}

pub(super) fn put_message(message: &[u8], out: &mut Vec<u8>) {
    let header = frame::header_of_kind(Slice { tag: Default::default(), len: message.len() }, MESSAGE);
    Dialect::Duplex.put_header(header, out);
    out.extend(message);
}
