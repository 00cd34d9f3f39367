//! A peer's rails as the driver holds them: each one's lane while it is up, and its reason while it is down.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::{
    Rail,
    protocol::RailId,
    transport::{Lane, Port, Slice},
};

/// Dropping a lane may call into the core, so every method that gives one up returns it instead.
pub(crate) struct Board(Mutex<Vec<Place>>);

struct Place {
    /// Only its name, role and description are kept. A rail is up while it has a lane.
    shown: Rail,
    lane: Option<Live>,
    traffic: Arc<Traffic>,
}

/// The bytes that a rail has carried, over all its lives.
#[derive(Default)]
pub(super) struct Traffic {
    pub(super) sent: AtomicU64,
    pub(super) received: AtomicU64,
}

pub(super) struct Live {
    pub(super) id: RailId,
    pub(super) lane: Box<dyn Lane>,
    /// The port's drop tells the peer that the rail is clear, which must not come before the word that it is down.
    pub(super) _port: Arc<dyn Port>,
}

impl Board {
    /// All start as down.
    pub(super) fn new(rails: impl Iterator<Item = Rail>) -> Self {
        Self(Mutex::new(rails.map(|shown| Place { shown, lane: None, traffic: Arc::default() }).collect()))
    }

    pub(super) fn install(&self, place: usize, live: Live) -> Option<Live> {
        let place = &mut self.0.lock()[place];
        place.shown.description = live.lane.describe();
        place.lane.replace(live)
    }

    /// Notes why a rail that is down could not be opened.
    pub(super) fn explain(&self, place: usize, reason: String) {
        self.0.lock()[place].shown.description = reason;
    }

    pub(super) fn remove(&self, id: RailId, reason: String) -> Option<Live> {
        let mut places = self.0.lock();
        let place = places.iter_mut().find(|place| place.lane.as_ref().is_some_and(|live| live.id == id))?;
        tracing::warn!("the rail {} is down: {reason}", place.shown.name);
        place.shown.description = reason;
        place.lane.take()
    }

    pub(super) fn clear(&self) -> Vec<Live> {
        self.0.lock().iter_mut().filter_map(|place| place.lane.take()).collect()
    }

    pub(super) fn traffic(&self, place: usize) -> Arc<Traffic> {
        self.0.lock()[place].traffic.clone()
    }

    pub(super) fn occupant(&self, place: usize) -> Option<RailId> {
        Some(self.0.lock()[place].lane.as_ref()?.id)
    }

    pub(super) fn send(&self, id: RailId, slice: Slice) {
        if let Some(live) = self.0.lock().iter().filter_map(|place| place.lane.as_ref()).find(|live| live.id == id) {
            live.lane.send(slice);
        }
    }

    pub(crate) fn show(&self) -> Vec<Rail> {
        let show = |place: &Place| Rail {
            up: place.lane.is_some(),
            sent_bytes: place.traffic.sent.load(Relaxed),
            received_bytes: place.traffic.received.load(Relaxed),
            ..place.shown.clone()
        };
        self.0.lock().iter().map(show).collect()
    }
}
