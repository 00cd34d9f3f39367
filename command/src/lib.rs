//! What the commands of the `kvfabric` program share: their flags, how they fail, and how they print.

#![allow(missing_docs, reason = "only the program uses this crate, and a flag's text would become its help")]

pub mod failure;
pub mod flags;
pub mod log;
pub mod model;
pub mod output;
mod printable;
pub mod text_file;
