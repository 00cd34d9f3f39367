//! Keeps a forked child from holding this process's sockets open.
//!
//! Close-on-exec does not help a child that never calls `exec`, such as one of Python's `multiprocessing`. It would keep
//! the port taken after the fabric has closed, and keep peers from seeing that this process has died.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::{
        Once,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
};

/// Linux's default for the highest limit on open files.
const DESCRIPTORS: usize = 1 << 20;

/// For each descriptor, the inode of the last socket of ours that had it. An entry outlives its socket, since the
/// descriptor's next owner has another inode.
static INODES: [AtomicU32; DESCRIPTORS] = [const { AtomicU32::new(0) }; DESCRIPTORS];
static END: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn keep_from_children(socket: impl AsFd) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler takes no lock and allocates nothing, as one that runs after a fork must.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(let_go)) });
    let descriptor = socket.as_fd().as_raw_fd();
    if let (Some(entry), Some(inode)) = (INODES.get(descriptor as usize), socket_inode(descriptor)) {
        entry.store(inode, Relaxed);
        END.fetch_max(descriptor as usize + 1, Relaxed);
    }
}

fn socket_inode(descriptor: RawFd) -> Option<u32> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and has filled `status` if it succeeds.
    let status = unsafe { (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino as u32)
}

/// Each socket is replaced and not closed, so that whatever owns its number in the child can still close that.
extern "C" fn let_go() {
    for (descriptor, inode) in (0..).zip(&INODES[..END.load(Relaxed)]) {
        let inode = inode.swap(0, Relaxed);
        if inode != 0 && socket_inode(descriptor) == Some(inode) {
            // SAFETY: the descriptor is a socket of ours, and no thread that used it exists in the child.
            unsafe {
                let stand_in = libc::eventfd(0, libc::EFD_CLOEXEC);
                libc::dup3(stand_in, descriptor, libc::O_CLOEXEC);
                libc::close(stand_in);
            }
        }
    }
}
