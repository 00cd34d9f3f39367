//! The log on standard error: sentences, or a JSON object on each line.

use std::{
    io::{self, Write},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::printable::printable;

const QUEUED_LINES: usize = 8192;
const FLUSH_WITHIN: Duration = Duration::from_secs(1);

static IS_JSON: AtomicBool = AtomicBool::new(false);
static QUEUE: OnceLock<SyncSender<String>> = OnceLock::new();
static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicUsize = AtomicUsize::new(0);

pub fn use_json() {
    IS_JSON.store(true, Relaxed);
}

pub fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

pub fn say(sentence: &str) {
    write(line_of(sentence));
}

/// Writes an object, with the time.
pub fn record(entry: Value) {
    write(timed(entry));
}

/// From now on a thread writes the lines. If its reader stalls, they are dropped and counted, and nobody waits.
pub fn detach() -> io::Result<()> {
    let (queue, lines) = mpsc::sync_channel::<String>(QUEUED_LINES);
    thread::Builder::new().name("log".into()).spawn(move || {
        for mut line in lines {
            let dropped = DROPPED.swap(0, Relaxed);
            if dropped > 0 {
                line += &line_of(&format!("{dropped} lines were dropped, since the log was not read in time"));
            }
            let _ = io::stderr().write_all(line.as_bytes());
            UNWRITTEN.fetch_sub(1, Relaxed);
        }
    })?;
    let _ = QUEUE.set(queue);
    Ok(())
}

/// Gives that thread a moment to write what is left.
pub fn flush() {
    let deadline = Instant::now() + FLUSH_WITHIN;
    while UNWRITTEN.load(Relaxed) > 0 && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

fn line_of(sentence: &str) -> String {
    if is_json() { timed(json!({ "message": sentence })) } else { printable(sentence) + "\n" }
}

fn timed(mut entry: Value) -> String {
    entry["time"] = json!(jiff::Timestamp::now().to_string());
    format!("{entry}\n")
}

fn write(line: String) {
    let Some(queue) = QUEUE.get() else { return drop(io::stderr().write_all(line.as_bytes())) };
    UNWRITTEN.fetch_add(1, Relaxed);
    if queue.try_send(line).is_err() {
        UNWRITTEN.fetch_sub(1, Relaxed);
        DROPPED.fetch_add(1, Relaxed);
    }
}
