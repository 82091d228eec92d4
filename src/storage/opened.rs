//! A record of the files that are opened for samples, by which a worker can tell what a batch was made from.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::lock;

/// Read first, so that a process which records nothing never holds a lock that a fork could copy.
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static OPENED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Opens a file that a sample is read from.
pub fn open_for_sample(path: &Path) -> io::Result<File> {
    if IS_RECORDING.load(Relaxed) {
        lock(&OPENED).push(path.to_owned());
    }
    File::open(path)
}

/// Starts or ends the record, and returns the paths that it had.
#[cfg(feature = "internals")]
pub fn record_opened_files(is_on: bool) -> Vec<PathBuf> {
    IS_RECORDING.store(is_on, Relaxed);
    std::mem::take(&mut lock(&OPENED))
}
