//! The trainer's side of a worker group.
//!
//! No method runs a Python signal handler. Each wait is one short sleep, after which Python runs them
//! between two calls, when its own state is consistent.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringfeed::Error;
use ringfeed::internals::policy::{Blame, judge_deaths};
use ringfeed::internals::{self, Board, ForkGuard, GroupSpec, Outcome, Stage};

use super::worker::{WorkerHandle, broken};
use crate::batch::reader::BatchReader;
use crate::interpreter::{forking, revive};
use crate::{lock, raised};

/// How long closing waits for a worker that is in the middle of a sample.
const PATIENCE: Duration = Duration::from_millis(250);

/// The threads that wait for busy workers of closed groups, each with the process that started it. Whoever
/// holds the lock holds the interpreter too, so no fork copies it locked.
static CLOSING: Mutex<Vec<(ForkGuard, JoinHandle<()>)>> = Mutex::new(Vec::new());

#[pyclass(frozen, module = "ringfeed._native")]
pub struct WorkerGroup {
    /// The board can be read while another thread waits, and after the group is closed.
    board: Board,
    fork_guard: ForkGuard,
    group: Mutex<Option<internals::WorkerGroup>>,
    /// The bytes of the largest result so far.
    largest: AtomicUsize,
    /// Whether another thread has called `wake` since the last wait.
    is_called: AtomicBool,
}

#[pyclass(frozen, get_all, module = "ringfeed._native")]
pub struct DeathReport {
    story: String,
    item: Option<u64>,
    is_bad_item: bool,
    is_timeout: bool,
    stack: Option<String>,
}

#[pymethods]
impl DeathReport {
    #[new]
    fn new(
        story: String,
        item: Option<u64>,
        is_bad_item: bool,
        is_timeout: bool,
        stack: Option<String>,
    ) -> Self {
        Self { story, item, is_bad_item, is_timeout, stack }
    }
}

impl From<internals::DeathReport> for DeathReport {
    fn from(report: internals::DeathReport) -> Self {
        let (blame, story) = judge_deaths(&report, "{place}");
        Self {
            story,
            item: report.death.item,
            is_bad_item: blame == Blame::Item,
            is_timeout: report.death.is_timeout(),
            stack: report.label,
        }
    }
}

impl WorkerGroup {
    fn new(spec: GroupSpec, timeout: f64) -> PyResult<Self> {
        let deadline = Duration::try_from_secs_f64(timeout).ok().filter(|limit| !limit.is_zero());
        let group = internals::WorkerGroup::new(spec.deadline(deadline)).map_err(raised)?;
        Ok(Self {
            board: group.board().unnamed(),
            fork_guard: ForkGuard::here(),
            group: Mutex::new(Some(group)),
            largest: AtomicUsize::new(0),
            is_called: AtomicBool::new(false),
        })
    }

    /// Runs `action`, which must not need the interpreter: another thread may hold that while it waits here.
    fn with<T>(&self, action: impl FnOnce(&mut internals::WorkerGroup) -> Result<T, Error>) -> PyResult<T> {
        if !self.fork_guard.is_here() {
            return Err(PyRuntimeError::new_err("this iterator belongs to the process that made it"));
        }
        let outcome = lock(&self.group).as_mut().map(action);
        outcome.ok_or_else(|| PyRuntimeError::new_err("the loader's workers were closed"))?.map_err(raised)
    }

    pub fn board(&self) -> Board {
        self.board.clone()
    }

    /// Gives the workers to another owner.
    pub fn hand_over(&self) -> PyResult<internals::WorkerGroup> {
        lock(&self.group).take().ok_or_else(|| PyRuntimeError::new_err("the workers were closed"))
    }
}

fn take_all(group: &mut internals::WorkerGroup, outcomes: &mut Vec<(u64, Outcome)>) -> Result<(), Error> {
    while let Some(taken) = group.take(0..u64::MAX)? {
        outcomes.push((taken.key, taken.outcome));
    }
    Ok(())
}

/// What each worker runs: `main`, with its handle.
///
/// # Safety
///
/// Only workers whose supervisor was forked inside [`forking`] may run it.
unsafe fn body<'a>(
    main: &'a Bound<'_, PyAny>,
) -> Box<dyn FnMut(internals::WorkerHandle) -> Result<(), Error> + 'a> {
    Box::new(move |worker| {
        // SAFETY: passed on to the caller. Each worker calls its body once.
        unsafe { revive() };
        main.call1((WorkerHandle::new(worker),)).map_err(broken)?;
        Ok(())
    })
}

#[pymethods]
impl WorkerGroup {
    #[staticmethod]
    #[pyo3(signature = (workers, window, timeout, *, is_listed = true))]
    fn prefetchers(
        workers: (usize, usize),
        window: (usize, usize),
        timeout: f64,
        is_listed: bool,
    ) -> PyResult<Self> {
        let spec = GroupSpec::prefetchers(workers.0, window.0, "sample").growing_to(workers.1, window.1);
        let group = Self::new(spec.listed(is_listed), timeout)?;
        super::monitor::describe(&group.board);
        Ok(group)
    }

    #[staticmethod]
    fn environments(workers: usize, depth: usize, timeout: f64) -> PyResult<Self> {
        Self::new(GroupSpec::environments(workers).deep(depth), timeout)
    }

    #[staticmethod]
    #[pyo3(signature = (workers, timeout, *, is_listed = true))]
    fn jobs(workers: (usize, usize), timeout: f64, is_listed: bool) -> PyResult<Self> {
        Self::new(
            GroupSpec::jobs(workers.1).map_err(raised)?.starting_with(workers.0).listed(is_listed),
            timeout,
        )
    }

    fn fork(&self, main: &Bound<'_, PyAny>) -> PyResult<()> {
        self.board.owner_times().enter(Stage::Start);
        let forked = forking(main.py(), || {
            // SAFETY: see `forking`.
            let forked = self.with(|group| unsafe { group.fork_unchecked(body(main)) });
            // A fork takes long enough for a Ctrl+C, which would be raised in a fork hook and ignored.
            forked.and(main.py().check_signals())
        });
        self.board.owner_times().enter(Stage::Own);
        forked
    }

    fn worker(&self, number: usize) -> PyResult<WorkerHandle> {
        self.with(|group| Ok(WorkerHandle::new(group.worker(number))))
    }

    fn relay_order(&self) -> PyResult<Vec<u8>> {
        self.with(|group| group.relay_order())
    }

    fn adopt_relay(&self, relay: u32) -> PyResult<()> {
        self.with(|group| group.adopt_relay(relay))
    }

    fn submit(&self, key: u64, worker: Option<usize>, job: &[u8]) -> PyResult<()> {
        self.with(|group| group.submit(worker, key, &mut job.to_vec()))
    }

    #[pyo3(signature = (ready, should_wait, limit = None))]
    fn collect(
        &self,
        ready: &Bound<'_, PyDict>,
        should_wait: bool,
        limit: Option<f64>,
    ) -> PyResult<Option<String>> {
        let limit = limit.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let (py, mut outcomes) = (ready.py(), Vec::new());
        let mut taken = self.with(|group| take_all(group, &mut outcomes));
        if should_wait && outcomes.is_empty() && taken.is_ok() {
            taken = py.detach(|| {
                self.with(|group| {
                    group.wait_unless(limit, || self.is_called.load(SeqCst))?;
                    self.is_called.store(false, SeqCst);
                    take_all(group, &mut outcomes)
                })
            });
        }
        for (key, outcome) in outcomes {
            match outcome {
                Outcome::Done { bytes, note } => {
                    self.largest.store(self.largest.load(Relaxed).max(bytes.len()), Relaxed);
                    ready.set_item(key, BatchReader::new(py, bytes, note)?)
                }
                Outcome::Fatal(report) => ready.set_item(key, DeathReport::from(report)),
                Outcome::Failed(error) => ready.set_item(key, raised(error).into_value(py)),
            }?;
        }
        taken?;
        self.with(internals::WorkerGroup::notice)
    }

    fn wake(&self) {
        self.is_called.store(true, SeqCst);
        self.board.ring_owner();
    }

    fn clear(&self) -> PyResult<()> {
        self.with(|group| {
            group.clear();
            Ok(())
        })
    }

    #[getter]
    fn largest_result(&self) -> usize {
        self.largest.load(Relaxed)
    }

    fn rebalance(&self) -> PyResult<()> {
        self.with(internals::WorkerGroup::rebalance)
    }

    fn set_window(&self, window: usize) -> PyResult<()> {
        self.with(|group| {
            group.set_window(window);
            Ok(())
        })
    }

    fn use_workers(&self, count: usize) -> PyResult<()> {
        self.with(|group| {
            group.use_workers(count);
            Ok(())
        })
    }

    fn renew_workers(&self) -> PyResult<bool> {
        self.with(internals::WorkerGroup::renew_workers)
    }

    fn is_usable(&self) -> bool {
        self.with(|group| group.check()).is_ok()
    }

    fn pids(&self) -> Vec<Option<u32>> {
        self.board.workers().map(|process| self.board.pid(process)).collect()
    }

    fn restarts(&self) -> u64 {
        self.board.restarts()
    }

    fn close(&self, py: Python<'_>) {
        if self.fork_guard.is_here() {
            self.board.owner_times().enter(Stage::Start);
            py.detach(|| {
                let group = lock(&self.group).take();
                if let Some(group) = group {
                    close_group(group);
                }
            });
        }
    }
}

/// Ends a group's workers. It takes the interpreter, so the caller must hold no lock that another thread may
/// wait for.
pub fn close_group(group: internals::WorkerGroup) {
    // A busy worker gets its whole grace period, but an interrupt must not wait for that.
    if let Some(wait) = group.close(PATIENCE)
        && let Ok(thread) = std::thread::Builder::new().spawn(wait)
    {
        Python::try_attach(|py| closing(py).push((ForkGuard::here(), thread)));
    }
}

/// This process's entries in `CLOSING` that are not done yet.
fn closing(_: Python<'_>) -> MutexGuard<'static, Vec<(ForkGuard, JoinHandle<()>)>> {
    let mut threads = lock(&CLOSING);
    // The threads of the process that this one was forked from do not exist here.
    threads.extract_if(.., |(fork_guard, _)| !fork_guard.is_here()).for_each(std::mem::forget);
    threads.retain(|(_, thread)| !thread.is_finished());
    threads
}

#[pyfunction]
pub fn wait_for_closed_groups(py: Python<'_>) -> PyResult<()> {
    while !closing(py).is_empty() {
        py.detach(|| std::thread::sleep(Duration::from_millis(5)));
        py.check_signals()?;
    }
    Ok(())
}

#[pyfunction]
pub fn relay(order: &[u8], main: &Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: see `forking`. The relay returns only if it cannot fork.
    let Err(error) = forking(main.py(), || unsafe { internals::WorkerGroup::relay(order, body(main)) });
    Err(raised(error))
}
