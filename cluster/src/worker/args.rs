//! A worker's flags.

use std::{net::SocketAddr, num::NonZeroU16, time::Duration};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use kvfabric_command::{
    failure::Result,
    flags::{EngineFlags, LaneFlags, address, count, host, seconds},
};
use kvfabric_scheduler::Role;
use serde::{Deserialize, Serialize};

use super::store;
use crate::{
    Enlisting,
    flags::{ClusterFlags, PeerTimeout},
};

#[derive(clap::Args)]
pub struct Args {
    /// The end of a hand-off that it takes
    #[arg(long, value_parser = PossibleValuesParser::new(["prefill", "decode"]).map(role))]
    role: Role,
    /// The UDP address for routers. Any but loopback needs the cluster key
    #[arg(long, value_name = "HOST[:PORT]", default_value = "127.0.0.1:7700", value_parser = address)]
    listen: SocketAddr,
    /// The UDP port for other workers, for a firewall's sake [default: any]
    #[arg(long, value_name = "PORT")]
    kv_port: Option<u16>,
    /// The port under which a port map publishes --kv-port
    #[arg(long, value_name = "PORT", requires = "kv_port")]
    advertise_kv_port: Option<NonZeroU16>,
    /// The address to list in etcd, which routers and other workers must reach [default: that of --listen]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = host)]
    advertise: Option<String>,
    /// Stores that keep KV after it has left the pool. An entry may be dns+NAME[:PORT], file:PATH or etcd:PREFIX
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = store::entry)]
    store: Vec<String>,
    #[command(flatten)]
    pub(super) cluster: ClusterFlags,
    #[command(flatten)]
    flags: WorkerFlags,
}

/// Those that `serve` has too.
#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct WorkerFlags {
    #[command(flatten)]
    pub engine: EngineFlags,
    /// The size of a worker's KV pool [default: 512 MiB, or half of a GPU's free memory]
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 30 }>)]
    pub pool_tokens: Option<usize>,
    #[command(flatten)]
    pub lane: LaneFlags,
    #[command(flatten)]
    pub timeout: PeerTimeout,
    /// How long a worker goes on with its requests after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds::<86_400>)]
    pub drain_timeout: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub role: Role,
    pub listen: SocketAddr,
    pub kv_port: u16,
    pub outer_kv_port: Option<NonZeroU16>,
    /// The workers that will take memory from its GPU from now on, itself included.
    pub sharers: usize,
    /// The entries of `--store`.
    pub stores: Vec<String>,
    pub flags: WorkerFlags,
}

impl Args {
    pub(super) fn settings(&self) -> Settings {
        Settings {
            role: self.role,
            listen: self.listen,
            kv_port: self.kv_port.unwrap_or(0),
            outer_kv_port: self.advertise_kv_port,
            sharers: 1,
            stores: self.store.clone(),
            flags: self.flags.clone(),
        }
    }

    pub(super) fn enlisting(&self) -> Result<Option<Enlisting>> {
        self.cluster.etcd.enlisting("workers", self.listen, self.advertise.clone())
    }
}

fn role(name: String) -> Role {
    if name == "prefill" { Role::Prefill } else { Role::Decode }
}
