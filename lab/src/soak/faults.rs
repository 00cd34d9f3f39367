//! What goes wrong, and how it ends.

use std::{
    fs, io,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::{
    net::{
        AddressFamily, Shutdown, SocketAddrAny, SocketType, getpeername, getsockname, shutdown, sockopt::socket_type,
    },
    process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, kill_process, pidfd_getfd, pidfd_open},
};
use serde::Serialize;

use super::{
    messages::Order,
    star::{HUB, Star},
};
use crate::{bad_link::Weather, failure::Result};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    /// And a restart on the same address.
    Kill,
    Freeze,
    Partition,
    Loss,
    /// One of a lane's sockets is shut down.
    Cut,
    FullPool,
}

/// Every kind once, in a random order, again and again.
pub(super) fn deck(mut random: Rng) -> impl Iterator<Item = Kind> {
    let shuffled = move || {
        let mut kinds = [Kind::Kill, Kind::Freeze, Kind::Partition, Kind::Loss, Kind::Cut, Kind::FullPool];
        random.shuffle(&mut kinds);
        kinds
    };
    std::iter::repeat_with(shuffled).flatten()
}

pub(super) struct Fault {
    pub(super) kind: Kind,
    pub(super) place: usize,
    /// The peer whose link it may spoil.
    peer: usize,
    pub(super) ends: Instant,
}

impl Fault {
    /// Most are shorter than the peer time-out of one `beat`, and some longer.
    pub(super) fn strike(mut kind: Kind, star: &mut Star, random: &mut Rng, beat: Duration) -> Result<Self> {
        use Kind::{Cut, Freeze, FullPool, Kill, Loss, Partition};
        let peer = random.usize(1..=star.peers());
        let place = if kind != Kill && random.u8(..3) == 0 { HUB } else { peer };
        let lasts = beat.mul_f64(1.5 * random.f64().powi(2));
        let loss = 0.3 * random.f64();
        let choice = random.usize(..);
        match kind {
            Kill => star.restart(place)?,
            Freeze => signal(star, place, Signal::STOP)?,
            Cut if cut(star.process_id(place), choice).is_some() => {}
            // A lane with no socket of its own loses its session's path instead.
            Partition | Cut => {
                kind = Partition;
                star.set_weather(peer, Weather { loss: 1.0, delay: Duration::ZERO });
            }
            Loss => star.set_weather(peer, Weather { loss, delay: beat / 200 }),
            FullPool => star.order(place, &Order::Hog(lasts / 2))?,
        }
        Ok(Self { kind, place, peer, ends: Instant::now() + lasts })
    }

    pub(super) fn heal(self, star: &Star) -> Result<()> {
        star.set_weather(self.peer, Weather::default());
        signal(star, self.place, Signal::CONT)
    }
}

fn signal(star: &Star, place: usize, signal: Signal) -> Result<()> {
    let process = Pid::from_raw(star.process_id(place) as i32).expect("a child's id is not zero");
    Ok(kill_process(process, signal).map_err(io::Error::from)?)
}

/// Shuts down one of a worker's lane sockets. Gives none if it has none, or the system does not let us at them.
fn cut(worker: u32, choice: usize) -> Option<()> {
    let process = pidfd_open(Pid::from_raw(worker as i32)?, PidfdFlags::empty()).ok()?;
    let numbers =
        fs::read_dir(format!("/proc/{worker}/fd")).ok()?.filter_map(|fd| fd.ok()?.file_name().to_str()?.parse().ok());
    let files = numbers.filter_map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok());
    let sockets = Vec::from_iter(files.filter(is_a_lanes));
    shutdown(&sockets[choice.checked_rem(sockets.len())?], Shutdown::Both).ok()
}

/// A connected stream with a name at one end, unlike the pairs that a runtime wakes itself with.
fn is_a_lanes(file: &OwnedFd) -> bool {
    let named = |end: &SocketAddrAny| end.address_family() != AddressFamily::UNIX || end.addr_len() > 2;
    let (Ok(ours), Ok(Some(theirs))) = (getsockname(file), getpeername(file)) else { return false };
    socket_type(file) == Ok(SocketType::STREAM) && (named(&ours) || named(&theirs))
}
