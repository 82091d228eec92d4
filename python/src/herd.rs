//! Environments that are written in Python, in a worker. `_herd.py` has the other half.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringfeed::internals::{Beacon, Herd, Keeper, Output, Phase, Work};
use ringfeed::{Result, Step};

use crate::array::{Array, with_bytes};
use crate::station::broken;

pub struct PythonHerd(pub Py<PyAny>);

pub fn copy_row(row: &Array<'_>, place: &mut [u8]) -> PyResult<()> {
    let copy = |bytes: &[u8]| (bytes.len() == place.len()).then(|| place.copy_from_slice(bytes));
    with_bytes(row, copy)?
        .ok_or_else(|| PyValueError::new_err("the observation does not have its space's shape"))
}

/// Reads the tuple of an observation, a reward and the two flags.
pub fn read_step(result: &Bound<'_, PyAny>, observation: &mut [u8]) -> PyResult<Step> {
    type Flag<'py> = Bound<'py, PyAny>;
    let (row, reward, terminated, truncated): (Array<'_>, f64, Flag<'_>, Flag<'_>) = result.extract()?;
    let (terminated, truncated) = (terminated.is_truthy()?, truncated.is_truthy()?);
    copy_row(&row, observation).map(|()| Step::new(reward).terminated(terminated).truncated(truncated))
}

impl PythonHerd {
    fn ask<T>(&self, action: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        Python::attach(|py| action(self.0.bind(py)).map_err(broken))
    }

    /// Lets the herd keep and word any exception.
    fn attempt<T>(
        &self,
        phase: Phase,
        env: usize,
        action: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T, String> {
        Python::attach(|py| {
            let herd = self.0.bind(py);
            action(herd).map_err(|error| {
                let story = herd.call_method1("fail", (phase.place(env), error.into_value(py)));
                story.and_then(|story| story.extract()).unwrap_or_else(|error| format!("failed: {error}"))
            })
        })
    }
}

impl Herd for PythonHerd {
    fn found(&mut self, first: usize, _count: usize, setup: &[u8]) -> Result<()> {
        self.ask(|herd| herd.call_method1("found", (first, PyBytes::new(herd.py(), setup))).map(drop))
    }

    fn open(&mut self, message: &[u8], rows: &[u8]) -> Result<()> {
        self.ask(|herd| {
            let py = herd.py();
            herd.call_method1(intern!(py, "open"), (PyBytes::new(py, message), PyBytes::new(py, rows)))
                .map(drop)
        })
    }

    fn build(&mut self, env: usize) -> Result<(), String> {
        self.attempt(Phase::Build, env, |herd| herd.call_method1("build", (env,)).map(drop))
    }

    fn reset(&mut self, env: usize, seed: Option<u64>, observation: &mut [u8]) -> Result<(), String> {
        self.attempt(Phase::Reset, env, |herd| {
            copy_row(herd.call_method1(intern!(herd.py(), "reset"), (env, seed))?.cast()?, observation)
        })
    }

    fn step(&mut self, env: usize, _action: &[u8], observation: &mut [u8]) -> Result<Step, String> {
        self.attempt(Phase::Step, env, |herd| {
            read_step(&herd.call_method1(intern!(herd.py(), "step"), (env,))?, observation)
        })
    }

    fn call(&mut self, env: usize) -> Result<()> {
        self.ask(|herd| herd.call_method1("call", (env,)).map(drop))
    }

    fn close(&mut self, note: &mut Vec<u8>) -> Result<()> {
        self.ask(|herd| {
            note.extend_from_slice(
                herd.call_method0(intern!(herd.py(), "note"))?.cast::<PyBytes>()?.as_bytes(),
            );
            Ok(())
        })
    }
}

/// Takes the interpreter once for each job, instead of once for each environment.
pub struct Attached(pub Keeper<PythonHerd>);

impl Work for Attached {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        beacon: Beacon<'_>,
    ) -> Result<usize> {
        Python::attach(|_| self.0.run(input, output, note, beacon))
    }

    fn describe(&self, item: Option<u64>) -> Option<String> {
        self.0.describe(item)
    }
}
