//! The trainer's side of a pool of environments. No method runs a signal handler.

use std::sync::Mutex;
use std::time::Duration;

use numpy::{PyArray1, PyReadonlyArray1, PyUntypedArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringfeed::internals::{self, Autoreset, EnvOptions, ForkGuard};
use ringfeed::{End, Error, Game};

use crate::batch::array::{Array, overwrite, with_bytes};
use crate::loader::group::{WorkerGroup, close_group};
use crate::{lock, raised};

#[pyclass(frozen, module = "ringfeed._native")]
pub struct EnvClient {
    fork_guard: ForkGuard,
    client: Mutex<Option<internals::EnvClient>>,
}

/// The workers' notes, the warnings, and the first failure.
type Report<'py> = (Vec<Bound<'py, PyBytes>>, Vec<String>, Option<(String, Option<usize>)>);
type Flags<'py> = Bound<'py, PyArray1<bool>>;
/// Rewards, terminations, truncations, and any faults.
type Outcomes<'py> = (Bound<'py, PyArray1<f64>>, Flags<'py>, Flags<'py>, Option<Flags<'py>>);

impl EnvClient {
    fn of(client: internals::EnvClient) -> Self {
        Self { fork_guard: ForkGuard::here(), client: Mutex::new(Some(client)) }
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
    fn new(group: &WorkerGroup, envs: usize, mode: &str, restarts: bool, depth: usize) -> PyResult<Self> {
        Ok(Self::of(internals::EnvClient::new(
            group.hand_over()?,
            EnvOptions { depth, ..EnvOptions::with_mode(envs, mode, restarts) },
        )))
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
        let game: Game = id.parse().map_err(raised)?;
        let client = internals::EnvClient::built_in(
            game,
            time_limit,
            workers,
            EnvOptions::with_mode(envs, mode, restarts),
        );
        Ok((Self::of(client.map_err(raised)?), game.id()))
    }

    fn observe(&self, size: usize) -> PyResult<()> {
        self.with(|client| client.observe(size))
    }

    fn set_mode(&self, mode: &str) -> PyResult<()> {
        self.with(|client| {
            client.options.autoreset = Autoreset::named(mode);
            Ok(())
        })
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

    fn step(&self, actions: &Array<'_>, message: &[u8]) -> PyResult<()> {
        if !actions.is_aligned() {
            return Err(PyValueError::new_err("the actions are not aligned"));
        }
        // SAFETY: sending the step keeps the interpreter lock, and runs no Python code.
        unsafe { with_bytes(actions, |rows| self.with(|client| client.step(rows, message))) }?
    }

    fn send(&self, envs: PyReadonlyArray1<'_, i64>, actions: &Array<'_>, message: &[u8]) -> PyResult<()> {
        let envs = Vec::from_iter(envs.as_array().iter().map(|&env| env as usize));
        if !actions.is_aligned() {
            return Err(PyValueError::new_err("the actions are not aligned"));
        }
        // SAFETY: as in `step`.
        unsafe { with_bytes(actions, |rows| self.with(|client| client.send(&envs, rows, message))) }?
    }

    fn shares(&self) -> PyResult<Vec<(usize, usize)>> {
        self.with(|client| Ok(client.shares().iter().map(|envs| (envs.start, envs.end)).collect()))
    }

    fn is_idle(&self) -> PyResult<bool> {
        self.with(|client| Ok(client.is_idle()))
    }

    #[pyo3(signature = (limit, count = None))]
    fn wait<'py>(
        &self,
        py: Python<'py>,
        limit: Option<f64>,
        count: Option<usize>,
    ) -> PyResult<(bool, Report<'py>)> {
        let is_done = |client: &internals::EnvClient| {
            client.is_idle() || count.is_some_and(|count| client.has_ready(count))
        };
        let poll = |limit| self.with(|client| client.poll(limit).map(|()| is_done(client)));
        // Even a limit of zero is a wait, after which the supervisor is checked.
        let wait = || match limit.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(1e-9)).ok()) {
            Some(limit) => poll(limit),
            None => Ok(poll(Duration::MAX)? || poll(Duration::MAX)?),
        };
        let is_done = poll(Duration::ZERO)? || py.detach(wait)?;
        self.with(|client| {
            let warnings = std::mem::take(&mut client.warnings);
            if !is_done {
                return Ok((false, (Vec::new(), warnings, None)));
            }
            let notes = client.notes.drain(..).map(|note| PyBytes::new(py, &note)).collect();
            let failure = client.take_error().err().map(|error| (error.to_string(), error.environment()));
            Ok((true, (notes, warnings, failure)))
        })
    }

    fn plain_step<'py>(&self, out: &Array<'py>) -> PyResult<Option<Outcomes<'py>>> {
        let poll = |limit| self.with(|client| client.poll(limit).map(|()| client.is_idle()));
        // Workers end one after another, and signals get their turn after two short waits.
        let wait = || (0..2).map(|_| poll(Duration::MAX)).find(|is_idle| !matches!(is_idle, Ok(false)));
        if !poll(Duration::ZERO)? {
            out.py().detach(wait).transpose()?;
        }
        if !self.with(|client| Ok(client.is_plainly_done()))? {
            return Ok(None);
        }
        self.observations(out)?;
        self.outcomes(out.py()).map(Some)
    }

    fn observations(&self, out: &Array<'_>) -> PyResult<()> {
        self.with(|client| Ok(overwrite(out, [client.table.observations()])))?
    }

    fn last(&self, env: usize, out: &Array<'_>) -> PyResult<()> {
        self.with(|client| Ok(overwrite(out, [client.table.last(env)])))?
    }

    fn outcomes<'py>(&self, py: Python<'py>) -> PyResult<Outcomes<'py>> {
        self.with(|internals::EnvClient { table, .. }| {
            let column = |end| PyArray1::from_slice(py, &table.ended(end));
            let faults = table.has_fault().then(|| column(End::Fault));
            Ok((
                PyArray1::from_slice(py, &table.rewards),
                column(End::Terminated),
                column(End::Truncated),
                faults,
            ))
        })
    }

    fn take<'py>(
        &self,
        count: usize,
        out: &Array<'py>,
    ) -> PyResult<(Bound<'py, PyArray1<i32>>, Outcomes<'py>)> {
        let (py, mut envs) = (out.py(), Vec::new());
        self.with(|client| {
            client.take_ready(count, &mut envs);
            envs.sort_unstable();
            let table = &client.table;
            let column = |end| PyArray1::from_iter(py, envs.iter().map(|&env| table.has_ended(env, end)));
            let faults = envs.iter().any(|&env| table.has_ended(env, End::Fault)).then(|| column(End::Fault));
            let rewards = PyArray1::from_iter(py, envs.iter().map(|&env| table.rewards[env]));
            let numbers = PyArray1::from_iter(py, envs.iter().map(|&env| env as i32));
            let outcomes = (rewards, column(End::Terminated), column(End::Truncated), faults);
            Ok(overwrite(out, envs.iter().map(|&env| table.observation(env))).map(|()| (numbers, outcomes)))
        })?
    }

    fn restarts(&self) -> PyResult<u64> {
        self.with(|client| Ok(client.group.board().restarts()))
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
                let client = lock(&self.client).take();
                if let Some(client) = client {
                    close_group(client.group);
                }
            });
        }
    }
}
