//! One queue for the ends of any number of operations.

use std::ffi::c_int;

use kvfabric_handles::Queue;

use crate::{
    boundary::{free, give, given},
    kvf_id, kvf_operation, kvf_status,
    operation::within,
    status::guard,
};

/// Gives the ids of operations as they end. It can serve several fabrics.
pub struct kvf_queue(Queue);

/// An empty queue.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_new(out: Option<&mut *mut kvf_queue>) -> kvf_status {
    give(out, || Queue::new().map(kvf_queue))
}

/// A descriptor for poll or epoll that is readable while an id may be waiting, or else -1. Neither read nor close it.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_descriptor(queue: Option<&kvf_queue>) -> c_int {
    queue.and_then(|queue| queue.0.descriptor().ok()).unwrap_or(-1)
}

/// Has the queue give `id` once, when the operation has ended or been freed. kvf_wait then says how it ended.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_add(
    queue: Option<&kvf_queue>,
    operation: Option<&kvf_operation>,
    id: kvf_id,
) -> kvf_status {
    guard(|| given(queue, "queue")?.0.add(&given(operation, "operation")?.0, id.whole()))
}

/// The next id, or KVF_PENDING if there is none within `timeout_s`. 0 polls, and a negative one never passes.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_next(queue: Option<&kvf_queue>, timeout_s: f64, id: Option<&mut kvf_id>) -> kvf_status {
    within(timeout_s, |timeout| {
        let id = given(id, "id")?;
        let Some(next) = given(queue, "queue")?.0.next(timeout)? else { return Ok(false) };
        *id = kvf_id { high: (next >> 64) as u64, low: next as u64 };
        Ok(true)
    })
}

/// Its operations go on.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_queue_free(queue: Option<Box<kvf_queue>>) {
    free(queue, |_| {});
}
