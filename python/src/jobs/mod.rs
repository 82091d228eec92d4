//! Both sides of `ringfeed.WorkerGroup`. A job's input and its output are each a pickle and its arrays.

mod chunk;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator};
use ringfeed::Error;
use ringfeed::internals::{
    self, Attempted, JobResult, JobWaiter, OWNER, Output, RetryPolicy, Task, decode_prefix, encode,
};
use serde_bytes::Bytes;

use crate::batch::array::Array;
use crate::batch::reader::BatchReader;
use crate::batch::structure::Field;
use crate::batch::writer::BatchWriter;
use crate::loader::group::WorkerGroup;
use crate::loader::worker::broken;
use crate::{lock, raised};

/// The note of an output that is a chunk's records. A manifest is longer, and a plain pickle has no note.
const CHUNK_NOTE: &[u8] = b"c";

/// The jobs in flight, the retries, the backups, and each worker's jobs, median and 95th percentile.
type Status = (usize, u64, u64, Vec<(u64, f64, f64)>);

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Scheduler {
    /// Whoever holds this keeps the interpreter throughout, so no thread waits for it while holding that.
    ledger: Mutex<Option<internals::Scheduler>>,
    waiter: Mutex<Option<JobWaiter>>,
    has_news: AtomicBool,
}

impl Scheduler {
    fn with<T>(&self, action: impl FnOnce(&mut internals::Scheduler) -> Result<T, Error>) -> PyResult<T> {
        let outcome = lock(&self.ledger).as_mut().map(action);
        outcome.ok_or_else(|| PyRuntimeError::new_err("the pool is closed"))?.map_err(raised)
    }
}

#[pymethods]
impl Scheduler {
    #[new]
    fn new(pool: &WorkerGroup, retries: u32, backups: bool) -> PyResult<Self> {
        let (dispatcher, supervisor) = pool.hand_over()?;
        let jobs = internals::Scheduler::new(dispatcher, supervisor, RetryPolicy { retries, backups });
        let waiter = Some(jobs.waiter()).into();
        Ok(Self { ledger: Some(jobs).into(), waiter, has_news: AtomicBool::new(false) })
    }

    #[staticmethod]
    fn window(workers: usize) -> usize {
        internals::Scheduler::window(workers)
    }

    fn wants_more(&self) -> PyResult<bool> {
        self.with(|jobs| Ok(jobs.wants_more()))
    }

    /// An input is a head that describes the arrays, then the arrays, and then the pickle.
    #[pyo3(signature = (job, pickle, arrays, serials = Vec::new()))]
    fn submit(
        &self,
        job: u64,
        pickle: &Bound<'_, PyBytes>,
        arrays: Vec<Array<'_>>,
        serials: Vec<u64>,
    ) -> PyResult<()> {
        let (py, pickle) = (pickle.py(), pickle.as_bytes());
        let (mut draft, mut head) = (BatchWriter::default(), Vec::new());
        draft.add_arrays(arrays)?;
        encode(&(&draft.fields, &serials), &mut head).map_err(raised)?;
        let fill = |place: &mut [u8]| {
            let (start, rest) = place.split_at_mut(head.len());
            let (values, end) = rest.split_at_mut(draft.len());
            end.copy_from_slice(pickle);
            // Workers only read an input, so its slot may still have these arrays from an earlier job.
            if !serials.is_empty() && *start == *head {
                return Ok(());
            }
            start.fill(0);
            // Copying an array that is not contiguous could let go of the interpreter, so Python has done that.
            draft.write(py, values).map_err(broken)?;
            start.copy_from_slice(&head);
            Ok(())
        };
        self.with(|jobs| jobs.submit(job, head.len() + draft.len() + pickle.len(), fill))
    }

    fn inherit(&self, job: u64, deaths: Vec<String>) {
        if let Some(jobs) = lock(&self.ledger).as_mut() {
            jobs.inherit(job, deaths);
        }
    }

    fn collect(&self, py: Python<'_>) -> PyResult<Vec<(u64, Py<PyAny>)>> {
        let mut ended = Vec::new();
        self.has_news.store(false, SeqCst);
        self.with(|jobs| jobs.tend(&mut ended))?;
        let object = |result| match result {
            JobResult::Done { bytes, note } if note.is_empty() => {
                Ok(PyBytes::new(py, &bytes[..note.start]).into_any().unbind())
            }
            JobResult::Done { bytes, note } if bytes[note.clone()] == *CHUNK_NOTE => {
                (chunk::read(py, &bytes[..note.start])?, Vec::<String>::new()).into_py_any(py)
            }
            JobResult::Done { bytes, note } => {
                Ok(Py::new(py, BatchReader::new(py, bytes, note.start)?)?.into_any())
            }
            JobResult::Lost { history, saved } => {
                (chunk::read(py, saved.as_deref().unwrap_or_default())?, history).into_py_any(py)
            }
            JobResult::Failed(error) => Err(raised(error)),
        };
        let object = |result| object(result).unwrap_or_else(|error: PyErr| error.into_value(py).into_any());
        Ok(ended.into_iter().map(|(job, result)| (job, object(result))).collect())
    }

    fn wait(&self, py: Python<'_>, is_busy: bool) {
        py.detach(|| {
            lock(&self.waiter).iter().for_each(|bell| bell.wait(is_busy, || self.has_news.load(SeqCst)))
        });
    }

    fn ring(&self) {
        self.has_news.store(true, SeqCst);
        lock(&self.ledger).iter().for_each(|jobs| jobs.board().ring(OWNER));
    }

    fn notice(&self) -> PyResult<Option<String>> {
        self.with(|jobs| Ok(jobs.notice()))
    }

    fn cancel(&self, job: u64) -> bool {
        lock(&self.ledger).as_mut().is_some_and(|jobs| jobs.cancel(job))
    }

    fn is_running(&self, job: u64) -> bool {
        lock(&self.ledger).as_ref().is_some_and(|jobs| jobs.is_running(job))
    }

    fn status(&self) -> Option<Status> {
        let status = lock(&self.ledger).as_ref()?.status(0, 0);
        let workers = status
            .workers
            .iter()
            .map(|worker| (worker.jobs, worker.median.as_secs_f64(), worker.p95.as_secs_f64()));
        Some((status.in_flight, status.retries, status.backups, workers.collect()))
    }

    fn close(&self, py: Python<'_>) {
        let jobs = lock(&self.ledger).take();
        lock(&self.waiter).take();
        py.detach(move || jobs.iter().for_each(internals::Scheduler::stop));
    }
}

/// What a worker's Python code makes of one call.
pub struct Answer<'py> {
    pub has_failed: bool,
    /// The result or the exception, without its arrays.
    pub pickle: Bound<'py, PyBytes>,
    /// The arrays.
    pub draft: BatchWriter,
}

impl<'py> Answer<'py> {
    pub fn of(answer: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (has_failed, pickle, arrays) =
            answer.extract::<(bool, Bound<'py, PyBytes>, Vec<Array<'py>>)>()?;
        let mut draft = BatchWriter::default();
        draft.add_arrays(arrays)?;
        Ok(Self { has_failed, pickle, draft })
    }
}

/// Calls `work` for each job. It returns an [`Answer`], or for a chunk an iterator of them.
pub struct Errand {
    pub work: Py<PyAny>,
    pub last_words: Option<String>,
}

impl Task for Errand {
    fn run(&mut self, input: &[u8], output: &mut dyn Output, note: &mut Vec<u8>) -> Result<Attempted, Error> {
        let ((fields, _serials), rest) = decode_prefix::<(Vec<Field>, Vec<u64>)>(input)?;
        let (values, pickle) = rest.split_at(fields.last().map_or(0, |field| field.range().end));
        Python::attach(|py| {
            let call = || {
                // The function may keep or change its arguments, and a retry needs them as they were.
                let arrays =
                    fields.iter().map(|field| field.copied(py, values)).collect::<PyResult<Vec<_>>>()?;
                self.work.bind(py).call1((PyBytes::new(py, pickle), arrays))
            };
            let answer = call().map_err(broken)?;
            if let Ok(answers) = answer.cast::<PyIterator>() {
                note.extend(CHUNK_NOTE);
                return chunk::write(answers, output);
            }
            let Answer { has_failed, pickle, draft } = Answer::of(&answer).map_err(broken)?;
            let pickle = pickle.as_bytes();
            if draft.fields.is_empty() {
                output.bytes_mut(pickle.len())?.copy_from_slice(pickle);
                return Ok(Attempted { len: pickle.len(), has_failed });
            }
            encode(&(&draft.nodes, &draft.fields, None::<&Bytes>, Bytes::new(pickle)), note)?;
            draft.write(py, output.bytes_mut(draft.len())?).map_err(broken)?;
            Ok(Attempted { len: draft.len(), has_failed })
        })
    }

    fn last_words(&self) -> Option<String> {
        self.last_words.clone()
    }
}
