//! What moves of one plane between two caches, and where its bytes lie on either side.

use std::ops::Range;

use super::{
    Cache, Outline, PlaneOutline, Stripe, Table, Unit,
    grid::{Axis, Grid},
};
use crate::{DType, Layout, Order, Parts, Segment};

/// A larger unit is cut into steps, so that a slice can be of any size and a slot too.
const LARGEST_STEP: usize = 256 << 10;
const MOST_RUNS_IN_A_STEP: usize = 4096;

/// One of the two sides of a track.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Role {
    Sender,
    Receiver,
}

/// A track's place in one side's outline.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct End {
    pub group: usize,
    pub layer: usize,
    pub planes: Range<usize>,
}

/// One plane that two caches share, or several that lie side by side in both.
///
/// Its bytes form a stream, whose order follows from the two outlines alone. The stream is counted in steps. A step is
/// one [`Unit`], such as a token's row, or a piece of a large one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Track {
    /// The sender's, and the receiver's.
    ends: [End; 2],
    /// The heads that both hold, by the model's numbers.
    pub heads: Range<usize>,
    /// The positions that both hold.
    pub stripe: Stripe,
    /// The least that can be final.
    pub unit: Unit,
    /// The type of the elements, if the library knows it.
    pub dtype: Option<DType>,
    /// Whether it is K, V or a latent, the only planes that a lossy coding may touch.
    pub is_kv: bool,
    /// The most runs that a step has on either side.
    pub step_runs: usize,
    /// The size of each step but a unit's last, which may be shorter.
    pub step_bytes: usize,
    /// Units are visited in batches of this many, which no page or stripe of either side cuts.
    pub batch: usize,
    unit_bytes: usize,
    head_bytes: usize,
    /// Whether the stream has all rows of one head before the next head.
    head_major: bool,
}

impl Track {
    /// The planes at both ends must have been found alike.
    pub(super) fn new(outlines: [&Outline; 2], ends: [End; 2], heads: Range<usize>, stripe: Stripe) -> Self {
        let planes = &outlines[1].planes[ends[1].planes.clone()];
        let plane = &planes[0];
        let head_bytes = planes.iter().map(|plane| plane.head_bytes).sum();
        let unit_bytes = plane.rows * heads.len() * head_bytes;
        let mut track = Self {
            unit: plane.unit,
            dtype: plane.format.dtype(),
            is_kv: plane.unit == Unit::Tokens(1) && planes.iter().all(|plane| is_kv(&plane.name)),
            head_major: heads.len() > 1 && plane.head_stride > plane.row_stride,
            step_runs: 1,
            step_bytes: unit_bytes,
            batch: 1,
            ends,
            heads,
            stripe,
            unit_bytes,
            head_bytes,
        };
        let run_on = |side: usize| track.grid(&outlines[side].planes[track.ends[side].planes.start], 1).run();
        let run = run_on(0).min(run_on(1));
        track.step_bytes = unit_bytes.min(LARGEST_STEP).min(run.saturating_mul(MOST_RUNS_IN_A_STEP));
        if track.step_bytes < unit_bytes {
            track.step_runs = track.step_bytes / run + 2;
        } else if let Unit::Tokens(tokens) = track.unit {
            track.batch = track.batch_tokens(outlines) / tokens;
            // In a batch, a head's rows are visited before the next head, even where the heads adjoin.
            let heads_apart = if track.head_major { track.heads.len() } else { 1 };
            track.step_runs = heads_apart.max(unit_bytes / run);
        } else {
            track.step_runs = unit_bytes / run;
        }
        track
    }

    /// One layer, by the model's number, between two pools. Its bytes go in the order of
    /// [`map_runs`](crate::map_runs), and a step is a token.
    pub fn between_pools(layouts: [&Layout; 2], layer: usize, heads: Range<usize>) -> Self {
        let [sender, receiver] = layouts;
        let parts = sender.part_count();
        let end = |layout: &Layout| {
            let layer = layer - layout.first_layer;
            End { group: 0, layer, planes: parts * layer..parts * (layer + 1) }
        };
        let token_major = [sender.order, receiver.order] == [Order::TokenMajor; 2];
        let alike = (sender.parts == Parts::Interleaved) == (receiver.parts == Parts::Interleaved);
        let head_bytes = parts * sender.head_bytes();
        Self {
            ends: layouts.map(end),
            stripe: Stripe::WHOLE,
            unit: Unit::Tokens(1),
            dtype: Some(sender.dtype),
            is_kv: true,
            step_runs: parts * if token_major && alike { 1 } else { heads.len() },
            step_bytes: heads.len() * head_bytes,
            unit_bytes: heads.len() * head_bytes,
            head_bytes,
            head_major: false,
            batch: sender.block_tokens,
            heads,
        }
    }

    /// Plain bytes that lie in no cache. A step is a byte, and the caller bounds the runs.
    pub fn of_bytes() -> Self {
        Self {
            ends: [(); 2].map(|()| End { group: 0, layer: 0, planes: 0..1 }),
            heads: 0..1,
            stripe: Stripe::WHOLE,
            unit: Unit::Tokens(1),
            dtype: None,
            is_kv: false,
            step_runs: 0,
            step_bytes: 1,
            batch: 4096,
            unit_bytes: 1,
            head_bytes: 1,
            head_major: false,
        }
    }

    /// Its place on one side.
    pub fn end(&self, role: Role) -> &End {
        &self.ends[role as usize]
    }

    /// The steps that hold these positions.
    pub fn steps(&self, tokens: &Range<usize>) -> Range<usize> {
        let units = self.unit.covering(self.stripe, tokens);
        units.start * self.steps_in_unit()..units.end * self.steps_in_unit()
    }

    /// The steps before this one hold only positions before `end`.
    pub fn steps_before(&self, end: usize) -> usize {
        match self.unit {
            Unit::Tokens(size) => self.stripe.count(end) / size * self.steps_in_unit(),
            Unit::Slot => 0,
        }
    }

    /// From the first to the last position that these steps hold. For a slot there are none.
    pub fn tokens(&self, steps: &Range<usize>) -> Range<usize> {
        let Unit::Tokens(size) = self.unit else { return 0..0 };
        let each = self.steps_in_unit();
        let last = (steps.end.div_ceil(each) * size).saturating_sub(1);
        self.stripe.position(steps.start / each * size)..self.stripe.position(last) + 1
    }

    /// The size of these steps.
    pub fn bytes(&self, steps: &Range<usize>) -> usize {
        let each = self.steps_in_unit();
        let offset =
            |step: usize| (step / each).saturating_mul(self.unit_bytes).saturating_add(step % each * self.step_bytes);
        offset(steps.end).saturating_sub(offset(steps.start))
    }

    /// Calls `emit` with the memory of `steps` on one side, in the stream's order. It is not for a track between pools.
    ///
    /// # Panics
    ///
    /// If the steps lie beyond that side's tables.
    pub fn visit(
        &self,
        role: Role,
        cache: &Cache,
        tables: &[Table],
        steps: Range<usize>,
        mut emit: impl FnMut(Segment),
    ) {
        let end = self.end(role);
        let group = &cache.outline().groups[end.group];
        let plane = &cache.outline().planes[end.planes.start];
        let view = cache.0.views[end.planes.start];
        let first_head = view.address + (self.heads.start - plane.heads.start) * view.head;
        let each = self.steps_in_unit();
        let end_unit = steps.end.div_ceil(each);
        let mut left = self.bytes(&steps);
        // Only the first batch can start in its middle. The loop runs once a page, so it divides as little as it can.
        let mut unit = steps.start / each;
        let mut batch_end = (unit / self.batch + 1) * self.batch;
        let mut skipped = steps.start % each * self.step_bytes;
        while left > 0 {
            let position = match self.unit {
                Unit::Tokens(size) => self.stripe.position(unit * size),
                Unit::Slot => 0,
            };
            let place = group.place(self.unit, group.stripe.count(position));
            let start = first_head + tables[end.group].pages[place.page].index() * view.page + place.row * view.row;
            let units = batch_end.min(end_unit) - unit;
            let len = left.min(units * self.unit_bytes - skipped);
            let grid = self.grid(plane, units);
            grid.visit(skipped..skipped + len, |offset, len| emit(Segment { address: start + offset, len }));
            left -= len;
            skipped = 0;
            unit = batch_end;
            batch_end += self.batch;
        }
    }

    fn steps_in_unit(&self) -> usize {
        self.unit_bytes.div_ceil(self.step_bytes)
    }

    #[inline]
    fn grid(&self, plane: &PlaneOutline, units: usize) -> Grid {
        let rows = Axis { count: units * plane.rows, stride: plane.row_stride };
        let heads = Axis { count: self.heads.len(), stride: plane.head_stride };
        Grid::new(self.head_bytes, if self.head_major { [rows, heads] } else { [heads, rows] })
    }

    fn batch_tokens(&self, outlines: [&Outline; 2]) -> usize {
        let mut tokens = 0;
        for (outline, end) in outlines.iter().zip(&self.ends) {
            let group = &outline.groups[end.group];
            tokens = common_divisor(tokens, group.block_tokens.unwrap_or(1));
            if group.stripe != self.stripe {
                tokens = common_divisor(tokens, self.stripe.tokens);
            }
        }
        tokens
    }
}

fn is_kv(plane: &str) -> bool {
    ["k", "v", "latent"].contains(&plane)
}

fn common_divisor(one: usize, other: usize) -> usize {
    if other == 0 { one } else { common_divisor(other, one % other) }
}
