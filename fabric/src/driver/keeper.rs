//! Keeps one peer's rails: starts them, watches for stalls, and opens again those that went down.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::mpsc, time::sleep};

use super::{Contact, Core, board::Live, choice::Recipe, pace::Paced, port::PeerPort};
use crate::{
    Coding, Options,
    protocol::{RailId, RailSpec, Switch},
    transport::{Channel, Codec, Error, Lane, Region, Role, Session},
};

/// The wait before a rail is tried again doubles from the first to the second, and starts over once it has stayed up
/// that long.
const RETRY: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(16)];

/// Dropping it drops the lanes.
pub(super) struct Keeper {
    pub(super) core: Arc<Core>,
    pub(super) contact: Arc<Contact>,
    pub(super) session: Session,
    pub(super) options: Options,
    pub(super) regions: Vec<Region>,
    pub(super) recipes: Vec<Recipe>,
    pub(super) failures: mpsc::UnboundedSender<(RailId, Error)>,
}

impl Keeper {
    pub(super) fn start(&self, place: usize, id: RailId, mut lane: Box<dyn Lane>) -> Result<(), Error> {
        let saved = Arc::default();
        if let Some(gbps) = self.options.link_gbps {
            lane = Box::new(Paced::new(lane, gbps, Arc::clone(&saved)));
        }
        let (core, contact, failures) = (self.core.clone(), self.contact.clone(), self.failures.clone());
        let traffic = contact.board.traffic(place);
        let port = Arc::new(PeerPort { core, contact, rail: id, saved, traffic, failures });
        lane.start(port.clone())?;
        let (Recipe { name, standby, .. }, round_trip) = (&self.recipes[place], self.session.round_trip());
        let capacity = lane.capacity();
        let switch = match self.options.coding {
            _ if !capacity.codes => Switch::default(),
            Coding::Off => Switch::default(),
            Coding::Auto => Switch::measured(Codec::lossless_rate(), capacity),
            coding => Switch::always(coding),
        };
        let spec = RailSpec { id, name: name.clone(), capacity, round_trip, standby: *standby, switch };
        drop(self.contact.board.install(place, Live { id, lane, _port: port }));
        self.core.with(|machine, now| machine.add_rail(self.contact.id, spec, now))
    }

    /// Runs until the session must end, and says why. A lone rail has no channel, and needs no keeping.
    pub(super) async fn keep(&self, channel: Option<Channel>) -> Error {
        let Some(channel) = channel else { return std::future::pending().await };
        let reopening = async {
            match self.session.role() {
                Role::Dialer => self.reopen_rails(channel).await,
                Role::Listener => self.answer_reopenings(channel).await,
            }
        };
        let Err(error) = tokio::select! { stalled = self.watch_for_stalls() => stalled, broken = reopening => broken };
        error
    }

    async fn watch_for_stalls(&self) -> Result<Infallible, Error> {
        let patience = self.options.stall_timeout;
        loop {
            sleep(patience / 4).await;
            self.core.with(|machine, now| machine.check_rails(self.contact.id, patience, now))?;
        }
    }

    /// Opening a rail is its probe: a transport succeeds only if the path works.
    async fn reopen_rails(&self, mut channel: Channel) -> Result<Infallible, Error> {
        let (mut tried, mut id) = (vec![(Instant::now(), RETRY[0]); self.recipes.len()], self.recipes.len() as RailId);
        loop {
            sleep(RETRY[0]).await;
            for (place, (last, wait)) in tried.iter_mut().enumerate() {
                let up = self.contact.board.occupant(place).is_some();
                if up && last.elapsed() > RETRY[1] {
                    *wait = RETRY[0];
                } else if !up && last.elapsed() >= *wait {
                    channel.outbox.send(&(place, id)).await?;
                    self.reopen(&mut channel, place, id).await?;
                    (*last, *wait, id) = (Instant::now(), RETRY[1].min(2 * *wait), id.wrapping_add(1));
                }
            }
        }
    }

    async fn answer_reopenings(&self, mut channel: Channel) -> Result<Infallible, Error> {
        loop {
            let (place, id): (usize, RailId) = channel.inbox.receive().await?;
            if place >= self.recipes.len() {
                return Err(Error::Protocol(format!("it asked for rail {place} of {}", self.recipes.len())));
            }
            // This can overtake the dialer's word that the old one is down.
            if let Some(old) = self.contact.board.occupant(place) {
                let why = Error::Io("the peer gave it up".into());
                self.core.with(|machine, now| machine.rail_failed(self.contact.id, old, why, now))?;
            }
            self.reopen(&mut channel, place, id).await?;
        }
    }

    async fn reopen(&self, channel: &mut Channel, place: usize, id: RailId) -> Result<(), Error> {
        let Recipe { transport, index, name, .. } = &self.recipes[place];
        match self.session.open_lane(channel, &**transport, *index, &self.regions).await? {
            Ok(lane) => {
                tracing::info!("the rail {name} is up again");
                self.start(place, id, lane)?;
            }
            Err(why) => self.contact.board.explain(place, why.to_string()),
        }
        Ok(())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        drop(self.contact.board.clear());
    }
}
