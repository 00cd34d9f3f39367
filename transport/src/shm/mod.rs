//! The `shm` lane: the sender says where the bytes are, and the receiver copies them out of the sender's memory.

mod gather;
mod peer_memory;
mod sharing;

use std::{os::fd::OwnedFd, sync::Arc};

use crate::{
    BoxFuture, Capacity, Error, Lane, Setup, Transport,
    copy::Stores,
    setup::off_the_runtime,
    stream::{Bodies, StreamLane, agree_on_streams, connect_locally},
};

/// One copy between two processes on one host, in one network namespace.
///
/// The receiver maps a region that has a file, read-only. It reads other memory with `process_vm_readv`, unless the
/// runs are so short that the sender does better to gather them. Where the system forbids that call, the bytes go through a Unix socket instead, and [`Lane::describe`] says so.
#[derive(Clone, Debug, Default)]
pub struct Shm {
    threads: Option<usize>,
    no_cross_memory: bool,
}

impl Shm {
    /// Sets how many of the process's threads may copy for one peer at a time, from 1 to 64. The default is one per core, up to 8. The lower of the two sides'
    /// numbers holds.
    #[must_use]
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Never calls `process_vm_readv`, for a sandbox that kills a process which does.
    #[must_use]
    pub fn without_cross_memory_reads(self) -> Self {
        Self { no_cross_memory: true, ..self }
    }
}

impl Transport for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn is_confidential(&self) -> bool {
        true
    }

    fn is_local(&self) -> bool {
        true
    }

    fn shares_staging(&self) -> bool {
        true
    }

    fn probe(&self) -> Result<String, Error> {
        std::os::unix::net::UnixStream::pair()?;
        let mut text = format!("same host only, one copy with {}", Stores::describe());
        if let Some(obstacle) = peer_memory::cross_memory_obstacle() {
            text += &format!("; memory that the caller owns takes two copies, because {obstacle}");
        }
        Ok(text)
    }

    fn open<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Lane>, Error>> {
        Box::pin(async move {
            let threads = agree_on_streams(setup, self.threads, 8).await?;
            let sockets = connect_locally(setup, threads).await?;
            let may_gather = setup.is_duplex && setup.regions.iter().any(|region| region.file.is_none());
            let buffer = if may_gather { Some(off_the_runtime(gather::Buffer::shared).await?) } else { None };
            setup.regions.extend(buffer.as_ref().map(|buffer| buffer.region()));
            let memory = sharing::exchange(setup, &sockets[0], !self.no_cross_memory).await?;
            let ours = memory.as_ref().map_or_else(Clone::clone, |memory| memory.method().to_owned());
            let (peer_reads, theirs) = setup.channel.exchange(&(memory.is_ok(), ours.clone())).await?;

            let peer_memory = memory.ok().map(|memory| Arc::new(memory) as _);
            let bodies = Bodies { peer_reads_memory: peer_reads, peer_memory };
            let description = match ours == theirs {
                true => format!("{threads} threads, {ours}"),
                false => format!("{threads} threads, inbound {ours}, outbound {theirs}"),
            };
            let mut capacity = Capacity::new(threads, 8 << 20, 1e10);
            capacity.min_window = threads * (16 << 20);
            let sockets = sockets.into_iter().map(|socket| socket.into_std().map(OwnedFd::from));
            let sockets = sockets.collect::<Result<_, _>>()?;
            let lane: Box<dyn Lane> = Box::new(StreamLane::new(setup, sockets, bodies, capacity, description)?);
            match buffer.filter(|_| peer_reads) {
                Some(buffer) => buffer.around(lane, &setup.regions),
                None => Ok(lane),
            }
        })
    }
}
