//! For the files in which a worker gets its own offset only once it reads or seeks.

use pyo3::prelude::*;
use ringfeed::internals;

use crate::raised;

#[pyfunction]
pub fn shared_offsets() -> PyResult<Vec<i32>> {
    internals::shared_offsets().map_err(raised)
}

#[pyfunction]
pub fn has_record_lock(descriptor: i32) -> bool {
    internals::has_record_lock(descriptor)
}

#[pyfunction]
pub fn take_own_offset(descriptor: i32) -> PyResult<()> {
    internals::take_own_offset(descriptor).map_err(raised)
}
