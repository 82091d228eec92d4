//! A stream's source: drawing each batch's items, and checking that a resumed one repeats itself.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::LoaderState;
use super::batching::Batching;
use super::digest::digest_items;
use super::job::Request;
use crate::error::{Error, Result};
use crate::shm::{decode, decode_prefix, encode};

/// The items that a delivered batch was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct BatchDigest {
    rank: u64,
    number: u64,
    digest: u64,
}

/// A stream's iterator, and how far it has been drawn.
pub(super) struct ItemSource<I> {
    items: std::iter::Fuse<I>,
    batching: Batching,
    rank: u64,
    /// How many items have been drawn, for all ranks.
    drawn: u64,
    /// The batches from before the resume that have not been compared yet, the earliest last.
    unchecked: Vec<BatchDigest>,
    /// Gives the digest of a batch's encoded items.
    digest: fn(&[u8]) -> Option<u64>,
}

impl<I: Iterator> ItemSource<I> {
    pub fn new(items: I, rank: u64, state: &LoaderState) -> Self
    where
        I::Item: Serialize + DeserializeOwned,
    {
        let mut unchecked: Vec<_> =
            [state.checks.first_batch, state.checks.last_batch].into_iter().flatten().collect();
        unchecked.sort_by_key(|batch| std::cmp::Reverse(batch.number));
        unchecked.dedup_by_key(|batch| batch.number);
        let digest = |encoded: &[u8]| digest_items(&decode::<Vec<I::Item>>(encoded).ok()?);
        Self { items: items.fuse(), batching: state.batching, rank, drawn: 0, unchecked, digest }
    }

    /// The digest of the batch whose job had this input.
    pub fn digest_of(&self, input: &[u8]) -> Option<BatchDigest> {
        let (Request { key, .. }, encoded) = decode_prefix(input).ok()?;
        Some(BatchDigest { rank: self.rank, number: key, digest: (self.digest)(encoded)? })
    }
}

impl<I: Iterator<Item: Serialize>> ItemSource<I> {
    /// Appends the items of batch `number` to a job's input. Returns false if there is no such batch.
    pub fn append(&mut self, number: u64, input: &mut Vec<u8>) -> Result<bool> {
        while let Some(delivered) = self.unchecked.pop_if(|delivered| delivered.number < number) {
            let (_, encoded) = self.draw(delivered.rank, delivered.number)?;
            if (self.digest)(&encoded) != Some(delivered.digest) {
                return Err(differs(delivered));
            }
        }
        let (count, mut encoded) = self.draw(self.rank, number)?;
        let is_full = count == self.batching.batch_size;
        if !is_full && let Some(&later) = self.unchecked.last() {
            return Err(differs(later));
        }
        input.append(&mut encoded);
        Ok(is_full || count > 0 && !self.batching.drop_last)
    }

    /// Passes over the items before a rank's batch, and returns the number of its own and their encoding.
    fn draw(&mut self, rank: u64, number: u64) -> Result<(u64, Vec<u8>)> {
        let mut chunk = Vec::new();
        for row in number * self.batching.batch_size..(number + 1) * self.batching.batch_size {
            let position = self.batching.position(rank, row);
            let Some(item) = self.items.nth((position - self.drawn) as usize) else { break };
            chunk.push(item);
            self.drawn = position + 1;
        }
        let mut encoded = Vec::new();
        encode(&chunk, &mut encoded)?;
        Ok((chunk.len() as u64, encoded))
    }
}

fn differs(delivered: BatchDigest) -> Error {
    Error::invalid(format_args!(
        "cannot resume from this state: the items of batch {} are not those that were delivered; give the same \
         items from their start, with any shuffle seeded, or use `resume_unchecked` to go on inexactly",
        delivered.number
    ))
}
