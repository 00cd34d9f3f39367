//! `kvfabric doctor --report FILE`: every GPU, card and lane, timed beside its ceiling, in one file.

mod hardware;
mod lanes;
mod slow;
mod speed;

use std::{fmt::Write, net::SocketAddr, path::Path};

use hardware::{Card, GpuFacts};
use kvfabric::Key;
use lanes::Peer;
pub(crate) use lanes::listen_for_parent;
use serde::Serialize;
use speed::Speed;

use super::host::{self, Findings};
use crate::{
    failure::{Failure, Result},
    flags::{Device, DeviceFlags, LaneFlags},
    output::{self, Output},
    results,
};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Report {
    version: u32,
    kvfabric: &'static str,
    kernel: String,
    /// None if there is no limit.
    locked_memory_bytes: Option<u64>,
    /// None if the lanes were timed within this host.
    peer: Option<SocketAddr>,
    #[serde(flatten)]
    found: Findings,
    gpus: Vec<GpuFacts>,
    cards: Vec<Card>,
    lanes: Vec<Speed>,
    slow: Vec<slow::Finding>,
}

/// `remote` is a listener on another host, with the key for it.
pub(super) fn run(
    path: &Path,
    mut place: DeviceFlags,
    lane: LaneFlags,
    remote: Option<(Vec<SocketAddr>, Option<Key>)>,
    output: Output,
) -> Result<()> {
    results::check_writable(path)?;
    if place.device == Device::Auto && kvfabric_cuda::Gpu::count().is_ok() {
        place.device = Device::Cuda;
    }
    let peer =
        remote.map_or_else(|| Peer::on_this_host(place, &lane), |(addresses, key)| Ok(Peer::remote(addresses, key)))?;
    output::progress("Timing the GPUs, cards and lanes");
    let gpus = hardware::gpus();
    let mut cards = hardware::cards(Path::new("/sys"));
    cards.retain(|card| card.is_efa || lane.allows_rdma_port(&card.name));
    let lanes = peer.time_lanes(place, &lane, &cards, &gpus)?;
    for card in cards.iter_mut().filter(|card| card.is_up && !card.is_efa) {
        card.speed = Some(peer.time_card(place, &lane, card)?);
    }
    let mut report = Report {
        version: VERSION,
        kvfabric: env!("CARGO_PKG_VERSION"),
        kernel: hardware::read("/proc/sys/kernel/osrelease").unwrap_or_default(),
        locked_memory_bytes: rustix::process::getrlimit(rustix::process::Resource::Memlock).current,
        peer: peer.remote_address(),
        found: host::find(&lane)?,
        gpus,
        cards,
        lanes,
        slow: Vec::new(),
    };
    report.slow = slow::find(&report.gpus, &report.cards, &report.lanes, report.locked_memory_bytes);

    results::write(path, |file| Ok(serde_json::to_writer_pretty(file, &report)?))?;
    output.result(&report, &format!("{}\nThe report is in {}\n", report.text(), path.display()))?;
    match report.has_a_lane() {
        true => Ok(()),
        false => Err(Failure::runtime("no lane works; the report says why")),
    }
}

impl Report {
    fn has_a_lane(&self) -> bool {
        self.lanes.iter().any(|lane| lane.gb_per_s.is_some())
    }

    fn text(&self) -> String {
        let mut text = String::new();
        let mut table = |title: &str, speeds: &mut dyn Iterator<Item = &Speed>| {
            let rows: String = speeds.map(Speed::row).collect();
            if !rows.is_empty() {
                let _ = write!(text, "{title:<36}{:>8}{:>9}\n{rows}", "GB/s", "ceiling");
            }
        };
        for gpu in &self.gpus {
            table(&format!("GPU {} ({})", gpu.ordinal, gpu.name), &mut gpu.copies.iter());
        }
        table("Cards", &mut self.cards.iter().filter_map(|card| card.speed.as_ref()));
        table("Lanes", &mut self.lanes.iter());
        if !self.slow.is_empty() {
            text += "\nSlow\n";
        } else if self.has_a_lane() {
            text += "\nNothing was found to be slow.\n";
        }
        text + &self.slow.iter().map(|slow| format!("  {}: {}\n", slow.what, slow.cure)).collect::<String>()
    }
}
