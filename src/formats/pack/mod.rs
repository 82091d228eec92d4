//! Documents packed into rows of one length. A row is a few [spans](Span) of the stored tokens, and then padding.
//!
//! The spans of concatenated rows follow from the documents' ends. Those of [`best_fit`] are a table in the cache.

mod best_fit;
mod input;

use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use self::best_fit::Plan;
pub use self::input::PackInput;
use super::documents::{IGNORED, Id, NO_LOSS, View};
use super::store::{Column, ColumnKind, Store};
use crate::error::{Error, ReadError, Result};
use crate::storage::{Ahead, Cell, Files, Poll};
use crate::tensor::DType;

const MAX_LENGTH: usize = 1 << 26;
const COLUMNS: [&str; 3] = ["input_ids", "labels", "position_ids"];

/// How documents are arranged in rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packing {
    /// Documents follow each other, and are cut wherever a row ends. Only the last row is padded.
    #[default]
    Concatenate,
    /// Only a document that is longer than a row is cut. The rest are arranged so that they leave little to pad.
    BestFit,
}

/// How rows are made.
#[derive(Clone, Copy, Debug)]
pub struct PackOptions {
    /// The number of tokens in a row.
    pub length: usize,
    /// How documents are arranged.
    pub packing: Packing,
    /// The token that ends each document, and that rows are padded with.
    pub end_token: Option<u32>,
}

/// A document, or the part of one, in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    /// The number of its first stored token.
    start: u64,
    /// The number of its tokens, with the end token if that is added.
    len: u32,
    adds_end: bool,
}

/// Where documents end, once the end token is added to those that need it.
#[derive(Clone, Copy)]
struct Joined<'a> {
    /// The number of stored tokens up to each document's end.
    ends: &'a [u64],
    adds_end: bool,
}

impl Joined<'_> {
    /// The number of tokens before a document, added ones included.
    fn start(self, document: usize) -> u64 {
        let stored = document.checked_sub(1).map_or(0, |before| self.ends[before]);
        stored + if self.adds_end { document as u64 } else { 0 }
    }

    fn tokens(self) -> u64 {
        self.start(self.ends.len())
    }

    /// The document that has the token at `position`.
    fn document_at(self, position: u64) -> usize {
        let (mut low, mut high) = (0, self.ends.len());
        while high - low > 1 {
            let middle = low.midpoint(high);
            *(if self.start(middle) <= position { &mut low } else { &mut high }) = middle;
        }
        low
    }

    /// The part of `document` from `position` on, with at most `most` tokens.
    fn span(self, document: usize, position: u64, most: usize) -> Span {
        let left = self.start(document + 1) - position;
        let start = position - if self.adds_end { document as u64 } else { 0 };
        Span { start, len: left.min(most as u64) as u32, adds_end: self.adds_end && left <= most as u64 }
    }
}

/// Packed rows, as a store with the columns `input_ids`, `labels` and `position_ids`.
pub struct Packed {
    input: PackInput,
    options: PackOptions,
    adds_end: bool,
    plan: Option<Plan>,
    columns: [Column; 3],
}

impl Packed {
    /// Packs `input`. A table that this needs is kept in the cache at `cache`.
    pub fn open(
        input: PackInput,
        options: PackOptions,
        cache: Option<&Path>,
        poll: &mut Poll<'_>,
    ) -> Result<Self> {
        options.check()?;
        let adds_end = input.lacks_end(options.end_token);
        let columns = COLUMNS.map(|name| Column::new(name, ColumnKind::Numbers(DType::I64)));
        let mut packed = Self { input, options, adds_end, plan: None, columns };
        if packed.tokens() == 0 {
            return Err(Error::invalid("there are no tokens to pack"));
        }
        if options.packing == Packing::BestFit {
            packed.plan = Some(Plan::open(&packed, cache, poll)?);
        }
        Ok(packed)
    }

    /// The number of tokens in all rows, without the padding.
    pub fn tokens(&self) -> u64 {
        self.joined().tokens()
    }

    fn joined(&self) -> Joined<'_> {
        Joined { ends: self.input.ends(), adds_end: self.adds_end }
    }

    fn spans(&self, row: usize) -> Vec<Span> {
        if let Some(plan) = &self.plan {
            return plan.spans(row).collect();
        }
        let (joined, length, mut spans) = (self.joined(), self.options.length as u64, Vec::new());
        let (mut position, end) = (row as u64 * length, joined.tokens().min((row as u64 + 1) * length));
        let mut document = joined.document_at(position);
        while position < end {
            let span = joined.span(document, position, (end - position) as usize);
            spans.extend((span.len > 0).then_some(span));
            position += u64::from(span.len);
            document += 1;
        }
        spans
    }

    /// Fills the start of `row` with the tokens of `spans`, and returns their number.
    fn read_spans(&self, spans: &[Span], view: View, row: &mut [Id]) -> Result<usize, ReadError> {
        let stored = |span: &Span| (span.len - u32::from(span.adds_end)) as usize;
        let mut filled = 0;
        // Neighbours are read at once, and then moved apart to make room for their end tokens.
        for run in spans.chunk_by(|first, second| first.start + stored(first) as u64 == second.start) {
            let mut from = filled + run.iter().map(stored).sum::<usize>();
            self.input.read(run[0].start, view, &mut row[filled..from])?;
            filled += run.iter().map(|span| span.len as usize).sum::<usize>();
            let mut to = filled;
            for span in run.iter().rev() {
                (from, to) = (from - stored(span), to - span.len as usize);
                if from != to {
                    row.copy_within(from..from + stored(span), to);
                }
                if span.adds_end {
                    row[to + stored(span)] = self.end_id();
                }
            }
        }
        Ok(filled)
    }

    fn end_id(&self) -> Id {
        i64::from(self.options.end_token.unwrap_or(0)).to_ne_bytes()
    }

    /// Whether documents end within the spans, wherever the end token is.
    fn has_inner_ends(&self) -> bool {
        self.plan.is_none() && self.input.separator(self.options.end_token).is_some()
    }

    /// The place of each document's first token in a row, and then the place of the padding. `row` holds the tokens
    /// if the row [has inner ends](Self::has_inner_ends).
    fn starts(&self, spans: &[Span], row: &[Id]) -> Vec<usize> {
        let (mut starts, mut start, end_id) = (vec![0], 0, self.end_id());
        for span in spans {
            let end = start + span.len as usize;
            if self.has_inner_ends() {
                starts.extend((start + 1..end).filter(|&place| row[place - 1] == end_id));
            }
            starts.push(end);
            start = end;
        }
        starts
    }
}

impl PackOptions {
    /// Fails unless rows can be made with these options.
    pub fn check(self) -> Result<()> {
        if !(1..=MAX_LENGTH).contains(&self.length) {
            return Err(Error::invalid(format_args!("a row's length must be 1 to {MAX_LENGTH}")));
        }
        match self.end_token {
            Some(id @ NO_LOSS..) => Err(Error::invalid(format_args!("{id} is no token's id"))),
            _ => Ok(()),
        }
    }
}

#[inline(always)]
fn count_up(positions: &mut [Id]) {
    for (position, number) in positions.iter_mut().zip(0i64..) {
        *position = number.to_ne_bytes();
    }
}

impl Store for Packed {
    fn rows(&self) -> usize {
        self.plan
            .as_ref()
            .map_or_else(|| self.tokens().div_ceil(self.options.length as u64) as usize, Plan::rows)
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        self.write(row, column, cell.resized::<8>(self.options.length)?.as_flattened_mut()).map(drop)
    }

    fn write(&self, row: usize, column: usize, place: &mut [u8]) -> Result<bool, ReadError> {
        let (spans, row) = (self.spans(row), place.as_chunks_mut().0);
        match column {
            0 => {
                let filled = self.read_spans(&spans, View::IdsBeforeLabels, row)?;
                row[filled..].fill(self.end_id());
            }
            1 => {
                let filled = self.read_spans(&spans, View::Labels, row)?;
                row[filled..].fill(IGNORED.to_ne_bytes());
                for start in self.starts(&spans, row).into_iter().filter(|&start| start < filled) {
                    row[start] = IGNORED.to_ne_bytes();
                }
            }
            _ => {
                if self.has_inner_ends() {
                    self.read_spans(&spans, View::Ids, row)?;
                }
                // The padding counts as one more document, so that no real token attends to it.
                let mut starts = self.starts(&spans, row);
                starts.push(row.len());
                for document in starts.windows(2) {
                    pulp::Arch::new().dispatch(|| count_up(&mut row[document[0]..document[1]]));
                }
            }
        }
        Ok(true)
    }

    fn describe(&self, row: usize) -> String {
        let first = self.spans(row)[0];
        // A span that is only the end token starts where its document ends.
        let token = first.start + u64::from(first.len > u32::from(first.adds_end));
        let document = self.input.ends().partition_point(|&end| end < token);
        format!("row {row}, which starts in {}", self.input.describe(document))
    }

    fn fetch_ahead(&self, row: usize, column: usize, ahead: &mut Ahead) {
        for span in self.spans(row).into_iter().filter(|_| column == 0) {
            self.input.fetch_ahead(span.start, span.len as usize, ahead);
        }
    }

    fn files(&self) -> Option<&Files> {
        self.input.store().files()
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        let PackOptions { length, packing, end_token } = self.options;
        for number in [length as u64, packing as u64, end_token.map_or(u64::MAX, u64::from)] {
            hasher.update(&number.to_le_bytes());
        }
        self.input.store().hash_into(hasher)
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.input.store().hash_contents(hasher)
    }
}
