//! One epoch's order, in a shuffle that reads a few shards at a time.
//!
//! The epoch's positions are dealt in turn to a fixed number of *lanes*. The shards are shuffled and laid end to end,
//! and each lane gets an equal stretch of them. A lane reads one shard at a time, and that shard's rows in random
//! order. Ranks take positions in turn too, so a rank has lanes of its own if the world size divides their number.
//!
//! Wherever a shard is divided, each part is a run of neighbouring rows, so that no bytes are needed for both.
//!
//! Stored loader states rely on it: its results must never change.

use std::collections::VecDeque;
use std::ops::Range;

use super::digest::digest_words;
use super::mixture::permutation;
use crate::formats::ShardTable;

/// How many of the positions below `end` are dealt to `lane`.
pub(super) fn dealt_to(lane: u64, lanes: u64, end: u64) -> u64 {
    end / lanes + u64::from(lane < end % lanes)
}

/// Which row stands where in one epoch.
pub(super) struct ShardOrder {
    key: u64,
    lanes: u64,
    /// For each lane and each window that it reads, the lane's samples up to the window's end, and the window's
    /// first row.
    windows: Vec<Vec<(u64, u64)>>,
}

/// Sorts `items` into an order that depends on `key` and on their numbers.
fn shuffled<T>(items: impl Iterator<Item = T>, key: [u64; 2], number: impl Fn(&T) -> u64) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_cached_key(|item| digest_words([key[0], key[1], number(item)]));
    items
}

/// Removes so many `rows` from the front of `runs`, and returns them.
fn take(runs: &mut VecDeque<Range<u64>>, mut rows: u64) -> VecDeque<Range<u64>> {
    let mut taken = VecDeque::new();
    while rows > 0
        && let Some(run) = runs.pop_front()
    {
        let end = run.end.min(run.start + rows);
        taken.push_back(run.start..end);
        rows -= end - run.start;
        if end < run.end {
            runs.push_front(end..run.end);
        }
    }
    taken
}

/// Moves a lane's first rows to its end, so that it changes shards after `rows` samples.
///
/// Otherwise lanes over equal shards could all need a new one at the same moment.
fn change_shards_after(rows: u64, runs: &mut VecDeque<Range<u64>>) {
    let mut end = 0;
    for number in 1..runs.len() {
        end += runs[number - 1].end - runs[number - 1].start;
        if end >= rows {
            let first = take(runs, end - rows);
            runs.extend(first);
            return;
        }
    }
}

impl ShardOrder {
    pub fn new(table: &ShardTable, lanes: u64, key: u64) -> Self {
        let mut shards = VecDeque::from(shuffled(table.shards(), [key, 0], |shard| shard.start));
        let (rows, used) = (table.rows(), lanes.min(table.rows()));
        let mean = rows / shards.len().max(1) as u64;
        let mut windows = vec![Vec::new(); used as usize];
        for lane in shuffled(0..used, [key, 1], |&lane| lane) {
            let mut runs = take(&mut shards, dealt_to(lane, lanes, rows));
            let delay = u128::from(mean) * u128::from(lane + 1) / u128::from(lanes);
            change_shards_after(delay as u64, &mut runs);
            let mut end = 0;
            for run in runs {
                for window in shuffled(table.windows(run), [key, 2], |window| window.start) {
                    end += window.end - window.start;
                    windows[lane as usize].push((end, window.start));
                }
            }
        }
        Self { key, lanes, windows }
    }

    pub fn key(&self) -> u64 {
        self.key
    }

    /// The row at `position`, which is below the number of rows.
    pub fn get(&self, position: u64) -> u64 {
        let (windows, turn) = (&self.windows[(position % self.lanes) as usize], position / self.lanes);
        let window = windows.partition_point(|&(end, _)| end <= turn);
        let (start, (end, row)) =
            (window.checked_sub(1).map_or(0, |before| windows[before].0), windows[window]);
        row + permutation(end - start, [self.key, row]).get(turn - start)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_row_comes_once_and_few_shards_are_entered_again(
            sizes in prop::collection::vec(0..30u64, 1..50), lanes in 1..20u64, window in 1..40usize, key: u64,
        ) {
            let ends: Vec<_> = (1..=sizes.len()).map(|count| sizes[..count].iter().sum::<u64>()).collect();
            let rows = ends[ends.len() - 1];
            let table = ShardTable::new(ends.clone()).with_windows(&Vec::from_iter((0..rows).step_by(window)));
            let order = ShardOrder::new(&table, lanes, key);
            let (mut seen, mut open, mut entered) = (BTreeSet::new(), vec![None; lanes as usize], 0);
            for position in 0..rows {
                let row = order.get(position);
                prop_assert!(row < rows && seen.insert(row));
                let shard = Some(ends.partition_point(|&end| end <= row));
                entered += u64::from(std::mem::replace(&mut open[(position % lanes) as usize], shard) != shard);
            }
            prop_assert!(entered < table.shards().count() as u64 + 2 * lanes);
        }
    }

    #[test]
    fn lanes_over_equal_shards_change_them_one_at_a_time() {
        let order = ShardOrder::new(&ShardTable::new((1..=64).map(|shard| shard * 80).collect()), 8, 5);
        let is_change = |&position: &u64| order.get(position) / 80 != order.get(position - 8) / 80;
        let changes = Vec::from_iter((8..64 * 80).filter(is_change));
        assert!(changes.windows(2).all(|pair| (70..90).contains(&(pair[1] - pair[0]))), "{changes:?}");
    }

    #[test]
    fn a_billion_rows_need_only_their_shards() {
        let table = ShardTable::new((1..=100_000).map(|shard| shard * 10_000).collect());
        let order = ShardOrder::new(&table, 16, 1);
        assert!(order.windows.iter().map(Vec::len).sum::<usize>() <= 100_032);
        let last = BTreeSet::from_iter((999_999_000..1_000_000_000).map(|position| order.get(position)));
        assert_eq!(last.len(), 1000);
        assert_eq!(BTreeSet::from_iter(last.iter().map(|row| row / 10_000)).len(), 16);
    }
}
