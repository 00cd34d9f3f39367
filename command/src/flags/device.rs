//! Where the KV lies.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::LaneFlags;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

/// One of the two processes of a hand-off.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Side {
    Sender,
    Receiver,
}

#[derive(Clone, Copy, clap::Args, Serialize, Deserialize)]
pub struct DeviceFlags {
    /// Where the KV lies and the model runs
    #[arg(long, value_enum, default_value = "auto")]
    pub device: Device,
    /// The GPU, or the sender's and the receiver's
    #[arg(long, value_name = "A[,B]", default_value = "0", value_parser = gpus)]
    pub gpus: (u32, u32),
}

fn gpus(text: &str) -> Result<(u32, u32), &'static str> {
    let (sender, receiver) = text.split_once(',').unwrap_or((text, text));
    sender.trim().parse().ok().zip(receiver.trim().parse().ok()).ok_or("write it like 0, or 0,1")
}

impl DeviceFlags {
    /// A lane that moves only device memory settles what `auto` means.
    pub fn follow(&mut self, lane: &LaneFlags) {
        if self.device == Device::Auto && lane.transport == "cuda-ipc" {
            self.device = Device::Cuda;
        }
    }

    /// For a process that is only one side, and so needs only that side's GPU.
    pub fn keep_to(&mut self, side: Side) {
        let gpu = if matches!(side, Side::Sender) { self.gpus.0 } else { self.gpus.1 };
        self.gpus = (gpu, gpu);
    }

    /// The host, unless CUDA was asked for or chosen.
    pub fn of(self, side: Side) -> kvfabric::Device {
        match (self.device, side) {
            (Device::Cuda, Side::Sender) => kvfabric::Device::Cuda(self.gpus.0),
            (Device::Cuda, Side::Receiver) => kvfabric::Device::Cuda(self.gpus.1),
            _ => kvfabric::Device::Host,
        }
    }

    pub fn name(self) -> &'static str {
        if self.device == Device::Cuda { "cuda" } else { "cpu" }
    }
}
