//! One device with a store on it: its header, its table of records, and its entries.

use std::{fs::File, io, time::Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    Buffer, RECORDS_IN_A_UNIT, Scratch,
    device::Device,
    format::{HEADER_COPIES, Header, Unreadable, VERSION},
    open::unusable,
};
use crate::{
    protocol::Speed,
    shelf::{Shelf, Slot, UNIT},
};

/// So much of each end must be zeros for a device to count as empty. File systems and partition tables sign there.
const INSPECTED_BYTES: u64 = 1 << 20;
const TABLE_UNITS_AT_ONCE: usize = 256;
const READS_AT_ONCE: usize = 32;
/// The busy seconds over which a measurement loses 63% of its weight.
const MEMORY: f64 = 0.5;

pub(crate) struct Volume {
    /// `dax` or `disk`.
    pub(crate) name: &'static str,
    device: Device,
    header: Header,
    /// It holds the lock.
    file: Option<File>,
    turns_to_read: Semaphore,
    meter: Mutex<Meter>,
}

/// How fast reads have been.
struct Meter {
    /// Of the reads that wait or are under way.
    backlog: usize,
    /// When the last one ended, or the device stopped being idle.
    mark: Instant,
    /// Decaying sums.
    bytes: f64,
    seconds: f64,
}

/// A read's place in the queue, and then its turn.
pub(crate) struct Turn<'a> {
    volume: &'a Volume,
    bytes: usize,
    _permit: Option<SemaphorePermit<'a>>,
}

/// Gives the header of the store that it holds, or none if it is empty.
pub(super) async fn inspect(device: &Device, bytes: u64) -> Result<Option<Header>, String> {
    const WIPE: &str = "if nothing on it is needed, remove the file, or write zeros to the device's first and last MiB";
    let whole = bytes / UNIT as u64 * UNIT as u64;
    let foreign = || format!("holds something other than a store; {WIPE}");
    if whole == 0 {
        return if bytes == 0 { Ok(None) } else { Err(foreign()) };
    }
    let len = whole.min(INSPECTED_BYTES);
    let read = async |offset| device.read(offset, Scratch::zeroed(len as usize / UNIT)).await.map_err(unusable);
    let mut first = read(0).await?;
    let copies = Vec::from_iter(first.bytes().chunks(UNIT).take(HEADER_COPIES).map(Header::decode));
    if let Some(header) = copies.iter().flatten().next() {
        return Ok(Some(*header));
    }
    let is_zeros = |scratch: &mut Scratch| scratch.bytes().iter().all(|&byte| byte == 0);
    match copies.into_iter().filter_map(Result::err).find(|why| *why != Unreadable::Foreign) {
        Some(Unreadable::Version(version)) => {
            Err(format!("holds a store of format {version}, and this program reads up to {VERSION}; upgrade it"))
        }
        Some(_) => Err(format!("holds a store whose header is damaged; {WIPE}")),
        None if is_zeros(&mut first) && is_zeros(&mut read(whole - len).await?) => Ok(None),
        None => Err(foreign()),
    }
}

impl Volume {
    /// With no header, it starts a new store. It uses the device's first `bytes`.
    pub(super) async fn load(
        name: &'static str,
        device: Device,
        header: Option<Header>,
        bytes: u64,
        file: Option<File>,
    ) -> Result<(Self, Shelf), String> {
        let header = header.unwrap_or_else(|| Header::for_device(bytes));
        let capacity = bytes.saturating_sub(header.entries_offset()) / UNIT as u64;
        if capacity == 0 {
            return Err("was made for a far larger size; give it that again, or start anew with an empty one".into());
        }
        // Written each time, which mends a damaged copy.
        let mut copies = Scratch::zeroed(HEADER_COPIES);
        copies.bytes().chunks_mut(UNIT).for_each(|unit| header.encode(unit));
        device.write(0, copies).await.map_err(unusable)?;
        if let Some(file) = file.as_ref().filter(|file| file.metadata().is_ok_and(|known| known.is_file())) {
            file.set_len(bytes).map_err(unusable)?;
        }
        let meter = Mutex::new(Meter { backlog: 0, mark: Instant::now(), bytes: 0.0, seconds: 0.0 });
        let volume = Self { name, device, header, file, turns_to_read: Semaphore::new(READS_AT_ONCE), meter };
        volume.flush();
        let slots = volume.read_table().await.map_err(unusable)?;
        Ok((volume, Shelf::restore(capacity, header.records(), slots)))
    }

    /// Slots are taken from the first on, so the table ends where a long stretch has no record.
    async fn read_table(&self) -> io::Result<Vec<Slot>> {
        let mut slots = Vec::new();
        for first in (0..self.header.table_units as usize).step_by(TABLE_UNITS_AT_ONCE) {
            let units = TABLE_UNITS_AT_ONCE.min(self.header.table_units as usize - first);
            let turn = self.turn_to_read(units * UNIT).await;
            let mut table = turn.read_at(self.header.table_offset(first), Scratch::zeroed(units)).await?;
            let records = self.header.decode_records(first * RECORDS_IN_A_UNIT, table.bytes());
            let Some(last) = records.iter().rposition(Option::is_some) else { break };
            slots.resize(first * RECORDS_IN_A_UNIT, Slot::default());
            slots.extend(records[..=last].iter().map(|slot| slot.unwrap_or_default()));
        }
        Ok(slots)
    }

    pub(crate) fn id(&self) -> u128 {
        self.header.id
    }

    /// Dropping the future gives up the place in the queue.
    pub(crate) async fn turn_to_read(&self, bytes: usize) -> Turn<'_> {
        self.meter.lock().queue(bytes);
        let mut turn = Turn { volume: self, bytes, _permit: None };
        turn._permit = self.turns_to_read.acquire().await.ok();
        turn
    }

    /// `start` counts in units, as a record's does.
    pub(crate) async fn write_entry<B: Buffer>(&self, start: u64, from: B) -> io::Result<B> {
        self.device.write(self.entry_offset(start), from).await
    }

    /// The table's unit number `unit`, as it should be now.
    pub(crate) fn encode_records(&self, unit: usize, shelf: &Shelf) -> Scratch {
        let mut scratch = Scratch::zeroed(1);
        self.header.encode_records(unit, shelf.slots(), scratch.bytes());
        scratch
    }

    pub(crate) async fn write_records(&self, unit: usize, records: Scratch) -> io::Result<()> {
        self.device.write(self.header.table_offset(unit), records).await.map(drop)
    }

    /// Has the device empty its own cache. It blocks. A DAX device has no such call.
    pub(crate) fn flush(&self) {
        let _ = self.file.as_ref().map(File::sync_data);
    }

    pub(crate) fn speed(&self) -> Speed {
        let Meter { backlog, mark, bytes, seconds } = *self.meter.lock();
        let per_byte = seconds / bytes.max(1.0);
        // A device that has stopped ends no read, and so would go on looking fast.
        let silence = if backlog > 0 { mark.elapsed().as_secs_f64() } else { 0.0 };
        Speed { wait: silence.max(backlog as f64 * per_byte) as f32, per_byte: per_byte as f32 }
    }

    fn entry_offset(&self, start: u64) -> u64 {
        self.header.entries_offset() + start * UNIT as u64
    }
}

impl Turn<'_> {
    pub(crate) async fn read_entry<B: Buffer>(self, start: u64, into: B) -> io::Result<B> {
        let offset = self.volume.entry_offset(start);
        self.read_at(offset, into).await
    }

    async fn read_at<B: Buffer>(self, offset: u64, into: B) -> io::Result<B> {
        let read = self.volume.device.read(offset, into).await?;
        self.volume.meter.lock().count(self.bytes);
        Ok(read)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.volume.meter.lock().backlog -= self.bytes;
    }
}

impl Meter {
    fn queue(&mut self, bytes: usize) {
        if self.backlog == 0 {
            // What was measured long ago says little of now.
            self.fade(self.mark.elapsed().as_secs_f64() / 10.0);
            self.mark = Instant::now();
        }
        self.backlog += bytes;
    }

    fn count(&mut self, bytes: usize) {
        let took = std::mem::replace(&mut self.mark, Instant::now()).elapsed().as_secs_f64();
        self.fade(took);
        self.bytes += bytes as f64;
        self.seconds += took;
    }

    fn fade(&mut self, seconds: f64) {
        let kept = (-seconds / MEMORY).exp().max(0.01).max(UNIT as f64 / self.bytes).min(1.0);
        self.bytes *= kept;
        self.seconds *= kept;
    }
}
