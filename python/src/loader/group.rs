//! The trainer's side of a pool.
//!
//! No method runs a Python signal handler. Each wait is one nap, after which Python runs them
//! between two calls, when its own books are in order.

use std::sync::{Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringfeed::Error;
use ringfeed::internals::{
    self, Address, Board, Cause, Dispatcher, ForkGuard, OWNER, Outcome, ProcessHandle, QueuesAddress,
    RestartDecision, Role, RoleKind, Stage, Supervisor, WorkerQueues, decode, encode,
};

use super::worker;
use crate::batch::reader::BatchReader;
use crate::interpreter::forking;
use crate::{lock, raised};

/// How many batches the trainer can hold before one of their slots has to be replaced.
const SPARE_SLOTS: usize = 16;
/// How long closing waits for a worker that is in the middle of a sample.
const PATIENCE: Duration = Duration::from_millis(250);

/// The threads that wait for busy workers of closed pools, each with the process that started it. Whoever
/// holds the lock holds the interpreter too, so no fork copies it locked.
static CLOSING: Mutex<Vec<(ForkGuard, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// What a relay needs to start the supervisor.
type Plan = ((Address, bool), QueuesAddress, Vec<Role>, u32);

struct Running {
    dispatcher: Dispatcher,
    supervisor: Option<Supervisor>,
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct WorkerGroup {
    board: Board,
    lanes: WorkerQueues,
    roles: Vec<Role>,
    fork_guard: ForkGuard,
    running: Mutex<Option<Running>>,
}

#[pyclass(frozen, get_all, module = "ringfeed._native")]
pub struct DeathReport {
    story: String,
    item: Option<u64>,
    is_guilty: bool,
    is_timeout: bool,
    stack: Option<String>,
}

impl From<internals::DeathReport> for DeathReport {
    fn from(internals::DeathReport { lane, decision, death, label }: internals::DeathReport) -> Self {
        Self {
            story: decision.explain(&format!("prefetch-{lane}"), &death, "{place}"),
            item: death.item,
            is_guilty: matches!(decision, RestartDecision::BadItem(_)),
            is_timeout: matches!(death.cause, Cause::Deadline(_)),
            stack: label,
        }
    }
}

impl WorkerGroup {
    fn lock(&self) -> MutexGuard<'_, Option<Running>> {
        lock(&self.running)
    }

    /// `action` must not need the interpreter, whose lock another thread may hold while it waits here.
    fn with<T>(&self, action: impl FnOnce(&mut Running) -> Result<T, Error>) -> PyResult<T> {
        if !self.fork_guard.is_here() {
            return Err(PyRuntimeError::new_err("this iterator belongs to the process that made it"));
        }
        let outcome = self.lock().as_mut().map(action);
        outcome.ok_or_else(|| PyRuntimeError::new_err("the loader's workers were closed"))?.map_err(raised)
    }

    pub fn board(&self) -> Board {
        self.board.clone()
    }

    /// Gives the workers to another owner.
    pub fn hand_over(&self) -> PyResult<(Dispatcher, Option<Supervisor>)> {
        let running = self.lock().take().ok_or_else(|| PyRuntimeError::new_err("the pool is closed"))?;
        Ok((running.dispatcher, running.supervisor))
    }

    fn supervise(&self, supervisor: Result<Supervisor, Error>) -> PyResult<()> {
        self.with(|running| supervisor.map(|supervisor| running.supervisor = Some(supervisor)))
    }
}

impl Running {
    fn take_all(&mut self, outcomes: &mut Vec<(u64, Outcome)>) -> Result<(), Error> {
        while let Some((key, _, outcome)) = self.dispatcher.take(0..u64::MAX)? {
            outcomes.push((key, outcome));
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<(), Error> {
        if !self.dispatcher.wait()
            && let Some(supervisor) = &self.supervisor
        {
            supervisor.check()?;
        }
        Ok(())
    }
}

#[pymethods]
impl WorkerGroup {
    #[new]
    fn new(role: &str, noun: &str, workers: usize, window: usize, timeout: f64) -> PyResult<Self> {
        let kinds = [RoleKind::Prefetcher, RoleKind::Environment, RoleKind::Worker];
        let kind =
            kinds.into_iter().find(|kind| kind.name() == role).expect("the package names one of these");
        let deadline = Duration::try_from_secs_f64(timeout).ok().filter(|limit| !limit.is_zero());
        let board = Board::create(workers, workers + 1).map_err(raised)?;
        let lanes = WorkerQueues::create(workers, window + SPARE_SLOTS, OWNER).map_err(raised)?;
        let dispatcher = Dispatcher::new(&lanes, ProcessHandle::new(&board, OWNER), window, 0);
        super::monitor::describe(&board);
        Ok(Self {
            board: board.unnamed(),
            lanes,
            roles: Role::new(kind, noun, deadline).numbered(workers),
            fork_guard: ForkGuard::here(),
            running: Mutex::new(Some(Running { dispatcher, supervisor: None })),
        })
    }

    fn fork(&self, life: &Bound<'_, PyAny>) -> PyResult<()> {
        let body = worker::body(self.lanes.clone(), life);
        let stage_times = self.board.stage_times(OWNER);
        stage_times.enter(Stage::Start);
        let (supervisor, signalled) = forking(life.py(), || {
            // SAFETY: see `forking`.
            let supervisor = unsafe { Supervisor::fork_unchecked(&self.board, self.roles.clone(), body) };
            // A fork takes long enough for a Ctrl+C, which would be raised in a fork hook and ignored.
            (supervisor, life.py().check_signals())
        });
        stage_times.enter(Stage::Own);
        self.supervise(supervisor).and(signalled)
    }

    fn station(&self, lane: usize) -> worker::WorkerHandle {
        worker::WorkerHandle::new(&self.board, &self.lanes, lane)
    }

    fn plan(&self) -> PyResult<Vec<u8>> {
        let plan: Plan = (self.board.address(), self.lanes.address(), self.roles.clone(), std::process::id());
        let mut bytes = Vec::new();
        encode(&plan, &mut bytes).map_err(raised).map(|()| bytes)
    }

    fn adopt(&self, relay: u32) -> PyResult<()> {
        self.supervise(Supervisor::relayed(&self.board, relay))
    }

    fn submit(&self, key: u64, lane: Option<usize>, job: &[u8]) -> PyResult<()> {
        self.with(|Running { dispatcher, .. }| {
            let is_known = dispatcher.keys().any(|known| known == key);
            if is_known { Ok(()) } else { dispatcher.submit_to(lane, key, &mut job.to_vec()) }
        })
    }

    fn keys(&self) -> PyResult<Vec<u64>> {
        self.with(|running| Ok(running.dispatcher.keys().collect()))
    }

    fn collect(&self, ready: &Bound<'_, PyDict>, should_wait: bool) -> PyResult<Option<String>> {
        let (py, mut outcomes) = (ready.py(), Vec::new());
        let mut taken = self.with(|running| running.take_all(&mut outcomes));
        if should_wait && outcomes.is_empty() && taken.is_ok() {
            taken = py.detach(|| {
                self.with(|running| running.wait().and_then(|()| running.take_all(&mut outcomes)))
            });
        }
        for (key, outcome) in outcomes {
            match outcome {
                Outcome::Done { bytes, note } => ready.set_item(key, BatchReader::new(py, bytes, note)?),
                Outcome::Fatal(report) => ready.set_item(key, DeathReport::from(report)),
                Outcome::Failed(error) => ready.set_item(key, raised(error).into_value(py)),
            }?;
        }
        taken?;
        self.with(|running| {
            let notice = running.supervisor.as_mut().and_then(Supervisor::notice);
            // With first-ready delivery, the other workers could hide a lost one for ever.
            self.board.failure().filter(|_| notice.is_none()).map_or(Ok(notice), Err)
        })
    }

    fn clear(&self) -> PyResult<()> {
        self.with(|Running { dispatcher, .. }| {
            // Clearing retires the slots, which the next epoch could use otherwise.
            if !dispatcher.is_empty() {
                dispatcher.clear();
            }
            Ok(())
        })
    }

    fn is_usable(&self) -> bool {
        self.with(|running| running.supervisor.as_ref().map_or(Ok(()), Supervisor::check)).is_ok()
    }

    fn pids(&self) -> Vec<Option<u32>> {
        self.board.workers().map(|process| self.board.pid(process)).collect()
    }

    fn restarts(&self) -> u64 {
        self.board.restarts()
    }

    fn close(&self, py: Python<'_>) {
        if self.fork_guard.is_here() {
            self.board.stage_times(OWNER).enter(Stage::Start);
            py.detach(|| {
                let running = self.lock().take();
                running.and_then(|running| running.supervisor).into_iter().for_each(dismiss);
            });
        }
    }
}

/// Ends a supervisor and its workers. It takes the interpreter, so the caller must hold no lock that another
/// thread may wait for.
pub fn dismiss(supervisor: Supervisor) {
    supervisor.stop_all();
    if supervisor.has_exited(PATIENCE) {
        return;
    }
    // The worker gets its whole grace period, but an interrupt must not wait for that.
    if let Ok(thread) = std::thread::Builder::new().spawn(move || drop(supervisor)) {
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
pub fn wait_for_closed_pools(py: Python<'_>) -> PyResult<()> {
    while !closing(py).is_empty() {
        py.detach(|| std::thread::sleep(Duration::from_millis(5)));
        py.check_signals()?;
    }
    Ok(())
}

#[pyfunction]
pub fn relay(plan: &[u8], life: &Bound<'_, PyAny>) -> PyResult<()> {
    let (board, lanes, roles, owner): Plan = decode(plan).map_err(raised)?;
    let (board, lanes) =
        (Board::attach(board).map_err(raised)?, WorkerQueues::attach(lanes).map_err(raised)?);
    let body = worker::body(lanes, life);
    // SAFETY: see `forking`. The relay returns only if it cannot fork.
    let Err(error) = forking(life.py(), || unsafe { Supervisor::relay(&board, roles, owner, body) });
    Err(raised(error))
}
