//! What every format provides: rows of cells, in any order.

use std::path::PathBuf;

use xxhash_rust::xxh3::Xxh3;

use super::shards::column_name;
use super::{Blocks, ShardTable};
use crate::error::{ReadError, Result};
use crate::storage::{Ahead, CacheNeed, Cell, Files};
use crate::tensor::DType;

/// What a column's cells hold.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ColumnKind {
    /// An image file's contents.
    Image,
    /// An array in this machine's byte order.
    Numbers(DType),
    /// An array of bytes that are 0 or 1.
    Flags,
    /// A text in UTF-8.
    Text,
    /// Bytes of any other meaning.
    Bytes,
    /// Lists and structs that are no array, as an encoded [`Nested`](super::Nested).
    Nested,
    /// A type that cannot be read, by name.
    Unreadable(String),
}

/// One of a store's columns.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Column {
    /// The column's name.
    pub name: String,
    /// What the column's cells hold.
    pub kind: ColumnKind,
    /// The names of the classes, if the column's numbers stand for classes.
    pub classes: Vec<String>,
    /// The nanoseconds in the column's unit, if its numbers are times, dates or durations.
    pub time_unit: Option<i64>,
    /// Whether the format's usual reader turns its images as their orientation tag says.
    pub is_upright: bool,
    /// Whether the column is nested, and has images among its values.
    pub has_inner_images: bool,
    /// Whether a sound row may have no value for the column. [`Store::has`] says which rows have one.
    pub is_optional: bool,
}

impl Column {
    pub(crate) fn new(name: &str, kind: ColumnKind) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            classes: Vec::new(),
            time_unit: None,
            is_upright: false,
            has_inner_images: false,
            is_optional: false,
        }
    }

    /// Whether the column's cells are images, or have some within them.
    pub(crate) fn has_images(&self) -> bool {
        self.kind == ColumnKind::Image || self.has_inner_images
    }
}

/// The place of the column that `name` means, preferring the same letter case.
pub fn find_column(columns: &[Column], name: &str) -> Result<usize, String> {
    let similar = |name: &str| {
        let mut found = (0..columns.len()).filter(|&column| columns[column].name.eq_ignore_ascii_case(name));
        found.next().filter(|_| found.next().is_none())
    };
    let found = columns.iter().position(|column| column.name == name);
    let found = found.or_else(|| similar(name.trim())).or_else(|| similar(column_name(&name.to_lowercase())));
    found.ok_or_else(|| {
        let names: Vec<_> = columns.iter().take(20).map(|column| column.name.as_str()).collect();
        let more = if columns.len() > names.len() { ", ..." } else { "" };
        format!("there is no column `{name}`; the columns are {}{more}", names.join(", "))
    })
}

/// The index of a data set in one format, through which any cell can be read.
pub trait Store: Send + Sync {
    /// The number of rows.
    fn rows(&self) -> usize;

    /// The store's columns.
    fn columns(&self) -> &[Column];

    /// Fills `cell`, whose shape is empty. A failure is worded to follow the row's description.
    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError>;

    /// Writes a cell straight into `place`, which has its size, if the format can. Returns whether it did.
    fn write(&self, _row: usize, _column: usize, _place: &mut [u8]) -> Result<bool, ReadError> {
        Ok(false)
    }

    /// Whether a row has a value for a column. It need not be asked unless that [is optional](Column::is_optional).
    fn has(&self, _row: usize, _column: usize) -> Result<bool, ReadError> {
        Ok(true)
    }

    /// Where a person finds the row.
    fn describe(&self, row: usize) -> String;

    /// The store's files, if the check that they are unchanged may wait until a batch of small reads is over.
    fn files(&self) -> Option<&Files> {
        None
    }

    /// The store's files, unless each sample has its own.
    fn indexed(&self) -> Option<&Files> {
        self.files()
    }

    /// What the store's files need of the cache, if any is read through it. A read may then have to wait.
    fn cache_need(&self) -> Option<CacheNeed> {
        self.indexed()?.cache_need()
    }

    /// Adds what has to be fetched or unpacked for a cell to `ahead`.
    fn fetch_ahead(&self, _row: usize, _column: usize, _ahead: &mut Ahead) {}

    /// The row's image file, if it has one of its own.
    fn file(&self, _row: usize) -> Option<PathBuf> {
        None
    }

    /// Adds what tells this data from other data, wherever it is moved to. Checkpoints store the
    /// result, so what is hashed must never change.
    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()>;

    /// Adds enough of the files' contents to notice that they were rewritten, at a cost that does not
    /// grow with their size. Loader states store the result, so what is hashed must never change.
    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()>;

    /// What is probably a mistake in the data, though it may be meant.
    fn warnings(&self, _allows_empty_classes: bool) -> Vec<String> {
        Vec::new()
    }

    /// How to shuffle these columns, if reading them in any order would be slow.
    fn blocks(&self, _columns: &[usize]) -> Option<Blocks> {
        None
    }

    /// The store's shards, if it has any. It prepares for reading these columns from so many `lanes` in turn.
    fn shards(&self, _columns: &[usize], _lanes: u64) -> Option<ShardTable> {
        None
    }
}
