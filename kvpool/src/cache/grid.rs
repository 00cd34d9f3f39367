//! Some rows and heads of one page, as runs of bytes in an order that both sides know.

use std::ops::Range;

/// `count` steps of `stride` bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub(super) count: usize,
    pub(super) stride: usize,
}

/// Runs of one length, repeated along two axes.
pub(super) struct Grid {
    run: usize,
    inner: Axis,
    outer: Axis,
}

impl Grid {
    /// The first axis is visited fastest. An axis without gaps becomes part of the run.
    #[inline]
    pub(super) fn new(mut run: usize, mut axes: [Axis; 2]) -> Self {
        for axis in &mut axes {
            if axis.count > 1 && axis.stride != run {
                break;
            }
            run *= axis.count;
            axis.count = 1;
        }
        Self { run, inner: axes[0], outer: axes[1] }
    }

    /// The length of each run.
    pub(super) fn run(&self) -> usize {
        self.run
    }

    /// Calls `emit` with the offset and the length of each run that makes up `bytes` of the whole.
    pub(super) fn visit(&self, bytes: Range<usize>, mut emit: impl FnMut(usize, usize)) {
        if !bytes.is_empty() && bytes.end <= self.run {
            return emit(bytes.start, bytes.len());
        }
        let first = bytes.start / self.run;
        let mut inner = first % self.inner.count;
        let mut outer = first / self.inner.count;
        let mut skipped = bytes.start % self.run;
        let mut left = bytes.len();
        while left > 0 {
            let len = left.min(self.run - skipped);
            emit(outer * self.outer.stride + inner * self.inner.stride + skipped, len);
            left -= len;
            skipped = 0;
            inner += 1;
            if inner == self.inner.count {
                inner = 0;
                outer += 1;
            }
        }
    }
}
