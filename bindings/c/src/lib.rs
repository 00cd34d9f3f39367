//! The C library of kvfabric. `include/kvfabric.h` is generated from these files, and states the rules for pointers.

#![allow(non_camel_case_types, reason = "these are the names in C")]
#![allow(clippy::missing_safety_doc, reason = "the rules are the same for every function, and head the header")]

mod boundary;
mod config;
mod fabric;
mod groups;
mod operation;
mod queue;
mod rails;
mod regions;
mod status;

pub use config::*;
pub use fabric::*;
pub use groups::*;
pub use operation::*;
pub use queue::*;
pub use rails::*;
pub use regions::*;
pub use status::*;
