//! What a report's figures say is slow, and what would cure it.

use serde::Serialize;

use super::{
    hardware::{Card, GpuFacts, Pcie},
    speed::Speed,
};

/// A card's first MiB cost more than the rest, and the trial is short.
const LEAST_SHARE_OF_A_LINK: f64 = 0.5;
const LEAST_SHARE_OF_A_PLAIN_COPY: f64 = 0.8;
/// RoCE's largest packet, with its headers.
const ETHERNET_MTU_FOR_4096: u32 = 4200;
const ANY_POOL_BYTES: u64 = 1 << 40;

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) what: String,
    pub(super) cure: &'static str,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

pub(super) fn find(
    gpus: &[GpuFacts],
    cards: &[Card],
    lanes: &[Speed],
    locked_memory_bytes: Option<u64>,
) -> Vec<Finding> {
    let mut found = Findings::default();
    gpus.iter().for_each(|gpu| found.in_gpu(gpu));
    cards.iter().for_each(|card| found.in_card(card));
    if let Some(bytes) = locked_memory_bytes.filter(|&bytes| bytes < ANY_POOL_BYTES && !cards.is_empty()) {
        found.add(format!("only {} MiB may be locked for a card", bytes >> 20), "run with `ulimit -l unlimited`");
    }

    let on_cards = Vec::from_iter(lanes.iter().filter(|lane| ["rdma", "libfabric"].contains(&lane.name.as_str())));
    let working = Vec::from_iter(on_cards.iter().filter(|lane| lane.gb_per_s.is_some()));
    if working.is_empty() && !on_cards.is_empty() && cards.iter().any(|card| card.is_up) {
        found.add("a card is up, but no lane works on it".into(), "see the reasons of rdma and libfabric");
    }
    for lane in working.iter().filter(|lane| lane.reason.contains("staged through")) {
        let cure = "use NVIDIA's open kernel modules or load nvidia-peermem; the lane's reason has the cause";
        found.add(format!("{} copies the GPU's memory through the host", lane.name), cure);
    }
    for lane in working {
        found.below(&lane.name, lane, LEAST_SHARE_OF_A_LINK, "compare each card's own rate, and the peer's report");
    }
    found.0
}

impl Findings {
    fn add(&mut self, what: String, cure: &'static str) {
        self.0.push(Finding { what, cure });
    }

    fn below(&mut self, name: &str, speed: &Speed, least: f64, cure: &'static str) {
        if let Some(share) = speed.share_of_ceiling().filter(|&share| share < least) {
            self.add(format!("{name} reaches {share:.2} of its ceiling"), cure);
        }
    }

    fn in_slot(&mut self, name: &str, pcie: Option<Pcie>) {
        if let Some(Pcie { lanes, most_lanes, gigatransfers, most_gigatransfers }) = pcie
            && (lanes < most_lanes || gigatransfers < most_gigatransfers)
        {
            self.add(
                format!("{name} has {lanes} PCIe lanes at {gigatransfers} GT/s, but could use {most_lanes} at {most_gigatransfers}"),
                "seat it again, or move it to a wider or newer slot",
            );
        }
    }

    fn in_gpu(&mut self, gpu: &GpuFacts) {
        let name = format!("GPU {}", gpu.ordinal);
        self.in_slot(&name, gpu.pcie);
        if gpu.copies.iter().any(|copy| copy.gb_per_s.is_none()) {
            return self.add(format!("{name} could not be timed"), "see the reason of its copies");
        }
        if !gpu.has_batched_copies {
            self.add(
                format!("every copy on {name} takes multiprocessors from the model"),
                "install driver 570 or later",
            );
        }
        for copy in &gpu.copies {
            let cure = match gpu.has_batched_copies {
                true => "stop other work on it, or try KVFABRIC_GPU_COPIES=kernel and =engines",
                false => "stop other work on it",
            };
            self.below(&format!("{name}, with {},", copy.name), copy, LEAST_SHARE_OF_A_PLAIN_COPY, cure);
        }
    }

    fn in_card(&mut self, card: &Card) {
        let name = &card.name;
        if !card.is_up {
            return self.add(
                format!("{name} is down"),
                "if it is meant to be used, check its cable, and on InfiniBand the subnet manager",
            );
        }
        self.in_slot(name, card.pcie);
        if let Some(mtu) = card.ethernet_mtu.filter(|&mtu| mtu < ETHERNET_MTU_FOR_4096) {
            self.add(
                format!("{name} has an MTU of {mtu}"),
                "raise it to 4200 or more, on both hosts and their switches",
            );
        }
        match &card.speed {
            Some(Speed { gb_per_s: None, .. }) => {
                self.add(format!("{name} carries no data to the peer"), "if it is meant to, see its reason");
            }
            Some(speed) if card.pcie.is_none() => {
                self.below(
                    name,
                    speed,
                    LEAST_SHARE_OF_A_LINK,
                    "it is in no PCIe slot, so it may be software; use a real card",
                );
            }
            Some(speed) => {
                let cure = "turn PCIe's ACS off or boot with iommu=pt, check the switch's flow control, and use the GPU's nearest card";
                self.below(name, speed, LEAST_SHARE_OF_A_LINK, cure);
            }
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(is_sound: bool) -> Vec<String> {
        let pick = |sound: f64, faulty: f64| if is_sound { sound } else { faulty };
        let speed = |name: &str, reason: &str| Speed {
            name: name.into(),
            gb_per_s: Some(pick(45.0, 10.0)),
            ceiling_gb_per_s: Some(50.0),
            reason: reason.into(),
        };
        let pcie =
            Some(Pcie { lanes: pick(16.0, 8.0), most_lanes: 16.0, gigatransfers: 32.0, most_gigatransfers: 32.0 });
        let gpu =
            GpuFacts { pcie, has_batched_copies: is_sound, copies: vec![speed("pages", "")], ..GpuFacts::default() };
        let ethernet_mtu = Some(pick(9000.0, 1500.0) as u32);
        let card =
            Card { name: "a:1".into(), is_up: true, ethernet_mtu, speed: Some(speed("a:1", "")), ..Card::default() };
        let lane = speed("rdma", if is_sound { "by dma-buf" } else { "staged through pinned memory" });
        find(&[gpu], &[card], &[lane], (!is_sound).then_some(8 << 20)).into_iter().map(|found| found.what).collect()
    }

    #[test]
    fn a_sound_host_has_no_finding_and_each_fault_has_one() {
        assert_eq!(host(true), [""; 0]);
        let expected = [
            "GPU 0 has 8 PCIe lanes at 32 GT/s, but could use 16 at 32",
            "every copy on GPU 0 takes multiprocessors from the model",
            "GPU 0, with pages, reaches 0.20 of its ceiling",
            "a:1 has an MTU of 1500",
            "a:1 reaches 0.20 of its ceiling",
            "only 8 MiB may be locked for a card",
            "rdma copies the GPU's memory through the host",
            "rdma reaches 0.20 of its ceiling",
        ];
        assert_eq!(host(false), expected);
    }
}
