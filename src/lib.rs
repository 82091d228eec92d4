//! ringfeed keeps a training loop fed on one Linux machine, and never loses the run.
//!
//! - A [`Loader`] builds batches of a [`Dataset`] in worker processes, straight into shared memory.
//!   A [`Stream`] does the same for the items of an iterator.
//! - A `Source` is such a data set for image folders, tar shards, Parquet, safetensors and token files.
//! - A `Text` tokenises text files once, and a `Pack` makes rows of one length of documents.
//! - A [`Mix`] draws from several data sets in fixed proportions.
//! - An [`EnvPool`] steps reinforcement-learning environments in worker processes.
//! - A [`Trainer`] runs a whole supervised job for any [`Model`], with logs and checkpoints.
//! - A [`Pool`] runs independent jobs, and a `pipeline` joins routines by queues.
//! - A `Bridge` lets two parties train one model in step.
//! - A [`SharedTensor`] gives unrelated programs one copy of an array.
//!
//! Any of ringfeed's processes may be killed at any moment. A worker's work is done again, with
//! the same result, and when the program itself dies nothing is left running.

// Some parts have no user but the command or the Python binding.
#![cfg_attr(not(all(feature = "cli", feature = "internals")), allow(dead_code, unused_imports))]

#[cfg(not(target_os = "linux"))]
compile_error!("ringfeed runs on Linux only");

mod error;

// Each module uses only those above it, which `tests/architecture.rs` checks.
mod shm;

mod tensor;

mod process;

#[cfg(any(feature = "cli", feature = "bridge"))]
mod net;

mod log;

mod dispatch;

mod jobs;

mod random;

#[cfg(feature = "images")]
mod storage;
#[cfg(not(feature = "images"))]
mod storage {
    mod need;
    pub use need::CacheNeed;
}

mod formats;

#[cfg(feature = "images")]
mod transforms;

mod loader;

#[cfg(feature = "cli")]
mod tables;

mod env;

mod model;

mod run;

mod train;

#[cfg(feature = "cli")]
mod rl;

#[cfg(feature = "cli")]
mod serve;

#[cfg(feature = "cli")]
pub mod pipeline;

#[cfg(feature = "bridge")]
mod bridge;

#[cfg(feature = "cli")]
mod observe;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use ndarray;

#[cfg(feature = "bridge")]
pub use bridge::{Bridge, BridgeBuilder, Side};
pub use env::{
    Actions, Classic, End, Env, EnvPool, EnvPoolBuilder, EnvSpec, Game, Quota, Rollout, Step, Steps,
};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use jobs::{Job, Pool, PoolBuilder, PoolStatus, WorkerStatus};
pub use loader::{
    Concat, Dataset, Delivery, Emitter, Epoch, Loader, LoaderBuilder, LoaderState, Map, Mix, MixOptions,
    OnError, Preprocess, Sampler, Stream, Subset, WeightedSampler,
};
#[cfg(feature = "text")]
pub use loader::{Text, TextBuilder};
pub use log::Sink;
pub use model::{Example, Mlp, Model, Optimizer, Schedule, Score};
pub use run::{Start, Status};
pub use tensor::{Batch, DType, Element, FieldView, Layout, Sample, SharedTensor, Tensor};
pub use train::{Event, Importance, ParameterServer, Progress, Strategy, Summary, Trainer};
#[cfg(feature = "images")]
pub use {
    formats::Packing,
    loader::source::{ColumnRole, Source, SourceBuilder},
    loader::{Pack, PackBuilder},
    storage::Storage,
    transforms::{
        Affine, AugMix, AutoAugmentPolicy, Border, BoxFormat, ColorJitter, Erasing, Filter, Rotation,
        Sampling, Transform,
    },
};

/// The runtime's parts, for this repository's own crates. They have no compatibility promise.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::dispatch::{DeathReport, GroupSpec, Outcome, Output, Work, WorkerGroup, WorkerHandle};
    pub use crate::env::{Autoreset, EnvClient, EnvOptions, EnvSet, EnvWorker, Phase};
    pub use crate::error::ReadError;
    pub use crate::formats::{Blocks, Mixing};
    pub use crate::jobs::{Attempted, JobResult, SharedScheduler, Task};
    pub use crate::loader::mixture::Mixture;
    pub use crate::loader::policy;
    pub use crate::loader::shard_shuffle::{ShardShuffle, Sharding};
    pub use crate::loader::shuffle::Shuffle;
    pub use crate::log::{ProgramLogger, Record};
    #[cfg(feature = "cli")]
    pub use crate::pipeline::registry::Host;
    pub use crate::process::{Board, FileOffset, Fork, Heartbeat, LockId, Remedy, Stage, cores};
    #[cfg(feature = "cli")]
    pub use crate::rl::{EnvSource, GymnasiumProvider, ValuedSteps};
    pub use crate::shm::{Duplex, ForkGuard, Lease, PageLocker, decode, decode_prefix, encode};
    pub use crate::storage::CacheNeed;
    #[cfg(feature = "images")]
    pub use crate::{
        formats::{Nested, silence_decoder_panics},
        loader::source::{Field, ReadOptions, Reader, Value},
        storage::{
            OUTAGE, impatiently, interruptible, is_junk, open_for_sample, record_opened_files,
            without_secrets,
        },
    };

    /// Tokenised text and packed rows.
    #[cfg(feature = "text")]
    pub mod text {
        pub use crate::formats::{
            Corpus, DocumentKind, Encoded, Encoder, PackInput, PackOptions, Packed, SequenceWriter,
            TextFiles, TextOptions, Tokenizer,
        };
    }

    /// Images and their steps.
    #[cfg(feature = "images")]
    pub mod images {
        pub use crate::transforms::{
            Backend, Border, Fidelity, Filter, Holder, ImagePlan, LazyPixels, Op, Raster, Region,
            SampleLayout, Size, Step, TorchGenerator, Warp,
        };
    }
}

#[cfg(all(any(test, fuzzing), feature = "cli", feature = "text"))]
#[doc(hidden)]
pub mod fuzz;

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
