//! The logger process, for a program that is no `ringfeed train`.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use numpy::{PyReadonlyArray1, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use ringfeed::Error;
use ringfeed::internals::{
    Board, BoardKind, Content, Descriptor, Exhibit, Histogram, Hub, Lineage, Metrics, OWNER,
    PROGRAM_RING_BYTES, Picture, Producer, RESERVED_NAMES, Record, Role, Stage, Supervisor, lock, now,
};

use crate::raised;

const LOGGER: usize = 1;
/// Leaves room in the ring for the name and the framing.
const MAX_CONTENT: usize = PROGRAM_RING_BYTES - (1 << 20);

struct Open {
    hub: Hub,
    ring: Producer<Record>,
    supervisor: Supervisor,
    _lock: Descriptor,
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Logger {
    board: Board,
    lineage: Lineage,
    open: Mutex<Option<Open>>,
}

#[derive(FromPyObject)]
enum Values<'py> {
    Single(PyReadonlyArray1<'py, f32>),
    Double(PyReadonlyArray1<'py, f64>),
}

impl Logger {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&mut Open) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        if !self.lineage.is_here() {
            return Err(PyRuntimeError::new_err("this logger belongs to the process that made it"));
        }
        let outcome = py.detach(|| crate::lock(&self.open).as_mut().map(action));
        outcome.ok_or_else(|| PyValueError::new_err("the logger is finished"))?.map_err(raised)
    }

    /// Waits only if the ring is full.
    fn send(&self, py: Python<'_>, record: &Record) -> PyResult<()> {
        let try_send = |open: &mut Open| {
            self.board.failure().map_or(Ok(()), Err)?;
            let is_sent = open.ring.try_push(record)?;
            if !is_sent || open.ring.is_filling() {
                self.board.ring(LOGGER);
            }
            if !is_sent {
                open.supervisor.check()?;
                self.blocked(true);
                open.supervisor.has_exited(Duration::from_millis(10));
                self.blocked(false);
            }
            Ok(is_sent)
        };
        while !self.with(py, try_send)? {
            py.check_signals()?;
        }
        Ok(())
    }

    fn show(&self, py: Python<'_>, name: String, step: u64, content: Content) -> PyResult<()> {
        self.send(py, &Record::Exhibit(Exhibit { step, time: now(), name, content }))
    }
}

/// Such as `loss`, `train_loss` or `Loss/train`.
fn is_training_loss(name: &str) -> bool {
    let mut words = name
        .split(['/', '_', ' ', '.', '-'])
        .filter(|word| !["train", "training"].iter().any(|known| word.eq_ignore_ascii_case(known)));
    words.next().is_some_and(|word| word.eq_ignore_ascii_case("loss")) && words.next().is_none()
}

fn check_size(name: &str, len: usize) -> PyResult<()> {
    let refusal =
        || PyValueError::new_err(format!("{name:?} has {len} bytes, and the limit is {MAX_CONTENT}"));
    (len <= MAX_CONTENT).then_some(()).ok_or_else(refusal)
}

#[pymethods]
impl Logger {
    #[new]
    fn new(folder: PathBuf) -> PyResult<Self> {
        let start = || {
            let (lock, board) = (Descriptor::new(lock(&folder)?), Board::create(1, 1)?);
            board.describe(BoardKind::Logger, Some(&folder));
            let hub = Hub::append(&folder, &board)?;
            let roles = vec![Role::new("logger", "record", None)];
            // SAFETY: the logger runs no Python, and no other thread of this program writes logs
            // with the libraries that it uses.
            let supervisor = unsafe {
                Supervisor::fork_unchecked(&board, roles, Box::new(|seat| hub.serve(seat, &mut [])))
            }?;
            let open = Open { ring: hub.ring(OWNER).producer(), hub, supervisor, _lock: lock };
            Ok(Self { board: board.unnamed(), lineage: Lineage::here(), open: Mutex::new(Some(open)) })
        };
        start().map_err(raised)
    }

    fn scalars(&self, py: Python<'_>, values: Vec<(String, f64)>, step: u64) -> PyResult<()> {
        if let Some((name, _)) = values.iter().find(|(name, _)| RESERVED_NAMES.contains(&name.as_str())) {
            return Err(PyValueError::new_err(format!(
                "metrics.jsonl uses the name {name:?} itself; choose another"
            )));
        }
        if let Some((_, loss)) = values.iter().find(|(name, _)| is_training_loss(name)) {
            self.board.set_loss(*loss);
        }
        self.send(py, &Record::Metrics(Metrics { step, time: now(), values }))
    }

    fn blocked(&self, is_blocked: bool) {
        self.board.account(OWNER).enter(if is_blocked { Stage::Logger } else { Stage::Own });
    }

    fn text(&self, py: Python<'_>, name: String, text: String, step: u64) -> PyResult<()> {
        check_size(&name, text.len())?;
        self.show(py, name, step, Content::Text(text))
    }

    fn image(
        &self,
        py: Python<'_>,
        name: String,
        pixels: PyReadonlyArray3<'_, u8>,
        step: u64,
    ) -> PyResult<()> {
        check_size(&name, pixels.len())?;
        let shape = [0, 1, 2].map(|axis| pixels.shape()[axis] as u32);
        self.show(py, name, step, Content::Image(Picture { shape, pixels: pixels.as_slice()?.to_vec() }))
    }

    fn histogram(&self, py: Python<'_>, name: String, values: Values<'_>, step: u64) -> PyResult<()> {
        let histogram = match values {
            Values::Single(values) => Histogram::of(values.as_slice()?),
            Values::Double(values) => Histogram::of(values.as_slice()?),
        };
        self.show(py, name, step, Content::Histogram(histogram))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, |Open { hub, supervisor, .. }| {
            supervisor.nudge();
            let is_done = hub.flush(&|| supervisor.is_running() && hub.has_logger())?;
            supervisor.check().map(|()| is_done)
        })
    }

    fn notice(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.with(py, |open| Ok(open.supervisor.notice()))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let finish = || {
            let open = crate::lock(&self.open).take();
            open.map_or(Ok(()), |Open { hub, supervisor, _lock, .. }| {
                drop(supervisor);
                hub.drain_here()
            })
        };
        if self.lineage.is_here() { py.detach(finish).map_err(raised) } else { Ok(()) }
    }
}
