//! One row of a batch that is being built.

use std::ops::Range;

use ndarray::{ArrayViewD, ArrayViewMutD, IxDyn};

use super::dtype::{cast, cast_mut};
use super::layout::not_padded;
use super::{DType, Element, Placement};
use crate::error::{Error, Result};

/// The place of one sample in its batch. What is written here is what the consumer reads.
///
/// Every field must be written, or the sample is an error.
pub struct Sample<'a> {
    placement: &'a Placement,
    bytes: &'a mut [u8],
    row: usize,
    seed: &'a dyn Fn() -> u64,
    /// Bit `n` is set once field `n` has been written or handed out.
    written: &'a mut u64,
}

impl<'a> Sample<'a> {
    /// Starts the sample in `row`. The caller keeps `written`, to pass it to `check_complete` afterwards.
    #[inline]
    pub(crate) fn new(
        placement: &'a Placement,
        bytes: &'a mut [u8],
        row: usize,
        seed: &'a dyn Fn() -> u64,
        written: &'a mut u64,
    ) -> Self {
        *written = 0;
        Self { placement, bytes, row, seed, written }
    }

    /// Fails if a field was never asked for, since it would hold an earlier batch's values.
    #[inline]
    pub(crate) fn check_complete(placement: &Placement, written: u64) -> Result<()> {
        match placement.layout.fields.get(written.trailing_ones() as usize) {
            Some(field) => Err(not_written(&field.name)),
            None => Ok(()),
        }
    }

    /// Fails unless every field has been written.
    pub(crate) fn require_complete(&self) -> Result<()> {
        Self::check_complete(self.placement, *self.written)
    }

    /// Copies `values`, in row-major order, into field `name`.
    ///
    /// A field of fixed shape takes exactly its number of elements. A padded field takes its length from
    /// `values`.
    #[inline]
    pub fn set<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let (field, values) = (self.placement.layout.find::<T>(name)?, bytemuck::cast_slice::<T, u8>(values));
        if self.placement.is_padded(field) {
            let step_bytes = self.placement.layout.fields[field].step_bytes();
            if !values.len().is_multiple_of(step_bytes) {
                let (step, given) = (step_bytes / size_of::<T>(), values.len() / size_of::<T>());
                return Err(Error::invalid(format_args!(
                    "field `{name}` takes a multiple of {step} elements, not {given}"
                )));
            }
            self.write_length(field, values.len() / step_bytes)?;
        }
        let range = self.range(field);
        if range.len() != values.len() {
            let (wanted, given) = (range.len() / size_of::<T>(), values.len() / size_of::<T>());
            return Err(Error::invalid(format_args!("field `{name}` has {wanted} elements, not {given}")));
        }
        self.bytes[range].copy_from_slice(values);
        *self.written |= 1 << field;
        Ok(())
    }

    /// Sets the length of the padded field `name`, so that it can be filled in place. Values that were
    /// written are kept, and new ones are zeros.
    pub fn resize(&mut self, name: &str, length: usize) -> Result<()> {
        let field = self.placement.layout.position(name)?;
        if !self.placement.is_padded(field) {
            return Err(not_padded(name));
        }
        let kept = if self.is_written(field) { self.range(field).len() } else { 0 };
        self.write_length(field, length)?;
        let range = self.range(field);
        self.bytes[(range.start + kept).min(range.end)..range.end].fill(0);
        *self.written |= 1 << field;
        Ok(())
    }

    /// Field `name` in row-major order, to be filled in place. It starts as zeros.
    ///
    /// A padded field must first get its length from [`resize`](Self::resize) or [`set`](Self::set).
    #[inline]
    pub fn slice_mut<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        cast_mut(self.hand_out(self.placement.layout.find::<T>(name)?, FirstUse::Zero)?)
    }

    /// Field `name` in row-major order, without the time that [`slice_mut`](Self::slice_mut) spends on zeroing.
    /// The slice holds values of an earlier batch, so write every element.
    #[inline]
    pub fn overwrite<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        // An earlier batch's bytes need not be valid `bool`s.
        let first_use = if T::DTYPE == DType::Bool { FirstUse::Zero } else { FirstUse::KeepStale };
        cast_mut(self.hand_out(self.placement.layout.find::<T>(name)?, first_use)?)
    }

    /// The bytes of field `name`, whatever its type. They are an earlier batch's, so write every one.
    pub(crate) fn bytes_mut(&mut self, name: &str) -> Result<&mut [u8]> {
        self.hand_out(self.placement.layout.position(name)?, FirstUse::KeepStale)
    }

    /// Field `name` as an array of its shape, to be filled in place. See [`slice_mut`](Self::slice_mut).
    pub fn view_mut<T: Element>(&mut self, name: &str) -> Result<ArrayViewMutD<'_, T>> {
        ArrayViewMutD::from_shape(self.shape(name)?, self.slice_mut(name)?).map_err(Error::invalid)
    }

    /// The values that were written to field `name`, in row-major order. A padded field has no padding yet.
    pub fn slice<T: Element>(&self, name: &str) -> Result<&[T]> {
        let field = self.placement.layout.find::<T>(name)?;
        if !self.is_written(field) {
            return Err(not_written(name));
        }
        cast(&self.bytes[self.range(field)])
    }

    /// The values that were written to field `name`, as an array of its shape.
    pub fn view<T: Element>(&self, name: &str) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(name)?, self.slice(name)?).map_err(Error::invalid)
    }

    /// A seed for this sample's random augmentation. It depends only on the loader's seed, the
    /// epoch and the sample's position, so a retry or a resume draws the same numbers.
    pub fn seed(&self) -> u64 {
        (self.seed)()
    }

    #[inline]
    fn is_written(&self, field: usize) -> bool {
        *self.written & 1 << field != 0
    }

    #[inline]
    fn range(&self, field: usize) -> Range<usize> {
        self.placement.row_range(self.bytes, field, self.row)
    }

    fn shape(&self, name: &str) -> Result<IxDyn> {
        let field = self.placement.layout.position(name)?;
        let mut shape = IxDyn(&self.placement.layout.fields[field].shape);
        if let Some(length) = self.placement.lengths(self.bytes, field, self.row..self.row + 1) {
            // The length is an earlier batch's if the field is not written, but then no values are given out.
            shape[0] = length[0];
        }
        Ok(shape)
    }

    fn write_length(&mut self, field: usize, length: usize) -> Result<()> {
        let definition = &self.placement.layout.fields[field];
        let (name, greatest) = (&definition.name, definition.shape[0]);
        if length > greatest {
            return Err(Error::invalid(format_args!(
                "field `{name}` has length {length}, and the layout allows {greatest}; cut it, or allow more"
            )));
        }
        self.placement.write_length(self.bytes, field, self.row, length);
        Ok(())
    }

    /// A field's bytes, for the caller to write.
    #[inline]
    fn hand_out(&mut self, field: usize, first_use: FirstUse) -> Result<&mut [u8]> {
        let is_new = !self.is_written(field);
        if is_new && self.placement.is_padded(field) {
            let name = &self.placement.layout.fields[field].name;
            return Err(Error::invalid(format_args!(
                "field `{name}` has no length yet; call `resize` first"
            )));
        }
        *self.written |= 1 << field;
        let range = self.range(field);
        let bytes = &mut self.bytes[range];
        if is_new && first_use == FirstUse::Zero {
            bytes.fill(0);
        }
        Ok(bytes)
    }
}

/// What happens to an earlier batch's bytes when a field is first handed out.
#[derive(Clone, Copy, PartialEq)]
enum FirstUse {
    Zero,
    KeepStale,
}

#[cold]
fn not_written(name: &str) -> Error {
    Error::invalid(format_args!("field `{name}` was not written"))
}
