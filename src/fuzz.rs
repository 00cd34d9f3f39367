//! Feeds any bytes to what reads the user's files and other programs' JSON. `scripts/fuzz` runs it.
//!
//! Each function says whether the input was accepted.

use std::{fs::File, io::Write, os::fd::AsRawFd, path::PathBuf};

use clap::{CommandFactory, Parser};
use http_body_util::Full;
use kvfabric_lab::{results, workload};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{
    Cli,
    cluster::{
        client::Events,
        messages::{Event, Order},
    },
    flags,
};

fn as_a_file<T>(input: &[u8], read: impl FnOnce(PathBuf) -> T) -> T {
    let mut file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).expect("a memory file"));
    file.write_all(input).expect("room for it");
    read(format!("/proc/self/fd/{}", file.as_raw_fd()).into())
}

/// A request trace.
pub fn trace(input: &[u8]) -> bool {
    let items = as_a_file(input, |path| workload::trace::read(&path, None, Default::default()));
    items.inspect(|items| assert!(items.iter().all(|item| item.at.is_finite() && item.at >= 0.0))).is_ok()
}

/// A cluster's configuration file.
pub fn configuration(input: &[u8]) -> bool {
    as_a_file(input, |path| {
        let arguments = ["kvfabric".into(), "worker".into(), "--config".into(), path.into()];
        flags::config::expand(Cli::command(), arguments.into()).is_ok_and(|all| Cli::try_parse_from(all).is_ok())
    })
}

/// A run record, a message between a router and a worker, or a server's stream of events.
pub fn documents(input: &[u8]) -> bool {
    let mut events = Events::new(Full::new(input.to_vec().into()));
    let streamed = std::iter::from_fn(|| pollster::block_on(events.next()).ok()?).count() > 0;
    let message = serde_json::from_slice::<Order>(input).is_ok() | serde_json::from_slice::<Event>(input).is_ok();
    streamed | message | as_a_file(input, |path| results::show_unseen(&path))
}

#[test]
fn every_seed_is_accepted() {
    for (name, read) in
        [("trace", trace as fn(&[u8]) -> bool), ("configuration", configuration), ("documents", documents)]
    {
        for seed in std::fs::read_dir(format!("fuzz/seeds/{name}")).unwrap().map(|seed| seed.unwrap().path()) {
            assert!(read(&std::fs::read(&seed).unwrap()), "{seed:?}");
        }
    }
}
