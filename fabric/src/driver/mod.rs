//! Joins the protocol to sessions, lanes, pages and the clock.

mod board;
mod choice;
mod control;
mod core;
mod greeting;
mod hold;
mod keeper;
mod meeting;
mod pace;
mod port;
mod roster;
mod runtime;
mod watcher;

#[cfg(any(test, fuzzing))]
pub(crate) use self::greeting::{Details, Hello};
pub(crate) use self::{
    core::{Contact, Core},
    hold::{Inbound, Outbound, Outcome},
    meeting::Host,
    runtime::Running,
    watcher::Awaited,
};
