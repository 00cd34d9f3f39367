//! Reads and writes of whole units, on any kind of device.

use std::{io, slice, sync::Arc};

use kvfabric::pool::Segment;
use tokio::sync::oneshot;

use super::aio::{Aio, Direction};
use crate::shelf::UNIT;

/// A device that the calling thread itself reads and writes. No two calls overlap unless both read.
pub trait Blocking: Send + Sync {
    /// Its size.
    fn bytes(&self) -> u64;
    /// Fills all of `into`.
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// Writes all of `from`.
    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()>;
}

/// Memory that a read or a write owns while it is under way, even if nobody waits for it any more.
///
/// # Safety
///
/// The segment must consist of aligned units, and stay valid wherever the value moves. Nothing else may write it, nor
/// read it if it is given to a read.
pub(crate) unsafe trait Buffer: Send + 'static {
    fn segment(&self) -> Segment;
}

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Unit([u8; UNIT]);

/// A buffer of its own.
pub(crate) struct Scratch {
    _units: Vec<Unit>,
    segment: Segment,
}

impl Scratch {
    pub(crate) fn zeroed(units: usize) -> Self {
        let mut units = vec![Unit([0; UNIT]); units];
        Self { segment: Segment { address: units.as_mut_ptr() as usize, len: units.len() * UNIT }, _units: units }
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the segment is the vector's, which nothing else reaches.
        unsafe { slice::from_raw_parts_mut(self.segment.address as *mut u8, self.segment.len) }
    }
}

// SAFETY: moving a vector leaves its heap block in place.
unsafe impl Buffer for Scratch {
    fn segment(&self) -> Segment {
        self.segment
    }
}

pub(super) enum Device {
    Direct(Aio),
    Blocking(Arc<dyn Blocking>),
}

impl Device {
    pub(super) async fn read<B: Buffer>(&self, offset: u64, into: B) -> io::Result<B> {
        self.transfer(Direction::Read, offset, into).await
    }

    pub(super) async fn write<B: Buffer>(&self, offset: u64, from: B) -> io::Result<B> {
        self.transfer(Direction::Write, offset, from).await
    }

    async fn transfer<B: Buffer>(&self, direction: Direction, offset: u64, buffer: B) -> io::Result<B> {
        let segment @ Segment { address, len } = buffer.segment();
        match self {
            Self::Direct(aio) => {
                let (waiter, outcome) = oneshot::channel();
                let done = Box::new(move |outcome: io::Result<()>| drop(waiter.send(outcome.map(|()| buffer))));
                // SAFETY: `done` owns the buffer.
                unsafe { aio.start(direction, offset, segment, done) };
                outcome.await.map_err(io::Error::other)?
            }
            Self::Blocking(device) if direction == Direction::Read => {
                // SAFETY: the buffer is ours alone.
                device.read(offset, unsafe { slice::from_raw_parts_mut(address as *mut u8, len) }).map(|()| buffer)
            }
            Self::Blocking(device) => {
                // SAFETY: nothing writes the buffer.
                device.write(offset, unsafe { slice::from_raw_parts(address as *const u8, len) }).map(|()| buffer)
            }
        }
    }
}
