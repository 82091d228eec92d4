//! Flat files of token numbers, cut into windows.

use xxhash_rust::xxh3::Xxh3;

use super::npy::swap_bytes;
use super::store::{Column, ColumnKind, Store};
use super::token_format::TokenFormat;
use crate::error::{Error, ReadError, Result};
use crate::storage::{Access, Ahead, Cell, Files, Location, map_in_order};
use crate::tensor::DType;

#[derive(Clone, Copy, Debug)]
pub struct Windows {
    /// The type in files that do not state theirs.
    pub dtype: Option<DType>,
    pub length: usize,
    pub stride: usize,
}

pub(super) struct Tokens {
    files: Files,
    formats: Vec<TokenFormat>,
    windows: Windows,
    columns: [Column; 1],
}

impl Tokens {
    pub fn open(locations: &[Location], windows: Windows) -> Result<Self> {
        let Windows { length, stride, .. } = windows;
        if length == 0 || stride == 0 {
            return Err(Error::invalid("a window's length and stride must be at least 1"));
        }
        let (mut files, mut formats) = (Files::default(), Vec::new());
        let read = |location: &Location| {
            let (file, stamp) = location.open(Access::Exact)?;
            let format = TokenFormat::of(location, &file, stamp.len(), windows.dtype);
            Ok((format.map_err(|failure| failure.about(location.path.display()))?, stamp))
        };
        map_in_order(locations, Location::threads_for(locations), read, |read| {
            if let Some((location, (format, stamp))) = read {
                files.push(
                    location,
                    stamp,
                    format.count.checked_sub(length).map_or(0, |rest| rest / stride + 1),
                );
                formats.push(format);
            }
            Ok(())
        })?;
        if files.rows() == 0 {
            return Err(Error::in_file(
                &locations[0].path,
                format_args!("there are too few tokens for a window of {length}"),
            ));
        }
        Ok(Self {
            files,
            formats,
            windows,
            columns: [Column::new("tokens", ColumnKind::Numbers(DType::I64))],
        })
    }

    pub fn stored(&self) -> &Files {
        &self.files
    }

    /// The number of tokens up to each file's end.
    pub fn file_ends(&self) -> Vec<u64> {
        let add = |end: &mut u64, format: &TokenFormat| {
            *end += format.count as u64;
            Some(*end)
        };
        self.formats.iter().scan(0, add).collect()
    }

    /// Fills `ids` with the tokens from number `start` on, through the files' ends. The windows must be single tokens.
    pub fn read_run(&self, mut start: usize, mut ids: &mut [[u8; 8]]) -> Result<(), ReadError> {
        let mut stored = Cell::default();
        while !ids.is_empty() {
            let (file, first) = self.files.find(start);
            let (part, rest) = ids.split_at_mut(ids.len().min(self.formats[file].count - first));
            self.read_stored(file, first, part.len(), &mut stored)?;
            part.as_flattened_mut().copy_from_slice(&stored.bytes);
            start += part.len();
            ids = rest;
        }
        Ok(())
    }

    /// Has `length` tokens from number `start` on fetched ahead, as far as they lie in one file. The windows must be
    /// single tokens.
    pub fn fetch_run_ahead(&self, start: usize, length: usize, ahead: &mut Ahead) {
        if start < self.files.rows() {
            let (file, first) = self.files.find(start);
            self.fetch_stored_ahead(file, first, length, ahead);
        }
    }

    fn fetch_stored_ahead(&self, file: usize, first: usize, length: usize, ahead: &mut Ahead) {
        let TokenFormat { start, dtype, .. } = self.formats[file];
        let place = |token: usize| start + (token * dtype.size()) as u64;
        self.files.fetch_ahead(file, place(first)..place(first + length), ahead);
    }

    /// Fills `cell` with `length` of a file's tokens as `i64`, from its token number `first` on.
    fn read_stored(
        &self,
        file: usize,
        first: usize,
        length: usize,
        cell: &mut Cell,
    ) -> Result<(), ReadError> {
        let TokenFormat { start, dtype, is_big_endian, .. } = self.formats[file];
        let size = dtype.size();
        self.files.read(file, start + (first * size) as u64, (length * size) as u64, cell)?;
        if is_big_endian {
            swap_bytes(&mut cell.bytes, size);
        }
        macro_rules! widen {
            ($type:ty) => {
                cell.widen(|token| i64::from(<$type>::from_le_bytes(token)).to_ne_bytes())
            };
        }
        match dtype {
            DType::U8 => widen!(u8),
            DType::I8 => widen!(i8),
            DType::U16 => widen!(u16),
            DType::I16 => widen!(i16),
            DType::U32 => widen!(u32),
            DType::I32 => widen!(i32),
            _ => {}
        }
        Ok(())
    }
}

impl Store for Tokens {
    fn rows(&self) -> usize {
        self.files.rows()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, _: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let (Windows { length, stride, .. }, (file, window)) = (self.windows, self.files.find(row));
        self.read_stored(file, window * stride, length, cell)?;
        cell.shape.push(length);
        Ok(())
    }

    fn fetch_ahead(&self, row: usize, _: usize, ahead: &mut Ahead) {
        let (file, window) = self.files.find(row);
        self.fetch_stored_ahead(file, window * self.windows.stride, self.windows.length, ahead);
    }

    fn files(&self) -> Option<&Files> {
        Some(&self.files)
    }

    fn describe(&self, row: usize) -> String {
        self.files.describe("window", row)
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_into(hasher)
    }

    fn shards(&self, _: &[usize], _: u64) -> Option<super::ShardTable> {
        Some(super::ShardTable::of_files(self.files.sizes()))
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
