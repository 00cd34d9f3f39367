//! Calls on a stream socket that never wait. Each returns the bytes that it moved, and 0 if it would have had to.

use std::{
    io, mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

use crate::{Error, Sink, Source, Span, fork};

/// The most spans that Linux takes in one vectored call.
pub(crate) const MAX_IOV: usize = libc::UIO_MAXIOV as usize;
/// About what one call moves before a more urgent slice may have the thread.
const CALL_BYTES: usize = 1 << 20;
/// The step in which the rest of an unwanted slice is padded or skipped.
const SCRAP_BYTES: usize = 64 << 10;

pub(crate) struct Socket(OwnedFd);

impl Socket {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        fork::keep_from_children(&fd);
        Self(fd)
    }

    /// What has arrived can still be read.
    pub(super) fn shut_down(&self) {
        // It fails only if the connection is gone already.
        let _ = shutdown(self, Shutdown::Both);
    }

    pub(super) fn read(&self, bytes: &mut [u8]) -> Result<usize, Error> {
        progress(recv(self, bytes, RecvFlags::DONTWAIT).map(|(len, _)| len).map_err(Into::into))
    }

    /// With `more`, TCP holds the bytes back for the write that follows.
    pub(super) fn write(&self, bytes: &[u8], more: bool) -> Result<usize, Error> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL | if more { SendFlags::MORE } else { SendFlags::empty() };
        progress(send(self, bytes, flags).map_err(Into::into))
    }

    /// If the source's gate has closed, zeros complete the frame, so that the next one is understood.
    pub(super) fn write_source(&self, source: &mut Source) -> Result<usize, Error> {
        let written = source.enter(|spans| {
            let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            // SAFETY: the gate is entered, so the kernel may read the spans.
            progress(checked(unsafe { libc::sendmsg(self.0.as_raw_fd(), &message(spans), flags) }))
        });
        let written = written.unwrap_or_else(|| self.write(&vec![0; source.remaining().min(SCRAP_BYTES)], false))?;
        source.advance(written);
        Ok(written)
    }

    /// If the sink's gate has closed, the bytes are thrown away.
    pub(super) fn read_sink(&self, sink: &mut Sink) -> Result<usize, Error> {
        let read = sink.enter(|spans| {
            // SAFETY: the gate is entered, so the kernel may write the spans.
            progress(checked(unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut message(spans), libc::MSG_DONTWAIT) }))
        });
        let read = read.unwrap_or_else(|| self.read(&mut vec![0; sink.remaining().min(SCRAP_BYTES)]))?;
        sink.advance(read);
        Ok(read)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn message(spans: &[Span]) -> libc::msghdr {
    // SAFETY: all zeros is a valid `msghdr`: no address, no data and no control message.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    let mut bytes = 0;
    let is_needed = |span: &&Span| {
        bytes += span.len;
        bytes - span.len < CALL_BYTES
    };
    message.msg_iovlen = spans.iter().take(MAX_IOV).take_while(is_needed).count() as _;
    message
}

pub(crate) fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// A call that does not wait cannot be interrupted, and moves nothing only if the peer has closed.
fn progress(result: io::Result<usize>) -> Result<usize, Error> {
    match result {
        Ok(0) => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => Ok(other?),
    }
}
