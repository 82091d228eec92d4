//! Gymnasium's environments for `ringfeed rl`. `_env/flatten.py` has the other half.

use pyo3::intern;
use pyo3::prelude::*;
use ringfeed::internals::{EnvSource, GymnasiumProvider};
use ringfeed::{Actions, BoxError, Env, EnvSpec, Error, ErrorKind, Result, Step};

use super::python_envs::{copy_row, read_step};
use crate::interpreter::{Interpreter, in_python};

struct Flat(Py<PyAny>);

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

impl GymnasiumProvider for Interpreter<'_> {
    fn find(&self, id: &str, time_limit: Option<u32>, seed: u64) -> Result<EnvSource> {
        type Found = (usize, Option<usize>, Vec<(f32, f32)>, Option<f64>, Py<PyAny>);
        let find = || {
            self.0
                .import("ringfeed._env.flatten")?
                .call_method1("find", (id, time_limit, seed))?
                .extract::<Found>()
        };
        let (observation, choices, bounds, threshold, make) = find().map_err(|error| {
            Error::new(ErrorKind::Invalid, format_args!("cannot use `{id}`: {}", error.value(self.0)))
        })?;
        let make = move |env: usize| in_python(|py| Ok(Box::new(Flat(make.call1(py, (env,))?)) as _));
        let spec = EnvSpec::new(observation, choices.map_or(Actions::Continuous(bounds), Actions::Discrete));
        Ok(EnvSource { spec, threshold, make: Box::new(make) })
    }
}
