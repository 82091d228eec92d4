//! The bytes that are read for one value of one sample.

use std::io;

use super::{Access, ByteSource, Location};
use crate::error::{ReadError, Result};

/// The most bytes in one cell, such as an image's file.
const MAX_CELL: u64 = 1 << 31;

/// One row of one column.
#[derive(Default)]
pub struct Cell {
    /// The value's bytes: an array's elements, a text, or a file's contents.
    pub bytes: Vec<u8>,
    /// The shape of an array. It is empty for a single number.
    pub shape: Vec<usize>,
}

impl Cell {
    pub(crate) fn set(&mut self, bytes: &[u8]) {
        self.bytes.clear();
        self.bytes.extend_from_slice(bytes);
    }

    /// Makes the cell a flat array of `len` elements, and gives them to be filled.
    pub(crate) fn resized<const SIZE: usize>(&mut self, len: usize) -> Result<&mut [[u8; SIZE]], ReadError> {
        self.bytes.try_reserve((len * SIZE).saturating_sub(self.bytes.len()))?;
        self.bytes.resize(len * SIZE, 0);
        self.shape.push(len);
        Ok(self.bytes.as_chunks_mut().0)
    }

    /// Replaces each element with a wider one.
    pub(crate) fn widen<const FROM: usize, const TO: usize>(
        &mut self,
        widen: impl Fn([u8; FROM]) -> [u8; TO],
    ) {
        let wide: Vec<_> = self.bytes.as_chunks().0.iter().map(|&element| widen(element)).collect();
        self.bytes = wide.into_flattened();
    }

    /// Reads a whole file.
    pub(crate) fn fill_whole(&mut self, file: &Location) -> Result<(), ReadError> {
        let file = file.try_open(Access::Blocks)?;
        self.fill(&file, 0, file.len()?)
    }

    /// Reads `len` bytes of `file`, from `start` on.
    pub(crate) fn fill(&mut self, file: &ByteSource, start: u64, len: u64) -> Result<(), ReadError> {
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
