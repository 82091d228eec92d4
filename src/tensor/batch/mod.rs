//! A delivered batch.

mod field_view;
mod select;

use std::ops::Range;
use std::sync::Arc;

use ndarray::{ArrayViewD, ArrayViewMutD};

pub use self::field_view::FieldView;
use super::dtype::{cast, cast_mut};
use super::layout::not_padded;
use super::{Element, Layout, Placement};
use crate::error::{Error, Result};
use crate::shm::Lease;

/// The epoch that a batch belongs to, and its number there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub epoch: u64,
    pub number: u64,
}

/// Samples stacked along a new first axis, in the memory where a worker built them.
///
/// A batch is its holder's: it is writable, never changes by itself, can move to another thread,
/// and outlives its loader. Dropping it hands the memory back for reuse.
pub struct Batch {
    bytes: Lease,
    placement: Arc<Placement>,
    rows: usize,
    origin: Origin,
}

impl Batch {
    pub(crate) fn new(bytes: Lease, placement: Arc<Placement>, rows: usize, origin: Origin) -> Self {
        Self { bytes, placement, rows, origin }
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.rows
    }

    /// Whether there are no samples. Only a loader that is one of several ranks delivers such a batch, when
    /// it has skipped them all.
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// The epoch that the batch belongs to, from 0. Always 0 for a stream.
    pub fn epoch(&self) -> u64 {
        self.origin.epoch
    }

    /// The batch's place in its epoch or stream, from 0.
    pub fn number(&self) -> u64 {
        self.origin.number
    }

    /// Each row's index in the data set, or the position of the stream item that gave it.
    pub fn indices(&self) -> &[u64] {
        bytemuck::cast_slice(&self.bytes[Placement::index_range(0..self.rows)])
    }

    /// The fields of each sample.
    pub fn layout(&self) -> &Layout {
        &self.placement.layout
    }

    /// Field `name` of all samples, in row-major order. Fails if it does not hold `T`.
    pub fn slice<T: Element>(&self, name: &str) -> Result<&[T]> {
        cast(&self.bytes[self.range(self.layout().find::<T>(name)?)])
    }

    /// Field `name` of all samples, in row-major order, to be changed in place. Fails if it does not hold `T`.
    pub fn slice_mut<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        let range = self.range(self.layout().find::<T>(name)?);
        cast_mut(&mut self.bytes[range])
    }

    /// Field `name` as an array of shape `[len, ...]`. Fails if it does not hold `T`.
    pub fn view<T: Element>(&self, name: &str) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.field(name)?.shape(), self.slice(name)?).map_err(Error::invalid)
    }

    /// Field `name` as an array of shape `[len, ...]`, to be changed in place. Fails if it does not hold `T`.
    pub fn view_mut<T: Element>(&mut self, name: &str) -> Result<ArrayViewMutD<'_, T>> {
        ArrayViewMutD::from_shape(self.field(name)?.shape(), self.slice_mut(name)?).map_err(Error::invalid)
    }

    /// Each sample's length before padding. Fails unless `name` is a [padded field](Layout::padded_field).
    pub fn lengths(&self, name: &str) -> Result<&[usize]> {
        self.field(name)?.lengths().ok_or_else(|| not_padded(name))
    }

    /// Field `name`, whatever its type.
    pub fn field(&self, name: &str) -> Result<FieldView<'_>> {
        Ok(FieldView { batch: self, field: self.layout().position(name)? })
    }

    /// All fields, in the layout's order.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = FieldView<'_>> {
        (0..self.layout().fields.len()).map(|field| FieldView { batch: self, field })
    }

    fn range(&self, field: usize) -> Range<usize> {
        self.placement.field_range(&self.bytes, field, self.rows)
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch")
            .field("epoch", &self.epoch())
            .field("number", &self.number())
            .field("len", &self.rows)
            .field("layout", self.layout())
            .finish()
    }
}
