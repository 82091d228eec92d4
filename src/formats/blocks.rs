//! A shuffle for data that is decoded in blocks of many rows.
//!
//! An epoch is a series of windows. A window's rows fit in memory, and are shuffled together.
//!
//! Stored loader states and checkpoints rely on it: its results must never change.

use std::ops::Range;

use crate::random::{Permutation, Purpose, random_stream};

/// How far apart the rows are that a shuffle in blocks brings together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Mixing {
    /// The rows of a few large blocks. An epoch that was stored in format version 1 is finished like this.
    Local,
    /// Short runs of rows from all over the data.
    Spread,
}

/// The number of runs in a stripe. More would mix better, and would decompress each page more often.
const RUNS: usize = 16;

/// Cuts data into sections of equal size, and deals each section's short runs of rows in turn to one
/// stripe for each window. A window takes one stripe of every section.
///
/// The stripes do not depend on the seed, so a reader that is asked for one row knows which other rows
/// will follow, and decodes them in the same pass.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
pub(crate) struct Striping {
    /// The row after each section's last.
    ends: Vec<usize>,
    windows: usize,
}

#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
impl Striping {
    /// The number of sections. Each epoch combines their stripes in a new way.
    pub const SECTIONS: usize = 16;

    /// Makes the stripes for data in `parts`, each given by its rows and its bytes.
    pub fn new(parts: &[(usize, usize)], window_bytes: usize) -> Self {
        let total: u128 = parts.iter().map(|&(_, bytes)| bytes as u128).sum();
        let (mut ends, mut rows_before, mut bytes_before) = (Vec::new(), 0, 0);
        let mut cuts =
            (1..Self::SECTIONS).map(|section| total * section as u128 / Self::SECTIONS as u128).peekable();
        for &(rows, bytes) in parts {
            while let Some(cut) = cuts.next_if(|&cut| cut < bytes_before + bytes as u128) {
                ends.push(rows_before + ((cut - bytes_before) * rows as u128 / bytes as u128) as usize);
            }
            rows_before += rows;
            bytes_before += bytes as u128;
        }
        ends.push(rows_before);
        let windows = total.div_ceil(window_bytes as u128).min(rows_before as u128).max(1) as usize;
        Self { ends, windows }
    }

    /// A section's rows, and the number of rows in each of its runs.
    fn section(&self, section: usize) -> (Range<usize>, usize) {
        let rows = section.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[section];
        let run = (rows.len() / (RUNS * self.windows)).max(1);
        (rows, run)
    }

    /// The section that holds `row`, and the number of its stripe there.
    pub fn stripe_of(&self, row: usize) -> (usize, usize) {
        let section = self.ends.partition_point(|&end| end <= row);
        let (rows, run) = self.section(section);
        (section, (row - rows.start) / run % self.windows)
    }

    /// The runs of a stripe, as far as they lie `within` these rows.
    pub fn runs(
        &self,
        (section, stripe): (usize, usize),
        within: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let (rows, run) = self.section(section);
        let (step, end) = (run * self.windows, rows.end.min(within.end));
        let first = rows.start + within.start.saturating_sub(rows.start) / step * step + stripe * run;
        let runs = (first..end).step_by(step).map(move |start| start.max(within.start)..end.min(start + run));
        runs.filter(|run| !run.is_empty())
    }
}

/// How to shuffle data that is too large to hold.
#[derive(Clone, Debug)]
pub struct Blocks {
    rows: u64,
    /// The blocks that [`Mixing::Local`] shuffles. With none, the order is that of [`Blocks::whole`].
    local: Option<Local>,
    /// The runs of each stripe of each section, which [`Mixing::Spread`] shuffles. With none, the order is the
    /// local one.
    sections: Vec<Vec<Vec<Range<u64>>>>,
}

/// The blocks of a local shuffle. Each epoch puts them in a new order, and makes a window of every `together`.
#[derive(Clone, Debug)]
struct Local {
    /// The row after each block's last.
    ends: Vec<u64>,
    together: usize,
}

impl Blocks {
    /// One block, whose order is a plain shuffle.
    pub fn whole(rows: usize) -> Self {
        Self { rows: rows as u64, local: None, sections: Vec::new() }
    }

    /// Blocks of `size` rows, of which `together` can be held at once.
    #[cfg(feature = "internals")]
    pub fn even(rows: usize, size: usize, together: usize) -> Self {
        let ends = (1..=rows.div_ceil(size)).map(|count| rows.min(count * size) as u64).collect();
        Self::striped(&Striping::new(&[(rows, rows)], size * together)).with_local_order(ends, together)
    }

    /// Data whose windows are made of these stripes.
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    pub(crate) fn striped(striping: &Striping) -> Self {
        let rows = striping.ends[striping.ends.len() - 1];
        let runs =
            |stripe| striping.runs(stripe, 0..rows).map(|run| run.start as u64..run.end as u64).collect();
        let stripes = |section| (0..striping.windows).map(|stripe| runs((section, stripe))).collect();
        Self { sections: (0..striping.ends.len()).map(stripes).collect(), ..Self::whole(rows) }
    }

    /// Makes [`Mixing::Local`] shuffle the rows of so many blocks `together`. `ends` has the row after each
    /// block's last.
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    pub(crate) fn with_local_order(self, ends: Vec<u64>, together: usize) -> Self {
        Self { local: Some(Local { ends, together }), ..self }
    }

    /// Whether an epoch of format version 1 was shuffled in blocks. If it was not, it is finished like that
    /// of a data set that has no blocks.
    pub fn has_local_order(&self) -> bool {
        self.local.is_some()
    }

    /// The shuffle for a data set of only these rows, which are in rising order.
    pub fn of_rows(&self, rows: &[usize]) -> Self {
        let place = |row: u64| rows.partition_point(|&other| (other as u64) < row) as u64;
        let mut part = Self { rows: place(self.rows), ..self.clone() };
        for end in part.local.iter_mut().flat_map(|local| &mut local.ends) {
            *end = place(*end);
        }
        for run in part.sections.iter_mut().flatten().flatten() {
            *run = place(run.start)..place(run.end);
        }
        part
    }

    /// One epoch's order.
    pub fn order(&self, seed: u64, epoch: u64, mixing: Mixing) -> BlockOrder {
        let shuffle = |len: u64, stream: u64| {
            Permutation::new(len, random_stream(Purpose::Shuffle, seed, epoch, stream))
        };
        let mut order = BlockOrder { epoch, runs: Vec::new(), windows: Vec::new() };
        if mixing == Mixing::Spread && !self.sections.is_empty() {
            // The windows count their streams up from 1, so the sections count theirs down from the top.
            let windows = self.sections[0].len() as u64;
            let turns: Vec<_> =
                (0..self.sections.len()).map(|at| shuffle(windows, u64::MAX - at as u64)).collect();
            for window in 0..windows {
                let stripes = self.sections.iter().zip(&turns);
                let runs = stripes.flat_map(|(stripes, turns)| &stripes[turns.get(window) as usize]);
                order.add_window(runs.cloned(), shuffle);
            }
        } else if let Some(Local { ends, together }) = &self.local {
            let turns = shuffle(ends.len() as u64, 0);
            let block = |block: usize| block.checked_sub(1).map_or(0, |before| ends[before])..ends[block];
            let blocks: Vec<_> = (0..ends.len() as u64).map(|turn| block(turns.get(turn) as usize)).collect();
            for window in blocks.chunks(*together) {
                order.add_window(window.iter().cloned(), shuffle);
            }
        } else {
            order.add_window(std::iter::once(0..self.rows), shuffle);
        }
        order
    }
}

/// Which row stands where in one epoch.
pub struct BlockOrder {
    pub(crate) epoch: u64,
    /// The position at which each run would start if no rows were shuffled, and its first row.
    runs: Vec<(u64, u64)>,
    /// The positions that each window takes, and how it shuffles them.
    windows: Vec<(Range<u64>, Permutation)>,
}

impl BlockOrder {
    fn add_window(
        &mut self,
        runs: impl Iterator<Item = Range<u64>>,
        shuffle: impl Fn(u64, u64) -> Permutation,
    ) {
        let start = self.windows.last().map_or(0, |(positions, _)| positions.end);
        let mut end = start;
        for run in runs {
            self.runs.push((end, run.start));
            end += run.end - run.start;
        }
        self.windows.push((start..end, shuffle(end - start, 1 + self.windows.len() as u64)));
    }

    /// The row at `position`, which is below the number of rows.
    pub fn get(&self, position: u64) -> u64 {
        let window = self.windows.partition_point(|(positions, _)| positions.end <= position);
        let (positions, shuffle) = &self.windows[window];
        let place = positions.start + shuffle.get(position - positions.start);
        let (start, row) = self.runs[self.runs.partition_point(|&(start, _)| start <= place) - 1];
        row + place - start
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
            let whole = Blocks::whole(ends[ends.len() - 1] as usize);
            let order = whole.with_local_order(ends.clone(), together).order(seed, 2, Mixing::Local);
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

        #[test]
        fn every_row_comes_once_and_a_section_gives_one_stripe_after_another(
            parts in prop::collection::vec((1..300usize, 0..500usize), 1..9), step in 1..4usize, seed: u64,
        ) {
            let striping = Striping::new(&parts, 200);
            let rows: Vec<_> = (0..parts.iter().map(|part| part.0).sum()).step_by(step).collect();
            let order = Blocks::striped(&striping).of_rows(&rows).order(seed, 2, Mixing::Spread);
            let (mut seen, mut begun) = (HashSet::new(), HashSet::new());
            let mut current = [None; Striping::SECTIONS];
            for row in (0..rows.len() as u64).map(|position| rows[order.get(position) as usize]) {
                let (section, stripe) = striping.stripe_of(row);
                prop_assert!(seen.insert(row));
                prop_assert_eq!(striping.runs((section, stripe), row..row + 1).next(), Some(row..row + 1));
                let goes_on = current[section].replace(stripe) == Some(stripe);
                prop_assert!(goes_on || begun.insert((section, stripe)));
            }
        }
    }

    #[test]
    fn a_whole_is_shuffled_alike_under_both_mixings() {
        let rows = |mixing| {
            let order = Blocks::whole(50).order(7, 1, mixing);
            Vec::from_iter((0..50).map(|position| order.get(position)))
        };
        let block = Blocks::whole(50).with_local_order(vec![50], 1).order(7, 1, Mixing::Local);
        assert_eq!(rows(Mixing::Spread), rows(Mixing::Local));
        assert_eq!(rows(Mixing::Local), Vec::from_iter((0..50).map(|position| block.get(position))));
    }
}
