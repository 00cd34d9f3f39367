//! What each more peer costs. Alone in its file, because it counts what the whole process holds.

mod common;

use common::*;
use kvfabric::{Device, Fabric, HandoffId, Options, Peer, Pool, transport::Tcp};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn threads_that_move_bytes() -> usize {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
    let names = std::fs::read_dir("/proc/self/task").unwrap().flatten().map(name);
    names.filter(|name| name.starts_with("kvfabric-")).count()
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// All dial at once, and then each sends one hand-off.
async fn join_hub(hub: &Fabric, dialers: &[Fabric]) -> Vec<Peer> {
    let dials: Vec<_> = dialers.iter().map(|dialer| dialer.connect_any(vec![hub.local_address().unwrap()])).collect();
    let mut offers = Vec::new();
    for (dial, dialer) in dials.into_iter().zip(dialers) {
        let pages = filled(dialer.pool().try_reserve(16).unwrap(), 1);
        offers.push(dial.await.unwrap().send(HandoffId(1), &pages, far()).unwrap().commit());
    }
    let mut peers = Vec::new();
    let mut arrivals = Vec::new();
    for _ in dialers {
        let peer = hub.accept().await.unwrap();
        arrivals.push(peer.receive(HandoffId(1), hub.pool().try_reserve(16).unwrap(), far()));
        peers.push(peer);
    }
    for arriving in arrivals {
        assert!(holds(&arriving.await.unwrap().pages, 1));
    }
    peers
}

async fn check_crowd(options: Options, device: Device, peers: usize) {
    let hub = Fabric::new(Pool::on_device(LAYOUT, peers, device).unwrap(), options.clone()).unwrap();
    let dialer = |_| Fabric::new(Pool::on_device(LAYOUT, 1, device).unwrap(), options.clone()).unwrap();
    let dialers: Vec<_> = (0..peers).map(dialer).collect();
    let staging = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("kvfabric-lane").count();
    let flat =
        || (threads_that_move_bytes(), staging(), (device != Device::Host).then(kvfabric_stand_in::live_objects));
    // The process's first lanes may be wider.
    let _first = join_hub(&hub, &dialers[..4]).await;
    let before = (flat(), descriptors());
    let others = join_hub(&hub, &dialers[4..]).await;
    let lane = others[0].lane();
    let (threads, staging, objects) = before.0;
    let mapped_pools = if lane == "cuda-ipc" { others.len() } else { 0 };
    assert_eq!(flat(), (threads, staging, objects.map(|objects| objects + mapped_pools)), "{lane}");
    // Both ends of each session are in this process.
    assert!(descriptors() - before.1 <= 2 * 3 * others.len(), "{lane}");
}

#[tokio::test]
async fn a_crowd_that_dials_at_once_gets_in_and_costs_no_thread_no_staging_and_three_descriptors_each() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let on_one_port = options("tcp").with_transport(Tcp::default().with_ports(port..=port));
    for options in [options("shm"), on_one_port, options("quic")] {
        check_crowd(options, Device::Host, 128).await;
        eventually("its threads have ended", || threads_that_move_bytes() == 0).await;
    }
    if kvfabric_stand_in::load() && !kvfabric_stand_in::is_real_gpu() {
        kvfabric_stand_in::allow_ipc_within_process();
        for lane in ["cuda-ipc", "tcp"] {
            check_crowd(options(lane), Device::Cuda(0), 24).await;
            eventually("its threads have ended", || threads_that_move_bytes() == 0).await;
        }
    }
}
