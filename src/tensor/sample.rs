//! One row of a batch that is being built.

use ndarray::ArrayViewMutD;

use super::layout::cast_mut;
use super::{Element, Placement};
use crate::error::{Error, Result};

/// The place of one sample in its batch. What is written here is what the consumer reads.
///
/// The memory is reused and holds leftovers, so write every element of every field.
pub struct Sample<'a> {
    placement: &'a Placement,
    bytes: &'a mut [u8],
    row: usize,
    seed: &'a dyn Fn() -> u64,
    /// Bit `n` is set once field `n` has been handed out.
    written: &'a mut u64,
}

impl<'a> Sample<'a> {
    /// `written` must outlive the sample, for `check_complete`.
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
            Some(field) => Err(Error::invalid(format_args!("field `{}` was not written", field.name))),
            None => Ok(()),
        }
    }

    /// Copies `values` into field `name`, which must have exactly that many elements.
    #[inline]
    pub fn set<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let field = self.slice_mut(name)?;
        if field.len() != values.len() {
            let (wanted, given) = (field.len(), values.len());
            return Err(Error::invalid(format_args!("field `{name}` has {wanted} elements, not {given}")));
        }
        field.copy_from_slice(values);
        Ok(())
    }

    /// Field `name` in row-major order, to be filled in place.
    #[inline]
    pub fn slice_mut<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        let field = self.placement.layout.find::<T>(name)?;
        *self.written |= 1 << field;
        cast_mut(&mut self.bytes[self.placement.field_range(field, self.row..self.row + 1)])
    }

    /// Field `name` as bytes, whatever its type.
    pub(crate) fn bytes_mut(&mut self, name: &str) -> Result<&mut [u8]> {
        let field = self.placement.layout.fields.iter().position(|field| field.name == name);
        let field = field.ok_or_else(|| Error::invalid(format_args!("there is no field `{name}`")))?;
        *self.written |= 1 << field;
        Ok(&mut self.bytes[self.placement.field_range(field, self.row..self.row + 1)])
    }

    /// Field `name` with its shape, to be filled in place.
    pub fn view_mut<T: Element>(&mut self, name: &str) -> Result<ArrayViewMutD<'_, T>> {
        let layout = &self.placement.layout;
        let shape = layout.fields[layout.find::<T>(name)?].shape.as_slice();
        ArrayViewMutD::from_shape(shape, self.slice_mut(name)?).map_err(Error::invalid)
    }

    /// A seed for this sample's random augmentation. It depends only on the loader's seed, the
    /// epoch and the sample's position, so a retry or a resume draws the same numbers.
    pub fn seed(&self) -> u64 {
        (self.seed)()
    }
}
