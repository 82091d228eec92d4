//! Which sample goes where. Everything is computed from the seed, the epoch and the position, so
//! no list of indices exists and resuming is arithmetic.
//!
//! Stored loader states and checkpoints rely on these functions: their results must never change.

use std::ops::Range;

use rand::Rng;
use serde::{Deserialize, Serialize};

use crate::random::{Permutation, Purpose, random_stream};

/// The settings that decide what each batch contains, apart from the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "Sampler")]
pub(super) struct Batching {
    /// The samples in an epoch, for all ranks: the data set's, or as many as a sampler gives. 0 for a stream.
    pub len: u64,
    pub batch_size: u64,
    pub shuffle: bool,
    pub drop_last: bool,
    pub seed: u64,
    pub world_size: u64,
}

impl Batching {
    /// The samples that each rank gets. All get equally many, or a collective operation would wait for ever.
    fn samples_per_rank(&self) -> u64 {
        if self.drop_last { self.len / self.world_size } else { self.len.div_ceil(self.world_size) }
    }

    /// The batches that each rank gets in an epoch.
    pub fn batches(&self) -> u64 {
        let samples = self.samples_per_rank();
        if self.drop_last { samples / self.batch_size } else { samples.div_ceil(self.batch_size) }
    }

    /// The rank's own sample numbers in batch `number`.
    pub fn rows(&self, number: u64) -> Range<u64> {
        number * self.batch_size..((number + 1) * self.batch_size).min(self.samples_per_rank())
    }

    /// Where a rank's `row`th sample stands in the order that all ranks share.
    pub fn position(&self, rank: u64, row: u64) -> u64 {
        row * self.world_size + rank
    }

    /// Where the samples of a rank's batch stand in the shared order. Past its end, the order starts again.
    pub fn positions(&self, rank: u64, number: u64) -> impl Iterator<Item = u64> {
        let positions = self.rows(number).map(move |row| self.position(rank, row));
        positions.map(|position| if position < self.len { position } else { position % self.len })
    }

    /// The value of [`Sample::seed`](crate::Sample::seed) at `position`.
    pub fn sample_seed(&self, epoch: u64, position: u64) -> u64 {
        random_stream(Purpose::Sample, self.seed, epoch, position).next_u64()
    }

    /// The samples to try, in turn, in place of a bad one: every index once.
    pub fn substitutes(&self, epoch: u64, position: u64) -> impl Iterator<Item = u64> + use<> {
        let order =
            Permutation::new(self.len, random_stream(Purpose::Substitute, self.seed, epoch, position));
        (0..self.len).map(move |attempt| order.get(attempt))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::loader::shuffle::Shuffle;

    fn shuffled(len: u64, seed: u64, epoch: u64) -> Vec<u64> {
        let mut indices = Vec::from_iter(0..len);
        Shuffle::Plain(len).apply(seed, epoch, &mut indices);
        indices
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn ranks_share_an_epoch_evenly(
            len in 1..3000u64, batch_size in 1..70u64, world_size in 1..6u64, drop_last: bool, seed: u64,
        ) {
            let batching = Batching { len, batch_size, shuffle: true, drop_last, seed, world_size };
            let mut seen = vec![0; len as usize];
            for (rank, number) in (0..world_size).flat_map(|rank| (0..batching.batches()).map(move |n| (rank, n))) {
                let mut indices = Vec::from_iter(batching.positions(rank, number));
                Shuffle::Plain(len).apply(seed, 3, &mut indices);
                prop_assert!(!indices.is_empty() && (!drop_last || indices.len() as u64 == batch_size));
                for &index in &indices {
                    seen[index as usize] += 1;
                }
            }
            let total: u64 = seen.iter().sum();
            if drop_last {
                prop_assert!(seen.iter().all(|&count| count <= 1) && len - total < batch_size * world_size);
            } else {
                prop_assert!(seen.iter().all(|&count| count >= 1) && total - len < world_size);
            }
        }
    }

    #[test]
    fn every_order_of_a_small_set_is_about_equally_likely() {
        let mut counts = std::collections::HashMap::<_, f64>::new();
        for epoch in 0..12_000 {
            *counts.entry(shuffled(5, 1, epoch)).or_default() += 1.0;
        }
        let chi_squared: f64 = counts.values().map(|count| (count - 100.0).powi(2) / 100.0).sum();
        // The 99.9th percentile for 119 degrees of freedom is 172.
        assert!(counts.len() == 120 && chi_squared < 172.0, "{chi_squared}");
    }

    #[test]
    fn neighbours_in_a_large_shuffle_are_unrelated() {
        let mut counts = [0.0f64; 100];
        for pair in shuffled(60_000, 0, 0).windows(2) {
            counts[(pair[0] / 6000 * 10 + pair[1] / 6000) as usize] += 1.0;
        }
        let chi_squared: f64 = counts.iter().map(|count| (count - 600.0).powi(2) / 600.0).sum();
        // The 99.9th percentile for 81 degrees of freedom is 126.
        assert!(chi_squared < 126.0, "{chi_squared}");
    }

    #[test]
    fn the_next_epoch_is_not_the_next_seed() {
        assert_ne!(shuffled(100, 1, 0), shuffled(100, 0, 1));
    }
}
