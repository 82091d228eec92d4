//! The files that a store has indexed, which are read only while they are as they were then.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::Xxh3;

use super::cache::Cache;
use super::digest::{fetch_pieces, pieces, read_pieces};
use super::indexed::IndexedFile;
use super::{Access, Ahead, ByteSource, CacheNeed, Cell, Location, Stamp};
use crate::error::{ReadError, Result};

/// The number of files that stay open, since descriptors are limited. A file takes the place of the one before it
/// whose number leaves the same remainder.
const OPEN_FILES: usize = 128;
/// The bytes at each file's start that [`Files::hash_into`] covers.
const START_BYTES: u64 = 4096;

thread_local! {
    /// During [`Files::check_after`], the address of the `Files` and those of its files that were read.
    static UNCHECKED: RefCell<(usize, Vec<usize>)> = const { RefCell::new((0, Vec::new())) };
}

/// A local file that is kept open, with its number. Nothing waits for the lock, since a fork may have left it with a
/// thread that does not exist.
type Slot = Mutex<Option<(usize, Arc<ByteSource>)>>;

/// Files that each hold a run of rows.
#[derive(Default)]
pub struct Files {
    indexed: Vec<Arc<IndexedFile>>,
    open: Vec<Slot>,
    /// The row after each file's last.
    ends: Vec<usize>,
    need: Option<CacheNeed>,
}

impl Files {
    /// Adds a file of `rows` rows. `stamp` was taken before the file was indexed.
    pub fn push(&mut self, location: &Location, stamp: Stamp, rows: usize) {
        self.push_indexed(Arc::new(IndexedFile::new(location.clone(), stamp)), rows, None);
    }

    /// Adds a file of `rows` rows. If it is compressed, it is read from a cache, where it takes so many bytes.
    pub fn push_indexed(&mut self, file: Arc<IndexedFile>, rows: usize, unpacked: Option<(&Cache, u64)>) {
        let need = match (unpacked, &file.stamp) {
            (Some((cache, bytes)), _) => Some(CacheNeed { bytes, limit: cache.limit() }),
            (None, Stamp::Remote(object)) => {
                Some(CacheNeed { bytes: object.len(), limit: object.cache().limit() })
            }
            (None, Stamp::Local(_)) => None,
        };
        self.need = CacheNeed::join(self.need, need);
        self.ends.push(self.rows() + rows);
        self.indexed.push(file);
        self.open.resize_with(self.indexed.len().min(OPEN_FILES), Slot::default);
    }

    pub fn rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn indexed(&self, file: usize) -> &Arc<IndexedFile> {
        &self.indexed[file]
    }

    /// Each file's rows and bytes.
    pub fn sizes(&self) -> impl Iterator<Item = (usize, u64)> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).zip(&self.indexed).map(|((start, end), file)| (end - start, file.stamp.len()))
    }

    pub fn path(&self, file: usize) -> &Path {
        &self.indexed[file].location.path
    }

    /// What the files need of the cache, if any is read through it.
    pub fn cache_need(&self) -> Option<CacheNeed> {
        self.need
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

    fn kept(&self, file: usize) -> Option<Arc<ByteSource>> {
        let slot = self.open[file % OPEN_FILES].try_lock().ok()?;
        slot.as_ref().filter(|(number, _)| *number == file).map(|(_, open)| Arc::clone(open))
    }

    fn open(&self, file: usize) -> Result<Arc<ByteSource>, ReadError> {
        if let Some(open) = self.kept(file) {
            return Ok(open);
        }
        let open = Arc::new(self.indexed[file].open(Access::Blocks)?);
        // A remote file's reader would keep a block on the disk after the cache has given it up.
        if let (ByteSource::Local(_), Ok(mut slot)) = (&*open, self.open[file % OPEN_FILES].try_lock()) {
            *slot = Some((file, Arc::clone(&open)));
        }
        Ok(open)
    }

    /// Lets `read` read a file, and fails if the file is no longer the one that was indexed.
    pub fn with_file<T>(
        &self,
        file: usize,
        read: impl FnOnce(&ByteSource) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let open = self.open(file)?;
        let outcome = read(&open);
        // A write sets the file's times before it changes a byte, so the check comes after the read.
        self.indexed[file].check(&open)?;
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
        match self.kept(file) {
            Some(open) if UNCHECKED.with_borrow_mut(defer_check) => cell.fill(&open, start, len),
            _ => self.with_file(file, |open| cell.fill(open, start, len)),
        }
    }

    /// Has these bytes of a file fetched ahead of their use, if it is remote.
    pub fn fetch_ahead(&self, file: usize, bytes: Range<u64>, ahead: &mut Ahead) {
        if let Stamp::Remote(object) = &self.indexed[file].stamp {
            object.fetch_ahead(bytes, ahead);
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

    /// Lets `read` read parts of each file in turn. The remote files' `parts` are first fetched all at once.
    fn inspect<P: Iterator<Item = Range<u64>>>(
        &self,
        parts: impl Fn(u64) -> P,
        mut read: impl FnMut(usize, &ByteSource) -> io::Result<()>,
    ) -> Result<()> {
        fetch_pieces(self.indexed.iter().map(|file| &file.location), parts)?;
        for (number, file) in self.indexed.iter().enumerate() {
            file.inspect(Access::Exact, |open| read(number, open).map_err(|cause| file.error(cause.into())))?;
        }
        Ok(())
    }

    /// Adds the files' lengths in rows and in bytes, and their first 4 kB.
    pub fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.inspect(
            |len| std::iter::once(0..len.min(START_BYTES)),
            |file, open| {
                let len = self.indexed[file].stamp.len();
                let mut start = vec![0; len.min(START_BYTES) as usize];
                open.read_exact_at(&mut start, 0)?;
                hasher.update(bytemuck::cast_slice(&[self.ends[file] as u64, len]));
                hasher.update(&start);
                Ok(())
            },
        )
    }

    /// A hash of the versions of the remote files, if there are any.
    pub fn remote_versions(&self) -> Option<u64> {
        let objects = self.indexed.iter().filter_map(|file| file.location.object.as_ref());
        let versions = Vec::from_iter(objects.map(|object| object.version_hash()));
        (!versions.is_empty()).then(|| xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&versions)))
    }

    /// Adds each file's path and stamp, once any further write would change the stamp.
    pub fn hash_versions(&self, hasher: &mut Xxh3) {
        for file in &self.indexed {
            file.hash_version(hasher);
        }
    }

    /// Adds pieces from all over each file. Their hash is kept, to compare the file with later.
    pub fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        let (files, mut hashes) = (self.indexed.len(), Vec::new());
        self.inspect(
            |len| pieces(len, files),
            |_, open| {
                let mut own = Xxh3::new();
                read_pieces(open, files, |piece| {
                    hasher.update(piece);
                    own.update(piece);
                })?;
                hashes.push(own.digest());
                Ok(())
            },
        )?;
        self.set_piece_hashes(&hashes);
        Ok(())
    }

    /// The hash of each file's pieces, after [`Files::hash_contents`].
    pub fn piece_hashes(&self) -> Vec<u64> {
        self.indexed.iter().filter_map(|file| Some(file.pieces.get()?.hash)).collect()
    }

    /// Takes the place of [`Files::hash_contents`] for files that are known to be as they were then.
    pub fn set_piece_hashes(&self, hashes: &[u64]) {
        for (file, &hash) in self.indexed.iter().zip(hashes) {
            file.pieces.get_or_init(|| super::indexed::Pieces { hash, files: self.indexed.len() });
        }
    }
}
