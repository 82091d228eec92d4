//! Gymnasium's environments for `ringfeed rl`. `_flat.py` has the other half.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTracebackMethods;
use ringfeed::internals::{Board, Body, Foreign, Make, Role, Supervisor, failure};
use ringfeed::{Actions, BoxError, Env, EnvSpec, ErrorKind, Result, Step};

use crate::herd::{copy_row, read_step};

/// The command holds the interpreter from its start to its end.
pub struct Gymnasium<'py>(pub Python<'py>);

struct Flat(Py<PyAny>);

fn in_python<T>(action: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, BoxError> {
    Python::attach(|py| {
        action(py).map_err(|error| {
            let stack = error.traceback(py).and_then(|stack| stack.format().ok()).unwrap_or_default();
            format!("{error}\n{}", stack.trim_end()).into()
        })
    })
}

impl Env for Flat {
    fn reset(&mut self, seed: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError> {
        in_python(|py| {
            copy_row(
                self.0.bind(py).call_method1("reset", (seed,))?.cast()?,
                bytemuck::cast_slice_mut(observation),
            )
        })
    }

    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step, BoxError> {
        in_python(|py| {
            read_step(
                &self.0.bind(py).call_method1(intern!(py, "step"), (action,))?,
                bytemuck::cast_slice_mut(observation),
            )
        })
    }
}

impl Drop for Flat {
    fn drop(&mut self) {
        let _ = in_python(|py| self.0.call_method0(py, "close"));
    }
}

impl Foreign for Gymnasium<'_> {
    fn find(&self, id: &str, time_limit: Option<u32>) -> Result<(EnvSpec, Option<f64>, Make)> {
        type Found = (usize, Option<usize>, Vec<(f32, f32)>, Option<f64>, Py<PyAny>);
        let find =
            || self.0.import("ringfeed._flat")?.call_method1("find", (id, time_limit))?.extract::<Found>();
        let (observation, choices, bounds, threshold, make) = find().map_err(|error| {
            failure(ErrorKind::Invalid, format_args!("cannot use `{id}`: {}", error.value(self.0)))
        })?;
        let mut is_revived = false;
        let make = move |_| {
            if !std::mem::replace(&mut is_revived, true) {
                // SAFETY: as in `station::body`. Each worker has its own copy of this closure.
                unsafe { pyo3::ffi::PyOS_AfterFork_Child() };
            }
            in_python(|py| Ok(Box::new(Flat(make.call0(py)?)) as _))
        };
        Ok((
            EnvSpec::new(observation, choices.map_or(Actions::Continuous(bounds), Actions::Discrete)),
            threshold,
            Box::new(make),
        ))
    }

    fn fork(&self, board: &Board, roles: Vec<Role>, body: Body<'_>) -> Result<Supervisor> {
        // SAFETY: as in `Pool::fork`. Workers that build no environment never run Python.
        unsafe {
            pyo3::ffi::PyOS_BeforeFork();
            let supervisor = Supervisor::fork_unchecked(board, roles, body);
            pyo3::ffi::PyOS_AfterFork_Parent();
            supervisor
        }
    }
}
