//! Hand-offs and meetings that are under way.

use std::time::Duration;

use kvfabric::Report;
use kvfabric_handles::{self as handles, Kind, Outcome};
use pyo3::{IntoPyObjectExt, prelude::*};

use crate::{Detached, Raised, Result, cache::Pages, counter::Step, node::Remote};

#[pyclass(frozen)]
pub(crate) struct Queue(handles::Queue);

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Result<Self> {
        Ok(Self(handles::Queue::new()?))
    }

    fn fileno(&self) -> Result<i32> {
        Ok(self.0.descriptor()?)
    }

    fn add(&self, operation: &Operation, number: u128) -> Result<()> {
        Ok(self.0.add(&operation.0, number)?)
    }

    /// It is deaf to signals, so the caller keeps `seconds` short.
    fn next(&self, py: Python, seconds: f64) -> Result<Option<u128>> {
        match self.0.next(Duration::ZERO)? {
            None if seconds > 0.0 => Ok(py.detach(|| self.0.next(duration(seconds)))?),
            number => Ok(number),
        }
    }
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

/// A report, as a dictionary.
#[derive(IntoPyObject)]
struct Figures<'a> {
    tokens: (usize, usize),
    groups: Vec<Option<(usize, usize)>>,
    nbytes: usize,
    wire_nbytes: usize,
    lane: &'a str,
    rails: Vec<(&'a str, usize)>,
    rerouted: usize,
    queued: f64,
    wire: f64,
    exposed: f64,
    note: &'a [u8],
}

impl<'a> Figures<'a> {
    fn new(report: &'a Report, note: &'a [u8]) -> Self {
        Self {
            tokens: (report.tokens.start, report.tokens.end),
            groups: report.groups.iter().map(|moved| moved.as_ref().map(|moved| (moved.start, moved.end))).collect(),
            nbytes: report.bytes,
            wire_nbytes: report.wire_bytes,
            lane: &report.lane,
            rails: report.rails.iter().map(|(name, bytes)| (&**name, *bytes)).collect(),
            rerouted: report.rerouted,
            queued: report.queued.as_secs_f64(),
            wire: report.wire.as_secs_f64(),
            exposed: report.exposed.as_secs_f64(),
            note,
        }
    }
}

#[pyclass(frozen)]
pub(crate) struct Operation(Detached<handles::Operation>);

impl From<handles::Operation> for Operation {
    fn from(operation: handles::Operation) -> Self {
        Self(operation.into())
    }
}

#[pymethods]
impl Operation {
    fn done(&self) -> bool {
        self.0.poll().is_some()
    }

    /// It is deaf to signals, so the caller keeps `seconds` short.
    fn wait(&self, py: Python, seconds: f64) -> bool {
        self.done() || py.detach(|| self.0.wait(duration(seconds)).is_some())
    }

    fn spin(&self, py: Python, seconds: f64) -> bool {
        self.done() || py.detach(|| self.0.spin(duration(seconds)).is_some())
    }

    fn outcome(&self, py: Python) -> PyResult<Py<PyAny>> {
        let outcome = self.0.poll().unwrap_or_else(|| Err(Kind::Argument.because("it has not ended")));
        match outcome.map_err(Raised)? {
            Outcome::Peers(all) => {
                all.into_iter().map(|remote| Remote(remote.into())).collect::<Vec<_>>().into_py_any(py)
            }
            Outcome::Store(answer) => crate::store::to_python(py, answer),
            Outcome::Handoff(landed) => Figures::new(&landed.0, &landed.1).into_py_any(py),
        }
    }

    fn cancel(&self, py: Python, reason: &str) {
        py.detach(|| self.0.cancel(reason));
    }

    /// It keeps the GIL: it neither waits nor copies, and to win the GIL back could take milliseconds.
    fn release(&self, layer: usize, end: usize, stream: usize) -> Result<()> {
        // SAFETY: the stream is the caller's word, as it is for every CUDA library that Python calls.
        Ok(unsafe { self.0.release(layer, end, stream as _) }?)
    }

    fn release_at(&self, step: &Step, count: u32, layer: usize, end: usize) -> Result<()> {
        Ok(self.0.release_at(&step.0, count, layer, end)?)
    }

    fn release_batch_at(&self, step: &Step, count: u32, bytes: usize) -> Result<()> {
        Ok(self.0.release_batch_at(&step.0, count, bytes)?)
    }

    fn release_batch(&self, bytes: Option<usize>) -> Result<()> {
        Ok(self.0.release_batch(bytes)?)
    }

    fn pages_to_skip(&self) -> Vec<usize> {
        self.0.pages_to_skip()
    }

    fn extend(&self, pages: Pages, skipped: Vec<usize>) -> Result<()> {
        Ok(self.0.extend(pages.location(), &skipped)?)
    }

    fn commit(&self, note: &[u8], stream: usize) -> Result<()> {
        // SAFETY: as in `release`.
        Ok(unsafe { self.0.commit(note, stream as _) }?)
    }
}
