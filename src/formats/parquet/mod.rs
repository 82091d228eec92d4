//! Parquet, whose pages decode only as a whole.
//!
//! [`schema`] and [`columns`] make one table of the files' footers. An image is cut out of its page by
//! [`seek`], where the compression allows. Everything else is decoded many rows at a time by [`block`], and
//! [`cache`] holds the latest of those rows in each process.

mod arrow;
mod block;
mod cache;
mod cells;
mod columns;
mod cursor;
mod footer;
mod linked;
mod node;
mod open;
mod pages;
mod partition;
mod records;
mod row_count;
mod scalar;
mod schema;
mod seek;
mod shards;
mod sizes;
mod snappy;
mod values;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use parquet::file::metadata::ColumnChunkMetaData;
use xxhash_rust::xxh3::Xxh3;

use self::block::{Decoded, GroupColumn};
use self::cache::{Block, Request, RowCache};
use self::cells::Found;
use self::columns::MergedColumns;
use self::footer::OpenFile;
use self::node::Node;
use self::pages::Pages;
use self::scalar::{Leaf, nan_of};
use self::schema::Content;
use self::seek::ValueIndex;
use self::sizes::{CACHE_BYTES, LOCAL_WINDOW_BYTES, LocalShare, WINDOW_BYTES, decoded_bytes, value_bytes};
use super::blocks::{Blocks, Striping};
use super::nested::Nested;
use super::store::{Column, ColumnKind, Store};
use crate::error::{ReadError, Result, lock};
use crate::storage::{Ahead, Cell, Files, Location};

/// A row group that has rows.
struct Group {
    file: usize,
    file_len: u64,
    rows: Range<usize>,
    /// The chunk of each of the file's leaves.
    chunks: Vec<ColumnChunkMetaData>,
}

/// What a process remembers of the files.
#[derive(Default)]
struct ProcessCaches {
    cache: RowCache,
    /// The known pages of each of a column's leaves, by row group and column.
    pages: HashMap<(usize, usize), Vec<Pages>>,
}

pub(super) struct Parquet {
    files: Files,
    table: MergedColumns,
    groups: Vec<Group>,
    blocks: Vec<Block>,
    /// What each leaf counts for in a local shuffle, by file and leaf.
    shares: Vec<Vec<LocalShare>>,
    /// The index of each column that holds files and whose compression allows one.
    value_indices: Vec<Option<ValueIndex>>,
    caches: Mutex<ProcessCaches>,
}

/// The bytes of its file that a chunk takes. A damaged footer gives any range, and no panic.
fn bytes_of(chunk: &ColumnChunkMetaData) -> Range<u64> {
    let start =
        chunk.dictionary_page_offset().filter(|&start| start > 0).unwrap_or(chunk.data_page_offset()) as u64;
    start..start.saturating_add(chunk.compressed_size() as u64)
}

fn unreadable(failure: ReadError) -> ReadError {
    failure.reworded(|cause| format!("cannot be read ({cause})"))
}

impl Parquet {
    fn caches(&self) -> MutexGuard<'_, ProcessCaches> {
        lock(&self.caches)
    }

    /// The row after each run of rows that are decoded together when the table is read in order.
    pub fn block_ends(&self) -> Vec<usize> {
        self.blocks.iter().map(|block| block.rows.end).collect()
    }

    /// Fills `cell` with what the table stores. A failure is worded to follow the column's name.
    fn find(&self, row: usize, column: usize, cell: &mut Cell) -> Result<Found, ReadError> {
        Ok(self.find_any(row, column, cell)?.checked()?)
    }

    /// Fills `cell` with what the table stores. Lists that are no array and numbers that do not fit are no
    /// failure here.
    fn find_any(&self, row: usize, column: usize, cell: &mut Cell) -> Result<Found, ReadError> {
        let block = self.blocks.partition_point(|block| block.rows.end <= row);
        let group = &self.groups[self.blocks[block].group];
        match self.table.plans[column].contents.get(group.file).ok_or("cannot be read")? {
            Content::Stored(node) => {
                if let Some(index) = &self.value_indices[column] {
                    let leaf = node.first_leaf().place;
                    if let Some(found) =
                        index.read(&self.files, group, leaf, row, cell).map_err(unreadable)?
                    {
                        return Ok(found);
                    }
                }
                return self.find_decoded((block, row), (column, node), cell);
            }
            Content::Counted { first, step } => {
                cell.set(&(first + step * self.files.find(row).1 as i64).to_ne_bytes());
            }
            Content::Text(text) => cell.set(text.as_bytes()),
            Content::Null => match &self.table.columns[column].kind {
                ColumnKind::Nested => Nested::Null.store(cell),
                kind if !self.table.plans[column].is_compound
                    && let Some(nan) = nan_of(kind) =>
                {
                    cell.set(&nan)
                }
                _ => return Ok(Found::Null),
            },
        }
        Ok(Found::Value)
    }

    fn find_decoded(
        &self,
        (block, row): (usize, usize),
        (column, node): (usize, &Node),
        cell: &mut Cell,
    ) -> Result<Found, ReadError> {
        let number = self.blocks[block].group;
        let group = &self.groups[number];
        let ProcessCaches { cache, pages } = &mut *self.caches();
        let decode = |runs: &[Range<usize>]| {
            // Pages that were found in a file that turns out to have changed are forgotten.
            let mut known = pages.remove(&(number, column)).unwrap_or_default();
            known.resize_with(node.leaves().len(), Pages::default);
            let part = GroupColumn { group, node, kind: &self.table.columns[column].kind };
            let decoded = self.files.with_file(group.file, |file| {
                Decoded::read(OpenFile { file, len: group.file_len }, part, runs, &mut known)
            });
            let decoded = decoded.map_err(unreadable)?;
            pages.insert((number, column), known);
            Ok(decoded)
        };
        let request = Request { row, column, block: &self.blocks[block], group_rows: &group.rows };
        cache.with(&request, decode, |decoded| decoded.get(node, row, self.location(group.file), cell))
    }

    /// Fills `cell` with the path that stands in for a row's null, if there is one.
    fn find_path(&self, row: usize, column: usize, cell: &mut Cell) -> Result<Found, ReadError> {
        match self.table.plans[column].path {
            Some(path) => self.find(row, path, cell),
            None => Ok(Found::Null),
        }
    }

    /// Fills `cell` as for a column of this `kind`. A failure is worded to follow the column's name.
    fn read_as(
        &self,
        kind: &ColumnKind,
        row: usize,
        column: usize,
        cell: &mut Cell,
    ) -> Result<(), ReadError> {
        if self.find(row, column, cell)? == Found::Value {
            return Ok(());
        }
        if self.find_path(row, column, cell)? == Found::Null {
            return Err("is missing".into());
        }
        if *kind != ColumnKind::Image {
            let name = &self.table.columns[column].name;
            return Err(format!("is stored only as a path, which is the column `{name}.path`").into());
        }
        let path = std::mem::take(&mut cell.bytes);
        linked::read_image(&path, self.location(self.files.find(row).0), cell)
    }

    fn location(&self, file: usize) -> &Location {
        &self.files.indexed(file).location
    }

    fn named(&self, column: usize, failure: ReadError) -> ReadError {
        failure.reworded(|problem| format!("its `{}` {problem}", self.table.columns[column].name))
    }

    /// The size of each row group: the sum of `size` over the leaves that are decoded to read `columns`.
    fn sizes(&self, columns: &[usize], size: impl Fn(&Group, &Leaf, &ColumnKind) -> usize) -> Vec<usize> {
        let paths = columns.iter().filter_map(|&column| self.table.plans[column].path);
        let mut sizes = vec![0usize; self.groups.len()];
        for column in
            columns.iter().copied().chain(paths).filter(|&column| self.value_indices[column].is_none())
        {
            for (group, sum) in self.groups.iter().zip(&mut sizes) {
                if let Some(Content::Stored(node)) = self.table.plans[column].contents.get(group.file) {
                    let kind = &self.table.columns[column].kind;
                    *sum += node.leaves().into_iter().map(|leaf| size(group, leaf, kind)).sum::<usize>();
                }
            }
        }
        sizes
    }

    fn counts_for_local_windows(&self, group: &Group, leaf: &Leaf) -> bool {
        self.shares[group.file][leaf.place] == LocalShare::Windows
    }

    /// The stripes in which `columns` are shuffled, unless they fit in memory.
    fn striping(&self, columns: &[usize]) -> Option<Striping> {
        let decoded = |group: &Group, leaf: &Leaf, kind: &ColumnKind| {
            decoded_bytes(&group.chunks[leaf.place], leaf, kind, group.rows.len())
        };
        // What was shuffled as a whole in format version 1 still is, so that its states stay valid.
        let deciding = self.sizes(columns, |group, leaf, kind| {
            if self.counts_for_local_windows(group, leaf) {
                value_bytes(&group.chunks[leaf.place])
            } else {
                decoded(group, leaf, kind)
            }
        });
        if deciding.iter().sum::<usize>() <= CACHE_BYTES {
            return None;
        }
        let rows = self.groups.iter().map(|group| group.rows.len());
        Some(Striping::new(&Vec::from_iter(rows.zip(self.sizes(columns, decoded))), WINDOW_BYTES))
    }
}

impl Store for Parquet {
    fn rows(&self) -> usize {
        self.files.rows()
    }

    fn columns(&self) -> &[Column] {
        &self.table.columns[..self.table.shown]
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let read = self.read_as(&self.table.columns[column].kind, row, column, cell);
        read.map_err(|failure| self.named(column, failure))
    }

    fn has(&self, row: usize, column: usize) -> Result<bool, ReadError> {
        let cell = &mut Cell::default();
        let found = match self.find(row, column, cell) {
            Ok(Found::Null) => self.find_path(row, column, cell),
            other => other,
        };
        Ok(found.map_err(|failure| self.named(column, failure))? == Found::Value)
    }

    fn describe(&self, row: usize) -> String {
        self.files.describe("row", row)
    }

    fn indexed(&self) -> Option<&Files> {
        Some(&self.files)
    }

    fn fetch_ahead(&self, row: usize, column: usize, ahead: &mut Ahead) {
        let group = &self.groups[self.groups.partition_point(|group| group.rows.end <= row)];
        let Some(Content::Stored(node)) = self.table.plans[column].contents.get(group.file) else { return };
        if let Some(bytes) = self.value_indices[column].as_ref().and_then(|index| index.known_bytes(row)) {
            return self.files.fetch_ahead(group.file, bytes, ahead);
        }
        // Finding a row's page takes the headers of all pages before it.
        for leaf in node.leaves() {
            self.files.fetch_ahead(group.file, bytes_of(&group.chunks[leaf.place]), ahead);
        }
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_into(hasher)
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        // The footers say something about every row group, whether or not a piece falls into it.
        for chunk in self.groups.iter().flat_map(|group| &group.chunks) {
            hasher.update(&chunk.compressed_size().to_le_bytes());
            if let Some(statistics) = chunk.statistics() {
                hasher.update(statistics.min_bytes_opt().unwrap_or_default());
                hasher.update(statistics.max_bytes_opt().unwrap_or_default());
            }
        }
        self.files.hash_contents(hasher)
    }

    fn shards(&self, columns: &[usize], lanes: u64) -> Option<super::ShardTable> {
        Some(self.shard_table(columns, lanes))
    }

    fn blocks(&self, columns: &[usize]) -> Option<Blocks> {
        // The store may have been opened before these columns were chosen.
        let striping = self.striping(columns);
        self.caches().cache.expect(striping.as_ref());
        let blocks = Blocks::striped(&striping?);
        let local = self.sizes(columns, |group, leaf, _| {
            if self.counts_for_local_windows(group, leaf) {
                value_bytes(&group.chunks[leaf.place])
            } else {
                0
            }
        });
        let bytes: usize = local.iter().sum();
        if bytes <= CACHE_BYTES {
            return Some(blocks);
        }
        let ends = self.blocks.iter().map(|block| block.rows.end as u64).collect();
        Some(blocks.with_local_order(ends, (LOCAL_WINDOW_BYTES / bytes.div_ceil(self.blocks.len())).max(1)))
    }
}
