//! Batch writes between regions, and the fence.

mod common;

use std::time::{Duration, Instant};

use common::*;
use kvfabric::{
    Coding, DType, Device, Error, Fabric, HandoffId, Peer, Region, WriteRange,
    cuda::{Gpu, Stream},
    pool::{Borrowed, Segment},
    transport::{Rdma, Transport, Ucx},
};

const ID: HandoffId = HandoffId(7);
const MIB: usize = 1 << 20;

/// Bytes that outlive every fabric of a test.
#[derive(Clone, Copy)]
struct Memory {
    device: Device,
    address: usize,
    len: usize,
}

impl Memory {
    fn new(device: Device, mut bytes: Vec<u8>) -> Self {
        // So that a leak check can still reach it.
        static KEPT: std::sync::Mutex<Vec<Vec<u8>>> = std::sync::Mutex::new(Vec::new());
        let len = bytes.len();
        if device == Device::Host {
            let address = bytes.as_mut_ptr() as usize;
            KEPT.lock().unwrap().push(bytes);
            return Self { device, address, len };
        }
        let gpu = Gpu::open(0).unwrap();
        let address = Box::leak(Box::new(kvfabric_cuda::Buffer::new(gpu, len).unwrap())).address();
        // SAFETY: the buffer is that long.
        unsafe { Stream::new(gpu).unwrap().write(address, &bytes) }.unwrap();
        Self { device, address, len }
    }

    fn noise(device: Device, len: usize) -> Self {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
        Self::new(device, bytes)
    }

    fn first(self, len: usize) -> Borrowed {
        // SAFETY: the memory is never freed.
        unsafe { Borrowed::new(self.device, vec![Segment { address: self.address, len }], ()) }
    }

    async fn register(self, fabric: &Fabric) -> Region {
        // SAFETY: the tests look at the bytes only while no batch is under way.
        unsafe { fabric.register(self.first(self.len)) }.await.unwrap()
    }

    fn bytes(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        match self.device {
            // SAFETY: the memory is that long.
            Device::Host => unsafe { (self.address as *const u8).copy_to(bytes.as_mut_ptr(), self.len) },
            // SAFETY: as above.
            _ => unsafe { Stream::new(Gpu::open(0).unwrap()).unwrap().read(self.address, &mut bytes) }.unwrap(),
        }
        bytes
    }
}

struct Pair {
    writer: Fabric,
    target: Fabric,
    peer: Peer,
}

impl Pair {
    async fn new(lane: &str, device: Device) -> Self {
        Self::with(options(lane), device).await
    }

    async fn with(options: kvfabric::Options, device: Device) -> Self {
        let [writer, target] = [(); 2].map(|()| Fabric::for_regions(device, options.clone()).unwrap());
        let peer = writer.connect(target.local_address().unwrap()).await.unwrap();
        Self { writer, target, peer }
    }
}

fn routes() -> Vec<(&'static str, Device)> {
    let mut routes = Vec::from(LANES.map(|lane| (lane, Device::Host)));
    match Ucx::default().probe() {
        Err(why) if std::env::var_os("CI").is_none() || in_guest() => say_skipped("batches over ucx", why),
        _ => routes.push(("ucx", Device::Host)),
    }
    match Rdma::default().probe() {
        Err(why) if !in_guest() => say_skipped("batches over rdma", why),
        _ => routes = vec![("rdma", Device::Host)],
    }
    if !in_guest() && kvfabric_stand_in::load() && !kvfabric_stand_in::is_real_gpu() {
        kvfabric_stand_in::allow_ipc_within_process();
        routes.extend(["cuda-ipc", "tcp"].map(|lane| (lane, Device::Cuda(0))));
    }
    routes
}

#[tokio::test]
async fn every_range_lands_in_its_place_in_regions_that_came_after_the_peer() {
    for (lane, device) in routes() {
        let Pair { writer, target, peer } = Pair::new(lane, device).await;
        let source = Memory::noise(device, 3 * MIB);
        let places = [(); 2].map(|()| Memory::new(device, vec![0; 2 * MIB]));
        let _regions =
            [source.register(&writer).await, places[0].register(&target).await, places[1].register(&target).await];
        let _fence = target.admit_writes(ID).unwrap();

        let sent = source.bytes();
        let mut expected = [vec![0; 2 * MIB], vec![0; 2 * MIB]];
        let mut random = fastrand::Rng::with_seed(1);
        let mut range = |place: usize, at: usize, len: usize| {
            let from = random.usize(..source.len - len);
            expected[place][at..][..len].copy_from_slice(&sent[from..][..len]);
            WriteRange::new(source.address + from, places[place].address + at, len)
        };
        let small: Vec<_> = (0..1000).map(|index| range(index % 2, index * 500, index % 499)).collect();
        let large = [range(0, MIB - 5, MIB + 5), range(1, MIB, MIB)];
        let reports =
            tokio::try_join!(peer.write(ID, &small, far()), peer.write(ID, &large, far()), peer.write(ID, &[], far()));
        let (_, large, empty) = reports.unwrap();
        assert_eq!((large.bytes, empty.bytes, &*large.lane), (2 * MIB + 5, 0, lane));
        assert!(places.map(Memory::bytes) == expected, "{lane} on {device:?}");
    }
}

#[tokio::test]
async fn once_a_fence_has_closed_no_byte_is_written() {
    for lane in LANES {
        let Pair { writer, target, peer } = Pair::with(options(lane).with_link_gbps(0.5), Device::Host).await;
        let source = Memory::noise(Device::Host, 16 * MIB);
        let place = Memory::new(Device::Host, vec![0; 16 * MIB]);
        let _regions = [source.register(&writer).await, place.register(&target).await];
        let fence = target.admit_writes(ID).unwrap();
        let all = [WriteRange::new(source.address, place.address, source.len)];
        let writing = peer.write(ID, &all, far());
        eventually("some of it has landed", || peer.rails()[0].sent_bytes > 0).await;

        fence.close().await;
        let then = place.bytes();
        let closed = |reason: &str| Err(Error::Declined { id: ID, reason: reason.into() });
        assert_eq!(writing.await, closed("its fence for that id was closed"));
        assert_eq!(peer.write(ID, &all, far()).await, closed("its fence for that id is closed, or was never opened"));
        // The lane keeps its order, so whatever was in flight has now arrived.
        let _other = target.admit_writes(HandoffId(8)).unwrap();
        peer.write(HandoffId(8), &[WriteRange::new(source.address, place.address, 1)], far()).await.unwrap();
        assert!(then[1..] == place.bytes()[1..] && then != source.bytes(), "{lane}");
    }
}

#[tokio::test]
async fn a_range_outside_the_regions_is_refused_whole_and_the_session_goes_on() {
    let Pair { writer, target, peer } = Pair::new("shm", Device::Host).await;
    let source = Memory::noise(Device::Host, 4096);
    let place = Memory::new(Device::Host, vec![0; 4096]);
    let _source = source.register(&writer).await;
    // SAFETY: as in `register`.
    let mut region = unsafe { target.register(place.first(1000)) }.await.unwrap();
    let _fence = target.admit_writes(ID).unwrap();
    let sound = WriteRange::new(source.address, place.address, 10);
    let told = async |range| peer.write(ID, &[sound, range], far()).await.unwrap_err().to_string();
    let in_its_cache = target.cache().memory().segments()[0].address;
    for (to, len) in [(place.address + 999, 2), (place.address - 1, 2), (usize::MAX, 2), (in_its_cache, 1)] {
        assert!(told(WriteRange::new(source.address, to, len)).await.ends_with("lie in no one segment of its regions"));
    }
    assert!(told(WriteRange::new(source.address + 4095, place.address, 2)).await.ends_with("register them"));
    assert!(peer.write(ID, &[sound; 65_537], far()).await.unwrap_err().to_string().contains("the limit is 65536"));
    assert!(target.admit_writes(ID).unwrap_err().to_string().contains("let in already"));
    assert_eq!(place.bytes(), [0; 4096]);

    // SAFETY: as in `register`.
    unsafe {
        assert!(region.grow(place.first(999)).await.unwrap_err().to_string().contains("does not contain"));
        region.grow(place.first(4096)).await.unwrap();
    }
    peer.write(ID, &[WriteRange::new(source.address, place.address, 4096)], far()).await.unwrap();
    assert_eq!(place.bytes(), source.bytes());
    region.close().await;
    assert!(told(sound).await.ends_with("lie in no one segment of its regions"));
}

#[tokio::test]
async fn a_batch_outlives_its_regions_growth_but_not_its_deadline_or_the_regions_close() {
    let Pair { writer, target, peer } = Pair::with(options("shm").with_link_gbps(0.2), Device::Host).await;
    let source = Memory::noise(Device::Host, 8 * MIB);
    let place = Memory::new(Device::Host, vec![0; 9 * MIB]);
    let _source = source.register(&writer).await;
    // SAFETY: as in `register`.
    let mut region = unsafe { target.register(place.first(8 * MIB)) }.await.unwrap();
    let _fence = target.admit_writes(ID).unwrap();
    let all = [WriteRange::new(source.address, place.address, source.len)];
    let writing = peer.write(ID, &all, far());
    // SAFETY: as in `register`.
    unsafe { region.grow(place.first(9 * MIB)) }.await.unwrap();
    writing.await.unwrap();
    assert!(place.bytes()[..8 * MIB] == source.bytes());

    let late = peer.write(ID, &all, Instant::now() + Duration::from_millis(20)).await;
    assert!(matches!(late, Err(Error::Deadline { id: ID, .. } | Error::Declined { id: ID, .. })), "{late:?}");
    let writing = peer.write(ID, &all, far());
    region.close().await;
    assert!(writing.await.unwrap_err().to_string().contains("region"));
}

#[tokio::test]
async fn an_open_batch_sends_what_is_released_and_no_more() {
    for (lane, device) in routes() {
        let Pair { writer, target, peer } = Pair::new(lane, device).await;
        let source = Memory::noise(device, 2 * MIB);
        let place = Memory::new(device, vec![0; 2 * MIB]);
        let _regions = [source.register(&writer).await, place.register(&target).await];
        let _fence = target.admit_writes(ID).unwrap();
        let half = |at: usize| WriteRange::new(source.address + at, place.address + at, MIB);

        let batch = peer.start_write(ID, &[half(MIB), half(0)], None, far()).unwrap();
        batch.release_tokens(0, MIB);
        eventually("the released half has landed", || peer.rails()[0].sent_bytes >= MIB as u64).await;
        // The lane keeps its order, so whatever else had left has now arrived.
        peer.write(ID, &[WriteRange::new(source.address + MIB, place.address + MIB, 1)], far()).await.unwrap();
        assert!(place.bytes() == [&vec![0; MIB], &source.bytes()[MIB..]].concat(), "{lane} on {device:?}");

        assert_eq!(batch.commit().await.unwrap().bytes, 2 * MIB);
        assert!(place.bytes() == source.bytes(), "{lane} on {device:?}");
    }
}

#[tokio::test]
async fn a_batch_of_known_elements_is_coded_without_loss_whatever_the_coding() {
    for coding in [Coding::Lossless, Coding::Fp8] {
        let Pair { writer, target, peer } = Pair::with(options("tcp").with_coding(coding), Device::Host).await;
        let mut random = fastrand::Rng::with_seed(1);
        let values = (0..MIB).flat_map(|_| ((random.f32().to_bits() >> 16) as u16).to_le_bytes());
        let source = Memory::new(Device::Host, values.collect());
        let place = Memory::new(Device::Host, vec![0; source.len]);
        let _regions = [source.register(&writer).await, place.register(&target).await];
        let _fence = target.admit_writes(ID).unwrap();

        let all = [WriteRange::new(source.address, place.address, source.len)];
        let report = peer.start_write(ID, &all, Some(DType::Bf16), far()).unwrap().commit().await.unwrap();
        assert!(report.wire_bytes < report.bytes * 3 / 4, "{coding}: {report:?}");
        assert!(place.bytes() == source.bytes(), "{coding}");
    }
}
