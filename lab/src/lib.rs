//! The measuring tools of the `kvfabric` program.
//!
//! A [`workload`] says which requests come when. [`load`] sends it to a real server, and [`simulate`] plays it on a
//! cluster of workers that a [`profile`] describes. Both give a record, which [`results`] shows. [`demo`] and [`soak`]
//! hand KV off between real [`child`] processes.

#![allow(missing_docs, reason = "only the program uses this crate, and a flag's text would become its help")]

pub mod bad_link;
pub mod child;
pub mod clock;
pub mod demo;
mod digits;
pub mod load;
mod model;
pub mod profile;
pub mod results;
pub mod simulate;
pub mod soak;
pub mod workload;

use kvfabric_cluster::{self as cluster, router};
use kvfabric_command::{failure, flags, output, text_file};
