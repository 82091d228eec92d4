//! A worker's reports of the user's locks.

use pyo3::prelude::*;
use ringfeed::internals;

#[pyclass(frozen, module = "ringfeed._native")]
pub struct LockId(internals::LockId);

#[pymethods]
impl LockId {
    #[staticmethod]
    fn of_semaphore(address: usize) -> Option<Self> {
        internals::LockId::of_semaphore(address).map(Self)
    }

    #[staticmethod]
    fn remote(name: &str) -> Self {
        Self(internals::LockId::remote(name))
    }

    fn report_held(&self, is_held: bool) {
        self.0.report_held(is_held);
    }

    fn report_awaited(&self, is_awaited: bool) {
        self.0.report_awaited(is_awaited);
    }
}
