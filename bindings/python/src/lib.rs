//! `kvfabric._native`, beneath the Python package. `kvfabric/_native.pyi` states its types.

mod cache;
mod counter;
mod dlpack;
mod node;
mod operation;
mod regions;
mod store;

use std::ops::Deref;

use kvfabric_handles::{Failure, Kind};
use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        counter::{Counter, Step},
        node::{Allocation, Node, Remote},
        operation::{Operation, Queue},
        regions::{Fence, Region, is_on_gpu},
        store::{Found, Keys, Store},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// A failure on its way to being one of the exceptions in `kvfabric.errors`.
struct Raised(Failure);

type Result<T> = std::result::Result<T, Raised>;

impl From<Failure> for Raised {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl From<Raised> for PyErr {
    fn from(Raised(Failure(kind, message)): Raised) -> Self {
        let name = match kind {
            Kind::Argument => "ArgumentError",
            Kind::Tensor => "TensorError",
            Kind::Page => "PageError",
            Kind::Mismatch => "MismatchError",
            Kind::Peer => "PeerError",
            Kind::Deadline => "DeadlineError",
            Kind::Cancelled => "AbortedError",
            Kind::Resource => "ResourceError",
            Kind::Closed => "ClosedError",
            Kind::Miss => "MissError",
        };
        Python::attach(|py| match py.import("kvfabric.errors").and_then(|all| all.call_method1(name, (message,))) {
            Ok(exception) => Self::from_value(exception),
            Err(error) => error,
        })
    }
}

/// A handle that is dropped without the GIL, since the last of a fabric's waits for its peers.
struct Detached<T: Send>(Option<T>);

impl<T: Send> From<T> for Detached<T> {
    fn from(handle: T) -> Self {
        Self(Some(handle))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only drop takes it")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let handle = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(handle)));
    }
}
