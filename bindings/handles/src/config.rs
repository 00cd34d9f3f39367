//! From a caller's tensors and settings to a running fabric.

use std::any::Any;

use kvfabric::{
    Cache, Device, Fabric, Pool,
    pool::{self, Borrowed},
};

use crate::{
    Failure, GroupTensors, Kind, Node, Result, Tensor, formats,
    memory::CallersMemory,
    settings::{FLAG, Settings, WHOLE},
    tensors,
};

/// What a [`Node`] is started from: either `tensors` or `groups`.
#[derive(Default)]
pub struct Config {
    settings: Settings,
    /// A pool's, in layer order.
    pub tensors: Vec<Tensor>,
    /// A cache's.
    pub groups: Vec<GroupTensors>,
}

impl Config {
    /// The value is checked by [`start`](Self::start).
    pub fn set(&mut self, name: &str, value: &[u8]) -> Result<()> {
        self.settings.set(name, value)
    }

    /// `owner` is dropped once nothing can touch the tensors any more.
    ///
    /// # Safety
    ///
    /// The tensors must stay readable and writable for as long as `owner` lives. Where they overlap, the caller must
    /// not give two hand-offs the same memory to write.
    pub unsafe fn start(&self, owner: impl Any + Send + Sync) -> Result<Node> {
        // SAFETY: the caller vouches for the tensors.
        let cache = unsafe { self.read(owner)? };
        Ok(Node::new(Fabric::with_cache(cache.clone(), self.settings.options()?)?, Some(cache)))
    }

    /// Starts a node with no cache, for batch writes alone.
    pub fn start_for_regions(&self, device: Device) -> Result<Node> {
        if !(self.tensors.is_empty() && self.groups.is_empty()) {
            return Err(Kind::Argument.because("a fabric for regions has no tensors; register them once it runs"));
        }
        Ok(Node::new(Fabric::for_regions(device, self.settings.options()?)?, None))
    }

    #[cfg(feature = "store")]
    pub(crate) fn options(&self) -> Result<kvfabric::Options> {
        self.settings.options()
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    pub(crate) unsafe fn read(&self, owner: impl Any + Send + Sync) -> Result<Cache> {
        // SAFETY: the caller vouches for the tensors.
        unsafe { if self.groups.is_empty() { self.pool(owner).map(Cache::from) } else { self.cache(owner) } }
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    unsafe fn pool(&self, owner: impl Any + Send + Sync) -> Result<Pool> {
        let settings = &self.settings;
        let (dtype, format) = formats::of_pool(&settings.needed("dtype")?)?;
        let paired = settings.get("paired", FLAG)?.unwrap_or(false);
        let tensors::Cache { mut layout, pages, placement, device } =
            tensors::read(&self.tensors, &settings.needed("axes")?, paired, dtype)?;
        layout.format = format;
        layout.first_layer = settings.get("first_layer", WHOLE)?.unwrap_or(0);
        layout.first_head = settings.get("first_head", WHOLE)?.unwrap_or(0);
        layout.validate()?;
        let segments = placement.segments(&layout, pages).map_err(unfit)?;
        // SAFETY: the caller vouches for the tensors, which are all that the segments reach.
        let memory = CallersMemory::around(unsafe { Borrowed::new(device, segments, owner) });
        Pool::place(layout, pages, placement, memory).map_err(unfit)
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    unsafe fn cache(&self, owner: impl Any + Send + Sync) -> Result<Cache> {
        if !self.tensors.is_empty() {
            return Err(Kind::Argument.because("there are both groups and plain tensors; add every tensor as a plane"));
        }
        for name in ["axes", "dtype", "paired", "first_layer", "first_head"] {
            if self.settings.get::<String>(name, "text")?.is_some() {
                return Err(Kind::Argument.because(format!("{name} is for plain tensors; each plane describes itself")));
            }
        }
        let groups = self.groups.iter().map(GroupTensors::read).collect::<Result<Vec<_>>>()?;
        let device = self.groups[0].planes[0].tensor.device;
        if let Some(plane) = self.groups.iter().flat_map(|group| &group.planes).find(|it| it.tensor.device != device) {
            return Err(Kind::Tensor.because(format!(
                "layer {:?} is on {:?}, but the first is on {device:?}; give each device a fabric of its own",
                plane.layer, plane.tensor.device
            )));
        }
        let segments = Cache::segments(&groups).map_err(unfit)?;
        // SAFETY: the caller vouches for the tensors, which are all that the segments reach, and for their overlaps.
        unsafe { Cache::place(groups, CallersMemory::around(Borrowed::new(device, segments, owner))) }.map_err(unfit)
    }
}

fn unfit(error: pool::Error) -> Failure {
    Kind::Tensor.because(error)
}
