//! Keeps the earliest requests of a trace while its rows stream by.

use super::format::Row;
use crate::workload::item::Item;

pub(in crate::workload) const MAX_REQUESTS: usize = 10_000_000;
/// They take 2 GiB.
const MAX_BLOCKS: usize = 1 << 27;
/// The search for the first requests ends after this many rows in a run that are too late to be among them.
pub(super) const LOOK_AHEAD: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Earliest {
    wanted: Option<usize>,
    rows: Vec<Row>,
    blocks: usize,
    /// Enough rows are known that are no later than this.
    cutoff_ns: Option<i128>,
    late_in_a_run: usize,
    /// Rows with no prompt or no answer, which is how BurstGPT records a request that failed.
    pub(super) empty: usize,
}

impl Earliest {
    pub(super) fn new(wanted: Option<usize>) -> Self {
        Self { wanted, ..Self::default() }
    }

    pub(super) fn add(&mut self, row: Row) -> Result<(), String> {
        if self.cutoff_ns.is_some_and(|cutoff| row.time_ns >= cutoff) {
            self.late_in_a_run += 1;
            return Ok(());
        }
        if row.item.prompt == 0 || row.item.output == 0 {
            self.empty += 1;
            return Ok(());
        }
        self.late_in_a_run = 0;
        self.blocks += row.item.shared.len();
        self.rows.push(row);
        let is_full = |wanted| self.rows.len() >= if self.cutoff_ns.is_some() { 2 * wanted } else { wanted };
        if self.wanted.is_some_and(is_full) {
            self.keep_the_wanted();
        }
        if self.blocks > MAX_BLOCKS || (self.wanted.is_none() && self.rows.len() > MAX_REQUESTS) {
            let limit = format!("{MAX_REQUESTS} requests and {MAX_BLOCKS} hash_ids");
            return Err(format!("the trace passes the limit of {limit}; take fewer with --requests"));
        }
        Ok(())
    }

    pub(super) fn has_enough(&self) -> bool {
        self.late_in_a_run >= LOOK_AHEAD
    }

    /// In order of time from 0. Those of one time stay in the file's order.
    pub(super) fn into_items(mut self) -> Vec<Item> {
        self.keep_the_wanted();
        let start_ns = self.rows.first().map_or(0, |row| row.time_ns);
        self.rows.into_iter().map(|row| Item { at: (row.time_ns - start_ns) as f64 / 1e9, ..row.item }).collect()
    }

    fn keep_the_wanted(&mut self) {
        self.rows.sort_by_key(|row| row.time_ns);
        self.rows.truncate(self.wanted.unwrap_or(usize::MAX));
        self.cutoff_ns = self.rows.last().map(|row| row.time_ns);
        self.blocks = self.rows.iter().map(|row| row.item.shared.len()).sum();
    }
}
