use std::{os::fd::OwnedFd, sync::Arc};

use kvfabric_cuda::Gpu;

use crate::{Error, Span};

/// Memory that a lane's slices may come from or go to. It is named when the lane is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Region {
    /// Where it lies.
    pub span: Span,
    /// A `memfd`, sealed against shrinking, whose bytes from offset 0 are this memory.
    pub file: Option<Arc<OwnedFd>>,
    /// The ordinal of the CUDA device that it lies on, or none for host memory.
    pub cuda_device: Option<u32>,
}

impl Region {
    /// Host memory with no file behind it.
    pub fn host(span: Span) -> Self {
        Self { span, file: None, cuda_device: None }
    }
}

/// The device that all the regions lie on, or none for the host.
pub(crate) fn gpu_of(regions: &[Region]) -> Result<Option<Gpu>, Error> {
    let ordinal = regions.first().and_then(|region| region.cuda_device);
    if regions.iter().any(|region| region.cuda_device != ordinal) {
        return Err(Error::Invalid("the regions lie on different devices; give each device a lane of its own".into()));
    }
    Ok(ordinal.map(Gpu::open).transpose()?)
}
