//! Reads public trace formats as a stream. The names of the fields say which format a file has.

mod earliest;
mod fields;
mod format;
mod json;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::{
    io::{BufRead, BufReader},
    path::Path,
};

pub(super) use earliest::MAX_REQUESTS;
use earliest::{Earliest, LOOK_AHEAD};
use format::Columns;
pub use format::Overrides;
pub(super) use format::TimeUnit;
use text::{Fault, Text};

use super::item::Item;
use crate::{
    failure::{Failure, Result},
    output,
};

/// The header must be among this many first lines. Those before it are a title.
const HEADER_WITHIN: usize = 20;
const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];

/// The `first` requests by time, or all of them, with times from 0.
pub fn read(path: &Path, first: Option<usize>, overrides: Overrides) -> Result<Vec<Item>> {
    let name = path.display();
    let text = Text::open(path).map_err(|fault| Failure::input(format!("the trace {name} {fault}")))?;
    let mut requests = Earliest::new(first);
    parse(&text, overrides, &mut requests)
        .map_err(|Fault { line, message }| Failure::input(format!("line {line} of {name}: {message}")))?;
    if requests.empty > 0 {
        output::progress(&format!(
            "Leaving out {} requests of {name} that have no prompt or no answer",
            requests.empty
        ));
    }
    if requests.has_enough() {
        output::progress(&format!(
            "Leaving the rest of {name} unread, since {LOOK_AHEAD} rows held no earlier request"
        ));
    }
    match requests.into_items() {
        items if items.is_empty() => Err(Failure::input(format!("{name} has 0 requests; check the file"))),
        items => Ok(items),
    }
}

fn parse(text: &Text, overrides: Overrides, requests: &mut Earliest) -> Result<(), Fault> {
    let mut reader = BufReader::new(text);
    // If no line is a known header, the first of those with most fields was probably meant as one.
    let mut likeliest_names = Vec::new();
    let mut likeliest_line = 1;
    for line_number in 1..=HEADER_WITHIN {
        let start = reader.fill_buf().map_err(|error| text.unreadable(&error))?;
        if matches!(start.trim_ascii_start().first(), Some(b'{' | b'[')) {
            return json::read(text, reader, overrides, requests);
        }
        let mut line = String::new();
        reader.read_line(&mut line).map_err(|error| text.unreadable(&error))?;
        for separator in SEPARATORS {
            let names = Vec::from_iter(line.split(separator).map(|name| name.trim().to_owned()));
            let found = Columns::find(&names, overrides).map_err(|message| Fault { line: line_number, message })?;
            if let Some(columns) = found {
                return table::Table { columns, separator, width: names.len() }.read(text, reader, requests);
            }
            if names.len() > likeliest_names.len() {
                likeliest_names = names;
                likeliest_line = line_number;
            }
        }
        text.next_row();
    }
    Err(Fault { line: likeliest_line, message: format!("no known header: {}", format::explain(&likeliest_names)) })
}
