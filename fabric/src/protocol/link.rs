//! The protocol's state for one peer.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Instant,
};

use super::{Key, RailId, Serial, Terms, Wants, rails::Rails};
use crate::{
    HandoffId,
    transport::{Codec, Slice},
};

/// A receiver's request.
pub(super) struct Expected {
    pub(super) serial: Serial,
    pub(super) wants: Wants,
    pub(super) deadline: Option<Instant>,
    pub(super) replicas: usize,
}

/// A slice that the lane has not answered yet.
pub(super) struct Flight {
    pub(super) send: Key,
    pub(super) slice: Slice,
    pub(super) rail: RailId,
    pub(super) sent: Instant,
    pub(super) codec: Option<Codec>,
    pub(super) wire_bytes: usize,
}

impl Flight {
    pub(super) fn new(send: Key, slice: Slice, rail: RailId, sent: Instant) -> Self {
        Self { send, slice, rail, sent, codec: None, wire_bytes: slice.len }
    }
}

pub(super) struct Link {
    pub(super) terms: Terms,
    pub(super) rails: Rails,
    /// Requests that no send has met yet.
    pub(super) expected: HashMap<HandoffId, Expected>,
    /// Sends to this peer, met or not.
    pub(super) sends: HashMap<HandoffId, Key>,
    /// Sends with something to put on the lane, most urgent first.
    pub(super) queue: BTreeSet<(Instant, Key)>,
    pub(super) flights: HashMap<u32, Flight>,
    /// Flights of rails that are gone, which go again before anything new.
    pub(super) stranded: Vec<Flight>,
    pub(super) next_number: u32,
    pub(super) receiving: HashSet<HandoffId>,
}

impl Link {
    pub(super) fn new(terms: Terms) -> Self {
        Self {
            rails: Rails::default(),
            terms,
            expected: HashMap::new(),
            sends: HashMap::new(),
            queue: BTreeSet::new(),
            flights: HashMap::new(),
            stranded: Vec::new(),
            next_number: 0,
            receiving: HashSet::new(),
        }
    }
}
