use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) const MAX_SLICE_TIMES: usize = 4096;

/// What a hand-off moved and how long it took. All times are from the sender's clock.
///
/// Over several ranks, the bytes are the sum and the times are the longest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The name of the lane.
    pub lane: Arc<str>,
    /// The positions that moved: those that the receiver lacked and the sender had. Over several groups, from the
    /// first to the last of them.
    pub tokens: Range<usize>,
    /// For each group of this side's [cache](crate::Cache), the positions that moved in all of its planes. A sender has
    /// none for a group that nobody asked it for.
    pub groups: Vec<Option<Range<usize>>>,
    /// The size of all that moved.
    pub bytes: usize,
    /// What they took on the wire, which is less where they were [coded](crate::Coding).
    pub wire_bytes: usize,
    /// From the first release until the first slice left: the wait for the receiver and for more urgent hand-offs.
    pub queued: Duration,
    /// How long at least one slice was in flight.
    pub wire: Duration,
    /// From the last release until the last slice had landed: the part of the transfer that compute could not hide.
    pub exposed: Duration,
    /// Each rail that carried some of it, with the bytes that it landed.
    pub rails: Vec<(Arc<str>, usize)>,
    /// The bytes that were sent again because their rail went down.
    pub rerouted: usize,
    /// The first 4,096 slices to land. Only the sender's report has them.
    pub slices: Vec<SliceTime>,
}

impl Report {
    /// With the report of the other ranks' shares, if any have landed.
    pub(crate) fn merged(self, others: Option<Self>) -> Self {
        let Some(mut all) = others else { return self };
        all.tokens = span(all.tokens, self.tokens);
        for (known, added) in all.groups.iter_mut().zip(self.groups) {
            *known = match (known.take(), added) {
                // A rank that was not needed moved nothing, and that takes nothing from what the others moved.
                (Some(none), Some(only)) | (Some(only), Some(none)) if none.is_empty() => Some(only),
                (one, other) => in_both(one, other),
            };
        }
        all.bytes += self.bytes;
        all.wire_bytes += self.wire_bytes;
        all.rerouted += self.rerouted;
        all.queued = all.queued.max(self.queued);
        all.wire = all.wire.max(self.wire);
        all.exposed = all.exposed.max(self.exposed);
        for (rail, bytes) in self.rails {
            match all.rails.iter_mut().find(|(known, _)| *known == rail) {
                Some((_, sum)) => *sum += bytes,
                None => all.rails.push((rail, bytes)),
            }
        }
        all.slices.extend(self.slices.into_iter().take(MAX_SLICE_TIMES - all.slices.len()));
        all
    }
}

/// From the first position to the last of two ranges.
fn span(one: Range<usize>, other: Range<usize>) -> Range<usize> {
    match (one, other) {
        (none, only) | (only, none) if none.is_empty() => only,
        (one, other) => one.start.min(other.start)..one.end.max(other.end),
    }
}

pub(crate) fn span_of(groups: &[Option<Range<usize>>]) -> Range<usize> {
    groups.iter().flatten().cloned().reduce(span).unwrap_or_default()
}

/// The positions that are in both, where none stands for no limit.
pub(crate) fn in_both(one: Option<Range<usize>>, other: Option<Range<usize>>) -> Option<Range<usize>> {
    let (Some(one), Some(other)) = (&one, &other) else { return one.or(other) };
    let start = one.start.max(other.start);
    Some(start..one.end.min(other.end).max(start))
}

/// One slice of a hand-off.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SliceTime {
    /// The layers that it carried.
    pub layers: Range<usize>,
    /// The positions that it carried, in each of those layers. For a slot there are none.
    pub tokens: Range<usize>,
    /// When it was given to the lane.
    pub sent: Instant,
    /// When the sender heard that it had landed.
    pub landed: Instant,
}

/// One of a peer's rails, as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rail {
    /// The lane's name, followed by a number if it has several rails, such as `rdma/1`.
    pub name: String,
    /// One that is down is tried again until it works.
    pub up: bool,
    /// It is used only while no other rail is up.
    pub standby: bool,
    /// How it works, or why it is down.
    pub description: String,
    /// The bytes that it has delivered to the peer in this session, counted before any coding.
    pub sent_bytes: u64,
    /// The same, from the peer.
    pub received_bytes: u64,
}
