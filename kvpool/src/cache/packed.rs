//! A cache as a store keeps it: all that a group has for one page lies together, with no gaps.

use std::sync::Arc;

use super::{Cache, Outline, PlaneOutline, Shared, Storage, Unit, View};
use crate::{Error, Memory, device::Window};

/// Where each plane lies within its group's packed page. A size that overflows saturates.
#[derive(Clone, Debug)]
pub struct Packed {
    /// With the strides of the packed page.
    pub outline: Arc<Outline>,
    /// For each plane, where it starts.
    pub offsets: Vec<usize>,
    /// For each group, the size of a page.
    pub page_bytes: Vec<usize>,
}

impl Outline {
    /// It keeps the order of rows and heads, and planes that are interleaved, so that runs stay as long as they can be.
    pub fn packed(&self) -> Packed {
        let mut outline = self.clone();
        let mut offsets = Vec::new();
        let mut page_bytes = vec![0usize; self.groups.len()];
        for layer in &self.layers {
            for woven in outline.planes[layer.planes.clone()].chunk_by_mut(is_interleaved) {
                let first = &woven[0];
                let rows = first.page_rows(self.groups[layer.group].block_tokens);
                let heads = first.heads.len();
                let cell: usize = woven.iter().map(|plane| plane.head_bytes).sum();
                let is_head_major = heads > 1 && first.head_stride > first.row_stride;
                let mut offset = page_bytes[layer.group];
                page_bytes[layer.group] = offset.saturating_add(cell.saturating_mul(heads).saturating_mul(rows));
                for (place, plane) in woven.iter_mut().enumerate() {
                    plane.row_stride = if is_head_major { cell } else { cell.saturating_mul(heads) };
                    plane.head_stride = if is_head_major { cell.saturating_mul(rows) } else { cell };
                    plane.joins_previous = place > 0;
                    offsets.push(offset);
                    offset = offset.saturating_add(plane.head_bytes);
                }
            }
        }
        Packed { outline: Arc::new(outline), offsets, page_bytes }
    }
}

fn is_interleaved(one: &PlaneOutline, next: &PlaneOutline) -> bool {
    next.joins_previous && one.heads == next.heads && one.unit == next.unit && one.rows == next.rows
}

impl PlaneOutline {
    /// The rows of a page of `block_tokens` tokens, or of a slot.
    pub fn page_rows(&self, block_tokens: Option<usize>) -> usize {
        match (self.unit, block_tokens) {
            (Unit::Tokens(tokens), Some(block_tokens)) => self.rows * (block_tokens / tokens),
            _ => self.rows,
        }
    }
}

impl Packed {
    /// A cache in which a page's id is its offset into `memory`, in units of `unit` bytes. It lends out no page itself.
    pub fn lay_over(&self, memory: impl Memory, unit: usize) -> Result<Cache, Error> {
        let start = memory.segments().first().map_or(0, |segment| segment.address);
        let view = |(plane, offset): (&PlaneOutline, &usize)| View {
            address: start.saturating_add(*offset),
            page: unit,
            row: plane.row_stride,
            head: plane.head_stride,
        };
        let views = self.outline.planes.iter().zip(&self.offsets).map(view).collect();
        let ledgers = self.outline.groups.iter().map(|_| crate::ledger::Ledger::new(0).into()).collect();
        let storage = Storage::Groups { window: Window::open(&memory)?, memory: Box::new(memory), ledgers };
        Ok(Cache(Arc::new(Shared { outline: self.outline.clone(), views, storage })))
    }
}
