//! Many sending processes into one receiver, each with a hand-off always under way.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use kvfabric::{Fabric, Key, Pages, Peer};
use pollster::block_on;
use serde_json::json;

use super::{
    CHILD_START, Plan, check,
    memory::{self, Memory},
    talk::{Series, WARM_UPS},
    verdict,
};
use crate::{
    bench::contents,
    child::{self, Children, Parent},
    failure::{Failure, Result},
    flags::Side,
    output::Output,
};

pub(super) fn run(plan: &Plan, senders: usize, output: Output) -> Result<()> {
    let (secret, pool) = (child::new_secret()?, memory::pool_for(plan, Side::Receiver, senders)?);
    let fabric = Fabric::new(pool, plan.options(Some(Key::new(&secret)?))?.with_listen((Ipv4Addr::LOCALHOST, 0)))?;
    let (mut children, mut peers) = (Children::<()>::new(), Vec::new());
    for _ in 0..senders {
        let sender = children.spawn("bench-sender", "sender")?;
        children.order(sender, &(plan, &secret, fabric.local_address()))?;
        children.next(Instant::now() + CHILD_START)?.ok_or(Failure::runtime("a sender did not start"))?;
        peers.push(block_on(fabric.accept())?);
    }
    let tables = contents::shuffled(fabric.pool(), Side::Receiver);
    let claim = |ids| Ok(fabric.pool().claim(ids, plan.shape().blocks * fabric.pool().layout().block_tokens, 0)?);
    let pages = tables.chunks(plan.shape().blocks).take(senders).map(claim).collect::<Result<Vec<_>>>()?;
    let race = Race { start: Barrier::new(senders), arrived: AtomicUsize::new(0), goal: senders * plan.runs };
    let laps: Vec<Lap> = thread::scope(|scope| {
        let racers = Vec::from_iter(peers.iter().zip(pages).map(|(peer, pages)| scope.spawn(|| race.run(peer, pages))));
        racers.into_iter().map(|racer| racer.join().expect("it does not panic")).collect::<Result<_>>()
    })?;

    let (began, ended) = (laps.iter().map(|lap| lap.began).min(), laps.iter().map(|lap| lap.ended).max());
    let seconds = ended.zip(began).map_or(0.0, |(ended, began)| (ended - began).as_secs_f64());
    let (counts, bytes) = (Vec::from_iter(laps.iter().map(|lap| lap.count)), plan.shape().bytes());
    let (all, least) = (counts.iter().sum::<usize>(), counts.iter().copied().min().unwrap_or(0));
    let (gb_per_s, least_share) = ((all * bytes) as f64 / seconds / 1e9, (least * senders) as f64 / all as f64);
    let verified = laps.iter().try_fold(true, |same, lap| Ok::<_, Failure>(same & contents::verify(&lap.pages, 0)?))?;
    let document = json!({
        "transport": peers[0].lane(), "shape": plan.shape(), "bytes": bytes, "senders": senders, "gb_per_s": gb_per_s,
        "handoffs": counts, "least_share": least_share, "verified": verified,
    });
    let text = format!(
        "Rate   {gb_per_s:.2} GB/s from {senders} senders together, over {}\n\
         Share  The slowest had {least_share:.2} of an even share\n{}\n",
        peers[0].lane(),
        verdict(verified),
    );
    output.result(&document, &text)?;
    check(verified)
}

/// All receive as fast as they can, until so many hand-offs have arrived in all.
struct Race {
    start: Barrier,
    arrived: AtomicUsize,
    goal: usize,
}

struct Lap {
    began: Instant,
    ended: Instant,
    count: usize,
    pages: Pages,
}

impl Race {
    fn run(&self, peer: &Peer, pages: Pages) -> Result<Lap> {
        let receive = |pages, number| {
            block_on(peer.receive(Series::Timed.id(number), pages, Series::Timed.deadline())).map(|whole| whole.pages)
        };
        let warm = (0..WARM_UPS).try_fold(pages, receive);
        self.start.wait();
        let (began, mut pages, mut count) = (Instant::now(), warm?, 0);
        while self.arrived.load(Relaxed) < self.goal {
            pages = receive(pages, WARM_UPS + count)?;
            count += 1;
            self.arrived.fetch_add(1, Relaxed);
        }
        Ok(Lap { began, ended: Instant::now(), count, pages })
    }
}

pub(crate) fn send_for_parent(parent: &Parent) -> Result<()> {
    let (plan, secret, address): (Plan, Vec<u8>, SocketAddr) = parent.order()?;
    let mut memory = Memory::claim(&plan, &memory::pool(&plan, Side::Sender)?, Side::Sender)?;
    contents::fill(&mut memory.timed, 0)?;
    let peer = block_on(Fabric::new(memory.pool, plan.options(Some(Key::new(secret)?))?)?.connect(address))?;
    parent.tell(&())?;
    (0..).try_for_each(|number| {
        block_on(peer.send(Series::Timed.id(number), &memory.timed, Series::Timed.deadline())?.commit())?;
        Ok(())
    })
}
