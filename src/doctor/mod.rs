//! `kvfabric doctor`.

mod gpu;
mod host;
mod remote;

use crate::{
    bench,
    failure::Result,
    flags::{DeviceFlags, LaneFlags, RemoteFlags},
    output::Output,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Check every GPU kernel against the CPU, hand off between two processes on each lane, and time it all
    #[arg(long, conflicts_with_all = ["listen", "connect"])]
    gpu_check: bool,
    #[command(flatten)]
    place: DeviceFlags,
    #[command(flatten, next_help_heading = "With --gpu-check")]
    check: gpu::Args,
    #[command(flatten, next_help_heading = "Try every lane between two hosts")]
    remote: RemoteFlags,
    #[command(flatten, next_help_heading = "Lane")]
    lane: LaneFlags,
}

pub(crate) fn run(Args { gpu_check, mut place, check, remote, lane }: Args, output: Output) -> Result<()> {
    place.follow(&lane);
    match (remote.listen, remote.connect.clone()) {
        (Some(address), _) => bench::serve_probes(place, lane, remote.key()?, address),
        (_, Some(addresses)) => remote::run(place, lane, remote.key()?, addresses.0, output),
        _ if gpu_check => gpu::run(check, place.gpus, lane, output),
        _ => host::run(&lane, output),
    }
}
