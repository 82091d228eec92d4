//! The logger process, for a program that is no `ringfeed train`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use numpy::{PyReadonlyArray1, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use ringfeed::internals::{
    Board, BoardKind, Descriptor, ForkGuard, Histogram, MediaContent, MediaRecord, Metrics, OWNER,
    PROGRAM_RING_BYTES, Picture, ProcessHandle, Producer, RESERVED_NAMES, Record, Role, RoleKind, SharedLog,
    Stage, Supervisor, lock, now,
};
use ringfeed::{Error, ErrorKind};

use crate::raised;

const LOGGER: usize = 1;
/// Leaves room in the ring for the name and the framing.
const MAX_CONTENT: usize = PROGRAM_RING_BYTES - (1 << 20);

/// The program's side of a logger that has not been finished.
struct Open {
    board: Board,
    shared_log: SharedLog,
    ring: Producer<Record>,
    /// `None` if another could not be started.
    supervisor: Option<Supervisor>,
    folder_lock: Descriptor,
    /// The warning that the supervisor was replaced, until it is passed on.
    replacement: Option<String>,
    /// Whether the logger was failing to write at the last call.
    was_failing: bool,
}

impl Open {
    fn new(folder: &Path) -> Result<Self, Error> {
        let (folder_lock, board) = (Descriptor::new(lock(folder)?), Board::create(1, 1)?);
        board.describe(BoardKind::Logger, Some(folder));
        let shared_log = SharedLog::append(folder, &board)?.outlasting_write_errors()?;
        let ring = shared_log.ring(OWNER).producer();
        let mut open = Self {
            board,
            shared_log,
            ring,
            supervisor: None,
            folder_lock,
            replacement: None,
            was_failing: false,
        };
        open.supervisor()?;
        Ok(open)
    }

    /// The supervisor, which is started if none is running.
    fn supervisor(&mut self) -> Result<&Supervisor, Error> {
        // Dropping a dead one ends its logger, so that there are never two.
        if self.supervisor.take_if(|supervisor| !supervisor.is_running()).is_some() {
            self.replacement = Some("the logger's supervisor was killed and was replaced".to_owned());
        }
        let supervisor = match self.supervisor.take() {
            Some(supervisor) => supervisor,
            None => self.start()?,
        };
        Ok(self.supervisor.insert(supervisor))
    }

    fn start(&self) -> Result<Supervisor, Error> {
        self.board.failure().map_or(Ok(()), Err)?;
        // With this copy, the folder stays locked until the logger has written what a dead program left.
        let folder_lock = self.folder_lock.with(File::try_clone).map_err(|cause| {
            Error::new(ErrorKind::Io, format_args!("cannot give the logger its folder's lock: {cause}"))
        })?;
        let kept = [self.shared_log.descriptors(), &[folder_lock.as_raw_fd()]].concat();
        let roles = vec![Role::new(RoleKind::Logger, "record", None)];
        let body = Box::new(|process: &ProcessHandle| self.shared_log.serve(process, &mut []));
        // SAFETY: the logger runs no Python, and no other thread of this program writes logs with the
        // libraries that it uses. It needs only the hub, and the files that it opens itself.
        unsafe { Supervisor::fork_isolated(&self.board, roles, body, &kept) }
    }

    /// Returns whether there was room for `record`, and any warning.
    fn try_send(&mut self, record: &Record) -> Result<(bool, Option<String>), Error> {
        self.board.failure().map_or(Ok(()), Err)?;
        let is_sent = self.ring.try_push(record)?;
        // If the supervisor is alive after the push, its logger writes the record whoever dies next.
        self.supervisor()?;
        let is_failing = self.shared_log.is_failing();
        if !is_failing && (!is_sent || self.ring.is_filling()) {
            self.board.ring(LOGGER);
        }
        if !is_sent {
            self.board.stage_times(OWNER).enter(Stage::Logger);
            let waited = self.wait_for_room();
            self.board.stage_times(OWNER).enter(Stage::Own);
            return waited.map(|()| (false, self.notice()));
        }
        if std::mem::replace(&mut self.was_failing, is_failing) || !is_failing {
            return Ok((true, None));
        }
        let warning = |error| format!("{error}; the logger keeps what it is given, and tries again");
        Ok((true, self.shared_log.write_error().map(warning)))
    }

    /// Waits briefly. It fails if the logger cannot write, since then no room may ever come.
    fn wait_for_room(&mut self) -> Result<(), Error> {
        if self.shared_log.is_failing() {
            return self.flush().map(drop);
        }
        let supervisor = self.supervisor()?;
        supervisor.nudge();
        supervisor.has_exited(Duration::from_millis(10));
        Ok(())
    }

    fn flush(&mut self) -> Result<bool, Error> {
        self.supervisor()?.nudge();
        let is_served =
            || self.supervisor.as_ref().is_some_and(Supervisor::is_running) && self.shared_log.has_logger();
        let is_done = self.shared_log.flush(&is_served)?;
        self.board.failure().map_or(Ok(is_done), Err)
    }

    fn notice(&mut self) -> Option<String> {
        self.replacement.take().or_else(|| self.supervisor.as_mut()?.notice())
    }

    /// Writes what is left. If that fails, a logger goes on trying.
    fn finish(&mut self) -> Result<(), Error> {
        self.supervisor = None;
        self.shared_log.drain_here().inspect_err(|_| _ = self.supervisor())
    }
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Logger {
    board: Board,
    fork_guard: ForkGuard,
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
        if !self.fork_guard.is_here() {
            return Err(PyRuntimeError::new_err("this logger belongs to the process that made it"));
        }
        let outcome = py.detach(|| crate::lock(&self.open).as_mut().map(action));
        outcome.ok_or_else(|| PyValueError::new_err("the logger is finished"))?.map_err(raised)
    }

    /// Waits only if the ring is full.
    fn send(&self, py: Python<'_>, record: &Record) -> PyResult<()> {
        loop {
            let (is_sent, warning) = self.with(py, |open| open.try_send(record))?;
            if let Some(warning) = warning {
                py.import("ringfeed._common.warning")?.call_method1("warn", (warning,))?;
            }
            if is_sent {
                return Ok(());
            }
            py.check_signals()?;
        }
    }

    fn show(&self, py: Python<'_>, name: String, step: u64, content: MediaContent) -> PyResult<()> {
        self.send(py, &Record::MediaRecord(MediaRecord { step, time: now(), name, content }))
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
            let open = Open::new(&folder)?;
            Ok(Self {
                board: open.board.unnamed(),
                fork_guard: ForkGuard::here(),
                open: Mutex::new(Some(open)),
            })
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
        self.board.stage_times(OWNER).enter(if is_blocked { Stage::Logger } else { Stage::Own });
    }

    fn text(&self, py: Python<'_>, name: String, text: String, step: u64) -> PyResult<()> {
        check_size(&name, text.len())?;
        self.show(py, name, step, MediaContent::Text(text))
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
        self.show(py, name, step, MediaContent::Image(Picture { shape, pixels: pixels.as_slice()?.to_vec() }))
    }

    fn histogram(&self, py: Python<'_>, name: String, values: Values<'_>, step: u64) -> PyResult<()> {
        let histogram = match values {
            Values::Single(values) => Histogram::of(values.as_slice()?),
            Values::Double(values) => Histogram::of(values.as_slice()?),
        };
        self.show(py, name, step, MediaContent::Histogram(histogram))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, Open::flush)
    }

    fn notice(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.with(py, |open| Ok(open.notice()))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let finish = || {
            let mut open = crate::lock(&self.open);
            open.as_mut().map_or(Ok(()), Open::finish)?;
            *open = None;
            Ok(())
        };
        if self.fork_guard.is_here() { py.detach(finish).map_err(raised) } else { Ok(()) }
    }
}
