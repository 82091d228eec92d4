//! Where a column chunk's pages lie, and which rows they hold.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parquet::basic::Compression;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::footer::OpenFile;
use super::row_count::{RowCount, count_rows};

/// How much of a page is read, in turn, to count its rows. A checksum needs all of it.
const PREFIX_BYTES: [usize; 3] = [16 << 10, 160 << 10, usize::MAX];

/// One column of one row group, in its open file.
#[derive(Clone, Copy)]
pub(super) struct Chunk<'a> {
    pub file: OpenFile<'a>,
    pub about: &'a ColumnChunkMetaData,
}

impl Chunk<'_> {
    /// A page as it is stored, with its header.
    pub fn stored(&self, bytes: &Range<u64>) -> Result<Bytes> {
        self.file.get_bytes(bytes.start, (bytes.end - bytes.start) as usize)
    }

    /// Checks a stored page against its checksum, if it has one, and decompresses it as `compression` says.
    pub fn parse(&self, stored: &Bytes, compression: Compression) -> Result<Page> {
        // The library takes as much memory as the header declares.
        if declared_len(stored)
            .is_none_or(|len| len > best_ratio(compression).saturating_mul(stored.len() as u64))
        {
            return Err(damaged_header());
        }
        let mut reader = self.reader(Arc::new(stored.clone()), 0..stored.len() as u64, compression)?;
        reader.get_next_page()?.ok_or_else(too_few_rows)
    }

    /// The page that takes these bytes of the file, decompressed.
    pub fn page(&self, bytes: &Range<u64>) -> Result<Page> {
        self.parse(&self.stored(bytes)?, self.about.compression())
    }

    fn reader<R: ChunkReader>(
        &self,
        source: Arc<R>,
        bytes: Range<u64>,
        compression: Compression,
    ) -> Result<SerializedPageReader<R>> {
        let part = ColumnChunkMetaData::builder(self.about.column_descr_ptr())
            .set_compression(compression)
            .set_data_page_offset(bytes.start as i64)
            .set_total_compressed_size((bytes.end - bytes.start) as i64);
        SerializedPageReader::new(source, &part.build()?, 0, None)
    }

    /// Reads the header of the page that `bytes` start with, and no more than `limit` bytes of its contents.
    fn read_prefix(&self, bytes: Range<u64>, limit: usize) -> Result<PagePrefix> {
        let source = Arc::new(Limited { file: self.file, limit, end: AtomicU64::new(0) });
        let mut reader = self.reader(Arc::clone(&source), bytes.clone(), Compression::UNCOMPRESSED)?;
        let header = reader.peek_next_page()?.ok_or_else(too_few_rows)?;
        let page = reader.get_next_page();
        match source.end.load(Relaxed) {
            0 => Err(page.err().unwrap_or_else(too_few_rows)),
            end => Ok(PagePrefix { header, bytes: bytes.start..end, page: page.ok().flatten() }),
        }
    }

    fn count_rows(&self, bytes: &Range<u64>) -> Result<RowCount> {
        let max_level = self.about.column_descr().max_rep_level();
        for limit in PREFIX_BYTES {
            let page = self.read_prefix(bytes.clone(), limit)?.page;
            if let Some(count) = page.and_then(|page| count_rows(&page, self.about.compression(), max_level))
            {
                return Ok(count);
            }
        }
        count_rows(&self.page(bytes)?, Compression::UNCOMPRESSED, max_level)
            .ok_or_else(|| ParquetError::General("a page's repetition levels are damaged".into()))
    }
}

/// The length that a stored page has when it is decompressed. It is the second field of its header, in Thrift's
/// compact form, where a number is twice its value.
fn declared_len(stored: &[u8]) -> Option<u64> {
    const NEXT_I32: u8 = 0x15;
    let &[NEXT_I32, _kind, NEXT_I32, ref rest @ ..] = stored else { return None };
    prost::encoding::decode_varint(&mut &*rest).ok().map(|number| number / 2)
}

/// The most bytes that one stored byte can stand for.
fn best_ratio(compression: Compression) -> u64 {
    match compression {
        Compression::SNAPPY => 22,
        Compression::LZ4 | Compression::LZ4_RAW => 255,
        Compression::GZIP(_) => 1032,
        Compression::ZSTD(_) => 1 << 15,
        // Brotli has no useful limit, and a page that is not to be decompressed takes no memory.
        _ => u64::MAX,
    }
}

fn damaged_header() -> ParquetError {
    ParquetError::General("a page's header is damaged".into())
}

pub(super) fn too_few_rows() -> ParquetError {
    ParquetError::EOF("it has too few rows".into())
}

struct PagePrefix {
    header: PageMetadata,
    bytes: Range<u64>,
    /// The page, still compressed, or `None` if the part that was read does not match the page's checksum.
    page: Option<Page>,
}

/// Gives the library only the start of a page's contents, and notes where they end.
struct Limited<'a> {
    file: OpenFile<'a>,
    limit: usize,
    end: AtomicU64,
}

impl Length for Limited<'_> {
    fn len(&self) -> u64 {
        self.file.len
    }
}

impl<'a> ChunkReader for Limited<'a> {
    type T = <OpenFile<'a> as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.end.store(start + length as u64, Relaxed);
        self.file.get_bytes(start, length.min(self.limit))
    }
}

/// Where a page of data lies, and which rows it holds.
#[derive(Clone)]
pub(super) struct PageLocation {
    /// The bytes of the file that the page takes, with its header.
    pub bytes: Range<u64>,
    /// The rows that start in the page, counted within the row group.
    pub rows: Range<usize>,
    /// Whether the page starts with the rest of an earlier row.
    pub continues: bool,
}

/// The pages of a chunk. They are looked for only as far as rows are asked for.
#[derive(Default)]
pub(super) struct Pages {
    /// What the dictionary takes of the file.
    pub dictionary: Option<Range<u64>>,
    found: Vec<PageLocation>,
    /// The number of the chunk's bytes that have been gone through.
    passed: u64,
    /// The number of levels in the pages that were found.
    levels: i64,
}

impl Pages {
    /// The page with this number, unless the chunk has fewer.
    pub fn get(&mut self, chunk: Chunk<'_>, number: usize) -> Result<Option<PageLocation>> {
        let (start, len) = chunk.about.byte_range();
        while self.found.len() <= number && self.passed < len && self.levels < chunk.about.num_values() {
            let PagePrefix { header, bytes, .. } = chunk.read_prefix(start + self.passed..start + len, 0)?;
            let (levels, passed) = (header.num_levels.unwrap_or(0), bytes.end - start);
            // The library widens a negative count.
            if i32::try_from(levels).is_err() {
                return Err(damaged_header());
            }
            if header.is_dict {
                self.dictionary = Some(bytes);
            } else if levels > 0 {
                let RowCount { rows, continues } = match chunk.about.column_descr().max_rep_level() {
                    0 => RowCount { rows: levels, continues: false },
                    _ => chunk.count_rows(&bytes)?,
                };
                let first = self.rows();
                self.found.push(PageLocation { bytes, rows: first..first + rows, continues });
            }
            self.passed = passed;
            self.levels += levels as i64;
        }
        Ok(self.found.get(number).cloned())
    }

    /// The page in which `row` starts, and its number.
    pub fn of_row(&mut self, chunk: Chunk<'_>, row: usize) -> Result<(usize, PageLocation)> {
        while self.rows() <= row {
            self.get(chunk, self.found.len())?.ok_or_else(too_few_rows)?;
        }
        let number = self.found.partition_point(|page| page.rows.end <= row);
        Ok((number, self.found[number].clone()))
    }

    fn rows(&self) -> usize {
        self.found.last().map_or(0, |page| page.rows.end)
    }
}
