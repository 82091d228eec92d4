//! A worker's reports of the locks that a manager keeps for it.

use pyo3::prelude::*;
use ringfeed::internals;

#[pyclass(frozen, module = "ringfeed._native", rename_all = "UPPERCASE")]
pub enum RemoteLock {
    Requested,
    Granted,
    Denied,
    Released,
}

#[pyfunction]
pub fn report_remote_lock(event: &RemoteLock) {
    internals::report_remote_lock(match event {
        RemoteLock::Requested => internals::RemoteLock::Requested,
        RemoteLock::Granted => internals::RemoteLock::Granted,
        RemoteLock::Denied => internals::RemoteLock::Denied,
        RemoteLock::Released => internals::RemoteLock::Released,
    });
}
