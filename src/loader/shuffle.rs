//! The ways in which a data set may want to be shuffled. Each computes the index at any position of any epoch.
//!
//! Stored loader states and checkpoints rely on them: their results must never change.

use std::sync::{Arc, Mutex};

use super::Dataset;
use super::mixture::Mixture;
use super::shard_shuffle::ShardShuffle;
use crate::formats::{BlockOrder, Blocks, Mixing};
use crate::random::{Permutation, Purpose, random_stream};

/// How to shuffle a data set.
#[derive(Clone, Debug)]
pub enum Shuffle {
    /// So many samples, which may be read in any order.
    Plain(u64),
    /// Rows that are decoded many at a time.
    Blocks(Arc<BlockShuffle>),
    /// The samples of a [`Mix`](crate::Mix), whose proportions have to hold throughout.
    Mixture(Arc<Mixture>),
    /// Samples that are read a few shards at a time, which a data set never asks for by itself.
    Shards(Arc<ShardShuffle>),
}

impl Shuffle {
    pub(super) fn of(dataset: &impl Dataset) -> Self {
        match dataset.mixture() {
            Some(mixture) => Self::Mixture(mixture),
            None => Self::of_rows(dataset.len(), dataset.blocks()),
        }
    }

    /// The shuffle of `len` rows, which are decoded in `blocks` if there are any.
    pub fn of_rows(len: usize, blocks: Option<Blocks>) -> Self {
        let len = len as u64;
        match blocks {
            Some(blocks) => Self::Blocks(Arc::new(BlockShuffle { len, blocks, recent: Mutex::default() })),
            None => Self::Plain(len),
        }
    }

    /// The number of positions in an epoch.
    pub fn positions(&self) -> u64 {
        match self {
            Self::Plain(len) => *len,
            Self::Blocks(shuffle) => shuffle.len,
            Self::Mixture(mixture) => mixture.positions(),
            Self::Shards(shuffle) => shuffle.positions(),
        }
    }

    /// Replaces each of an epoch's positions with the index there.
    pub fn apply(&self, seed: u64, epoch: u64, positions: &mut [u64]) {
        self.apply_with(Mixing::Spread, seed, epoch, positions);
    }

    /// Does what [`Shuffle::apply`] does, for an epoch whose blocks have this `mixing`.
    pub(super) fn apply_with(&self, mixing: Mixing, seed: u64, epoch: u64, positions: &mut [u64]) {
        match self {
            Self::Blocks(shuffle) if mixing == Mixing::Spread || shuffle.blocks.has_local_order() => {
                let order = shuffle.order(seed, epoch, mixing);
                for position in positions {
                    *position = order.get(*position);
                }
            }
            Self::Plain(_) | Self::Blocks(_) => {
                let stream = random_stream(Purpose::Shuffle, seed, epoch, 0);
                Permutation::new(self.positions(), stream).apply(positions);
            }
            Self::Mixture(mixture) => mixture.shuffle(seed, epoch, positions),
            Self::Shards(shuffle) => shuffle.apply(seed, epoch, positions),
        }
    }
}

/// A shuffle in blocks. An epoch's order takes time to make, so the latest is kept.
pub struct BlockShuffle {
    len: u64,
    blocks: Blocks,
    /// A seed and a mixing, and an order that was made with them.
    recent: Mutex<Option<(u64, Mixing, Arc<BlockOrder>)>>,
}

impl BlockShuffle {
    fn order(&self, seed: u64, epoch: u64, mixing: Mixing) -> Arc<BlockOrder> {
        // Nothing waits for the lock, since a fork may have left it with a thread that does not exist.
        if let Ok(recent) = self.recent.try_lock()
            && let Some((own_seed, own_mixing, order)) = &*recent
            && (*own_seed, order.epoch, *own_mixing) == (seed, epoch, mixing)
        {
            return Arc::clone(order);
        }
        let order = Arc::new(self.blocks.order(seed, epoch, mixing));
        if let Ok(mut recent) = self.recent.try_lock() {
            *recent = Some((seed, mixing, Arc::clone(&order)));
        }
        order
    }
}

impl std::fmt::Debug for BlockShuffle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BlockShuffle").field("len", &self.len).finish_non_exhaustive()
    }
}
