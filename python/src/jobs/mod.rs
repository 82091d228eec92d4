//! Both sides of `ringfeed.Pool`. A job's input and its output are each a pickle and its arrays.

mod chunk;

use pyo3::IntoPyObjectExt;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator};
use ringfeed::Error;
use ringfeed::internals::{Attempted, JobResult, Output, SharedScheduler, Task, decode_prefix, encode};
use serde_bytes::Bytes;

use crate::batch::array::Array;
use crate::batch::reader::BatchReader;
use crate::batch::structure::Field;
use crate::batch::writer::BatchWriter;
use crate::loader::group::WorkerGroup;
use crate::loader::worker::broken;
use crate::raised;

/// The note of an output that is a chunk's records. A manifest is longer, and a plain pickle has no note.
const CHUNK_NOTE: &[u8] = b"c";

/// The jobs in flight, the retries, the backups, and each worker's jobs, median and 95th percentile.
type Status = (usize, u64, u64, Vec<(u64, f64, f64)>);

/// Whoever uses the scheduler keeps the interpreter throughout. So no thread waits for the interpreter while it
/// holds the scheduler, and no fork copies that locked.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Scheduler(SharedScheduler);

/// What Python gets for a job's result. An error is a value too.
fn result_object(py: Python<'_>, result: JobResult) -> Py<PyAny> {
    let convert = || match result {
        JobResult::Done { bytes, note } if note.is_empty() => {
            PyBytes::new(py, &bytes[..note.start]).into_py_any(py)
        }
        JobResult::Done { bytes, note } if bytes[note.clone()] == *CHUNK_NOTE => {
            (chunk::read(py, &bytes[..note.start])?, Vec::<String>::new()).into_py_any(py)
        }
        JobResult::Done { bytes, note } => BatchReader::new(py, bytes, note.start)?.into_py_any(py),
        JobResult::Lost { history, saved } => {
            (chunk::read(py, saved.as_deref().unwrap_or_default())?, history).into_py_any(py)
        }
        JobResult::Failed(error) => Err(raised(error)),
    };
    convert().unwrap_or_else(|error| error.into_value(py).into_any())
}

#[pymethods]
impl Scheduler {
    #[new]
    fn new(group: &WorkerGroup, retries: u32, backups: bool) -> PyResult<Self> {
        Ok(Self(SharedScheduler::new(group.hand_over()?, retries, backups)))
    }

    fn wants_more(&self) -> PyResult<bool> {
        self.0.with(|scheduler| scheduler.wants_more()).map_err(raised)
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
        let (mut writer, mut head) = (BatchWriter::default(), Vec::new());
        writer.add_arrays(arrays)?;
        encode(&(&writer.fields, &serials), &mut head).map_err(raised)?;
        let fill = |place: &mut [u8]| {
            let (start, rest) = place.split_at_mut(head.len());
            let (values, end) = rest.split_at_mut(writer.len());
            end.copy_from_slice(pickle);
            // Workers only read an input, so its slot may still have these arrays from an earlier job.
            if !serials.is_empty() && *start == *head {
                return Ok(());
            }
            start.fill(0);
            // Copying an array that is not contiguous could let go of the interpreter, so Python has done that.
            writer.write(py, values).map_err(broken)?;
            start.copy_from_slice(&head);
            Ok(())
        };
        let len = head.len() + writer.len() + pickle.len();
        self.0.with(|scheduler| scheduler.submit(job, len, fill)).flatten().map_err(raised)
    }

    fn inherit(&self, job: u64, deaths: Vec<String>) {
        let _ = self.0.with(|scheduler| scheduler.inherit(job, deaths));
    }

    fn tend(&self, turn: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, mut last) = (turn.py(), Ok(true));
        let call = |ended: Vec<_>, warnings| {
            let ended: Vec<_> =
                ended.into_iter().map(|(job, result)| (job, result_object(py, result))).collect();
            last = turn.call1((ended, warnings)).and_then(|goes_on| goes_on.is_truthy());
            matches!(last, Ok(true))
        };
        let outcome = self.0.tend(call, |sleep| py.detach(sleep));
        last?;
        outcome.map_err(raised)
    }

    fn wake(&self) {
        self.0.wake();
    }

    fn cancel(&self, job: u64) -> bool {
        self.0.with(|scheduler| scheduler.cancel(job)).unwrap_or(false)
    }

    fn abort(&self, job: u64) -> PyResult<()> {
        self.0.with(|scheduler| scheduler.abort(job)).map_err(raised)
    }

    fn use_workers(&self, count: usize) -> PyResult<()> {
        self.0.with(|scheduler| scheduler.use_workers(count)).map_err(raised)
    }

    fn is_running(&self, job: u64) -> bool {
        self.0.with(|scheduler| scheduler.is_running(job)).unwrap_or(false)
    }

    fn status(&self) -> Status {
        let status = self.0.status(0, 0);
        let workers = status
            .workers
            .iter()
            .map(|worker| (worker.jobs, worker.median.as_secs_f64(), worker.p95.as_secs_f64()));
        (status.in_flight, status.retries, status.backups, workers.collect())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(self.0.close());
    }
}

/// What a worker's Python code makes of one call.
pub struct Answer<'py> {
    pub has_failed: bool,
    /// The result or the exception, without its arrays.
    pub pickle: Bound<'py, PyBytes>,
    /// The arrays.
    pub writer: BatchWriter,
}

impl<'py> Answer<'py> {
    pub fn of(answer: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (has_failed, pickle, arrays) =
            answer.extract::<(bool, Bound<'py, PyBytes>, Vec<Array<'py>>)>()?;
        let mut writer = BatchWriter::default();
        writer.add_arrays(arrays)?;
        Ok(Self { has_failed, pickle, writer })
    }
}

/// Calls `work` for each job. It returns an [`Answer`], or for a chunk an iterator of them.
pub struct PythonTask {
    pub work: Py<PyAny>,
    pub crash_stack: Option<String>,
}

impl Task for PythonTask {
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
            let Answer { has_failed, pickle, writer } = Answer::of(&answer).map_err(broken)?;
            let pickle = pickle.as_bytes();
            if writer.fields.is_empty() {
                output.bytes_mut(pickle.len())?.copy_from_slice(pickle);
                return Ok(Attempted { len: pickle.len(), has_failed });
            }
            encode(&(&writer.nodes, &writer.fields, None::<&Bytes>, Bytes::new(pickle)), note)?;
            writer.write(py, output.bytes_mut(writer.len())?).map_err(broken)?;
            Ok(Attempted { len: writer.len(), has_failed })
        })
    }

    fn crash_stack(&self) -> Option<String> {
        self.crash_stack.clone()
    }
}
