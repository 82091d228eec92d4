//! Reads one image without its page, which often holds a hundred.
//!
//! Snappy compresses 64 kB at a time, and those pieces decompress on their own. The first read in a
//! row group goes through it once and notes, in shared memory, which pieces hold each row. That pass also
//! checks the pages' checksums.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::Sender;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::Page;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::ByteArrayType;
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;

use super::Group;
use super::cells::Found;
use super::cursor::PageFeed;
use super::footer::{OpenFile, attempt};
use super::pages::{Chunk, PageLocation, Pages};
use super::snappy::cuts;
use crate::error::ReadError;
use crate::shm::Segment;
use crate::storage::{Cell, Files};

pub(super) fn is_possible(chunk: &ColumnChunkMetaData) -> bool {
    matches!(chunk.compression(), Compression::UNCOMPRESSED | Compression::SNAPPY)
        && chunk.column_type() == Type::BYTE_ARRAY
        && !chunk.encodings().any(|encoding| encoding == Encoding::DELTA_BYTE_ARRAY)
}

/// Where a row's value lies.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ValueLocation {
    /// The offset in the file of the pieces that hold the value. It is 0 until the row has been looked for, and
    /// may be `NOWHERE` or `NULL`.
    start: u64,
    stored: u32,
    /// The length that the `stored` bytes decompress to, or 0 if they are not compressed.
    plain: u32,
    /// The offset of the value within the decompressed bytes.
    skip: u32,
    len: u32,
}

/// The mark of a row that was not found, and has to be read in the ordinary way.
const NOWHERE: u64 = u64::MAX;
/// The mark of a row that has no value.
const NULL: u64 = u64::MAX - 1;

impl ValueLocation {
    fn marked(start: u64) -> Self {
        Self { start, ..Self::default() }
    }
}

/// The location of each row's value. Processes that search at once write the same numbers, so they need no
/// lock.
pub(super) struct ValueIndex(Segment);

impl ValueIndex {
    pub fn create(rows: usize) -> crate::error::Result<Self> {
        Segment::create("parquet", rows * size_of::<ValueLocation>()).map(Self)
    }

    fn words(&self, row: usize) -> &[AtomicU64] {
        self.0.slice(row * size_of::<ValueLocation>(), 3)
    }

    fn get(&self, row: usize) -> ValueLocation {
        let words = self.words(row);
        // Pairs with the store in `set`.
        bytemuck::cast([words[0].load(Acquire), words[1].load(Relaxed), words[2].load(Relaxed)])
    }

    fn set(&self, row: usize, location: ValueLocation) {
        let (words, values): (_, [u64; 3]) = (self.words(row), bytemuck::cast(location));
        words[1].store(values[1], Relaxed);
        words[2].store(values[2], Relaxed);
        words[0].store(values[0], Release);
    }

    /// The bytes of the file that hold the value of `row`, if they have been found.
    pub fn known_bytes(&self, row: usize) -> Option<std::ops::Range<u64>> {
        match self.get(row) {
            ValueLocation { start: 0 | NOWHERE, .. } => None,
            ValueLocation { start: NULL, .. } => Some(0..0),
            ValueLocation { start, stored, .. } => Some(start..start + u64::from(stored)),
        }
    }

    /// Reads `row` from the chunk of this `leaf`. Returns `None` if it has to be read in the ordinary way,
    /// which also explains damage.
    pub fn read(
        &self,
        files: &Files,
        group: &Group,
        leaf: usize,
        row: usize,
        cell: &mut Cell,
    ) -> Result<Option<Found>, ReadError> {
        if self.get(row).start == 0 {
            // Other processes rely on the locations, so none is noted before the file is known to be unchanged.
            let locations = files.with_file(group.file, |file| {
                file.expect_reads_up_to(super::bytes_of(&group.chunks[leaf]).end);
                let file = OpenFile { file, len: group.file_len };
                locate_values(Chunk { file, about: &group.chunks[leaf] }, group.rows.len())
            })?;
            for (row, location) in group.rows.clone().zip(locations) {
                self.set(row, location);
            }
        }
        let ValueLocation { start, stored, plain, skip, len } = self.get(row);
        match start {
            0 | NOWHERE => return Ok(None),
            NULL => return Ok(Some(Found::Null)),
            _ => files.read(group.file, start, stored.into(), cell)?,
        }
        if plain != 0 {
            let mut stream = Vec::with_capacity(5 + cell.bytes.len());
            prost::encoding::encode_varint(plain.into(), &mut stream);
            stream.extend_from_slice(&cell.bytes);
            let pieces =
                snap::raw::Decoder::new().decompress_vec(&stream).map_err(|cause| cause.to_string())?;
            cell.set(&pieces[skip as usize..][..len as usize]);
        }
        Ok(Some(Found::Value))
    }
}

/// The locations of a chunk's `rows`, as far as its pages can be found.
fn locate_values(chunk: Chunk<'_>, rows: usize) -> Result<Vec<ValueLocation>, ReadError> {
    let (mut pages, mut locations, mut locator) = (Pages::default(), Vec::new(), None);
    while locations.len() < rows {
        let page = match attempt(|| pages.of_row(chunk, locations.len())) {
            Ok((_, page)) => page,
            Err(failure) => {
                failure.damage()?;
                break;
            }
        };
        let end = page.rows.end.min(rows);
        let located = attempt(|| {
            // After a failure the next page gets a new one.
            let mut sound = locator.take().map_or_else(|| ValueLocator::new(chunk, &pages), Ok)?;
            sound.add_page(&page, end, &mut locations)?;
            Ok(sound)
        });
        match located {
            Ok(sound) => locator = Some(sound),
            Err(failure) => {
                failure.damage()?;
                locations.resize(end, ValueLocation::marked(NOWHERE));
            }
        }
    }
    Ok(locations)
}

/// Lets the library decode a chunk's pages. Each value is then a slice of its page, or of the dictionary.
struct ValueLocator<'a> {
    chunk: Chunk<'a>,
    reader: ColumnReaderImpl<ByteArrayType>,
    feed: Sender<Page>,
    dictionary: Option<PageMap>,
}

impl<'a> ValueLocator<'a> {
    fn new(chunk: Chunk<'a>, pages: &Pages) -> Result<Self> {
        let (feed, fed) = PageFeed::new();
        let reader = ColumnReaderImpl::new(chunk.about.column_descr_ptr(), fed);
        let mut locator = Self { chunk, reader, feed, dictionary: None };
        if let Some(bytes) = &pages.dictionary {
            locator.dictionary = locator.feed(bytes)?;
        }
        Ok(locator)
    }

    /// Hands the reader the page that takes these bytes of the file.
    fn feed(&self, bytes: &Range<u64>) -> Result<Option<PageMap>> {
        let whole = self.chunk.stored(bytes)?;
        let plain = self.chunk.parse(&whole, self.chunk.about.compression())?;
        let stored = self.chunk.parse(&whole, Compression::UNCOMPRESSED)?;
        let map = PageMap::new(&plain, &stored, (&whole, bytes.start));
        let _ = self.feed.send(plain);
        Ok(map)
    }

    /// Adds the locations of a page's rows, up to the row `end`.
    fn add_page(
        &mut self,
        page: &PageLocation,
        end: usize,
        locations: &mut Vec<ValueLocation>,
    ) -> Result<()> {
        let map = self.feed(&page.bytes)?;
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        while locations.len() < end {
            values.clear();
            levels.clear();
            let (rows, ..) = self.reader.read_records(1, Some(&mut levels), None, &mut values)?;
            let location = match values.first() {
                Some(value) => map.iter().chain(&self.dictionary).find_map(|map| map.location(value.data())),
                None => (rows == 1).then(|| ValueLocation::marked(NULL)),
            };
            locations.push(location.unwrap_or(ValueLocation::marked(NOWHERE)));
        }
        Ok(())
    }
}

/// How a page's decompressed bytes lie in the file.
struct PageMap {
    plain: Bytes,
    /// The offset of the page's contents in the file.
    start: u64,
    /// The offsets, decompressed and as stored, at which pieces start, and then the ends. A page that
    /// is not compressed has none.
    cuts: Vec<(usize, usize)>,
}

impl PageMap {
    /// Maps a page. `stored` is the page before it is decompressed, and a slice of `whole`, which lies at
    /// `offset` in the file.
    fn new(plain: &Page, stored: &Page, (whole, offset): (&[u8], u64)) -> Option<Self> {
        if let Some(start) = offset_in(whole, plain.buffer()) {
            return Some(Self {
                plain: plain.buffer().clone(),
                start: offset + start as u64,
                cuts: Vec::new(),
            });
        }
        // Version 2 leaves the levels before the values uncompressed.
        let levels = match plain {
            Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } => {
                (def_levels_byte_len + rep_levels_byte_len) as usize
            }
            _ => 0,
        };
        let stream = stored.buffer().get(levels..)?;
        let start = offset + offset_in(whole, stream)? as u64;
        Some(Self { plain: plain.buffer().slice(levels..), start, cuts: cuts(stream)? })
    }

    fn location(&self, value: &[u8]) -> Option<ValueLocation> {
        let (offset, len) = (offset_in(&self.plain, value)?, value.len().try_into().ok()?);
        if self.cuts.is_empty() {
            return Some(ValueLocation {
                start: self.start + offset as u64,
                stored: len,
                plain: 0,
                skip: 0,
                len,
            });
        }
        let first = self.cuts[self.cuts.partition_point(|cut| cut.0 <= offset) - 1];
        let last = self.cuts.iter().find(|cut| cut.0 >= offset + value.len())?;
        Some(ValueLocation {
            start: self.start + first.1 as u64,
            stored: (last.1 - first.1).try_into().ok()?,
            plain: (last.0 - first.0).try_into().ok()?,
            skip: (offset - first.0).try_into().ok()?,
            len,
        })
    }
}

/// Where `part` starts, if it is a slice of `whole`.
fn offset_in(whole: &[u8], part: &[u8]) -> Option<usize> {
    part.as_ptr()
        .addr()
        .checked_sub(whole.as_ptr().addr())
        .filter(|offset| offset + part.len() <= whole.len())
}
