//! One process of the soak, which does its half of each hand-off as a serving stack would.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use kvfabric::{Cache, Coding, Error, Fabric, HandoffId, Key, Options, Peer, State, pool, transport::Tcp};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::{
    sync::watch,
    time::{sleep, timeout, timeout_at},
};

use super::{
    census::Census,
    contents::{self, BLOCK_TOKENS},
    messages::{Event, Half, Order, Outcome, Setting, Start},
};
use crate::{
    child::{self, Parent},
    failure::{Failure, Result},
    flags::Side,
};

const PAGES: usize = 768;
const ADDED_PAGES: usize = 256;

struct Worker {
    fabric: Fabric,
    setting: Setting,
    place: usize,
    /// The latest session with the worker at each place.
    peers: Vec<watch::Sender<Option<Peer>>>,
    /// The cache that was added last, while it is there.
    added: watch::Sender<Weak<Cache>>,
}

pub fn work(parent: &Parent) -> Result<()> {
    // A frozen process would not see its input end.
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(Failure::runtime)?;
    let Start { setting, place, secret, addresses, dials } = parent.order()?;
    let options = Options::new("soak")
        .with_lane(&setting.lane)
        .with_key(Key::new(secret)?)
        .with_listen(addresses[place])
        // Two rails, so that a cut makes slices go again.
        .with_transport(Tcp::default().with_rails([[127, 0, 0, 1], [127, 0, 0, 2]].map(IpAddr::from)))
        .with_coding(if place % 2 == 1 { Coding::Lossless } else { Coding::Auto })
        .with_peer_timeout(setting.beat)
        .with_stall_timeout(setting.beat / 2);
    let fabric = Fabric::with_cache(setting.model.cache(PAGES, setting.device.of(Side::Sender))?, options)?;
    parent.tell(&Event::Listening)?;

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build()?;
    let peers = addresses.iter().map(|_| watch::Sender::default()).collect();
    let worker = Arc::new(Worker { fabric, setting, place, peers, added: watch::Sender::default() });
    runtime.spawn(worker.clone().accept(addresses));
    dials.into_iter().for_each(|(place, address)| drop(runtime.spawn(worker.clone().dial(place, address))));
    loop {
        let order = parent.order()?;
        let worker = worker.clone();
        runtime.spawn(async move { worker.obey(order).await.transpose().map(child::report) });
    }
}

impl Worker {
    async fn accept(self: Arc<Self>, addresses: Vec<SocketAddr>) {
        while let Ok(peer) = self.fabric.accept().await {
            if let Some(place) = addresses.iter().position(|&address| address == peer.address()) {
                self.peers[place].send_replace(Some(peer));
            }
        }
    }

    async fn dial(self: Arc<Self>, place: usize, address: SocketAddr) {
        loop {
            if let Ok(peer) = self.fabric.connect(address).await {
                self.peers[place].send_replace(Some(peer.clone()));
                peer.closed().await;
            }
            sleep(Duration::from_millis(2)).await;
        }
    }

    async fn obey(&self, order: Order) -> Result<Option<Event>> {
        let place = self.place;
        let cache = self.fabric.cache();
        Ok(match order {
            Order::Handoff(half) => Some(Event::Ended { place, id: half.id, outcome: self.hand_off(half).await? }),
            Order::Count => Some(Event::Counted { place, census: Census::take(cache)? }),
            Order::Hog(time) => {
                let _all = reserve(cache, PAGES * BLOCK_TOKENS, Instant::now() + time).await;
                sleep(time).await;
                None
            }
            Order::AddCache { lasts, closes } => self.add_cache(lasts, closes).await?.then_some(Event::CacheWent),
        })
    }

    /// Returns false if a fault kept a lane from reaching it.
    async fn add_cache(&self, lasts: Duration, closes: bool) -> Result<bool> {
        let cache = Arc::new(self.setting.model.cache(ADDED_PAGES, self.setting.device.of(Side::Sender))?);
        let region = match self.fabric.add_cache(Cache::clone(&cache)).await {
            Err(Error::Pool(pool::Error::Memory(_))) => return Ok(false),
            region => region?,
        };
        self.added.send_replace(Arc::downgrade(&cache));
        sleep(lasts).await;
        drop(cache);
        if closes {
            region.close().await;
        }
        Ok(true)
    }

    async fn hand_off(&self, half: Half) -> Result<Outcome> {
        let id = HandoffId(half.id.into());
        let deadline = Instant::now() + half.within;
        let mut sessions = self.peers[half.with].subscribe();
        let live = sessions.wait_for(|peer| peer.as_ref().is_some_and(|peer| peer.estimate(0) < Duration::MAX));
        let Some(peer) = timeout_at(deadline.into(), live).await.ok().and_then(|live| live.ok()?.clone()) else {
            return Ok(Outcome::PeerLost);
        };
        let give_up = |reason| if half.sends { peer.reject(id, reason) } else { peer.decline(id, reason) };
        let added = self.added.borrow().upgrade().filter(|_| half.id.is_multiple_of(2)).map(Arc::unwrap_or_clone);
        let Some(state) = reserve(added.as_ref().unwrap_or(self.fabric.cache()), half.tokens, deadline).await else {
            give_up("the pool is full");
            return Ok(Outcome::PoolFull);
        };
        // Cancelling drops the handle, and the pages go to the next request at once.
        let whole = self.transfer(&peer, half, state, deadline);
        let Ok(ended) = timeout(half.cancel_after.unwrap_or(Duration::MAX), whole).await else {
            return Ok(Outcome::GivenUp);
        };
        match ended? {
            Ok(state) => {
                // Both sides look, and a little later, so that a late write for the pages' last owner would show.
                sleep(Duration::from_millis(1)).await;
                contents::check(&state, half.id).map(|()| Outcome::Whole)
            }
            Err(Error::Invalid(_)) if added.is_some() => {
                give_up("the cache has gone");
                Ok(Outcome::GivenUp)
            }
            Err(Error::Aborted { .. } | Error::Declined { .. }) => Ok(Outcome::GivenUp),
            Err(Error::Deadline { .. }) => Ok(Outcome::Deadline),
            Err(Error::PeerLost { cause, .. }) if !cause.contains("broke the protocol") => Ok(Outcome::PeerLost),
            Err(error) => Err(Failure::runtime(format!("hand-off {id} failed as no fault explains: {error}"))),
        }
    }

    /// The inner error is the hand-off's own.
    async fn transfer(
        &self,
        peer: &Peer,
        half: Half,
        mut state: State,
        deadline: Instant,
    ) -> Result<Result<State, Error>> {
        let id = HandoffId(half.id.into());
        if !half.sends {
            return Ok(peer.receive_state(id, state, deadline).await.map(|received| received.pages));
        }
        let sending = match self.fabric.send_state(std::slice::from_ref(peer), id, &state, deadline) {
            Ok(sending) => sending,
            Err(error) => return Ok(Err(error)),
        };
        let layers = state.cache().layers().len();
        for layer in 0..layers {
            contents::write(&mut state, half.id, layer)?;
            sending.release(layer);
            tokio::task::yield_now().await;
        }
        Ok(sending.commit().await.map(|_| state))
    }
}

async fn reserve(cache: &Cache, tokens: usize, deadline: Instant) -> Option<State> {
    loop {
        match cache.try_reserve(tokens) {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(2)).await,
            state => return state.ok(),
        }
    }
}
