//! Where a caller's own tensors keep their pages.

use crate::{Error, Layout, Memory, Order, Parts, Segment, Strides, error::within, pool::check_size};

/// The addresses and strides of a cache that is not packed as its [`Layout`] alone would have it, for
/// [`Pool::place`](crate::Pool::place). Pages may be padded, layers may alternate, and K and V may be separate tensors.
///
/// A head's vector is contiguous, and starts at `start + page * self.page + token_in_page * self.token + head *
/// self.head`, all in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// For each layer, where K and where V start. A latent layout uses only the first.
    pub starts: Vec<[usize; 2]>,
    /// From one page id to the next.
    pub page: usize,
    /// From one token of a page to the next.
    pub token: usize,
    /// From one head to the next.
    pub head: usize,
}

/// A placement that has been checked.
pub(crate) struct Geometry {
    /// With the parts and the order that the strides amount to.
    pub(crate) layout: Layout,
    pub(crate) strides: Strides,
    /// The memory that it reaches, in address order.
    pub(crate) segments: Vec<Segment>,
}

impl Placement {
    /// The strides are those of a page, a token and a head.
    pub fn new(starts: Vec<[usize; 2]>, [page, token, head]: [usize; 3]) -> Self {
        Self { starts, page, token, head }
    }

    /// The memory that `pages` pages reach, for [`Borrowed::new`](crate::Borrowed::new).
    pub fn segments(&self, layout: &Layout, pages: usize) -> Result<Vec<Segment>, Error> {
        Ok(self.resolve(*layout, pages)?.segments)
    }

    pub(crate) fn resolve(&self, layout: Layout, pages: usize) -> Result<Geometry, Error> {
        check_size(&layout, pages)?;
        within("the number of layers given", self.starts.len(), layout.layers, layout.layers)?;
        let (vector, parts) = (layout.head_bytes(), layout.part_count());
        let mut starts: Vec<usize> = self.starts.iter().flat_map(|starts| &starts[..parts]).copied().collect();
        starts.iter().try_for_each(|&start| within("a tensor's address", start, 1, usize::MAX >> 1))?;
        let mut axes = vec![(self.page, pages), (self.token, layout.block_tokens), (self.head, layout.heads)];
        let reach = measure(vector, &mut axes)?;

        starts.sort_unstable();
        if starts.windows(2).any(|pair| pair[1] - pair[0] < reach.contiguous) {
            return Err(Error::Memory("two layers, or K and V, share memory; give each its own".into()));
        }
        let gap = self.starts[0][1].wrapping_sub(self.starts[0][0]);
        let woven = parts == 2 && gap < reach.extent && self.starts.iter().all(|[k, v]| v.wrapping_sub(*k) == gap);
        let (parts, cell) = match woven {
            true if gap == vector => (Parts::Interleaved, 2 * vector),
            true => (Parts::Together, vector),
            false => (if parts == 1 { Parts::Latent } else { Parts::Apart }, vector),
        };
        if woven {
            axes.push((gap, 2));
            measure(vector, &mut axes)?;
        }
        let order = if layout.heads == 1 || self.head == cell { Order::TokenMajor } else { Order::HeadMajor };
        // One byte past K, so that no run goes on from K into a V that lies elsewhere.
        let part = if woven { gap } else { reach.extent + 1 };

        let segments = merge(starts.into_iter().map(|address| Segment { address, len: reach.extent }).collect());
        let strides = Strides { part, page: self.page, token: self.token, head: self.head };
        Ok(Geometry { layout: layout.with_parts(parts).with_order(order), strides, segments })
    }
}

/// Puts segments in address order, and joins those that overlap.
pub(crate) fn merge(mut parts: Vec<Segment>) -> Vec<Segment> {
    parts.sort_unstable_by_key(|part| part.address);
    let mut segments: Vec<Segment> = Vec::new();
    for part in parts {
        match segments.last_mut() {
            Some(last) if part.address < last.address + last.len => {
                last.len = last.len.max(part.address + part.len - last.address);
            }
            _ => segments.push(part),
        }
    }
    segments
}

pub(crate) fn check_covered(parts: &[Segment], memory: &impl Memory) -> Result<(), Error> {
    let covered = |part: &Segment| {
        let around = |all: &Segment| all.address <= part.address && part.address - all.address + part.len <= all.len;
        memory.segments().iter().any(around)
    };
    match parts.iter().find(|part| !covered(part)) {
        Some(Segment { address, len }) => {
            Err(Error::Memory(format!("the pages take {len} bytes at {address:#x}, outside the given memory")))
        }
        None => Ok(()),
    }
}

pub(crate) struct Reach {
    /// From the first byte to the last.
    pub(crate) extent: usize,
    /// From the first byte to the first gap.
    pub(crate) contiguous: usize,
}

/// Checks that the axes, each a stride and a count, give every vector a place of its own.
pub(crate) fn measure(vector: usize, axes: &mut [(usize, usize)]) -> Result<Reach, Error> {
    axes.sort_unstable();
    let mut reach = Reach { extent: vector, contiguous: vector };
    for &(stride, count) in axes.iter().filter(|(_, count)| *count > 1) {
        if stride < reach.extent {
            let inner = reach.extent;
            return Err(Error::Memory(format!(
                "a stride of {stride} bytes steps into the {inner} before it; use a tensor whose elements do not overlap"
            )));
        }
        within("a stride in bytes", stride, 1, (1 << 48) / count)?;
        if stride == reach.contiguous {
            reach.contiguous *= count;
        }
        reach.extent += stride * (count - 1);
    }
    Ok(reach)
}
