//! For the files in which a worker gets its own offset only once it seeks.

use pyo3::prelude::*;
use ringfeed::internals;

use crate::raised;

#[pyfunction]
pub fn readable_logs() -> PyResult<Vec<i32>> {
    internals::readable_logs().map_err(raised)
}

#[pyfunction]
pub fn take_own_offset(descriptor: i32) -> PyResult<()> {
    internals::take_own_offset(descriptor).map_err(raised)
}
