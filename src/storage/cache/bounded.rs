//! The part of the cache that has a limit: blocks of remote files, unpacked shards and indices.
//!
//! Each entry can be made again, so any may be removed at any time. Nothing but an unpacked shard needs the cache to
//! work at all: without it, blocks are fetched for each read, and indices are held in memory.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::io::Errno;

use super::draft::{Draft, DraftWait};
use super::ledger::{Ledger, room_for};
use super::{REMEDY, cache_folder};
use crate::error::{Attempt, Error, ReadError, Result, warn};
use crate::storage::wait::{TICK, keep_waiting, sleep};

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
    /// Opens the cache at `root`, or else the default one. The default limit is half of what the disk has free
    /// apart from the cache itself.
    pub fn open(root: Option<&Path>, limit: Option<u64>) -> Result<Self> {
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

    fn path(&self, Key(kind, hash): Key) -> Result<PathBuf> {
        Ok(self.folder.as_ref().map_err(Error::clone)?.join(format!("{hash:032x}.{}", kind.suffix())))
    }

    pub fn has(&self, key: Key) -> bool {
        self.path(key).is_ok_and(|path| path.exists())
    }

    /// Opens an entry, if it is there, and notes that it was used. Returns its length too.
    pub fn get(&self, key: Key) -> Option<(File, u64)> {
        let file = File::open(self.path(key).ok()?).ok()?;
        let found = file.metadata().ok()?;
        if found.modified().ok()?.elapsed().is_ok_and(|age| age > USE_RESOLUTION) {
            let _ = file.set_modified(SystemTime::now());
        }
        Some((file, found.len()))
    }

    /// Removes an entry that has turned out to be damaged.
    pub fn remove(&self, key: Key) -> io::Result<()> {
        match std::fs::remove_file(self.path(key).map_err(io::Error::other)?) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Tries to become the writer of an entry, and returns `None` if someone else is. If the cache cannot be
    /// written, the writer writes to memory.
    fn try_claim(&self, key: Key) -> Result<Option<Claim<'_>>, ReadError> {
        let start = || {
            let path = self.path(key)?;
            // The folder may have been deleted under the run.
            let again = |_| cache_folder(self.root.as_deref(), FOLDER).and_then(|_| Draft::try_start(&path));
            Draft::try_start(&path).or_else(again)
        };
        let draft = match start() {
            Ok(None) => return Ok(None),
            Ok(Some(draft)) => Ok(draft),
            Err(error) => Err(error),
        };
        if let Some((file, _)) = self.get(key) {
            return Ok(Some(Claim::Present(file)));
        }
        let target = match draft {
            Ok(draft) => Target::Draft(draft),
            Err(error) => Target::Memory(self.memory_instead(key, Some(error))?),
        };
        Ok(Some(Claim::Granted(EntryWriter {
            cache: self,
            key,
            target,
            len: 0,
            reserved: 0,
            if_full: IfFull::Fail,
        })))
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
        let mut wait = DraftWait::new();
        loop {
            if let Some((file, _)) = self.get(key) {
                return Ok(Claim::Present(file));
            }
            if let Some(claim) = self.try_claim(key)? {
                return Ok(claim);
            }
            keep_waiting()?;
            poll()?;
            wait.pause(&self.path(key).unwrap_or_default());
        }
    }

    /// A file in memory for an entry that the cache cannot take: because of `fault`, or else for lack of room.
    fn memory_instead(&self, key: Key, fault: Option<Error>) -> Result<File, ReadError> {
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
    fn reserve(&self, file: &File, old: u64, new: u64) -> io::Result<bool> {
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

enum Target {
    Draft(Draft),
    Memory(File),
}

/// What a writer does if other writers have all the room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfFull {
    Fail,
    Wait,
}

/// Writes an entry. If the cache turns out to have no room, the entry moves to memory.
pub struct EntryWriter<'a> {
    cache: &'a Cache,
    key: Key,
    target: Target,
    len: u64,
    /// The bytes that the ledger has counted for it.
    reserved: u64,
    pub if_full: IfFull,
}

impl EntryWriter<'_> {
    /// The file, whose first [`EntryWriter::written`] bytes can be read.
    pub fn file(&self) -> &File {
        match &self.target {
            Target::Draft(draft) => draft.file.get_ref(),
            Target::Memory(file) => file,
        }
    }

    pub fn written(&self) -> u64 {
        self.len
    }

    /// Makes room for `len` bytes in all. Returns whether the entry is still going to the cache.
    pub fn reserve(&mut self, len: u64) -> Result<bool, ReadError> {
        let room = room_for(len);
        while matches!(self.target, Target::Draft(_)) && room > self.reserved {
            match self.cache.reserve(self.file(), self.reserved, room) {
                Ok(true) => self.reserved = room,
                Ok(false) if self.if_full == IfFull::Wait && room <= self.cache.limit => sleep(TICK)?,
                outcome => self.move_to_memory(outcome.err())?,
            }
        }
        Ok(matches!(self.target, Target::Draft(_)))
    }

    fn move_to_memory(&mut self, cause: Option<io::Error>) -> Result<(), ReadError> {
        // A wait that was ended is no fault of the disk.
        keep_waiting()?;
        let fault = cause.and_then(|cause| self.failure(cause).err());
        let (mut memory, mut written) = (self.cache.memory_instead(self.key, fault)?, self.file());
        written.rewind()?;
        io::copy(&mut written.take(self.len), &mut memory)?;
        self.target = Target::Memory(memory);
        Ok(())
    }

    fn failure(&self, cause: io::Error) -> Result<()> {
        let folder = self.cache.folder.as_ref().map_err(Error::clone)?;
        Err(cause).cannot(format_args!("write to {} (make room, or {REMEDY})", folder.display()))
    }

    /// Publishes the entry, and returns it open.
    pub fn finish(self) -> Result<File, ReadError> {
        let file = self.file().try_clone()?;
        if let (Target::Draft(draft), Ok(folder), Ok(path)) =
            (self.target, &self.cache.folder, self.cache.path(self.key))
        {
            file.set_len(self.len)?;
            // If any of this fails, the entry is just not kept.
            if let Ok(_ledger) = file.sync_data().and_then(|()| Ledger::lock(folder)) {
                let _ = draft.publish(&path);
            }
        }
        Ok(file)
    }
}

impl Write for EntryWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let end = self.len + bytes.len() as u64;
        if end > self.reserved {
            self.reserve(end.max((self.len + self.len / 8).min(self.cache.limit / 2)))?;
        }
        match self.file().write_all_at(bytes, self.len) {
            Err(cause) if matches!(self.target, Target::Draft(_)) => {
                self.move_to_memory(Some(cause))?;
                self.file().write_all_at(bytes, self.len)?;
            }
            written => written?,
        }
        self.len = end;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
