//! What every format provides: rows of cells, in any order.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::Xxh3;

use super::digest::hash_pieces;
use crate::data::Blocks;
use crate::error::{BoxError, Error, ReadError, Result};
use crate::tensor::DType;

/// The most bytes in one cell, such as an image's file.
const MAX_CELL: u64 = 1 << 31;
/// Further files are opened for each read, since there may be more of them than descriptors.
const OPEN_FILES: usize = 64;

/// What a column's cells hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An image file's contents.
    Image,
    /// An array in this machine's byte order.
    Numbers(DType),
    /// An array of bytes that are 0 or 1.
    Flags,
    /// UTF-8.
    Text,
    /// Anything else.
    Bytes,
    /// A type that cannot be read, by name.
    Unreadable(String),
}

/// One of a store's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    /// Its name.
    pub name: String,
    /// What it holds.
    pub kind: Kind,
    /// If its numbers stand for classes, their names.
    pub classes: Vec<String>,
}

impl Column {
    pub(super) fn new(name: &str, kind: Kind) -> Self {
        Self { name: name.to_owned(), kind, classes: Vec::new() }
    }
}

/// One row of one column.
#[derive(Default)]
pub struct Cell {
    /// The contents.
    pub bytes: Vec<u8>,
    /// That of an array. It is empty for a single number.
    pub shape: Vec<usize>,
}

impl Cell {
    pub(super) fn set(&mut self, bytes: &[u8]) {
        self.bytes.clear();
        self.bytes.extend_from_slice(bytes);
    }

    /// Replaces each element with a wider one.
    pub(super) fn widen<const FROM: usize, const TO: usize>(
        &mut self,
        widen: impl Fn([u8; FROM]) -> [u8; TO],
    ) {
        let wide: Vec<_> = self.bytes.as_chunks().0.iter().map(|&element| widen(element)).collect();
        self.bytes = wide.into_flattened();
    }

    /// Reads `len` bytes of `file`, from `start` on.
    pub(super) fn fill(&mut self, file: &File, start: u64, len: u64) -> Result<(), ReadError> {
        if len > MAX_CELL {
            return Err(format!("its {len} bytes exceed the limit of {MAX_CELL}").into());
        }
        self.bytes.try_reserve((len as usize).saturating_sub(self.bytes.len()))?;
        self.bytes.resize(len as usize, 0);
        file.read_exact_at(&mut self.bytes, start).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => "the file is cut short".into(),
            _ => cause.into(),
        })
    }
}

/// A format's index.
pub trait Store: Send + Sync {
    /// The number of rows.
    fn rows(&self) -> usize;

    /// All that it has.
    fn columns(&self) -> &[Column];

    /// Fills `cell`, whose shape is empty. A failure is worded to follow the row's description.
    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError>;

    /// Where a person finds the row.
    fn describe(&self, row: usize) -> String;

    /// Adds what tells this data from other data, wherever it is moved to. Checkpoints store the
    /// result, so what is hashed must never change.
    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()>;

    /// Adds enough of the files' contents to notice that they were rewritten, at a cost that does not
    /// grow with their size. Loader states store the result, so what is hashed must never change.
    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()>;

    /// What is probably a mistake, though it may be meant.
    fn doubts(&self) -> Vec<String> {
        Vec::new()
    }

    /// How to shuffle these columns, if reading them in any order would be slow.
    fn blocks(&self, _columns: &[usize]) -> Option<Blocks> {
        None
    }
}

/// Files that each hold a run of rows.
#[derive(Default)]
pub(super) struct Files {
    paths: Vec<PathBuf>,
    open: Vec<OnceLock<File>>,
    /// The row after each file's last.
    ends: Vec<usize>,
}

impl Files {
    pub fn push(&mut self, path: &Path, rows: usize) {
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

    pub fn read(&self, file: usize, start: u64, len: u64, cell: &mut Cell) -> Result<(), ReadError> {
        let open = || File::open(&self.paths[file]).map_err(ReadError::from);
        match self.open.get(file) {
            Some(kept) if let Some(file) = kept.get() => cell.fill(file, start, len),
            Some(kept) => open().and_then(|file| cell.fill(kept.get_or_init(|| file), start, len)),
            None => cell.fill(&open()?, start, len),
        }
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

/// Is told how many samples have been found, and can end the search with an error.
pub type Watch<'a> = dyn FnMut(usize) -> Result<(), BoxError> + 'a;

/// Tells a [`Watch`] ten times a second.
pub(super) struct Pace<'a, 'w> {
    watch: &'a mut Watch<'w>,
    last: Instant,
}

impl<'a, 'w> Pace<'a, 'w> {
    pub fn new(watch: &'a mut Watch<'w>) -> Self {
        Self { watch, last: Instant::now() }
    }

    pub fn found(&mut self, samples: usize) -> Result<()> {
        if self.last.elapsed() < Duration::from_millis(100) {
            return Ok(());
        }
        self.last = Instant::now();
        (self.watch)(samples).map_err(Error::invalid)
    }
}

/// Says when a long job is worth a line: after a second, and then every five.
pub struct Bulletin(Instant);

#[allow(clippy::new_without_default)]
impl Bulletin {
    /// For a job that starts now.
    pub fn new() -> Self {
        Self(Instant::now() + Duration::from_secs(1))
    }

    /// Whether it is time for another line.
    pub fn is_due(&mut self) -> bool {
        let is_due = Instant::now() >= self.0;
        if is_due {
            self.0 = Instant::now() + Duration::from_secs(5);
        }
        is_due
    }

    /// The line for a listing that has found this many samples, if it is time for one.
    pub fn due(&mut self, found: usize) -> Option<String> {
        self.is_due().then(|| format!("listing the data: {found} samples so far"))
    }
}
