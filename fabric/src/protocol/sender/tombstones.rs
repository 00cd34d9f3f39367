//! Hand-offs that one side gave up before the other arrived, kept so that the latecomer hears at once.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use crate::{HandoffId, protocol::PeerId};

/// A latecomer past either limit waits for its own deadline instead.
const LIFETIME: Duration = Duration::from_secs(60);
const MOST: usize = 16_384;

/// With no peer, it stands for an offer to any of them.
type Name = (Option<PeerId>, HandoffId);

#[derive(Default)]
pub(super) struct Tombstones {
    reasons: HashMap<Name, (String, Instant)>,
    by_age: VecDeque<(Name, Instant)>,
}

impl Tombstones {
    pub(super) fn put(&mut self, name: Name, reason: String, now: Instant) {
        while let Some(&(oldest, since)) = self.by_age.front()
            && (self.by_age.len() >= MOST || now - since > LIFETIME)
        {
            self.by_age.pop_front();
            if self.reasons.get(&oldest).is_some_and(|(_, latest)| *latest == since) {
                self.reasons.remove(&oldest);
            }
        }
        self.reasons.insert(name, (reason, now));
        self.by_age.push_back((name, now));
    }

    /// Leaves it in place, for the other ranks.
    pub(super) fn read(&self, name: Name, now: Instant) -> Option<String> {
        self.reasons.get(&name).filter(|(_, since)| now - *since <= LIFETIME).map(|(reason, _)| reason.clone())
    }

    pub(super) fn take(&mut self, name: Name, now: Instant) -> Option<String> {
        self.reasons.remove(&name).filter(|(_, since)| now - *since <= LIFETIME).map(|(reason, _)| reason)
    }
}
