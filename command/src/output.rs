//! Standard output: either text for a person, or one JSON document.

use std::io::{self, Write};

use serde::Serialize;

pub use crate::printable::printable;
use crate::{failure::Result, log};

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
    log::say(line);
}

/// The progress of something that is tried again and again. A line is said once, until another comes between.
#[derive(Default)]
pub struct Retries {
    last_line: Option<String>,
}

impl Retries {
    pub fn failed(&mut self, line: String) {
        if self.last_line.as_ref() != Some(&line) {
            progress(&line);
            self.last_line = Some(line);
        }
    }

    /// Says whether the try before had failed.
    pub fn succeeded(&mut self) -> bool {
        self.last_line.take().is_some()
    }
}

pub fn size(bytes: usize) -> String {
    indicatif::BinaryBytes(bytes as u64).to_string()
}
