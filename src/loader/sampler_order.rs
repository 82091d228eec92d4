//! Running a [`Sampler`] in the consumer, and cutting its lists into jobs.
//!
//! The workers get each batch's indices with its job. So they need no copy of the sampler, and agree on the
//! order however often they are replaced.

use std::sync::Arc;

use rand::Rng;
use serde::{Deserialize, Serialize};

use super::Sampler;
use super::batching::Batching;
use super::digest::digest_words;
use super::job::Refill;
use crate::error::{Error, ReadError, Result, with_causes};
use crate::random::{Purpose, random_stream};

/// What a sampler gave for one epoch. A resume asks the sampler for that epoch again, and compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct OrderDigest {
    pub epoch: u64,
    /// The digest of the data set's length and the indices, or `None` if they are not to be compared.
    pub digest: Option<u64>,
}

/// The part of a job that comes from a sampler.
#[derive(Serialize, Deserialize)]
pub(super) struct SampledBatch {
    pub indices: Vec<u64>,
    pub refill: Refill,
    pub order: OrderDigest,
}

/// A sampler, and its list for the epoch that jobs are being submitted for.
pub(super) struct SamplerOrder {
    sampler: Arc<dyn Sampler>,
    dataset_len: usize,
    seed: u64,
    indices: Vec<usize>,
    pub digest: OrderDigest,
}

impl SamplerOrder {
    /// Asks `sampler` for the list of `epoch`, and checks it. `seed` is the loader's.
    pub fn new(sampler: Arc<dyn Sampler>, dataset_len: usize, seed: u64, epoch: u64) -> Result<Self> {
        let epoch_seed = random_stream(Purpose::SamplerSeed, seed, epoch, 0).next_u64();
        let indices = sampler.indices(dataset_len, epoch, epoch_seed).map_err(|cause| {
            ReadError::caused_by(&*cause, with_causes(&*cause))
                .about(format_args!("the sampler failed in epoch {epoch}"))
        })?;
        if indices.is_empty() {
            return Err(Error::invalid(format_args!("the sampler gave no indices for epoch {epoch}")));
        }
        if let Some(index) = indices.iter().find(|&&index| index >= dataset_len) {
            return Err(Error::invalid(format_args!(
                "the sampler gave index {index} for epoch {epoch}, but the data set has {dataset_len} samples"
            )));
        }
        let words = std::iter::once(&dataset_len).chain(&indices).map(|&word| word as u64);
        let digest = OrderDigest { epoch, digest: Some(digest_words(words)) };
        Ok(Self { sampler, dataset_len, seed, indices, digest })
    }

    /// The number of indices in every epoch.
    pub fn len(&self) -> usize {
        self.indices.len()
    }

    /// The samples of a rank's batch.
    pub fn batch(&mut self, batching: &Batching, rank: u64, epoch: u64, number: u64) -> Result<SampledBatch> {
        if epoch != self.digest.epoch {
            let next = Self::new(Arc::clone(&self.sampler), self.dataset_len, self.seed, epoch)?;
            if next.len() != self.len() {
                return Err(Error::invalid(format_args!(
                    "the sampler gave {} indices for epoch {epoch} and {} for epoch {}; every epoch must have \
                     equally many",
                    next.len(),
                    self.len(),
                    self.digest.epoch
                )));
            }
            *self = next;
        }
        let index_at = |position: u64| self.indices[position as usize] as u64;
        let mut refill = Refill::Never;
        if self.sampler.is_shuffled() {
            // An epoch of one batch may have no spare.
            let neighbour = number.checked_sub(1).unwrap_or(1);
            let spare = batching.positions(rank, neighbour).next().map(index_at);
            refill = Refill::FromBatch { spare };
        }
        let indices = batching.positions(rank, number).map(index_at).collect();
        Ok(SampledBatch { indices, refill, order: self.digest })
    }
}
