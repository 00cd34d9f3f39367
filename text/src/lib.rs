//! Text files as people save them.

use std::{fs::File, io::Read, path::Path};

/// Reads UTF-8, or UTF-16 with a byte-order mark, with any kind of line end, and of up to `limit` bytes.
///
/// An error is a sentence, in which `what` names the file.
pub fn read(path: &Path, what: &str, limit: usize) -> Result<String, String> {
    let refuse = |fault: String| format!("the {what} {} {fault}", path.display());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(format!("cannot be read ({error}); check the path")))?;
    if bytes.len() > limit {
        let limit = if limit < 1 << 20 { format!("{limit} bytes") } else { format!("{} MiB", limit >> 20) };
        return Err(refuse(format!("is larger than the limit of {limit}; use a smaller one")));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return Err(refuse("is not UTF-8 text; save it as UTF-8".into()));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
