//! Checking a loader's options against its data, and starting its workers.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batching::Batching;
use super::job::WorkerOptions;
use super::prefetch::PrefetchQueue;
use super::sampler_order::SamplerOrder;
use super::shard_shuffle::Sharding;
use super::state::ShardCheck;
use super::{Dataset, LoaderBuilder, LoaderState};
use crate::dispatch::{GroupSpec, NestedGroup, Work, WorkerBody, WorkerGroup};
use crate::error::{BoxError, Error, ReadError, Result, warn, with_causes};
use crate::process::{Call, OWNER, ProcessIndex, Role};
use crate::shm::check_memory;
use crate::storage::CacheNeed;
use crate::tensor::{Layout, Placement};

const MAX_PREFETCH: usize = 64;
/// Room in a slot for the worker's report.
const REPORT_BYTES: usize = 256;

/// What the consumer needs to know of a data set or a stream.
pub(super) struct DataSummary {
    pub layout: Layout,
    /// The samples in the data set, or `None` for a stream.
    pub len: Option<usize>,
    pub content_digest: Option<u64>,
    pub cache_need: Option<CacheNeed>,
    /// The data set's shards, if it is to be shuffled by them.
    pub shards: Option<ShardCheck>,
    /// The share of those that is open at a time.
    pub open_share: Option<f64>,
}

impl DataSummary {
    /// Fails if so many `shards` are to be mixed at a time, and the data set cannot be shuffled like that.
    pub fn of(dataset: &(impl Dataset + ?Sized), shards: Option<u64>) -> Result<Self> {
        let (shards, open_share) = shards.map(|count| check_shards(dataset, count)).transpose()?.unzip();
        let (layout, content_digest) = (dataset.layout(), dataset.content_digest());
        Ok(Self {
            layout,
            len: Some(dataset.len()),
            content_digest,
            cache_need: dataset.cache_need(),
            shards,
            open_share,
        })
    }
}

fn check_shards(dataset: &(impl Dataset + ?Sized), count: u64) -> Result<(ShardCheck, f64)> {
    Sharding::check_count(count)?;
    let Some(sharding) = dataset.sharding(count)? else {
        return Err(Error::invalid(
            "`shuffle_shards` needs a `Source` of tar, Parquet, safetensors or token files, and this data set has no \
             shards; use `shuffle`",
        ));
    };
    Ok((ShardCheck { count, digest: Some(sharding.digest()) }, sharding.open_share(count)))
}

impl std::fmt::Display for DataSummary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(len) = self.len {
            write!(f, "{len} ")?;
        }
        write!(f, "samples of `{}`", self.layout)?;
        if let Some(digest) = self.content_digest {
            write!(f, " with the content digest {digest:x}")?;
        }
        if let Some(digest) = self.shards.and_then(|shards| shards.digest) {
            write!(f, " in shards with the digest {digest:x}")?;
        }
        Ok(())
    }
}

/// A worker that builds batches from the user's data.
pub(super) trait BatchWorker: Work + Send + 'static {
    /// A data set, or a stream's preprocessing.
    type Data;

    fn summarise(data: &Self::Data, shards: Option<u64>) -> Result<DataSummary>;

    fn with_data(data: Self::Data, options: WorkerOptions) -> Self;
}

/// What a loader or a stream starts from, once its options have been checked against its data.
pub(super) struct Setup {
    pub state: LoaderState,
    pub placement: Placement,
    /// The batches in an epoch, or `u64::MAX` for a stream.
    pub batches: u64,
    /// The samples in the data set, or `None` for a stream.
    pub len: Option<usize>,
    pub order: Option<SamplerOrder>,
    pub worker_options: WorkerOptions,
}

impl Setup {
    /// What messages call the things that workers work on, given `len`.
    pub fn noun(len: Option<usize>) -> &'static str {
        if len.is_some() { "sample" } else { "item" }
    }
}

fn require(holds: bool, problem: impl std::fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(problem)) }
}

impl LoaderBuilder {
    /// Checks the options, and the state to resume from, against the data.
    pub(super) fn setup(&self, summary: DataSummary) -> Result<Setup> {
        let DataSummary { layout, len, content_digest, cache_need, shards, open_share } = summary;
        self.check_options(len)?;
        let order = self.sampler_order(len)?;
        let samples = order.as_ref().map(SamplerOrder::len).or(len).unwrap_or(0);
        let batching = Batching { len: samples as u64, shuffle: self.shuffles(), ..self.batching };
        let batch_size = batching.batch_size;
        let (batches, capacity) = match len {
            Some(_) => (batching.batches(), batching.rows(0).end as usize),
            None => (u64::MAX, batch_size as usize),
        };
        require(
            batches > 0,
            format_args!("{samples} samples give no full batch of {batch_size}; turn drop_last off"),
        )?;
        layout.validate(capacity)?;

        let digest = order.as_ref().map(|order| order.digest);
        let mut state = self.state.clone().unwrap_or_else(|| LoaderState::new(batching, digest, shards));
        state.adopt_shards(shards)?;
        state.check(&batching, batches)?;
        state.adopt(content_digest, self.rank, self.delivery)?;
        if let Some(digest) = digest {
            state.adopt_order(digest)?;
        }
        // A worker gives up on a batch once it has more failures than the budget.
        let (skipped, budget) = (state.skipped.len(), self.skip_budget());
        require(
            budget == 0 || skipped <= budget,
            format_args!("the state has skipped {skipped} samples, more than the budget of {budget}"),
        )?;
        let warning = match open_share {
            Some(share) => {
                cache_need.and_then(|need| need.warning_of_shards(share / batching.world_size as f64))
            }
            None => cache_need.filter(|_| batching.shuffle).and_then(|need| {
                need.warning(
                    "`shuffle_shards` if it has shards, or else a sampler that keeps neighbours together",
                )
            }),
        };
        if let Some(warning) = warning {
            warn(&warning);
        }
        let worker_options = WorkerOptions {
            lead: 2 * self.workers as u64,
            batching,
            rank: self.rank,
            budget,
            capacity,
            shards: self.shards,
        };
        Ok(Setup { state, placement: Placement::new(layout, capacity), batches, len, order, worker_options })
    }

    fn shuffles(&self) -> bool {
        self.batching.shuffle || self.shards.is_some()
    }

    fn check_options(&self, len: Option<usize>) -> Result<()> {
        let (Batching { batch_size, world_size, .. }, rank) = (self.batching, self.rank);
        let (shuffle, has_sampler) = (self.shuffles(), self.sampler.is_some());
        require(batch_size > 0, "the batch size must be at least 1")?;
        require(rank < world_size, format_args!("rank {rank} is not below the world size {world_size}"))?;
        self.group("").check()?;
        require(
            (1..=MAX_PREFETCH).contains(&self.prefetch),
            format_args!("prefetch must be 1 to {MAX_PREFETCH}"),
        )?;
        require(len != Some(0), "the data set is empty")?;
        require(len.is_some() || !shuffle, "a stream cannot be shuffled; shuffle its source instead")?;
        require(len.is_some() || !has_sampler, "a stream cannot have a sampler; order its source instead")?;
        require(!(shuffle && has_sampler), "a sampler decides the order; turn shuffle off")?;
        match &self.state {
            Some(state) => state.check_has_sampler(has_sampler),
            None => Ok(()),
        }
    }

    /// Runs the sampler, if there is one: for the epoch that the state has a digest of, or else for the first.
    fn sampler_order(&self, len: Option<usize>) -> Result<Option<SamplerOrder>> {
        let (Some(sampler), Some(len)) = (&self.sampler, len) else { return Ok(None) };
        let epoch = self.state.as_ref().and_then(|state| state.order).map_or(0, |order| order.epoch);
        Ok(Some(SamplerOrder::new(Arc::clone(sampler), len, self.batching.seed, epoch)?))
    }

    fn window(&self) -> usize {
        self.workers.saturating_mul(self.prefetch).max(1)
    }

    pub(super) fn check_memory(&self, setup: &Setup) -> Result<()> {
        let slots = self.window() + 1;
        let remedy = "lower the batch size, the number of workers or the prefetch depth";
        check_memory(setup.placement.size().saturating_mul(slots), &format!("{slots} batches"), remedy)
    }

    /// The loader's workers, whose messages call their items `noun`.
    fn group(&self, noun: &str) -> GroupSpec {
        GroupSpec::prefetchers(self.workers, self.window(), noun).deadline(self.deadline)
    }

    /// The workers' roles, which come first on a run's board.
    pub(crate) fn roles(&self, noun: &str) -> Vec<Role> {
        self.group(noun).roles()
    }

    /// The workers on a run's board, which feed the process `consumer`.
    pub(crate) fn nested(&self, consumer: ProcessIndex) -> Result<NestedGroup> {
        NestedGroup::new(self.group("sample"), OWNER + 1, consumer)
    }

    /// Makes a group with `make_group`, and starts its workers with `start`. With no workers, the group builds
    /// the batches itself.
    pub(super) fn start<W: BatchWorker>(
        &self,
        setup: Setup,
        data: W::Data,
        make_group: impl FnOnce(GroupSpec) -> Result<WorkerGroup>,
        start: impl FnOnce(&mut WorkerGroup, W) -> Result<()>,
    ) -> Result<PrefetchQueue> {
        let spec = self.group(Setup::noun(setup.len)).slot_size(setup.placement.size() + REPORT_BYTES);
        let (mut group, work) = (make_group(spec)?, W::with_data(data, setup.worker_options));
        if self.workers == 0 {
            group.work_inline(work);
        } else {
            start(&mut group, work)?;
        }
        Ok(PrefetchQueue::new(setup, self.delivery, group))
    }

    /// Forks workers that inherit `data`.
    pub(super) fn fork<W: BatchWorker>(&self, data: W::Data) -> Result<PrefetchQueue> {
        let setup = self.setup(W::summarise(&data, self.shards)?)?;
        self.check_memory(&setup)?;
        self.start(setup, data, WorkerGroup::new, |group, mut work: W| {
            let remedy = "use `open_with` or `stream_with`, or open the loader before starting threads";
            group.fork(Box::new(|worker| worker.serve(&mut work)), remedy)
        })
    }

    /// Starts workers whose supervisor makes its own data with `make(argument)`.
    pub(super) fn reexec<A: Serialize + DeserializeOwned, W: BatchWorker>(
        &self,
        make: fn(A) -> Result<W::Data, BoxError>,
        argument: A,
    ) -> Result<PrefetchQueue> {
        let call = Call::new(make, &argument)?;
        let data = opened(make(argument))?;
        let summary = W::summarise(&data, self.shards)?;
        let expected = summary.to_string();
        let setup = self.setup(summary)?;
        self.check_memory(&setup)?;
        let body = call.then(worker_body::<W>, &(setup.worker_options, expected))?;
        self.start(setup, data, WorkerGroup::new, |group, work: W| {
            // Only the supervisor's copy is needed from here on.
            drop(work);
            group.reexec(&body)
        })
    }
}

fn opened<T>(made: Result<T, BoxError>) -> Result<T> {
    made.map_err(|cause| ReadError::caused_by(&*cause, with_causes(&*cause)).about("cannot open the data"))
}

/// What the workers of `reexec` run. `expected` is the summary of the data that the consumer made.
fn worker_body<W: BatchWorker>(
    (options, expected): (WorkerOptions, String),
    made: Result<W::Data, BoxError>,
) -> Result<WorkerBody<'static>> {
    let data = opened(made)?;
    let found = W::summarise(&data, options.shards)?.to_string();
    require(
        found == expected,
        format_args!("`make` must give the same data each time, but gave {expected} and then {found}"),
    )?;
    let mut work = W::with_data(data, options);
    Ok(Box::new(move |worker| worker.serve(&mut work)))
}
