//! A table's inputs, in memory or where they lie.

use std::collections::BTreeMap;

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use super::array::{Array, Header, MAX_WIDTH};
use super::typed::Typed;
use crate::error::{Error, ReadError, Result};
use crate::formats::{ColumnKind, NumberType};
use crate::loader::source::{Field, Reader};
use crate::storage::Cell;
use crate::tensor::DType;

/// The most bytes of 32-bit floats that are held in memory. Larger tables are read as they are needed. Stored
/// runs rely on the limit, because it can change the shuffle.
const HELD_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub(super) enum Features {
    Array(Array),
    /// Numbers from several columns, side by side.
    Columns(Reader),
    /// Several columns side by side, with text or gaps among them.
    Typed(Typed),
    /// One column, read without its transform's random steps, and with them.
    Image {
        plain: Reader,
        augmented: Reader,
    },
    /// Windows whose last token is the label. The others are one-hot.
    Tokens {
        reader: Reader,
        vocabulary: usize,
    },
}

/// Whether a table of this size is read into memory.
pub(super) fn is_held(rows: usize, width: usize) -> bool {
    rows.saturating_mul(width) <= HELD_BYTES / size_of::<f32>()
}

fn width_of(field: &Field) -> usize {
    field.shape.iter().flatten().product()
}

/// Shows `take` each number of a cell of `field`.
pub fn for_each_number(field: &Field, cell: &Cell, mut take: impl FnMut(f64)) {
    macro_rules! each {
        ($type:ty, $number:expr) => {
            cell.bytes.as_chunks().0.iter().for_each(|&bytes| take($number(<$type>::from_ne_bytes(bytes))))
        };
    }
    match field.dtype {
        Some(DType::U16) => each!(u16, f64::from),
        Some(DType::U32) => each!(u32, f64::from),
        Some(DType::U64) => each!(u64, |number| number as f64),
        Some(DType::I8) => each!(i8, f64::from),
        Some(DType::I16) => each!(i16, f64::from),
        Some(DType::I32) => each!(i32, f64::from),
        Some(DType::I64) => each!(i64, |number| number as f64),
        Some(DType::F16) => each!(half::f16, f64::from),
        Some(DType::F32) => each!(f32, f64::from),
        Some(DType::F64) => each!(f64, f64::from),
        _ => each!(u8, f64::from),
    }
}

/// Shows `take` each number of a row of `reader`'s first field.
pub(super) fn for_each_in_row(reader: &Reader, row: usize, take: impl FnMut(f64)) -> Result<(), ReadError> {
    reader.stored(row, 0, |cell| {
        for_each_number(&reader.fields()[0], cell, take);
        Ok(())
    })
}

/// Shows `take` each token of a window, and returns the last. Fails unless all are below `vocabulary`.
pub(super) fn for_each_token(
    reader: &Reader,
    row: usize,
    vocabulary: usize,
    mut take: impl FnMut(usize),
) -> Result<u32, ReadError> {
    let (mut last, mut stray) = (0, None);
    for_each_in_row(reader, row, |token| {
        if (0.0..vocabulary as f64).contains(&token) {
            last = token as u32;
            take(token as usize);
        } else {
            stray.get_or_insert(token);
        }
    })?;
    match stray {
        Some(token) => {
            Err(format!("token {token} is not below {vocabulary}; are --token-type and --vocabulary right?")
                .into())
        }
        None => Ok(last),
    }
}

/// The names of the classes that tokens stand for.
pub(super) fn token_names(vocabulary: usize) -> Vec<String> {
    (0..vocabulary).map(|token| token.to_string()).collect()
}

/// Fills `out` with the numbers of all of `reader`'s fields.
pub(super) fn read_numbers(reader: &Reader, row: usize, out: &mut [f64]) -> Result<(), ReadError> {
    let mut out = out.iter_mut();
    for (place, field) in reader.fields().iter().enumerate() {
        reader.stored(row, place, |cell| {
            field.expect(&cell.shape)?;
            for_each_number(field, cell, |number| {
                if let Some(out) = out.next() {
                    *out = number;
                }
            });
            Ok(())
        })?;
    }
    Ok(())
}

impl Features {
    /// Reads columns of numbers. The rows that cannot be read go into `unreadable`, and nothing may use their
    /// values.
    pub fn of_columns(reader: Reader, unreadable: &mut BTreeMap<usize, String>) -> Result<Self> {
        for field in reader.fields() {
            field.shape.as_ref().map_err(Error::invalid)?;
        }
        let columns = Self::Columns(reader.clone());
        let (rows, width, is_bytes) = (columns.rows(), columns.width(), columns.is_bytes());
        if !(1..=MAX_WIDTH).contains(&width) {
            return Err(Error::invalid(format_args!(
                "{} has {width} features, where 1 to {MAX_WIDTH} are needed",
                reader.describe(0)
            )));
        }
        let is_held = is_held(rows, width);
        let number = if is_bytes { NumberType::U8 } else { NumberType::F32 };
        let (mut bytes, mut values) =
            (Vec::with_capacity(usize::from(is_held) * rows * width * number.size()), vec![0.0; width]);
        for row in 0..rows {
            if let Err(failure) = read_numbers(&reader, row, &mut values) {
                unreadable.insert(row, failure.damage_in(reader.describe(row))?);
            }
            match (is_held, is_bytes) {
                (false, _) => {}
                (true, true) => bytes.extend(values.iter().map(|&value| value as u8)),
                (true, false) => bytes.extend(values.iter().flat_map(|&value| (value as f32).to_ne_bytes())),
            }
        }
        if !is_held {
            return Ok(columns);
        }
        Ok(Self::Array(Array::new(Header::native(number, vec![rows, width]), Bytes::from_owner(bytes))))
    }

    pub fn reader(&self) -> Option<&Reader> {
        match self {
            Self::Array(_) => None,
            Self::Typed(typed) => Some(&typed.reader),
            Self::Columns(reader) | Self::Image { plain: reader, .. } | Self::Tokens { reader, .. } => {
                Some(reader)
            }
        }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Array(array) => array.rows(),
            Self::Typed(typed) => typed.reader.rows(),
            Self::Columns(reader) | Self::Image { plain: reader, .. } | Self::Tokens { reader, .. } => {
                reader.rows()
            }
        }
    }

    pub fn width(&self) -> usize {
        match self {
            Self::Array(array) => array.width(),
            Self::Typed(typed) => typed.width,
            Self::Columns(reader) | Self::Image { plain: reader, .. } => {
                reader.fields().iter().map(width_of).sum()
            }
            Self::Tokens { reader, vocabulary } => (width_of(&reader.fields()[0]) - 1) * vocabulary,
        }
    }

    /// Whether all values are `u8`.
    pub fn is_bytes(&self) -> bool {
        let is_byte = |field: &Field| field.dtype == Some(DType::U8) && field.kind != ColumnKind::Flags;
        match self {
            Self::Array(array) => array.number() == NumberType::U8,
            Self::Typed(_) => false,
            other => other.reader().is_some_and(|reader| reader.fields().iter().all(is_byte)),
        }
    }

    /// Whether `read` works, and can give something other than a whole number.
    pub fn has_floats(&self) -> bool {
        let is_float = |field: &Field| matches!(field.dtype, Some(DType::F16 | DType::F32 | DType::F64));
        match self {
            Self::Array(array) => array.number().is_float(),
            Self::Columns(reader) | Self::Typed(Typed { reader, .. }) => reader.fields().iter().any(is_float),
            Self::Image { .. } | Self::Tokens { .. } => false,
        }
    }

    /// A row of an array or of columns. A failure names it.
    pub fn read(&self, row: usize, out: &mut [f64]) -> Result<(), ReadError> {
        let named = |reader: &Reader, failure: ReadError| {
            failure.reworded(|problem| format!("{}: {problem}", reader.describe(row)))
        };
        match self {
            Self::Array(array) => array.read(row, 0, out),
            Self::Columns(reader) => {
                read_numbers(reader, row, out).map_err(|failure| named(reader, failure))?
            }
            Self::Typed(typed) => typed.read(row, out).map_err(|failure| named(&typed.reader, failure))?,
            Self::Image { .. } | Self::Tokens { .. } => {
                return Err("images and tokens have no statistics".into());
            }
        }
        Ok(())
    }

    /// Adds the features to a hash. Checkpoints store the result, so what is hashed must never change.
    pub fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        match self {
            Self::Array(array) => array.hash_into(hasher),
            Self::Typed(typed) => typed.reader.store().hash_into(hasher)?,
            Self::Columns(reader) | Self::Image { plain: reader, .. } | Self::Tokens { reader, .. } => {
                reader.store().hash_into(hasher)?;
            }
        }
        Ok(())
    }
}
