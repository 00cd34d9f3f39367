//! A model's files, in a folder of the user's or in the hub's cache.

mod cache;
mod client;
mod hub;
pub(crate) mod json;
mod noise;
pub(crate) mod random;
mod source;
mod weights;

use std::path::{Path, PathBuf};

use hub::Fetcher;
pub use hub::{Hub, Progress};
pub(crate) use noise::Noise;
pub(crate) use source::{Source, Weights};
pub(crate) use weights::Tensor;

use crate::{Config, Error, Result};

const CONFIG: &str = "config.json";
const SMALL_FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

/// A model whose configuration has been read and found to be supported.
///
/// Opening one fetches only the small files, which is all that a [`Tokenizer`](crate::Tokenizer) needs.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: Config,
    origin: Option<Origin>,
    random: bool,
}

#[derive(Clone, Debug)]
struct Origin {
    hub: Hub,
    model: String,
    commit: String,
}

impl Checkpoint {
    /// Opens a folder, or else the hub's model of that id, with the hub's settings taken from the environment.
    ///
    /// `random:llama-8b` and `random:tiny` are built in. They have seeded random weights, no files and no tokenizer.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(model, &Hub::from_env())
    }

    /// As [`open`](Self::open), with the hub's settings given.
    pub fn open_with(model: impl AsRef<Path>, hub: &Hub) -> Result<Self> {
        let path = model.as_ref();
        if let Some(shape) = path.to_str().and_then(|name| name.strip_prefix(random::PREFIX)) {
            return Ok(Self { config: random::config(shape)?, folder: path.to_owned(), origin: None, random: true });
        }
        if path.is_dir() {
            if !path.join(CONFIG).exists() {
                return Err(Error::UnknownModel(format!(
                    "the folder {} has no {CONFIG}; name a folder that holds a Hugging Face checkpoint",
                    path.display()
                )));
            }
            return Ok(Self { config: Config::read(path)?, folder: path.to_owned(), origin: None, random: false });
        }
        match path.to_str().filter(|name| is_hub_id(name) && !path.exists()) {
            Some(model) => Self::fetch(model, hub),
            None => Err(Error::UnknownModel(format!(
                "the model {path:?} is neither a folder nor a hub id; name a checkpoint's folder or an id like owner/name"
            ))),
        }
    }

    fn fetch(model: &str, hub: &Hub) -> Result<Self> {
        let mut unwatched = |_: Progress<'_>| {};
        let mut fetcher = Fetcher::new(hub, model, &mut unwatched);
        let cached = fetcher.cached_commit(CONFIG);
        let commit = cached.clone().map_or_else(|| fetcher.latest_commit(CONFIG), Ok)?;
        let folder = fetcher.snapshot(&commit);
        fetcher.fetch(&commit, CONFIG)?;
        // An unsupported model is refused before anything more is fetched for it.
        Config::read(&folder)?;
        for file in SMALL_FILES {
            match fetcher.fetch(&commit, file) {
                Ok(_) => {}
                // Another client may have filled the cache without noting which files the model lacks.
                Err(_) if cached.is_some() && SMALL_FILES[..2].iter().all(|file| folder.join(file).exists()) => break,
                Err(error) => return Err(error),
            }
        }
        let origin = Origin { hub: hub.clone(), model: model.to_owned(), commit };
        Ok(Self { config: Config::read(&folder)?, folder, origin: Some(origin), random: false })
    }

    /// Downloads whatever weights are not on disk yet, calling `progress` as bytes arrive.
    ///
    /// [`Engine::load`](crate::Engine::load) does this too, without the reports.
    pub fn fetch_weights(&self, mut progress: impl FnMut(Progress<'_>)) -> Result<()> {
        let Some(Origin { hub, model, commit }) = &self.origin else { return Ok(()) };
        let mut fetcher = Fetcher::new(hub, model, &mut progress);
        if !self.folder.join(weights::INDEX).exists() && !fetcher.fetch(commit, weights::SINGLE)? {
            fetcher.fetch(commit, weights::INDEX)?;
        }
        for file in weights::file_names(&self.folder)? {
            if !fetcher.fetch(commit, &file)? {
                return Err(Error::Checkpoint(format!("{model} lists {file} but does not have it; use another model")));
            }
        }
        Ok(())
    }

    /// The folder that holds the files. Once the weights are fetched, another process can open it by this path.
    ///
    /// For a built-in model it is the name, which can be opened likewise.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The model's shape and limits.
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn is_random(&self) -> bool {
        self.random
    }
}

impl Hub {
    /// Fetches one file of any model, whether or not the engine can run it. Gives none if the model lacks the file.
    pub fn fetch_file(&self, model: &str, file: &str) -> Result<Option<PathBuf>> {
        if !is_hub_id(model) || !is_plain_name(file) {
            return Err(Error::UnknownModel(format!(
                "the model {model:?} is neither a path nor a hub id with a file {file:?}; use an id like owner/name"
            )));
        }
        let mut unwatched = |_: Progress<'_>| {};
        let mut fetcher = Fetcher::new(self, model, &mut unwatched);
        let commit = fetcher.cached_commit(CONFIG).map_or_else(|| fetcher.latest_commit(CONFIG), Ok)?;
        Ok(fetcher.fetch(&commit, file)?.then(|| fetcher.snapshot(&commit).join(file)))
    }
}

/// `name` or `owner/name`.
fn is_hub_id(text: &str) -> bool {
    text.split('/').count() <= 2 && text.split('/').all(is_plain_name)
}

/// Whether the text is safe as one part of a path or an address.
fn is_plain_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
