//! The options of loaders and streams.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use super::batching::Batching;
use super::policy::automatic_workers;
use super::{LoaderState, Sampler};
use crate::process::cores;

/// The order in which batches arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Delivery {
    /// Batch `k` of an epoch depends only on the seed, the epoch and `k`.
    #[default]
    Ordered,
    /// The batches of [`Ordered`](Self::Ordered), each exactly once an epoch, but as they become ready.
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
    /// the position. With a sampler, see [`Sampler::is_shuffled`].
    ///
    /// A batch with no good sample is left out. Only a loader that is one of several ranks delivers it,
    /// with no rows, so that all ranks still get equally many batches.
    Skip(usize),
}

/// Options for a [`Loader`](crate::Loader) or a [`Stream`](crate::Stream).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct LoaderBuilder {
    /// The settings that decide the batches' contents. `len` is filled in on opening.
    #[serde(rename = "sampler")]
    pub(super) batching: Batching,
    pub(super) rank: u64,
    pub(super) workers: usize,
    pub(super) prefetch: usize,
    pub(super) delivery: Delivery,
    on_error: OnError,
    pub(super) deadline: Option<Duration>,
    pub(super) state: Option<LoaderState>,
    /// How many shards are mixed at a time, if the shuffle is by shards.
    #[serde(default)]
    pub(super) shards: Option<u64>,
    #[serde(rename = "own_sampler", skip_deserializing)]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "refuse_sampler")]
    pub(super) sampler: Option<Arc<dyn Sampler>>,
}

/// Fails, since options that lost their sampler on the way would silently give other batches.
fn refuse_sampler<S: Serializer>(_: &Option<Arc<dyn Sampler>>, _: S) -> Result<S::Ok, S::Error> {
    Err(serde::ser::Error::custom(
        "a loader's options cannot be serialised with a sampler; add it afterwards",
    ))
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
            workers: automatic_workers(cores(), 1),
            prefetch: 3,
            delivery: Delivery::default(),
            on_error: OnError::default(),
            deadline: None,
            state: None,
            shards: None,
            sampler: None,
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

    /// Shuffles data that is far larger than its cache, in place of [`shuffle`](Self::shuffle). It mixes `count`
    /// shards at a time over all ranks, so that each is read in one stretch of an epoch.
    ///
    /// The data set is a `Source` of tar, Parquet, safetensors or token files, also inside a
    /// [`Map`](crate::Map), a [`Concat`](crate::Concat), a [`Mix`](crate::Mix) or a [`Subset`](crate::Subset) with
    /// rising indices. If the world size divides `count`, each rank reads shards of its own.
    ///
    /// ```
    /// // Each of the eight ranks mixes four shards at a time.
    /// let options = ringfeed::Loader::builder().batch_size(32).shard(0, 8).shuffle_shards(32);
    /// ```
    pub fn shuffle_shards(mut self, count: usize) -> Self {
        self.shards = Some(count as u64);
        self
    }

    /// Lets `sampler` choose each epoch's samples and their order, in place of [`shuffle`](Self::shuffle).
    pub fn sampler(mut self, sampler: impl Sampler + 'static) -> Self {
        self.sampler = Some(Arc::new(sampler));
        self
    }

    /// Decides the shuffle, a sampler's seeds, the substitutes and [`Sample::seed`](crate::Sample::seed). Default: 0.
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
    /// debugger can follow. Default: one less than the cores, between 1 and 16.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// The batches that each worker may be ahead by, from 1 to 64. Default: 3.
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.prefetch = batches;
        self
    }

    /// The order in which batches arrive. Default: [`Delivery::Ordered`].
    pub fn delivery(mut self, delivery: Delivery) -> Self {
        self.delivery = delivery;
        self
    }

    /// What happens to a bad sample. Default: [`OnError::Fail`].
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
    /// a data set's [`content_digest`](crate::Dataset::content_digest) is compared, and so are a sampler's
    /// indices, and the items of the first and the last batch that a stream delivered.
    pub fn resume(mut self, state: LoaderState) -> Self {
        self.state = Some(state);
        self
    }

    /// Continues from `state` without comparing the data, as [`resume`](Self::resume) would. If the data has
    /// changed, or is a stream that cannot be repeated, samples may be repeated or left out.
    pub fn resume_unchecked(self, mut state: LoaderState) -> Self {
        state.forget_digests();
        self.resume(state)
    }

    /// How many different samples may be skipped.
    pub(crate) fn skip_budget(&self) -> usize {
        match self.on_error {
            OnError::Fail => 0,
            OnError::Skip(budget) => budget,
        }
    }
}
