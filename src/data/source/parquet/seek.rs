//! Reads one image without its page, which often holds a hundred.
//!
//! Snappy compresses 64 kB at a time, and those pieces decompress on their own. The first read in a
//! row group goes through it once and notes, in shared memory, which pieces hold each row.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::ByteArrayType;
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::Group;
use crate::data::source::damage::catch_damage;
use crate::data::source::files::Files;
use crate::data::source::store::Cell;
use crate::error::ReadError;
use crate::shm::{Segment, map_file};

const PIECE: usize = 1 << 16;

pub(super) fn is_possible(chunk: &ColumnChunkMetaData) -> bool {
    matches!(chunk.compression(), Compression::UNCOMPRESSED | Compression::SNAPPY)
        && chunk.column_type() == Type::BYTE_ARRAY
        && !chunk.encodings().any(|encoding| encoding == Encoding::DELTA_BYTE_ARRAY)
}

/// Where a row's value lies.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Place {
    /// In the file. It is 0 until the row has been looked for, and `NOWHERE` if it was not found.
    start: u64,
    stored: u32,
    /// What those bytes decompress to, or 0 if they are not compressed.
    plain: u32,
    /// The value within that.
    skip: u32,
    len: u32,
}

const NOWHERE: u64 = u64::MAX;

/// A place for each row. Processes that look at once write the same values, so they need no lock.
pub(super) struct Places(Segment);

impl Places {
    pub fn create(rows: usize) -> crate::error::Result<Self> {
        Segment::create("parquet", rows * size_of::<Place>()).map(Self)
    }

    fn words(&self, row: usize) -> &[AtomicU64] {
        self.0.slice(row * size_of::<Place>(), 3)
    }

    fn get(&self, row: usize) -> Place {
        let words = self.words(row);
        // Pairs with the store in `set`.
        bytemuck::cast([words[0].load(Acquire), words[1].load(Relaxed), words[2].load(Relaxed)])
    }

    fn set(&self, row: usize, place: Place) {
        let (words, values): (_, [u64; 3]) = (self.words(row), bytemuck::cast(place));
        words[1].store(values[1], Relaxed);
        words[2].store(values[2], Relaxed);
        words[0].store(values[0], Release);
    }

    /// `None` if the row has to be read in the ordinary way, which also explains nulls and damage.
    pub fn read(
        &self,
        files: &Files,
        group: &Group,
        column: usize,
        row: usize,
        cell: &mut Cell,
    ) -> Option<std::result::Result<(), ReadError>> {
        if self.get(row).start == 0 {
            let file = File::open(files.path(group.file)).ok()?;
            let _ = catch_damage(|| self.survey(&file, &group.chunks[column], group.rows.clone()));
        }
        let Place { start, stored, plain, skip, len } = self.get(row);
        if matches!(start, 0 | NOWHERE) {
            return None;
        }
        let read = files.read(group.file, start, stored.into(), cell).and_then(|()| {
            if plain != 0 {
                let mut stream = Vec::with_capacity(5 + cell.bytes.len());
                prost::encoding::encode_varint(plain.into(), &mut stream);
                stream.extend_from_slice(&cell.bytes);
                let pieces =
                    snap::raw::Decoder::new().decompress_vec(&stream).map_err(|cause| cause.to_string())?;
                cell.set(&pieces[skip as usize..][..len as usize]);
            }
            Ok(())
        });
        Some(read.map_err(|failure| failure.reworded(|cause| format!("cannot be read ({cause})"))))
    }

    fn survey(&self, file: &File, chunk: &ColumnChunkMetaData, rows: Range<usize>) -> Result<()> {
        let whole = Bytes::from_owner(map_file(file)?);
        let open = |chunk: &ColumnChunkMetaData| {
            SerializedPageReader::new(Arc::new(whole.clone()), chunk, rows.len(), None)
        };
        let as_stored = chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
        let (sender, read) = mpsc::channel();
        let pages = Twins { plain: open(chunk)?, stored: open(&as_stored)?, file: whole.clone(), sender };
        let mut reader = ColumnReaderImpl::<ByteArrayType>::new(chunk.column_descr_ptr(), Box::new(pages));
        // A value is a slice of the dictionary page, which comes first, or of the latest page.
        let (mut maps, mut levels, mut values) = (Vec::<PageMap>::new(), Vec::new(), Vec::new());
        for row in rows.clone() {
            values.clear();
            reader.read_records(1, Some(&mut levels), None, &mut values)?;
            for map in read.try_iter() {
                maps.truncate(1);
                maps.push(map);
            }
            let place = values.first().and_then(|value| maps.iter().find_map(|map| map.place(value.data())));
            self.set(row, place.unwrap_or(Place { start: NOWHERE, ..Place::default() }));
        }
        Ok(())
    }
}

/// How a page's decompressed bytes lie in the file.
struct PageMap {
    plain: Bytes,
    /// In the file.
    start: u64,
    /// The offsets, decompressed and as stored, at which pieces start, and then the ends. A page that
    /// is not compressed has none.
    cuts: Vec<(usize, usize)>,
}

impl PageMap {
    fn place(&self, value: &[u8]) -> Option<Place> {
        let (offset, len) = (offset_in(&self.plain, value)?, value.len().try_into().ok()?);
        if self.cuts.is_empty() {
            return Some(Place { start: self.start + offset as u64, stored: len, plain: 0, skip: 0, len });
        }
        let first = self.cuts[self.cuts.partition_point(|cut| cut.0 <= offset) - 1];
        let last = self.cuts.iter().find(|cut| cut.0 >= offset + value.len())?;
        Some(Place {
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

/// Walks the elements of a Snappy stream. A piece starts only where no later copy reaches back past it.
fn cuts(stream: &[u8]) -> Option<Vec<(usize, usize)>> {
    let number = |at: usize, len: usize| {
        Some(stream.get(at..at + len)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    // The stream starts with its decompressed length, seven bits to a byte.
    let (mut plain, mut at) = (0usize, 1 + stream.iter().position(|byte| byte & 0x80 == 0)?);
    let mut cuts = vec![(plain, at)];
    while let Some(tag) = stream.get(at).copied().map(usize::from) {
        let (len, stored, back) = match (tag & 3, tag >> 2) {
            (0, short @ ..60) => (short + 1, short + 1, 0),
            (0, long) => number(at + 1, long - 59).map(|len| (len + 1, long - 59 + len + 1, 0))?,
            (1, bits) => (4 + (bits & 7), 1, (bits >> 3) << 8 | number(at + 1, 1)?),
            (2, bits) => (bits + 1, 2, number(at + 1, 2)?),
            (_, bits) => (bits + 1, 4, number(at + 1, 4)?),
        };
        let source = plain.checked_sub(back)?;
        while cuts.pop_if(|cut| cut.0 > source).is_some() {}
        (plain, at) = (plain + len, at + 1 + stored);
        if plain % PIECE == 0 || at == stream.len() {
            cuts.push((plain, at));
        }
    }
    Some(cuts)
}

/// Reads each page twice, decompressed and as stored, and sends its map.
struct Twins {
    plain: SerializedPageReader<Bytes>,
    stored: SerializedPageReader<Bytes>,
    file: Bytes,
    sender: mpsc::Sender<PageMap>,
}

impl Twins {
    fn map_of(&self, plain: &Page, stored: &Page) -> Option<PageMap> {
        if let Some(start) = offset_in(&self.file, plain.buffer()) {
            return Some(PageMap { plain: plain.buffer().clone(), start: start as u64, cuts: Vec::new() });
        }
        // Version 2 leaves the levels before the values uncompressed.
        let levels = match plain {
            Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } => {
                (def_levels_byte_len + rep_levels_byte_len) as usize
            }
            _ => 0,
        };
        let stream = stored.buffer().get(levels..)?;
        let start = offset_in(&self.file, stream)? as u64;
        Some(PageMap { plain: plain.buffer().slice(levels..), start, cuts: cuts(stream)? })
    }
}

impl PageReader for Twins {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let (plain, stored) = (self.plain.get_next_page()?, self.stored.get_next_page()?);
        if let Some(map) = plain.as_ref().zip(stored).and_then(|(plain, stored)| self.map_of(plain, &stored))
        {
            let _ = self.sender.send(map);
        }
        Ok(plain)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.plain.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.plain.skip_next_page().and_then(|()| self.stored.skip_next_page())
    }
}

impl Iterator for Twins {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_decompress_alone_unless_a_copy_reaches_across_them() {
        let plain: Vec<_> = (0..300_000u64).map(|at| (at * at / 977 % 251) as u8).collect();
        let stream = snap::raw::Encoder::new().compress_vec(&plain).unwrap();
        let found = cuts(&stream).unwrap();
        assert_eq!(found.len(), plain.len().div_ceil(PIECE) + 1);
        for [(start, from), (end, to)] in found.array_windows().copied() {
            let mut piece = Vec::new();
            prost::encoding::encode_varint((end - start) as u64, &mut piece);
            piece.extend(&stream[from..to]);
            assert_eq!(snap::raw::Decoder::new().decompress_vec(&piece).unwrap(), plain[start..end]);
        }
        // A literal of one whole piece, and then a copy of four bytes from one byte back.
        let crossing = [&[0x84, 0x80, 0x04, 61 << 2, 0xFF, 0xFF][..], &[7; PIECE], &[1, 1]].concat();
        assert_eq!(cuts(&crossing).unwrap(), [(0, 3), (PIECE + 4, crossing.len())]);
    }
}
