//! What a store promises its clients.

#[path = "../../../fabric/tests/common/mod.rs"]
mod common;
mod devices;
mod faults;
mod moving;
mod rig;
