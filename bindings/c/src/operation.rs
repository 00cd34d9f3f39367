//! Hand-offs and meetings that are under way, and what they end with.

use std::{
    ffi::{c_char, c_void},
    sync::Arc,
    time::Duration,
};

use kvfabric::Report;
use kvfabric_handles::{Kind, Operation, Outcome, Result};

use crate::{
    boundary::{array, free, give, given, text},
    kvf_peers, kvf_sequence, kvf_status,
    status::guard,
};

/// For kvf_release: all of the sequence's tokens.
pub const KVF_ALL_TOKENS: usize = 4_294_967_295;

/// A send, a receive, a batch write or a meeting. It goes on whether or not it is waited for.
pub struct kvf_operation(pub(crate) Operation);

/// Lets the positions before `end` of `layer` go: they are written, and will not be again. It returns at once.
///
/// On a GPU they go once the `cudaStream_t` `stream` has done what it has queued. On the host it is ignored. A slot
/// waits for KVF_ALL_TOKENS, and so does a row or an opaque page that goes on past `end`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_release(
    send: Option<&kvf_operation>,
    layer: usize,
    end: usize,
    stream: *mut c_void,
) -> kvf_status {
    // SAFETY: the caller vouches for the stream.
    guard(|| unsafe { given(send, "send")?.0.release(layer, end, stream) })
}

/// Lengthens a send to `sequence`, whose table must start with the one that it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_extend(send: Option<&kvf_operation>, sequence: kvf_sequence) -> kvf_status {
    guard(|| {
        let send = &given(send, "send")?.0;
        let skipped = send.pages_to_skip();
        // SAFETY: the caller vouches for the table during this call.
        send.extend(unsafe { sequence.read(0, skipped.first().copied().unwrap_or(0))? }, &skipped)
    })
}

/// Releases what is left, as kvf_release does, and sends a note of up to 64 KiB along. It returns at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_commit(
    send: Option<&kvf_operation>,
    note: *const c_void,
    note_bytes: usize,
    stream: *mut c_void,
) -> kvf_status {
    // SAFETY: the caller vouches for the note and the stream.
    guard(|| unsafe { given(send, "send")?.0.commit(array(note.cast(), note_bytes, "note")?, stream) })
}

/// How the operation ended, or KVF_PENDING if it has not within `timeout_s`. 0 polls, and a negative one never passes.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_wait(operation: Option<&kvf_operation>, timeout_s: f64) -> kvf_status {
    within(timeout_s, |timeout| Ok(given(operation, "operation")?.0.wait(timeout).transpose()?.is_some()))
}

/// Like kvf_wait, but it keeps the core busy and moves slices meanwhile, which spares a short hand-off its wake-ups.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_spin(operation: Option<&kvf_operation>, timeout_s: f64) -> kvf_status {
    within(timeout_s, |timeout| Ok(given(operation, "operation")?.0.spin(timeout).transpose()?.is_some()))
}

/// `wait` returns whether what it waited for has come.
pub(crate) fn within(timeout_s: f64, wait: impl FnOnce(Duration) -> Result<bool>) -> kvf_status {
    let timeout = Duration::try_from_secs_f64(timeout_s).unwrap_or(Duration::MAX);
    let mut pending = false;
    let status = guard(|| wait(timeout).map(|has_come| pending = !has_come));
    if pending { kvf_status::KVF_PENDING } else { status }
}

/// Ends it, and tells the other side `reason`. It returns once the pages are the caller's again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_cancel(operation: Option<&kvf_operation>, reason: *const c_char) -> kvf_status {
    guard(|| {
        // SAFETY: the caller vouches for the string.
        given(operation, "operation")?.0.cancel(&unsafe { text(reason, "reason")? });
        Ok(())
    })
}

/// Cancels it first, unless it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_operation_free(operation: Option<Box<kvf_operation>>) {
    free(operation, |_| {});
}

/// The peers of a meeting that has ended.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_peers_of(meeting: Option<&kvf_operation>, out: Option<&mut *mut kvf_peers>) -> kvf_status {
    give(out, || match outcome(meeting)? {
        Outcome::Peers(remotes) => Ok(kvf_peers { remotes }),
        _ => Err(Kind::Argument.because("that is a hand-off, and only a meeting has peers")),
    })
}

/// A figure of a hand-off that has ended: "start" and "end" (the positions that moved), "bytes", "wire_bytes",
/// "rerouted", or "queued", "wire" and "exposed" in seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvf_report(
    handoff: Option<&kvf_operation>,
    name: *const c_char,
    value: Option<&mut f64>,
) -> kvf_status {
    guard(|| {
        // SAFETY: the caller vouches for the string.
        let (name, report) = (unsafe { text(name, "name")? }, &landed(handoff)?.0);
        *given(value, "value")? = match name.as_str() {
            "start" => report.tokens.start as f64,
            "end" => report.tokens.end as f64,
            "bytes" => report.bytes as f64,
            "wire_bytes" => report.wire_bytes as f64,
            "rerouted" => report.rerouted as f64,
            "queued" => report.queued.as_secs_f64(),
            "wire" => report.wire.as_secs_f64(),
            "exposed" => report.exposed.as_secs_f64(),
            _ => return Err(Kind::Argument.because(format!("a report has no figure {name:?}"))),
        };
        Ok(())
    })
}

/// The positions that moved in one group of a hand-off that has ended, from `start` up to `end`.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_report_group(
    handoff: Option<&kvf_operation>,
    group: usize,
    start: Option<&mut usize>,
    end: Option<&mut usize>,
) -> kvf_status {
    guard(|| {
        let groups = &landed(handoff)?.0.groups;
        let missing = || Kind::Argument.because(format!("group {group} is out of range: there are {}", groups.len()));
        let moved = groups.get(group).ok_or_else(missing)?.clone().unwrap_or_default();
        *given(start, "start")? = moved.start;
        *given(end, "end")? = moved.end;
        Ok(())
    })
}

/// The sender's note, from a receive that has ended. It is valid until the receive is freed.
#[unsafe(no_mangle)]
pub extern "C" fn kvf_note(
    receive: Option<&kvf_operation>,
    note: Option<&mut *const c_void>,
    note_bytes: Option<&mut usize>,
) -> kvf_status {
    guard(|| {
        let bytes = &landed(receive)?.1;
        (*given(note, "note")?, *given(note_bytes, "note_bytes")?) = (bytes.as_ptr().cast(), bytes.len());
        Ok(())
    })
}

fn outcome(operation: Option<&kvf_operation>) -> Result<Outcome> {
    let early = || Err(Kind::Argument.because("the operation has not ended; wait for it first"));
    given(operation, "operation")?.0.poll().unwrap_or_else(early)
}

pub(crate) fn landed(operation: Option<&kvf_operation>) -> Result<Arc<(Report, Vec<u8>)>> {
    match outcome(operation)? {
        Outcome::Handoff(landed) => Ok(landed),
        _ => Err(Kind::Argument.because("that is a meeting, and only a hand-off has a report")),
    }
}
