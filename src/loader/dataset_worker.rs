//! How a worker builds a batch from a data set.

use std::sync::Arc;

use super::Dataset;
use super::batching::Batching;
use super::job::{BatchReport, Refill, Request, WorkerOptions, name_of, sample_error};
use super::policy::substitute_places;
use super::setup::{BatchWorker, DataSummary};
use super::shard_shuffle::ShardShuffle;
use super::shuffle::Shuffle;
use crate::dispatch::{Output, Work};
use crate::error::{Error, ReadError, Result, attempt_read};
use crate::formats::Mixing;
use crate::process::{Heartbeat, Stage};
use crate::shm::{decode, encode};
use crate::tensor::{Placement, Sample};

pub(super) const NOTHING_READABLE: &str = "no sample of the data set can be read";

/// Builds the batch that a request names.
pub(super) struct DatasetWorker<D> {
    pub dataset: D,
    pub batching: Batching,
    rank: u64,
    /// How many samples may be skipped.
    budget: usize,
    /// How many batches ahead files are fetched, if any are read through the cache.
    lead: Option<u64>,
    placement: Placement,
    /// The samples of the batch that `fill` builds.
    pub indices: Vec<u64>,
    refill: Refill,
    /// How the samples are shuffled, if they are.
    shuffle: Option<Shuffle>,
}

/// A batch that is being built.
struct UnfinishedBatch<'a> {
    bytes: &'a mut [u8],
    heartbeat: Heartbeat<'a>,
    epoch: u64,
    /// The rank's own number for the batch's first sample.
    first_row: u64,
    /// The samples that are known to be bad.
    avoid: Vec<u64>,
    failures: Vec<Error>,
    /// The rows that hold a substitute.
    substitutes: Vec<usize>,
}

/// How the search for a substitute ended.
#[derive(PartialEq)]
enum Substitution {
    Found,
    NoneReadable,
    /// The batch is not worth finishing: it is over the skip budget, or no longer wanted.
    Abandoned,
}

impl<D: Dataset> DatasetWorker<D> {
    pub fn new(dataset: D, options: WorkerOptions) -> Self {
        let WorkerOptions { lead, batching, rank, budget, capacity, shards } = options;
        // The loader has refused a data set that has no sharding.
        let shards = shards.and_then(|count| Some(ShardShuffle::new(dataset.sharding(count).ok()??, count)));
        let shuffle = match shards {
            Some(shards) => Some(Shuffle::Shards(Arc::new(shards))),
            None => batching.shuffle.then(|| Shuffle::of(&dataset)),
        };
        Self {
            batching,
            rank,
            budget,
            lead: dataset.cache_need().map(|_| lead),
            placement: Placement::new(dataset.layout(), capacity),
            indices: Vec::new(),
            refill: if batching.shuffle { Refill::FromDataset } else { Refill::Never },
            shuffle,
            dataset,
        }
    }

    /// Sets `indices` to those of batch `number`.
    pub fn choose(&mut self, epoch: u64, number: u64, mixing: Mixing) {
        self.indices.clear();
        self.indices.extend(self.batching.positions(self.rank, number));
        if let Some(shuffle) = &self.shuffle {
            shuffle.apply_with(mixing, self.batching.seed, epoch, &mut self.indices);
        }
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
        if self.lead.is_some() {
            self.fetch_ahead();
        }
        let (failures, substitutes) = (Vec::new(), Vec::new());
        let batch = UnfinishedBatch { bytes, heartbeat, epoch, first_row, avoid, failures, substitutes };
        Stage::Reading.time(|| self.complete(batch))
    }

    fn fetch_ahead(&self) {
        let indices = Vec::from_iter(self.indices.iter().map(|&index| index as usize));
        self.dataset.fetch_ahead(&indices, 2 * self.lead.unwrap_or(0) as usize);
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
            match self.substitute((place, row), &mut batch)? {
                Substitution::Found => row += 1,
                Substitution::NoneReadable => {
                    Placement::write_indices(batch.bytes, row, &self.indices[place + 1..]);
                }
                Substitution::Abandoned => break,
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
        let name = name_of("sample", index, self.describe(Some(index)));
        batch.failures.push(sample_error(index, &name, failure)?);
        batch.avoid.push(index);
        Ok(())
    }

    /// Fills `row` with a substitute for the bad sample at `place`, if the order allows one.
    #[cold]
    fn substitute(
        &self,
        (place, row): (usize, usize),
        batch: &mut UnfinishedBatch<'_>,
    ) -> Result<Substitution> {
        match self.refill {
            Refill::Never => Ok(Substitution::NoneReadable),
            Refill::FromBatch { spare } => {
                let others = substitute_places(place, self.indices.len()).map(|other| self.indices[other]);
                self.read_first_good(others.chain(spare), (place, row), batch)
            }
            Refill::FromDataset => {
                let position = self.batching.position(self.rank, batch.first_row + place as u64);
                let candidates = self.batching.substitutes(batch.epoch, position);
                let outcome = self.read_first_good(candidates, (place, row), batch)?;
                if outcome != Substitution::NoneReadable {
                    return Ok(outcome);
                }
                let first = batch.failures.first().map(|error| format!("; {error}")).unwrap_or_default();
                Err(Error::in_sample(self.indices[place], format_args!("{NOTHING_READABLE}{first}")))
            }
        }
    }

    fn read_first_good(
        &self,
        candidates: impl Iterator<Item = u64>,
        (place, row): (usize, usize),
        batch: &mut UnfinishedBatch<'_>,
    ) -> Result<Substitution> {
        for index in candidates {
            if batch.avoid.contains(&index) {
                continue;
            }
            if !batch.heartbeat.begin(Some(index)) {
                return Ok(Substitution::Abandoned);
            }
            Placement::write_indices(batch.bytes, row, &[index]);
            let Err(failure) = self.read(index, (place, row), batch) else {
                batch.substitutes.push(row);
                return Ok(Substitution::Found);
            };
            self.record(index, failure, batch)?;
            if batch.failures.len() > self.budget {
                return Ok(Substitution::Abandoned);
            }
        }
        Ok(Substitution::NoneReadable)
    }
}

impl<D: Dataset + Send + 'static> BatchWorker for DatasetWorker<D> {
    type Data = D;

    fn summarise(dataset: &D, shards: Option<u64>) -> Result<DataSummary> {
        DataSummary::of(dataset, shards)
    }

    fn with_data(dataset: D, options: WorkerOptions) -> Self {
        Self::new(dataset, options)
    }
}

impl<D: Dataset> Work for DatasetWorker<D> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let Request { key, avoid, mixing, sampled } = decode(input)?;
        let (epoch, number) = (key / self.batching.batches(), key % self.batching.batches());
        match sampled {
            Some(sampled) => (self.indices, self.refill) = (sampled.indices, sampled.refill),
            None => {
                if let Some(lead) =
                    self.lead.filter(|&lead| lead > 0 && number + lead < self.batching.batches())
                {
                    // This batch's files come first, in case nobody has asked for them.
                    for number in [number, number + lead] {
                        self.choose(epoch, number, mixing);
                        self.fetch_ahead();
                    }
                }
                self.choose(epoch, number, mixing);
            }
        }
        let (bytes, first_row) = (output.bytes_mut(self.placement.size())?, self.batching.rows(number).start);
        encode(&self.fill(bytes, (epoch, first_row), avoid, heartbeat)?, note)?;
        Ok(self.placement.size())
    }

    fn describe(&self, index: Option<u64>) -> Option<String> {
        self.dataset.describe(index? as usize)
    }
}
