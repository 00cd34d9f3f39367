//! One entry of a flag that names workers or servers.

use std::{
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use crate::{Etcd, Lists, Log, Member};

const RESOLVE_EVERY: Duration = Duration::from_secs(1);
const READ_EVERY: Duration = Duration::from_millis(250);
const MAX_FILE_BYTES: usize = 1 << 20;

/// Where a list comes from.
#[derive(Clone, Debug)]
pub enum Source<M> {
    /// Itself.
    One(M),
    /// Every address of its name.
    Dns(M),
    /// One on each line.
    File(PathBuf),
    /// One in each key with this prefix.
    Etcd(String),
}

impl<M: Member> Source<M> {
    /// Reads a member, `dns+MEMBER`, `file:PATH` or `etcd:PREFIX`.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        // A host may be called `file` or `etcd`.
        if let Ok(member) = M::parse(text) {
            Ok(Self::One(member))
        } else if let Some(path) = text.strip_prefix("file:") {
            Ok(Self::File(path.into()))
        } else if let Some(prefix) = text.strip_prefix("etcd:").filter(|prefix| !prefix.is_empty()) {
            Ok(Self::Etcd(prefix.into()))
        } else {
            M::parse(text.strip_prefix("dns+").unwrap_or(text)).map(Self::Dns)
        }
    }

    /// Keeps a list up to date. A source that fails later keeps what it named last.
    pub fn feed(self, lists: &Lists<M>, etcd: Option<&Etcd>, log: &Log) -> Result<(), String> {
        let publish = lists.add();
        match self {
            Self::One(member) => drop(publish(vec![member])),
            Self::Dns(name) => {
                let resolve = move || name.at_each_address().map_err(|why| format!("{name} has no address: {why}"));
                poll(RESOLVE_EVERY, resolve, publish, log.clone())?;
            }
            Self::File(path) => {
                let mut settled = read(&path)?;
                if settled.is_empty() {
                    log(&format!("The list {} names nobody yet", path.display()));
                }
                publish(settled.clone());
                let mut last = settled.clone();
                // A file that is being written may look empty or short, so a list counts once it has been read twice.
                let reread = move || {
                    let now = read(&path)?;
                    if now == last {
                        settled.clone_from(&now);
                    }
                    last = now;
                    Ok(settled.clone())
                };
                poll(READ_EVERY, reread, publish, log.clone())?;
            }
            Self::Etcd(prefix) => {
                let missing = || format!("etcd:{prefix} needs etcd's servers; give them with --etcd, or KVFABRIC_ETCD");
                etcd.ok_or_else(missing)?.clone().watch(prefix, publish);
            }
        }
        Ok(())
    }
}

/// On a thread of its own, since a resolver or a file system may hang.
fn poll<M: Member>(
    every: Duration,
    mut look: impl FnMut() -> Result<Vec<M>, String> + Send + 'static,
    publish: impl Fn(Vec<M>) -> bool + Send + 'static,
    log: Log,
) -> Result<(), String> {
    let mut last_fault = None;
    let keep_looking = move || {
        loop {
            match look().map(&publish) {
                Ok(true) => last_fault = None,
                Ok(false) => return,
                Err(why) if last_fault.as_ref() == Some(&why) => {}
                Err(why) => log(&format!("A list stays as it was, because {}", last_fault.insert(why))),
            }
            thread::sleep(every);
        }
    };
    thread::Builder::new().name("discovery".into()).spawn(keep_looking).map(drop).map_err(|error| error.to_string())
}

fn read<M: Member>(path: &Path) -> Result<Vec<M>, String> {
    let mut members = Vec::new();
    for (index, line) in kvfabric_text::read(path, "list", MAX_FILE_BYTES)?.lines().enumerate() {
        let entry = line.split_once('#').map_or(line, |(entry, _comment)| entry).trim();
        if !entry.is_empty() {
            let refuse = |cure| format!("{}, line {}: {cure}", path.display(), index + 1);
            members.push(M::parse(entry).map_err(refuse)?);
        }
    }
    Ok(members)
}
