//! The store of `bench store`, as a child process.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Instant,
};

use kvfabric::{Key, Options};
use kvfabric_store::{Media, Server};
use serde::{Deserialize, Serialize};

use super::{Medium, PATIENCE};
use crate::{
    child::{Child, Children, Parent},
    failure::{Failure, Result},
    flags::LaneFlags,
};

#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) medium: Medium,
    pub(super) memory_bytes: usize,
    pub(super) path: PathBuf,
    /// None for all that it has.
    pub(super) device_bytes: Option<u64>,
    pub(super) lane: LaneFlags,
    pub(super) secret: Vec<u8>,
}

impl Setup {
    pub(super) fn options(&self, model: &str) -> Result<Options> {
        Ok(self.lane.options(model)?.with_key(Key::new(&self.secret)?))
    }

    fn media(&self) -> Media {
        let media = Media::new(self.memory_bytes);
        match self.medium {
            Medium::Memory => media,
            Medium::Disk => media.with_disk(&self.path, self.device_bytes),
            Medium::Dax => media.with_dax(&self.path, self.device_bytes),
        }
    }
}

/// It answers its start, and each flush, with its address.
pub(super) struct StoreProcess {
    children: Children<SocketAddr>,
    child: Child,
    pub(super) address: SocketAddr,
}

impl StoreProcess {
    pub(super) fn start(setup: &Setup) -> Result<Self> {
        let mut children = Children::new();
        let child = children.spawn("bench-store", "store")?;
        children.order(child, setup)?;
        Ok(Self { address: answer(&children)?, children, child })
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.children.order(self.child, &())?;
        answer(&self.children).map(drop)
    }
}

fn answer(children: &Children<SocketAddr>) -> Result<SocketAddr> {
    children.next(Instant::now() + PATIENCE)?.ok_or(Failure::runtime("the store does not answer"))
}

pub(crate) fn serve_for_parent(parent: &Parent) -> Result<()> {
    let setup: Setup = parent.order()?;
    let server = Server::start(setup.media(), setup.options("")?.with_listen((Ipv4Addr::LOCALHOST, 0)))?;
    loop {
        parent.tell(&server.address())?;
        parent.order::<()>()?;
        server.flush(PATIENCE);
    }
}
