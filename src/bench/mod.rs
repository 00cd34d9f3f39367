//! `kvfabric bench`: the measuring commands.

mod engine;
mod transfer;

use kvfabric_lab::load;
pub(crate) use transfer::{ProbeListener, probe, receive_for_parent, send_for_parent};

use crate::{failure::Result, output::Output};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time hand-offs of shuffled pages between two processes, and verify every byte
    Transfer(transfer::Args),
    /// Time the engine's prefill and decode
    Engine(engine::Args),
    /// Load any server that has the OpenAI API, and show where the time to first token goes
    Serve(load::Args),
}

pub(crate) fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Transfer(args) => transfer::run(args, output),
        Command::Engine(args) => engine::run(args, output),
        Command::Serve(args) => load::run(args, output),
    }
}
