//! From a path to a volume. Nothing is written to it before it is known to be empty, or a store's.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Seek, SeekFrom},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::fs::{FallocateFlags, FlockOperation, fallocate, flock, major, minor};

use super::{Blocking, Volume, aio::Aio, dax::Mapping, device::Device, volume::inspect};
use crate::{
    Error,
    shelf::{Shelf, UNIT},
};

const SMALLEST: u64 = 1 << 20;
/// A store that was killed keeps its lock until its last writes have ended.
const LOCK_WITHIN: Duration = Duration::from_secs(2);

/// With a sentence that follows the path.
type Opened<T> = Result<T, String>;

pub(super) async fn disk(path: &Path, budget: Option<u64>) -> Result<(Volume, Shelf), Error> {
    let attempt = async {
        let file = claim(path, budget, libc::O_DIRECT).await?;
        if !(is_file(&file)? || file.metadata().map_err(unusable)?.file_type().is_block_device()) {
            return Err("is neither a file nor a block device".into());
        }
        let device = Device::Direct(file.try_clone().and_then(Aio::new).map_err(unusable)?);
        let present = (&file).seek(SeekFrom::End(0)).map_err(unusable)?;
        let header = inspect(&device, present).await?;
        let bytes = size(&file, present, budget)?;
        Volume::load("disk", device, header, bytes, Some(file)).await
    };
    attempt.await.map_err(|fault: String| Error::Invalid(format!("the disk {} {fault}", path.display())))
}

pub(super) async fn dax(path: &Path, budget: Option<u64>) -> Result<(Volume, Shelf), Error> {
    let attempt = async {
        let file = claim(path, budget, 0).await?;
        let map = |bytes: u64| Mapping::new(&file, bytes as usize).map(|it| Device::Blocking(Arc::new(it)));
        let present = if is_file(&file)? { file.metadata().map_err(unusable)?.len() } else { dax_bytes(&file)? };
        let header = if present > 0 { inspect(&map(present).map_err(unusable)?, present).await? } else { None };
        let bytes = size(&file, present, budget)?;
        // A device is mapped whole, since a part would have to keep to its alignment.
        let device = map(if is_file(&file)? { bytes } else { present }).map_err(unusable)?;
        Volume::load("dax", device, header, bytes, Some(file)).await
    };
    attempt.await.map_err(|fault: String| Error::Invalid(format!("the DAX device {} {fault}", path.display())))
}

pub(super) async fn stand_in(disk: Arc<dyn Blocking>) -> Result<(Volume, Shelf), Error> {
    let bytes = disk.bytes();
    let device = Device::Blocking(disk);
    let header = inspect(&device, bytes).await.map_err(Error::Invalid)?;
    Volume::load("disk", device, header, bytes, None).await.map_err(Error::Invalid)
}

/// Opens it for this process alone.
async fn claim(path: &Path, budget: Option<u64>, flags: i32) -> Opened<File> {
    if budget.is_some_and(|bytes| bytes < SMALLEST) {
        return Err("has a budget of under 1 MiB; give it more".into());
    }
    let kind = fs::metadata(path).map(|known| known.file_type()).ok();
    // A misspelt device must not become a file in memory.
    if kind.is_none() && path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        return Err("does not exist; check its name".into());
    } else if kind.is_none() && budget.is_none() {
        return Err("does not exist; give it a size, and it will be made".into());
    }
    // With this flag, Linux refuses a block device that is mounted, or that another such open holds.
    let exclusive = if kind.is_some_and(|kind| kind.is_block_device()) { libc::O_EXCL } else { 0 };
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(kind.is_none()).mode(0o600).custom_flags(flags | exclusive);
    let give_up = Instant::now() + LOCK_WITHIN;
    loop {
        let locked = options.open(path).and_then(|file| {
            flock(&file, FlockOperation::NonBlockingLockExclusive)?;
            Ok(file)
        });
        match locked.as_ref().err().and_then(io::Error::raw_os_error) {
            Some(libc::EBUSY | libc::EWOULDBLOCK) if Instant::now() < give_up => {}
            Some(libc::EBUSY | libc::EWOULDBLOCK) => return Err("is mounted, or in use by another store".into()),
            Some(libc::EINVAL) if flags != 0 => return Err("takes no direct I/O; put it on a real disk".into()),
            _ => return locked.map_err(unusable),
        }
        tokio::time::sleep(LOCK_WITHIN / 100).await;
    }
}

/// Gives the bytes to use. A file gets all of them now, so that a full file system cannot fail a later write.
fn size(file: &File, present: u64, budget: Option<u64>) -> Opened<u64> {
    let bytes = budget.unwrap_or(present) / UNIT as u64 * UNIT as u64;
    if bytes < SMALLEST {
        return Err("has under 1 MiB; give it a size".into());
    } else if !is_file(file)? && bytes > present {
        return Err(format!("has only {present} bytes; give it a smaller size, or none"));
    } else if is_file(file)?
        && let Err(error) = fallocate(file, FallocateFlags::empty(), 0, bytes)
        && error != rustix::io::Errno::OPNOTSUPP
    {
        // Some file systems keep what they had allocated by then.
        let _ = file.set_len(present);
        return Err(format!("cannot have {bytes} bytes ({error}); give it a smaller size, or make room"));
    }
    if is_file(file)? && bytes > present {
        file.set_len(bytes).map_err(unusable)?;
    }
    Ok(bytes)
}

fn dax_bytes(file: &File) -> Opened<u64> {
    let number = file.metadata().map_err(unusable)?.rdev();
    let folder = Path::new("/sys/dev/char").join(format!("{}:{}", major(number), minor(number)));
    let is_dax = fs::read_link(folder.join("subsystem")).is_ok_and(|subsystem| subsystem.ends_with("dax"));
    let bytes = fs::read_to_string(folder.join("size")).ok().and_then(|text| text.trim().parse().ok());
    bytes.filter(|_| is_dax).ok_or("is neither a DAX device nor a file; `daxctl list` shows those of this host".into())
}

fn is_file(file: &File) -> Opened<bool> {
    Ok(file.metadata().map_err(unusable)?.is_file())
}

pub(super) fn unusable(error: io::Error) -> String {
    format!("cannot be used ({error})")
}
