//! A trace's file as a stream of UTF-8 lines, which knows how far it has been read.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// It bounds the memory that one row can take.
pub(super) const MAX_ROW_BYTES: usize = 16 << 20;

pub(super) struct Fault {
    pub(super) line: usize,
    pub(super) message: String,
}

/// A read never goes past a line's end, so a parser with a buffer is on the line that this is on.
pub(super) struct Text(RefCell<Stream>);

struct Stream {
    bytes: BufReader<Box<dyn Read>>,
    /// The line of the last byte that was read.
    line: usize,
    last_byte: u8,
    /// The first line that is not empty, since the row before.
    row_line: Option<usize>,
    row_bytes: usize,
}

impl Text {
    /// An error completes a sentence about the file.
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        let unpacked = unpack(path).map_err(|error| match error {
            niffler::Error::IOError(error) => format!("cannot be read ({error}); check the path"),
            niffler::Error::FileTooShort => "is empty, or is no file; check the path".into(),
            other => format!("cannot be unpacked ({other})"),
        })?;
        let decoded =
            DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(unpacked);
        let bytes = BufReader::new(Box::new(decoded) as Box<dyn Read>);
        Ok(Self(RefCell::new(Stream { bytes, line: 0, last_byte: b'\n', row_line: None, row_bytes: 0 })))
    }

    /// Says that a row has ended.
    pub(super) fn next_row(&self) {
        let mut stream = self.0.borrow_mut();
        stream.row_line = None;
        stream.row_bytes = 0;
    }

    /// A fault on the line that is being read.
    pub(super) fn fault_here(&self, message: String) -> Fault {
        Fault { line: self.0.borrow().line.max(1), message }
    }

    /// A fault on the line where the row began.
    pub(super) fn fault_in_row(&self, message: String) -> Fault {
        let stream = self.0.borrow();
        Fault { line: stream.row_line.unwrap_or(stream.line.max(1)), message }
    }

    pub(super) fn unreadable(&self, error: &impl ToString) -> Fault {
        self.fault_in_row(error.to_string())
    }
}

impl Read for &Text {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.borrow_mut().read(into)
    }
}

impl Stream {
    fn unread(&mut self) -> io::Result<&[u8]> {
        let damaged = |error| io::Error::other(format!("the file cannot be read on ({error}); check that it is whole"));
        self.bytes.fill_buf().map_err(damaged)
    }

    /// Every kind of line end becomes `\n`.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.last_byte == b'\r' && self.unread()?.first() == Some(&b'\n') {
            self.bytes.consume(1);
            self.last_byte = b'\n';
        }
        let unread = self.unread()?;
        let fitting = &unread[..unread.len().min(into.len())];
        let piece = fitting.split_inclusive(|&byte| is_line_end(byte)).next().unwrap_or_default();
        let Some(&last_byte) = piece.last() else { return Ok(0) };
        let piece_bytes = piece.len();
        let into = &mut into[..piece_bytes];
        into.copy_from_slice(piece);
        self.bytes.consume(piece_bytes);

        self.line += usize::from(is_line_end(self.last_byte));
        self.last_byte = last_byte;
        self.row_bytes += piece_bytes;
        if is_line_end(last_byte) {
            into[piece_bytes - 1] = b'\n';
        }
        if into != b"\n" {
            self.row_line.get_or_insert(self.line);
        }
        if into.contains(&0) {
            let cure = "give one CSV or JSON file, plain or compressed with gzip, bzip2, xz or zstd";
            return Err(io::Error::other(format!("it is not text; {cure}")));
        }
        if self.row_bytes > MAX_ROW_BYTES {
            let limit = MAX_ROW_BYTES >> 20;
            return Err(io::Error::other(format!(
                "no request ends within {limit} MiB; look for a quote that is not closed"
            )));
        }
        Ok(piece_bytes)
    }
}

fn unpack(path: &Path) -> Result<Box<dyn Read>, niffler::Error> {
    Ok(match niffler::sniff(Box::new(File::open(path)?))? {
        // niffler's own decoder would stop silently after the first of several streams.
        (packed, niffler::Format::Lzma) => Box::new(liblzma::read::XzDecoder::new_multi_decoder(packed)),
        (packed, _) => niffler::get_reader(packed)?.0,
    })
}

fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}
