//! Draws when each layer was computed and when it crossed.

use std::ops::Range;

use kvfabric_lab::demo::{Prefill, Transfer};

use crate::clock::Stamp;

const COLUMNS: usize = 68;
/// Deeper models share a row between several layers.
const MAX_ROWS: usize = 32;
const COMPUTE: char = '░';
const TRANSFER: char = '█';

pub(super) fn draw(layers: usize, prefill: &Prefill, transfer: Option<&Transfer>) -> String {
    let slices = transfer.map_or(&[][..], |transfer| &transfer.slices);
    let end = slices.iter().map(|(_, time)| time.end).fold(prefill.ended, Stamp::max);
    let total_ms = end.ms_since(prefill.started);
    let column = |at: Stamp| ((at.ms_since(prefill.started) / total_ms * COLUMNS as f64) as usize).min(COLUMNS - 1);

    let per_row = layers.div_ceil(MAX_ROWS);
    let mut rows = vec![[' '; COLUMNS]; layers.div_ceil(per_row)];
    let mut paint = |layer: usize, time: &Range<Stamp>, mark: char| {
        rows[layer / per_row][column(time.start)..=column(time.end.max(time.start))].fill(mark);
    };
    // A layer's row shows the compute that leads up to its KV. What follows the last KV stays on the last row.
    let mut start = prefill.started;
    for &(layer, written) in prefill.written.iter().chain([&(layers - 1, prefill.ended)]) {
        paint(layer, &(std::mem::replace(&mut start, written)..written), COMPUTE);
    }
    for (layers, time) in slices {
        layers.clone().for_each(|layer| paint(layer, time, TRANSFER));
    }

    let mut text = format!("layer  {COMPUTE} compute  {TRANSFER} transfer (drawn at least one cell wide)\n");
    for (index, row) in rows.iter().enumerate() {
        text += &format!("{:>5} │{}\n", index * per_row, String::from_iter(row).trim_end());
    }
    text + &format!(
        "      └{}\n       0{:>width$}\n",
        "─".repeat(COLUMNS),
        format!("{total_ms:.1} ms"),
        width = COLUMNS - 1
    )
}
