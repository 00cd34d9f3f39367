//! `kvfabric store`: a process that keeps KV blocks for the workers of a cluster.

mod metrics;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use kvfabric_command::{
    failure::{Failure, Result},
    flags::{LaneFlags, bytes, host, seconds},
    output::{self, Output, size},
};
use kvfabric_store::{DEFAULT_PORT, Media, Server};
use serde_json::json;

use crate::{Enlisting, Signals, Task, flags::ClusterFlags};

#[derive(clap::Args)]
pub struct Args {
    /// The UDP address for workers. Any but loopback needs the cluster key
    #[arg(long, value_name = "HOST[:PORT]", default_value = "127.0.0.1:7800", value_parser = address)]
    listen: SocketAddr,
    /// The address to list in etcd, which workers must reach [default: that of --listen]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = host)]
    advertise: Option<String>,
    /// The main memory that it takes, such as 64GiB. All blocks pass through it
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = bytes)]
    memory: u64,
    /// A DAX device such as /dev/dax0.0, for blocks that leave main memory
    #[arg(long, value_name = "PATH")]
    dax: Option<PathBuf>,
    /// How much of it to use [default: all]
    #[arg(long, value_name = "SIZE", requires = "dax", value_parser = bytes)]
    dax_size: Option<u64>,
    /// A file or a block device, whose blocks outlast a restart. It must be empty, or a store's
    #[arg(long, value_name = "PATH")]
    disk: Option<PathBuf>,
    /// How much of it to use [default: all, so a new file needs this]
    #[arg(long, value_name = "SIZE", requires = "disk", value_parser = bytes)]
    disk_size: Option<u64>,
    /// Serve /metrics for Prometheus at this TCP address
    #[arg(long, value_name = "HOST[:PORT]", value_parser = address)]
    metrics: Option<SocketAddr>,
    /// How long it goes on writing to its devices after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "25", value_parser = seconds::<86_400>)]
    flush_timeout: Duration,
    /// How long a worker may be silent before it counts as dead
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds::<3600>)]
    peer_timeout: Duration,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten, next_help_heading = "Lane")]
    lane: LaneFlags,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    Ok(kvfabric_discovery::addresses(text, DEFAULT_PORT)?[0])
}

pub fn run(args: Args, output: Output) -> Result<()> {
    crate::allow_all_files();
    let enlisting = args.enlisting()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    let scrapes = args.metrics.map(metrics::listen).transpose()?;
    let metrics_address = scrapes.as_ref().map(|listener| listener.local_addr()).transpose()?;
    let server = Arc::new(Server::start(args.media(), args.options()?)?);
    let mut signals = Signals::catch()?;

    let document = json!({ "address": server.address(), "metrics": metrics_address, "media": server.stats().media });
    output.result(&document, &describe(&server))?;
    let listing = enlisting.map(|enlisting| enlisting.start(server.address()));
    let _metrics = scrapes.map(|listener| Task::spawn(metrics::serve(listener, server.clone())));
    runtime.block_on(signals.next());

    drop(listing);
    if !server.flush(args.flush_timeout) {
        output::progress("Some blocks were still only in memory; raise --flush-timeout to keep them all");
    }
    Ok(())
}

impl Args {
    fn media(&self) -> Media {
        let mut media = Media::new(self.memory as usize);
        if let Some(path) = &self.dax {
            media = media.with_dax(path, self.dax_size);
        }
        if let Some(path) = &self.disk {
            media = media.with_disk(path, self.disk_size);
        }
        media
    }

    fn options(&self) -> Result<kvfabric::Options> {
        if self.lane.is_lossy() {
            return Err(Failure::input("a store keeps exact bytes; leave out --coding fp8"));
        }
        let options = self.lane.options("")?.with_listen(self.listen).with_peer_timeout(self.peer_timeout);
        Ok(self.cluster.key.read()?.into_iter().fold(options, kvfabric::Options::with_key))
    }

    fn enlisting(&self) -> Result<Option<Enlisting>> {
        self.cluster.etcd.enlisting("stores", self.listen, self.advertise.clone())
    }
}

fn describe(server: &Server) -> String {
    let medium = |medium: kvfabric_store::MediumStats| {
        let [capacity, used] = [medium.capacity_bytes, medium.used_bytes].map(|bytes| size(bytes as usize));
        format!("{} {capacity} ({used} in use)", medium.name)
    };
    let media = Vec::from_iter(server.stats().media.into_iter().map(medium));
    format!("A store is ready on {}: {}\n", server.address(), media.join(", "))
}
