//! Looks after one peer's rails: starts them, and opens anew those that went down or whose memory has changed.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout_at},
};

use super::{
    Connection, Core,
    choice::RailConfig,
    control::FAREWELL,
    pace::Paced,
    port::RailPort,
    rail_table::{Health, Live},
    region_table::RegionSet,
};
use crate::{
    Coding, Options,
    protocol::{Message, RailId, RailSpec, Switch},
    transport::{Capacity, Channel, Codec, Error, Lane, Reach, Role, Session},
};

/// The wait before a rail that is down is tried again. It doubles each time.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// The wait starts over once the rail has stayed up this long.
const LONGEST_WAIT: Duration = Duration::from_secs(16);

/// Dropping it drops the lanes.
pub(super) struct RailSupervisor {
    pub(super) core: Arc<Core>,
    pub(super) connection: Arc<Connection>,
    pub(super) session: Session,
    pub(super) options: Options,
    pub(super) configs: Vec<RailConfig>,
    pub(super) failures: mpsc::UnboundedSender<(RailId, Error)>,
}

/// When one rail may be tried again.
#[derive(Clone, Copy)]
struct Backoff {
    last_try: Instant,
    wait: Duration,
}

impl Backoff {
    fn next_try(&self) -> Instant {
        self.last_try + self.wait
    }

    /// `began` is when the try did.
    fn tried(&mut self, began: Instant) {
        let had_stayed_up = began > self.next_try() + LONGEST_WAIT;
        self.wait = if had_stayed_up { 2 * FIRST_WAIT } else { LONGEST_WAIT.min(2 * self.wait) };
        self.last_try = Instant::now();
    }
}

impl RailSupervisor {
    /// Gives the lane that had this place, if one still did.
    pub(super) fn start(
        &self,
        place: usize,
        id: RailId,
        mut lane: Box<dyn Lane>,
        regions: &Arc<RegionSet>,
    ) -> Result<Option<Live>, Error> {
        let saved = Arc::default();
        let regions = (!lane.reaches_any_memory()).then(|| regions.clone());
        if let Some(gbps) = self.options.link_gbps {
            lane = Box::new(Paced::new(lane, gbps, Arc::clone(&saved)));
        }
        let port = Arc::new(RailPort {
            core: self.core.clone(),
            connection: self.connection.clone(),
            rail: id,
            coding: self.options.coding,
            saved,
            traffic: self.connection.rails.traffic(place),
            failures: self.failures.clone(),
            regions: Mutex::new(regions),
        });
        lane.start(port.clone())?;
        let RailConfig { name, standby, .. } = &self.configs[place];
        let capacity = lane.capacity();
        let round_trip = self.session.round_trip();
        let spec =
            RailSpec { id, name: name.clone(), capacity, round_trip, standby: *standby, switch: self.switch(capacity) };
        let replaced = self.connection.rails.install(place, Live { lane: lane.into(), port });
        self.core.with(|machine, now| machine.sends.add_rail(self.connection.id, spec, now))?;
        Ok(replaced)
    }

    /// Runs until the session must end, and says why. With no channel, no rail is ever opened anew.
    pub(super) async fn run(&self, channel: Option<Channel>) -> Error {
        let Some(channel) = channel else { return std::future::pending().await };
        let Err(error) = match self.session.role() {
            Role::Dialer => self.lead(channel).await,
            Role::Listener => {
                tokio::select! { broken = self.follow(channel) => broken, never = self.report_stale_rails() => never }
            }
        };
        error
    }

    /// The dialer decides what is opened when. Opening a rail is its probe: a transport succeeds only if the path works.
    async fn lead(&self, mut channel: Channel) -> Result<Infallible, Error> {
        let mut backoffs = vec![Backoff { last_try: Instant::now(), wait: FIRST_WAIT }; self.configs.len()];
        let mut changes = self.core.regions.changes();
        let mut id = self.configs.len() as RailId;
        loop {
            for (place, backoff) in backoffs.iter_mut().enumerate() {
                let now = Instant::now();
                let peer_asks = self.connection.rails.take_request_to_reopen(place);
                let health = self.health(place);
                let is_due = match health {
                    Health::Up => peer_asks,
                    Health::Stale => true,
                    Health::Down => now >= backoff.next_try(),
                };
                if is_due {
                    channel.outbox.send(&(place, id)).await?;
                    self.reopen(&mut channel, place, id).await?;
                    id = id.wrapping_add(1);
                }
                if is_due && health == Health::Down {
                    backoff.tried(now);
                }
            }
            let is_down = |(place, _): &(usize, &Backoff)| self.connection.rails.occupant(*place).is_none();
            match backoffs.iter().enumerate().filter(is_down).map(|(_, backoff)| backoff.next_try()).min() {
                Some(next_try) => drop(timeout_at(next_try.into(), self.next_change(&mut changes)).await),
                None => self.next_change(&mut changes).await,
            }
        }
    }

    async fn follow(&self, mut channel: Channel) -> Result<Infallible, Error> {
        loop {
            let (place, id): (usize, RailId) = channel.inbox.receive().await?;
            if place >= self.configs.len() {
                return Err(Error::Protocol(format!("it asked for rail {place} of {}", self.configs.len())));
            }
            self.reopen(&mut channel, place, id).await?;
        }
    }

    async fn report_stale_rails(&self) -> Result<Infallible, Error> {
        let mut changes = self.core.regions.changes();
        loop {
            for place in (0..self.configs.len()).filter(|&place| self.health(place) == Health::Stale) {
                self.core.tell(self.connection.id, Message::Reopen { place });
            }
            self.next_change(&mut changes).await;
        }
    }

    async fn next_change(&self, regions: &mut watch::Receiver<Arc<RegionSet>>) {
        tokio::select! { _ = regions.changed() => {}, () = self.connection.rails.changed.notified() => {} }
    }

    /// The new lane starts before the old one ends, so that even a lone rail's session goes on.
    async fn reopen(&self, channel: &mut Channel, place: usize, id: RailId) -> Result<(), Error> {
        let RailConfig { transport, index, name, .. } = &self.configs[place];
        let regions = self.regions();
        let lane = match self.session.open_lane(channel, &**transport, *index, &regions.regions()).await? {
            Ok(lane) => lane,
            Err(why) => return self.failed_to_open(place, &regions, &why),
        };
        let replaced = self.start(place, id, lane, &regions)?;
        if self.connection.terms.minor > 0 {
            // Neither side drops the old lane before the other has started the new.
            channel.exchange(&()).await?;
        }
        let Some(old) = replaced else {
            tracing::info!("the rail {name} is up again");
            return Ok(());
        };
        let rail = old.port.rail;
        let _still_mapped = old.port.regions.lock().clone();
        self.give_up(rail, "a new lane has its place".into())?;
        drop(old);
        // CUDA forbids freeing memory that a peer still maps, so that is kept until the peer has let go of its lane too.
        let give_up = Instant::now() + FAREWELL;
        let peer_has_it = || self.core.with(|machine, _| machine.sends.has_rail(self.connection.id, rail));
        while transport.reach() == Reach::Device && peer_has_it() && Instant::now() < give_up {
            sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    /// A stale rail goes on if the memory that it lacks is still being added, which then fails. Otherwise it holds
    /// memory that must be let go.
    fn failed_to_open(&self, place: usize, tried: &RegionSet, why: &Error) -> Result<(), Error> {
        self.connection.rails.explain(place, why.to_string());
        let (Health::Stale, Some(rail)) = (self.health(place), self.connection.rails.occupant(place)) else {
            return Ok(());
        };
        if !tried.has_same_memory(&self.regions()) {
            // The change that has come since asks for another try.
            return Ok(());
        }
        let name = &self.configs[place].name;
        let cause = format!("{name} to {} cannot be opened with the changed memory: {why}", self.connection.address());
        // An addition that another lane has failed may have been taken back just now.
        if self.core.regions.blame_addition(cause.clone()) || self.health(place) != Health::Stale {
            return Ok(());
        }
        self.give_up(rail, cause)
    }

    fn give_up(&self, rail: RailId, why: String) -> Result<(), Error> {
        self.core.with(|machine, now| machine.sends.rail_failed(self.connection.id, rail, Error::Io(why), now))
    }

    fn regions(&self) -> Arc<RegionSet> {
        self.core.regions.for_version(self.connection.terms.minor)
    }

    fn health(&self, place: usize) -> Health {
        self.connection.rails.health(place, &self.regions())
    }

    fn switch(&self, capacity: Capacity) -> Switch {
        match self.options.coding {
            _ if !capacity.codes => Switch::default(),
            Coding::Off => Switch::default(),
            Coding::Auto => Switch::measured(Codec::lossless_rate(), capacity),
            coding => Switch::always(coding),
        }
    }
}

impl Drop for RailSupervisor {
    fn drop(&mut self) {
        drop(self.connection.rails.clear());
    }
}
