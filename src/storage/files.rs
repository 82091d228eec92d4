//! The files that a store has indexed, which are read only while they are as they were then.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Cell;
use super::digest::read_pieces;
use crate::error::{Error, ReadError, Result};

/// The number of files that stay open. Any other is opened for each read, since descriptors are limited.
const OPEN_FILES: usize = 64;

thread_local! {
    /// During [`Files::check_after`], the address of the `Files` and those of its files that were read.
    static UNCHECKED: RefCell<(usize, Vec<usize>)> = const { RefCell::new((0, Vec::new())) };
}

/// What the file system says about a file that changes when the file is written to or replaced.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub len: u64,
    /// The time of the last write, in seconds and nanoseconds. Programs can set it.
    modified: (i64, i64),
    /// The time of the last change of any kind, such as a new mode. No program can set it.
    changed: (i64, i64),
    inode: u64,
    /// The time of the file's creation, which tells it from a later file that was given its inode.
    born: Option<SystemTime>,
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self {
            len: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
            inode: found.ino(),
            born: found.created().ok(),
        })
    }

    /// Opens a file to index it.
    pub fn open(path: &Path) -> Result<(File, Self)> {
        let opened = File::open(path).and_then(|file| Self::of(&file).map(|stamp| (file, stamp)));
        opened.map_err(|cause| Error::reading(path, cause))
    }

    /// Whether nothing at all has happened to the file between the two stamps.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.len, self.modified, self.version()) == (other.len, other.modified, other.version())
    }

    /// Adds all that [`Stamp::is_same`] compares.
    pub fn hash_into(&self, hasher: &mut Xxh3) {
        let (seconds, nanoseconds) = self.modified;
        hasher.update(bytemuck::cast_slice(&[self.len, seconds as u64, nanoseconds as u64, self.version()]));
    }

    /// Waits until the file system's clock has moved on from the last change, so that a later one gets another stamp.
    pub fn settle(&self) {
        let (seconds, nanoseconds) = self.changed;
        let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if let Some(age) = now.checked_sub(Duration::new(seconds.max(0) as u64, nanoseconds as u32)) {
            std::thread::sleep(tick.saturating_sub(age));
        }
    }

    /// One number for the inode and the time of the last change.
    fn version(&self) -> u64 {
        xxh3_64(bytemuck::cast_slice(&[self.changed.0 as u64, self.changed.1 as u64, self.inode]))
    }
}

/// A file as it was when it was indexed.
struct Indexed {
    path: PathBuf,
    stamp: Stamp,
    /// The hash of the pieces that the data set's digest covers.
    pieces: OnceLock<u64>,
    /// The last [`Stamp::version`] that was found to have the indexed contents.
    sound_version: AtomicU64,
}

fn stale(what: &str) -> ReadError {
    let problem = format!("the file {what} since the data set was opened; open the data set again");
    ReadError::Unavailable { problem, errno: libc::ESTALE }
}

impl Indexed {
    /// Opens the file. One that is gone is a failure of the system, so its rows are not skipped as missing
    /// samples.
    fn open(&self) -> Result<File, ReadError> {
        super::opened::open_for_sample(&self.path).map_err(|cause| match ReadError::from(cause) {
            ReadError::Corrupt { .. } => stale("has been removed"),
            failure => failure,
        })
    }

    /// Fails unless `file`, which is one of `files`, still has the contents that were indexed.
    fn check(&self, file: &File, files: usize) -> Result<(), ReadError> {
        let (then, now) = (&self.stamp, Stamp::of(file)?);
        if (now.len, now.modified) != (then.len, then.modified) {
            return Err(stale("has changed"));
        }
        if now.version() == self.sound_version.load(Relaxed) {
            return Ok(());
        }
        // Some file systems number their files afresh, so another inode alone proves nothing.
        if now.changed != then.changed && (now.inode, now.born) != (then.inode, then.born) {
            return Err(stale("has been replaced"));
        }
        // Only the contents tell a new link, name or mode from a write whose time was set back.
        if let Some(&pieces) = self.pieces.get() {
            let mut hasher = Xxh3::new();
            read_pieces(file, files, |piece| hasher.update(piece)).map_err(|cause| match cause.kind() {
                io::ErrorKind::UnexpectedEof => stale("has changed"),
                _ => cause.into(),
            })?;
            if hasher.digest() != pieces {
                return Err(stale("has changed"));
            }
            self.sound_version.store(now.version(), Relaxed);
        }
        Ok(())
    }
}

/// Files that each hold a run of rows.
#[derive(Default)]
pub struct Files {
    indexed: Vec<Indexed>,
    open: Vec<OnceLock<File>>,
    /// The row after each file's last.
    ends: Vec<usize>,
}

impl Files {
    /// Adds a file of `rows` rows. `stamp` was taken before the file was indexed, from the descriptor that
    /// indexed it.
    pub fn push(&mut self, path: &Path, stamp: Stamp, rows: usize) {
        self.ends.push(self.rows() + rows);
        let sound_version = stamp.version().into();
        self.indexed.push(Indexed { path: path.to_owned(), stamp, pieces: OnceLock::new(), sound_version });
        self.open.resize_with(self.indexed.len().min(OPEN_FILES), OnceLock::new);
    }

    pub fn rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Each file's rows and bytes.
    pub fn sizes(&self) -> impl Iterator<Item = (usize, u64)> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).zip(&self.indexed).map(|((start, end), file)| (end - start, file.stamp.len))
    }

    pub fn path(&self, file: usize) -> &Path {
        &self.indexed[file].path
    }

    /// The file that holds `row`, and the row's place in it.
    pub fn find(&self, row: usize) -> (usize, usize) {
        let file = self.ends.partition_point(|&end| end <= row);
        (file, row - file.checked_sub(1).map_or(0, |before| self.ends[before]))
    }

    pub fn describe(&self, noun: &str, row: usize) -> String {
        let (file, place) = self.find(row);
        format!("{noun} {place} of {}", self.path(file).display())
    }

    /// Lets `read` read a file, and fails if the file is no longer the one that was indexed.
    ///
    /// Forked workers share the descriptor and its offset, so `read` must give every read's position.
    pub fn with_file<T>(
        &self,
        file: usize,
        read: impl FnOnce(&File) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let indexed = &self.indexed[file];
        let fresh;
        let open = match self.open.get(file) {
            Some(kept) if let Some(open) = kept.get() => open,
            Some(kept) => indexed.open().map(|open| kept.get_or_init(|| open))?,
            None => {
                fresh = indexed.open()?;
                &fresh
            }
        };
        let outcome = read(open);
        // A write sets the file's times before it changes a byte, so the check comes after the read.
        indexed.check(open, self.indexed.len())?;
        outcome
    }

    /// Fills `cell` with `len` bytes of a file, from `start` on.
    pub fn read(&self, file: usize, start: u64, len: u64, cell: &mut Cell) -> Result<(), ReadError> {
        let defer_check = |(owner, files): &mut (usize, Vec<usize>)| {
            let is_deferred = *owner == std::ptr::from_ref(self).addr();
            if is_deferred && !files.contains(&file) {
                files.push(file);
            }
            is_deferred
        };
        match self.open.get(file).and_then(OnceLock::get) {
            Some(open) if UNCHECKED.with_borrow_mut(defer_check) => cell.fill(open, start, len),
            _ => self.with_file(file, |open| cell.fill(open, start, len)),
        }
    }

    /// Checks each file that `reads` has read once at its end, since a check takes as long as a small read.
    pub fn check_after<T>(&self, reads: impl FnOnce() -> T) -> Result<T, ReadError> {
        let outer = UNCHECKED.replace((std::ptr::from_ref(self).addr(), Vec::new()));
        let outcome = std::panic::catch_unwind(AssertUnwindSafe(reads));
        let (_, files) = UNCHECKED.replace(outer);
        let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        for file in files {
            self.with_file(file, |_| Ok(()))?;
        }
        Ok(outcome)
    }

    /// Lets `read` read a file through a descriptor that is not kept.
    fn inspect(&self, indexed: &Indexed, read: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let outcome = indexed.open().and_then(|file| {
            let outcome = read(&file);
            indexed.check(&file, self.indexed.len())?;
            Ok(outcome?)
        });
        outcome.map_err(|failure| failure.about(indexed.path.display()))
    }

    /// Adds the files' lengths in rows and in bytes, and their first 4 kB.
    pub fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        for (indexed, &end) in self.indexed.iter().zip(&self.ends) {
            let mut start = vec![0; indexed.stamp.len.min(4096) as usize];
            self.inspect(indexed, |file| file.read_exact_at(&mut start, 0))?;
            hasher.update(bytemuck::cast_slice(&[end as u64, indexed.stamp.len]));
            hasher.update(&start);
        }
        Ok(())
    }

    /// Adds each file's path and stamp, once any further write would change the stamp.
    pub fn hash_versions(&self, hasher: &mut Xxh3) {
        for Indexed { path, stamp, .. } in &self.indexed {
            stamp.settle();
            hasher.update(path.as_os_str().as_encoded_bytes());
            stamp.hash_into(hasher);
        }
    }

    /// Adds pieces from all over each file. Their hash is kept, to compare the file with later.
    pub fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        for indexed in &self.indexed {
            let mut own = Xxh3::new();
            let take = |piece: &[u8]| {
                hasher.update(piece);
                own.update(piece);
            };
            self.inspect(indexed, |file| read_pieces(file, self.indexed.len(), take))?;
            indexed.pieces.get_or_init(|| own.digest());
        }
        Ok(())
    }
}
