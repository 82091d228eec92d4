//! Data with random access, and how a worker builds a batch from it.

use std::sync::Arc;

use super::batching::Batching;
use super::prefetch::{BatchReport, Request, blame, name_of};
use crate::dispatch::{Output, Work};
use crate::error::{BoxError, Error, ReadError, Result, attempt_read};
use crate::formats::blocks::{BlockOrder, Blocks, Mixing};
use crate::process::{Heartbeat, Stage, during};
use crate::shm::{decode, encode};
use crate::tensor::{Layout, Placement, Sample};

pub(super) const NOTHING_READABLE: &str = "no sample of the data set can be read";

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
    /// [`Sample::seed`]. Keep an [`io::Error`](std::io::Error) in the error or among its causes, and not
    /// only its text, so that a failure of the system is not [skipped](crate::OnError) as a bad sample.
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

    /// A number that identifies the contents and is quick to get. A [`LoaderState`](crate::LoaderState)
    /// stores it, and is refused if it has changed. Every `Source` has one. By default there is none.
    fn content_digest(&self) -> Option<u64> {
        None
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

            fn content_digest(&self) -> Option<u64> {
                (**self).content_digest()
            }

            fn blocks(&self) -> Option<Blocks> {
                (**self).blocks()
            }
        }
    )*};
}

forward_dataset!(Box Arc);

/// Builds the batch that a request names.
pub(super) struct DatasetWorker<D> {
    pub dataset: D,
    pub batching: Batching,
    rank: u64,
    /// How many samples may be skipped.
    budget: usize,
    placement: Placement,
    pub indices: Vec<u64>,
    /// What takes the place of the sampler's shuffle.
    blocks: Option<Blocks>,
    /// The order of those blocks that was used last.
    order: Option<(Mixing, BlockOrder)>,
}

impl<D: Dataset> DatasetWorker<D> {
    pub fn new(dataset: D, batching: Batching, rank: u64, budget: usize, placement: Placement) -> Self {
        let blocks = dataset.blocks().filter(|_| batching.shuffle);
        Self { dataset, batching, rank, budget, placement, indices: Vec::new(), blocks, order: None }
    }

    /// Sets `indices` to a batch's.
    pub fn choose(&mut self, epoch: u64, number: u64, mixing: Mixing) {
        let is_used = |blocks: &&Blocks| mixing == Mixing::Spread || blocks.has_local_order();
        let Some(blocks) = self.blocks.as_ref().filter(is_used) else {
            return self.batching.fill(self.rank, epoch, number, &mut self.indices);
        };
        self.order.take_if(|(used, order)| (order.epoch, *used) != (epoch, mixing));
        let (_, order) =
            self.order.get_or_insert_with(|| (mixing, blocks.order(self.batching.seed, epoch, mixing)));
        Batching { shuffle: false, ..self.batching }.fill(self.rank, epoch, number, &mut self.indices);
        self.indices.iter_mut().for_each(|index| *index = order.get(*index));
    }

    /// Reads `indices` into `bytes`, as the rank's samples from `first_row` on.
    pub fn fill(
        &self,
        bytes: &mut [u8],
        (epoch, first_row): (u64, u64),
        avoid: Vec<u64>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<BatchReport> {
        Placement::write_indices(bytes, 0, &self.indices);
        let batch = UnfinishedBatch {
            bytes,
            heartbeat,
            epoch,
            first_row,
            avoid,
            failures: Vec::new(),
            substitutes: Vec::new(),
        };
        during(Stage::Reading, || self.complete(batch))
    }

    fn complete(&self, mut batch: UnfinishedBatch<'_>) -> Result<BatchReport> {
        // A sample's `place` among the indices is its row, until one before it has been left out.
        let (heartbeat, mut row) = (batch.heartbeat, 0);
        for (place, &index) in self.indices.iter().enumerate() {
            if batch.avoid.is_empty() || !batch.avoid.contains(&index) {
                if !heartbeat.begin(Some(index)) {
                    break;
                }
                let Err(failure) = self.read(index, (place, row), &mut batch) else {
                    row += 1;
                    continue;
                };
                self.record(index, failure, &mut batch)?;
            }
            if batch.failures.len() > self.budget {
                break;
            }
            if !self.batching.shuffle {
                Placement::write_indices(batch.bytes, row, &self.indices[place + 1..]);
            } else if self.substitute(index, row, &mut batch)? {
                row += 1;
            } else {
                break;
            }
        }
        self.placement.pad(batch.bytes, row);
        let UnfinishedBatch { failures, substitutes, .. } = batch;
        Ok(BatchReport { rows: row, capacity: self.placement.capacity, failures, substitutes })
    }

    /// Reads sample `index` into `row`, with the seed of `place` in the batch.
    #[inline(always)]
    fn read(
        &self,
        index: u64,
        (place, row): (usize, usize),
        batch: &mut UnfinishedBatch<'_>,
    ) -> Result<(), ReadError> {
        let (epoch, first_row) = (batch.epoch, batch.first_row);
        let seed =
            || self.batching.sample_seed(epoch, self.batching.position(self.rank, first_row + place as u64));
        attempt_read(|| {
            let mut written = 0;
            let mut sample = Sample::new(&self.placement, batch.bytes, row, &seed, &mut written);
            self.dataset.read(index as usize, &mut sample)?;
            Ok(Sample::check_complete(&self.placement, written)?)
        })
    }

    /// Notes that sample `index` is bad, or fails if the system is to blame.
    #[cold]
    fn record(&self, index: u64, failure: ReadError, batch: &mut UnfinishedBatch<'_>) -> Result<()> {
        batch.failures.push(blame(index, &name_of("sample", index, self.describe(Some(index))), failure)?);
        batch.avoid.push(index);
        Ok(())
    }

    /// Fills `row` with the first readable substitute for sample `bad`. Returns false if the batch is not
    /// worth finishing.
    #[cold]
    fn substitute(&self, bad: u64, row: usize, batch: &mut UnfinishedBatch<'_>) -> Result<bool> {
        let position = self.batching.position(self.rank, batch.first_row + row as u64);
        for index in self.batching.substitutes(batch.epoch, position) {
            if batch.avoid.contains(&index) {
                continue;
            }
            if !batch.heartbeat.begin(Some(index)) {
                return Ok(false);
            }
            Placement::write_indices(batch.bytes, row, &[index]);
            let Err(failure) = self.read(index, (row, row), batch) else {
                batch.substitutes.push(row);
                return Ok(true);
            };
            self.record(index, failure, batch)?;
            if batch.failures.len() > self.budget {
                return Ok(false);
            }
        }
        let first = batch.failures.first().map(|error| format!("; {error}")).unwrap_or_default();
        Err(Error::in_sample(bad, format_args!("{NOTHING_READABLE}{first}")))
    }
}

/// A batch that is being built.
struct UnfinishedBatch<'a> {
    bytes: &'a mut [u8],
    heartbeat: Heartbeat<'a>,
    epoch: u64,
    /// The rank's own number for the batch's first sample.
    first_row: u64,
    avoid: Vec<u64>,
    failures: Vec<Error>,
    /// The rows that hold a substitute.
    substitutes: Vec<usize>,
}

impl<D: Dataset> Work for DatasetWorker<D> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let Request { key, avoid, mixing } = decode(input)?;
        let (epoch, number) = (key / self.batching.batches(), key % self.batching.batches());
        self.choose(epoch, number, mixing);
        let (bytes, first_row) = (output.bytes_mut(self.placement.size())?, self.batching.rows(number).start);
        encode(&self.fill(bytes, (epoch, first_row), avoid, heartbeat)?, note)?;
        Ok(self.placement.size())
    }

    fn describe(&self, index: Option<u64>) -> Option<String> {
        self.dataset.describe(index? as usize)
    }
}
