//! What a worker and a router must agree on.

use std::{path::PathBuf, time::Duration};

use kvfabric_command::flags::{KeyFlag, seconds};
use serde::{Deserialize, Serialize};

use crate::etcd_flags::EtcdFlags;

#[derive(clap::Args)]
pub(crate) struct ClusterFlags {
    /// A TOML file whose keys are these flags. The command line overrides it
    #[arg(long, value_name = "F", display_order = 0)]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) key: KeyFlag,
    #[command(flatten)]
    pub(crate) etcd: EtcdFlags,
}

#[derive(Clone, Copy, clap::Args, Serialize, Deserialize)]
pub struct PeerTimeout {
    /// How long a worker or a router may be silent before it counts as dead, and a vLLM server as late
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds::<3600>)]
    pub peer_timeout: Duration,
}
