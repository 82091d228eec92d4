//! The part of the cache that has a limit: blocks of remote files, unpacked shards and indices.
//!
//! Each entry can be made again, so any may be removed at any time. Nothing but an unpacked shard needs the cache to
//! work at all: without it, blocks are fetched for each read, and indices are held in memory.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::io::Errno;

use super::draft::{Draft, DraftWait};
use super::ledger::Ledger;
use super::writer::EntryWriter;
use super::{cache_folder, seal};
use crate::error::{Error, ReadError, Result, warn};
use crate::storage::wait::keep_waiting;

pub(super) const FOLDER: &str = "data-1";
const BLOCK: u64 = 2 << 20;
const SMALLEST_BLOCK: u64 = 16 << 10;
/// A small cache has smaller blocks, so that it holds at least this many.
const FEWEST_BLOCKS: u64 = 128;
/// An entry's time of use is noted no more often than this.
const USE_RESOLUTION: Duration = Duration::from_secs(1);

/// What an entry holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EntryKind {
    /// Bytes of a remote file.
    Block,
    /// A compressed file's contents.
    Unpacked,
    /// An index of shards, or the listing of one.
    Index,
}

impl EntryKind {
    fn suffix(self) -> &'static str {
        ["block", "unpacked", "index"][self as usize]
    }

    pub(super) fn of(path: &Path) -> Option<Self> {
        let suffix = path.extension()?;
        [Self::Block, Self::Unpacked, Self::Index].into_iter().find(|kind| suffix == kind.suffix())
    }
}

/// The name of an entry. The hash covers all that the contents depend on, so no entry is ever stale.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub EntryKind, pub u128);

/// One user's cache, as one data set uses it.
pub struct Cache {
    root: Option<PathBuf>,
    /// The folder, or why there is none.
    pub(super) folder: Result<PathBuf>,
    limit: u64,
    has_warned: AtomicBool,
}

/// The outcome of an attempt to become an entry's writer.
pub enum Claim<'a> {
    /// The entry is there.
    Present(File),
    /// It is not, and this thread alone is to write it.
    Granted(EntryWriter<'a>),
}

impl Cache {
    /// Opens the cache at `root`, or else the default one. The default limit is half of the space that
    /// would be free without the cache.
    pub fn open(root: Option<&Path>, limit: Option<u64>) -> Result<Self> {
        seal::prepare();
        let folder = cache_folder(root, FOLDER);
        let share = |folder: &PathBuf| {
            let free = rustix::fs::statvfs(folder).map_or(0, |disk| disk.f_bavail * disk.f_frsize);
            free.saturating_add(Ledger::peek(folder)) / 2
        };
        let limit = match limit {
            Some(limit) => limit,
            None => limit_from_environment()?.unwrap_or_else(|| folder.as_ref().map_or(0, share)),
        };
        Ok(Self { root: root.map(Path::to_owned), folder, limit, has_warned: AtomicBool::new(false) })
    }

    /// A cache that keeps nothing.
    pub fn none() -> Self {
        Self {
            root: None,
            folder: Err(Error::invalid("there is no cache")),
            limit: 0,
            has_warned: true.into(),
        }
    }

    /// The most bytes that the entries may take.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The size of the blocks in which remote files are fetched.
    pub fn block_size(&self) -> u64 {
        1 << (self.limit / FEWEST_BLOCKS).clamp(SMALLEST_BLOCK, BLOCK).ilog2()
    }

    pub(super) fn path(&self, Key(kind, hash): Key) -> Result<PathBuf> {
        Ok(self.folder.as_ref().map_err(Error::clone)?.join(format!("{hash:032x}.{}", kind.suffix())))
    }

    pub fn has(&self, key: Key) -> bool {
        self.path(key).is_ok_and(|path| path.exists())
    }

    /// Opens an entry, if it is there, and notes that it was used. Returns its length too.
    pub fn get(&self, key: Key) -> Option<(File, u64)> {
        let path = self.path(key).ok()?;
        let file = File::open(&path).ok()?;
        let (found, is_block) = (file.metadata().ok()?, key.0 == EntryKind::Block);
        let len = if is_block { seal::sound_len(&path, &file, found.len()).ok()? } else { Some(found.len()) };
        if found.modified().ok()?.elapsed().is_ok_and(|age| age > USE_RESOLUTION) {
            let _ = file.set_modified(SystemTime::now());
        }
        Some((file, len?))
    }

    /// Removes an entry that has turned out to be damaged.
    pub fn remove(&self, key: Key) -> io::Result<()> {
        match std::fs::remove_file(self.path(key).map_err(io::Error::other)?) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Tries to become the writer of an entry by locking the draft of `name`, and returns `None` if someone else has.
    /// If the cache cannot be written, the writer writes to memory.
    fn try_claim(&self, key: Key, name: &Result<PathBuf>) -> Result<Option<Claim<'_>>, ReadError> {
        let start = |name: PathBuf| {
            // The folder may have been deleted under the run.
            let again = |_| cache_folder(self.root.as_deref(), FOLDER).and_then(|_| Draft::try_start(&name));
            Draft::try_start(&name).or_else(again)
        };
        let Some(draft) = name.clone().and_then(start).transpose() else { return Ok(None) };
        Ok(Some(match self.get(key) {
            Some((file, _)) => Claim::Present(file),
            None => Claim::Granted(EntryWriter::new(self, key, draft)?),
        }))
    }

    /// Waits until the entry is there or this thread is its writer.
    pub fn claim(&self, key: Key) -> Result<Claim<'_>, ReadError> {
        self.claim_polling(key, || Ok(()))
    }

    /// Does what [`Cache::claim`] does, and calls `poll` often meanwhile. Its error ends the wait.
    pub fn claim_polling(
        &self,
        key: Key,
        mut poll: impl FnMut() -> Result<(), ReadError>,
    ) -> Result<Claim<'_>, ReadError> {
        let (mut wait, mut name) = (DraftWait::new(), self.path(key));
        loop {
            if let Some((file, _)) = self.get(key) {
                return Ok(Claim::Present(file));
            }
            if let Some(claim) = self.try_claim(key, &name)? {
                return Ok(claim);
            }
            keep_waiting()?;
            poll()?;
            if let Ok(name) = &mut name {
                wait.pause(name);
                // A suspended writer keeps its draft, and those who wait for it agree on a second one.
                if wait.is_in_vain() {
                    name.add_extension("next");
                }
            }
        }
    }

    /// A file in memory for an entry that the cache cannot take: because of `fault`, or else for lack of room.
    pub(super) fn memory_instead(&self, key: Key, fault: Option<Error>) -> Result<File, ReadError> {
        if key.0 == EntryKind::Unpacked {
            let (why, errno) = match fault {
                Some(fault) => (fault.to_string(), libc::EIO),
                None => {
                    (format!("it does not fit into {} bytes; raise `cache_bytes`", self.limit), libc::ENOSPC)
                }
            };
            let problem = format!("a compressed shard is unpacked into the cache, but {why}");
            return Err(ReadError::Unavailable { problem, errno });
        }
        if let Some(fault) = fault
            && !self.has_warned.swap(true, Relaxed)
        {
            warn(&format!("{fault}; going on without the cache, which is slower"));
        }
        Ok(rustix::fs::memfd_create("ringfeed-entry", MemfdFlags::CLOEXEC).map_err(io::Error::from)?.into())
    }

    /// Lets `file` grow from `old` to `new` bytes. Returns false if the limit leaves no room for that.
    pub(super) fn reserve(&self, file: &File, old: u64, new: u64) -> io::Result<bool> {
        let Some(folder) = self.folder.as_ref().ok().filter(|_| new <= self.limit) else { return Ok(false) };
        let ledger = Ledger::lock(folder)?;
        let grow = || {
            if !ledger.add(new - old, self.limit)? {
                return Ok(false);
            }
            match rustix::fs::fallocate(file, FallocateFlags::empty(), old, new - old) {
                Err(Errno::OPNOTSUPP) => file.set_len(new),
                grown => grown.map_err(io::Error::from),
            }
            .map(|()| true)
        };
        match grow() {
            // Others have filled the disk, so the cache makes do with what it has.
            Err(cause)
                if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =>
            {
                ledger.shrink(|used| used.saturating_sub((used / 10).max(new - old)))?;
                grow()
            }
            grown => grown,
        }
    }
}

fn limit_from_environment() -> Result<Option<u64>> {
    let Some(text) = crate::storage::variable("RINGFEED_CACHE_BYTES") else { return Ok(None) };
    match text.trim().parse::<f64>() {
        Ok(bytes) if bytes >= 0.0 => Ok(Some(bytes as u64)),
        _ => Err(Error::invalid(format_args!(
            "RINGFEED_CACHE_BYTES is `{text}`; give a number, such as 200e9"
        ))),
    }
}
