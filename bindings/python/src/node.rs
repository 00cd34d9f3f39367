//! Fabrics, peers and memory.

use kvfabric::{Device, HandoffId, Layout, Rail, WriteRange};
use kvfabric_handles::{self as handles, To};
use pyo3::prelude::*;

use crate::{
    Detached, Result,
    cache::{Export, Group, Pages, Registration, Settings, configured},
    operation::Operation,
    regions::{Fence, Piece, Region, extents_of},
};

#[pyclass(frozen)]
pub(crate) struct Allocation(Detached<handles::Allocation>);

#[pymethods]
impl Allocation {
    #[new]
    fn new(py: Python, bytes: usize) -> Result<Self> {
        Ok(Self(py.detach(|| handles::Allocation::new(bytes))?.into()))
    }

    fn address(&self) -> usize {
        self.0.address()
    }
}

#[pyclass(frozen)]
pub(crate) struct Node(pub(crate) Detached<handles::Node>);

#[derive(FromPyObject)]
enum Peers {
    One(Py<Remote>),
    Ranks(Vec<Py<Remote>>),
}

impl Peers {
    fn with<T>(&self, call: impl FnOnce(To) -> T) -> T {
        match self {
            Self::One(remote) => call(To::Peer(&remote.get().0)),
            Self::Ranks(all) => call(To::Ranks(&all.iter().map(|remote| remote.get().0.clone()).collect::<Vec<_>>())),
        }
    }
}

#[pymethods]
impl Node {
    #[new]
    fn new(py: Python, tensors: Vec<Export>, groups: Vec<Group>, settings: Settings) -> Result<Self> {
        let Registration { config, capsules } = Registration::new(tensors, groups, &settings)?;
        // SAFETY: each capsule keeps its tensor. Which pages it reuses is the caller's word, as it is for its kernels.
        Ok(Self(py.detach(|| unsafe { config.start(capsules) })?.into()))
    }

    #[staticmethod]
    fn for_regions(py: Python, device: Option<u32>, settings: Settings) -> Result<Self> {
        let config = configured(&settings)?;
        Ok(Self(py.detach(|| config.start_for_regions(device.map_or(Device::Host, Device::Cuda)))?.into()))
    }

    fn add_cache(&self, py: Python, tensors: Vec<Export>, groups: Vec<Group>, settings: Settings) -> Result<Self> {
        let Registration { config, capsules } = Registration::new(tensors, groups, &settings)?;
        // SAFETY: as in `new`.
        Ok(Self(py.detach(|| unsafe { self.0.add_cache(&config, capsules) })?.into()))
    }

    fn register(&self, py: Python, pieces: Vec<Piece>) -> Result<Region> {
        let (extents, capsules) = extents_of(pieces)?;
        // SAFETY: each capsule keeps its tensor. A bare address is the caller's word, and so is what peers may write.
        Ok(Region(py.detach(|| unsafe { self.0.register(extents, capsules) })?.into()))
    }

    fn admit_writes(&self, id: u128) -> Result<Fence> {
        Ok(Fence(self.0.admit_writes(id)?.into()))
    }

    fn write(&self, to: &Remote, id: u128, columns: [Vec<usize>; 3], timeout: f64) -> Result<Operation> {
        let [sources, destinations, lengths] = columns;
        let ranges = sources.into_iter().zip(destinations).zip(lengths);
        let ranges = Vec::from_iter(ranges.map(|((from, to), len)| WriteRange::new(from, to, len)));
        Ok(self.0.write(&to.0, id, &ranges, timeout)?.into())
    }

    /// `rows` has each range's source, destination and length, as 64-bit integers of this machine.
    fn start_write(&self, to: &Remote, id: u128, rows: &[u8], elements: &str, timeout: f64) -> Result<Operation> {
        let (numbers, _) = rows.as_chunks::<8>();
        let (rows, _) = numbers.as_chunks::<3>();
        let ranges = rows.iter().map(|row| row.map(|number| u64::from_ne_bytes(number) as usize));
        let ranges = Vec::from_iter(ranges.map(|[from, to, len]| WriteRange::new(from, to, len)));
        Ok(self
            .0
            .start_write(&to.0, id, &ranges, handles::format(elements).ok().and_then(|format| format.dtype()), timeout)?
            .into())
    }

    fn address(&self) -> Result<Option<String>> {
        Ok(self.0.address()?.map(|address| address.to_string()))
    }

    fn layout(&self) -> Result<Option<(Described, usize)>> {
        Ok(self.0.layout()?.map(|(layout, pages)| (describe(&layout), pages)))
    }

    fn connect(&self, py: Python, address: &str) -> Result<Operation> {
        Ok(py.detach(|| self.0.connect(address))?.into())
    }

    fn connect_ranks(&self, py: Python, addresses: Vec<String>) -> Result<Operation> {
        Ok(py.detach(|| self.0.connect_ranks(&addresses))?.into())
    }

    fn accept(&self) -> Result<Operation> {
        Ok(self.0.accept()?.into())
    }

    fn send(&self, to: Option<Peers>, id: u128, pages: Pages, timeout: f64) -> Result<Operation> {
        let send = |to: Option<To>| self.0.send(to, id, pages.location(), timeout);
        Ok(to.map_or_else(|| send(None), |peers| peers.with(|to| send(Some(to))))?.into())
    }

    fn receive(&self, peers: Peers, id: u128, pages: Pages, timeout: f64) -> Result<Operation> {
        Ok(peers.with(|from| self.0.receive(from, id, pages.location(), timeout))?.into())
    }

    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}

/// Layers and heads as first and end, then head size, dtype, tokens in a page bytes in a token, and exact format.
type Described = ((usize, usize), (usize, usize), usize, String, usize, usize, Option<String>);

fn describe(layout: &Layout) -> Described {
    let [layers, heads] = [layout.layer_range(), layout.head_range()].map(|range| (range.start, range.end));
    let format = layout.format.map(String::from);
    (layers, heads, layout.head_dim, layout.dtype.to_string(), layout.block_tokens, layout.token_bytes(), format)
}

/// Name, up, standby, description, and the bytes sent and received.
type DescribedRail = (String, bool, bool, String, u64, u64);

#[pyclass(frozen)]
pub(crate) struct Remote(pub(crate) Detached<handles::Remote>);

#[pymethods]
impl Remote {
    /// Its address, its lane, a line about that, and its layout if it has one.
    fn facts(&self) -> Result<(String, String, String, Option<Described>)> {
        let peer = self.0.peer()?;
        let layout = (peer.layout().heads > 0).then(|| describe(peer.layout()));
        Ok((peer.address().to_string(), peer.lane().into(), peer.describe().into(), layout))
    }

    fn rails(&self) -> Result<Vec<DescribedRail>> {
        let describe =
            |rail: Rail| (rail.name, rail.up, rail.standby, rail.description, rail.sent_bytes, rail.received_bytes);
        Ok(self.0.peer()?.rails().into_iter().map(describe).collect())
    }

    fn handoff_bytes(&self, tokens: usize) -> Result<usize> {
        Ok(self.0.peer()?.handoff_bytes(tokens))
    }

    fn renew(&self, id: u128) -> Result<()> {
        Ok(self.0.peer().map(|peer| peer.renew(HandoffId(id)))?)
    }

    fn check(&self) -> Result<()> {
        Ok(self.0.check()?)
    }

    fn estimate(&self, bytes: usize) -> Result<f64> {
        let estimate = self.0.peer()?.estimate(bytes);
        Ok(self.0.check().map(|()| estimate.as_secs_f64())?)
    }

    fn reject(&self, id: u128, reason: &str) -> Result<()> {
        Ok(self.0.peer().map(|peer| peer.reject(HandoffId(id), reason))?)
    }

    fn decline(&self, id: u128, reason: &str) -> Result<()> {
        Ok(self.0.peer().map(|peer| peer.decline(HandoffId(id), reason))?)
    }

    fn close(&self) -> Result<()> {
        Ok(self.0.peer().map(|peer| peer.close())?)
    }
}
