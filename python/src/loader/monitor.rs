//! What a loader's trainer tells the status board.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfeed::internals::{self, Board, ForkGuard, Remedy};

use super::group::WorkerGroup;
use crate::lock;

/// An epoch with no workers gets a board at this age, by when making one is a negligible part of it.
const WORTH_A_BOARD: Duration = Duration::from_millis(50);

/// The batches of all loaders of this process. Boards last an epoch, so each shows this total.
static DELIVERED: AtomicU64 = AtomicU64::new(0);

/// Marks `board` as a Python loader's, and gives it the count of batches so far.
pub fn describe(board: &Board) {
    board.describe_python_loader(DELIVERED.load(Relaxed));
}

#[pyclass(frozen, module = "ringfeed._native")]
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    #[pyo3(name = "SAMPLER")]
    Sampler,
    #[pyo3(name = "START")]
    Start,
    #[pyo3(name = "TRANSFORM")]
    Transform,
}

#[pyfunction]
#[pyo3(signature = (stage, call, /, *arguments))]
pub fn staged<'py>(
    stage: &Stage,
    call: &Bound<'py, PyAny>,
    arguments: &Bound<'py, pyo3::types::PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let stage = match stage {
        Stage::Sampler => internals::Stage::Sampler,
        Stage::Start => internals::Stage::Start,
        Stage::Transform => internals::Stage::Transform,
    };
    stage.time(|| call.call1(arguments))
}

fn remedy(name: &str) -> PyResult<Remedy> {
    match name {
        "persistent_workers" => Ok(Remedy::PersistentWorkers),
        "compile" => Ok(Remedy::Compile),
        "native_transforms" => Ok(Remedy::NativeTransforms),
        "collate" => Ok(Remedy::Collate),
        _ => Err(PyValueError::new_err(format!("there is no remedy called {name}"))),
    }
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct LoaderMonitor {
    board: Mutex<Option<Board>>,
    /// When an epoch with no workers began. An epoch with workers has `None`, and uses their board.
    opened: Option<Instant>,
    fork_guard: ForkGuard,
    remedies: Vec<Remedy>,
}

#[pymethods]
impl LoaderMonitor {
    #[new]
    #[pyo3(signature = (group, remedies = Vec::new()))]
    fn new(group: Option<&WorkerGroup>, remedies: Vec<String>) -> PyResult<Self> {
        let remedies = remedies.iter().map(|name| remedy(name)).collect::<PyResult<Vec<_>>>()?;
        let (board, opened) = (group.map(WorkerGroup::board), group.is_none().then(Instant::now));
        if let Some(board) = &board {
            board.offer(remedies.clone());
        }
        Ok(Self { board: board.into(), opened, fork_guard: ForkGuard::here(), remedies })
    }

    fn with_timer<'py>(
        &self,
        peek: &Bound<'py, PyAny>,
        end: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Some(board) = self.board() else { return peek.call0() };
        let batch = board.owner_times().with_timer(|| match self.opened {
            Some(_) => internals::Stage::Reading.time(|| peek.call0()),
            None => peek.call0(),
        })?;
        if !batch.is(end) {
            board.set_count(DELIVERED.fetch_add(1, Relaxed) + 1);
        }
        Ok(batch)
    }
}

impl LoaderMonitor {
    fn board(&self) -> Option<Board> {
        if !self.fork_guard.is_here() {
            return None;
        }
        let mut board = lock(&self.board);
        if board.is_none() && self.opened.is_some_and(|opened| opened.elapsed() > WORTH_A_BOARD) {
            let new = Board::create(0, 1).ok()?;
            describe(&new);
            new.offer(self.remedies.clone());
            *board = Some(new);
        }
        board.clone()
    }
}
