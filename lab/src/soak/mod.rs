//! Hand-offs between real processes, under seeded faults.

mod census;
mod contents;
mod faults;
mod messages;
mod round;
mod star;
mod worker;

use std::thread;

pub use contents::Model;
use kvfabric::{Options, transport::Reach};
pub use messages::Setting;
pub use round::{Counts, Tally};
pub use worker::work;

use crate::{
    failure::{Failure, Result},
    flags::Device,
    output,
};

/// Runs a round for each setting, side by side.
pub fn run(settings: &[Setting], counts: Counts, seed: u64) -> Result<Vec<Tally>> {
    let soak = |setting: &Setting| {
        round::run(setting, counts, seed).map_err(|failure| Failure {
            message: format!("on {}, with seed {seed}: {}", setting.lane, failure.message),
            ..failure
        })
    };
    thread::scope(|scope| {
        let rounds = Vec::from_iter(settings.iter().map(|setting| scope.spawn(|| soak(setting))));
        rounds.into_iter().map(|round| round.join().expect("a round does not panic")).collect()
    })
}

/// The `wanted` lanes, or if there are none, all that this host has for the device.
pub fn lanes(wanted: &[String], device: Device) -> Result<Vec<String>> {
    let options = Options::new("");
    let mut lanes = Vec::new();
    for transport in options.transports() {
        let name = transport.name();
        let named = wanted.iter().any(|wanted| wanted == name);
        let suits = transport.reach() == Reach::Host || device == Device::Cuda;
        match transport.probe() {
            _ if !named && !wanted.is_empty() => {}
            Ok(_) if named || suits => lanes.push(name.to_owned()),
            Ok(_) => output::progress(&format!("Leaving out {name}: it needs --device cuda")),
            Err(why) if named => return Err(Failure::input(format!("{name} cannot be used here: {why}"))),
            Err(why) => output::progress(&format!("Leaving out {name}: {why}")),
        }
    }
    (!lanes.is_empty()).then_some(lanes).ok_or(Failure::input("no lane is named; leave out --transport for all"))
}
