//! One worker in the middle and its peers around it, each joined to it by a link that can go bad.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    time::Instant,
};

use super::messages::{Event, Order, Setting, Start};
use crate::{
    bad_link::{BadLink, Weather},
    child::{self, Child, Children},
    failure::{Failure, Result},
};

/// The place of the worker in the middle. It is never killed, so whatever it leaks adds up.
pub(super) const HUB: usize = 0;

pub(super) struct Star {
    children: Children<Event>,
    workers: Vec<(Child, Start)>,
    /// One for each peer, in order.
    links: Vec<BadLink>,
}

impl Star {
    /// Peers at odd places dial the hub, and the hub dials the others.
    pub(super) fn start(setting: &Setting, peers: usize, seed: u64) -> Result<Self> {
        let secret = child::new_secret()?;
        let addresses = free_addresses(peers + 1)?;
        let dials_hub = |place: usize| place % 2 == 1;
        let target = |place: usize| addresses[if dials_hub(place) { HUB } else { place }];
        let links = (1..=peers).map(|place| BadLink::to(target(place), Weather::default(), seed));
        let mut star = Self { children: Children::new(), workers: Vec::new(), links: links.collect::<Result<_, _>>()? };
        for place in 0..=peers {
            let by_link = |peer: usize| star.links[peer - 1].address;
            let dials = match place {
                HUB => (1..=peers).filter(|&peer| !dials_hub(peer)).map(|peer| (peer, by_link(peer))).collect(),
                _ if dials_hub(place) => vec![(HUB, by_link(place))],
                _ => Vec::new(),
            };
            let start =
                Start { setting: setting.clone(), place, secret: secret.clone(), addresses: addresses.clone(), dials };
            let child = star.spawn(&start)?;
            let Some(Event::Listening) = star.next(Instant::now() + 200 * setting.beat)? else {
                return Err(Failure::runtime("a worker did not start"));
            };
            star.workers.push((child, start));
        }
        Ok(star)
    }

    pub(super) fn peers(&self) -> usize {
        self.links.len()
    }

    /// Of the link between a peer and the hub.
    pub(super) fn set_weather(&self, peer: usize, weather: Weather) {
        self.links[peer - 1].set(weather);
    }

    /// Kills a worker, and starts another on its address.
    pub(super) fn restart(&mut self, place: usize) -> Result<()> {
        let (child, start) = self.workers[place].clone();
        self.children.kill(child);
        self.workers[place].0 = self.spawn(&start)?;
        Ok(())
    }

    pub(super) fn process_id(&self, place: usize) -> u32 {
        self.children.process_id(self.workers[place].0)
    }

    pub(super) fn order(&mut self, place: usize, order: &Order) -> Result<()> {
        self.children.order(self.workers[place].0, order)
    }

    pub(super) fn next(&self, deadline: Instant) -> Result<Option<Event>> {
        self.children.next(deadline)
    }

    fn spawn(&mut self, start: &Start) -> Result<Child> {
        let child = self.children.spawn("soak-worker", "worker")?;
        self.children.order(child, start).map(|()| child)
    }
}

/// Ports below those that the system hands out by itself, so that no dialer takes one during a restart.
fn free_addresses(count: usize) -> Result<Vec<SocketAddr>> {
    // The lanes' rounds run side by side, and choose their ports before any listens.
    static CHOSEN: std::sync::Mutex<BTreeSet<SocketAddr>> = std::sync::Mutex::new(BTreeSet::new());
    let mut chosen = CHOSEN.lock().map_err(Failure::runtime)?;
    let candidates = (0..100 * count).map(|_| SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(10_000..32_768))));
    let free = candidates.filter(|&address| std::net::UdpSocket::bind(address).is_ok() && chosen.insert(address));
    let addresses: Vec<_> = free.take(count).collect();
    (addresses.len() == count).then_some(addresses).ok_or(Failure::runtime("too few UDP ports are free"))
}
