//! The lock that gives a folder one writer of logs.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use crate::error::{Attempt, Error, Result};

/// The processes of a run that was just killed take a moment to let go of the lock.
const PATIENCE: Duration = Duration::from_secs(3);

/// Takes `folder` for as long as the result, or a copy that a child has inherited, stays open.
pub fn lock_folder(folder: &Path) -> Result<File> {
    lock_with(folder, File::try_lock)
}

/// Joins a lock on `folder` that its holder has turned into a shared one, for a child that inherits nothing.
pub fn join_folder_lock(folder: &Path) -> Result<File> {
    lock_with(folder, File::try_lock_shared)
}

fn lock_with(folder: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<File> {
    let path = folder.join(".lock");
    // A network file system gives a shared lock only to a reader.
    let file = File::options().create(true).read(true).append(true).open(&path).writing(&path)?;
    for _ in 0..100 {
        // Some cluster file systems have no locks, and a run must work there too.
        if !matches!(try_lock(&file), Err(TryLockError::WouldBlock)) {
            return Ok(file);
        }
        std::thread::sleep(PATIENCE / 100);
    }
    Err(Error::in_file(folder, "another run is using this folder"))
}
