//! The files that a command is given.

use std::path::Path;

use serde::{Deserialize, de::DeserializeOwned};

use crate::failure::{Failure, Result};

/// See [`kvfabric_text::read`].
pub fn read(path: &Path, what: &str, limit: usize) -> Result<String> {
    kvfabric_text::read(path, what, limit).map_err(Failure::input)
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
