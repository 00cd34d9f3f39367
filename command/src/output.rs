//! Standard output: either text for a person, or one JSON document.

use std::io::{self, Write};

use serde::Serialize;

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

/// Text from a model, a peer or a file must not be able to steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{FFFD}")
}

pub fn size(bytes: usize) -> String {
    indicatif::BinaryBytes(bytes as u64).to_string()
}
