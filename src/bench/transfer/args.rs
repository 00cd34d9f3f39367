//! The flags of `bench transfer`.

use std::time::Duration;

use clap::{ValueEnum, builder::ArgPredicate};
use kvfabric::{Key, Options, Pending};
use serde::{Deserialize, Serialize};

use crate::bench::shape::{Named, Shape};
use crate::{
    bad_link::Weather,
    failure::{Failure, Result},
    flags::{DeviceFlags, LaneFlags, RemoteFlags, count, number},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) plan: Plan,
    /// Have this many processes send to one receiver at once
    #[arg(long, value_name = "N", value_parser = count::<256>)]
    #[arg(conflicts_with_all = ["listen", "connect", "background", "spin", "mode", "layer_ms", "loss_percent", "delay_ms"])]
    pub(super) senders: Option<usize>,
    #[command(flatten, next_help_heading = "A bad link, for quic")]
    pub(super) link: LinkFlags,
    #[command(flatten, next_help_heading = "Two hosts, each given the same shape")]
    pub(super) remote: RemoteFlags,
}

#[derive(clap::Args)]
pub(super) struct LinkFlags {
    /// Lose this share of the datagrams, in each direction
    #[arg(long, value_name = "X", conflicts_with = "listen", value_parser = number::<50>)]
    loss_percent: Option<f64>,
    /// Delay each datagram, in each direction
    #[arg(long, value_name = "X", conflicts_with = "listen", value_parser = number::<1000>)]
    delay_ms: Option<f64>,
}

impl LinkFlags {
    pub(super) fn weather(&self, lane: &LaneFlags) -> Result<Option<Weather>> {
        let delay = Duration::from_secs_f64(self.delay_ms.unwrap_or(0.0) / 1e3);
        match self.loss_percent.or(self.delay_ms) {
            Some(_) if lane.transport != "quic" => {
                Err(Failure::input("--loss-percent and --delay-ms act only on UDP; add --transport quic"))
            }
            any => Ok(any.map(|_| Weather { loss: self.loss_percent.unwrap_or(0.0) / 100.0, delay })),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Mode {
    /// Release all layers in one call
    Bulk,
    /// Release them one by one
    Layerwise,
}

/// What both sides need to know.
#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The hand-off to time [default: llama8b-2k]
    #[arg(long, value_enum, value_name = "NAME", conflicts_with_all = ["layers", "blocks", "page_bytes"])]
    shape: Option<Named>,
    /// The layers of a shape of your own
    #[arg(long, value_name = "N", requires_all = ["blocks", "page_bytes"], value_parser = count::<4096>)]
    layers: Option<usize>,
    /// Its blocks, each a K page and a V page in every layer
    #[arg(long, value_name = "N", requires = "layers", value_parser = count::<{ 1 << 24 }>)]
    blocks: Option<usize>,
    /// The size of one of its pages
    #[arg(long, value_name = "N", requires = "layers", value_parser = count::<{ 16 << 20 }>)]
    page_bytes: Option<usize>,
    /// How the sender releases the layers
    #[arg(
        long,
        value_enum,
        default_value = "bulk",
        default_value_if("layer_ms", ArgPredicate::IsPresent, "layerwise")
    )]
    pub(super) mode: Mode,
    /// Wait this long for each layer, as if it were being computed
    #[arg(long, value_name = "X", value_parser = number::<10_000>)]
    pub(super) layer_ms: Option<f64>,
    /// Timed runs, after two that warm up
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = count::<1_000_000>)]
    pub(super) runs: usize,
    /// Keep a second hand-off of this shape's size, with a later deadline, running on the same lane
    #[arg(long, value_enum, value_name = "SHAPE")]
    pub(super) background: Option<Named>,
    /// Send the background hand-off from another peer
    #[arg(long, requires = "background")]
    pub(super) background_peer: bool,
    /// Have both sides spin while they wait for the timed hand-off
    #[arg(long)]
    pub(super) spin: bool,
    #[command(flatten)]
    pub(super) place: DeviceFlags,
    /// Give each layer an allocation of its own, as a serving stack's own cache would be
    #[arg(long)]
    pub(super) caller_memory: bool,
    #[command(flatten, next_help_heading = "Lane")]
    pub(super) lane: LaneFlags,
}

impl Plan {
    /// A few runs of 32 MiB, which show a fast lane's rate and do not keep the user long on a slow one.
    pub(super) fn brief(place: DeviceFlags, lane: LaneFlags) -> Self {
        let (layers, blocks, page_bytes) = (Some(32), Some(16), Some(32 << 10));
        Self {
            shape: None,
            layers,
            blocks,
            page_bytes,
            mode: Mode::Bulk,
            layer_ms: None,
            runs: 3,
            background: None,
            background_peer: false,
            spin: false,
            place,
            caller_memory: false,
            lane,
        }
    }

    pub(super) fn shape(&self) -> Shape {
        match (self.layers, self.blocks, self.page_bytes) {
            (Some(layers), Some(blocks), Some(page_bytes)) => Shape { layers, blocks, page_bytes },
            _ => self.shape.unwrap_or(Named::Llama8b).shape(),
        }
    }

    /// The background hand-off shares the pool, so it has the timed one's layers and pages.
    pub(super) fn background_blocks(&self) -> usize {
        let shape = self.shape();
        self.background.map_or(0, |named| named.shape().bytes().div_ceil(Shape { blocks: 1, ..shape }.bytes()))
    }

    pub(super) fn wait<T>(&self, pending: Pending<T>) -> Result<T> {
        Ok(if self.spin { pending.spin() } else { pollster::block_on(pending) }?)
    }

    pub(super) fn options(&self, key: Option<Key>) -> Result<Options> {
        Ok(key.into_iter().fold(self.lane.options("bench transfer")?, Options::with_key))
    }
}
