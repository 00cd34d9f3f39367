//! Sending floats in fewer bytes than they take in memory.
//!
//! A coded frame's body is a series of blocks, each a little-endian `u32` size and that many bytes. A block stands for
//! the slice's next 128 KiB, or for what is left.

mod exponents;
mod fp8;

use std::{
    cell::RefCell,
    sync::OnceLock,
    task::{Poll, Waker, ready},
    time::Instant,
};

use crate::{Error, Port, Sink, Slice, Source, copy, frame};

/// Small enough to stay in a core's cache, and for the link to carry one block while the next is coded.
const BLOCK_BYTES: usize = 128 << 10;

/// The type of a slice's elements, which are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    const fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }
}

/// How a slice is coded on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Codec {
    /// The exponents are Huffman-coded, and every bit arrives.
    Lossless(Float),
    /// Each value is rounded to 8 bits (E4M3), and each 32 share a power of two.
    Fp8(Float),
}

impl Codec {
    /// One more than a codec's place in this list is its code on the wire, so the list only ever grows at the end.
    pub(crate) const ALL: [Self; 6] = {
        use Float::{Bf16, F16, F32};
        [
            Self::Lossless(Bf16),
            Self::Lossless(F16),
            Self::Lossless(F32),
            Self::Fp8(Bf16),
            Self::Fp8(F16),
            Self::Fp8(F32),
        ]
    };

    /// The bytes a second that one thread of this host codes without loss. The first call measures it, in a millisecond.
    #[doc(hidden)]
    pub fn lossless_rate() -> f64 {
        static RATE: OnceLock<f64> = OnceLock::new();
        *RATE.get_or_init(|| {
            let spread = |at: usize| (at as u32).wrapping_mul(0x9E37_79B9).wrapping_pow(2) as i32 as f32;
            let block =
                Vec::from_iter((0..BLOCK_BYTES / 2).flat_map(|at| half::bf16::from_f32(spread(at)).to_le_bytes()));
            let (mut coder, mut out) = (exponents::Coder::default(), Vec::new());
            let mut time = |_| {
                let began = Instant::now();
                out.clear();
                coder.pack(Float::Bf16, &block, &mut out);
                began.elapsed().as_secs_f64()
            };
            BLOCK_BYTES as f64 / (0..4).map(&mut time).fold(f64::INFINITY, f64::min).max(1e-9)
        })
    }

    /// Whether `len` bytes are whole elements.
    pub(crate) fn fits(self, len: usize) -> bool {
        let (Self::Lossless(float) | Self::Fp8(float)) = self;
        len.is_multiple_of(float.bytes())
    }
}

/// A frame's kind is one more than its codec's place in [`Codec::ALL`], or 0.
pub(crate) fn coded_header(slice: Slice, codec: Option<Codec>) -> frame::Header {
    let place = Codec::ALL.iter().position(|known| Some(*known) == codec);
    frame::header_of_kind(slice, place.map_or(0, |place| place as u8 + 1))
}

pub(crate) fn of_kind(kind: u8, slice: Slice) -> Result<Option<Codec>, Error> {
    let Some(place) = usize::from(kind).checked_sub(1) else { return Ok(None) };
    let unknown = || Error::Protocol(format!("a slice of {} bytes cannot have codec {kind}", slice.len));
    Codec::ALL.get(place).filter(|codec| codec.fits(slice.len)).map(|&codec| Some(codec)).ok_or_else(unknown)
}

/// Like [`frame::poll_place`], for a frame that may be coded.
pub(crate) fn poll_place(
    slice: Slice,
    codec: Option<Codec>,
    port: &dyn Port,
    waker: &Waker,
) -> Poll<Result<Sink, Error>> {
    let sink = ready!(frame::poll_place(slice, port, waker))?;
    if matches!(codec, Some(Codec::Fp8(_))) && !sink.may_be_rounded() {
        return Poll::Ready(Err(Error::Protocol("it rounded a slice to fp8, which this side did not choose".into())));
    }
    Poll::Ready(Ok(sink))
}

/// What a thread codes with. Nothing in it outlasts a block, so it serves every peer.
#[derive(Default)]
struct Scratch {
    exponents: exponents::Coder,
    plain: Vec<u8>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// Appends the source's next block to `out`.
pub(crate) fn pack(codec: Codec, source: &mut Source, out: &mut Vec<u8>) {
    // Leaving a gate may run its owner's code, so the scratch is taken and not borrowed.
    let mut scratch = SCRATCH.take();
    scratch.plain.clear();
    source.read(&mut scratch.plain, BLOCK_BYTES);
    out.extend([0; 4]);
    let start = out.len();
    match codec {
        Codec::Lossless(float) => scratch.exponents.pack(float, &scratch.plain, out),
        Codec::Fp8(float) => fp8::pack(float, &scratch.plain, out),
    }
    let size = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&size.to_le_bytes());
    SCRATCH.set(scratch);
}

/// The bytes that follow a block's size.
pub(crate) fn block_len(size: [u8; 4]) -> Result<usize, Error> {
    let size = u32::from_le_bytes(size) as usize;
    if size > BLOCK_BYTES {
        return Err(Error::Protocol(format!("a coded block has {size} bytes, but the limit is {BLOCK_BYTES}")));
    }
    Ok(size)
}

/// Stores a block as the sink's next bytes.
pub(crate) fn unpack(codec: Codec, block: &[u8], sink: &mut Sink) -> Result<(), Error> {
    let mut scratch = SCRATCH.take();
    scratch.plain.resize(sink.remaining().min(BLOCK_BYTES), 0);
    let unpacked = match codec {
        Codec::Lossless(float) => scratch.exponents.unpack(float, block, &mut scratch.plain),
        Codec::Fp8(float) => fp8::unpack(float, block, &mut scratch.plain),
    };
    unpacked.ok_or_else(|| Error::Protocol("a coded block is malformed".into()))?;
    copy::store(sink, &scratch.plain);
    SCRATCH.set(scratch);
    Ok(())
}
