//! Parquet, whose pages decode only as a whole.
//!
//! An image is cut out of its page by [`seek`], where the compression allows. Everything else is
//! decoded a block of rows at a time, and each process keeps its latest blocks.

mod block;
mod footer;
mod schema;
mod seek;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use parquet::basic::{Compression, Type};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use xxhash_rust::xxh3::Xxh3;

use self::block::Decoded;
use self::footer::read_footer;
use self::seek::Places;
use super::damage::catch_damage;
use super::files::{Files, Stamp};
use super::store::{Cell, Column, Kind, Pace, Store};
use crate::data::Blocks;
use crate::data::image::Format;
use crate::error::{Error, ReadError, Result};
use crate::process::warn;

// These three decide the order of a shuffle, so stored states rely on them.
/// A larger row group is cut into blocks of about this many bytes.
const BLOCK_BYTES: usize = 16 << 20;
/// The blocks whose rows are shuffled together take about this much.
const WINDOW_BYTES: usize = 128 << 20;
/// What a process keeps: two windows, since a batch can span them. Data within it needs no windows.
const KEPT_BYTES: usize = 2 * WINDOW_BYTES;

struct Group {
    file: usize,
    rows: Range<usize>,
    /// For each column.
    chunks: Vec<ColumnChunkMetaData>,
}

struct Block {
    group: usize,
    rows: Range<usize>,
}

#[derive(Default)]
struct Kept {
    /// By block and column. A block that is not kept has no columns.
    blocks: Vec<Vec<Option<Decoded>>>,
    oldest_first: VecDeque<usize>,
    bytes: usize,
    last_row: usize,
    /// The rows read and the blocks dropped, since the last look at their ratio.
    rows: usize,
    dropped: usize,
    has_warned: bool,
}

pub(super) struct Parquet {
    files: Files,
    columns: Vec<Column>,
    groups: Vec<Group>,
    blocks: Vec<Block>,
    /// For each column of images whose compression allows it.
    places: Vec<Option<Places>>,
    kept: Mutex<Kept>,
}

/// What a chunk takes in memory, roughly.
fn decoded_bytes(chunk: &ColumnChunkMetaData) -> usize {
    let width = if matches!(chunk.column_type(), Type::INT32 | Type::FLOAT | Type::BOOLEAN) { 4 } else { 8 };
    // A dictionary stores a repeated text once. Older writers do not say what the texts come to.
    let texts = chunk.unencoded_byte_array_data_bytes().unwrap_or(0);
    chunk.num_values().saturating_mul(width).max(chunk.uncompressed_size()).max(texts).clamp(0, 1 << 40)
        as usize
}

impl Parquet {
    pub fn open(paths: &[PathBuf], _wanted: Option<&[String]>, pace: &mut Pace<'_, '_>) -> Result<Self> {
        let mut all = Self {
            files: Files::default(),
            columns: Vec::new(),
            groups: Vec::new(),
            blocks: Vec::new(),
            places: Vec::new(),
            kept: Mutex::default(),
        };
        for (file, path) in paths.iter().enumerate() {
            let (footer, len) = read_footer(path)?;
            let found = schema::columns(footer.file_metadata());
            if file == 0 {
                all.columns = found.iter().map(|(column, _)| column.clone()).collect();
            }
            let leaf = |wanted: &Column| {
                let same = found.iter().find(|(column, _)| column == wanted);
                let first = paths[0].display();
                let problem = format_args!(
                    "column `{}` is missing, or has another type or other classes than in {first}",
                    wanted.name
                );
                same.map(|(_, leaf)| *leaf).ok_or_else(|| Error::in_file(path, problem))
            };
            let leaves = all.columns.iter().map(leaf).collect::<Result<Vec<_>>>()?;
            all.add_file(path, file, (&footer, len), &leaves)?;
            pace.found(all.rows())?;
        }
        all.kept =
            Mutex::new(Kept { blocks: all.blocks.iter().map(|_| Vec::new()).collect(), ..Kept::default() });
        for column in 0..all.columns.len() {
            all.add_places(column)?;
        }
        Ok(all)
    }

    fn add_file(
        &mut self,
        path: &Path,
        file: usize,
        (footer, len): (&ParquetMetaData, u64),
        leaves: &[usize],
    ) -> Result<()> {
        let mut start = self.rows();
        for group in footer.row_groups().iter().filter(|group| group.num_rows() != 0) {
            let chunks: Vec<_> = leaves.iter().map(|&leaf| group.column(leaf).clone()).collect();
            if chunks
                .iter()
                .any(|chunk| matches!(chunk.compression(), Compression::BROTLI(_) | Compression::LZO))
            {
                return Err(Error::in_file(
                    path,
                    "Brotli and LZO cannot be read; write it with Snappy, Zstandard, gzip or LZ4",
                ));
            }
            let bytes: usize = chunks.iter().map(decoded_bytes).sum();
            let rows = usize::try_from(group.num_rows()).ok().filter(|&rows| rows < 1 << 32);
            let is_inside = |chunk: &ColumnChunkMetaData| {
                u64::try_from(chunk.compressed_size()).is_ok_and(|size| size <= len)
            };
            let rows = rows
                .filter(|_| chunks.iter().all(is_inside))
                .ok_or_else(|| Error::in_file(path, "its footer is damaged"))?;
            let (end, step) = (start + rows, rows.div_ceil(bytes.div_ceil(BLOCK_BYTES).max(1)));
            let block = |first: usize| Block { group: self.groups.len(), rows: first..end.min(first + step) };
            self.blocks.extend((start..end).step_by(step).map(block));
            self.groups.push(Group { file, rows: start..end, chunks });
            start = end;
        }
        self.files.push(
            path,
            Stamp::of(&std::fs::File::open(path).map_err(|cause| Error::reading(path, cause))?)
                .map_err(|cause| Error::reading(path, cause))?,
            start - self.rows(),
        );
        Ok(())
    }

    /// Also finds out whether a column of bytes holds images.
    fn add_places(&mut self, column: usize) -> Result<()> {
        let is_binary = matches!(self.columns[column].kind, Kind::Image | Kind::Bytes);
        let can_seek = is_binary && self.groups.iter().all(|group| seek::is_possible(&group.chunks[column]));
        self.places.push(can_seek.then(|| Places::create(self.rows())).transpose()?);
        if self.columns[column].kind != Kind::Bytes {
            return Ok(());
        }
        for row in 0..self.rows().min(10) {
            let mut cell = Cell::default();
            match catch_damage(|| self.read(row, column, &mut cell)) {
                Ok(Ok(())) if Format::of(&cell.bytes).is_some() => {
                    self.columns[column].kind = Kind::Image;
                    break;
                }
                Ok(Err(failure @ ReadError::Unavailable { .. })) => {
                    return Err(failure.about(self.describe(row)));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn read_kept(&self, block: usize, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.rows += usize::from(std::mem::replace(&mut kept.last_row, row) != row);
        let Block { group, rows } = &self.blocks[block];
        if kept.blocks[block].get(column).is_none_or(Option::is_none) {
            let Group { file, rows: all, chunks } = &self.groups[*group];
            let (path, kind) = (self.files.path(*file), &self.columns[column].kind);
            let decoded = Decoded::read(
                path,
                &chunks[column],
                all.len(),
                rows.start - all.start..rows.end - all.start,
                kind,
            )?;
            kept.add(block, (column, self.columns.len()), decoded);
        }
        Ok(kept.blocks[block][column].as_ref().expect("it was just added").get(row - rows.start, cell)?)
    }
}

impl Kept {
    fn add(&mut self, block: usize, (column, columns): (usize, usize), decoded: Decoded) {
        self.bytes += decoded.bytes();
        while self.bytes > KEPT_BYTES + BLOCK_BYTES
            && let Some(oldest) = self.oldest_first.pop_front_if(|oldest| *oldest != block)
        {
            self.bytes -=
                std::mem::take(&mut self.blocks[oldest]).iter().flatten().map(Decoded::bytes).sum::<usize>();
            self.dropped += 1;
        }
        if self.blocks[block].is_empty() {
            self.blocks[block].resize_with(columns, || None);
            self.oldest_first.push_back(block);
        }
        self.blocks[block][column] = Some(decoded);
        if self.dropped >= 32 {
            if self.rows < 8 * self.dropped && !std::mem::replace(&mut self.has_warned, true) {
                warn(
                    "a block of Parquet rows is decoded for nearly every sample, which is slow; \
                      read the rows in order, or shuffle them with the data set's own `sampler()`",
                );
            }
            (self.rows, self.dropped) = (0, 0);
        }
    }
}

impl Store for Parquet {
    fn rows(&self) -> usize {
        self.files.rows()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let block = self.blocks.partition_point(|block| block.rows.end <= row);
        let group = &self.groups[self.blocks[block].group];
        let places = self.places[column].as_ref();
        let sought = places.and_then(|places| places.read(&self.files, group, column, row, cell));
        let read = sought.unwrap_or_else(|| self.read_kept(block, row, column, cell));
        let words = |problem: &str| match &self.columns[column] {
            Column { name, kind: Kind::Image, .. } if problem == block::MISSING => {
                format!(
                    "its `{name}` {problem}, or only its path is stored; the file must hold the image itself"
                )
            }
            Column { name, .. } => format!("its `{name}` {problem}"),
        };
        read.map_err(|failure| failure.reworded(words))
    }

    fn describe(&self, row: usize) -> String {
        self.files.describe("row", row)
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

    fn doubts(&self) -> Vec<String> {
        let folder = self.files.path(0).parent().and_then(Path::file_name).map(|name| name.to_string_lossy());
        let key = folder.as_ref().and_then(|name| name.split_once('='));
        Vec::from_iter(
            key.map(|(key, _)| format!("`{key}` is stored only in the folders' names, so it is no column")),
        )
    }

    fn blocks(&self, columns: &[usize]) -> Option<Blocks> {
        let kept = || columns.iter().filter(|&&column| self.places[column].is_none());
        let of_group =
            |group: &Group| kept().map(|&column| decoded_bytes(&group.chunks[column])).sum::<usize>();
        let bytes: usize = self.groups.iter().map(of_group).sum();
        (bytes > KEPT_BYTES).then(|| Blocks {
            ends: self.blocks.iter().map(|block| block.rows.end as u64).collect(),
            together: (WINDOW_BYTES / bytes.div_ceil(self.blocks.len())).max(1),
        })
    }
}
