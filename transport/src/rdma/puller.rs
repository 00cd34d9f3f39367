//! The receiving side of a lane: it reads the slices that the peer offers into their sinks, in order.

use std::{
    collections::VecDeque,
    task::{Poll, Waker},
};

use kvfabric_cuda::Gpu;

use super::{
    chain::{Chain, Progress},
    queues::{Pair, Queues, Work},
};
use crate::{Error, Lease, Port, Slice, Span, frame};

/// The most slices that a sender may leave unanswered, which bounds what the receiver has to remember.
pub(super) const MOST_UNANSWERED: usize = 256;
/// Enough for 400 Gb/s over 80 µs. What is posted cannot be taken back, so more would only delay a cancel.
const MOST_BYTES_POSTED: usize = 4 << 20;

/// A slice that the owner has been asked about.
struct Admitted {
    slice: Slice,
    from: Vec<Span>,
    /// None if nobody wants the bytes.
    lease: Option<Lease>,
    progress: Progress,
    unposted: usize,
    unread: usize,
}

/// It holds leases on memory that the card is writing, so it must be dropped after the queues that it posts to.
pub(super) struct Puller {
    chain: Chain,
    /// The GPU that holds the sinks, if it sees the card's writes only after a flush.
    flush: Option<Gpu>,
    /// Called when the owner has room again.
    waker: Waker,
    offered: VecDeque<(frame::Header, Vec<Span>)>,
    admitted: VecDeque<Admitted>,
    /// The requests and the bytes of each chain under way, and their sums.
    chains: VecDeque<(usize, usize)>,
    requests: usize,
    bytes: usize,
}

impl Puller {
    pub(super) fn new(chain: Chain, flush: Option<Gpu>, waker: Waker) -> Self {
        let (offered, admitted, chains) = Default::default();
        Self { chain, flush, waker, offered, admitted, chains, requests: 0, bytes: 0 }
    }

    pub(super) fn is_reading(&self) -> bool {
        !self.chains.is_empty()
    }

    pub(super) fn offer(&mut self, header: frame::Header, from: Vec<Span>) -> Result<(), Error> {
        if self.offered.len() + self.admitted.len() >= MOST_UNANSWERED {
            return Err(Error::Protocol(format!("it left more than {MOST_UNANSWERED} slices unanswered")));
        }
        self.offered.push_back((header, from));
        Ok(())
    }

    /// Posts reads while there is room, and adds an answer to `answers` for each slice that is over.
    pub(super) fn advance(&mut self, queues: &Queues, port: &dyn Port, answers: &mut Vec<u8>) -> Result<(), Error> {
        loop {
            self.land(port, answers)?;
            if self.requests == queues.most_reads || self.bytes >= MOST_BYTES_POSTED {
                return Ok(());
            }
            if let Some(Admitted { from, lease: Some(lease), progress, unposted: unposted @ 1.., .. }) =
                self.admitted.back_mut()
            {
                let room = queues.most_reads - self.requests;
                let (requests, bytes) = self.chain.build((from, lease.spans()), progress, room, Work::Read as u64)?;
                // SAFETY: the reads fill the lease's spans, and it is kept until they complete or the queues are gone.
                unsafe { queues.post(Pair::Reads, requests.as_mut_ptr())? };
                self.chains.push_back((requests.len(), bytes));
                self.requests += requests.len();
                self.bytes += bytes;
                *unposted -= bytes;
            } else if !self.admit(port)? {
                return Ok(());
            }
        }
    }

    /// Call it for each completed [`Work::Read`].
    pub(super) fn note_read(&mut self) {
        let (requests, bytes) = self.chains.pop_front().expect("each chain completes once");
        self.requests -= requests;
        self.bytes -= bytes;
        self.admitted.iter_mut().find(|slice| slice.unread > 0).expect("a chain has a slice").unread -= bytes;
    }

    fn admit(&mut self, port: &dyn Port) -> Result<bool, Error> {
        let Some((header, _)) = self.offered.front() else { return Ok(false) };
        let slice = frame::slice_of(header);
        let Poll::Ready(sink) = frame::poll_place(slice, port, &self.waker)? else { return Ok(false) };
        let (_, from) = self.offered.pop_front().expect("it was there");
        let len = from.iter().map(|span| span.len).sum();
        if len != slice.len {
            return Err(Error::Protocol(format!("a slice has {} bytes, but its spans have {len}", slice.len)));
        }
        let lease = sink.into_lease();
        let unread = if lease.is_some() { len } else { 0 };
        self.admitted.push_back(Admitted {
            slice,
            from,
            lease,
            progress: Progress::default(),
            unposted: unread,
            unread,
        });
        Ok(true)
    }

    fn land(&mut self, port: &dyn Port, answers: &mut Vec<u8>) -> Result<(), Error> {
        let whole = self.admitted.iter().take_while(|slice| slice.unread == 0).count();
        if let Some(gpu) = self.flush.filter(|_| whole > 0) {
            gpu.flush_rdma_writes()?;
        }
        for Admitted { slice, lease, .. } in self.admitted.drain(..whole) {
            drop(lease);
            answers.push(port.landed(slice).into());
        }
        Ok(())
    }
}
