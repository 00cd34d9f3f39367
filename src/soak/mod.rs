//! `kvfabric soak`: hand-offs between real processes, under seeded faults.

mod census;
mod contents;
mod faults;
mod messages;
mod round;
mod star;
mod worker;

use std::{thread, time::Duration};

use contents::Model;
use kvfabric::{Options, transport::Reach};
use messages::Setting;
use round::{Counts, Tally};
use serde_json::json;
pub(crate) use worker::work;

use crate::{
    failure::{Failure, Result},
    flags::{Device, DeviceFlags, count, lane_name, seconds},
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
    let lanes = lanes(&args)?;
    let (handoffs, faults) = (args.handoffs.div_ceil(lanes.len()), faults.div_ceil(lanes.len()));
    output::progress(&format!("Running {handoffs} hand-offs and {faults} faults on each of {}", lanes.join(", ")));
    let soak = |lane: &String| {
        let setting = Setting { lane: lane.clone(), device: args.place, model: args.state, beat: args.peer_timeout };
        round::run(&setting, Counts { peers: args.peers, handoffs, faults }, args.seed).map_err(|failure| Failure {
            message: format!("on {lane}, with seed {}: {}", args.seed, failure.message),
            ..failure
        })
    };
    let tallies: Vec<Tally> = thread::scope(|scope| {
        let rounds = Vec::from_iter(lanes.iter().map(|lane| scope.spawn(|| soak(lane))));
        rounds.into_iter().map(|round| round.join().expect("a round does not panic")).collect::<Result<_>>()
    })?;
    let text = tallies.iter().map(Tally::to_text).collect::<String>();
    output.result(&json!({ "seed": args.seed, "lanes": tallies }), &(text + "No wrong byte, no hang and no leak.\n"))
}

fn lanes(args: &Args) -> Result<Vec<String>> {
    let (options, mut lanes) = (Options::new(""), Vec::new());
    for transport in options.transports() {
        let (name, named) = (transport.name(), args.transport.iter().any(|name| name == transport.name()));
        let suits = transport.reach() == Reach::Host || args.place.device == Device::Cuda;
        match transport.probe() {
            _ if !named && !args.transport.is_empty() => {}
            Ok(_) if named || suits => lanes.push(name.to_owned()),
            Ok(_) => output::progress(&format!("Leaving out {name}: it needs --device cuda")),
            Err(why) if named => return Err(Failure::input(format!("{name} cannot be used here: {why}"))),
            Err(why) => output::progress(&format!("Leaving out {name}: {why}")),
        }
    }
    (!lanes.is_empty()).then_some(lanes).ok_or(Failure::input("no lane is named; leave out --transport for all"))
}
