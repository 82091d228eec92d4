//! The count of the bytes in the bounded part of the cache, and the removal of what was used longest ago.
//!
//! The count is raised before a file grows, and is never lowered but by counting the files again. So a death at any
//! point leaves it too high, which only brings the next count forward.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::bounded::EntryKind;
use super::draft::{Draft, DraftWait};
use crate::storage::wait::keep_waiting;

const NAME: &str = "ledger";
/// What even the smallest file takes of a disk.
const PAGE: u64 = 4096;
/// An index counts as used this many seconds later than it was, since it is small and slow to make again.
const INDEX_GRACE: i64 = 30 * 24 * 3600;

/// The room that a file of `len` bytes takes.
pub(super) fn room_for(len: u64) -> u64 {
    len.next_multiple_of(PAGE)
}

/// A file in the bounded part of the cache.
pub(super) struct Stored {
    pub path: PathBuf,
    pub room: u64,
    /// It is `None` for a draft.
    pub kind: Option<EntryKind>,
    /// The files that are lowest in this are removed first.
    rank: (i64, i64),
}

impl Stored {
    /// The entries and drafts in `folder`.
    pub fn all(folder: &Path) -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for entry in folder.read_dir()? {
            let entry = entry?;
            crate::process::beat();
            let Some(found) = entry.metadata().ok().filter(|_| entry.file_name() != NAME) else { continue };
            let path = entry.path();
            let kind = EntryKind::of(&path);
            let rank = match kind {
                None => (i64::MIN, 0),
                Some(EntryKind::Index) => (found.mtime() + INDEX_GRACE, found.mtime_nsec()),
                Some(_) => (found.mtime(), found.mtime_nsec()),
            };
            all.push(Self { path, room: room_for(found.len()), kind, rank });
        }
        Ok(all)
    }

    /// Removes the file, unless it is a draft whose writer lives. Whoever has an entry open can read on.
    pub fn remove(&self) -> bool {
        if self.path.extension().is_some_and(|extension| extension == "draft") {
            return Draft::try_start(&self.path.with_extension("")).is_ok_and(|draft| draft.is_some());
        }
        std::fs::remove_file(&self.path).is_ok()
    }
}

/// The count, which this thread has locked. No file grows or is renamed but under this lock.
pub(super) struct Ledger<'a> {
    file: File,
    folder: &'a Path,
}

impl<'a> Ledger<'a> {
    pub fn lock(folder: &'a Path) -> io::Result<Self> {
        let (path, mut wait) = (folder.join(NAME), DraftWait::new());
        loop {
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)?;
            match file.try_lock() {
                Ok(()) => return Ok(Self { file, folder }),
                Err(TryLockError::WouldBlock) => keep_waiting()?,
                Err(TryLockError::Error(cause)) => return Err(cause),
            }
            wait.pause_for(path.clone());
            // A new ledger is empty, so the files are counted again. It misses only the one growth that the
            // suspended holder may still make.
            if wait.is_in_vain()
                && let Err(cause) = std::fs::remove_file(&path)
                && cause.kind() != io::ErrorKind::NotFound
            {
                return Err(cause);
            }
        }
    }

    /// The count in `folder`, which may be too high.
    pub fn peek(folder: &Path) -> u64 {
        File::open(folder.join(NAME)).ok().as_ref().and_then(Self::read).unwrap_or(0)
    }

    fn read(file: &File) -> Option<u64> {
        let mut count = [0; 8];
        file.read_exact_at(&mut count, 0).ok().map(|()| u64::from_le_bytes(count))
    }

    fn write(&self, count: u64) -> io::Result<()> {
        self.file.write_all_at(&count.to_le_bytes(), 0)
    }

    /// Counts `bytes` more, and returns false if they do not fit under `limit` whatever is removed.
    pub fn add(&self, bytes: u64, limit: u64) -> io::Result<bool> {
        let used = match Self::read(&self.file) {
            Some(used) if used.saturating_add(bytes) <= limit => used,
            // A tenth is freed, so that the files are not counted again for each new one.
            _ => self.shrink(|_| (limit - limit / 10).min(limit.saturating_sub(bytes)))?,
        };
        if used + bytes > limit {
            return Ok(false);
        }
        self.write(used + bytes).map(|()| true)
    }

    /// Removes files until they take no more than `target` makes of what they take now. Returns what is left.
    pub fn shrink(&self, target: impl FnOnce(u64) -> u64) -> io::Result<u64> {
        let mut all = Stored::all(self.folder)?;
        all.sort_unstable_by_key(|stored| stored.rank);
        let mut used = all.iter().map(|stored| stored.room).sum();
        let target = target(used);
        for stored in all {
            crate::process::beat();
            if (used > target || stored.kind.is_none()) && stored.remove() {
                used -= stored.room;
            }
        }
        self.write(used).map(|()| used)
    }
}

impl Drop for Ledger<'_> {
    fn drop(&mut self) {
        // Closing is not enough if another thread has forked meanwhile.
        let _ = self.file.unlock();
    }
}
