//! Which rows of a data set are stored together, for a shuffle that reads a few shards at a time.
//!
//! Stored loader states rely on it: its results must never change.

use std::ops::Range;

/// A file with more rows or bytes than these is cut into several shards.
#[cfg(feature = "images")]
const WHOLE_FILE: (u64, u64) = (1 << 16, 2 << 30);
/// The most bytes in each shard of a file that is cut.
#[cfg(feature = "images")]
const CUT_BYTES: u64 = 64 << 20;

/// The shards of a data set. Each is a run of rows, and none is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShardTable {
    /// The row after each shard's last.
    ends: Vec<u64>,
    /// The row after each window's last. A shard is read one window at a time. Most formats can read a shard's rows
    /// in any order, and then it is one window.
    window_ends: Vec<u64>,
}

/// Sorts the ends of some runs of rows, and leaves out those of empty runs.
fn tidied(mut ends: Vec<u64>) -> Vec<u64> {
    ends.sort_unstable();
    ends.dedup();
    ends.retain(|&end| end > 0);
    ends
}

impl ShardTable {
    /// The shards that end before these rows.
    pub fn new(ends: Vec<u64>) -> Self {
        let ends = tidied(ends);
        Self { window_ends: ends.clone(), ends }
    }

    /// One shard for each file, which is given by its rows and its bytes, and several for a very large one.
    #[cfg(feature = "images")]
    pub(crate) fn of_files(files: impl Iterator<Item = (usize, u64)>) -> Self {
        let (mut ends, mut start) = (Vec::new(), 0);
        for (rows, bytes) in files {
            let rows = rows as u64;
            let is_whole = rows <= WHOLE_FILE.0 && bytes <= WHOLE_FILE.1;
            let parts = if is_whole { 1 } else { bytes.div_ceil(CUT_BYTES).min(rows).max(1) };
            let end = |part| start + (u128::from(rows) * u128::from(part) / u128::from(parts)) as u64;
            ends.extend((1..=parts).map(end));
            start += rows;
        }
        Self::new(ends)
    }

    /// Moves each shard's end on to the next of `allowed`, which rise and include the last row's end.
    #[cfg(feature = "parquet")]
    pub(crate) fn ending_at(self, allowed: &[u64]) -> Self {
        let moved = |&end: &u64| allowed[allowed.partition_point(|&other| other < end)];
        Self::new(self.ends.iter().map(moved).collect())
    }

    /// Cuts the shards into windows that end before these rows.
    pub fn with_windows(self, ends: &[u64]) -> Self {
        Self { window_ends: tidied([&self.ends[..], ends].concat()), ..self }
    }

    /// The shards of a data set that has only some of the rows, in rising order. `count_below` says how many of
    /// those come before a row.
    pub fn of_rows(&self, count_below: impl Fn(u64) -> u64) -> Self {
        let moved = |ends: &[u64]| tidied(ends.iter().map(|&end| count_below(end)).collect());
        Self { ends: moved(&self.ends), window_ends: moved(&self.window_ends) }
    }

    /// Adds the shards of a data set whose rows follow these.
    pub fn append(&mut self, other: &Self) {
        let rows = self.rows();
        self.ends.extend(other.ends.iter().map(|end| rows + end));
        self.window_ends.extend(other.window_ends.iter().map(|end| rows + end));
    }

    /// The number of rows in all shards.
    pub fn rows(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The rows of each shard.
    pub(crate) fn shards(&self) -> impl Iterator<Item = Range<u64>> {
        std::iter::once(&0).chain(&self.ends).zip(&self.ends).map(|(&start, &end)| start..end)
    }

    /// What each window has of `rows`, which are not empty.
    pub(crate) fn windows(&self, rows: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let [first, last] =
            [rows.start, rows.end - 1].map(|row| self.window_ends.partition_point(|&end| end <= row));
        let cuts = self.window_ends[first..last].iter().copied();
        let starts = std::iter::once(rows.start).chain(cuts.clone());
        starts.zip(cuts.chain([rows.end])).map(|(start, end)| start..end)
    }

    /// The numbers that tell this table from any other.
    pub(crate) fn words(&self) -> impl Iterator<Item = u64> {
        self.ends.iter().chain(&self.window_ends).copied()
    }
}

#[cfg(all(test, feature = "parquet"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_very_large_file_is_cut() {
        let files = [(10, 1 << 30), (0, 5), (100_000, 1 << 20), (90_000, 130 << 20), (2, 3 << 30)];
        let table = ShardTable::of_files(files.into_iter());
        assert_eq!(table.ends, [10, 100_010, 130_010, 160_010, 190_010, 190_011, 190_012]);
        let groups = [10, 100_010, 170_000, 190_010, 190_012];
        assert_eq!(table.ending_at(&groups).ends, groups);
    }
}
