//! The options of loaders and streams, and the starting of their workers.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::prefetch::{Feed, Shape};
use super::sampler::Sampler;
use super::state::Checks;
use super::{Dataset, LoaderState};
use crate::dispatch::{Dispatcher, QueuesAddress, Work, WorkerQueues, serve};
use crate::error::{BoxError, Error, ReadError, Result, with_causes};
use crate::process::{Board, Body, Entry, Function, OWNER, ProcessHandle, Role, RoleKind, Supervisor, cores};
use crate::shm::{check_memory, decode};
use crate::tensor::{Layout, Placement};

const MAX_WORKERS: usize = 256;
const MAX_PREFETCH: usize = 64;
/// The batches that a consumer can hold, and later give back, without new memory being mapped.
const SPARE_SLOTS: usize = 16;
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
    sampler: Sampler,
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
            sampler: Sampler {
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
        self.sampler.batch_size = size as u64;
        self
    }

    /// Visits a data set in a new random order each epoch. Default: in index order.
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.sampler.shuffle = shuffle;
        self
    }

    /// Decides the shuffle, the substitutes and [`Sample::seed`](crate::Sample::seed). Default: 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.sampler.seed = seed;
        self
    }

    /// Leaves out a last batch that would be short. Default: keep it.
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.sampler.drop_last = drop_last;
        self
    }

    /// Takes every `world_size`th sample, from the `rank`th on. Give all ranks the same seed.
    ///
    /// All ranks get equally many samples of a data set: up to `world_size - 1` are repeated or,
    /// with `drop_last`, left out. A stream is split without either.
    pub fn shard(mut self, rank: usize, world_size: usize) -> Self {
        (self.rank, self.sampler.world_size) = (rank as u64, world_size as u64);
        self
    }

    /// The worker processes, up to 256. With 0, batches are built in the calling thread, where a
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
        (self.workers * self.prefetch).max(1)
    }

    /// Checks the options against a data set, or against a stream if there is none.
    pub(super) fn shape(&self, layout: Layout, dataset: Option<&dyn Dataset>) -> Result<Shape> {
        let len = dataset.map(Dataset::len);
        let sampler = Sampler { len: len.unwrap_or(0) as u64, ..self.sampler };
        let Sampler { batch_size, world_size, .. } = sampler;
        let require = |holds: bool, problem: &dyn std::fmt::Display| {
            holds.then_some(()).ok_or_else(|| Error::invalid(problem))
        };
        require(batch_size > 0, &"the batch size must be at least 1")?;
        require(
            self.rank < world_size,
            &format_args!("rank {} is not below the world size {world_size}", self.rank),
        )?;
        require(self.workers <= MAX_WORKERS, &format_args!("there can be at most {MAX_WORKERS} workers"))?;
        require(
            (1..=MAX_PREFETCH).contains(&self.prefetch),
            &format_args!("prefetch must be 1 to {MAX_PREFETCH}"),
        )?;
        require(self.deadline != Some(Duration::ZERO), &"the deadline must be above zero")?;
        let (batches, capacity, noun) = match len {
            Some(len) => {
                require(len > 0, &"the data set is empty")?;
                let problem =
                    format_args!("{len} samples give no full batch of {batch_size}; turn drop_last off");
                require(sampler.batches() > 0, &problem)?;
                (sampler.batches(), sampler.rows(0).end as usize, "sample")
            }
            None => {
                require(!sampler.shuffle, &"a stream cannot be shuffled; shuffle its source instead")?;
                (u64::MAX, batch_size as usize, "item")
            }
        };
        layout.validate(capacity)?;
        let placement = Placement::new(layout, capacity);
        let mut state = self.state.clone().unwrap_or_else(|| LoaderState::new(sampler));
        state.check(&sampler, batches)?;
        state.adopt(dataset.and_then(Dataset::content_digest), self.rank, self.delivery)?;
        // A worker gives up on a batch once it has more failures than the budget.
        let (skipped, budget) = (state.skipped.len(), self.skip_budget());
        require(
            budget == 0 || skipped <= budget,
            &format_args!("the state has skipped {skipped} samples, more than the budget of {budget}"),
        )?;
        Ok(Shape { state, placement, batches, noun })
    }

    pub(super) fn check_memory(&self, shape: &Shape) -> Result<()> {
        let slots = self.window() + 1;
        let remedy = "lower the batch size, the number of workers or the prefetch depth";
        check_memory(shape.placement.size().saturating_mul(slots), &format!("{slots} batches"), remedy)
    }

    /// The workers' roles, which come first on their board.
    pub(crate) fn roles(&self, noun: &str) -> Vec<Role> {
        Role::new(RoleKind::Prefetcher, noun, self.deadline).numbered(self.workers)
    }

    /// The workers' lanes, to the dispatcher in seat `consumer`.
    pub(crate) fn lanes(&self, consumer: usize) -> Result<WorkerQueues> {
        WorkerQueues::create(self.workers, self.window() + SPARE_SLOTS, consumer)
    }

    /// A feed from `lanes`. With no workers, it does `work` itself.
    pub(super) fn connect(
        &self,
        shape: Shape,
        (lanes, process, supervisor): (&WorkerQueues, ProcessHandle, Option<Supervisor>),
        work: Option<impl Work + Send + 'static>,
    ) -> Feed {
        let mut dispatcher =
            Dispatcher::new(lanes, process, self.window(), shape.placement.size() + NOTE_BYTES);
        if let Some(work) = work.filter(|_| self.workers == 0) {
            dispatcher.work_inline(Box::new(work));
        }
        Feed::new(self, shape, dispatcher, supervisor)
    }

    /// Starts a supervisor with `start`, unless there are no workers, and connects a feed to it.
    fn start<W: Work + Send + 'static>(
        &self,
        (shape, work): (Shape, W),
        start: impl FnOnce(&Board, &WorkerQueues, Vec<Role>, W) -> Result<Supervisor>,
    ) -> Result<Feed> {
        self.check_memory(&shape)?;
        let (board, lanes) = (Board::create(self.workers, self.workers + 1)?, self.lanes(OWNER)?);
        let (supervisor, work) = match self.workers {
            0 => (None, Some(work)),
            _ => (Some(start(&board, &lanes, self.roles(shape.noun), work)?), None),
        };
        Ok(self.connect(shape, (&lanes, ProcessHandle::new(&board, OWNER), supervisor), work))
    }

    /// Forks workers that inherit `source`.
    pub(super) fn fork<S, K: Kind<S>>(&self, source: S) -> Result<Feed> {
        self.start(K::prepare(self, source)?, |board, lanes, roles, mut work| {
            let remedy = "use `open_with` or `stream_with`, or open the loader before starting threads";
            Supervisor::fork(board, roles, Box::new(|process| serve(lanes, process, &mut work)), remedy)
        })
    }

    /// Starts workers whose supervisor makes its own source with `make(argument)`.
    pub(super) fn launch<A, S, K>(&self, make: fn(A) -> Result<S, BoxError>, argument: A) -> Result<Feed>
    where
        A: Serialize + DeserializeOwned,
        K: Kind<S>,
    {
        let mut encoded = Vec::new();
        crate::shm::encode(&argument, &mut encoded)?;
        self.start(K::prepare(self, opened(make(argument))?)?, |board, lanes, roles, work| {
            // Only the supervisor's copy is needed from here on.
            drop(work);
            let entry: Entry = relaunched::<A, S, K>;
            Supervisor::launch(board, roles, entry, &(self, lanes.address(), Function::new(make)?, encoded))
        })
    }
}

/// A kind of source, and how a worker builds batches from it.
pub(super) trait Kind<S> {
    type Work: Work + Send + 'static;

    fn prepare(options: &LoaderBuilder, source: S) -> Result<(Shape, Self::Work)>;
}

type Maker<A, S> = Function<A, Result<S, BoxError>>;

fn opened<S>(made: Result<S, BoxError>) -> Result<S> {
    made.map_err(|cause| ReadError::caused_by(&*cause, with_causes(&*cause)).about("cannot open the data"))
}

fn relaunched<A: DeserializeOwned, S, K: Kind<S>>(bytes: &[u8]) -> Result<Body<'static>> {
    let (options, lanes, make, argument) =
        decode::<(LoaderBuilder, QueuesAddress, Maker<A, S>, &[u8])>(bytes)?;
    let lanes = WorkerQueues::attach(lanes)?;
    let (_, mut work) = K::prepare(&options, opened(make.call(decode(argument)?))?)?;
    Ok(Box::new(move |process| serve(&lanes, process, &mut work)))
}
