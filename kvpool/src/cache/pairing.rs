//! Matches the planes of two caches by name, and refuses by name those that differ.

use std::{collections::HashMap, ops::Range};

use super::{End, LayerOutline, Outline, PlaneOutline, Role, Stripe, Track, Unit};
use crate::{Error, layout::same};

/// The tracks between two caches, in the order of the sender's planes. `role` is that of `ours`.
///
/// A layer that only one side has is left out, since it may belong to another pipeline stage.
pub fn pair(ours: &Outline, theirs: &Outline, role: Role) -> Result<Vec<Track>, Error> {
    let outlines = if role == Role::Sender { [ours, theirs] } else { [theirs, ours] };
    let pairing = Pairing { outlines, ours: role as usize };
    let by_name: HashMap<_, _> = outlines[1].layers.iter().enumerate().map(|(at, layer)| (&layer.name, at)).collect();
    let mut tracks = Vec::new();
    for (sent, layer) in outlines[0].layers.iter().enumerate() {
        if let Some(&received) = by_name.get(&layer.name) {
            tracks.extend(pairing.layer([sent, received])?);
        }
    }
    if tracks.is_empty() {
        return Err(Error::NothingShared { ours: ours.layers[0].name.clone(), theirs: theirs.layers[0].name.clone() });
    }
    Ok(tracks)
}

/// Each pair has the sender's first.
struct Pairing<'a> {
    outlines: [&'a Outline; 2],
    /// Which of the two an error calls "here".
    ours: usize,
}

impl Pairing<'_> {
    fn layer(&self, numbers: [usize; 2]) -> Result<Vec<Track>, Error> {
        let layers = [0, 1].map(|side| &self.outlines[side].layers[numbers[side]]);
        let matches = self.match_planes(layers)?;
        let Some(stripe) = self.shared_stripe(layers)? else { return Ok(Vec::new()) };
        let mut tracks = Vec::new();
        for joined in matches.chunk_by(|&previous, &next| self.joins(previous, next)) {
            let [sent, received] = self.planes(joined[0]);
            let heads = shared(&sent.heads, &received.heads);
            received.check_stripe(stripe).map_err(|error| error.in_plane(&layers[0].name, &sent.name))?;
            if !heads.is_empty() {
                let ends = [0, 1].map(|side| {
                    let planes = joined[0][side]..joined[0][side] + joined.len();
                    End { group: layers[side].group, layer: numbers[side], planes }
                });
                tracks.push(Track::new(self.outlines, ends, heads, stripe));
            }
        }
        Ok(tracks)
    }

    /// Each plane's number on both sides, in the sender's order.
    fn match_planes(&self, layers: [&LayerOutline; 2]) -> Result<Vec<[usize; 2]>, Error> {
        let [sent, received] = [0, 1].map(|side| {
            let mut numbers = Vec::from_iter(layers[side].planes.clone());
            numbers.sort_by_key(|&number| &self.outlines[side].planes[number].name);
            numbers
        });
        let names = |side: usize, numbers: &[usize]| {
            format!("{:?}", Vec::from_iter(numbers.iter().map(|&number| &self.outlines[side].planes[number].name)))
        };
        let layer = &layers[0].name;
        self.same("planes", [names(0, &sent), names(1, &received)]).map_err(|error| error.in_layer(layer))?;
        let mut matches: Vec<_> = sent.into_iter().zip(received).map(<[usize; 2]>::from).collect();
        matches.sort_unstable();
        for &numbers in &matches {
            let planes = self.planes(numbers);
            self.check_alike(planes).map_err(|error| error.in_plane(layer, &planes[0].name))?;
        }
        Ok(matches)
    }

    fn check_alike(&self, planes: [&PlaneOutline; 2]) -> Result<(), Error> {
        let unit = |plane: &PlaneOutline| match plane.unit {
            Unit::Slot => "a slot".to_owned(),
            Unit::Tokens(1) => "1 token".to_owned(),
            Unit::Tokens(tokens) => format!("{tokens} tokens"),
        };
        self.same("element format", planes.map(|plane| plane.format))?;
        self.same("extent of a row or opaque page", planes.map(unit))?;
        self.same("row count", planes.map(|plane| plane.rows))?;
        self.same("size in bytes of a head", planes.map(|plane| plane.head_bytes))
    }

    fn shared_stripe(&self, layers: [&LayerOutline; 2]) -> Result<Option<Stripe>, Error> {
        let stripes = [0, 1].map(|side| self.outlines[side].groups[layers[side].group].stripe);
        stripes[self.ours].shared(stripes[1 - self.ours]).map_err(|error| error.in_layer(&layers[0].name))
    }

    /// Whether `next` can move as more bytes of each head of `previous`, which makes runs longer.
    fn joins(&self, previous: [usize; 2], next: [usize; 2]) -> bool {
        let joins_on = |side: usize| {
            let one = &self.outlines[side].planes[previous[side]];
            let other = &self.outlines[side].planes[next[side]];
            let alike = one.format == other.format && one.heads == other.heads && one.replicas == other.replicas;
            let cut_alike = one.unit == other.unit && one.rows == other.rows;
            other.joins_previous && next[side] == previous[side] + 1 && alike && cut_alike
        };
        joins_on(0) && joins_on(1)
    }

    fn planes(&self, numbers: [usize; 2]) -> [&PlaneOutline; 2] {
        [0, 1].map(|side| &self.outlines[side].planes[numbers[side]])
    }

    fn same<T: PartialEq + std::fmt::Display>(&self, field: &'static str, values: [T; 2]) -> Result<(), Error> {
        same(field, &values[self.ours], &values[1 - self.ours])
    }
}

fn shared(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}
