//! How an entry of the cache comes to be.
//!
//! An entry is written as a [`Draft`], which its writer holds an `flock` on, and appears by a rename. So an entry is
//! whole or absent, and a dead writer's draft is simply taken over.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::REMEDY;
use super::holder::{holder, is_holder_stuck};
use crate::error::{Attempt, Error, Result, warn};

/// How long another process may hold up this one before that is reported.
const STALL: Duration = Duration::from_secs(60);

/// How often a waiting process asks whether the holder of the lock is suspended.
const LOOK: Duration = Duration::from_millis(100);

/// A function that a long job calls often. Its error ends the job.
pub type Poll<'a> = dyn FnMut() -> Result<()> + 'a;

/// An entry that this thread alone is writing. It is discarded unless it is published.
pub struct Draft {
    pub file: BufWriter<File>,
    path: PathBuf,
    is_published: bool,
}

impl Draft {
    pub(super) fn path_for(entry: &Path) -> PathBuf {
        entry.with_added_extension("draft")
    }

    /// Starts the entry at `entry`, unless someone else is writing it. The caller should then look for the entry
    /// again, since it may have been published a moment ago.
    pub fn try_start(entry: &Path) -> Result<Option<Self>> {
        let path = Self::path_for(entry);
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(&path).writing(&path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) => {
                return Err(cause).cannot(format_args!("lock {} ({REMEDY})", path.display()));
            }
        }
        // The last holder may have renamed or removed the file since it was opened here.
        let locked = file.metadata().writing(&path)?;
        if !path.metadata().is_ok_and(|named| named.ino() == locked.ino()) {
            return Ok(None);
        }
        if locked.len() > 0 {
            file.set_len(0).writing(&path)?;
        }
        Ok(Some(Self { file: BufWriter::with_capacity(1 << 16, file), path, is_published: false }))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.file.write_all(bytes);
        self.checked(written)
    }

    /// Words a failure to write the draft.
    pub fn checked<T>(&self, outcome: io::Result<T>) -> Result<T> {
        outcome.cannot(format_args!("write {} (make room, or {REMEDY})", self.path.display()))
    }

    /// Makes the draft the entry at `entry`. Its bytes reach the disk first, so it is whole after a power cut too.
    pub fn publish(mut self, entry: &Path) -> Result<()> {
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_data());
        self.checked(synced)?;
        self.rename(entry)
    }

    /// Makes the draft the entry at `entry` as it is.
    pub(super) fn rename(mut self, entry: &Path) -> Result<()> {
        self.checked(std::fs::rename(&self.path, entry))?;
        self.is_published = true;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published {
            let _ = std::fs::remove_file(&self.path);
        }
        // Closing is not enough if another thread has forked meanwhile.
        let _ = self.file.get_ref().unlock();
    }
}

/// Waits for a file that another process has locked.
pub struct DraftWait {
    locked: PathBuf,
    since: Instant,
    last_look: Instant,
    is_reported: bool,
}

impl DraftWait {
    pub fn new() -> Self {
        Self { locked: PathBuf::new(), since: Instant::now(), last_look: Instant::now(), is_reported: false }
    }

    /// Sleeps for a moment, and warns once if the wait for the draft of `entry` has become long.
    pub fn pause(&mut self, entry: &Path) {
        self.pause_for(Draft::path_for(entry));
    }

    pub(super) fn pause_for(&mut self, locked: PathBuf) {
        if self.locked != locked {
            *self = Self { locked, ..Self::new() };
        }
        let waited = self.since.elapsed();
        if waited > STALL && !std::mem::replace(&mut self.is_reported, true) {
            let process = holder(&self.locked)
                .map_or("the process that".to_owned(), |pid| format!("process {pid}, which"));
            warn(&format!(
                "still waiting after {} s for {process} has locked {}",
                waited.as_secs(),
                self.locked.display()
            ));
        }
        std::thread::sleep((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }

    /// Whether the process that is waited for has been found to be suspended.
    pub(super) fn is_in_vain(&mut self) -> bool {
        if self.last_look.elapsed() < LOOK {
            return false;
        }
        self.last_look = Instant::now();
        is_holder_stuck(&self.locked)
    }
}

/// What `open` makes of the entry at `entry`. If it finds no sound one, one process calls `write` while the others
/// wait.
pub fn open_or_write<T>(
    entry: &Path,
    poll: &mut Poll<'_>,
    open: impl Fn() -> Result<Option<T>>,
    write: impl FnOnce(&mut Draft, &mut Poll<'_>) -> Result<()>,
) -> Result<T> {
    let mut wait = DraftWait::new();
    let mut draft = loop {
        if let Some(opened) = open()? {
            return Ok(opened);
        }
        if let Some(draft) = Draft::try_start(entry)? {
            break draft;
        }
        poll()?;
        wait.pause(entry);
    };
    if let Some(opened) = open()? {
        return Ok(opened);
    }
    write(&mut draft, poll)?;
    draft.publish(entry)?;
    open()?.ok_or_else(|| Error::in_file(entry, "the cache was emptied while it was written; try again"))
}
