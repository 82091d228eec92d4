//! What a sample consists of, and where each part lies in a batch's memory.

use std::ops::Range;

use super::dtype::byte_size;
use super::{DType, Element};
use crate::error::{Error, Result};

/// Fields start on cache lines, which also suits every vector instruction.
const ALIGNMENT: usize = 64;
/// A sample records which fields it has written in one word.
const MAX_FIELDS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Field {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Field {
    fn bytes(&self) -> usize {
        self.dtype.size() * self.shape.iter().product::<usize>()
    }
}

/// The named, typed tensors that make up one sample: at most 64 of them.
///
/// ```
/// let layout = ringfeed::Layout::new().field::<u8>("image", &[3, 32, 32]).field::<i64>("label", &[]);
/// assert_eq!(layout.sample_bytes(), 3 * 32 * 32 + 8);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub(super) fields: Vec<Field>,
}

impl Layout {
    /// A layout with no fields yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a field. `shape` is that of one sample, so `&[]` is a scalar.
    #[must_use]
    pub fn field<T: Element>(self, name: &str, shape: &[usize]) -> Self {
        self.field_of(name, T::DTYPE, shape)
    }

    pub(crate) fn field_of(mut self, name: &str, dtype: DType, shape: &[usize]) -> Self {
        self.fields.push(Field { name: name.to_owned(), dtype, shape: shape.to_vec() });
        self
    }

    /// Each field's name, type and shape, in order.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.fields.iter().map(|field| (field.name.as_str(), field.dtype, field.shape.as_slice()))
    }

    /// The size of one sample.
    pub fn sample_bytes(&self) -> usize {
        self.fields.iter().map(Field::bytes).sum()
    }

    /// Checks that batches of `rows` samples can be laid out.
    pub(crate) fn validate(&self, rows: usize) -> Result<()> {
        if !(1..=MAX_FIELDS).contains(&self.fields.len()) {
            let count = self.fields.len();
            return Err(Error::invalid(format_args!("a layout needs 1 to {MAX_FIELDS} fields, not {count}")));
        }
        for (index, Field { name, dtype, shape }) in self.fields.iter().enumerate() {
            if self.fields[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::invalid(format_args!("the layout has two fields named `{name}`")));
            }
            if byte_size(*dtype, &[shape.as_slice(), &[rows]].concat())
                .and(byte_size(DType::U64, &[rows]))
                .is_none()
            {
                return Err(Error::invalid(format_args!(
                    "{rows} samples of `{name}` {shape:?} are too large"
                )));
            }
        }
        Ok(())
    }

    /// The position of field `name`, which must hold `T`.
    #[inline]
    pub(super) fn find<T: Element>(&self, name: &str) -> Result<usize> {
        let found = self.fields.iter().position(|field| field.name == name && field.dtype == T::DTYPE);
        found.ok_or_else(|| self.mismatch(name, T::DTYPE))
    }

    #[cold]
    fn mismatch(&self, name: &str, wanted: DType) -> Error {
        let names: Vec<_> = self.fields().map(|(name, ..)| name).collect();
        match self.fields.iter().find(|field| field.name == name) {
            Some(field) => Error::invalid(format_args!("field `{name}` holds {}, not {wanted}", field.dtype)),
            None => Error::invalid(format_args!("there is no field `{name}`, only {names:?}")),
        }
    }
}

/// Where everything lies in a batch with room for a given number of samples: first the samples'
/// indices, then each field as one contiguous array.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub layout: Layout,
    pub capacity: usize,
    /// Each field's first byte and its bytes per sample.
    columns: Vec<(usize, usize)>,
    size: usize,
}

impl Placement {
    pub fn new(layout: Layout, capacity: usize) -> Self {
        let mut size = capacity * size_of::<u64>();
        let mut columns = Vec::new();
        for field in &layout.fields {
            let start = size.next_multiple_of(ALIGNMENT);
            columns.push((start, field.bytes()));
            size = start + capacity * field.bytes();
        }
        Self { layout, capacity, columns, size }
    }

    /// The bytes that the whole batch takes.
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn field_range(&self, field: usize, rows: Range<usize>) -> Range<usize> {
        let (start, stride) = self.columns[field];
        start + rows.start * stride..start + rows.end * stride
    }

    #[inline]
    pub(super) fn index_range(rows: Range<usize>) -> Range<usize> {
        rows.start * size_of::<u64>()..rows.end * size_of::<u64>()
    }

    /// Records which samples the rows from `row` on hold.
    pub fn write_indices(bytes: &mut [u8], row: usize, indices: &[u64]) {
        bytes[Self::index_range(row..row + indices.len())].copy_from_slice(bytemuck::cast_slice(indices));
    }

    /// Moves `rows` samples in `bytes` from where `smaller` puts them to where `self` does.
    pub fn spread_from(&self, smaller: &Self, rows: usize, bytes: &mut [u8]) {
        for field in (0..self.columns.len()).rev() {
            bytes.copy_within(smaller.field_range(field, 0..rows), self.columns[field].0);
        }
    }
}

/// Reinterprets part of a batch. Placement aligns every field, so this fails only on a bug.
pub(super) fn cast<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    bytemuck::try_cast_slice(bytes).map_err(Error::invalid)
}

#[inline]
pub(super) fn cast_mut<T: Element>(bytes: &mut [u8]) -> Result<&mut [T]> {
    bytemuck::try_cast_slice_mut(bytes).map_err(Error::invalid)
}
