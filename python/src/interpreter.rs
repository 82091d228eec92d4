//! Forking a process that has Python in it.
//!
//! The interpreter is told of one fork that spans two. It is prepared in the process that forks the
//! supervisor, stays untouched in the supervisor, and is revived in each worker. So no Python code,
//! not even a fork hook that starts a thread, ever runs in the supervisor.

use pyo3::prelude::*;
use pyo3::types::PyTracebackMethods;
use ringfeed::internals::Fork;
use ringfeed::{BoxError, Result};

/// The interpreter, which the command holds from its start to its end.
pub struct Interpreter<'py>(pub Python<'py>);

/// Runs `fork` as `os.fork` would. Python renews its own locks in each worker. Those of other libraries
/// are the user's risk, which the start method `spawn` avoids.
pub fn forking<T>(_: Python<'_>, fork: impl FnOnce() -> T) -> T {
    // SAFETY: this thread holds the interpreter.
    unsafe { pyo3::ffi::PyOS_BeforeFork() };
    let forked = fork();
    // SAFETY: this thread still holds the interpreter, and only the parent returns from `fork`.
    unsafe { pyo3::ffi::PyOS_AfterFork_Parent() };
    forked
}

/// Makes the interpreter usable in a worker.
///
/// # Safety
///
/// This function must be called once, first thing, in a worker of a supervisor that was forked inside [`forking`].
pub unsafe fn revive() {
    // SAFETY: this is the thread that called `PyOS_BeforeFork`, and it still holds the interpreter.
    unsafe { pyo3::ffi::PyOS_AfterFork_Child() };
}

// SAFETY: see `forking`.
unsafe impl Fork for Interpreter<'_> {
    fn forking(&self, fork: &mut dyn FnMut()) {
        forking(self.0, fork);
    }

    unsafe fn enter_worker(&self) {
        // SAFETY: passed on to the caller.
        unsafe { revive() };
    }
}

/// Runs Python code for a caller in Rust. An exception becomes its text and its stack.
pub fn in_python<T>(action: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, BoxError> {
    Python::attach(|py| {
        action(py).map_err(|error| {
            let stack = error.traceback(py).and_then(|stack| stack.format().ok()).unwrap_or_default();
            format!("{error}\n{stack}").trim_end().into()
        })
    })
}
