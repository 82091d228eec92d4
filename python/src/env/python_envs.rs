//! Environments that are written in Python, in a worker. `_env/worker.py` has the other half.

use std::ops::Range;

use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFrozenSet};
use ringfeed::internals::{EnvSet, EnvWorker, Heartbeat, Output, Phase, Work};
use ringfeed::{Result, Step};

use super::switch::StateSwitch;
use crate::batch::array::{Array, with_bytes};
use crate::loader::worker::broken;

type Any<'py> = Bound<'py, PyAny>;

pub struct PythonEnvs {
    envs: Py<PyAny>,
    /// The current job's environments.
    chosen: Vec<Range<usize>>,
    /// Their actions.
    actions: Option<Py<PyAny>>,
    /// The stepper is asked for at the first step, when the spaces are known.
    stepper: Option<Stepper>,
}

/// Steps environments. A call of Python code in between would cost a quick one a twentieth of its speed.
#[derive(FromPyObject)]
struct Stepper(Py<StateSwitch>, Py<PyAny>, Option<(Py<PyArrayDescr>, Vec<usize>)>, Py<PyFrozenSet>);

impl Stepper {
    /// Returns what the environment returned.
    fn step<'py>(&self, env: usize, action: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, Self(generators, envs, ..)) = (action.py(), self);
        generators.try_borrow_mut(py)?.switch(py, env)?;
        envs.bind(py).get_item(env)?.call_method1(intern!(py, "step"), (action,))
    }

    /// Reads a result that the shared columns hold as it is: an array like a row, a number, and no info.
    fn read_plain(&self, result: &Bound<'_, PyAny>, observation: &mut [u8]) -> PyResult<Option<Step>> {
        let (py, Self(_, _, plain, numbers)) = (result.py(), self);
        let (Some((dtype, shape)), Ok((seen, reward, terminated, truncated, info))) =
            (plain, result.extract::<(Any<'_>, Any<'_>, Any<'_>, Any<'_>, Any<'_>)>())
        else {
            return Ok(None);
        };
        let is_row = |row: &&Array<'_>| row.shape() == shape && row.dtype().is_equiv_to(dtype.bind(py));
        let Some(row) = seen.cast_exact().ok().filter(is_row) else { return Ok(None) };
        if info.is_truthy()? || !numbers.bind(py).contains(reward.get_type())? {
            return Ok(None);
        }
        read_parts(row, reward.extract()?, &terminated, &truncated, observation).map(Some)
    }
}

pub fn copy_row(row: &Array<'_>, place: &mut [u8]) -> PyResult<()> {
    let copy = |bytes: &[u8]| (bytes.len() == place.len()).then(|| place.copy_from_slice(bytes));
    // SAFETY: `copy` only copies.
    unsafe { with_bytes(row, copy) }?
        .ok_or_else(|| PyValueError::new_err("the observation does not have its space's shape"))
}

/// Reads the tuple of an observation, a reward and the two flags.
pub fn read_step(result: &Bound<'_, PyAny>, observation: &mut [u8]) -> PyResult<Step> {
    let (row, reward, terminated, truncated): (Array<'_>, f64, Any<'_>, Any<'_>) = result.extract()?;
    read_parts(&row, reward, &terminated, &truncated, observation)
}

fn read_parts(
    row: &Array<'_>,
    reward: f64,
    terminated: &Any<'_>,
    truncated: &Any<'_>,
    observation: &mut [u8],
) -> PyResult<Step> {
    let (terminated, truncated) = (terminated.is_truthy()?, truncated.is_truthy()?);
    copy_row(row, observation).map(|()| Step::new(reward).terminated(terminated).truncated(truncated))
}

impl PythonEnvs {
    pub fn new(envs: Py<PyAny>) -> Self {
        Self { envs, chosen: Vec::new(), actions: None, stepper: None }
    }

    /// The place of `env` among the job's environments.
    fn place_of(&self, env: usize) -> usize {
        let mut before = 0;
        for run in &self.chosen {
            if run.contains(&env) {
                return before + env - run.start;
            }
            before += run.len();
        }
        unreachable!("a job steps only its own environments")
    }

    fn ask<T>(&self, action: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        Python::attach(|py| action(self.envs.bind(py)).map_err(broken))
    }

    /// Runs `action`, and lets Python's side keep and word any exception.
    fn attempt<T>(
        &self,
        phase: Phase,
        env: usize,
        action: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T, String> {
        Python::attach(|py| {
            let envs = self.envs.bind(py);
            action(envs).map_err(|error| {
                let story = envs.call_method1("fail", (env, phase.place(env), error.into_value(py)));
                story.and_then(|story| story.extract()).unwrap_or_else(|error| format!("failed: {error}"))
            })
        })
    }
}

impl EnvSet for PythonEnvs {
    fn init(&mut self, _first: usize, _count: usize, setup: &[u8]) -> Result<()> {
        self.stepper = None;
        self.ask(|envs| envs.call_method1("init", (PyBytes::new(envs.py(), setup),)).map(drop))
    }

    fn open(&mut self, chosen: &[Range<usize>], message: &[u8], rows: &[u8]) -> Result<()> {
        chosen.clone_into(&mut self.chosen);
        self.actions = Some(self.ask(|envs| {
            let py = envs.py();
            envs.call_method1(intern!(py, "open"), (PyBytes::new(py, message), PyBytes::new(py, rows)))
                .map(Bound::unbind)
        })?);
        Ok(())
    }

    fn build(&mut self, env: usize) -> Result<(), String> {
        self.attempt(Phase::Build, env, |envs| envs.call_method1("build", (env,)).map(drop))
    }

    fn reset(&mut self, env: usize, seed: Option<u64>, observation: &mut [u8]) -> Result<(), String> {
        self.attempt(Phase::Reset, env, |envs| {
            copy_row(envs.call_method1(intern!(envs.py(), "reset"), (env, seed))?.cast()?, observation)
        })
    }

    fn step(&mut self, env: usize, _action: &[u8], observation: &mut [u8]) -> Result<Step, String> {
        if self.stepper.is_none() {
            self.stepper =
                Some(self.attempt(Phase::Step, env, |envs| envs.call_method0("stepping")?.extract())?);
        }
        let (stepper, actions) = self.stepper.as_ref().zip(self.actions.as_ref()).expect("a job is open");
        self.attempt(Phase::Step, env, |envs| {
            let py = envs.py();
            let result = stepper.step(env, actions.bind(py).get_item(self.place_of(env))?)?;
            match stepper.read_plain(&result, observation)? {
                Some(step) => Ok(step),
                None => read_step(&envs.call_method1(intern!(py, "enter_step"), (env, result))?, observation),
            }
        })
    }

    fn call(&mut self, env: usize) -> Result<()> {
        self.ask(|envs| envs.call_method1("call", (env,)).map(drop))
    }

    fn close(&mut self, note: &mut Vec<u8>) -> Result<()> {
        self.ask(|envs| {
            note.extend_from_slice(
                envs.call_method0(intern!(envs.py(), "note"))?.cast::<PyBytes>()?.as_bytes(),
            );
            Ok(())
        })
    }
}

/// Takes the interpreter once for each job, instead of once for each environment.
pub struct Attached(pub EnvWorker<PythonEnvs>);

impl Work for Attached {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        Python::attach(|_| self.0.run(input, output, note, heartbeat))
    }

    fn describe(&self, item: Option<u64>) -> Option<String> {
        self.0.describe(item)
    }
}
