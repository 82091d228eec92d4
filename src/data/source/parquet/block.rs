//! Some rows of one column, decoded.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{AsBytes, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescriptor;

use crate::data::source::damage::catch_damage;
use crate::data::source::{Cell, Kind};
use crate::error::ReadError;
use crate::tensor::DType;

pub(super) const MISSING: &str = "is missing";

/// Failures are worded to follow the column's name.
#[derive(Default)]
pub(super) struct Decoded {
    values: Vec<u8>,
    /// The bytes of one number, or 0 for text and files.
    width: usize,
    /// The levels of lists in a row.
    depth: usize,
    /// Where each row's values end, unless each row is one number.
    ends: Vec<usize>,
    /// `depth` extents for each row.
    shapes: Vec<u32>,
    rows: usize,
    faults: HashMap<usize, &'static str>,
    /// What stands for a null among floats. pandas stores its NaNs as nulls.
    nan: Option<Vec<u8>>,
    /// Why the rows from `rows` on could not be decoded.
    damage: String,
}

impl Decoded {
    /// Decodes `rows` of a chunk that has `all` rows. Damage is part of the result, and fails the rows that it
    /// affects. An error of the operating system is returned instead, so that it is not kept.
    pub fn read(
        path: &Path,
        chunk: &ColumnChunkMetaData,
        all: usize,
        rows: Range<usize>,
        kind: &Kind,
    ) -> Result<Self, ReadError> {
        let (width, nan) = match kind {
            Kind::Numbers(DType::F16) => (2, Some(half::f16::NAN.to_ne_bytes().to_vec())),
            Kind::Numbers(DType::F32) => (4, Some(f32::NAN.to_ne_bytes().to_vec())),
            Kind::Numbers(DType::F64) => (8, Some(f64::NAN.to_ne_bytes().to_vec())),
            Kind::Numbers(dtype) => (dtype.size(), None),
            other => (usize::from(*other == Kind::Flags), None),
        };
        let leaf = chunk.column_descr();
        let mut decoded = Self { width, nan, depth: leaf.max_rep_level() as usize, ..Self::default() };
        let read = catch_damage(|| {
            let file = File::open(path)?;
            // The system refuses an absurd offset, which would look like a failure of its own.
            if chunk.byte_range().0 > file.metadata()?.len() {
                return Err(ParquetError::EOF("it starts past the end of the file".into()));
            }
            let pages = SerializedPageReader::new(Arc::new(file), chunk, all, None)?;
            match get_column_reader(chunk.column_descr_ptr(), Box::new(pages)) {
                ColumnReader::BoolColumnReader(reader) => decoded.fill(reader, leaf, rows),
                ColumnReader::Int32ColumnReader(reader) => decoded.fill(reader, leaf, rows),
                ColumnReader::Int64ColumnReader(reader) => decoded.fill(reader, leaf, rows),
                ColumnReader::FloatColumnReader(reader) => decoded.fill(reader, leaf, rows),
                ColumnReader::DoubleColumnReader(reader) => decoded.fill(reader, leaf, rows),
                ColumnReader::ByteArrayColumnReader(reader) => decoded.fill(reader, leaf, rows),
                ColumnReader::FixedLenByteArrayColumnReader(reader) => decoded.fill(reader, leaf, rows),
                ColumnReader::Int96ColumnReader(_) => Err(ParquetError::NYI("INT96".into())),
            }
        });
        decoded.damage = match read {
            Ok(Ok(())) => String::new(),
            Ok(Err(cause)) => match ReadError::caused_by(&cause, &cause) {
                ReadError::Corrupt { problem, errno: None } => problem,
                failure => return Err(failure.reworded(|cause| format!("cannot be read ({cause})"))),
            },
            Err(panic) => panic,
        };
        decoded.values.shrink_to_fit();
        Ok(decoded)
    }

    fn fill<T: DataType>(
        &mut self,
        mut reader: ColumnReaderImpl<T>,
        leaf: &ColumnDescriptor,
        rows: Range<usize>,
    ) -> Result<()> {
        let (mut defined, mut repeated, mut values) = (Vec::new(), Vec::new(), Vec::new());
        reader.skip_records(rows.start)?;
        while self.rows < rows.len() {
            let wanted = (rows.len() - self.rows).min(1024);
            let (read, _, levels) =
                reader.read_records(wanted, Some(&mut defined), Some(&mut repeated), &mut values)?;
            if read == 0 {
                return Err(ParquetError::EOF("it has too few rows".into()));
            }
            // Levels that can only be 0 are not stored.
            defined.resize(levels, 0);
            repeated.resize(levels, 0);
            let (mut present, mut start) = (values.drain(..), 0);
            for repeated in repeated.chunk_by(|_, &next| next != 0) {
                self.add_row(leaf, &defined[start..start + repeated.len()], repeated, &mut present);
                start += repeated.len();
            }
            defined.clear();
            repeated.clear();
        }
        Ok(())
    }

    fn add_row(
        &mut self,
        leaf: &ColumnDescriptor,
        defined: &[i16],
        repeated: &[i16],
        present: &mut impl Iterator<Item: AsBytes>,
    ) {
        // A lower level says that there is no element, because a list is empty or null.
        let element = leaf.repeated_ancestor_def_level();
        // Each list adds up to two levels. Rows with no objects, say, have an empty outermost one.
        let is_empty = self.depth > 0
            && matches!(defined, &[level] if (element + 1 - 2 * self.depth as i16..element).contains(&level));
        let mut fault = None;
        for &level in defined.iter().filter(|_| !is_empty) {
            if let Some(value) = (level == leaf.max_def_level()).then(|| present.next()).flatten() {
                // Narrow integers are stored in 32 bits, the low ones first.
                let bytes = value.as_bytes();
                self.values.extend_from_slice(if self.width == 0 { bytes } else { &bytes[..self.width] });
            } else if let Some(nan) = self.nan.as_ref().filter(|_| level >= element) {
                self.values.extend_from_slice(nan);
            } else {
                self.values.resize(self.values.len() + self.width, 0);
                fault =
                    Some(if self.depth > 0 && level >= element { "has a missing value" } else { MISSING });
            }
        }
        if is_empty || self.depth == 1 {
            self.shapes
                .resize(self.shapes.len() + self.depth, if is_empty { 0 } else { defined.len() as u32 });
        } else if self.depth > 1 && !self.add_shape(repeated) {
            fault = Some("is a list of lists of different lengths");
        }
        if self.depth > 0 || self.width == 0 {
            self.ends.push(self.values.len());
        }
        self.faults.extend(fault.map(|fault| (self.rows, fault)));
        self.rows += 1;
    }

    /// Returns whether the lists at each level are equally long.
    fn add_shape(&mut self, repeated: &[i16]) -> bool {
        let lists = |level: usize| repeated.iter().filter(|&&repeat| repeat as usize <= level).count().max(1);
        self.shapes.extend((0..self.depth).map(|level| (lists(level + 1) / lists(level)) as u32));
        (1..self.depth).all(|level| {
            let span = repeated.len() / lists(level);
            let starts_list =
                |(place, &repeat): (usize, &i16)| (repeat as usize <= level) == (place % span == 0);
            span * lists(level) == repeated.len() && repeated.iter().enumerate().all(starts_list)
        })
    }

    pub fn bytes(&self) -> usize {
        self.values.len() + 8 * self.ends.len() + 4 * self.shapes.len() + 32 * self.faults.len()
    }

    pub fn get(&self, row: usize, cell: &mut Cell) -> Result<(), String> {
        if row >= self.rows {
            return Err(format!("cannot be read ({})", self.damage));
        }
        if let Some(fault) = self.faults.get(&row) {
            return Err((*fault).to_owned());
        }
        let bytes = match self.ends.get(row) {
            Some(&end) => row.checked_sub(1).map_or(0, |before| self.ends[before])..end,
            None => row * self.width..(row + 1) * self.width,
        };
        cell.set(&self.values[bytes]);
        cell.shape
            .extend(self.shapes[row * self.depth..][..self.depth].iter().map(|&extent| extent as usize));
        Ok(())
    }
}
