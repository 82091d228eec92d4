//! The trainer's side of a pool of environments. Like `pool`, it runs no signal handler.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use numpy::{PyArray1, PyUntypedArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringfeed::internals::{
    self, Autoreset, Board, Dispatcher, EnvWorker, FAULT, ForkGuard, OWNER, ProcessHandle, Role, RoleKind,
    Rules, Supervisor, TERMINATED, TRUNCATED, WorkerQueues, check_actions, serve,
};
use ringfeed::{EnvSpec, Error, Game};

use super::built_in::BuiltInEnvs;
use crate::batch::array::{Array, overwrite, with_bytes};
use crate::loader::group::{WorkerGroup, dismiss};
use crate::raised;

#[pyclass(frozen, module = "ringfeed._native")]
pub struct EnvClient {
    fork_guard: ForkGuard,
    client: Mutex<Option<internals::EnvClient>>,
    /// Of a built-in environment, whose actions nothing else would check.
    spec: Option<EnvSpec>,
}

/// The herds' notes, the warnings, and the first failure.
type Report<'py> = (Vec<Bound<'py, PyBytes>>, Vec<String>, Option<String>);
type Flags<'py> = Bound<'py, PyArray1<bool>>;
/// Rewards, terminations, truncations, and any faults.
type Outcomes<'py> = (Bound<'py, PyArray1<f64>>, Flags<'py>, Flags<'py>, Option<Flags<'py>>);

fn autoreset(mode: &str) -> Autoreset {
    match mode {
        "NextStep" => Autoreset::NextStep,
        "SameStep" => Autoreset::SameStep,
        _ => Autoreset::Disabled,
    }
}

impl EnvClient {
    fn of(client: internals::EnvClient, spec: Option<EnvSpec>) -> Self {
        Self { fork_guard: ForkGuard::here(), client: Mutex::new(Some(client)), spec }
    }

    fn with<T>(&self, action: impl FnOnce(&mut internals::EnvClient) -> Result<T, Error>) -> PyResult<T> {
        // Waiting for the lock could wait for a thread that waits for the interpreter.
        let busy = |_| PyRuntimeError::new_err("the environments are in use by another thread");
        let outcome = self.client.try_lock().map_err(busy)?.as_mut().map(action);
        outcome.ok_or_else(|| PyRuntimeError::new_err("the environments are closed"))?.map_err(raised)
    }
}

#[pymethods]
impl EnvClient {
    #[new]
    fn new(pool: &WorkerGroup, envs: usize, mode: &str, restarts: bool) -> PyResult<Self> {
        let (dispatcher, supervisor) = pool.hand_over()?;
        let workers = dispatcher.process().board().workers().len();
        let rules = Rules { envs, workers, autoreset: autoreset(mode), restarts };
        Ok(Self::of(internals::EnvClient::new(dispatcher, supervisor, rules), None))
    }

    #[staticmethod]
    fn built_in(
        id: &str,
        envs: usize,
        workers: usize,
        mode: &str,
        restarts: bool,
        time_limit: Option<u32>,
    ) -> PyResult<(Self, &'static str)> {
        let start = || {
            let game: Game = id.parse()?;
            let worker = |process: &ProcessHandle| {
                EnvWorker::new(BuiltInEnvs::new(game, time_limit), process.predecessor(), None)
            };
            let (board, lanes) =
                (Board::create(workers, workers + 1)?, WorkerQueues::create(workers, workers + 3, OWNER)?);
            let mut dispatcher =
                Dispatcher::new(&lanes, ProcessHandle::new(&board, OWNER), workers.max(1), 0);
            let mut supervisor = None;
            if workers == 0 {
                dispatcher.work_inline(Box::new(worker(&ProcessHandle::new(&board, OWNER))));
            } else {
                let roles = Role::new(RoleKind::Environment, "environment", None).numbered(workers);
                let body = Box::new(|process: &ProcessHandle| serve(&lanes, process, &mut worker(process)));
                // SAFETY: the workers run no Python, and only compute. They use no inherited descriptor but
                // standard error.
                supervisor = Some(unsafe { Supervisor::fork_isolated(&board, roles, body, &[2]) }?);
            }
            let client = internals::EnvClient::new(
                dispatcher,
                supervisor,
                Rules { envs, workers, autoreset: autoreset(mode), restarts },
            );
            Ok((Self::of(client, Some(game.spec())), game.id()))
        };
        start().map_err(raised)
    }

    fn observe(&self, size: usize) -> PyResult<()> {
        self.with(|client| client.observe(size))
    }

    fn set_up(&self, setup: &[u8]) -> PyResult<()> {
        self.with(|client| {
            setup.clone_into(&mut client.setup);
            Ok(())
        })
    }

    fn reset(&self, mask: Vec<bool>, seeds: Vec<Option<u64>>, message: &[u8]) -> PyResult<()> {
        let seeds: Vec<_> =
            mask.into_iter().zip(seeds).map(|(is_chosen, seed)| is_chosen.then_some(seed)).collect();
        self.with(|client| client.reset(&seeds, message))
    }

    fn call(&self, mask: Vec<bool>, message: &[u8]) -> PyResult<()> {
        self.with(|client| client.call(|env| mask[env], message))
    }

    fn step(&self, actions: Option<&Array<'_>>, message: &[u8]) -> PyResult<()> {
        let step = |rows: &[u8]| {
            self.with(|client| {
                self.spec.iter().try_for_each(|spec| {
                    check_actions(spec, client.table.flags.len(), bytemuck::cast_slice(rows))
                })?;
                client.step(rows, message)
            })
        };
        match actions {
            Some(actions) if !actions.is_aligned() => {
                Err(PyValueError::new_err("the actions are not aligned"))
            }
            Some(actions) => with_bytes(actions, step)?,
            None => step(&[]),
        }
    }

    fn is_idle(&self) -> PyResult<bool> {
        self.with(|client| Ok(client.is_idle()))
    }

    fn wait<'py>(&self, py: Python<'py>, limit: Option<f64>) -> PyResult<(bool, Report<'py>)> {
        let poll = |should_wait| self.with(|client| client.poll(should_wait).map(|()| client.is_idle()));
        let wait = || match limit.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok()) {
            Some(limit) => self.with(|client| client.poll_at_most(limit).map(|()| client.is_idle())),
            None => Ok(poll(true)? || poll(true)?),
        };
        let is_idle = poll(false)? || py.detach(wait)?;
        self.with(|client| {
            let warnings = std::mem::take(&mut client.warnings);
            if !is_idle {
                return Ok((false, (Vec::new(), warnings, None)));
            }
            let notes = client.notes.drain(..).map(|note| PyBytes::new(py, &note)).collect();
            Ok((true, (notes, warnings, client.take_error().err().map(|error| error.to_string()))))
        })
    }

    fn observations(&self, out: &Array<'_>) -> PyResult<()> {
        self.with(|client| Ok(overwrite(out, client.table.observations())))?
    }

    fn last(&self, env: usize, out: &Array<'_>) -> PyResult<()> {
        self.with(|client| Ok(overwrite(out, client.table.last(env))))?
    }

    fn outcomes<'py>(&self, py: Python<'py>) -> PyResult<Outcomes<'py>> {
        self.with(|internals::EnvClient { table, .. }| {
            let column = |bit| {
                PyArray1::from_slice(
                    py,
                    &table.flags.iter().map(|flags| flags & bit != 0).collect::<Vec<_>>(),
                )
            };
            let has_fault = table.flags.iter().fold(0, |any, flags| any | flags) & FAULT != 0;
            Ok((
                PyArray1::from_slice(py, &table.rewards),
                column(TERMINATED),
                column(TRUNCATED),
                has_fault.then(|| column(FAULT)),
            ))
        })
    }

    fn restarts(&self) -> PyResult<u64> {
        self.with(|client| Ok(client.restarts()))
    }

    fn terminate(&self) -> PyResult<()> {
        self.with(|client| {
            client.terminate();
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) {
        if self.fork_guard.is_here() {
            py.detach(|| {
                let client = self.client.lock().unwrap_or_else(PoisonError::into_inner).take();
                client.and_then(|client| client.supervisor).into_iter().for_each(dismiss);
            });
        }
    }
}
