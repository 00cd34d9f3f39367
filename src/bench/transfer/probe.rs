//! A brief benchmark between two hosts, for `doctor`.

use std::net::SocketAddr;

use kvfabric::{Fabric, Key};
use pollster::block_on;

use super::{
    Plan, check,
    memory::{self, Memory},
    receiver, sender,
};
use crate::{
    bench::contents,
    failure::{Failure, Result},
    flags::{DeviceFlags, LaneFlags, Side},
};

/// The side that waits for probers.
pub(crate) struct ProbeListener {
    plan: Plan,
    fabric: Fabric,
}

impl ProbeListener {
    pub(crate) fn new(place: DeviceFlags, lane: LaneFlags, key: Option<Key>, address: SocketAddr) -> Result<Self> {
        let plan = Plan::brief(place, lane);
        let fabric = Fabric::new(memory::pool(&plan, Side::Receiver)?, plan.options(key)?.with_listen(address))?;
        Ok(Self { plan, fabric })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.fabric.local_address().expect("it listens")
    }

    /// Receives for one prober after another, until the process is stopped.
    pub(crate) fn serve(&self, say: impl Fn(&str)) -> Result<()> {
        let Self { plan, fabric } = self;
        loop {
            let mut memory = Memory::claim(plan, fabric.pool(), Side::Receiver)?;
            contents::scrub(&mut memory.timed)?;
            let peer = block_on(fabric.accept())?;
            let outcome = receiver::run(plan, &peer, peer.clone(), memory).and_then(|verdict| check(verdict.verified));
            let said = outcome.map_or_else(|failure| failure.message, |()| "it works".into());
            say(&format!("{} from {}: {said}", peer.lane(), peer.address()));
            peer.close();
        }
    }
}

/// The lane in words and its GB/s, or else why it does not work. The outer error means that no lane could.
pub(crate) fn probe(
    place: DeviceFlags,
    lane: LaneFlags,
    key: Option<Key>,
    addresses: Vec<SocketAddr>,
) -> Result<Result<(String, f64)>> {
    let plan = Plan::brief(place, lane);
    let fabric = Fabric::new(memory::pool(&plan, Side::Sender)?, plan.options(key)?)?;
    let peer = match block_on(fabric.connect_any(addresses)) {
        Err(kvfabric::Error::NoLane(why)) => return Ok(Err(Failure::runtime(why))),
        other => other?,
    };
    let measured = sender::run(&plan, &peer, peer.clone(), Memory::claim(&plan, fabric.pool(), Side::Sender)?, false);
    Ok(measured
        .and_then(|measured| check(measured.verified).map(|()| (peer.describe().into(), measured.gb_per_s(&plan)))))
}
