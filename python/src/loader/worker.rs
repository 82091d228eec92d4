//! A worker's side of a pool.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use ringfeed::internals::{
    Board, Body, EnvWorker, Heartbeat, Output, ProcessHandle, UNNAMED, Work, WorkerQueues, encode, run_jobs,
    serve,
};
use ringfeed::{Error, ErrorKind};
use serde_bytes::Bytes;

use crate::batch::native::NativeBatch;
use crate::batch::writer::BatchWriter;
use crate::env::python_envs::{Attached, PythonEnvs};
use crate::interpreter::reviving;
use crate::jobs::Errand;
use crate::raised;

pyo3::create_exception!(ringfeed._native, Stopped, PyBaseException);

#[pyclass(frozen, module = "ringfeed._native")]
pub struct WorkerHandle {
    board: Board,
    lanes: WorkerQueues,
    #[pyo3(get)]
    lane: usize,
}

pub fn broken(error: PyErr) -> Error {
    Error::new(ErrorKind::Process, format_args!("a worker failed: {error}"))
}

/// What each worker runs: `life`, with its station.
pub fn body<'a>(lanes: WorkerQueues, life: &'a Bound<'_, PyAny>) -> Body<'a> {
    reviving(Box::new(move |process| {
        life.call1((WorkerHandle::new(process.board(), &lanes, process.index() - 1),))
            .map(drop)
            .map_err(broken)
    }))
}

impl WorkerHandle {
    pub fn new(board: &Board, lanes: &WorkerQueues, lane: usize) -> Self {
        Self { board: board.clone(), lanes: lanes.clone(), lane }
    }
}

#[pymethods]
impl WorkerHandle {
    fn begin(&self, item: Option<u64>) -> PyResult<()> {
        Heartbeat::of(&self.board, 1 + self.lane)
            .begin(item)
            .then_some(())
            .ok_or_else(|| Stopped::new_err(()))
    }

    fn serve(&self, py: Python<'_>, work: Py<PyAny>, last_words: Option<String>) -> PyResult<()> {
        let mut work = Callable { work, last_words };
        // The data set's own threads go on while this one waits.
        py.detach(|| serve(&self.lanes, &ProcessHandle::new(&self.board, 1 + self.lane), &mut work))
            .map_err(raised)
    }

    fn work(&self, py: Python<'_>, work: Py<PyAny>, last_words: Option<String>) -> PyResult<()> {
        let mut errand = Errand { work, last_words };
        py.detach(|| run_jobs(&self.lanes, &ProcessHandle::new(&self.board, 1 + self.lane), &mut errand))
            .map_err(raised)
    }

    fn keep(&self, py: Python<'_>, herd: Py<PyAny>, last_words: Option<String>) -> PyResult<()> {
        let keep = || {
            let process = ProcessHandle::new(&self.board, 1 + self.lane);
            serve(
                &self.lanes,
                &process,
                &mut Attached(EnvWorker::new(PythonEnvs::new(herd), process.predecessor(), last_words)),
            )
        };
        py.detach(keep).map_err(raised)
    }
}

struct Callable {
    work: Py<PyAny>,
    /// The Python stack of the seat's previous occupant as it died.
    last_words: Option<String>,
}

/// What the work returns to have a batch read into the slot: that, its indices, and a function that
/// is told how it went and returns what the work otherwise would.
type Direct<'py> = (Bound<'py, NativeBatch>, Vec<Bound<'py, PyAny>>, Bound<'py, PyAny>);

impl Work for Callable {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize, Error> {
        Python::attach(|py| {
            let mut result = self.work.bind(py).call1((PyBytes::new(py, input),));
            if let Some(Ok((reading, indices, finish))) = result
                .as_ref()
                .ok()
                .filter(|answer| answer.len().is_ok_and(|len| len == 3))
                .map(|answer| answer.extract::<Direct<'_>>())
            {
                let items: Vec<_> =
                    indices.iter().enumerate().map(|(position, index)| item_of(index, position)).collect();
                let begin = &mut |position: usize| {
                    heartbeat.begin(Some(items[position])).then_some(()).ok_or_else(|| Stopped::new_err(()))
                };
                let slot = output.bytes_mut(reading.get().writer.get().len())?;
                result = reading.get().fill(slot, begin).and_then(|slowest| finish.call1((slowest,)));
            }
            let result = match result {
                Err(error) if error.is_instance_of::<Stopped>(py) => return Ok(0),
                result => result.map_err(broken)?,
            };
            let (draft, remark): (Bound<'_, BatchWriter>, Bound<'_, PyBytes>) =
                result.extract().map_err(broken)?;
            let draft = draft.get();
            let pickle = draft.pickle.as_ref().map(|pickle| Bytes::new(pickle.as_bytes(py)));
            encode(&(&draft.nodes, &draft.fields, pickle, Bytes::new(remark.as_bytes())), note)?;
            draft.write(py, output.bytes_mut(draft.len())?).map_err(broken)?;
            Ok(draft.len())
        })
    }

    fn describe(&self, _item: Option<u64>) -> Option<String> {
        self.last_words.clone()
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
    station: Option<&WorkerHandle>,
) -> PyResult<(f64, usize)> {
    let (mut slowest, mut started) = ((Duration::ZERO, 0), Instant::now());
    for (position, index) in indices.iter().enumerate().skip(samples.len()) {
        if let Some(station) = station {
            station.begin(Some(item_of(&index, position)))?;
        }
        samples.append(dataset.get_item(index)?)?;
        let before = std::mem::replace(&mut started, Instant::now());
        slowest = slowest.max((started - before, position));
    }
    Ok((slowest.0.as_secs_f64(), slowest.1))
}
