//! The host's GPUs and cards, as their drivers and sysfs describe them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use kvfabric::{DType, Layout};
use kvfabric_cuda::Gpu;
use serde::Serialize;

use super::speed::Speed;
use crate::{doctor::gpu::copies, failure::Result};

pub(super) const ON_DEVICE: &str = "4 KiB pages, device to device";
/// One of eight ranks of Llama 70B, whose pages have 4 KiB.
const LAYOUT: Layout = Layout::new(80, 1, 128, DType::Bf16);
/// That is 2.5 MiB for each, so that a larger GPU gets a longer copy.
const TOKENS_A_MULTIPROCESSOR: usize = 64;

#[derive(Default, Serialize)]
pub(super) struct GpuFacts {
    pub(super) ordinal: u32,
    pub(super) name: String,
    pub(super) pcie: Option<Pcie>,
    pub(super) has_batched_copies: bool,
    pub(super) copies: Vec<Speed>,
}

/// One port of an RDMA or EFA card.
#[derive(Default, Serialize)]
pub(super) struct Card {
    /// Such as `mlx5_0:1`.
    pub(super) name: String,
    pub(super) is_up: bool,
    pub(super) is_efa: bool,
    pub(super) gigabits: Option<f64>,
    /// Of its network interface, on RoCE.
    pub(super) ethernet_mtu: Option<u32>,
    pub(super) pcie: Option<Pcie>,
    pub(super) speed: Option<Speed>,
}

/// A device's link, as it is and as it could be.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Pcie {
    pub(super) lanes: f64,
    pub(super) most_lanes: f64,
    pub(super) gigatransfers: f64,
    pub(super) most_gigatransfers: f64,
}

impl Pcie {
    fn of(device: &Path) -> Option<Self> {
        let number = |name| leading_number(device.join(name));
        Some(Self {
            lanes: number("current_link_width")?,
            most_lanes: number("max_link_width")?,
            gigatransfers: number("current_link_speed")?,
            most_gigatransfers: number("max_link_speed")?,
        })
    }

    pub(super) fn gigabits(self) -> f64 {
        self.lanes * self.gigatransfers
    }
}

impl Card {
    /// Of its link, or of its slot if that is slower.
    pub(super) fn ceiling_gb_per_s(&self) -> Option<f64> {
        Some(self.gigabits?.min(self.pcie.map_or(f64::INFINITY, Pcie::gigabits)) / 8.0)
    }
}

pub(super) fn read(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}

/// As in "400 Gb/sec (4X NDR)" or "32.0 GT/s PCIe". None unless it is above 0.
pub(super) fn leading_number(path: PathBuf) -> Option<f64> {
    read(path)?.split_whitespace().next()?.parse().ok().filter(|&number| number > 0.0)
}

pub(super) fn folders_in(folder: PathBuf) -> Vec<PathBuf> {
    let mut all = Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()));
    all.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    all
}

pub(super) fn cards(sysfs: &Path) -> Vec<Card> {
    let name = |folder: &Path| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut cards = Vec::new();
    for card in folders_in(sysfs.join("class/infiniband")) {
        for port in folders_in(card.join("ports")) {
            let interface = read(port.join("gid_attrs/ndevs/0"));
            let is_ethernet = read(port.join("link_layer")).is_some_and(|layer| layer == "Ethernet");
            let mtu = interface.and_then(|interface| read(sysfs.join(format!("class/net/{interface}/mtu"))));
            cards.push(Card {
                name: format!("{}:{}", name(&card), name(&port)),
                is_up: read(port.join("state")).is_some_and(|state| state.ends_with("ACTIVE")),
                is_efa: fs::read_link(card.join("device/driver")).is_ok_and(|driver| driver.ends_with("efa")),
                gigabits: leading_number(port.join("rate")),
                ethernet_mtu: mtu.filter(|_| is_ethernet).and_then(|mtu| mtu.parse().ok()),
                pcie: Pcie::of(&card.join("device")),
                speed: None,
            });
        }
    }
    cards
}

pub(super) fn gpus() -> Vec<GpuFacts> {
    let failed = |ordinal, reason| {
        let copies = vec![Speed { name: "copies".into(), reason, ..Speed::default() }];
        GpuFacts {
            ordinal,
            name: Gpu::open(ordinal).map_or("unknown", Gpu::name).into(),
            copies,
            ..GpuFacts::default()
        }
    };
    let facts = |ordinal| time_gpu(ordinal).unwrap_or_else(|failure| failed(ordinal, failure.message));
    (0..Gpu::count().unwrap_or(0)).map(facts).collect()
}

fn time_gpu(ordinal: u32) -> Result<GpuFacts> {
    let gpu = Gpu::open(ordinal)?;
    let tokens = TOKENS_A_MULTIPROCESSOR * gpu.multiprocessors() as usize;
    let [plain, pages, plain_out, staged_out, plain_in, staged_in] =
        copies::time(gpu, LAYOUT, tokens)?.map(|(_, rate)| rate);
    let speed = |name: &str, rate, ceiling| Speed {
        name: name.into(),
        gb_per_s: Some(rate),
        ceiling_gb_per_s: Some(ceiling),
        reason: "beside one plain copy".into(),
    };
    let copies = vec![
        speed(ON_DEVICE, pages, plain),
        speed("4 KiB pages, staged to the host", staged_out, plain_out),
        speed("4 KiB pages, staged from the host", staged_in, plain_in),
    ];
    // An idle GPU slows its link down, so this comes after the copies.
    let pcie = Pcie::of(&Path::new("/sys/bus/pci/devices").join(gpu.pci_address()?));
    Ok(GpuFacts { ordinal, name: gpu.name().into(), pcie, has_batched_copies: gpu.has_batched_copies(), copies })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_s_ceiling_is_the_slower_of_its_link_and_its_slot() {
        let sysfs = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("infiniband/mlx5_10/ports/1/state", "1: DOWN"),
            ("infiniband/mlx5_2/ports/1/state", "4: ACTIVE"),
            ("infiniband/mlx5_2/ports/1/rate", "400 Gb/sec (4X NDR)"),
            ("infiniband/mlx5_2/ports/1/link_layer", "Ethernet"),
            ("infiniband/mlx5_2/ports/1/gid_attrs/ndevs/0", "eth2"),
            ("infiniband/mlx5_2/device/current_link_width", "8"),
            ("infiniband/mlx5_2/device/max_link_width", "16"),
            ("infiniband/mlx5_2/device/current_link_speed", "32.0 GT/s PCIe"),
            ("infiniband/mlx5_2/device/max_link_speed", "32.0 GT/s PCIe"),
            ("net/eth2/mtu", "1500"),
        ] {
            let path = sysfs.path().join("class").join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, format!("{text}\n"))).unwrap();
        }
        let facts = |card: &Card| (card.name.clone(), card.is_up, card.ethernet_mtu, card.ceiling_gb_per_s());
        let expected = [("mlx5_2:1".into(), true, Some(1500), Some(32.0)), ("mlx5_10:1".into(), false, None, None)];
        assert_eq!(Vec::from_iter(cards(sysfs.path()).iter().map(facts)), expected);
    }
}
