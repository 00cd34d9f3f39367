//! The control messages of protocol version 1, in postcard format. Fields may only ever be appended.

use std::{ops::Range, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{RailId, Wants};
use crate::{Report, report::span_of};

/// The receiver's number for one attempt at a hand-off. It is never used twice, so nothing stale can match a new one.
pub(crate) type Serial = u64;

pub(crate) const MAX_NOTE_BYTES: usize = 64 << 10;
const MAX_REASON_CHARS: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// From the receiver: it has pages for these positions, and will wait this long. `replicas` is 0 if it stands
    /// alone. Otherwise it is one rank of several, and that many of them ask for the same share.
    Expect { id: u128, serial: Serial, tokens: Range<u32>, within_us: u64, replicas: u32 },
    /// From the receiver: it gives up one attempt or, with no serial, will never make one.
    Decline { id: u128, serial: Option<Serial>, reason: String },
    /// From the sender: every slice landed while it held the pages. `end` is one past the last position sent.
    Commit { serial: Serial, end: u32, account: Account, note: Vec<u8> },
    /// From the sender: there will be no commit.
    Abort { serial: Serial, reason: String },
    /// From either: the last message of the session.
    Goodbye { reason: String },
    /// From either: it has stopped using a rail.
    RailDown { rail: RailId, reason: String },
    /// From either: no page of its own will be written by way of that rail any more.
    RailClear { rail: RailId },
    /// Since 1.1, in place of `Expect`: the positions of each of the receiver's groups.
    ExpectGroups { id: u128, serial: Serial, wants: Wants, within_us: u64, replicas: u32 },
    /// Since 1.1, in place of `Commit`: the positions that each of the sender's groups held.
    CommitGroups { serial: Serial, held: Vec<Range<usize>>, account: Account, note: Vec<u8> },
    /// Since 1.1, from a receiver: it still means to take this offer, whose lease starts again.
    Renew { id: u128 },
    /// Since 1.1, from a writer: it has bytes for these addresses and lengths, under the receiver's fence of that id.
    Write { batch: u128, fence: u128, places: Vec<(usize, usize)>, within_us: u64 },
    /// Since 1.1, the answer to `Write`, in place of `Expect`. The other answer is `Decline`.
    WriteReady { batch: u128, serial: Serial },
    /// Since 1.1, after a batch's commit: its bytes lie in the receiver's memory.
    Written { batch: u128 },
    /// Since 1.1, from the listener: its memory has changed, so the dialer is to open this rail anew.
    Reopen { place: usize },
}

/// The part of a report that only the sender knows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Account {
    /// Queued, on the wire, and exposed.
    pub(super) nanoseconds: [u64; 3],
    pub(super) rails: Vec<(String, usize)>,
    pub(super) rerouted: usize,
    pub(super) wire_bytes: usize,
}

impl Account {
    pub(super) fn of(report: &Report) -> Self {
        let nanoseconds = [report.queued, report.wire, report.exposed].map(|time| time.as_nanos() as u64);
        let rails = report.rails.iter().map(|(name, bytes)| (name.to_string(), *bytes)).collect();
        Self { nanoseconds, rails, rerouted: report.rerouted, wire_bytes: report.wire_bytes }
    }

    pub(super) fn report(self, lane: Arc<str>, groups: Vec<Option<Range<usize>>>, bytes: usize) -> Report {
        let [queued, wire, exposed] = self.nanoseconds.map(Duration::from_nanos);
        let rails = self.rails.iter().map(|(name, bytes)| (tidy(name).into(), *bytes)).collect();
        let Self { rerouted, wire_bytes, .. } = self;
        let tokens = span_of(&groups);
        Report { lane, tokens, groups, bytes, wire_bytes, queued, wire, exposed, rails, rerouted, slices: Vec::new() }
    }
}

/// A reason from a user or a peer, made short and fit for one line of a log.
pub(crate) fn tidy(reason: &str) -> String {
    reason.chars().take(MAX_REASON_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_messages_keep_their_bytes() {
        let account = Account { nanoseconds: [4, 5, 6], rails: vec![("a".into(), 8)], rerouted: 9, wire_bytes: 10 };
        let commit = Message::Commit { serial: 2, end: 3, account, note: vec![7] };
        let cases: [(Message, &[u8]); 7] = [
            (
                Message::Expect { id: 300, serial: 2, tokens: 3..4, within_us: 5, replicas: 6 },
                &[0, 172, 2, 2, 3, 4, 5, 6],
            ),
            (Message::Decline { id: 1, serial: Some(2), reason: "a".into() }, &[1, 1, 1, 2, 1, 97]),
            (commit, &[2, 2, 3, 4, 5, 6, 1, 1, 97, 8, 9, 10, 1, 7]),
            (Message::Abort { serial: 2, reason: "a".into() }, &[3, 2, 1, 97]),
            (Message::Goodbye { reason: "a".into() }, &[4, 1, 97]),
            (Message::RailDown { rail: 2, reason: "a".into() }, &[5, 2, 1, 97]),
            (Message::RailClear { rail: 2 }, &[6, 2]),
        ];
        for (message, bytes) in cases {
            assert_eq!(postcard::to_stdvec(&message).unwrap(), bytes);
        }
    }

    #[test]
    fn version_1_1_messages_keep_their_bytes() {
        let wants = Wants { groups: vec![super::super::Ask { tokens: 3..9, needed: 4..8 }], skipped: vec![7] };
        let cases: [(Message, &[u8]); 7] = [
            (
                Message::ExpectGroups { id: 1, serial: 2, wants, within_us: 5, replicas: 6 },
                &[7, 1, 2, 1, 3, 9, 4, 8, 1, 7, 5, 6],
            ),
            (
                Message::CommitGroups { serial: 2, held: vec![3..4, 0..5], account: Account::default(), note: vec![7] },
                &[8, 2, 2, 3, 4, 0, 5, 0, 0, 0, 0, 0, 0, 1, 7],
            ),
            (Message::Renew { id: 3 }, &[9, 3]),
            (Message::Write { batch: 1, fence: 2, places: vec![(3, 4)], within_us: 5 }, &[10, 1, 2, 1, 3, 4, 5]),
            (Message::WriteReady { batch: 1, serial: 2 }, &[11, 1, 2]),
            (Message::Written { batch: 1 }, &[12, 1]),
            (Message::Reopen { place: 1 }, &[13, 1]),
        ];
        for (message, bytes) in cases {
            assert_eq!(postcard::to_stdvec(&message).unwrap(), bytes);
        }
    }

    #[test]
    fn a_reason_stays_one_short_line() {
        assert_eq!(tidy("a\nb\x1b[31m"), "a b [31m");
        assert_eq!(tidy(&"é".repeat(1000)).chars().count(), MAX_REASON_CHARS);
    }
}
