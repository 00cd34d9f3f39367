//! The commands of the `kvfabric` program. It is a library only so that its parsers can be fuzzed.

mod bench;
mod demo;
mod doctor;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod serve;
mod soak;

use std::{io::Write, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};
use kvfabric_cluster::{self as cluster, router, store, worker};
use kvfabric_command::{
    failure::{self, Failure},
    flags, model,
    output::{self, Output},
    text_file,
};
use kvfabric_lab::{bad_link, child, clock, profile, results, simulate};
use tracing_subscriber::{filter::Targets, prelude::*};

/// Moves paged KV-cache blocks from LLM prefill workers to decode workers, layer by layer
#[derive(Parser)]
#[command(name = "kvfabric", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON document on standard output
    #[arg(long, global = true, display_order = 1000)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Prefill a real model in one process, decode it in another, and show where the time to first token went
    Demo(demo::Args),
    /// Run a router and its workers on this machine, behind the OpenAI API
    Serve(serve::Args),
    /// Run one prefill or decode worker of a cluster
    Worker(worker::Args),
    /// Run a cluster's router, which serves the OpenAI API and places each request
    Router(router::Args),
    /// Keep KV blocks that workers have evicted, in memory, in CXL memory and on NVMe
    Store(store::Args),
    /// Check which lanes and devices work on this host
    Doctor(doctor::Args),
    /// Measure a lane, a store, the engine, or a server under load
    #[command(subcommand)]
    Bench(bench::Command),
    /// Run hand-offs between real processes under seeded faults, and check that no byte is wrong and nothing leaks
    Soak(soak::Args),
    /// Replay a workload on a modelled cluster
    Simulate(simulate::Args),
    /// Find the cheapest cluster that meets an SLO
    Plan(simulate::plan::Args),
    /// Measure a running fleet for simulate and plan, or print a built-in profile
    Profile(profile::Args),
    /// Show a saved run again, alone or beside another
    Report(results::Args),
    #[command(hide = true)]
    DemoWorker,
    #[command(hide = true)]
    BenchReceiver,
    #[command(hide = true)]
    BenchSender,
    #[command(hide = true)]
    BenchStore,
    #[command(hide = true)]
    ServeWorker,
    #[command(hide = true)]
    SoakWorker,
    #[command(hide = true)]
    DoctorListener,
}

fn run() -> Result<(), Failure> {
    let arguments = flags::config::expand(Cli::command(), std::env::args_os().collect())?;
    let cli = Cli::try_parse_from(arguments).map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        _ => Failure::usage(&error),
    })?;
    // A listener has no other way to say whom it turned away, nor a fabric that a rail went down.
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).finish();
    // In a soak that happens all the time, and `doctor` tries lanes that cannot work.
    let is_expected = matches!(cli.command, Command::SoakWorker | Command::DoctorListener);
    let level = if is_expected { tracing::Level::ERROR } else { tracing::Level::WARN };
    log.with(Targets::new().with_target("kvfabric", level)).init();
    let output = Output::new(cli.json);
    match cli.command {
        Command::Demo(args) => demo::run(args, output),
        Command::Serve(args) => serve::run(args, output),
        Command::Worker(args) => worker::run(args, output),
        Command::Router(args) => router::run(args, output),
        Command::Store(args) => store::run(args, output),
        Command::Doctor(args) => doctor::run(args, output),
        Command::Bench(command) => bench::run(command, output),
        Command::Soak(args) => soak::run(args, output),
        Command::Simulate(args) => simulate::run(args, output),
        Command::Plan(args) => simulate::plan::run(args, output),
        Command::Profile(args) => profile::run(args, output),
        Command::Report(args) => results::run(args, output),
        Command::DemoWorker => child::serve(kvfabric_lab::demo::work),
        Command::BenchReceiver => child::serve(bench::receive_for_parent),
        Command::BenchSender => child::serve(bench::send_for_parent),
        Command::BenchStore => child::serve(bench::serve_for_parent),
        Command::DoctorListener => child::serve(doctor::listen_for_parent),
        Command::SoakWorker => child::serve(kvfabric_lab::soak::work),
        Command::ServeWorker => child::serve(serve::work),
    }
}

#[doc(hidden)]
pub fn main() -> ExitCode {
    let Err(failure) = run() else { return ExitCode::SUCCESS };
    if !failure.message.is_empty() {
        let _ = writeln!(std::io::stderr(), "error: {}", output::printable(&failure.message));
    }
    ExitCode::from(if failure.bad_input { 2 } else { 1 })
}
