//! Data with random access, and how a worker builds a batch from it.

use std::sync::Arc;

use super::feed::{Note, Request, attempt, name_of};
use super::sampler::Sampler;
use crate::error::{BoxError, Error, Result};
use crate::pool::{Output, Work};
use crate::shm::{decode, encode};
use crate::tensor::{Layout, Placement, Sample};

/// Samples that can be read in any order.
///
/// Workers are forked, so they share the data set's memory with the program without a copy.
/// Changes that `read` makes through interior mutability stay in that worker. They also share its
/// open files' positions: read those with `read_at`, or map them.
#[allow(clippy::len_without_is_empty)]
pub trait Dataset {
    /// The number of samples.
    fn len(&self) -> usize;

    /// The fields that every sample has.
    fn layout(&self) -> Layout;

    /// Writes sample `index` into its place in the batch.
    ///
    /// It may run again after a crash. For a reproducible run, take any randomness from
    /// [`Sample::seed`].
    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError>;

    /// A name for sample `index` in error messages, such as its file.
    fn describe(&self, _index: usize) -> Option<String> {
        None
    }

    /// A hash of the contents. A [`Trainer`](crate::Trainer) refuses to resume if it has changed.
    /// By default only the length and the layout are compared.
    fn fingerprint(&self) -> u64 {
        0
    }
}

macro_rules! forward_dataset {
    ($($pointer:ident)*) => {$(
        impl<D: Dataset + ?Sized> Dataset for $pointer<D> {
            fn len(&self) -> usize {
                (**self).len()
            }

            fn layout(&self) -> Layout {
                (**self).layout()
            }

            fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
                (**self).read(index, sample)
            }

            fn describe(&self, index: usize) -> Option<String> {
                (**self).describe(index)
            }

            fn fingerprint(&self) -> u64 {
                (**self).fingerprint()
            }
        }
    )*};
}

forward_dataset!(Box Arc);

/// Builds the batch that a request names.
pub(super) struct Gather<D> {
    dataset: D,
    sampler: Sampler,
    rank: u64,
    /// How many samples may be skipped.
    budget: usize,
    placement: Placement,
    indices: Vec<u64>,
}

impl<D: Dataset> Gather<D> {
    pub fn new(dataset: D, sampler: Sampler, rank: u64, budget: usize, placement: Placement) -> Self {
        Self { dataset, sampler, rank, budget, placement, indices: Vec::new() }
    }

    fn read(&self, index: u64, row: usize, seed: &dyn Fn() -> u64, bytes: &mut [u8]) -> Result<()> {
        let read = || {
            let mut written = 0;
            let mut sample = Sample::new(&self.placement, bytes, (row, index), seed, &mut written);
            self.dataset.read(index as usize, &mut sample)?;
            Ok(Sample::check_complete(&self.placement, written)?)
        };
        attempt(read).map_err(|problem| {
            Error::in_sample(
                index,
                format_args!("{} {problem}", name_of("sample", index, self.describe(index))),
            )
        })
    }
}

impl<D: Dataset> Work for Gather<D> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        begin: &mut dyn FnMut(u64) -> bool,
    ) -> Result<usize> {
        let Request { key, mut avoid } = decode(input)?;
        let (epoch, number) = (key / self.sampler.batches(), key % self.sampler.batches());
        self.sampler.fill(self.rank, epoch, number, &mut self.indices);
        let bytes = output.bytes_mut(self.placement.size())?;
        let mut made = Note { rows: 0, capacity: self.placement.capacity, failures: Vec::new() };

        'rows: for (&index, row) in self.indices.iter().zip(self.sampler.rows(number)) {
            let position = self.sampler.position(self.rank, row);
            let seed = || self.sampler.sample_seed(epoch, position);
            let (mut index, mut substitutes) = (index, None);
            loop {
                if !avoid.contains(&index) {
                    if !begin(index) {
                        return Ok(0);
                    }
                    match self.read(index, made.rows, &seed, bytes) {
                        Ok(()) => break,
                        Err(error) => made.failures.push(error),
                    }
                    avoid.push(index);
                    if made.failures.len() > self.budget {
                        break 'rows;
                    }
                }
                let next =
                    substitutes.get_or_insert_with(|| self.sampler.substitutes(epoch, position)).next();
                index = next.ok_or_else(|| {
                    let first = made.failures.first().map(|error| format!("; {error}")).unwrap_or_default();
                    Error::in_sample(index, format_args!("no sample of the data set can be read{first}"))
                })?;
            }
            made.rows += 1;
        }
        encode(&made, note)?;
        Ok(self.placement.size())
    }

    fn describe(&self, index: u64) -> Option<String> {
        self.dataset.describe(index as usize)
    }
}
