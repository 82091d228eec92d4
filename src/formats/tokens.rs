//! Flat files of token numbers, cut into windows.

use std::path::PathBuf;

use xxhash_rust::xxh3::Xxh3;

use super::npy::swap_bytes;
use super::store::{Column, ColumnKind, Store};
use super::token_format::TokenFormat;
use crate::error::{Error, ReadError, Result};
use crate::storage::{Cell, Files, Stamp};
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
    pub fn open(paths: &[PathBuf], windows: Windows) -> Result<Self> {
        let Windows { length, stride, .. } = windows;
        if length == 0 || stride == 0 {
            return Err(Error::invalid("a window's length and stride must be at least 1"));
        }
        let (mut files, mut formats) = (Files::default(), Vec::new());
        for path in paths {
            let (file, stamp) = Stamp::open(path)?;
            let format = TokenFormat::of(path, &file, stamp.len, windows.dtype)
                .map_err(|failure| failure.about(path.display()))?;
            files.push(path, stamp, format.count.checked_sub(length).map_or(0, |rest| rest / stride + 1));
            formats.push(format);
        }
        if files.rows() == 0 {
            return Err(Error::in_file(
                &paths[0],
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
        let TokenFormat { start, dtype, is_big_endian, .. } = self.formats[file];
        let size = dtype.size();
        self.files.read(file, start + (window * stride * size) as u64, (length * size) as u64, cell)?;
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
        cell.shape.push(length);
        Ok(())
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

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
