//! `kvfabric bench`: the measuring commands.

mod contents;
mod engine;
mod shape;
mod store;
mod transfer;

use kvfabric_lab::load;
pub(crate) use store::serve_for_parent;
pub(crate) use transfer::{ProbeListener, probe, receive_for_parent, send_for_parent};

use crate::{failure::Result, output::Output};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time hand-offs of shuffled pages between two processes, and verify every byte
    Transfer(transfer::Args),
    /// Time puts into a store and gets from one of its media, and verify every byte
    Store(store::Args),
    /// Time the engine's prefill and decode
    Engine(engine::Args),
    /// Load any server that has the OpenAI API, and show where the time to first token goes
    Serve(load::Args),
}

pub(crate) fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Transfer(args) => transfer::run(args, output),
        Command::Store(args) => store::run(args, output),
        Command::Engine(args) => engine::run(args, output),
        Command::Serve(args) => load::run(args, output),
    }
}
