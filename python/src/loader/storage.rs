//! The settings of remote storage, and how Python's lock is let go while a read waits for a store.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use ringfeed::Storage;
use ringfeed::internals::{self, ReadError, Reader};

/// What `Storage` in `_datasets/storage.py` holds.
#[derive(FromPyObject)]
pub struct StorageSettings {
    cache: Option<PathBuf>,
    cache_bytes: Option<u64>,
    anonymous: bool,
    endpoint: Option<String>,
    region: Option<String>,
    profile: Option<String>,
    access_key_id: Option<String>,
    secret_access_key: Option<String>,
    session_token: Option<String>,
    hub_token: Option<String>,
    hub_endpoint: Option<String>,
    headers: std::collections::BTreeMap<String, String>,
    options: std::collections::BTreeMap<String, String>,
    timeout: f64,
    retry_for: f64,
}

pub fn storage_of(settings: Option<StorageSettings>) -> Storage {
    fn with<T>(storage: Storage, value: Option<T>, set: fn(Storage, T) -> Storage) -> Storage {
        value.into_iter().fold(storage, set)
    }
    let Some(given) = settings else { return Storage::new() };
    let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    let mut storage = Storage::new().anonymous(given.anonymous);
    storage = storage.timeout(seconds(given.timeout)).retry_for(seconds(given.retry_for));
    storage = with(storage, given.cache, Storage::cache);
    storage = with(storage, given.cache_bytes, Storage::cache_bytes);
    storage = with(storage, given.endpoint, Storage::endpoint);
    storage = with(storage, given.region, Storage::region);
    storage = with(storage, given.profile, Storage::profile);
    storage = with(storage, given.hub_token, Storage::hub_token);
    storage = with(storage, given.hub_endpoint, Storage::hub_endpoint);
    if let (Some(id), Some(secret)) = (given.access_key_id, given.secret_access_key) {
        storage = storage.access_keys(&id, &secret, given.session_token.as_deref());
    }
    storage = given.headers.into_iter().fold(storage, |storage, (name, value)| storage.header(name, value));
    given.options.into_iter().fold(storage, |storage, (name, value)| storage.option(name, value))
}

#[pyfunction]
pub fn without_secrets(path: PathBuf) -> OsString {
    internals::without_secrets(&path).into_os_string()
}

/// Runs `code` without Python's lock. A signal's handler that raises ends its waits, and the exception is returned.
pub fn released<T: Send>(py: Python<'_>, code: impl Send + FnOnce() -> T) -> PyResult<T> {
    py.detach(|| {
        let raised = Rc::new(RefCell::new(None));
        let exception = Rc::clone(&raised);
        let should_stop = move || {
            let mut exception = exception.borrow_mut();
            if exception.is_none() {
                *exception = Python::try_attach(|py| py.check_signals().err()).flatten();
            }
            exception.is_some()
        };
        let outcome = internals::interruptible(should_stop, code);
        raised.take().map_or(Ok(outcome), Err)
    })
}

/// How long after an outage has ended a batch its samples are still being read again.
const OUTAGE_MEMORY: Duration = Duration::from_secs(5);

thread_local! {
    /// The outage that has just ended a batch. Its samples are read again one by one, to name the one that failed.
    static OUTAGE: Cell<Option<(ReadError, Instant)>> = const { Cell::new(None) };
}

/// What a read is part of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// A batch that Rust makes whole. If it fails, its samples are read again.
    Batch,
    Sample,
}

/// Runs a read, without Python's lock if it may have to wait. It does not sit out one outage twice.
#[inline]
pub fn read<T: Send>(
    (py, reader, reading): (Python<'_>, &Reader, Reading),
    read: impl Send + FnOnce() -> Result<T, ReadError>,
) -> PyResult<Result<T, ReadError>> {
    if !reader.may_wait() {
        return Ok(read());
    }
    let earlier =
        OUTAGE.take().filter(|(_, since)| reading == Reading::Sample && since.elapsed() < OUTAGE_MEMORY);
    let outcome = released(py, || if earlier.is_some() { internals::impatiently(read) } else { read() })?;
    let outage = outcome.as_ref().err().filter(|failure| failure.errno() == Some(internals::OUTAGE));
    match (outage, earlier) {
        (Some(_), Some((earlier, _))) => return Ok(Err(earlier)),
        (Some(outage), None) if reading == Reading::Batch => {
            OUTAGE.set(Some((outage.clone(), Instant::now())))
        }
        (_, earlier) => OUTAGE.set(earlier),
    }
    Ok(outcome)
}
