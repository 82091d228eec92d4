//! The files that a store has indexed, which are read only while they are as they were then.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use xxhash_rust::xxh3::Xxh3;

use super::digest::hash_pieces;
use super::store::Cell;
use crate::error::{Error, ReadError, Result};

/// Further files are opened for each read, since there may be more of them than descriptors.
const OPEN_FILES: usize = 64;

/// What changes when a file is written to or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    pub len: u64,
    inode: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self { len: found.len(), inode: found.ino(), modified: (found.mtime(), found.mtime_nsec()) })
    }
}

/// Files that each hold a run of rows.
#[derive(Default)]
pub(super) struct Files {
    paths: Vec<PathBuf>,
    open: Vec<OnceLock<File>>,
    /// The row after each file's last.
    ends: Vec<usize>,
    stamps: Vec<Stamp>,
}

impl Files {
    /// `stamp` was taken before the file was indexed, from the descriptor that indexed it.
    pub fn push(&mut self, path: &Path, stamp: Stamp, rows: usize) {
        self.stamps.push(stamp);
        self.ends.push(self.rows() + rows);
        self.paths.push(path.to_owned());
        self.open.resize_with(self.paths.len().min(OPEN_FILES), OnceLock::new);
    }

    pub fn rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn path(&self, file: usize) -> &Path {
        &self.paths[file]
    }

    /// The file that holds `row`, and the row's place in it.
    pub fn find(&self, row: usize) -> (usize, usize) {
        let file = self.ends.partition_point(|&end| end <= row);
        (file, row - file.checked_sub(1).map_or(0, |before| self.ends[before]))
    }

    pub fn describe(&self, noun: &str, row: usize) -> String {
        let (file, place) = self.find(row);
        format!("{noun} {place} of {}", self.paths[file].display())
    }

    /// Lets `read` read a file, and fails if the file is no longer the one that was indexed.
    ///
    /// Forked workers share the descriptor and its offset, so `read` must give every read's position.
    pub fn with_file<T>(
        &self,
        file: usize,
        read: impl FnOnce(&File) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let fresh;
        let open = match self.open.get(file) {
            Some(kept) if let Some(open) = kept.get() => open,
            Some(kept) => File::open(&self.paths[file]).map(|open| kept.get_or_init(|| open))?,
            None => {
                fresh = File::open(&self.paths[file])?;
                &fresh
            }
        };
        let outcome = read(open);
        if Stamp::of(open)? != self.stamps[file] {
            let problem = "the file has changed since the data set was opened; open it again".to_owned();
            return Err(ReadError::Unavailable { problem, errno: libc::ESTALE });
        }
        outcome
    }

    pub fn read(&self, file: usize, start: u64, len: u64, cell: &mut Cell) -> Result<(), ReadError> {
        self.with_file(file, |open| cell.fill(open, start, len))
    }

    /// The files' lengths in rows and in bytes, and their first 4 kB.
    pub fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        for (path, &end) in self.paths.iter().zip(&self.ends) {
            let mut read = || -> io::Result<()> {
                let file = File::open(path)?;
                let len = file.metadata()?.len();
                let mut start = vec![0; len.min(4096) as usize];
                file.read_exact_at(&mut start, 0)?;
                hasher.update(bytemuck::cast_slice(&[end as u64, len]));
                hasher.update(&start);
                Ok(())
            };
            read().map_err(|cause| Error::reading(path, cause))?;
        }
        Ok(())
    }

    /// Pieces from all over each file.
    pub fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.paths.iter().try_for_each(|path| hash_pieces(path, self.paths.len(), hasher))
    }
}
