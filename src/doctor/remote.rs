//! `kvfabric doctor --connect`: every lane, tried against a listening peer.

use std::net::SocketAddr;

use kvfabric::Key;
use serde_json::json;

use crate::{
    bench,
    failure::{Failure, Result},
    flags::{DeviceFlags, LaneFlags},
    output::Output,
};

pub(super) fn run(
    place: DeviceFlags,
    flags: LaneFlags,
    key: Option<Key>,
    addresses: Vec<SocketAddr>,
    output: Output,
) -> Result<()> {
    let (options, mut findings) = (flags.options("")?, Vec::new());
    let names = options.transports().map(|transport| transport.name());
    for name in names.filter(|name| ["auto", name].contains(&flags.transport.as_str())) {
        let mut lane = flags.clone();
        lane.transport = name.into();
        let (said, gb_per_s) = match bench::probe(place, lane, key.clone(), addresses.clone())? {
            Ok((description, gb_per_s)) => (description, Some(gb_per_s)),
            Err(failure) => (failure.message, None),
        };
        let reason = said.strip_prefix(&format!("{name}: ")).unwrap_or(&said);
        let rate = gb_per_s.map_or("no".into(), |rate| format!("{rate:.2} GB/s"));
        output.text(&format!("{name:<10}{rate:<12}{reason}\n"))?;
        findings.push(json!({ "name": name, "available": gb_per_s.is_some(), "reason": reason, "gb_per_s": gb_per_s }));
    }
    let address = addresses[0];
    output.result(&json!({ "peer": address, "transports": findings }), "")?;
    match findings.iter().any(|finding| finding["available"] == true) {
        true => Ok(()),
        false => Err(Failure::runtime(format!("no lane reaches {address}; the report says why"))),
    }
}
