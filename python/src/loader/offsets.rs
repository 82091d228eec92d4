//! The offsets of the files in which a worker gets its own offset only once it reads or seeks.

use pyo3::prelude::*;
use ringfeed::internals::FileOffset;

use crate::raised;

#[pyfunction]
pub fn shared_offsets() -> PyResult<Vec<i32>> {
    FileOffset::shared().map_err(raised)
}

#[pyfunction]
pub fn has_record_lock(descriptor: i32) -> bool {
    FileOffset(descriptor).has_record_lock()
}

#[pyfunction]
pub fn take_own_offset(descriptor: i32) -> PyResult<()> {
    FileOffset(descriptor).make_own().map_err(raised)
}
