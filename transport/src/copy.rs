//! The copy between two lists of spans.

use std::ptr;

use kvfabric_cuda::Piece;

use crate::{Sink, Span, pieces::Pieces};

/// How the copy writes. Streaming stores skip the cache, so they do not first read the line that they overwrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

impl Stores {
    /// The fastest that this CPU has for data that will not fit its caches.
    pub(crate) fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self::Avx2;
        }
        Self::Cached
    }

    /// `large` is [`Sink::is_large`].
    pub(crate) fn for_size(large: bool) -> Self {
        if large { Self::best() } else { Self::Cached }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cached => "ordinary",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "AVX2 streaming",
        }
    }
}

/// Like [`Sink::write`], but past the cache if the transfer would not fit it anyway.
pub(crate) fn store(sink: &mut Sink, bytes: &[u8]) {
    let (from, stores) =
        (Span { address: bytes.as_ptr() as usize, len: bytes.len() }, Stores::for_size(sink.is_large()));
    // SAFETY: `from` is borrowed, and the gate is entered, so the sink's spans are valid and ours alone.
    sink.enter(|spans| unsafe { copy_spans(&[from], spans, stores) });
    sink.advance(bytes.len());
}

/// Copies the bytes of `from`, in order, to `to`. The lists may be cut at different places.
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
        Stores::Avx2 => unsafe { avx2::stream(pieces) },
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

    const NOTHING: Piece = Piece { from: 0, to: 0, bytes: 0 };

    /// # Safety
    ///
    /// As for [`copy_spans`](super::copy_spans).
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn stream(mut pieces: Pieces) {
        let mut rest = NOTHING;
        // Whole destination lines. What lies around them is copied in passing.
        let mut next_chunk = || {
            while rest.bytes == 0 {
                let Some(piece) = pieces.next() else { return NOTHING };
                rest = piece;
                let head = split(
                    &mut rest,
                    if piece.bytes < MIN_STREAMED { piece.bytes } else { piece.to.wrapping_neg() % LINE },
                );
                let whole = rest.bytes / LINE * LINE;
                let lines = split(&mut rest, whole);
                for end in [head, std::mem::replace(&mut rest, lines)].into_iter().filter(|end| end.bytes > 0) {
                    // SAFETY: it is part of a piece, for which the caller vouches.
                    unsafe { copy(end) };
                }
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
                        // SAFETY: the line lies within a piece, and `to + at` is aligned as streaming stores need.
                        unsafe {
                            let halves =
                                [_mm256_loadu_si256((from + at) as _), _mm256_loadu_si256((from + at + 32) as _)];
                            _mm256_stream_si256((to + at) as _, halves[0]);
                            _mm256_stream_si256((to + at + 32) as _, halves[1]);
                        }
                        at += LINE;
                    }
                }
            }
        }
        // Streaming stores are weakly ordered: without this, "landed" could be seen before the bytes.
        _mm_sfence();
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
        for stores in [Stores::Cached, Stores::best()].repeat(200) {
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
