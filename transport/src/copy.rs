//! The copy between two lists of spans.

use std::ptr;

use kvfabric_cuda::Piece;

use crate::{Sink, Span, copy_choice::Contest, pieces::Pieces};

/// Runs shorter than this are judged apart, since prefetchers treat them differently.
const SHORT_RUN: usize = 16 << 10;

static CONTESTS: [Contest; 2] = [const { Contest::new() }; 2];

/// How the copy writes. Streaming stores skip the cache, so they do not first read the line that they overwrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Streaming, one chunk after another.
    #[cfg(target_arch = "x86_64")]
    Straight,
    /// Streaming, several chunks at once.
    #[cfg(target_arch = "x86_64")]
    Interleaved,
}

impl Stores {
    /// Those that this CPU has.
    pub(crate) fn all() -> &'static [Self] {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return &[Self::Straight, Self::Interleaved, Self::Cached];
        }
        &[Self::Cached]
    }

    pub(crate) fn describe() -> &'static str {
        if Self::all().len() > 1 { "AVX2 streaming or ordinary stores, whichever is faster" } else { "ordinary stores" }
    }
}

/// Like [`Sink::write`], but past the cache if the transfer would not fit it anyway.
pub(crate) fn store(sink: &mut Sink, bytes: &[u8]) {
    let from = Span { address: bytes.as_ptr() as usize, len: bytes.len() };
    // SAFETY: `from` is borrowed, and the gate is entered, so the sink's spans are valid and ours alone.
    sink.enter(|spans| unsafe { copy_part(&[from], spans, sink.is_large()) });
    sink.advance(bytes.len());
}

/// Copies a part of a transfer, in the way that suits that. `large` is [`Sink::is_large`].
///
/// # Safety
///
/// As for [`copy_spans`].
pub(crate) unsafe fn copy_part(from: &[Span], to: &[Span], large: bool) {
    // SAFETY: the caller vouches for the spans, and the stores are ones that this CPU has.
    let copy = |stores| unsafe { copy_spans(from, to, stores) };
    if !large {
        return copy(Stores::Cached);
    }
    let bytes = total(from).min(total(to));
    let has_short_runs = bytes < from.len().max(to.len()) * SHORT_RUN;
    CONTESTS[usize::from(has_short_runs)].run(bytes, copy);
}

fn total(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}

/// Copies the bytes of `from`, in order, to `to`. The lists may be cut at different places, and the shorter
/// one ends the copy.
///
/// # Safety
///
/// `from` must be readable and `to` writable, they must not overlap, and `stores` must be one that this CPU has.
/// Another process may be writing `from`; the bytes are then unspecified, and nothing here depends on their values.
pub(crate) unsafe fn copy_spans(from: &[Span], to: &[Span], stores: Stores) {
    let pieces = Pieces::new(from, to);
    match stores {
        // SAFETY: each piece lies within the caller's spans.
        Stores::Cached => pieces.for_each(|piece| unsafe { copy(piece) }),
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as above, and the caller says that the CPU has AVX2.
        Stores::Straight => unsafe { avx2::stream_straight(pieces) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as above.
        Stores::Interleaved => unsafe { avx2::stream_interleaved(pieces) },
    }
}

/// # Safety
///
/// As for [`copy_spans`].
unsafe fn copy(Piece { from, to, bytes }: Piece) {
    // SAFETY: the caller vouches for both ranges.
    unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    use super::{Piece, Pieces, copy};

    const LINE: usize = 64;
    /// Shorter runs are mostly partial cache lines, which streaming stores are bad at.
    const MIN_STREAMED: usize = 4 * LINE;
    /// Several chunks are copied at once, a step of each in turn, while the next few are prefetched. On Zen 4 that beats
    /// one chunk at a time by a quarter on 4 KiB pages, and by a sixth on 32 KiB. AVX-512 adds nothing.
    const WAYS: usize = 4;
    const CHUNK: usize = 4096;
    const STEP: usize = 4 * LINE;

    const HEAD_START: usize = 4 * LINE;

    const NOTHING: Piece = Piece { from: 0, to: 0, bytes: 0 };

    /// # Safety
    ///
    /// As for [`copy_spans`](super::copy_spans).
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn stream_straight(pieces: Pieces) {
        let mut pieces = pieces.peekable();
        while let Some(piece) = pieces.next() {
            // SAFETY: the caller vouches for the piece.
            let Piece { from, to, bytes } = unsafe { copy_ends(piece) };
            // The hardware's prefetcher needs a few misses to find each new run.
            let next = pieces.peek().unwrap_or(&NOTHING);
            (0..next.bytes.min(HEAD_START))
                .step_by(LINE)
                .for_each(|at| _mm_prefetch::<_MM_HINT_T1>((next.from + at) as _));
            // SAFETY: the line lies within the piece, and is whole.
            (0..bytes / LINE).for_each(|line| unsafe { stream_line(from + line * LINE, to + line * LINE) });
        }
        // Streaming stores are weakly ordered: without this, "landed" could be seen before the bytes.
        _mm_sfence();
    }

    /// # Safety
    ///
    /// As for [`copy_spans`](super::copy_spans).
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn stream_interleaved(mut pieces: Pieces) {
        let mut rest = NOTHING;
        let mut next_chunk = || {
            while rest.bytes == 0 {
                let Some(piece) = pieces.next() else { return NOTHING };
                // SAFETY: the caller vouches for the piece.
                rest = unsafe { copy_ends(piece) };
            }
            let bytes = rest.bytes.min(CHUNK);
            split(&mut rest, bytes)
        };
        let mut coming: [Piece; WAYS] = std::array::from_fn(|_| next_chunk());
        while coming[0].bytes > 0 {
            let chunks = std::mem::replace(&mut coming, std::array::from_fn(|_| next_chunk()));
            for step in (0..chunks.iter().map(|chunk| chunk.bytes).fold(0, usize::max)).step_by(STEP) {
                for (Piece { from, to, bytes }, next) in chunks.into_iter().zip(&coming) {
                    let mut at = step;
                    while at < bytes.min(step + STEP) {
                        _mm_prefetch::<_MM_HINT_T1>((next.from + at.min(next.bytes)) as _);
                        // SAFETY: the line lies within a piece, and is whole.
                        unsafe { stream_line(from + at, to + at) };
                        at += LINE;
                    }
                }
            }
        }
        _mm_sfence();
    }

    /// Copies what lies around a piece's whole destination lines, and gives those.
    ///
    /// # Safety
    ///
    /// The piece must be readable and writable.
    unsafe fn copy_ends(mut piece: Piece) -> Piece {
        let before = if piece.bytes < MIN_STREAMED { piece.bytes } else { piece.to.wrapping_neg() % LINE };
        let head = split(&mut piece, before);
        let whole = piece.bytes / LINE * LINE;
        let lines = split(&mut piece, whole);
        // SAFETY: both ends are parts of the piece.
        [head, piece].into_iter().filter(|end| end.bytes > 0).for_each(|end| unsafe { copy(end) });
        lines
    }

    /// # Safety
    ///
    /// A line at `from` must be readable, and `to` must start a writable one.
    #[target_feature(enable = "avx2")]
    unsafe fn stream_line(from: usize, to: usize) {
        // SAFETY: the caller vouches for both, and for the alignment that streaming stores need.
        unsafe {
            let halves = [_mm256_loadu_si256(from as _), _mm256_loadu_si256((from + 32) as _)];
            _mm256_stream_si256(to as _, halves[0]);
            _mm256_stream_si256((to + 32) as _, halves[1]);
        }
    }

    /// Takes the first `bytes` bytes off a piece.
    fn split(piece: &mut Piece, bytes: usize) -> Piece {
        let first = Piece { bytes, ..*piece };
        *piece = Piece { from: piece.from + bytes, to: piece.to + bytes, bytes: piece.bytes - bytes };
        first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_store_copies_the_bytes_and_no_others_at_any_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let source: Vec<u8> = (0..1 << 17).map(|_| random.u8(1..)).collect();
        for stores in Stores::all().repeat(200) {
            let (total, mut destination) = (random.usize(..40_000), vec![0u8; 1 << 17]);
            let [from, to] = [(); 2].map(|()| {
                let (longest, mut ranges, mut left, mut at) = (1 << random.u8(4..16), Vec::new(), total, 0);
                while left > 0 {
                    let (start, len) = (at + random.usize(..9), random.usize(1..=longest).min(left));
                    ranges.push(start..start + len);
                    (left, at) = (left - len, start + len);
                }
                ranges
            });
            let mut expected = destination.clone();
            from.iter().cloned().flatten().zip(to.iter().cloned().flatten()).for_each(|(a, b)| expected[b] = source[a]);
            let [from, to] =
                [(from, source.as_ptr() as usize), (to, destination.as_mut_ptr() as usize)].map(|(ranges, base)| {
                    ranges
                        .iter()
                        .map(|range| Span { address: base + range.start, len: range.len() })
                        .collect::<Vec<_>>()
                });
            // SAFETY: the spans lie in two separate vectors.
            unsafe { copy_spans(&from, &to, stores) };
            assert!(destination == expected, "{stores:?}");
        }
    }
}
