//! Some rows of one column of one row group, decoded.

use std::ops::Range;

use parquet::errors::Result;

use super::Group;
use super::cells::{Cells, Found};
use super::cursor::Cursor;
use super::footer::{OpenFile, attempt};
use super::node::Node;
use super::pages::{Chunk, Pages};
use super::records::Records;
use crate::error::ReadError;
use crate::formats::ColumnKind;
use crate::storage::{Cell, Location};

/// One column of one row group.
#[derive(Clone, Copy)]
pub(super) struct GroupColumn<'a> {
    pub group: &'a Group,
    pub node: &'a Node,
    /// The column's kind, over all files.
    pub kind: &'a ColumnKind,
}

enum DecodedRows {
    Cells(Cells),
    Records(Records),
    /// Why the rows could not be decoded.
    Damaged(String),
}

pub(super) struct Decoded {
    /// The first row of each piece, in rising order.
    starts: Vec<usize>,
    pieces: Vec<DecodedRows>,
}

impl Decoded {
    /// Decodes `runs` of rows, which are in rising order. `pages` has what is known of each leaf's pages.
    ///
    /// Damage is part of the result, and fails the rows that it affects. An error of the operating system is
    /// returned instead, so that it is not kept.
    pub fn read(
        file: OpenFile<'_>,
        part: GroupColumn<'_>,
        runs: &[Range<usize>],
        pages: &mut [Pages],
    ) -> Result<Self, ReadError> {
        let (leaves, first) = (part.node.leaves(), part.group.rows.start);
        let start = || -> Vec<_> {
            let chunk = |place: usize| Chunk { file, about: &part.group.chunks[place] };
            leaves.iter().map(|leaf| Cursor::new(chunk(leaf.place), leaf)).collect()
        };
        let (mut decoded, mut cursors) = (Self { starts: Vec::new(), pieces: Vec::new() }, start());
        for run in runs {
            let mut row = run.start;
            while row < run.end {
                let mut step = row - first..run.end - first;
                let piece = match attempt(|| read_step(part, &mut cursors, pages, &mut step)) {
                    Ok(piece) => piece,
                    Err(ReadError::Corrupt { problem, errno: None }) => {
                        cursors = start();
                        DecodedRows::Damaged(problem)
                    }
                    Err(failure) => return Err(failure),
                };
                decoded.starts.push(row);
                decoded.pieces.push(piece);
                row = first + step.end;
            }
        }
        decoded.pieces.shrink_to_fit();
        Ok(decoded)
    }

    pub fn memory(&self) -> usize {
        let of_piece = |piece: &DecodedRows| match piece {
            DecodedRows::Cells(cells) => cells.memory(),
            DecodedRows::Records(records) => records.memory(),
            DecodedRows::Damaged(problem) => problem.len(),
        };
        size_of_val(&self.pieces[..]) + self.pieces.iter().map(of_piece).sum::<usize>()
    }

    /// Fills `cell` with one of the rows that were decoded from the file `table`. A failure is worded to
    /// follow the column's name.
    pub fn get(
        &self,
        node: &Node,
        row: usize,
        table: &Location,
        cell: &mut Cell,
    ) -> Result<Found, ReadError> {
        let piece = self.starts.partition_point(|&start| start <= row) - 1;
        let row = row - self.starts[piece];
        match &self.pieces[piece] {
            DecodedRows::Cells(cells) => {
                let (found, leaf) = (cells.get(row, cell)?, node.first_leaf());
                if let (Found::Value, Some(tensor)) = (found, &leaf.tensor) {
                    tensor.unfold(cell, leaf.read_as.width())?;
                }
                Ok(found)
            }
            DecodedRows::Records(records) => {
                records.get(node, row, table)?.store(cell);
                Ok(Found::Value)
            }
            DecodedRows::Damaged(problem) => Err(format!("cannot be read ({problem})").into()),
        }
    }
}

/// Shortens `step` to the rows that are read together, and reads them.
fn read_step(
    part: GroupColumn<'_>,
    cursors: &mut [Cursor<'_>],
    pages: &mut [Pages],
    step: &mut Range<usize>,
) -> Result<DecodedRows> {
    for (cursor, pages) in cursors.iter().zip(&mut *pages) {
        step.end = step.end.min(cursor.step_end(pages, step.start, part.group.rows.len())?);
    }
    let batches = cursors.iter_mut().zip(pages).map(|(cursor, pages)| cursor.read(pages, step.clone()));
    let mut batches = batches.collect::<Result<Vec<_>>>()?;
    Ok(match part.kind {
        ColumnKind::Nested => DecodedRows::Records(Records::new(part.node, batches)),
        _ => DecodedRows::Cells(Cells::new(part.node, batches.remove(0))),
    })
}
