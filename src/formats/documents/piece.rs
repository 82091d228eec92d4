//! One file of the cache: the ids of some documents, then where each ends, then where each came from.

use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::storage::{Draft, Entry, write_footer};

/// The factor by which each later document moves an earlier one's share of a digest. It is odd.
const DIGEST_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Where a document came from, within its piece.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    /// The number of the file among those that the piece was made of.
    pub file: u32,
    /// The number of lines or rows that the piece has of that file before this one.
    pub line: u32,
}

/// What is known about a run of documents. It does not depend on how they are divided into pieces.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub documents: u64,
    pub tokens: u64,
    /// A hash of all the documents, in their order.
    pub digest: u64,
    /// The token that every document ends with, if there is one.
    pub common_end: Option<u32>,
    /// The number of bad lines that were left out.
    pub skipped: u64,
}

impl Totals {
    pub fn append(&mut self, later: Self) {
        if self.documents == 0 {
            self.common_end = later.common_end;
        } else if later.documents > 0 && later.common_end != self.common_end {
            self.common_end = None;
        }
        let shift = DIGEST_STEP.wrapping_pow(later.documents as u32);
        self.digest = self.digest.wrapping_mul(shift).wrapping_add(later.digest);
        self.documents += later.documents;
        self.tokens += later.tokens;
        self.skipped += later.skipped;
    }
}

/// The footer of a piece.
#[derive(Default, Serialize, Deserialize)]
pub struct Piece {
    pub totals: Totals,
    /// Whether an id takes four bytes, and not two.
    pub is_wide: bool,
    /// The first bad line, and what is wrong with it.
    pub first_bad: Option<(Place, String)>,
    /// The number of lines or rows that were read, blank and bad ones included.
    pub lines: u64,
    /// The bytes of the files up to the piece's end, or `None` if no piece of them follows.
    pub next: Option<u64>,
}

impl Entry<Piece> {
    /// The start of the table of ends, which the table of places follows.
    fn tables(&self) -> u64 {
        self.body_len - 16 * self.footer.totals.documents
    }

    /// The number of the piece's tokens up to each document's end.
    pub(super) fn ends(&self) -> io::Result<Vec<u64>> {
        let mut ends = vec![0; self.footer.totals.documents as usize];
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut ends), self.tables())?;
        Ok(ends)
    }

    pub(super) fn place(&self, document: u64) -> io::Result<Place> {
        let (mut place, start) = ([0u32; 2], self.tables() + 8 * (self.footer.totals.documents + document));
        self.file.read_exact_at(bytemuck::bytes_of_mut(&mut place), start)?;
        Ok(Place { file: place[0], line: place[1] })
    }
}

/// Writes a piece.
pub struct PieceWriter {
    draft: Draft,
    pub piece: Piece,
    ends: Vec<u64>,
    places: Vec<[u32; 2]>,
    narrow: Vec<u16>,
}

impl PieceWriter {
    pub fn new(draft: Draft) -> Self {
        Self { draft, piece: Piece::default(), ends: Vec::new(), places: Vec::new(), narrow: Vec::new() }
    }

    pub fn add(&mut self, place: Place, ids: &[u32]) -> Result<()> {
        if !self.piece.is_wide && ids.iter().fold(0, |bits, id| bits | id) > u16::MAX.into() {
            let widened = self.widen();
            self.draft.checked(widened)?;
        }
        let wide: &[u8] = bytemuck::cast_slice(ids);
        if self.piece.is_wide {
            self.draft.write(wide)?;
        } else {
            self.narrow.clear();
            self.narrow.extend(ids.iter().map(|&id| id as u16));
            self.draft.write(bytemuck::cast_slice(&self.narrow))?;
        }
        let (tokens, common_end) = (ids.len() as u64, ids.last().map(|id| id & !super::NO_LOSS));
        self.piece.totals.append(Totals {
            documents: 1,
            tokens,
            digest: xxh3_64(wide),
            common_end,
            skipped: 0,
        });
        self.ends.push(self.piece.totals.tokens);
        self.places.push([place.file, place.line]);
        Ok(())
    }

    /// Records a line that gives no document. Lines may be recorded out of order.
    pub fn add_bad(&mut self, place: Place, problem: String) {
        self.piece.totals.skipped += 1;
        let is_earlier = |(first, _): &(Place, _)| (place.file, place.line) < (first.file, first.line);
        if self.piece.first_bad.as_ref().is_none_or(is_earlier) {
            self.piece.first_bad = Some((place, problem));
        }
    }

    /// Writes the ids so far again, with four bytes each.
    fn widen(&mut self) -> io::Result<()> {
        let (file, mut narrow) = (&mut self.draft.file, Vec::new());
        file.rewind()?;
        file.get_mut().read_to_end(&mut narrow)?;
        file.rewind()?;
        self.piece.is_wide = true;
        let mut ids = narrow.as_chunks().0.iter().map(|&id| u32::from(u16::from_ne_bytes(id)));
        ids.try_for_each(|id| file.write_all(&id.to_ne_bytes()))
    }

    pub fn publish(mut self, path: &Path) -> Result<Piece> {
        self.draft.write(bytemuck::cast_slice(&self.ends))?;
        self.draft.write(bytemuck::cast_slice(&self.places))?;
        let id_bytes = self.piece.totals.tokens * if self.piece.is_wide { 4 } else { 2 };
        write_footer(&mut self.draft, id_bytes, &self.piece)?;
        self.draft.publish(path)?;
        Ok(self.piece)
    }
}
