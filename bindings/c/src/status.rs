//! Error codes, their messages, and the guard that keeps panics on this side.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
};

use kvfabric_handles::{Failure, Kind, Result};

/// How a call ended. Later versions may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum kvf_status {
    /// Success.
    KVF_OK = 0,
    /// Only from a wait: what it waited for goes on.
    KVF_PENDING = 1,
    /// An argument or a setting cannot work.
    KVF_ARGUMENT = 2,
    /// A tensor's shape, strides or device cannot work.
    KVF_TENSOR = 3,
    /// A page id is out of range, or in use by another hand-off.
    KVF_PAGE = 4,
    /// The two sides, or the ranks of one, disagree.
    KVF_MISMATCH = 5,
    /// A peer cannot be reached, or is gone.
    KVF_PEER = 6,
    /// The hand-off's time-out passed.
    KVF_DEADLINE = 7,
    /// One of the sides gave the hand-off up.
    KVF_CANCELLED = 8,
    /// Memory, a GPU or a limit has run out.
    KVF_RESOURCE = 9,
    /// The fabric has been freed, or belongs to the parent of this process.
    KVF_CLOSED = 10,
    /// A fault in kvfabric.
    KVF_INTERNAL = 11,
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Why this thread's latest failed call failed, in UTF-8. It is never null, and is valid until its next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) fn guard(call: impl FnOnce() -> Result<()>) -> kvf_status {
    use kvf_status::*;
    let (status, message) = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return KVF_OK,
        Ok(Err(Failure(kind, message))) => match kind {
            Kind::Argument => (KVF_ARGUMENT, message),
            Kind::Tensor => (KVF_TENSOR, message),
            Kind::Page => (KVF_PAGE, message),
            Kind::Mismatch => (KVF_MISMATCH, message),
            Kind::Peer | Kind::Miss => (KVF_PEER, message),
            Kind::Deadline => (KVF_DEADLINE, message),
            Kind::Cancelled => (KVF_CANCELLED, message),
            Kind::Resource => (KVF_RESOURCE, message),
            Kind::Closed => (KVF_CLOSED, message),
        },
        Err(_) => (KVF_INTERNAL, "kvfabric panicked; standard error says where".to_owned()),
    };
    let _ = LAST_ERROR.try_with(|text| text.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(guard(|| panic!("on purpose")), kvf_status::KVF_INTERNAL);
        assert!(LAST_ERROR.with_borrow(|text| text.to_string_lossy().contains("panicked")));
    }
}
