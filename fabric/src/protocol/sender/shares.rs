//! One send in shares, one for each receiving rank.
//!
//! The whole holds the pages and passes each release on to its shares. It succeeds when they all have, and the first
//! that fails takes the rest with it.

use std::sync::Arc;

use crate::{
    Report,
    pool::Role,
    protocol::{
        Key, Terms,
        terms::{Plan, weight_of},
        tidy,
    },
};

#[derive(Default)]
pub(super) struct Shares {
    pub(super) under_way: Vec<Key>,
    /// For an offer that ranks have begun to take: the weight of what none has asked for yet.
    unclaimed: u128,
    /// What each of those ranks has taken.
    claims: Vec<Arc<Plan>>,
    landed: Option<Report>,
}

/// What a rank's request does to an offer.
#[derive(PartialEq, Eq)]
pub(super) enum Claim {
    All,
    Part,
    TheRest,
}

impl Shares {
    /// It fails if the rank asks for something that as many ranks as hold it have taken already.
    pub(super) fn claim(&mut self, terms: &Terms, replicas: usize) -> Result<Claim, String> {
        if let Some(conflict) = self.conflict(terms, replicas) {
            return Err(conflict);
        }
        let is_first = self.claims.is_empty();
        self.claims.push(terms.outgoing.clone());
        let unclaimed = if is_first { weight_of(&terms.ours) } else { self.unclaimed };
        self.unclaimed = match replicas {
            0 if is_first => 0,
            _ => unclaimed.saturating_sub(terms.share.div_ceil(replicas.max(1) as u128)),
        };
        Ok(match self.unclaimed {
            0 if is_first => Claim::All,
            0 => Claim::TheRest,
            _ => Claim::Part,
        })
    }

    /// Gives the report of the whole, if this was the last share.
    pub(super) fn land(&mut self, key: Key, report: Report) -> Option<Report> {
        self.under_way.retain(|&share| share != key);
        self.landed = Some(report.merged(self.landed.take()));
        self.landed.take_if(|_| self.under_way.is_empty() && self.unclaimed == 0)
    }

    fn conflict(&self, terms: &Terms, replicas: usize) -> Option<String> {
        let (track, _) = terms.outgoing.tracks.iter().zip(&terms.replicas).find(|(track, holders)| {
            self.claims.iter().filter(|claim| claim.overlaps(track)).count() >= holders.saturating_mul(replicas.max(1))
        })?;
        let layer = &terms.ours.layers[track.end(Role::Sender).layer].name;
        Some(tidy(&format!(
            "another receiver has taken heads {:?} of layer {layer:?}; check each rank's first head and replicas",
            track.heads
        )))
    }
}
