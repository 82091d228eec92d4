//! A worker's side of its group.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use ringfeed::internals::{self, EnvWorker, Heartbeat, Output, Work, encode};
use ringfeed::{Error, ErrorKind};
use serde_bytes::Bytes;

use crate::batch::native::NativeBatch;
use crate::batch::writer::BatchWriter;
use crate::env::python_envs::{Attached, PythonEnvs};

use crate::jobs::PythonTask;
use crate::raised;

const UNNAMED: u64 = internals::WorkerHandle::UNNAMED;

pyo3::create_exception!(ringfeed._native, Stopped, PyBaseException);

#[pyclass(frozen, module = "ringfeed._native")]
pub struct WorkerHandle(pub internals::WorkerHandle, AtomicUsize);

impl WorkerHandle {
    pub fn new(handle: internals::WorkerHandle) -> Self {
        let number = handle.number();
        Self(handle, number.into())
    }
}

pub fn broken(error: PyErr) -> Error {
    Error::new(ErrorKind::Process, format_args!("a worker failed: {error}"))
}

/// Tells the supervisor that the worker is on `item`, and raises `Stopped` if it should end.
fn begin(heartbeat: Heartbeat<'_>, item: Option<u64>) -> PyResult<()> {
    if heartbeat.begin(item) { Ok(()) } else { Err(Stopped::new_err(())) }
}

// Each of the loops lets go of the interpreter, so that the user's own threads go on while the worker waits.
#[pymethods]
impl WorkerHandle {
    #[getter]
    fn number(&self) -> usize {
        self.1.load(Relaxed)
    }

    #[setter]
    fn set_number(&self, number: usize) {
        self.1.store(number, Relaxed);
    }

    fn begin(&self, item: Option<u64>) -> PyResult<()> {
        begin(self.0.heartbeat(), item)
    }

    fn serve_batches(&self, py: Python<'_>, work: Py<PyAny>, crash_stack: Option<String>) -> PyResult<()> {
        let mut work = PythonWork { work, crash_stack };
        py.detach(|| self.0.serve(&mut work)).map_err(raised)
    }

    fn serve_jobs(&self, py: Python<'_>, work: Py<PyAny>, crash_stack: Option<String>) -> PyResult<()> {
        let mut task = PythonTask { work, crash_stack };
        py.detach(|| self.0.run_jobs(&mut task)).map_err(raised)
    }

    fn serve_envs(&self, py: Python<'_>, envs: Py<PyAny>, crash_stack: Option<String>) -> PyResult<()> {
        let serve = || {
            self.0.serve(&mut Attached(EnvWorker::new(
                PythonEnvs::new(envs),
                self.0.predecessor(),
                crash_stack,
            )))
        };
        py.detach(serve).map_err(raised)
    }
}

struct PythonWork {
    work: Py<PyAny>,
    /// The Python stack of the worker that this one replaces, as it died.
    crash_stack: Option<String>,
}

/// What the work returns to have a batch read into the slot: that, its indices, and a function that
/// is told how it went and returns what the work otherwise would.
type Direct<'py> = (Bound<'py, NativeBatch>, Vec<Bound<'py, PyAny>>, Bound<'py, PyAny>);

impl Work for PythonWork {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize, Error> {
        Python::attach(|py| {
            let mut result = self.work.bind(py).call1((PyBytes::new(py, input),));
            if let Ok(answer) = &result
                && answer.get_item(0).is_ok_and(|first| first.is_exact_instance_of::<NativeBatch>())
            {
                let (batch, indices, finish): Direct<'_> = answer.extract().map_err(broken)?;
                let items: Vec<_> =
                    indices.iter().enumerate().map(|(position, index)| item_of(index, position)).collect();
                let begin = &mut |position: usize| begin(heartbeat, Some(items[position]));
                let slot = output.bytes_mut(batch.get().writer.get().len())?;
                result = batch.get().fill(py, slot, begin).and_then(|slowest| finish.call1((slowest,)));
            }
            let result = match result {
                Err(error) if error.is_instance_of::<Stopped>(py) => return Ok(0),
                result => result.map_err(broken)?,
            };
            let (writer, remark): (Bound<'_, BatchWriter>, Bound<'_, PyBytes>) =
                result.extract().map_err(broken)?;
            let writer = writer.get();
            let pickle = writer.pickle.as_ref().map(|pickle| Bytes::new(pickle.as_bytes(py)));
            encode(&(&writer.nodes, &writer.fields, pickle, Bytes::new(remark.as_bytes())), note)?;
            writer.write(py, output.bytes_mut(writer.len())?).map_err(broken)?;
            Ok(writer.len())
        })
    }

    fn describe(&self, _item: Option<u64>) -> Option<String> {
        self.crash_stack.clone()
    }
}

/// What the status board calls a sample: its index, or its position if that is no plain number.
fn item_of(index: &Bound<'_, PyAny>, position: usize) -> u64 {
    let number = index.is_exact_instance_of::<pyo3::types::PyInt>().then(|| index.extract::<u64>().ok());
    number.flatten().filter(|&number| number < UNNAMED).unwrap_or(UNNAMED + position as u64)
}

/// The loop over a batch's indices. It is here because it runs for every sample.
#[pyfunction]
pub fn fetch(
    dataset: &Bound<'_, PyAny>,
    indices: &Bound<'_, PyList>,
    samples: &Bound<'_, PyList>,
    worker: Option<&WorkerHandle>,
) -> PyResult<(f64, usize)> {
    let (mut slowest, mut started) = ((Duration::ZERO, 0), Instant::now());
    for (position, index) in indices.iter().enumerate().skip(samples.len()) {
        if let Some(worker) = worker {
            worker.begin(Some(item_of(&index, position)))?;
        }
        samples.append(dataset.get_item(index)?)?;
        let before = std::mem::replace(&mut started, Instant::now());
        slowest = slowest.max((started - before, position));
    }
    Ok((slowest.0.as_secs_f64(), slowest.1))
}
