//! The options of loaders and streams, and the starting of their workers.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::batching::Batching;
use super::prefetch::{PrefetchQueue, Setup};
use super::state::Checks;
use super::{Dataset, LoaderState};
use crate::dispatch::{GroupSpec, Work, WorkerBody, WorkerGroup, WorkerQueues};
use crate::error::{BoxError, Error, ReadError, Result, with_causes};
use crate::process::{Call, OWNER, ProcessIndex, Role, cores};
use crate::shm::check_memory;
use crate::tensor::{Layout, Placement};

const MAX_PREFETCH: usize = 64;
/// Room in a slot for the worker's note.
const NOTE_BYTES: usize = 256;

/// The order in which batches arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Delivery {
    /// Batch `k` of an epoch depends only on the seed, the epoch and `k`.
    #[default]
    Ordered,
    /// The same batches, each exactly once an epoch, but as they become ready.
    FirstReady,
}

/// What happens when a sample returns an error, panics, or keeps crashing its worker.
///
/// A failure of the system is no sample's fault, and ends the epoch under either policy. That is a lack
/// of memory, or an [`io::Error`](std::io::Error) among the causes that does not say that a file is missing
/// or damaged: `EMFILE`, `EIO`, `ESTALE`, `EACCES` and so on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum OnError {
    /// The error, with the sample's index, takes the place of its batch.
    #[default]
    Fail,
    /// Warn and go on, for up to this many different samples. Without a shuffle, the batch is
    /// shorter. With one, it is kept full by a substitute that depends only on the seed, the epoch and
    /// the position.
    ///
    /// A batch with no good sample is left out. Only a loader that is one of several ranks delivers it,
    /// with no rows, so that all ranks still get equally many batches.
    Skip(usize),
}

/// Options for a [`Loader`](crate::Loader) or a [`Stream`](crate::Stream).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct LoaderBuilder {
    /// Its `len` is filled in on opening.
    #[serde(rename = "sampler")]
    batching: Batching,
    pub(super) rank: u64,
    workers: usize,
    prefetch: usize,
    pub(super) delivery: Delivery,
    on_error: OnError,
    deadline: Option<Duration>,
    state: Option<LoaderState>,
}

impl Default for LoaderBuilder {
    fn default() -> Self {
        Self {
            batching: Batching {
                len: 0,
                batch_size: 1,
                shuffle: false,
                drop_last: false,
                seed: 0,
                world_size: 1,
            },
            rank: 0,
            workers: (cores() - 1).clamp(1, 8),
            prefetch: 3,
            delivery: Delivery::default(),
            on_error: OnError::default(),
            deadline: None,
            state: None,
        }
    }
}

impl LoaderBuilder {
    /// The samples in a batch or, for a stream, the items whose samples make one. Default: 1.
    pub fn batch_size(mut self, size: usize) -> Self {
        self.batching.batch_size = size as u64;
        self
    }

    /// Visits a data set in a new random order each epoch. Default: in index order.
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.batching.shuffle = shuffle;
        self
    }

    /// Decides the shuffle, the substitutes and [`Sample::seed`](crate::Sample::seed). Default: 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.batching.seed = seed;
        self
    }

    /// Leaves out a last batch that would be short. Default: keep it.
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.batching.drop_last = drop_last;
        self
    }

    /// Takes every `world_size`th sample, from the `rank`th on. Give all ranks the same seed.
    ///
    /// All ranks get equally many samples of a data set: up to `world_size - 1` are repeated or,
    /// with `drop_last`, left out. A stream is split without either.
    pub fn shard(mut self, rank: usize, world_size: usize) -> Self {
        (self.rank, self.batching.world_size) = (rank as u64, world_size as u64);
        self
    }

    /// The worker processes, up to 4,096. With 0, batches are built in the calling thread, where a
    /// debugger can follow. Default: one less than the cores, between 1 and 8.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// The batches that each worker may be ahead by, from 1 to 64. Default: 3.
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.prefetch = batches;
        self
    }

    /// Default: [`Delivery::Ordered`].
    pub fn delivery(mut self, delivery: Delivery) -> Self {
        self.delivery = delivery;
        self
    }

    /// Default: [`OnError::Fail`].
    pub fn on_error(mut self, policy: OnError) -> Self {
        self.on_error = policy;
        self
    }

    /// Kills and replaces a worker that spends longer than this on one sample, which counts as a
    /// crash. Default: no deadline, and a warning after 30 s.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.deadline = Some(limit);
        self
    }

    /// Continues from `state` without reading what lies before it. The options that decide the
    /// batches' contents must be as they were; the number of workers need not be. So must the data:
    /// a data set's [`content_digest`](Dataset::content_digest) is compared, and so are the items of the
    /// first and the last batch that a stream delivered.
    pub fn resume(mut self, state: LoaderState) -> Self {
        self.state = Some(state);
        self
    }

    /// Like [`resume`](Self::resume), but does not compare the data. If that has changed, or is a
    /// stream that cannot be repeated, samples may be repeated or left out.
    pub fn resume_unchecked(self, mut state: LoaderState) -> Self {
        state.checks = Checks { rank: state.checks.rank, ..Checks::default() };
        self.resume(state)
    }

    pub(crate) fn skip_budget(&self) -> usize {
        match self.on_error {
            OnError::Fail => 0,
            OnError::Skip(budget) => budget,
        }
    }

    fn window(&self) -> usize {
        self.workers.saturating_mul(self.prefetch).max(1)
    }

    /// Checks the options against a data set, or against a stream if there is none.
    pub(super) fn setup(&self, layout: Layout, dataset: Option<&dyn Dataset>) -> Result<Setup> {
        let len = dataset.map(Dataset::len);
        let batching = Batching { len: len.unwrap_or(0) as u64, ..self.batching };
        let Batching { batch_size, world_size, .. } = batching;
        let require = |holds: bool, problem: &dyn std::fmt::Display| {
            holds.then_some(()).ok_or_else(|| Error::invalid(problem))
        };
        require(batch_size > 0, &"the batch size must be at least 1")?;
        require(
            self.rank < world_size,
            &format_args!("rank {} is not below the world size {world_size}", self.rank),
        )?;
        self.group("").check()?;
        require(
            (1..=MAX_PREFETCH).contains(&self.prefetch),
            &format_args!("prefetch must be 1 to {MAX_PREFETCH}"),
        )?;
        let (batches, capacity, noun) = match len {
            Some(len) => {
                require(len > 0, &"the data set is empty")?;
                let problem =
                    format_args!("{len} samples give no full batch of {batch_size}; turn drop_last off");
                require(batching.batches() > 0, &problem)?;
                (batching.batches(), batching.rows(0).end as usize, "sample")
            }
            None => {
                require(!batching.shuffle, &"a stream cannot be shuffled; shuffle its source instead")?;
                (u64::MAX, batch_size as usize, "item")
            }
        };
        layout.validate(capacity)?;
        let placement = Placement::new(layout, capacity);
        let mut state = self.state.clone().unwrap_or_else(|| LoaderState::new(batching));
        state.check(&batching, batches)?;
        state.adopt(dataset.and_then(Dataset::content_digest), self.rank, self.delivery)?;
        // A worker gives up on a batch once it has more failures than the budget.
        let (skipped, budget) = (state.skipped.len(), self.skip_budget());
        require(
            budget == 0 || skipped <= budget,
            &format_args!("the state has skipped {skipped} samples, more than the budget of {budget}"),
        )?;
        Ok(Setup { state, placement, batches, noun })
    }

    pub(super) fn check_memory(&self, setup: &Setup) -> Result<()> {
        let slots = self.window() + 1;
        let remedy = "lower the batch size, the number of workers or the prefetch depth";
        check_memory(setup.placement.size().saturating_mul(slots), &format!("{slots} batches"), remedy)
    }

    /// The loader's workers, whose messages call their items `noun`.
    pub(super) fn group(&self, noun: &str) -> GroupSpec {
        GroupSpec::prefetchers(self.workers, self.window(), noun).deadline(self.deadline)
    }

    /// The workers' roles, which come first on a run's board.
    pub(crate) fn roles(&self, noun: &str) -> Vec<Role> {
        self.group(noun).roles()
    }

    /// The queues from those workers to the process `consumer`.
    pub(crate) fn queues(&self, consumer: ProcessIndex) -> Result<WorkerQueues> {
        WorkerQueues::create(&self.group(""), OWNER + 1, consumer)
    }

    /// Makes a group with `make_group`, and starts its workers with `start`. With none, the group does `work` itself.
    pub(super) fn start<W: Work + Send + 'static>(
        &self,
        (setup, work): (Setup, W),
        make_group: impl FnOnce(GroupSpec) -> Result<WorkerGroup>,
        start: impl FnOnce(&mut WorkerGroup, W) -> Result<()>,
    ) -> Result<PrefetchQueue> {
        let mut group = make_group(self.group(setup.noun).slot_size(setup.placement.size() + NOTE_BYTES))?;
        if self.workers == 0 {
            group.work_inline(work);
        } else {
            start(&mut group, work)?;
        }
        Ok(PrefetchQueue::new(self, setup, group))
    }

    /// Forks workers that inherit `source`.
    pub(super) fn fork<S, K: Kind<S>>(&self, source: S) -> Result<PrefetchQueue> {
        let (setup, work) = K::prepare(self, source)?;
        self.check_memory(&setup)?;
        self.start((setup, work), WorkerGroup::new, |group, mut work| {
            let remedy = "use `open_with` or `stream_with`, or open the loader before starting threads";
            group.fork(Box::new(|worker| worker.serve(&mut work)), remedy)
        })
    }

    /// Starts workers whose supervisor makes its own source with `make(argument)`.
    pub(super) fn launch<A, S, K>(
        &self,
        make: fn(A) -> Result<S, BoxError>,
        argument: A,
    ) -> Result<PrefetchQueue>
    where
        A: Serialize + DeserializeOwned,
        K: Kind<S>,
    {
        let body = Call::new(make, &argument)?.then(worker_body::<S, K>, self)?;
        let (setup, work) = K::prepare(self, opened(make(argument))?)?;
        self.check_memory(&setup)?;
        self.start((setup, work), WorkerGroup::new, |group, work| {
            // Only the supervisor's copy is needed from here on.
            drop(work);
            group.reexec(&body)
        })
    }
}

/// A kind of source, and how a worker builds batches from it.
pub(super) trait Kind<S> {
    type Work: Work + Send + 'static;

    fn prepare(options: &LoaderBuilder, source: S) -> Result<(Setup, Self::Work)>;
}

fn opened<S>(made: Result<S, BoxError>) -> Result<S> {
    made.map_err(|cause| ReadError::caused_by(&*cause, with_causes(&*cause)).about("cannot open the data"))
}

fn worker_body<S, K: Kind<S>>(
    options: LoaderBuilder,
    made: Result<S, BoxError>,
) -> Result<WorkerBody<'static>> {
    let (_, mut work) = K::prepare(&options, opened(made)?)?;
    Ok(Box::new(move |worker| worker.serve(&mut work)))
}
