//! What a sender has pages for, and how much of each layer it has declared final.

use std::{ops::Range, sync::Arc};

use crate::{
    Error,
    pool::{Outline, Unit},
};

/// A release up to here or beyond is one with no end. No hand-off has more tokens.
const NO_END: usize = u32::MAX as usize;

#[derive(Clone)]
pub(crate) struct Released {
    outline: Arc<Outline>,
    /// The positions of each group.
    held: Vec<Range<usize>>,
    layers: Vec<Mark>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    /// The positions before this one are final.
    pub(super) end: usize,
    /// So are a slot, and a last row or opaque page that is only part full.
    pub(super) closed: bool,
}

impl Released {
    /// The first `cached` positions are final already, in every layer.
    pub(crate) fn new(outline: Arc<Outline>, held: Vec<Range<usize>>, cached: usize) -> Self {
        let layers = vec![Mark { end: cached, closed: false }; outline.layers.len()];
        Self { outline, held, layers }
    }

    pub(super) fn held(&self) -> &[Range<usize>] {
        &self.held
    }

    pub(super) fn layers(&self) -> usize {
        self.layers.len()
    }

    pub(super) fn mark(&self, layer: usize) -> Mark {
        self.layers[layer]
    }

    /// Checks that the groups can grow to `held` without a change to anything that may have left.
    pub(super) fn check_extension(&self, held: &[Range<usize>]) -> Result<(), Error> {
        if held.len() != self.held.len() {
            let counts = format!("there are {} page tables for {} groups", held.len(), self.held.len());
            return Err(Error::Invalid(format!("{counts}; give one for each")));
        }
        for (group, (old, new)) in self.outline.groups.iter().zip(self.held.iter().zip(held)) {
            if !old.is_empty() && new.start != old.start {
                let name = &group.name;
                return Err(Error::Invalid(format!("group {name:?} starts at {}, and that cannot change", old.start)));
            }
        }
        for (index, layer) in self.outline.layers.iter().enumerate() {
            if held[layer.group].end > self.held[layer.group].end && self.has_closed_part(index) {
                return Err(Error::Invalid(format!(
                    "layer {:?} was released with no end, so its slot or last page is final; give each chunk's end",
                    layer.name
                )));
            }
        }
        Ok(())
    }

    pub(super) fn extend(&mut self, held: &[Range<usize>]) {
        for (mark, layer) in self.layers.iter_mut().zip(&self.outline.layers) {
            mark.closed &= held[layer.group].end <= self.held[layer.group].end;
        }
        for (old, new) in self.held.iter_mut().zip(held) {
            *old = new.start..new.end.max(old.end);
        }
    }

    /// Positions before `end` are final in `layer`. Returns whether that is news.
    pub(super) fn release(&mut self, layer: usize, end: usize) -> bool {
        let before = self.layers[layer];
        let held = &self.held[self.outline.layers[layer].group];
        let mark = Mark { end: before.end.max(end.min(held.end)), closed: before.closed || end >= NO_END };
        self.layers[layer] = mark;
        mark.end > before.end || !before.closed && self.has_closed_part(layer)
    }

    /// Whether something of the layer is final only because it was released with no end.
    fn has_closed_part(&self, layer: usize) -> bool {
        let held = &self.held[self.outline.layers[layer].group];
        let is_part = |unit: Unit| !matches!(unit, Unit::Tokens(size) if held.end.is_multiple_of(size));
        let mut planes = self.outline.planes_of(layer).iter();
        self.layers[layer].closed && !held.is_empty() && planes.any(|plane| is_part(plane.unit))
    }
}
