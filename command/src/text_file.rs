//! Text files as people save them.

use std::{fs::File, io::Read, path::Path};

use serde::{Deserialize, de::DeserializeOwned};

use crate::failure::{Failure, Result};

/// Reads UTF-8, or UTF-16 with a byte-order mark, with any kind of line end. `what` names the file in errors.
pub fn read(path: &Path, what: &str, limit: usize) -> Result<String> {
    let refuse = |fault: String| Failure::input(format!("the {what} {} {fault}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(format!("cannot be read ({error}); check the path")))?;
    if bytes.len() > limit {
        return Err(refuse(format!("is larger than the limit of {}; use a smaller one", crate::output::size(limit))));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return Err(refuse("is not UTF-8 text; save it as UTF-8".into()));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Reads a JSON file whose field `version` may be up to `newest`.
pub fn read_json<T: DeserializeOwned>(path: &Path, what: &str, newest: u32, limit: usize) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let (text, name) = (read(path, what, limit)?, path.display());
    let refuse = |error| Failure::input(format!("{name} is no {what} of kvfabric's ({error}); check the file"));
    match serde_json::from_str(&text).map_err(refuse)? {
        Versioned { version } if version > newest => Err(Failure::input(format!(
            "the {what} {name} has version {version}, and this program reads up to {newest}; upgrade it"
        ))),
        _ => serde_json::from_str(&text).map_err(refuse),
    }
}
