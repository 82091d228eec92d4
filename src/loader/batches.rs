//! Batches from a data set, epoch after epoch.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::dataset_worker::{DatasetWorker, NOTHING_READABLE};
use super::prefetch::PrefetchQueue;
use super::setup::DataSummary;
use super::{Dataset, LoaderBuilder, LoaderState};
use crate::dispatch::{GroupSpec, NestedGroup};
use crate::error::{BoxError, Error, Result};
use crate::process::ProcessHandle;
use crate::tensor::Batch;

/// Builds batches of a [`Dataset`] ahead of time, in worker processes.
///
/// A worker that dies is replaced and its batch is built again, so the stream of batches does not
/// change. Dropping the loader ends its processes.
///
/// ```
/// use ringfeed::{BoxError, Dataset, Layout, Loader, Sample};
///
/// struct Squares;
///
/// impl Dataset for Squares {
///     fn len(&self) -> usize {
///         1000
///     }
///
///     fn layout(&self) -> Layout {
///         Layout::new().field::<f32>("square", &[])
///     }
///
///     fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
///         Ok(sample.set("square", &[(index * index) as f32])?)
///     }
/// }
///
/// let mut loader = Loader::builder().batch_size(100).shuffle(true).workers(2).open(Squares)?;
/// for batch in loader.epoch() {
///     assert_eq!(batch?.view::<f32>("square")?.shape(), [100]);
/// }
/// # Ok::<(), ringfeed::Error>(())
/// ```
pub struct Loader {
    queue: PrefetchQueue,
}

impl LoaderBuilder {
    /// Forks the workers, which inherit `dataset`.
    ///
    /// Forking is safe only while the program has one thread, so this fails otherwise, unless
    /// there are no workers. [`open_with`](Self::open_with) has no such limit.
    pub fn open<D: Dataset + Send + 'static>(&self, dataset: D) -> Result<Loader> {
        Ok(Loader { queue: self.fork::<DatasetWorker<D>>(dataset)? })
    }

    /// Starts a loader in a program with threads: rayon, tokio or the test harness.
    ///
    /// The supervisor is a fresh start of this executable that never reaches `main`. It calls
    /// `make(argument)` once and forks the workers from the result. `make` is also called here, to
    /// learn the length and the layout, and must give the same data set both times.
    pub fn open_with<A, D>(&self, make: fn(A) -> Result<D, BoxError>, argument: A) -> Result<Loader>
    where
        A: Serialize + DeserializeOwned,
        D: Dataset + Send + 'static,
    {
        Ok(Loader { queue: self.reexec::<A, DatasetWorker<D>>(make, argument)? })
    }

    /// Checks the options, and returns the state that a loader of `dataset` would start in and its
    /// batches an epoch.
    pub(crate) fn plan(&self, dataset: &dyn Dataset) -> Result<(LoaderState, u64)> {
        let setup = self.setup(DataSummary::of(dataset, self.shards)?)?;
        self.check_memory(&setup)?;
        Ok((setup.state, setup.batches))
    }

    /// Runs a prefetcher under a supervisor that has other workers too.
    pub(crate) fn serve(
        &self,
        dataset: impl Dataset + Send + 'static,
        group: &NestedGroup,
        process: &ProcessHandle,
    ) -> Result<()> {
        let options = self.setup(DataSummary::of(&dataset, self.shards)?)?.worker_options;
        group.serve(process, &mut DatasetWorker::new(dataset, options))
    }

    /// Opens a loader in the worker `process`, fed by prefetchers that run [`serve`](Self::serve).
    pub(crate) fn attach(
        &self,
        dataset: impl Dataset + Send + 'static,
        group: &NestedGroup,
        process: &ProcessHandle,
    ) -> Result<Loader> {
        let setup = self.setup(DataSummary::of(&dataset, self.shards)?)?;
        let join = |spec: GroupSpec| Ok(group.join(process, spec.slot_size));
        Ok(Loader { queue: self.start::<DatasetWorker<_>>(setup, dataset, join, |_, _| Ok(()))? })
    }
}

impl Loader {
    /// The default options.
    pub fn builder() -> LoaderBuilder {
        LoaderBuilder::default()
    }

    /// The remaining batches of the current epoch. After its last batch the next epoch is current,
    /// and its first batches are already being built.
    pub fn epoch(&mut self) -> Epoch<'_> {
        Epoch { number: Some(self.queue.state.epoch), loader: self }
    }

    /// Moves to the start of `epoch`, for example after leaving one early.
    pub fn set_epoch(&mut self, epoch: u64) -> Result<()> {
        self.queue.seek(epoch)
    }

    /// The number of batches in a whole epoch, for this rank. A loader gives fewer if it
    /// [skips](crate::OnError::Skip) all samples of a batch.
    pub fn batches_per_epoch(&self) -> u64 {
        self.queue.batches
    }

    /// The place after the last batch delivered.
    pub fn state(&self) -> LoaderState {
        self.queue.state.clone()
    }

    /// How many workers have been replaced.
    pub fn restarts(&self) -> u64 {
        self.queue.restarts()
    }

    /// The next batch. The outer error stops all batches, and the inner one takes the place of a batch.
    fn next(&mut self) -> Result<Result<Batch>> {
        let batch = self.queue.next(&mut |_, _| Ok(true))?;
        let batch = batch.ok_or_else(|| Error::invalid("the loader has no more epochs"))?;
        if batch.as_ref().is_ok_and(Batch::is_empty) && Some(self.queue.state.skipped.len()) == self.queue.len
        {
            return Ok(Err(Error::in_sample(0, NOTHING_READABLE)));
        }
        Ok(batch)
    }

    /// The next batch of a shuffled loader, of this epoch or the next.
    pub(crate) fn next_batch(&mut self) -> Result<Batch> {
        self.next()?
    }

    /// The rows of the last batch in which another sample stands in for a bad one.
    pub(crate) fn substitutes(&self) -> &[usize] {
        &self.queue.substitutes
    }
}

impl std::fmt::Debug for Loader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loader").field("state", &self.queue.state).finish_non_exhaustive()
    }
}

/// The batches of one epoch.
///
/// A sample's error takes the place of its batch, and the others follow. After an error that
/// stops all batches, such as the supervisor's death, the iterator ends and the loader's state is
/// that before the error.
#[derive(Debug)]
pub struct Epoch<'a> {
    loader: &'a mut Loader,
    /// The epoch's number, or `None` after an error that stops all batches.
    number: Option<u64>,
}

impl Iterator for Epoch<'_> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        while self.number? == self.loader.queue.state.epoch {
            match self.loader.next() {
                // A rank with fewer batches than the others would leave them waiting for ever.
                Ok(Ok(batch)) if batch.is_empty() && self.loader.queue.state.batching.world_size == 1 => {}
                Ok(batch) => return Some(batch),
                Err(error) => {
                    self.number = None;
                    return Some(Err(error));
                }
            }
        }
        None
    }

    /// The upper bound is the number of batches left. Fewer come only after an error that stops all batches, or
    /// if all samples of a batch are skipped.
    fn size_hint(&self) -> (usize, Option<usize>) {
        let PrefetchQueue { state, batches, .. } = &self.loader.queue;
        let left = if self.number == Some(state.epoch) { batches - state.delivered() } else { 0 };
        (0, Some(left as usize))
    }
}
