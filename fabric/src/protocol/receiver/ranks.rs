//! Which sending rank fills which part of a receiver's cache.

use std::ops::Range;

use crate::{
    Error, HandoffId,
    pool::{Outline, Role},
    protocol::Terms,
};

/// For each sender, the tracks that others fill already. The id decides among replicas, which spreads their load.
pub(super) fn spare_tracks(senders: &[&Terms], id: HandoffId) -> Result<Vec<Vec<usize>>, Error> {
    let ours = &senders.first().ok_or_else(|| Error::Ranks("none was given".into()))?.ours;
    if matches!(senders, [only] if fills_alone(only)) {
        return Ok(vec![Vec::new()]);
    }
    let tracks = senders.iter().flat_map(|terms| &terms.incoming.tracks);
    let mut filled = Filled::new(ours, tracks.map(|track| track.stripe.ranks).max().unwrap_or(1));
    let mut spare = vec![Vec::new(); senders.len()];
    let first = (id.0 % senders.len() as u128) as usize;
    for sender in (first..senders.len()).chain(0..first) {
        for (index, track) in senders[sender].incoming.tracks.iter().enumerate() {
            if !filled.turns.is_multiple_of(track.stripe.ranks) {
                return Err(Error::Ranks("their stripes differ; gather from the ranks of one worker".into()));
            }
            let mut adds = false;
            for plane in track.end(Role::Receiver).planes.clone() {
                for turn in (track.stripe.rank..filled.turns).step_by(track.stripe.ranks) {
                    adds |= filled.add(plane, turn, &track.heads);
                }
            }
            if !adds {
                spare[sender].push(index);
            }
        }
    }
    filled.check(ours)?;
    Ok(spare)
}

fn fills_alone(terms: &Terms) -> bool {
    let ours = &terms.ours;
    let whole_planes = terms.incoming.tracks.iter().map(|track| {
        let end = track.end(Role::Receiver);
        let whole = track.heads == ours.planes[end.planes.start].heads && track.stripe == ours.groups[end.group].stripe;
        if whole { end.planes.len() } else { 0 }
    });
    whole_planes.sum::<usize>() == ours.planes.len()
}

/// The heads that some sender has, for each plane and each turn of the finest stripe.
struct Filled {
    turns: usize,
    heads: Vec<Vec<Range<usize>>>,
}

impl Filled {
    fn new(ours: &Outline, turns: usize) -> Self {
        Self { turns, heads: vec![Vec::new(); ours.planes.len() * turns] }
    }

    /// Returns whether any of the heads is new.
    fn add(&mut self, plane: usize, turn: usize, heads: &Range<usize>) -> bool {
        let adds = self.first_missing(plane, turn, heads).is_some();
        if adds {
            self.heads[plane * self.turns + turn].push(heads.clone());
        }
        adds
    }

    fn first_missing(&self, plane: usize, turn: usize, heads: &Range<usize>) -> Option<usize> {
        let mut head = heads.start;
        while let Some(known) = self.heads[plane * self.turns + turn].iter().find(|known| known.contains(&head)) {
            head = known.end;
        }
        heads.contains(&head).then_some(head)
    }

    fn check(&self, ours: &Outline) -> Result<(), Error> {
        for (number, plane) in ours.planes.iter().enumerate() {
            let layer = ours.layer_of(number);
            let stripe = ours.groups[layer.group].stripe;
            for turn in (stripe.rank % self.turns..self.turns).step_by(stripe.ranks) {
                if let Some(head) = self.first_missing(number, turn, &plane.heads) {
                    let positions = if self.turns > stripe.ranks { " for some of its positions" } else { "" };
                    return Err(Error::Ranks(format!(
                        "no sender has head {head} of layer {}{positions}; gather from all that share the receiver's, \
                         and give layers the same names on both sides",
                        layer.name.escape_debug()
                    )));
                }
            }
        }
        Ok(())
    }
}
