//! Linux's own asynchronous I/O. Containers allow it, while their default filters forbid `io_uring`.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    ptr,
    sync::{Arc, Weak},
    thread,
};

use kvfabric::pool::Segment;

/// The most transfers under way. Callers keep below it.
pub(super) const DEPTH: usize = 128;

/// With the kernel's numbers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Read = 0,
    Write = 1,
}

pub(super) type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

/// `struct iocb` of `linux/aio_abi.h`.
#[derive(Default)]
#[repr(C)]
struct Control {
    data: u64,
    key_and_flags: u64,
    opcode: u16,
    priority: i16,
    file: u32,
    address: u64,
    len: u64,
    offset: u64,
    unused: [u64; 2],
}

/// `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Event {
    data: u64,
    control: u64,
    result: i64,
    unused: i64,
}

struct UnderWay {
    len: usize,
    done: Done,
}

pub(super) struct Aio {
    file: File,
    context: Arc<libc::c_ulong>,
}

impl Aio {
    /// The file should be open for direct I/O, without which each transfer blocks its caller.
    pub(super) fn new(file: File) -> io::Result<Self> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes only `context`.
        checked(unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) })?;
        let aio = Self { file, context: Arc::new(context) };
        let context = Arc::downgrade(&aio.context);
        thread::Builder::new().name("store-disk".into()).spawn(move || reap(&context))?;
        Ok(aio)
    }

    /// `done` is called on another thread, unless the transfer cannot start.
    ///
    /// # Safety
    ///
    /// The segment must be the transfer's alone until `done` is called.
    pub(super) unsafe fn start(&self, direction: Direction, offset: u64, segment: Segment, done: Done) {
        let under_way = Box::into_raw(Box::new(UnderWay { len: segment.len, done }));
        let mut control = Control {
            data: under_way as u64,
            opcode: direction as u16,
            file: self.file.as_raw_fd() as u32,
            address: segment.address as u64,
            len: segment.len as u64,
            offset,
            ..Control::default()
        };
        let mut list = [&raw mut control];
        // SAFETY: the kernel copies the control block during the call, and the caller vouches for the segment.
        let submitted = checked(unsafe { libc::syscall(libc::SYS_io_submit, *self.context, 1, list.as_mut_ptr()) });
        if let Err(error) = submitted {
            // SAFETY: the kernel has not taken it, so no event will name it.
            (unsafe { Box::from_raw(under_way) }.done)(Err(error));
        }
    }
}

impl Drop for Aio {
    fn drop(&mut self) {
        // SAFETY: it only ends our own context, after what is under way. That also wakes the thread.
        unsafe { libc::syscall(libc::SYS_io_destroy, *self.context) };
    }
}

fn reap(context: &Weak<libc::c_ulong>) {
    let mut events = [Event::default(); DEPTH];
    while let Some(context) = context.upgrade().map(|context| *context) {
        let no_timeout = ptr::null::<libc::timespec>();
        // SAFETY: the kernel writes at most `DEPTH` events.
        let reaped =
            unsafe { libc::syscall(libc::SYS_io_getevents, context, 1, DEPTH, events.as_mut_ptr(), no_timeout) };
        let count = match checked(reaped) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            Err(_) => return,
        };
        for event in &events[..count] {
            // SAFETY: `start` made it, and each transfer has one event.
            let UnderWay { len, done } = *unsafe { Box::from_raw(event.data as *mut UnderWay) };
            done(match event.result {
                ..0 => Err(io::Error::from_raw_os_error(-event.result as i32)),
                moved if moved as usize == len => Ok(()),
                _ => Err(io::Error::other("only a part of the bytes moved")),
            });
        }
    }
}

fn checked(result: libc::c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
