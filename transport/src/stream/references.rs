//! A frame body that points at the bytes: a `u32` count, then that many spans of the sender's memory.
//!
//! Both ends share a host, so numbers are in its own byte order.

use crate::{Error, Sink, Slice, Source, Span, payload::consume, workers::Due};

const WORD: usize = size_of::<usize>();

/// Appends the body. The receiver reads the spans after we have left the gate, and they may have a new owner by then.
/// That is why the lane's owner commits only if its gate is still open when the answer comes.
pub(super) fn put_list(source: &Source, out: &mut Vec<u8>) {
    let mut put = |spans: &[Span]| {
        out.reserve(size_of::<u32>() + size_of_val(spans));
        out.extend((spans.len() as u32).to_ne_bytes());
        for span in spans {
            out.extend_from_slice([span.address.to_ne_bytes(), span.len.to_ne_bytes()].as_flattened());
        }
    };
    if source.enter(&mut put).is_none() {
        // No spans means "never mind".
        put(&[]);
    }
}

/// The bytes that follow a count.
pub(super) fn list_len(count: [u8; 4]) -> Result<usize, Error> {
    let count = u32::from_ne_bytes(count) as usize;
    if count > Slice::MAX_SPANS {
        return Err(Error::Protocol(format!("a slice has {count} spans, but the limit is {}", Slice::MAX_SPANS)));
    }
    Ok(count * size_of::<Span>())
}

/// A way to read the peer's memory.
pub(crate) trait PeerReader: Send + Sync + 'static {
    fn regions(&self) -> &PeerRegions;

    /// How much it reads before a more urgent slice may have the thread.
    fn step_bytes(&self) -> usize;

    /// `large` is [`Sink::is_large`].
    ///
    /// # Safety
    ///
    /// `from` must lie in the peer's regions, and `to` must be as long and lie behind an entered gate.
    unsafe fn read(&self, from: &mut [Span], to: &mut [Span], large: bool) -> Result<(), Error>;
}

/// The peer's regions at its own addresses, each with the address at which this process has mapped it, if it has.
pub(crate) struct PeerRegions(Vec<(Span, Option<usize>)>);

impl PeerRegions {
    pub(crate) fn new(mut regions: Vec<(Span, Option<usize>)>) -> Self {
        regions.sort_by_key(|(region, ours)| (region.address, ours.is_some()));
        Self(regions)
    }

    /// Gives none unless the span lies within one region. Regions may overlap, as one does with what it has grown to.
    fn find(&self, span: Span) -> Option<&(Span, Option<usize>)> {
        let holds = |region: &Span| {
            let room = region.len.saturating_sub(span.address - region.address);
            (1..=room).contains(&span.len)
        };
        let before = &self.0[..self.0.partition_point(|(region, _)| region.address <= span.address)];
        before.iter().rev().find(|(region, _)| holds(region))
    }

    /// Where the spans lie in this process, if all of them are mapped.
    pub(crate) fn mapped(&self, spans: &[Span]) -> Option<Vec<Span>> {
        let translate = |&span: &Span| {
            let &(region, ours) = self.find(span)?;
            Some(Span { address: ours? + (span.address - region.address), ..span })
        };
        spans.iter().map(translate).collect()
    }
}

/// A slice that is being copied out of the peer's memory.
pub(crate) struct Pull {
    pub(super) slice: Slice,
    from: Vec<Span>,
    /// The first span that is not done.
    next: usize,
    sink: Sink,
}

impl Pull {
    pub(super) fn new(slice: Slice, list: &[u8], regions: &PeerRegions, sink: Sink) -> Result<Self, Error> {
        let wrong = || Error::Protocol("a slice points outside its memory, or has the wrong size".into());
        let mut from = Vec::with_capacity(list.len() / size_of::<Span>());
        let mut total = 0usize;
        for &[address, len] in list.as_chunks::<WORD>().0.as_chunks().0 {
            let span = Span { address: usize::from_ne_bytes(address), len: usize::from_ne_bytes(len) };
            regions.find(span).ok_or_else(wrong)?;
            from.push(span);
            total = total.saturating_add(span.len);
        }
        if !from.is_empty() && total != sink.remaining() {
            return Err(wrong());
        }
        Ok(Self { slice, from, next: 0, sink })
    }

    pub(super) fn due(&self) -> Due {
        Some(self.sink.deadline())
    }

    pub(super) fn is_large(&self) -> bool {
        self.sink.is_large()
    }

    /// Copies some more. Returns whether that was the last, as it is once the sink's gate has closed.
    pub(crate) fn step(&mut self, reader: &dyn PeerReader) -> Result<bool, Error> {
        if self.from.is_empty() {
            return Ok(true);
        }
        let bytes = self.sink.remaining().min(reader.step_bytes());
        let from = &mut self.from[self.next..];
        // SAFETY: the spans were checked, the gate is entered, and both lists are cut to one length.
        let read =
            |to: &[Span]| unsafe { reader.read(&mut front(from, bytes), &mut front(to, bytes), self.sink.is_large()) };
        if self.sink.enter(read).transpose()?.is_none() {
            return Ok(true);
        }
        self.next += consume(from, bytes);
        self.sink.advance(bytes);
        Ok(self.sink.remaining() == 0)
    }
}

/// The spans of the first `bytes` bytes.
fn front(spans: &[Span], mut bytes: usize) -> Vec<Span> {
    let cut = |span: &Span| {
        let len = span.len.min(bytes);
        bytes -= len;
        (len > 0).then_some(Span { len, ..*span })
    };
    spans.iter().map_while(cut).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_spans_inside_one_region_are_translated() {
        let span = |address, len| Span { address, len };
        let regions =
            PeerRegions::new(vec![(span(200, 100), Some(7000)), (span(100, 100), Some(9000)), (span(210, 10), None)]);
        assert_eq!(regions.mapped(&[span(100, 100), span(299, 1)]), Some(vec![span(9000, 100), span(7099, 1)]));
        assert_eq!(regions.mapped(&[span(100, 100), span(211, 1)]), None);
        for outside in
            [span(99, 2), span(199, 2), span(300, 1), span(150, 0), span(150, usize::MAX), span(usize::MAX, 1)]
        {
            assert_eq!(regions.find(outside), None);
        }
    }
}
