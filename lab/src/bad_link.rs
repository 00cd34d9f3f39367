//! A UDP relay that delays and loses datagrams. It needs neither root nor the kernel's `netem`.

use std::{
    collections::VecDeque,
    io::{self, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::event::{PollFd, PollFlags, poll};

/// Each attempt to connect comes from a new port. The oldest is forgotten past this many.
const MAX_DIALERS: usize = 32;
/// How soon the thread sees that it should end.
const NAP: Duration = Duration::from_millis(100);

/// What happens in each direction.
#[derive(Clone, Copy, Default)]
pub struct Weather {
    /// The share of datagrams, from 0 to 1.
    pub loss: f64,
    pub delay: Duration,
}

/// Dropping it ends the relay.
pub struct BadLink {
    /// Dial this in place of the target.
    pub address: SocketAddr,
    weather: Arc<Mutex<Weather>>,
}

impl BadLink {
    pub fn to(target: SocketAddr, weather: Weather, seed: u64) -> io::Result<Self> {
        let (front, weather) = (Port::open(Ipv4Addr::LOCALHOST.into())?, Arc::new(Mutex::new(weather)));
        let (address, watched) = (front.socket.local_addr()?, Arc::downgrade(&weather));
        let random = fastrand::Rng::with_seed(seed);
        let mut relay = Relay { front, target, dialers: VecDeque::new(), delayed: VecDeque::new(), random };
        thread::Builder::new().name("bad-link".into()).spawn(move || {
            relay.run(&watched).unwrap_or_else(|error| crate::output::progress(&format!("The relay failed: {error}")));
        })?;
        Ok(Self { address, weather })
    }

    pub fn set(&self, weather: Weather) {
        *self.weather.lock() = weather;
    }
}

struct Port {
    socket: UdpSocket,
    state: UdpSocketState,
}

impl Port {
    fn open(ip: IpAddr) -> io::Result<Arc<Self>> {
        let socket = UdpSocket::bind((ip, 0))?;
        let state = UdpSocketState::new((&socket).into())?;
        state.set_recv_buffer_size((&socket).into(), 4 << 20)?;
        state.set_send_buffer_size((&socket).into(), 4 << 20)?;
        Ok(Arc::new(Self { socket, state }))
    }

    fn receive(&self, buffer: &mut [u8]) -> Option<RecvMeta> {
        let mut meta = [RecvMeta::default()];
        self.state.recv((&self.socket).into(), &mut [IoSliceMut::new(buffer)], &mut meta).ok().map(|_| meta[0])
    }
}

/// Datagrams of `stride` bytes each, but for the last.
struct Batch {
    due: Instant,
    way: (Arc<Port>, SocketAddr),
    bytes: Vec<u8>,
    stride: usize,
}

struct Relay {
    front: Arc<Port>,
    target: SocketAddr,
    /// Each has a port of its own towards the target.
    dialers: VecDeque<(SocketAddr, Arc<Port>)>,
    delayed: VecDeque<Batch>,
    random: fastrand::Rng,
}

impl Relay {
    fn run(&mut self, weather: &Weak<Mutex<Weather>>) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        while let Some(weather) = weather.upgrade().map(|weather| *weather.lock()) {
            for dialer in self.wait() {
                let port = dialer.as_ref().map_or(&self.front, |(_, port)| port).clone();
                for _ in 0..8 {
                    let Some(meta) = port.receive(&mut buffer) else { break };
                    let way = match &dialer {
                        Some((address, _)) => (self.front.clone(), *address),
                        None => (self.port_for(meta.addr)?, self.target),
                    };
                    let (stride, mut bytes) = (meta.stride.max(1), Vec::with_capacity(meta.len));
                    let kept = buffer[..meta.len].chunks(stride).filter(|_| self.random.f64() >= weather.loss);
                    kept.for_each(|datagram| bytes.extend_from_slice(datagram));
                    let due = Instant::now() + weather.delay;
                    self.delayed.extend((!bytes.is_empty()).then_some(Batch { due, way, bytes, stride }));
                }
            }
            while self.delayed.front().is_some_and(|batch| batch.due <= Instant::now())
                && let Some(Batch { way: (port, destination), bytes, stride, .. }) = self.delayed.pop_front()
            {
                let segment_size = (bytes.len() > stride).then_some(stride);
                let transmit = Transmit { destination, ecn: None, contents: &bytes, segment_size, src_ip: None };
                // What the path refuses is lost, as on any link.
                let _ = port.state.try_send((&port.socket).into(), &transmit);
            }
        }
        Ok(())
    }

    /// Until something is due or has come. Gives the dialers that have an answer, and none for the front.
    fn wait(&self) -> Vec<Option<(SocketAddr, Arc<Port>)>> {
        let ports = [&self.front].into_iter().chain(self.dialers.iter().map(|(_, port)| port));
        let mut events = Vec::from_iter(ports.map(|port| PollFd::new(&port.socket, PollFlags::IN)));
        let time = self.delayed.front().map_or(NAP, |batch| batch.due.saturating_duration_since(Instant::now()));
        let _ = poll(&mut events, time.try_into().ok().as_ref());
        let dialers = [None].into_iter().chain(self.dialers.iter().cloned().map(Some));
        dialers.zip(&events).filter(|(_, event)| !event.revents().is_empty()).map(|(dialer, _)| dialer).collect()
    }

    fn port_for(&mut self, dialer: SocketAddr) -> io::Result<Arc<Port>> {
        if let Some((_, port)) = self.dialers.iter().find(|(known, _)| *known == dialer) {
            return Ok(port.clone());
        }
        let port = Port::open(match self.target.ip() {
            loopback if loopback.is_loopback() => loopback,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        })?;
        self.dialers.truncate(MAX_DIALERS - 1);
        self.dialers.push_front((dialer, port.clone()));
        Ok(port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_loses_its_share_delays_the_rest_and_answers_the_dialer() {
        let [dialer, target] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let weather = Weather { loss: 0.5, delay: Duration::from_millis(20) };
        let (link, began) = (BadLink::to(target.local_addr().unwrap(), weather, 1).unwrap(), Instant::now());
        (0..100).for_each(|number| _ = dialer.send_to(&[number], link.address).unwrap());
        let (mut random, mut byte) = (fastrand::Rng::with_seed(1), [0]);
        let arrivals = Vec::from_iter((0..100).filter(|_| random.f64() >= 0.5).map(|number| {
            let (_, from) = target.recv_from(&mut byte).unwrap();
            assert!(byte == [number] && began.elapsed() >= weather.delay);
            from
        }));
        (0..100).for_each(|_| _ = target.send_to(&[200], arrivals[0]).unwrap());
        assert_eq!((dialer.recv_from(&mut byte).unwrap().1, byte), (link.address, [200]));
    }
}
