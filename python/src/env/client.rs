//! The trainer's side of a pool of environments. Like `pool`, it runs no signal handler.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use numpy::{PyArray1, PyUntypedArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringfeed::internals::{
    Autoreset, Board, Corral, Dispatcher, FAULT, Keeper, Lanes, Lineage, OWNER, Role, Rules, Seat,
    Supervisor, TERMINATED, TRUNCATED, check_actions, serve,
};
use ringfeed::{EnvSpec, Error, Game};

use super::built_in::Games;
use crate::batch::array::{Array, overwrite, with_bytes};
use crate::loader::group::{Pool, dismiss};
use crate::raised;

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Envs {
    lineage: Lineage,
    corral: Mutex<Option<Corral>>,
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

impl Envs {
    fn of(corral: Corral, spec: Option<EnvSpec>) -> Self {
        Self { lineage: Lineage::here(), corral: Mutex::new(Some(corral)), spec }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Corral) -> Result<T, Error>) -> PyResult<T> {
        // Waiting for the lock could wait for a thread that waits for the interpreter.
        let busy = |_| PyRuntimeError::new_err("the environments are in use by another thread");
        let outcome = self.corral.try_lock().map_err(busy)?.as_mut().map(action);
        outcome.ok_or_else(|| PyRuntimeError::new_err("the environments are closed"))?.map_err(raised)
    }
}

#[pymethods]
impl Envs {
    #[new]
    fn new(pool: &Pool, envs: usize, mode: &str, restarts: bool) -> PyResult<Self> {
        let (dispatcher, supervisor) = pool.hand_over()?;
        let workers = dispatcher.seat().board().workers().len();
        let rules = Rules { envs, workers, autoreset: autoreset(mode), restarts };
        Ok(Self::of(Corral::new(dispatcher, supervisor, rules), None))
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
            let keeper = |seat: &Seat| Keeper::new(Games::new(game, time_limit), seat.predecessor(), None);
            let (board, lanes) =
                (Board::create(workers, workers + 1)?, Lanes::create(workers, workers + 3, OWNER)?);
            let mut dispatcher = Dispatcher::new(&lanes, Seat::new(&board, OWNER), workers.max(1), 0);
            let mut supervisor = None;
            if workers == 0 {
                dispatcher.work_inline(Box::new(keeper(&Seat::new(&board, OWNER))));
            } else {
                let roles =
                    (0..workers).map(|lane| Role::new(format!("env-{lane}"), "environment", None)).collect();
                let body = Box::new(|seat: &Seat| serve(&lanes, seat, &mut keeper(seat)));
                // SAFETY: the workers run no Python, and only compute. They use no inherited descriptor but
                // standard error.
                supervisor = Some(unsafe { Supervisor::fork_isolated(&board, roles, body, &[2]) }?);
            }
            let corral = Corral::new(
                dispatcher,
                supervisor,
                Rules { envs, workers, autoreset: autoreset(mode), restarts },
            );
            Ok((Self::of(corral, Some(game.spec())), game.id()))
        };
        start().map_err(raised)
    }

    fn observe(&self, size: usize) -> PyResult<()> {
        self.with(|corral| corral.observe(size))
    }

    fn set_up(&self, setup: &[u8]) -> PyResult<()> {
        self.with(|corral| {
            setup.clone_into(&mut corral.setup);
            Ok(())
        })
    }

    fn reset(&self, mask: Vec<bool>, seeds: Vec<Option<u64>>, message: &[u8]) -> PyResult<()> {
        let seeds: Vec<_> =
            mask.into_iter().zip(seeds).map(|(is_chosen, seed)| is_chosen.then_some(seed)).collect();
        self.with(|corral| corral.reset(&seeds, message))
    }

    fn call(&self, mask: Vec<bool>, message: &[u8]) -> PyResult<()> {
        self.with(|corral| corral.call(|env| mask[env], message))
    }

    fn step(&self, actions: Option<&Array<'_>>, message: &[u8]) -> PyResult<()> {
        let step = |rows: &[u8]| {
            self.with(|corral| {
                self.spec.iter().try_for_each(|spec| {
                    check_actions(spec, corral.table.flags.len(), bytemuck::cast_slice(rows))
                })?;
                corral.step(rows, message)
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
        self.with(|corral| Ok(corral.is_idle()))
    }

    fn wait<'py>(&self, py: Python<'py>, limit: Option<f64>) -> PyResult<(bool, Report<'py>)> {
        let poll = |should_wait| self.with(|corral| corral.poll(should_wait).map(|()| corral.is_idle()));
        let wait = || match limit.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok()) {
            Some(limit) => self.with(|corral| corral.poll_at_most(limit).map(|()| corral.is_idle())),
            None => Ok(poll(true)? || poll(true)?),
        };
        let is_idle = poll(false)? || py.detach(wait)?;
        self.with(|corral| {
            let warnings = std::mem::take(&mut corral.warnings);
            if !is_idle {
                return Ok((false, (Vec::new(), warnings, None)));
            }
            let notes = corral.notes.drain(..).map(|note| PyBytes::new(py, &note)).collect();
            Ok((true, (notes, warnings, corral.take_error().err().map(|error| error.to_string()))))
        })
    }

    fn observations(&self, out: &Array<'_>) -> PyResult<()> {
        self.with(|corral| Ok(overwrite(out, corral.table.observations())))?
    }

    fn last(&self, env: usize, out: &Array<'_>) -> PyResult<()> {
        self.with(|corral| Ok(overwrite(out, corral.table.last(env))))?
    }

    fn outcomes<'py>(&self, py: Python<'py>) -> PyResult<Outcomes<'py>> {
        self.with(|Corral { table, .. }| {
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
        self.with(|corral| Ok(corral.restarts()))
    }

    fn terminate(&self) -> PyResult<()> {
        self.with(|corral| {
            corral.terminate();
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) {
        if self.lineage.is_here() {
            py.detach(|| {
                let corral = self.corral.lock().unwrap_or_else(PoisonError::into_inner).take();
                corral.and_then(|corral| corral.supervisor).into_iter().for_each(dismiss);
            });
        }
    }
}
