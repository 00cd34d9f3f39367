//! A peer's rails as the driver holds them: each one's lane while it is up, and its reason while it is down.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{port::RailPort, region_table::RegionSet};
use crate::{
    Rail,
    protocol::RailId,
    transport::{Lane, Slice},
};

/// Dropping a lane may call into the core, so every method that gives one up returns it instead.
pub(crate) struct RailTable {
    places: Mutex<Vec<Place>>,
    /// A rail has come up, has gone down, or is to be opened anew.
    pub(super) changed: Notify,
}

struct Place {
    /// Only its name, role and description are kept. A rail is up while it has a lane.
    shown: Rail,
    live: Option<Live>,
    traffic: Arc<Traffic>,
    is_stale_on_peer: bool,
}

/// The bytes that a rail has carried, over all its lives.
#[derive(Default)]
pub(super) struct Traffic {
    pub(super) sent: AtomicU64,
    pub(super) received: AtomicU64,
}

pub(super) struct Live {
    pub(super) lane: Arc<dyn Lane>,
    /// The port's drop tells the peer that the rail is clear, which must not come before the word that it is down.
    pub(super) port: Arc<RailPort>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Health {
    Up,
    /// It works, but was opened with other memory than there is now.
    Stale,
    Down,
}

impl RailTable {
    /// All start as down.
    pub(super) fn new(rails: impl Iterator<Item = Rail>) -> Self {
        let place = |shown| Place { shown, live: None, traffic: Arc::default(), is_stale_on_peer: false };
        Self { places: Mutex::new(rails.map(place).collect()), changed: Notify::new() }
    }

    pub(super) fn install(&self, place: usize, live: Live) -> Option<Live> {
        let place = &mut self.places.lock()[place];
        place.shown.description = live.lane.describe();
        self.changed.notify_one();
        place.live.replace(live)
    }

    /// Notes why a rail could not be opened, if it is down.
    pub(super) fn explain(&self, place: usize, reason: String) {
        let place = &mut self.places.lock()[place];
        if place.live.is_none() {
            place.shown.description = reason;
        }
    }

    pub(super) fn remove(&self, id: RailId, reason: String) -> Option<Live> {
        let mut places = self.places.lock();
        let place = places.iter_mut().find(|place| place.live.as_ref().is_some_and(|live| live.port.rail == id))?;
        tracing::warn!("the rail {} is down: {reason}", place.shown.name);
        place.shown.description = reason;
        self.changed.notify_one();
        place.live.take()
    }

    pub(super) fn clear(&self) -> Vec<Live> {
        self.places.lock().iter_mut().filter_map(|place| place.live.take()).collect()
    }

    pub(super) fn traffic(&self, place: usize) -> Arc<Traffic> {
        self.places.lock()[place].traffic.clone()
    }

    pub(super) fn occupant(&self, place: usize) -> Option<RailId> {
        Some(self.places.lock()[place].live.as_ref()?.port.rail)
    }

    pub(super) fn health(&self, place: usize, regions: &Arc<RegionSet>) -> Health {
        let port = self.places.lock()[place].live.as_ref().map(|live| live.port.clone());
        match port {
            Some(port) if port.follow(regions) => Health::Up,
            Some(_) => Health::Stale,
            None => Health::Down,
        }
    }

    pub(super) fn ask_to_reopen(&self, place: usize) {
        if let Some(place) = self.places.lock().get_mut(place) {
            place.is_stale_on_peer = true;
            self.changed.notify_one();
        }
    }

    /// Whether the peer has asked since the last call.
    pub(super) fn take_request_to_reopen(&self, place: usize) -> bool {
        std::mem::take(&mut self.places.lock()[place].is_stale_on_peer)
    }

    /// Adds the lane to those that the caller must flush.
    pub(super) fn queue(&self, id: RailId, slice: Slice, deadline: Instant, to_flush: &mut Vec<Arc<dyn Lane>>) {
        let places = self.places.lock();
        let Some(Live { lane, .. }) =
            places.iter().filter_map(|place| place.live.as_ref()).find(|live| live.port.rail == id)
        else {
            return;
        };
        lane.queue(slice, deadline);
        if !to_flush.iter().any(|known| Arc::ptr_eq(known, lane)) {
            to_flush.push(lane.clone());
        }
    }

    /// See [`Lane::post`].
    pub(super) fn post(&self, message: &[u8]) -> bool {
        let lane = self.places.lock().iter().find_map(|place| Some(place.live.as_ref()?.lane.clone()));
        lane.is_some_and(|lane| lane.post(message))
    }

    pub(crate) fn show(&self) -> Vec<Rail> {
        let show = |place: &Place| Rail {
            up: place.live.is_some(),
            sent_bytes: place.traffic.sent.load(Relaxed),
            received_bytes: place.traffic.received.load(Relaxed),
            ..place.shown.clone()
        };
        self.places.lock().iter().map(show).collect()
    }
}
