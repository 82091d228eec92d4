//! What a loader or a stream asks of a worker, and what the worker answers.

use serde::{Deserialize, Serialize};

use super::batching::Batching;
use super::policy::NOT_SKIPPED;
use super::sampler_order::SampledBatch;
use crate::error::{Error, ReadError, Result};
use crate::formats::Mixing;

/// What a worker has to know for all of its jobs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct WorkerOptions {
    /// How many batches after its own a worker fetches remote files for.
    pub lead: u64,
    pub batching: Batching,
    pub rank: u64,
    /// How many samples may be skipped.
    pub budget: usize,
    /// The rows that a batch starts with room for.
    pub capacity: usize,
    /// How many shards are mixed at a time, if the shuffle is by shards.
    pub shards: Option<u64>,
}

/// The start of a job's input. A stream's items follow it.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    /// `epoch × batches an epoch + number`.
    pub key: u64,
    /// Samples that are known to kill their worker.
    pub avoid: Vec<u64>,
    /// How the job's epoch is shuffled.
    pub mixing: Mixing,
    /// The batch's samples, if a sampler chose them. Otherwise the worker computes them from the key.
    pub sampled: Option<SampledBatch>,
}

/// Where the substitute for a bad sample comes from.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Refill {
    /// There is none, and the batch is shorter.
    Never,
    /// The whole data set, in an order that depends only on the seed, the epoch and the position.
    FromDataset,
    /// The rest of the batch, and then `spare`. See [`substitute_places`](super::policy::substitute_places).
    FromBatch { spare: Option<u64> },
}

/// What a worker says about the batch that it built.
#[derive(Serialize, Deserialize)]
pub(crate) struct BatchReport {
    pub rows: usize,
    pub capacity: usize,
    /// The errors of the samples that were left out. The batch counts only if the skip budget covers them.
    pub failures: Vec<Error>,
    /// The rows in which another sample stands in for a bad one, in rising order.
    pub substitutes: Vec<usize>,
}

/// The error of the bad sample `index`, which is called `name`. Fails if the system is to blame instead.
pub(super) fn sample_error(index: u64, name: &str, failure: ReadError) -> Result<Error> {
    let errno = failure.errno();
    match failure.damage() {
        Ok(problem) => Ok(Error::in_sample(index, format_args!("{name} {problem}")).with_errno(errno)),
        Err(failure) => {
            Err(failure.reworded(|problem| format!("{name} {problem}; {NOT_SKIPPED}")).into_error())
        }
    }
}

/// A sample or an item as messages name it: `sample 237 (cats/0012.jpg)`.
pub(super) fn name_of(noun: &str, index: u64, label: Option<String>) -> String {
    match label {
        Some(label) => format!("{noun} {index} ({label})"),
        None => format!("{noun} {index}"),
    }
}
