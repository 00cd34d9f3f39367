//! `kvfabric soak`: hand-offs between real processes, under seeded faults.

use std::time::Duration;

use kvfabric_lab::soak::{self, Counts, Model, Setting, Tally};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    flags::{DeviceFlags, count, lane_name, seconds},
    output::{self, Output},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The lanes, which run side by side [default: all that this host has]
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',', value_parser = lane_name)]
    transport: Vec<String>,
    /// Hand-offs, shared out among the lanes
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = count::<1_000_000_000>)]
    handoffs: usize,
    /// Faults of a process or a link, spread evenly among them [default: one for each 80 hand-offs]
    #[arg(long, value_name = "N", value_parser = count::<1_000_000_000>)]
    faults: Option<usize>,
    /// The peers of the one worker that takes part in every hand-off
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count::<256>)]
    peers: usize,
    /// What a request keeps
    #[arg(long, value_enum, value_name = "KIND", default_value = "hybrid")]
    state: Model,
    /// It fixes the hand-offs and the faults, but not how they meet in time
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The silence after which a peer counts as gone. Faults and deadlines scale with it, so raise it on a slow host
    #[arg(long, value_name = "SECONDS", default_value = "0.3", value_parser = seconds::<600>)]
    peer_timeout: Duration,
    #[command(flatten)]
    place: DeviceFlags,
}

pub(crate) fn run(args: Args, output: Output) -> Result<()> {
    let faults = args.faults.unwrap_or(args.handoffs / 80);
    if faults > args.handoffs {
        return Err(Failure::input("there are more faults than hand-offs; lower --faults"));
    }
    let lanes = soak::lanes(&args.transport, args.place.device)?;
    let handoffs = args.handoffs.div_ceil(lanes.len());
    let faults = faults.div_ceil(lanes.len());
    output::progress(&format!("Running {handoffs} hand-offs and {faults} faults on each of {}", lanes.join(", ")));
    let setting = |lane| Setting { lane, device: args.place, model: args.state, beat: args.peer_timeout };
    let settings = Vec::from_iter(lanes.into_iter().map(setting));
    let tallies = soak::run(&settings, Counts { peers: args.peers, handoffs, faults }, args.seed)?;
    let text = tallies.iter().map(Tally::to_text).collect::<String>();
    output.result(&json!({ "seed": args.seed, "lanes": tallies }), &(text + "No wrong byte, no hang and no leak.\n"))
}
