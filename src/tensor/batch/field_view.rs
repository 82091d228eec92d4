//! A batch's field, for code that learns its type at run time.

use super::Batch;
use crate::tensor::DType;

/// One field of a [`Batch`], whatever its type.
///
/// The view has what a framework needs to make a tensor, as with candle's `Tensor::from_raw_buffer`.
#[derive(Clone, Copy)]
pub struct FieldView<'a> {
    pub(super) batch: &'a Batch,
    pub(super) field: usize,
}

impl<'a> FieldView<'a> {
    /// The field's name in the layout.
    pub fn name(&self) -> &'a str {
        &self.batch.layout().fields[self.field].name
    }

    /// The type of the field's elements.
    pub fn dtype(&self) -> DType {
        self.batch.layout().fields[self.field].dtype
    }

    /// The number of samples, followed by the shape of one. In a padded field, that is the longest one's.
    pub fn shape(&self) -> Vec<usize> {
        let Batch { bytes, placement, rows, .. } = self.batch;
        let mut shape = [&[*rows], placement.layout.fields[self.field].shape.as_slice()].concat();
        if let Some(longest) = placement.longest(bytes, self.field, *rows) {
            shape[1] = longest;
        }
        shape
    }

    /// The elements in row-major order and this machine's byte order, aligned to 64 bytes. A `bool` is 0 or 1.
    pub fn bytes(&self) -> &'a [u8] {
        &self.batch.bytes[self.batch.range(self.field)]
    }

    /// Each sample's length before padding, if the field is padded.
    pub fn lengths(&self) -> Option<&'a [usize]> {
        self.batch.placement.lengths(&self.batch.bytes, self.field, 0..self.batch.rows)
    }
}

impl std::fmt::Debug for FieldView<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}{:?}", self.name(), self.dtype(), self.shape())
    }
}
