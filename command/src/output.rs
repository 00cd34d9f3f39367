//! Standard output, which is text for a person or one JSON document, and the log on standard error.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use serde::Serialize;
use serde_json::{Value, json};

use crate::failure::Result;

static LOGS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub struct Output {
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    /// Prints text at once, unless JSON was asked for.
    pub fn text(self, text: &str) -> Result<()> {
        if !self.json {
            let mut stdout = io::stdout().lock();
            stdout.write_all(printable(text).as_bytes())?;
            stdout.flush()?;
        }
        Ok(())
    }

    /// Prints the command's result in the form that was asked for.
    pub fn result(self, document: &impl Serialize, text: &str) -> Result<()> {
        if self.json {
            writeln!(io::stdout(), "{}", serde_json::to_string(document)?)?;
        }
        self.text(text)
    }
}

/// Tells the user what is going on, on standard error.
pub fn progress(line: &str) {
    if logs_json() {
        return log(json!({ "message": line }));
    }
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// From now on, each line of the log is a JSON object.
pub fn log_as_json() {
    LOGS_JSON.store(true, Relaxed);
}

pub fn logs_json() -> bool {
    LOGS_JSON.load(Relaxed)
}

/// Writes an object to the log, with the time.
pub fn log(mut entry: Value) {
    entry["time"] = json!(jiff::Timestamp::now().to_string());
    let _ = io::stderr().write_all(format!("{entry}\n").as_bytes());
}

/// Text from a model, a peer or a file must not be able to steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{FFFD}")
}

pub fn size(bytes: usize) -> String {
    indicatif::BinaryBytes(bytes as u64).to_string()
}
