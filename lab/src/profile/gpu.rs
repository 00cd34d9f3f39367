//! The GPUs that have a built-in profile. These are their makers' figures, and none has been measured.

#[derive(Debug)]
pub(super) struct Gpu {
    pub(super) name: &'static str,
    /// Dense operations a second, in 16 bits and in 8.
    pub(super) flops: f64,
    pub(super) fp8_flops: f64,
    pub(super) memory_bytes: f64,
    /// Bytes a second, from its memory, and in one direction to the other GPUs of its host.
    pub(super) memory_rate: f64,
    pub(super) peer_rate: f64,
    /// Of the network card that is usually beside it.
    pub(super) link_gbps: f64,
}

pub(super) const GPUS_IN_A_HOST: usize = 8;
pub(super) const NAMES: &str = "a100, h100, h200, b200, mi300x";

const H100: Gpu = Gpu {
    name: "H100",
    flops: 989e12,
    fp8_flops: 1979e12,
    memory_bytes: 80e9,
    memory_rate: 3.35e12,
    peer_rate: 450e9,
    link_gbps: 400.0,
};

static GPUS: [Gpu; 5] = [
    Gpu {
        name: "A100",
        flops: 312e12,
        // It has no FP8, and widens such weights as it reads them.
        fp8_flops: 312e12,
        memory_bytes: 80e9,
        memory_rate: 2.039e12,
        peer_rate: 300e9,
        link_gbps: 200.0,
    },
    H100,
    Gpu { name: "H200", memory_bytes: 141e9, memory_rate: 4.8e12, ..H100 },
    Gpu {
        name: "B200",
        flops: 2250e12,
        fp8_flops: 4500e12,
        memory_bytes: 180e9,
        memory_rate: 8e12,
        peer_rate: 900e9,
        link_gbps: 400.0,
    },
    Gpu {
        name: "MI300X",
        flops: 1307e12,
        fp8_flops: 2615e12,
        memory_bytes: 192e9,
        memory_rate: 5.3e12,
        peer_rate: 448e9,
        link_gbps: 400.0,
    },
];

impl Gpu {
    pub(super) fn parse(name: &str) -> Result<&'static Self, String> {
        GPUS.iter().find(|gpu| gpu.name.eq_ignore_ascii_case(name)).ok_or(format!("use one of {NAMES}"))
    }
}
