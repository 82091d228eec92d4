//! The decoded rows that a process keeps, and which rows it decodes together.
//!
//! A store is asked for one cell at a time, and is not told the order. The rows of its own shuffle come from
//! a few [stripes](Striping) at a time. Any others are decoded in blocks of neighbouring rows. Each column's
//! latest rows show which of the two it is. That decides only how much is decoded, and never a value.
//!
//! A shuffle by shards reads from more places at once than there is room for blocks, so it names smaller windows.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::block::Decoded;
use super::sizes::{BLOCK_BYTES, CACHE_BYTES};
use crate::error::{ReadError, warn};
use crate::formats::blocks::Striping;

/// The number of rows in succession that are taken for a pattern.
const STREAK: u8 = 8;
/// The `scatter` from which the rows are taken not to follow the stripes.
const SCATTERED: u8 = 16;

/// Neighbouring rows of one row group.
pub(super) struct Block {
    pub group: usize,
    pub rows: Range<usize>,
}

/// A cell that is asked for, and where it lies.
pub(super) struct Request<'a> {
    pub row: usize,
    pub column: usize,
    pub block: &'a Block,
    /// The rows of the block's row group.
    pub group_rows: &'a Range<usize>,
}

/// A section, and the number of a stripe in it.
type Stripe = (usize, usize);

/// Rows that are decoded together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Unit {
    /// The block that starts at this row.
    Block(usize),
    /// What one row group has of a stripe.
    Stripe(Stripe, usize),
}

/// The order in which a column has lately been read.
#[derive(Clone, Default)]
struct AccessPattern {
    row: Option<usize>,
    /// The number of rows since the last that came before its predecessor.
    rising: u8,
    /// The stripe of each section's latest row, and how many of the section's rows in succession were in that
    /// stripe.
    sections: [(usize, u8); Striping::SECTIONS],
    /// A score that grows when a section leaves a stripe after a single row, and otherwise fades.
    scatter: u8,
}

impl AccessPattern {
    /// Notes a row. Returns the stripe that its section has left for good, since a window takes only one.
    fn follow(&mut self, row: usize, (section, stripe): Stripe) -> Option<Stripe> {
        match self.row.replace(row) {
            Some(last) if last == row => return None,
            Some(last) if last < row => self.rising = self.rising.saturating_add(1),
            _ => self.rising = 0,
        }
        let (last, streak) = self.sections[section];
        let has_left = last != stripe;
        self.sections[section] = (stripe, if has_left { 1 } else { streak.saturating_add(1) });
        self.scatter = if has_left && streak == 1 {
            (self.scatter + 3).min(2 * SCATTERED)
        } else {
            self.scatter.saturating_sub(1)
        };
        (has_left && streak >= STREAK).then_some((section, last))
    }

    fn follows_stripes(&self) -> bool {
        self.rising < STREAK && self.scatter < SCATTERED
    }
}

/// What has been read and evicted since the last check of how well the cache is used.
#[derive(Default)]
struct EvictionCounts {
    cells_read: usize,
    /// The units that were dropped for room, and the sum of their columns.
    units: usize,
    columns: usize,
}

#[derive(Default)]
pub(super) struct RowCache {
    /// The stripes of the shuffle, or `None` if the columns that are read fit in memory.
    striping: Option<Striping>,
    /// The row after each window's last, if the windows of a shuffle by shards take the place of the blocks.
    window_ends: Vec<u64>,
    /// The access pattern of each column.
    patterns: Vec<AccessPattern>,
    /// The decoded columns of each unit.
    units: BTreeMap<Unit, Vec<Option<Decoded>>>,
    oldest_first: VecDeque<Unit>,
    bytes: usize,
    evictions: EvictionCounts,
    has_warned: bool,
}

impl RowCache {
    /// Prepares for a shuffle with these stripes, or with none.
    pub fn expect(&mut self, striping: Option<&Striping>) {
        if self.striping.as_ref() != striping {
            let window_ends = std::mem::take(&mut self.window_ends);
            self.start_again(striping.cloned(), window_ends);
        }
    }

    /// Prepares for a shuffle by shards, whose windows end before these rows. Each lies within one row group.
    ///
    /// If there are several such shuffles, the smallest windows serve all.
    pub fn expect_windows(&mut self, ends: Vec<u64>) {
        if ends.len() > self.window_ends.len() {
            let striping = self.striping.take();
            self.start_again(striping, ends);
        }
    }

    fn start_again(&mut self, striping: Option<Striping>, window_ends: Vec<u64>) {
        *self = Self { striping, window_ends, has_warned: self.has_warned, ..Self::default() };
    }

    /// The neighbouring rows that are decoded with a cell: its window if there is one, and otherwise its block.
    fn neighbours(&self, request: &Request<'_>) -> Range<usize> {
        let window = self.window_ends.partition_point(|&end| end <= request.row as u64);
        match self.window_ends.get(window) {
            Some(&end) => {
                window.checked_sub(1).map_or(0, |before| self.window_ends[before] as usize)..end as usize
            }
            None => request.block.rows.clone(),
        }
    }

    /// Shows `then` the decoded rows that a cell is among. If they are not kept, `decode` is given their
    /// runs.
    pub fn with<T>(
        &mut self,
        request: &Request<'_>,
        decode: impl FnOnce(&[Range<usize>]) -> Result<Decoded, ReadError>,
        then: impl FnOnce(&Decoded) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        self.evictions.cells_read += 1;
        let (unit, other) = self.units_of(request);
        let cache = |unit| self.units.get(&unit)?.get(request.column)?.as_ref();
        if let Some(decoded) = cache(unit).or_else(|| cache(other?)) {
            return then(decoded);
        }
        let runs = match (unit, &self.striping) {
            (Unit::Stripe(stripe, _), Some(all)) => all.runs(stripe, request.group_rows.clone()).collect(),
            _ => vec![self.neighbours(request)],
        };
        then(self.add(unit, request.column, decode(&runs)?))
    }

    /// The unit that suits the order in which the cell's column is read, and any other that holds the cell.
    fn units_of(&mut self, request: &Request<'_>) -> (Unit, Option<Unit>) {
        let (row, column, block) = (request.row, request.column, Unit::Block(self.neighbours(request).start));
        let Some(stripe) = self.striping.as_ref().map(|all| all.stripe_of(row)) else {
            return (block, None);
        };
        self.patterns.resize(self.patterns.len().max(column + 1), AccessPattern::default());
        if let Some(finished) = self.patterns[column].follow(row, stripe) {
            self.drop_stripe(finished, column);
        }
        let stripe = Unit::Stripe(stripe, request.block.group);
        if self.patterns[column].follows_stripes() { (stripe, Some(block)) } else { (block, Some(stripe)) }
    }

    /// Drops one column of a stripe. The other columns may be behind, since a batch can be read column by
    /// column.
    fn drop_stripe(&mut self, stripe: Stripe, column: usize) {
        let drop_column = |_: &Unit, columns: &mut Vec<Option<Decoded>>| {
            self.bytes -=
                columns.get_mut(column).and_then(Option::take).map_or(0, |decoded| decoded.memory());
            columns.iter().all(Option::is_none)
        };
        let units = Unit::Stripe(stripe, 0)..=Unit::Stripe(stripe, usize::MAX);
        if self.units.extract_if(units, drop_column).count() > 0 {
            self.oldest_first.retain(|unit| self.units.contains_key(unit));
        }
    }

    fn add(&mut self, unit: Unit, column: usize, decoded: Decoded) -> &Decoded {
        self.bytes += decoded.memory();
        while self.bytes > CACHE_BYTES + BLOCK_BYTES
            && let Some(oldest) = self.oldest_first.pop_front_if(|oldest| *oldest != unit)
        {
            for decoded in self.units.remove(&oldest).into_iter().flatten().flatten() {
                self.bytes -= decoded.memory();
                self.evictions.columns += 1;
            }
            self.evictions.units += 1;
        }
        self.warn_if_wasteful();
        let columns = self.units.entry(unit).or_insert_with(|| {
            self.oldest_first.push_back(unit);
            Vec::new()
        });
        columns.resize_with(columns.len().max(column + 1), || None);
        columns[column].insert(decoded)
    }

    fn warn_if_wasteful(&mut self) {
        if self.evictions.units < 32 {
            return;
        }
        let EvictionCounts { cells_read, columns, .. } = std::mem::take(&mut self.evictions);
        if cells_read < 8 * columns && !std::mem::replace(&mut self.has_warned, true) {
            warn(
                "a block of Parquet rows is decoded for nearly every sample, which is slow; \
                 read the rows in order, or shuffle them with the data set's own `sampler()`",
            );
        }
    }
}
