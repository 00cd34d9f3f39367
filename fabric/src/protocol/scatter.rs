//! One send in shares, one for each receiving rank.
//!
//! The whole is a send with no peer, which holds the pages and passes each release on to its shares. It succeeds when
//! they all have, and the first that fails takes the rest with it.

use std::{sync::Arc, time::Instant};

use super::{
    Action, Holder, Key, Machine, Message, PeerId, SendSpec, Terms,
    link::Expected,
    sender::Send,
    terms::{Plan, weight_of},
    tidy,
};
use crate::{Error, Report, pool::Role};

#[derive(Default)]
pub(super) struct Shares {
    pub(super) under_way: Vec<Key>,
    /// For an offer that ranks have begun to take: the weight of what none has asked for yet.
    pub(super) unclaimed: u128,
    /// What each of those ranks has taken.
    claims: Vec<Arc<Plan>>,
    landed: Option<Report>,
}

impl Shares {
    /// Says what a rank asks for that as many ranks as hold it have taken already.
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

impl<S, R> Machine<S, R> {
    /// Starts a send to all of `peers`, which must be present and distinct.
    pub(crate) fn scatter(&mut self, spec: SendSpec, peers: &[PeerId], value: S, now: Instant) -> Result<Key, Error> {
        let id = spec.id;
        let taken = peers.iter().filter_map(|peer| self.links.get(peer)).any(|link| link.sends.contains_key(&id));
        let whole = self.open(spec, taken, value, now)?;
        let shares: Vec<_> = peers.iter().filter_map(|&peer| Some((peer, self.fork(whole, peer, now)?))).collect();
        for &(peer, share) in &shares {
            self.aborted.take((Some(peer), id), now);
            self.meet_if_asked(share, peer, id, now);
        }
        for (peer, share) in shares {
            if let Some(reason) = self.declined.take((Some(peer), id), now) {
                self.end_send(share, Error::Declined { id, reason }, now);
            }
        }
        Ok(whole)
    }

    /// Gives an offer to a peer that asks for it: all of it, or one rank's share.
    pub(super) fn take_offer(&mut self, key: Key, peer: PeerId, expected: Expected, now: Instant) {
        let (Some(offer), Some(link)) = (self.sends.get_mut(&key), self.links.get_mut(&peer)) else { return };
        if let Some(reason) = offer.shares.conflict(&link.terms, expected.replicas) {
            return self.tell(peer, Message::Abort { serial: expected.serial, reason });
        }
        offer.shares.claims.push(link.terms.outgoing.clone());
        let id = offer.id;
        let is_first = offer.shares.unclaimed == 0;
        let unclaimed = if is_first { weight_of(&link.terms.ours) } else { offer.shares.unclaimed };
        offer.shares.unclaimed = match expected.replicas {
            0 if is_first => 0,
            replicas => unclaimed.saturating_sub(link.terms.share.div_ceil(replicas.max(1) as u128)),
        };
        self.taken.put((Some(peer), id), String::new(), now);
        if offer.shares.unclaimed == 0 {
            self.offers.remove(&id);
            self.taken.put((None, id), "another receiver has taken the offer".into(), now);
            if is_first {
                offer.peer = Some(peer);
                link.sends.insert(id, key);
                return self.meet(key, expected, now);
            }
        }
        if let Some(share) = self.fork(key, peer, now) {
            self.meet(share, expected, now);
        }
    }

    /// A share that starts with all that the whole has released.
    fn fork(&mut self, whole: Key, peer: PeerId, now: Instant) -> Option<Key> {
        let key = self.new_key(self.sends.get(&whole)?.deadline);
        let send = self.sends.get_mut(&whole)?;
        send.shares.under_way.push(key);
        let mut share = Send::new(Holder::ShareOf(whole), send.id, send.deadline, send.released.clone(), now);
        (share.peer, share.timing) = (Some(peer), send.timing.clone());
        share.note = send.note.clone().filter(|_| send.is_committed());
        self.links.get_mut(&peer)?.sends.insert(share.id, key);
        self.sends.insert(key, share);
        Some(key)
    }

    /// Reports the end of a send that has been forgotten, to its user or to its whole.
    pub(super) fn settle_send(&mut self, key: Key, holder: Holder<S>, outcome: Result<Report, Error>, now: Instant) {
        match (holder, outcome) {
            (Holder::User(value), outcome) => self.actions.push(Action::SendEnded(value, outcome)),
            (Holder::ShareOf(whole), Err(error)) => {
                self.abort(whole, error.clone(), tidy(&format!("another rank's share failed ({error})")), now);
            }
            (Holder::ShareOf(whole), Ok(report)) => {
                let Some(Send { shares, .. }) = self.sends.get_mut(&whole) else { return };
                shares.under_way.retain(|&share| share != key);
                let report = report.merged(shares.landed.take());
                if !shares.under_way.is_empty() || shares.unclaimed > 0 {
                    shares.landed = Some(report);
                } else if let Some(send) = self.forget_send(whole) {
                    self.settle_send(whole, send.holder, Ok(report), now);
                }
            }
        }
    }
}
