//! A step of another library, and the generator that it draws from.

use numpy::PyReadwriteArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfeed::internals::images::{self, TorchGenerator};

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Step(pub images::Step);

#[pymethods]
impl Step {
    #[new]
    fn new(description: &str) -> PyResult<Self> {
        let step: images::Step =
            serde_json::from_str(description).map_err(|cause| PyValueError::new_err(cause.to_string()))?;
        step.check().map_err(PyValueError::new_err)?;
        Ok(Self(step))
    }

    #[getter]
    fn is_random(&self) -> bool {
        self.0.is_random()
    }
}

/// The bytes of torch's `get_state()`. Steps that draw nothing need none.
pub type TorchState<'py> = Option<PyReadwriteArray1<'py, u8>>;

/// The generator in `state`. It is `None` if this version of torch has another layout.
pub fn generator_of(state: &TorchState<'_>) -> Option<TorchGenerator> {
    match state {
        Some(state) => TorchGenerator::of_state(state.as_slice().ok()?),
        None => Some(TorchGenerator::unused()),
    }
}

/// Puts `generator` back into the `state` that it came from.
pub fn store(generator: &TorchGenerator, state: &mut TorchState<'_>) -> PyResult<()> {
    if let Some(state) = state {
        state.as_slice_mut()?.copy_from_slice(generator.state());
    }
    Ok(())
}
