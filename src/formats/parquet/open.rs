//! Reads the files' footers, and finds out which columns of bytes hold images and which lists are arrays.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Mutex;

use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};

use super::cache::Block;
use super::cells::Found;
use super::columns::Merger;
use super::footer::read_footer;
use super::schema::{self, Content};
use super::seek::{self, ValueIndex};
use super::sizes::{BLOCK_BYTES, LocalLeaves, LocalShare, value_bytes};
use super::{Group, Parquet, partition};
use crate::error::{Error, ReadError, Result};
use crate::formats::panic_guard::catch_decoder_panic;
use crate::formats::progress::ProgressThrottle;
use crate::formats::store::Store;
use crate::formats::{ColumnKind, ImageFormat, find_column};
use crate::storage::{Cell, Files, Location, Stamp, map_in_order};

/// The number of rows of a column of bytes that are searched for an image.
const PROBES: usize = 10;
/// The number of rows that show what is usual in a column: whether its lists are arrays, or it has an image at
/// all.
const USUAL_PROBES: usize = 100;

/// Where the rows of the files so far lie.
#[derive(Default)]
struct Index {
    files: Files,
    groups: Vec<Group>,
    blocks: Vec<Block>,
    shares: Vec<Vec<LocalShare>>,
    local_leaves: LocalLeaves,
}

impl Index {
    fn add_file(&mut self, location: &Location, footer: &ParquetMetaData, stamp: Stamp) -> Result<()> {
        let (file, shares) = (self.shares.len(), self.local_leaves.shares(footer.file_metadata()));
        let is_inside = |chunk: &ColumnChunkMetaData| {
            u64::try_from(chunk.compressed_size()).is_ok_and(|size| size <= stamp.len())
        };
        let mut start = self.files.rows();
        for group in footer.row_groups().iter().filter(|group| group.num_rows() != 0) {
            let chunks = group.columns().to_vec();
            let rows = match u32::try_from(group.num_rows()) {
                Ok(rows) if chunks.iter().all(is_inside) => rows as usize,
                _ => return Err(Error::in_file(&location.path, "its footer is damaged")),
            };
            let counted = chunks.iter().zip(&shares).filter(|(_, share)| **share != LocalShare::Nothing);
            let bytes: usize = counted.map(|(chunk, _)| value_bytes(chunk)).sum();
            let (end, step) = (start + rows, rows.div_ceil(bytes.div_ceil(BLOCK_BYTES).max(1)));
            let block = |first: usize| Block { group: self.groups.len(), rows: first..end.min(first + step) };
            self.blocks.extend((start..end).step_by(step).map(block));
            self.groups.push(Group { file, file_len: stamp.len(), rows: start..end, chunks });
            start = end;
        }
        self.files.push(location, stamp, start - self.files.rows());
        self.shares.push(shares);
        Ok(())
    }
}

impl Parquet {
    /// Opens the files at `locations`, which were found through the paths that were `given`. Without `wanted`,
    /// any of the default columns may be read.
    pub fn open(
        given: &[PathBuf],
        locations: &[Location],
        wanted: Option<&[String]>,
        progress: &mut ProgressThrottle<'_, '_>,
    ) -> Result<Self> {
        let (mut index, mut merger) = (Index::default(), Merger::default());
        let paths = Vec::from_iter(locations.iter().map(|location| location.path.clone()));
        let mut keys = partition::keys(given, &paths).into_iter();
        map_in_order(locations, Location::threads_for(locations), read_footer, |read| {
            let Some((location, (footer, stamp))) = read else { return progress.found(index.files.rows()) };
            index.add_file(location, &footer, stamp)?;
            let mut keys = keys.next().unwrap_or_default();
            let mut file_columns = schema::file_columns(footer.file_metadata());
            keys.retain(|key| file_columns.iter().all(|file_column| file_column.name != key.name));
            file_columns.extend(keys);
            merger.add_file(&location.path, file_columns, footer.row_groups());
            progress.found(index.files.rows())
        })?;
        let Index { files, groups, blocks, shares, .. } = index;
        let table = merger.finish(wanted.unwrap_or_default());
        let mut store = Self {
            files,
            table,
            groups,
            blocks,
            shares,
            value_indices: Vec::new(),
            caches: Mutex::default(),
        };
        for column in 0..store.table.columns.len() {
            store
                .value_indices
                .push(store.can_seek(column).then(|| ValueIndex::create(store.rows())).transpose()?);
        }
        let chosen: Vec<_> = match wanted {
            Some(names) => names.iter().filter_map(|name| find_column(store.columns(), name).ok()).collect(),
            None => (0..store.table.shown).collect(),
        };
        // A worker that opens the files for itself is given rows, but never asks how they are shuffled.
        let striping = store.striping(&chosen);
        store.caches().cache.expect(striping.as_ref());
        let mut uneven = Vec::new();
        for &column in &chosen {
            if store.holds_uneven_lists(column)? {
                uneven.push(column);
            }
            if store.table.columns[column].kind == ColumnKind::Bytes && store.holds_images(column)? {
                let column = &mut store.table.columns[column];
                (column.kind, column.is_optional) = (ColumnKind::Image, false);
            }
            if store.table.columns[column].kind == ColumnKind::Image && store.table.plans[column].may_be_null
            {
                store.table.columns[column].is_optional = store.is_mostly_null(column)?;
            }
        }
        if !uneven.is_empty() {
            for column in uneven {
                store.table.columns[column].kind = ColumnKind::Nested;
            }
            // What is kept was decoded as arrays.
            store.caches = Mutex::default();
            let striping = store.striping(&chosen);
            store.caches().cache.expect(striping.as_ref());
        }
        Ok(store)
    }

    /// Whether a column's lists of numbers are not meant as arrays, as polygons are not.
    ///
    /// A few odd rows among arrays of one shape are bad samples instead, and leave the others fit for a batch.
    fn holds_uneven_lists(&self, column: usize) -> Result<bool> {
        let is_array = matches!(self.table.columns[column].kind, ColumnKind::Numbers(_) | ColumnKind::Flags);
        if !is_array || !self.table.plans[column].is_compound {
            return Ok(false);
        }
        let rows = self.rows().min(USUAL_PROBES);
        let (mut shapes, mut ragged, mut with_nulls) = (HashSet::new(), 0, 0);
        for row in 0..rows {
            let mut cell = Cell::default();
            match catch_decoder_panic(|| self.find_any(row, column, &mut cell)) {
                Ok(Ok(Found::Value)) => {
                    shapes.insert(cell.shape);
                }
                Ok(Ok(Found::RaggedLists)) => ragged += 1,
                Ok(Ok(Found::NullInList)) => with_nulls += 1,
                Ok(Err(failure @ ReadError::Unavailable { .. })) => {
                    return Err(self.named(column, failure).about(self.describe(row)));
                }
                _ => {}
            }
        }
        Ok((ragged > 0 && shapes.len() > 1) || 2 * (ragged + with_nulls) > rows)
    }

    fn is_mostly_null(&self, column: usize) -> Result<bool> {
        let (rows, mut nulls) = (self.rows().min(USUAL_PROBES), 0);
        for row in 0..rows {
            match catch_decoder_panic(|| self.has(row, column)) {
                Ok(Ok(has)) => nulls += usize::from(!has),
                Ok(Err(failure @ ReadError::Unavailable { .. })) => {
                    return Err(failure.about(self.describe(row)));
                }
                _ => {}
            }
        }
        Ok(2 * nulls > rows)
    }

    fn can_seek(&self, column: usize) -> bool {
        let plan = &self.table.plans[column];
        let is_possible = |group: &Group| match &plan.contents[group.file] {
            Content::Stored(node) => seek::is_possible(&group.chunks[node.first_leaf().place]),
            _ => true,
        };
        let is_binary = matches!(self.table.columns[column].kind, ColumnKind::Image | ColumnKind::Bytes);
        (is_binary || plan.is_path) && self.groups.iter().all(is_possible)
    }

    fn holds_images(&self, column: usize) -> Result<bool> {
        for row in 0..self.rows().min(PROBES) {
            let mut cell = Cell::default();
            match catch_decoder_panic(|| self.read_as(&ColumnKind::Image, row, column, &mut cell)) {
                Ok(Ok(())) if ImageFormat::of(&cell.bytes).is_some() => return Ok(true),
                Ok(Err(failure @ ReadError::Unavailable { .. })) => {
                    return Err(self.named(column, failure).about(self.describe(row)));
                }
                _ => {}
            }
        }
        Ok(false)
    }
}
