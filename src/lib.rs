//! ringfeed keeps a training loop fed on one Linux machine, and never loses the run.
//!
//! - A [`Loader`] builds batches of a [`Dataset`] in worker processes, straight into shared memory.
//!   A [`Stream`] does the same for the items of an iterator.
//! - A [`Trainer`] runs a whole supervised job for any [`Model`], with logs and checkpoints.
//! - A [`SharedTensor`] gives unrelated programs one copy of an array.
//!
//! Any of ringfeed's processes may be killed at any moment. A worker's work is done again, with
//! the same result, and when the program itself dies nothing is left running.

#[cfg(not(target_os = "linux"))]
compile_error!("ringfeed runs on Linux only");

mod error;

// Each module uses only those above it, which `tests/architecture.rs` checks.
mod shm;

mod tensor;

mod process;

mod log;

mod pool;

mod data;

mod model;

mod run;

mod train;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use ndarray;

pub use data::{
    Dataset, Delivery, Emitter, Epoch, Loader, LoaderBuilder, LoaderState, OnError, Preprocess, Stream,
};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use model::{Mlp, Model, Optimizer, Schedule, Score};
pub use run::Start;
pub use tensor::{Batch, DType, Element, Layout, Sample, SharedTensor};
pub use train::{Event, Progress, Status, Summary, Trainer};

/// The bare ring, for this repository's own crates. It has no compatibility promise.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::shm::{Bell, Ring, Segment, Waiter};
}

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
