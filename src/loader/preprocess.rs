//! How a worker turns a stream's items into a batch.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batching::Batching;
use super::job::{BatchReport, Request, WorkerOptions, sample_error};
use super::setup::{BatchWorker, DataSummary};
use crate::dispatch::{Output, Work};
use crate::error::{BoxError, Result, attempt_read};
use crate::process::{Heartbeat, Stage};
use crate::shm::{decode, decode_prefix, encode};
use crate::tensor::{Layout, Placement, Sample};

/// Turns each item of a [`Stream`](crate::Stream) into any number of samples, in a worker.
pub trait Preprocess {
    /// What the stream yields. An item is serialised to reach a worker, and kept until its batch is done.
    type Item: Serialize + DeserializeOwned;

    /// The fields that every sample has.
    fn layout(&self) -> Layout;

    /// Adds `item`'s samples to the batch. The call may be repeated after a crash.
    fn process(&self, item: Self::Item, samples: &mut Emitter<'_>) -> Result<(), BoxError>;
}

/// Adds one item's samples to a batch, which grows as needed.
pub struct Emitter<'a> {
    output: &'a mut dyn Output,
    placement: &'a mut Placement,
    rows: usize,
    position: u64,
    seed: &'a dyn Fn() -> u64,
    /// The fields written of the last sample added.
    written: u64,
}

impl Emitter<'_> {
    /// Adds a sample, to be filled in place. Fails if memory is short, or if the previous sample
    /// was left incomplete.
    pub fn push(&mut self) -> Result<Sample<'_>> {
        Sample::check_complete(self.placement, self.written)?;
        if self.rows == self.placement.capacity {
            let larger = Placement::new(self.placement.layout.clone(), 2 * self.rows);
            larger.spread_from(self.placement, self.rows, self.output.bytes_mut(larger.size())?);
            *self.placement = larger;
        }
        let bytes = self.output.bytes_mut(self.placement.size())?;
        Placement::write_indices(bytes, self.rows, &[self.position]);
        self.rows += 1;
        Ok(Sample::new(self.placement, bytes, self.rows - 1, self.seed, &mut self.written))
    }

    /// A seed for this item's random choices. It depends only on the stream's seed and the item's
    /// position, and is also what [`Sample::seed`] returns.
    pub fn seed(&self) -> u64 {
        (self.seed)()
    }
}

/// Builds a batch from the items that follow a request.
pub(super) struct StreamWorker<P> {
    preprocess: P,
    batching: Batching,
    rank: u64,
    /// The placement with the largest capacity needed so far, so that later batches are not moved.
    placement: Placement,
}

impl<P: Preprocess + Send + 'static> BatchWorker for StreamWorker<P> {
    type Data = P;

    fn summarise(preprocess: &P, _: Option<u64>) -> Result<DataSummary> {
        Ok(DataSummary {
            layout: preprocess.layout(),
            len: None,
            content_digest: None,
            shards: None,
            open_share: None,
            cache_need: None,
        })
    }

    fn with_data(preprocess: P, WorkerOptions { batching, rank, capacity, .. }: WorkerOptions) -> Self {
        Self { placement: Placement::new(preprocess.layout(), capacity), preprocess, batching, rank }
    }
}

impl<P: Preprocess> Work for StreamWorker<P> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        Stage::Transform.time(|| self.build_batch(input, output, note, heartbeat))
    }
}

impl<P: Preprocess> StreamWorker<P> {
    fn build_batch(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let (Request { key, avoid, .. }, items) = decode_prefix(input)?;
        let (mut rows, mut failures) = (0, Vec::new());
        for (item, row) in decode::<Vec<P::Item>>(items)?.into_iter().zip(key * self.batching.batch_size..) {
            let position = self.batching.position(self.rank, row);
            if avoid.contains(&position) {
                continue;
            }
            if !heartbeat.begin(Some(position)) {
                return Ok(0);
            }
            let seed = &|| self.batching.sample_seed(0, position);
            let mut samples =
                Emitter { output, placement: &mut self.placement, rows, position, seed, written: !0 };
            let process = || {
                self.preprocess.process(item, &mut samples)?;
                Ok(Sample::check_complete(samples.placement, samples.written)?)
            };
            // A failed item's samples are dropped by not counting them.
            match attempt_read(process) {
                Ok(()) => rows = samples.rows,
                Err(failure) => failures.push(sample_error(position, &format!("item {position}"), failure)?),
            }
        }
        self.placement.pad(output.bytes_mut(self.placement.size())?, rows);
        encode(
            &BatchReport { rows, capacity: self.placement.capacity, failures, substitutes: Vec::new() },
            note,
        )?;
        Ok(self.placement.size())
    }
}
