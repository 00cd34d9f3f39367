//! What Prometheus reads of a store.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use kvfabric_command::failure::{Failure, Result};
use kvfabric_store::{MediumStats, Server, Stats};
use prometheus_client::{
    encoding::text,
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};

use crate::OPEN_METRICS;

const CONNECTIONS: usize = 64;
/// For a connection, which serves one scrape.
const LONGEST: Duration = Duration::from_secs(10);

pub(super) fn listen(address: SocketAddr) -> Result<TcpListener> {
    let refusal = |error| Failure::input(format!("--metrics cannot listen on {address} ({error})"));
    let listener = std::net::TcpListener::bind(address).map_err(refusal)?;
    listener.set_nonblocking(true)?;
    Ok(TcpListener::from_std(listener)?)
}

pub(super) async fn serve(listener: TcpListener, server: Arc<Server>) {
    let page = async move || ([(CONTENT_TYPE, OPEN_METRICS)], encode(&server.stats()));
    let service = TowerToHyperService::new(Router::new().route("/metrics", get(page)));
    let room = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let mut builder = hyper::server::conn::http1::Builder::new();
        let connection = builder.keep_alive(false).serve_connection(TokioIo::new(socket), service.clone());
        tokio::spawn(async move {
            let _ = timeout(LONGEST, connection).await;
            drop(place);
        });
    }
}

fn encode(stats: &Stats) -> String {
    let mut registry = Registry::with_prefix("kvfabric_store");
    registry.register("ranks", "The fabrics that use it now", ConstGauge::new(stats.ranks as i64));
    registry.register("index_bytes", "The memory of its indexes", ConstGauge::new(stats.index_bytes as i64));
    for (name, help, value) in [
        ("asked_blocks", "Blocks that look-ups asked for", stats.asked_blocks),
        ("found_blocks", "Those of them that it had", stats.found_blocks),
        ("put_bytes", "What clients have saved", stats.put_bytes),
        ("got_bytes", "What clients have loaded", stats.got_bytes),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    stats.media.iter().for_each(|medium| add_medium(registry.sub_registry_with_prefix(&medium.name), medium));
    let mut page = String::new();
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

fn add_medium(registry: &mut Registry, medium: &MediumStats) {
    for (name, help, value) in [
        ("capacity_bytes", "The room for entries", medium.capacity_bytes),
        ("used_bytes", "What entries take", medium.used_bytes),
        ("pinned_bytes", "What pins keep of that", medium.pinned_bytes),
        ("entries", "Pages that it holds", medium.entries),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    for (name, help, value) in [
        ("evicted", "Entries that made room for others", medium.evicted),
        ("damaged", "Entries that could not be read, or had a wrong checksum", medium.damaged),
        ("not_written", "Entries that it did not get, as a write failed or it was behind", medium.not_written),
        ("read_bytes", "What was read from it into memory", medium.read_bytes),
        ("written_bytes", "What was written to it from memory", medium.written_bytes),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
}
