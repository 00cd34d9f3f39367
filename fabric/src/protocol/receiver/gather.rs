//! One receive in shares, one from each sending rank.
//!
//! Every rank is asked, so that each hears how the hand-off ended. Of a plane that several ranks hold, one is asked for
//! the bytes.

use super::Landing;
use crate::{Error, HandoffId, Report, protocol::Key};

pub(super) struct Gather<R> {
    pub(super) value: R,
    pub(super) id: HandoffId,
    pub(super) under_way: Vec<Share>,
    landed: Option<Report>,
    note: Vec<u8>,
}

#[derive(PartialEq)]
pub(super) struct Share {
    pub(super) key: Key,
    /// Whether its bytes are needed.
    pub(super) needed: bool,
}

impl<R> Gather<R> {
    pub(super) fn new(value: R, id: HandoffId, under_way: Vec<Share>) -> Self {
        Self { value, id, under_way, landed: None, note: Vec::new() }
    }

    /// Gives the landing of the whole, if this was the last share.
    pub(super) fn land(&mut self, key: Key, Landing { report, note }: Landing) -> Result<Option<Landing>, Error> {
        let needed = self.under_way.contains(&Share { key, needed: true });
        self.under_way.retain(|share| share.key != key);
        if self.note.is_empty() {
            self.note = note;
        } else if !note.is_empty() && note != self.note {
            return Err(Error::Ranks(format!("they committed hand-off {} with different notes", self.id)));
        }
        if needed {
            self.check_lengths(&report)?;
            self.landed = Some(report.merged(self.landed.take()));
        }
        let whole = self.landed.take_if(|_| self.under_way.is_empty());
        Ok(whole.map(|report| Landing { report, note: std::mem::take(&mut self.note) }))
    }

    fn check_lengths(&self, report: &Report) -> Result<(), Error> {
        for pair in self.landed.iter().flat_map(|earlier| earlier.groups.iter().zip(&report.groups)) {
            if let (Some(one), Some(other)) = pair
                && one.end != other.end
            {
                let id = self.id;
                return Err(Error::Ranks(format!(
                    "one has {} tokens of hand-off {id}, and another {}",
                    one.end, other.end
                )));
            }
        }
        Ok(())
    }
}
