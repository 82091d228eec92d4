//! Decoded rows that are each a number, an array, a text or a file.

use std::ops::Range;

use super::cursor::LeafRows;
use super::node::Node;
use super::scalar::{Leaf, nan_of};
use super::values::LeafValues;
use crate::storage::Cell;

/// The problem of a value that is out of range, worded to follow the column's name.
pub(super) const UNFIT: &str = "has a value that does not fit a 64-bit integer";

/// What a row holds in one column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Value,
    Null,
    /// A list with a null in it, which is no array.
    NullInList,
    /// Lists of different lengths, which are no array.
    RaggedLists,
    /// A number that does not fit the column's type.
    Unfit,
}

impl Found {
    /// Fails unless the row holds a value or a null. A failure is worded to follow the column's name.
    pub fn checked(self) -> Result<Self, &'static str> {
        match self {
            Self::Value | Self::Null => Ok(self),
            Self::NullInList => Err("has a missing value"),
            Self::RaggedLists => Err("is a list of lists of different lengths"),
            Self::Unfit => Err(UNFIT),
        }
    }
}

#[derive(Default)]
pub(super) struct Cells {
    /// Each row's contents. There are no ends if each row is one number.
    values: LeafValues,
    /// The number of bytes in a number, or 0 for text and files.
    width: usize,
    /// The number of levels of lists in a row.
    depth: usize,
    /// The rows' shapes, with `depth` extents for each.
    shapes: Vec<u32>,
    /// The rows that have no sound value, in rising order.
    faults: Vec<(u32, Found)>,
}

impl Cells {
    /// Makes cells of the rows in `batch`. `node` is a leaf, within any number of lists.
    pub fn new(mut node: &Node, batch: LeafRows) -> Self {
        let mut lists = Vec::new();
        while let Node::List { defined, item, .. } = node {
            lists.push(*defined);
            node = item;
        }
        let leaf = node.first_leaf();
        let mut cells = Self { width: leaf.read_as.width(), depth: lists.len(), ..Self::default() };
        let has_gaps =
            batch.defined.iter().fold(false, |has_gaps, &level| has_gaps | (level != leaf.defined));
        if has_gaps || !batch.values.unfit.is_empty() {
            cells.add_with_gaps(leaf, &lists, &batch);
        } else {
            cells.values = batch.values;
            let mut end = 0;
            while cells.depth > 0 && end < batch.repeated.len() {
                let levels = row_at(&batch.repeated, end);
                end = levels.end;
                cells.values.ends.push(end * cells.width);
                let fault = cells.add_shape(&lists, &batch.defined[levels.clone()], &batch.repeated[levels]);
                if let Some(fault) = fault {
                    cells.faults.push((cells.values.ends.len() as u32 - 1, fault));
                }
            }
        }
        cells.values.bytes.shrink_to_fit();
        cells.values.ends.shrink_to_fit();
        cells.shapes.shrink_to_fit();
        cells.faults.shrink_to_fit();
        cells
    }

    fn add_with_gaps(&mut self, leaf: &Leaf, lists: &[i16], batch: &LeafRows) {
        let nan = nan_of(&leaf.read_as.kind());
        // A lower level says that there is no element, because a list is empty or null.
        let element = lists.last().map_or(0, |empty| empty + 1);
        let (mut row, mut end, mut place) = (0, 0, 0);
        while end < batch.defined.len() {
            let levels = row_at(&batch.repeated, end);
            end = levels.end;
            let defined = &batch.defined[levels.clone()];
            let mut fault = self.add_shape(lists, defined, &batch.repeated[levels]);
            for &level in defined.iter().filter(|&&level| level >= element) {
                if level == leaf.defined {
                    self.values.bytes.extend_from_slice(batch.values.get(place, self.width));
                    if batch.values.unfit.binary_search(&place).is_ok() {
                        fault = Some(Found::Unfit);
                    }
                    place += 1;
                } else if let Some(nan) = &nan {
                    self.values.bytes.extend_from_slice(nan);
                } else {
                    self.values.bytes.resize(self.values.bytes.len() + self.width, 0);
                    fault = Some(if lists.is_empty() { Found::Null } else { Found::NullInList });
                }
            }
            if self.depth > 0 || self.width == 0 {
                self.values.ends.push(self.values.bytes.len());
            }
            if let Some(fault) = fault {
                self.faults.push((row, fault));
            }
            row += 1;
        }
    }

    fn add_shape(&mut self, lists: &[i16], defined: &[i16], repeated: &[i16]) -> Option<Found> {
        if lists.is_empty() {
            return None;
        }
        let start = self.shapes.len();
        self.shapes.resize(start + self.depth, 0);
        let shape = &mut self.shapes[start..];
        ShapeFinder { lists, defined, repeated, at: 0, shape, known: 0 }.list(0).err()
    }

    pub fn memory(&self) -> usize {
        self.values.memory() + size_of_val(&self.shapes[..]) + size_of_val(&self.faults[..])
    }

    pub fn get(&self, row: usize, cell: &mut Cell) -> Result<Found, &'static str> {
        if let Ok(at) = self.faults.binary_search_by_key(&row, |&(row, _)| row as usize) {
            return Ok(self.faults[at].1);
        }
        cell.set(self.values.get(row, if self.depth == 0 { self.width } else { 0 }));
        if self.depth > 0 {
            cell.shape
                .extend(self.shapes[row * self.depth..][..self.depth].iter().map(|&extent| extent as usize));
            if cell.shape.iter().product::<usize>() * self.width != cell.bytes.len() {
                return Err("is damaged");
            }
        }
        Ok(Found::Value)
    }
}

/// The levels of the row that starts at `start`.
pub(super) fn row_at(repeated: &[i16], start: usize) -> Range<usize> {
    let rest = &repeated[start + 1..];
    start..start + 1 + rest.iter().position(|&level| level == 0).unwrap_or(rest.len())
}

/// Finds the shape of one row.
struct ShapeFinder<'a> {
    /// The definition level of an empty list, at each depth.
    lists: &'a [i16],
    defined: &'a [i16],
    repeated: &'a [i16],
    /// The place of the next level.
    at: usize,
    shape: &'a mut [u32],
    /// A bit for each depth at which a list has been measured.
    known: u128,
}

impl ShapeFinder<'_> {
    fn list(&mut self, depth: usize) -> Result<(), Found> {
        let (level, next_item) = (self.defined[self.at], depth as i16 + 1);
        let mut len = 0;
        if level < self.lists[depth] {
            return Err(if depth == 0 { Found::Null } else { Found::NullInList });
        } else if level == self.lists[depth] {
            self.at += 1;
        } else if self.lists.len() == 1 {
            len = self.defined.len();
        } else if depth + 1 == self.lists.len() {
            len = 1 + self.repeated[self.at + 1..].iter().take_while(|&&level| level == next_item).count();
            self.at += len;
        } else {
            while len == 0 || self.repeated.get(self.at) == Some(&next_item) {
                self.list(depth + 1)?;
                len += 1;
            }
        }
        if self.known >> depth & 1 == 1 && self.shape[depth] != len as u32 {
            return Err(Found::RaggedLists);
        }
        self.known |= 1 << depth;
        self.shape[depth] = len as u32;
        Ok(())
    }
}
