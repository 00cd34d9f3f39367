//! The rows of a trace that is CSV.

use std::io::Read;

use csv::StringRecord;

use super::{
    earliest::Earliest,
    format::{Columns, Row, is_named},
    text::{Fault, Text},
};

/// What the header said.
pub(super) struct Table {
    pub(super) columns: Columns,
    pub(super) separator: char,
    pub(super) width: usize,
}

impl Table {
    /// `rows` reads `text`, from after the header.
    pub(super) fn read(&self, text: &Text, rows: impl Read, requests: &mut Earliest) -> Result<(), Fault> {
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(self.separator as u8)
            .has_headers(false)
            .flexible(true)
            .from_reader(rows);
        let mut record = StringRecord::new();
        text.next_row();
        while !requests.has_enough() && reader.read_record(&mut record).map_err(|error| text.unreadable(&error))? {
            if let Some(row) = self.row(&record).map_err(|message| text.fault_in_row(message))? {
                requests.add(row).map_err(|message| text.fault_in_row(message))?;
            }
            text.next_row();
        }
        Ok(())
    }

    /// None for a blank row, or for the header again.
    fn row(&self, record: &StringRecord) -> Result<Option<Row>, String> {
        if self.has_swallowed_rows(record) {
            return Err("a quote opens here and swallows the rows that follow; close it or remove it".into());
        }
        let field = |column| record.get(column).unwrap_or_default().trim();
        let is_blank_from = |start| (start..record.len()).all(|column| field(column).is_empty());
        if is_blank_from(0) || is_named(field(self.columns.time), "timestamp") {
            return Ok(None);
        }
        if !is_blank_from(self.width) {
            let cure = "quote any that holds the separator, and close every quote";
            return Err(format!("it has more than the header's {} fields; {cure}", self.width));
        }
        self.columns.row(field, self.separator == ';').map(Some)
    }

    /// A quoted field may have several lines. But then no two of the record's lines are requests by themselves.
    fn has_swallowed_rows(&self, record: &StringRecord) -> bool {
        if !record.as_slice().contains('\n') {
            return false;
        }
        let is_request = |line: &&str| {
            let field = |column| line.split(self.separator).nth(column).unwrap_or_default().trim_matches([' ', '"']);
            self.columns.has_request(field)
        };
        let unquoted = Vec::from_iter(record).join(&self.separator.to_string());
        unquoted.lines().filter(is_request).nth(1).is_some()
    }
}
