//! `ringfeed._native`: the runtime, for the Python package. `_native.pyi` documents each name.
//!
//! Python supplies the callables and decides what a job means. This crate forks, dispatches, and
//! moves arrays in and out of slots.

mod batch;
mod bridge;
mod compile;
mod env;
mod interpreter;
mod jobs;
mod loader;
mod logger;
mod pipeline;
mod sink;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{
    PyConnectionAbortedError, PyConnectionRefusedError, PyConnectionResetError, PyLookupError, PyMemoryError,
    PyOSError, PyRuntimeError, PyTimeoutError, PyValueError,
};
use pyo3::prelude::*;
use ringfeed::{Error, ErrorKind};

fn raised(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => PyValueError::new_err(message),
        ErrorKind::Memory => PyMemoryError::new_err(message),
        ErrorKind::Io => PyOSError::new_err(message),
        ErrorKind::Refused => PyConnectionRefusedError::new_err(message),
        ErrorKind::PeerRestarted => PyConnectionResetError::new_err(message),
        ErrorKind::PeerLost => PyConnectionAbortedError::new_err(message),
        ErrorKind::Missing => PyLookupError::new_err(message),
        ErrorKind::Timeout => PyTimeoutError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::cuda::SlotRegistry,
        batch::native::NativeBatch,
        batch::padding::Padding,
        batch::reader::BatchReader,
        batch::writer::{BatchWriter, collate},
        bridge::Bridge,
        compile::gather::gather,
        compile::part::{Column, Part},
        compile::picture::{Held, Picture},
        compile::step::Step,
        env::client::EnvClient,
        env::returns::{advantages, v_trace},
        env::switch::StateSwitch,
        jobs::Scheduler,
        loader::digest::Digester,
        loader::group::{DeathReport, WorkerGroup, relay, wait_for_closed_groups},
        loader::locks::LockId,
        loader::monitor::{LoaderMonitor, Stage, staged},
        loader::offsets::{has_record_lock, shared_offsets, take_own_offset},
        loader::order::{Mixture, Order, Shards},
        loader::plan::{TransformPlan, auto_augment_pairs, recipe_problem},
        loader::policy::{Charge, automatic_workers, charge, memory_budget, substitute_places},
        loader::source::{Source, is_junk, thrash_warning},
        loader::source_batch::source_batch,
        loader::storage::without_secrets,
        loader::text::{Documents, pack},
        loader::worker::{Stopped, WorkerHandle, fetch},
        logger::Logger,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const DUMP_STACK_SIGNAL: i32 = ringfeed::internals::WorkerHandle::DUMP_STACK_SIGNAL;
    #[pymodule_export]
    const MAX_WORKERS: usize = ringfeed::internals::GroupSpec::MAX_WORKERS;
    #[pymodule_export]
    const UNNAMED: u64 = ringfeed::internals::WorkerHandle::UNNAMED;

    /// The extension has its own copy of Rust's runtime, so its panic hook affects no other library.
    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        ringfeed::internals::silence_decoder_panics();
        Ok(())
    }

    #[pyfunction]
    fn cores() -> usize {
        ringfeed::internals::cores()
    }

    #[pyfunction]
    fn record_opened_files(is_on: bool) -> Vec<OsString> {
        ringfeed::internals::record_opened_files(is_on).into_iter().map(OsString::from).collect()
    }

    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        ringfeed::cli::main_with(arguments, Some(&crate::interpreter::Interpreter(py)))
    }
}
