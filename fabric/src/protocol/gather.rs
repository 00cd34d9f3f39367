//! One receive in shares, one from each sending rank.
//!
//! Every rank is asked, so that each hears how the hand-off ended. Of a plane that several ranks hold, one is asked for
//! the bytes.

use std::time::Instant;

use super::{Action, Ask, Holder, Key, Machine, PeerId, Terms, Wants, admit, cover::spare_tracks, tidy};
use crate::{Error, HandoffId, Report};

pub(crate) struct ReceiveSpec {
    pub(crate) id: HandoffId,
    /// One for each group.
    pub(crate) asks: Vec<Ask>,
    pub(crate) deadline: Instant,
    /// How many ranks ask for the same share as this one. 0 for a receiver that stands alone.
    pub(crate) replicas: usize,
}

impl ReceiveSpec {
    /// What to ask of a sender that has these tracks to spare, and whether any of its bytes are needed.
    fn wants(&self, terms: &Terms, spare: Vec<usize>) -> (Wants, bool) {
        if spare.len() == terms.incoming.tracks.len() {
            let nothing = self.asks.iter().map(|ask| Ask::up_to(ask.tokens.start..ask.tokens.start));
            return (Wants::all(nothing.collect()), false);
        }
        // A sender of version 1.0 sends all its tracks or none.
        let skipped = if terms.minor == 0 { Vec::new() } else { spare };
        (Wants { groups: self.asks.clone(), skipped }, true)
    }
}

pub(super) struct Gather<R> {
    pub(super) value: R,
    pub(super) id: HandoffId,
    /// Each with whether its bytes are needed.
    under_way: Vec<(Key, bool)>,
    landed: Option<Report>,
    note: Vec<u8>,
}

impl<S, R> Machine<S, R> {
    /// Asks `peers`, which must be present and distinct, for their shares.
    pub(crate) fn gather(&mut self, spec: ReceiveSpec, peers: &[PeerId], value: R, now: Instant) -> Result<Key, Error> {
        let id = spec.id;
        let links: Vec<_> = peers.iter().filter_map(|peer| self.links.get(peer)).collect();
        let longest = spec.asks.iter().map(|ask| ask.tokens.end).max().unwrap_or(0);
        admit(id, links.iter().any(|link| link.receiving.contains(&id)), self.receives.len(), longest)?;
        let senders: Vec<_> = links.iter().map(|link| &link.terms).collect();
        let mut shares: Vec<_> = match spare_tracks(&senders, id) {
            Ok(spare) => senders.iter().zip(spare).map(|(terms, spare)| spec.wants(terms, spare)).collect(),
            Err(error) => {
                peers.iter().for_each(|&peer| self.decline(peer, id, &error.to_string(), now));
                return Err(error);
            }
        };
        if let [peer] = *peers {
            let (wants, _) = shares.remove(0);
            return Ok(self.ask(peer, &spec, wants, Holder::User(value), now));
        }
        self.last_key += 1;
        let whole = self.last_key;
        let share = |(&peer, (wants, needed))| (self.ask(peer, &spec, wants, Holder::ShareOf(whole), now), needed);
        let under_way = peers.iter().zip(shares).map(share).collect();
        self.gathers.insert(whole, Gather { value, id, under_way, landed: None, note: Vec::new() });
        Ok(whole)
    }

    pub(super) fn settle_share(&mut self, whole: Key, key: Key, outcome: Result<(Report, Vec<u8>), Error>) {
        let Some(gather) = self.gathers.get_mut(&whole) else { return };
        if let Err(error) = outcome.and_then(|(report, note)| gather.add(key, report, note)) {
            self.fail_gather(whole, error.clone(), tidy(&format!("another rank's share failed ({error})")));
        } else if gather.under_way.is_empty()
            && let Some(Gather { value, landed: Some(report), note, .. }) = self.gathers.remove(&whole)
        {
            self.actions.push(Action::ReceiveEnded(value, Ok((report, note))));
        }
    }

    pub(super) fn fail_gather(&mut self, whole: Key, error: Error, reason: String) {
        let Some(gather) = self.gathers.remove(&whole) else { return };
        gather.under_way.into_iter().for_each(|(share, _)| self.give_up(share, error.clone(), reason.clone()));
        self.actions.push(Action::ReceiveEnded(gather.value, Err(error)));
    }
}

impl<R> Gather<R> {
    fn add(&mut self, key: Key, report: Report, note: Vec<u8>) -> Result<(), Error> {
        let (id, needed) = (self.id, self.under_way.contains(&(key, true)));
        self.under_way.retain(|&(share, _)| share != key);
        if self.note.is_empty() {
            self.note = note;
        } else if !note.is_empty() && note != self.note {
            return Err(Error::Ranks(format!("they committed hand-off {id} with different notes")));
        }
        if !needed {
            return Ok(());
        }
        for pair in self.landed.iter().flat_map(|earlier| earlier.groups.iter().zip(&report.groups)) {
            if let (Some(one), Some(other)) = pair
                && one.end != other.end
            {
                return Err(Error::Ranks(format!(
                    "one has {} tokens of hand-off {id}, and another {}",
                    one.end, other.end
                )));
            }
        }
        self.landed = Some(report.merged(self.landed.take()));
        Ok(())
    }
}
