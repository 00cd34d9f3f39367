//! What lies on a device, in format version 1. docs/store.md describes it. Numbers are little-endian.
//!
//! Nothing depends on the order in which writes reach the device. A record counts only if its own checksum is right, and
//! an entry only if its bytes have the checksum that follows from its record.

use twox_hash::XxHash3_64;

use crate::{
    form::EntryId,
    shelf::{Record, Slot, Stage, UNIT},
};

pub(super) const VERSION: u32 = 1;
const MAGIC: &[u8; 16] = b"kvfabric store\n\0";
/// Each in a unit of its own.
pub(super) const HEADER_COPIES: usize = 2;
const RECORD_BYTES: usize = 64;
pub(crate) const RECORDS_IN_A_UNIT: usize = UNIT / RECORD_BYTES;
/// The table takes 0.4% of a device. Entries that are smaller than this on average cannot fill it.
const BYTES_FOR_A_RECORD: u64 = 16 << 10;
/// Headers and records end with a checksum of what comes before.
const CHECKED_BYTES: usize = RECORD_BYTES - 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Header {
    /// Random, so that nothing of an earlier store on the same device counts.
    pub(super) id: u128,
    pub(super) table_units: u64,
}

#[derive(Debug, PartialEq)]
pub(super) enum Unreadable {
    Foreign,
    Damaged,
    Version(u32),
}

/// Of an entry's bytes, with the padding of its last unit.
pub(crate) fn checksum(id: EntryId, bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(&id.to_le_bytes()), bytes)
}

fn seal(bytes: &mut [u8], seed: u64, fields: &[&[u8]]) {
    let mut fields = fields.concat();
    fields.resize(CHECKED_BYTES, 0);
    bytes[..CHECKED_BYTES].copy_from_slice(&fields);
    bytes[CHECKED_BYTES..RECORD_BYTES].copy_from_slice(&XxHash3_64::oneshot_with_seed(seed, &fields).to_le_bytes());
}

fn is_sealed(bytes: &[u8], seed: u64) -> bool {
    XxHash3_64::oneshot_with_seed(seed, &bytes[..CHECKED_BYTES]).to_le_bytes() == field(bytes, CHECKED_BYTES)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

impl Header {
    pub(super) fn for_device(bytes: u64) -> Self {
        let records = (bytes / BYTES_FOR_A_RECORD).min(1 << 31);
        Self { id: fastrand::u128(..), table_units: records.div_ceil(RECORDS_IN_A_UNIT as u64) }
    }

    pub(super) fn records(&self) -> usize {
        self.table_units as usize * RECORDS_IN_A_UNIT
    }

    /// In bytes, as is the next.
    pub(super) fn table_offset(&self, unit: usize) -> u64 {
        ((HEADER_COPIES + unit) * UNIT) as u64
    }

    pub(super) fn entries_offset(&self) -> u64 {
        self.table_offset(self.table_units as usize).next_multiple_of(64 << 10)
    }

    pub(super) fn encode(&self, unit: &mut [u8]) {
        seal(unit, 0, &[MAGIC, &VERSION.to_le_bytes(), &self.id.to_le_bytes(), &self.table_units.to_le_bytes()]);
    }

    /// Later versions keep the magic, the version and the checksum where they are.
    pub(super) fn decode(unit: &[u8]) -> Result<Self, Unreadable> {
        match u32::from_le_bytes(field(unit, 16)) {
            _ if !unit.starts_with(MAGIC) => Err(Unreadable::Foreign),
            _ if !is_sealed(unit, 0) => Err(Unreadable::Damaged),
            VERSION => {
                Ok(Self { id: u128::from_le_bytes(field(unit, 20)), table_units: u64::from_le_bytes(field(unit, 36)) })
            }
            other => Err(Unreadable::Version(other)),
        }
    }

    /// Fills the table's unit number `unit`. A slot that is not whole gets a record of no size.
    pub(super) fn encode_records(&self, unit: usize, slots: &[Slot], into: &mut [u8]) {
        for (number, bytes) in (unit * RECORDS_IN_A_UNIT..).zip(into.chunks_mut(RECORD_BYTES)) {
            let slot = slots.get(number).copied().filter(|slot| slot.stage == Stage::Whole).unwrap_or_default();
            let Record { id, start, checksum, units, lap } = slot.record;
            let fields: [&[u8]; 6] = [
                &id.to_le_bytes(),
                &start.to_le_bytes(),
                &checksum.to_le_bytes(),
                &units.to_le_bytes(),
                &lap.to_le_bytes(),
                &[slot.is_form.into()],
            ];
            seal(bytes, self.seed(number), &fields);
        }
    }

    /// Reads records from number `first` on. One that is torn, or was never written, is none.
    pub(super) fn decode_records(&self, first: usize, table: &[u8]) -> Vec<Option<Slot>> {
        let decode = |(number, bytes): (usize, &[u8])| {
            let record = Record {
                id: u128::from_le_bytes(field(bytes, 0)),
                start: u64::from_le_bytes(field(bytes, 16)),
                checksum: u64::from_le_bytes(field(bytes, 24)),
                units: u32::from_le_bytes(field(bytes, 32)),
                lap: u32::from_le_bytes(field(bytes, 36)),
            };
            let slot = if record.units == 0 { Slot::default() } else { Slot::stored(record, bytes[40] == 1) };
            is_sealed(bytes, self.seed(number)).then_some(slot)
        };
        (first..).zip(table.chunks(RECORD_BYTES)).map(decode).collect()
    }

    fn seed(&self, record: usize) -> u64 {
        (self.id as u64).wrapping_add(record as u64)
    }
}
