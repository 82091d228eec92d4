//! Data with random access, and how a worker builds a batch from it.

use std::sync::Arc;

use super::blocks::{BlockOrder, Blocks};
use super::feed::{Note, Request, name_of};
use super::sampler::Sampler;
use crate::error::{BoxError, Error, Result, attempt};
use crate::pool::{Output, Work};
use crate::process::{Beacon, Stage, during};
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

    /// How to shuffle it, if reading it in any order would be slow. Only `Source` has such an answer.
    #[doc(hidden)]
    fn blocks(&self) -> Option<Blocks> {
        None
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

            fn blocks(&self) -> Option<Blocks> {
                (**self).blocks()
            }
        }
    )*};
}

forward_dataset!(Box Arc);

/// Builds the batch that a request names.
pub(super) struct Gather<D> {
    pub dataset: D,
    pub sampler: Sampler,
    rank: u64,
    /// How many samples may be skipped.
    budget: usize,
    placement: Placement,
    pub indices: Vec<u64>,
    /// What takes the place of the sampler's shuffle, and the latest epoch's order.
    blocks: Option<(Blocks, BlockOrder)>,
}

impl<D: Dataset> Gather<D> {
    pub fn new(dataset: D, sampler: Sampler, rank: u64, budget: usize, placement: Placement) -> Self {
        let blocks = dataset.blocks().filter(|_| sampler.shuffle);
        let blocks = blocks.map(|blocks| (blocks.clone(), blocks.order(sampler.seed, 0)));
        Self { dataset, sampler, rank, budget, placement, indices: Vec::new(), blocks }
    }

    /// Sets `indices` to a batch's.
    pub fn choose(&mut self, epoch: u64, number: u64) {
        let Some((blocks, order)) = &mut self.blocks else {
            return self.sampler.fill(self.rank, epoch, number, &mut self.indices);
        };
        if order.epoch != epoch {
            *order = blocks.order(self.sampler.seed, epoch);
        }
        Sampler { shuffle: false, ..self.sampler }.fill(self.rank, epoch, number, &mut self.indices);
        self.indices.iter_mut().for_each(|index| *index = order.get(*index));
    }

    /// Reads `indices` into `bytes`, as the rank's samples from `first_row` on. Returns their failures.
    pub fn fill(
        &self,
        bytes: &mut [u8],
        (epoch, first_row): (u64, u64),
        avoid: Vec<u64>,
        beacon: Beacon<'_>,
    ) -> Result<Vec<Error>> {
        Placement::write_indices(bytes, 0, &self.indices);
        during(Stage::Reading, || {
            self.complete(Draft { bytes, beacon, epoch, first_row, avoid, failures: Vec::new() })
        })
    }

    fn complete(&self, mut draft: Draft<'_>) -> Result<Vec<Error>> {
        let beacon = draft.beacon;
        for (row, &index) in self.indices.iter().enumerate() {
            let problem = if !draft.avoid.is_empty() && draft.avoid.contains(&index) {
                None
            } else if !beacon.begin(Some(index)) {
                break;
            } else if let Err(problem) = self.read(index, row, &mut draft) {
                Some(problem)
            } else {
                continue;
            };
            if !self.substitute(index, problem, row, &mut draft)? {
                break;
            }
        }
        Ok(draft.failures)
    }

    /// Reads sample `index` into `row`, and words a failure to follow the sample's name.
    #[inline(always)]
    fn read(&self, index: u64, row: usize, draft: &mut Draft<'_>) -> Result<(), String> {
        let (epoch, first_row) = (draft.epoch, draft.first_row);
        let seed =
            || self.sampler.sample_seed(epoch, self.sampler.position(self.rank, first_row + row as u64));
        attempt(|| {
            let mut written = 0;
            let mut sample = Sample::new(&self.placement, draft.bytes, row, &seed, &mut written);
            self.dataset.read(index as usize, &mut sample)?;
            Ok(Sample::check_complete(&self.placement, written)?)
        })
    }

    /// Fills `row` with the first readable substitute for sample `index`, which has `problem` or
    /// is to be avoided. Returns false if the batch is not worth finishing.
    #[cold]
    fn substitute(
        &self,
        mut index: u64,
        mut problem: Option<String>,
        row: usize,
        draft: &mut Draft<'_>,
    ) -> Result<bool> {
        let position = self.sampler.position(self.rank, draft.first_row + row as u64);
        let mut substitutes = self.sampler.substitutes(draft.epoch, position);
        loop {
            if let Some(problem) = problem {
                let name = name_of("sample", index, self.describe(Some(index)));
                draft.failures.push(Error::in_sample(index, format_args!("{name} {problem}")));
                draft.avoid.push(index);
            }
            if draft.failures.len() > self.budget {
                return Ok(false);
            }
            index = substitutes.find(|other| !draft.avoid.contains(other)).ok_or_else(|| {
                let first = draft.failures.first().map(|error| format!("; {error}")).unwrap_or_default();
                Error::in_sample(index, format_args!("no sample of the data set can be read{first}"))
            })?;
            if !draft.beacon.begin(Some(index)) {
                return Ok(false);
            }
            Placement::write_indices(draft.bytes, row, &[index]);
            problem = self.read(index, row, draft).err();
            if problem.is_none() {
                return Ok(true);
            }
        }
    }
}

/// A batch that is being built.
struct Draft<'a> {
    bytes: &'a mut [u8],
    beacon: Beacon<'a>,
    epoch: u64,
    /// The rank's own number for the batch's first sample.
    first_row: u64,
    avoid: Vec<u64>,
    failures: Vec<Error>,
}

impl<D: Dataset> Work for Gather<D> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        beacon: Beacon<'_>,
    ) -> Result<usize> {
        let Request { key, avoid } = decode(input)?;
        let (epoch, number) = (key / self.sampler.batches(), key % self.sampler.batches());
        self.choose(epoch, number);
        let (bytes, first_row) = (output.bytes_mut(self.placement.size())?, self.sampler.rows(number).start);
        let failures = self.fill(bytes, (epoch, first_row), avoid, beacon)?;
        encode(&Note { rows: self.indices.len(), capacity: self.placement.capacity, failures }, note)?;
        Ok(self.placement.size())
    }

    fn describe(&self, index: Option<u64>) -> Option<String> {
        self.dataset.describe(index? as usize)
    }
}
