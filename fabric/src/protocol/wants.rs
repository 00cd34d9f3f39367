//! What a receiver asks one sender for, and from that and what the sender holds, what moves.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::terms::Plan;
use crate::pool::{Outline, Role, Track, Unit};

/// The positions of one of the receiver's groups.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ask {
    /// Those that it has pages for.
    pub(crate) tokens: Range<usize>,
    /// What moves must start no later than these, and end no earlier.
    pub(crate) needed: Range<usize>,
}

impl Ask {
    /// As between pools: the sender may have fewer, but must start where the receiver does.
    pub(crate) fn up_to(tokens: Range<usize>) -> Self {
        Self { needed: tokens.start..tokens.start, tokens }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wants {
    /// One for each of the receiver's groups.
    pub(crate) groups: Vec<Ask>,
    /// The tracks that come from another rank, in rising order.
    pub(crate) skipped: Vec<usize>,
}

impl Wants {
    pub(crate) fn all(groups: Vec<Ask>) -> Self {
        Self { groups, skipped: Vec::new() }
    }

    /// Whether a peer's words make sense under this plan.
    pub(super) fn fit(&self, plan: &Plan) -> bool {
        let possible = |ask: &Ask| ask.tokens.start <= ask.tokens.end && u32::try_from(ask.tokens.end).is_ok();
        self.groups.len() == plan.groups(Role::Receiver)
            && self.groups.iter().all(possible)
            && self.skipped.len() <= plan.tracks.len()
    }

    pub(super) fn ask(&self, plan: &Plan, track: usize) -> Option<&Ask> {
        let group = plan.tracks[track].end(Role::Receiver).group;
        self.skipped.binary_search(&track).is_err().then(|| &self.groups[group])
    }

    /// The positions of a track that move, where `held` has those of each of the sender's groups.
    pub(super) fn moving(&self, plan: &Plan, track: usize, held: &[Range<usize>]) -> Option<Range<usize>> {
        let asked = &self.ask(plan, track)?.tokens;
        let track = &plan.tracks[track];
        let held = &held[track.end(Role::Sender).group];
        Some(match track.unit {
            Unit::Slot if !held.is_empty() && held.end == asked.end => asked.clone(),
            Unit::Slot => asked.start..asked.start,
            Unit::Tokens(size) => {
                // A row or an opaque page of which the sender has only the end would spoil the receiver's start.
                let start = held.start.next_multiple_of(size).clamp(asked.start, asked.end);
                start..held.end.clamp(start, asked.end)
            }
        })
    }

    /// Says what is missing, if the sender holds less than the receiver needs. `role` is that of `ours`.
    pub(super) fn shortfall(&self, plan: &Plan, held: &[Range<usize>], ours: &Outline, role: Role) -> Option<String> {
        plan.tracks.iter().enumerate().find_map(|(index, track)| {
            let ask = self.ask(plan, index)?;
            let moving = self.moving(plan, index, held)?;
            let enough = moving.start <= ask.needed.start && ask.needed.end <= moving.end;
            (!enough).then(|| explain(track, ask, held, &ours.layers[track.end(role).layer].name))
        })
    }

    /// For each group of one side, the positions that move in all of its tracks.
    pub(super) fn moving_by_group(&self, plan: &Plan, held: &[Range<usize>], role: Role) -> Vec<Option<Range<usize>>> {
        let mut groups = vec![None; plan.groups(role)];
        for (index, track) in plan.tracks.iter().enumerate() {
            let group = &mut groups[track.end(role).group];
            *group = crate::report::in_both(group.take(), self.moving(plan, index, held));
        }
        groups
    }
}

fn explain(track: &Track, ask: &Ask, held: &[Range<usize>], layer: &str) -> String {
    let held = &held[track.end(Role::Sender).group];
    match track.unit {
        _ if held.is_empty() => format!("the sender has no pages for layer {layer:?}"),
        Unit::Slot => format!(
            "the sender's slot in layer {layer:?} belongs to {} tokens, and the receiver's to {}",
            held.end, ask.tokens.end
        ),
        Unit::Tokens(_) if ask.needed.is_empty() => {
            format!(
                "the sender has tokens {held:?} of layer {layer:?}, but the receiver starts at {}",
                ask.needed.start
            )
        }
        Unit::Tokens(_) => {
            format!("the sender has tokens {held:?} of layer {layer:?}, but the receiver needs {:?}", ask.needed)
        }
    }
}
