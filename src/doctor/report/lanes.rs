//! Timing each lane, and each card alone, against a listener: the user's on another host, or a child on this one.

use std::{
    cell::{Cell, LazyCell},
    hint::black_box,
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use kvfabric::Key;

use super::{
    hardware::{self, Card, GpuFacts, ON_DEVICE},
    speed::Speed,
};
use crate::{
    bench,
    child::{self, Children, Parent},
    doctor::remote,
    failure::{Failure, Result},
    flags::{Device, DeviceFlags, LaneFlags},
};

const START_WITHIN: Duration = Duration::from_secs(120);

pub(super) struct Peer {
    addresses: Vec<SocketAddr>,
    key: Option<Key>,
    /// None for a listener on another host.
    child: Option<Children<SocketAddr>>,
    has_answered: Cell<bool>,
}

/// The child's part.
pub(crate) fn listen_for_parent(parent: &Parent) -> Result<()> {
    let (place, lane, secret): (DeviceFlags, LaneFlags, Vec<u8>) = parent.order()?;
    let listener = bench::ProbeListener::new(place, lane, Some(Key::new(&secret)?), (Ipv4Addr::LOCALHOST, 0).into())?;
    parent.tell(&listener.address())?;
    listener.serve(|_| {})
}

impl Peer {
    pub(super) fn remote(addresses: Vec<SocketAddr>, key: Option<Key>) -> Self {
        Self { addresses, key, child: None, has_answered: Cell::new(false) }
    }

    pub(super) fn on_this_host(place: DeviceFlags, lane: &LaneFlags) -> Result<Self> {
        let secret = child::new_secret()?;
        let mut children = Children::new();
        let child = children.spawn("doctor-listener", "listener")?;
        children.order(child, &(place, lane, &secret))?;
        let address = children.next(Instant::now() + START_WITHIN)?;
        let address = address.ok_or_else(|| Failure::runtime("the listener did not start"))?;
        Ok(Self {
            addresses: vec![address],
            key: Some(Key::new(&secret)?),
            child: Some(children),
            has_answered: Cell::new(true),
        })
    }

    pub(super) fn remote_address(&self) -> Option<SocketAddr> {
        self.child.is_none().then(|| self.addresses[0])
    }

    pub(super) fn time_lanes(
        &self,
        place: DeviceFlags,
        flags: &LaneFlags,
        cards: &[Card],
        gpus: &[GpuFacts],
    ) -> Result<Vec<Speed>> {
        let copies = gpus.iter().filter(|gpu| gpu.ordinal == place.gpus.0).flat_map(|gpu| &gpu.copies);
        let (on_device, staged): (Vec<_>, Vec<_>) = copies.partition(|copy| copy.name == ON_DEVICE);
        let on_the_host = LazyCell::new(plain_copy_on_every_core);
        let mut speeds = Vec::new();
        for lane in remote::each_lane(flags)? {
            let mut speed = self.time(lane.transport.clone(), place, lane)?;
            let ceiling = match speed.name.as_str() {
                "cuda-ipc" => on_device.first().and_then(|copy| copy.ceiling_gb_per_s),
                "rdma" | "libfabric" => sum_of_those_named(cards, &speed.reason),
                _ if !self.addresses[0].ip().is_loopback() => fastest_interface(),
                _ if place.device == Device::Cuda => staged.first().and_then(|copy| copy.ceiling_gb_per_s),
                _ => Some(*on_the_host),
            };
            speed.ceiling_gb_per_s = speed.gb_per_s.and(ceiling);
            speeds.push(speed);
        }
        Ok(speeds)
    }

    pub(super) fn time_card(&self, place: DeviceFlags, flags: &LaneFlags, card: &Card) -> Result<Speed> {
        let speed = self.time(card.name.clone(), place, flags.on_rdma_port(&card.name))?;
        Ok(Speed { ceiling_gb_per_s: card.ceiling_gb_per_s(), ..speed })
    }

    fn time(&self, name: String, place: DeviceFlags, lane: LaneFlags) -> Result<Speed> {
        if lane.transport == "cuda-ipc" && place.device != Device::Cuda {
            return Ok(Speed {
                name,
                reason: "it needs a GPU, and the pool is on the host".into(),
                ..Speed::default()
            });
        }
        let (reason, gb_per_s) = match remote::try_lane(place, lane, self.key.clone(), self.addresses.clone()) {
            Ok(tried) => tried,
            // A wrong address or key is no finding. A peer that is lost later must not cost the figures so far.
            Err(failure) if !self.has_answered.get() => return Err(failure),
            Err(failure) if self.child.is_some() => {
                (format!("with the report's own second process: {}", failure.message), None)
            }
            Err(failure) => (failure.message, None),
        };
        self.has_answered.set(true);
        Ok(Speed { name, gb_per_s, ceiling_gb_per_s: None, reason })
    }
}

/// A lane's description names the card of each rail that is up.
fn sum_of_those_named(cards: &[Card], description: &str) -> Option<f64> {
    let is_named = |card: &&Card| {
        let device = card.name.split(':').next().unwrap_or_default();
        [format!(" on {},", card.name), format!(" on {device}-rdm,")].iter().any(|words| description.contains(words))
    };
    cards.iter().filter(is_named).filter_map(Card::ceiling_gb_per_s).reduce(|sum, rate| sum + rate)
}

fn fastest_interface() -> Option<f64> {
    let interfaces = hardware::folders_in("/sys/class/net".into()).into_iter();
    let real = interfaces.filter(|interface| interface.join("device").exists());
    real.filter_map(|interface| hardware::leading_number(interface.join("speed")))
        .reduce(f64::max)
        .map(|megabits| megabits / 8e3)
}

/// Of memory that fits no cache, on as many cores as a lane takes. The fastest of a few tries counts.
fn plain_copy_on_every_core() -> f64 {
    const BYTES: usize = 128 << 20;
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let from = vec![1u8; BYTES];
    let mut to = vec![0; BYTES];
    let mut copy = || {
        let began = Instant::now();
        std::thread::scope(|scope| {
            for (to, from) in to.chunks_mut(BYTES.div_ceil(cores)).zip(from.chunks(BYTES.div_ceil(cores))) {
                scope.spawn(|| black_box(to).copy_from_slice(from));
            }
        });
        began.elapsed()
    };
    BYTES as f64 / (0..4).map(|_| copy()).min().unwrap_or_default().as_secs_f64() / 1e9
}
