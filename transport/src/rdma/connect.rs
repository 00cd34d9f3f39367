//! Opening a lane: both ends register their memory, connect their queue pairs, and prove that the path carries data.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kvfabric_cuda::Gpu;
use serde::{Deserialize, Serialize};

use super::{
    Rdma,
    chain::Chain,
    ffi::*,
    keys::{Keyed, Keys},
    lane::{RdmaLane, Served},
    link::Link,
    locality::Place,
    memory::{Registered, Registration},
    puller::Puller,
    queues::{Pair, PairAddress, Path},
    rail::{Family, Gid, Rail},
    worker::{Activity, Worker},
};
use crate::{Capacity, Channel, Error, Setup, region::gpu_of, session::paired_stream, setup::off_the_runtime};

/// Well within the time that a lane has to open, so that the user hears the cause, and `auto` soon tries the next lane.
const PROOF_TIMEOUT: Duration = Duration::from_secs(2);
/// Slices are read in order, so a larger one only makes an urgent one wait.
const SLICE_BYTES: usize = 1 << 20;
const HOP_LIMIT: u8 = 64;

/// What each end tells the other.
#[derive(Serialize, Deserialize)]
struct Hello {
    gids: Vec<Gid>,
    lid: u16,
    needs_global_route: bool,
    mtu: u32,
    largest_message: u32,
    serves_reads: u8,
    pairs: [PairAddress; 2],
    probe_target: Keyed,
    pool: Vec<Keyed>,
}

pub(super) async fn open(options: &Rdma, setup: &mut Setup) -> Result<RdmaLane, Error> {
    let (gpu, waiter) = (gpu_of(&setup.regions)?, Arc::new(()));
    let prepare = {
        let (options, regions, waiter) = (options.clone(), setup.regions.clone(), Arc::downgrade(&waiter));
        let (index, near) = (setup.rail, setup.near_cuda_device);
        move || {
            let (rail, distance) = options.rail(index, &Place::of_memory(near, &regions))?;
            let link = Link::new(&rail.device, rail.number)?;
            let needs_flush = gpu.map_or(Ok(false), Gpu::needs_rdma_flush)?;
            let pool = Registered::share(&rail.device, &regions, options.registration_limit, &waiter)?;
            Ok((rail, distance, link, gpu.filter(|_| needs_flush), pool))
        }
    };
    let (rail, distance, link, flush, pool) = off_the_runtime(prepare).await?;
    let keys = |key: fn(&Registration) -> Keyed| pool.iter().flat_map(|region| &region.parts).map(key).collect();
    let ours = Hello {
        gids: rail.gids.clone(),
        lid: rail.port.lid,
        needs_global_route: rail.port.flags & IBV_QPF_GRH_REQUIRED != 0,
        mtu: rail.mtu,
        largest_message: rail.port.max_msg_sz,
        serves_reads: link.queues.serves(),
        pairs: link.queues.addresses,
        probe_target: link.target.remote(),
        pool: keys(Registration::remote),
    };
    let theirs = setup.channel.exchange(&ours).await?;
    let (path, our_gid, their_gid) = path(options, &rail, &ours, &theirs)?;
    let mtu = path.mtu;

    let unreachable = |why: String| {
        Error::Unavailable(format!(
            "no data passes from {rail}, {our_gid}, to the peer's {their_gid} ({why}); choose devices and a GID index \
             that share a network, and an MTU that its switches carry"
        ))
    };
    let (connected, link) = off_the_runtime(move || Ok((link.queues.connect(&path, theirs.pairs), link))).await?;
    connected.map_err(|error| unreachable(error.to_string()))?;
    setup.channel.exchange(&()).await?;
    [Pair::Messages, Pair::Reads].into_iter().try_for_each(|pair| link.probe(pair, theirs.probe_target))?;
    await_probes(&link).await.map_err(unreachable)?;
    // A stream that only one side has taken would confuse the next lane's set-up, so both agree first.
    setup.channel.exchange(&()).await?;
    let (send, receive) = paired_stream(&setup.connection, setup.role).await?;

    let largest = ours.largest_message.min(theirs.largest_message).max(mtu) as usize;
    let (their_keys, our_keys) = (Keys::new(theirs.pool), Keys::new(keys(Registration::local)));
    let chain = Chain::new(their_keys, our_keys, link.queues.most_entries, largest);
    let lane = Served::new(&rail.device.name)?;
    let puller = Puller::new(chain, flush, lane.waker());
    let way = pool.first().map_or("host memory", |region| region.way);
    let description = format!("one-sided reads of {way} on {rail}, {our_gid}, MTU {mtu}");
    let mut capacity = Capacity::new(1, SLICE_BYTES, rail.bytes_per_second());
    (capacity.min_window, capacity.distance) = (4 * SLICE_BYTES, distance);
    let worker = Worker {
        link,
        puller,
        _pool: pool,
        peer_target: theirs.probe_target,
        stall_timeout: options.stall_timeout,
        name: rail.to_string(),
        streams: Default::default(),
        activity: Activity::new(Instant::now()),
    };
    let idle = Some((worker, Channel::new(send, receive)));
    Ok(RdmaLane { idle, served: lane, capacity, description })
}

/// The way to the peer, and the GID at each end of it.
fn path(options: &Rdma, rail: &Rail, ours: &Hello, theirs: &Hello) -> Result<(Path, Gid, Gid), Error> {
    let Some((from, to)) = Gid::pair(&ours.gids, &theirs.gids) else {
        return Err(Error::Unavailable(format!(
            "{rail} has {}, but the peer has {}; choose devices and a GID index of one kind on both sides",
            Gid::list(&ours.gids),
            Gid::list(&theirs.gids)
        )));
    };
    let one_subnet = from.family == Family::InfiniBand && from.bytes[..8] == to.bytes[..8];
    let route = ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid { raw: to.bytes, _alignment: [] },
            flow_label: 0,
            sgid_index: from.index,
            hop_limit: HOP_LIMIT,
            traffic_class: options.traffic_class,
        },
        dlid: theirs.lid,
        sl: options.service_level,
        is_global: (!one_subnet || ours.needs_global_route || theirs.needs_global_route).into(),
        port_num: rail.number,
        ..Zeroed::zeroed()
    };
    let mtu = ours.mtu.min(theirs.mtu).max(256);
    Ok((Path { route, mtu, peer_serves: theirs.serves_reads, stall_timeout: options.stall_timeout }, from, to))
}

/// Nothing else can complete meanwhile, as the peer sends nothing until it hears from us again.
async fn await_probes(link: &Link) -> Result<(), String> {
    let (start, mut unanswered) = (Instant::now(), 2);
    loop {
        let late = start.elapsed() > PROOF_TIMEOUT;
        unanswered -= link.queues.poll(&mut [ibv_wc::zeroed(); 2][..unanswered])?.len();
        match (unanswered, late) {
            (0, _) => return Ok(()),
            (_, true) => return Err(format!("no answer within {PROOF_TIMEOUT:?}")),
            _ => tokio::time::sleep(Duration::from_millis(1)).await,
        }
    }
}
