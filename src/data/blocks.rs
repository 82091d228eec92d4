//! A shuffle for data that is decoded in blocks of many rows.
//!
//! Stored loader states and checkpoints rely on it: its results must never change.

use std::ops::Range;

use super::sampler::{Permutation, Purpose, random_stream};

/// How far apart the rows are that a shuffle in blocks brings together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mixing {
    /// The rows of a few large blocks. An epoch that was stored in format version 1 is finished like this.
    Local,
    /// Short runs of rows from all over the data.
    Spread,
}

/// Runs of neighbouring rows, and how many of them can be held at once. Each epoch puts the blocks in
/// a new order, and shuffles the rows of every so many together.
#[derive(Clone, Debug)]
pub struct Blocks {
    /// The row after each block's last.
    pub(crate) ends: Vec<u64>,
    pub(crate) together: usize,
}

impl Blocks {
    /// One block, whose order is a plain shuffle.
    pub fn whole(rows: usize) -> Self {
        Self { ends: vec![rows as u64], together: 1 }
    }

    /// Blocks of `size` rows, of which `together` can be held at once.
    #[cfg(feature = "internals")]
    pub fn even(rows: usize, size: usize, together: usize) -> Self {
        Self {
            ends: (1..=rows.div_ceil(size)).map(|count| rows.min(count * size) as u64).collect(),
            together,
        }
    }

    /// For a data set of only these rows, which are in rising order.
    pub fn of_rows(&self, rows: &[usize]) -> Self {
        let ends = self.ends.iter().map(|&end| rows.partition_point(|&row| (row as u64) < end) as u64);
        Self { ends: ends.collect(), ..*self }
    }

    /// One epoch's order.
    pub fn order(&self, seed: u64, epoch: u64, _mixing: Mixing) -> BlockOrder {
        let count = self.ends.len() as u64;
        let order = Permutation::new(count, random_stream(Purpose::Shuffle, seed, epoch, 0));
        let block =
            |block: usize| block.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[block];
        let blocks: Vec<_> = (0..count).map(|place| block(order.get(place) as usize)).collect();
        let mut starts = vec![0];
        blocks.iter().for_each(|block| starts.push(starts[starts.len() - 1] + block.end - block.start));
        let mut order = BlockOrder { epoch, blocks, starts, together: self.together, windows: Vec::new() };
        for window in 0..order.blocks.len().div_ceil(self.together) {
            let places = order.places(window);
            let random = random_stream(Purpose::Shuffle, seed, epoch, 1 + window as u64);
            order.windows.push(Permutation::new(places.end - places.start, random));
        }
        order
    }
}

/// Which row stands where in one epoch.
pub struct BlockOrder {
    pub(super) epoch: u64,
    blocks: Vec<Range<u64>>,
    /// Where each block would start if no rows were shuffled, and then the number of rows.
    starts: Vec<u64>,
    together: usize,
    windows: Vec<Permutation>,
}

impl BlockOrder {
    fn places(&self, window: usize) -> Range<u64> {
        self.starts[window * self.together]
            ..self.starts[((window + 1) * self.together).min(self.blocks.len())]
    }

    fn block_at(&self, place: u64) -> usize {
        self.starts.partition_point(|&start| start <= place) - 1
    }

    /// The row at `position`, which is below the number of rows.
    pub fn get(&self, position: u64) -> u64 {
        let window = self.block_at(position) / self.together;
        let start = self.places(window).start;
        let place = start + self.windows[window].get(position - start);
        let block = self.block_at(place);
        self.blocks[block].start + place - self.starts[block]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_row_comes_once_and_a_block_is_soon_finished(
            sizes in prop::collection::vec(0..40u64, 1..60), together in 1..8usize, seed: u64,
        ) {
            let ends: Vec<_> = (1..=sizes.len()).map(|count| sizes[..count].iter().sum::<u64>()).collect();
            let order = Blocks { ends: ends.clone(), together }.order(seed, 2, Mixing::Local);
            let (mut left, mut open, mut seen) = (sizes.clone(), HashSet::new(), HashSet::new());
            for row in (0..ends[ends.len() - 1]).map(|position| order.get(position)) {
                let block = ends.partition_point(|&end| end <= row);
                open.insert(block);
                prop_assert!(seen.insert(row) && open.len() <= together);
                left[block] -= 1;
                open.retain(|&block| left[block] > 0);
            }
            prop_assert!(left.iter().all(|&left| left == 0));
        }
    }
}
