//! The documents of many pieces, through one mapped index of their ends.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::piece::{Piece, Place, Totals};
use super::recent::with_stored;
use super::{IGNORED, Id, NO_LOSS, View};
use crate::error::{Attempt, ReadError, Result};
use crate::formats::store::{Column, ColumnKind, Store};
use crate::storage::{Cell, Draft, Entry, Held, MappedNumbers, look_up, write_footer};
use crate::tensor::DType;

/// The most pieces that are looked for when an index is opened.
const CHECKED_PIECES: usize = 4096;
/// The most pieces that a process keeps open. Any other is opened for each read.
const OPEN_PIECES: usize = 128;
/// The most tokens in one read.
const READ_TOKENS: usize = 1 << 16;

static OPEN_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A piece's part in a corpus.
#[derive(Serialize, Deserialize)]
struct Member {
    name: String,
    len: u64,
    is_wide: bool,
    /// The numbers of the corpus's documents and tokens before the piece.
    documents_before: u64,
    tokens_before: u64,
    /// The number of its first file among the corpus's, and of that file's lines before the piece.
    start: (usize, u64),
}

/// The footer of an index.
#[derive(Default, Serialize, Deserialize)]
struct Index {
    members: Vec<Member>,
    totals: Totals,
    /// The file and the line of the first bad line, and what is wrong with it.
    first_bad: Option<((usize, u64), String)>,
}

fn located((file, line): (usize, u64), place: Place) -> (usize, u64) {
    (file + place.file as usize, line + u64::from(place.line))
}

/// Writes an index.
#[derive(Default)]
pub struct IndexWriter(Index);

impl IndexWriter {
    /// Adds the piece at `path`, which starts at a file and a line of the corpus. Returns its footer.
    pub fn add(&mut self, draft: &mut Draft, path: &Path, start: (usize, u64)) -> Result<Piece> {
        let reading = format_args!("read {}", path.display());
        let entry = Entry::<Piece>::open(path)?.ok_or("it was removed; try again").cannot(reading)?;
        let (index, mut ends) = (&mut self.0, entry.ends().cannot(reading)?);
        let (Totals { documents, tokens, .. }, piece) = (index.totals, entry.footer);
        ends.iter_mut().for_each(|end| *end += tokens);
        draft.write(bytemuck::cast_slice(&ends))?;
        if !ends.is_empty() {
            index.members.push(Member {
                name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
                len: entry.len,
                is_wide: piece.is_wide,
                documents_before: documents,
                tokens_before: tokens,
                start,
            });
        }
        if let (None, Some((place, problem))) = (&index.first_bad, &piece.first_bad) {
            index.first_bad = Some((located(start, *place), problem.clone()));
        }
        index.totals.append(piece.totals);
        Ok(piece)
    }

    /// The first bad line so far, as a sentence.
    pub fn first_bad(&self, origin: &Origin) -> Option<String> {
        self.0.first_bad.as_ref().map(|bad| origin.describe_bad(bad))
    }

    pub fn finish(self, draft: &mut Draft) -> Result<()> {
        write_footer(draft, 0, &self.0)
    }
}

/// Words a file's number and a line's number for a person.
#[derive(Clone)]
pub struct Origin(pub Arc<dyn Fn(usize, u64) -> String + Send + Sync>);

impl Origin {
    fn describe_bad(&self, ((file, line), problem): &((usize, u64), String)) -> String {
        format!("{}: {problem}", self.0(*file, *line))
    }
}

/// Documents of token ids. As a store, it has a row for each.
pub struct Corpus {
    path: PathBuf,
    index: Index,
    ends: MappedNumbers,
    open: Vec<OnceLock<File>>,
    origin: Origin,
    columns: Vec<Column>,
    _folder: Held,
}

impl Corpus {
    /// Opens the index at `path`, unless it or one of its pieces is missing.
    pub fn open(path: &Path, origin: &Origin) -> Result<Option<Self>> {
        let _folder = Held::folder(&path.with_file_name(""));
        let Some(entry) = Entry::<Index>::open(path)? else { return Ok(None) };
        let (ends, index) = (entry.map()?, entry.footer);
        for member in index.members.iter().step_by(index.members.len().div_ceil(CHECKED_PIECES).max(1)) {
            if look_up(&path.with_file_name(&member.name))?.is_none_or(|found| found.len() != member.len) {
                return Ok(None);
            }
        }
        let open = index.members.iter().map(|_| OnceLock::new()).collect();
        let columns = vec![Column::new("input_ids", ColumnKind::Numbers(DType::I64))];
        Ok(Some(Self { path: path.to_owned(), index, ends, open, origin: origin.clone(), columns, _folder }))
    }

    /// Adds the column `labels`.
    pub fn with_labels(mut self) -> Self {
        self.columns.push(Column::new("labels", ColumnKind::Numbers(DType::I64)));
        self
    }

    /// The number of tokens up to each document's end.
    pub fn ends(&self) -> &[u64] {
        &self.ends
    }

    /// A hash of all the documents.
    pub fn digest(&self) -> u64 {
        self.index.totals.digest
    }

    /// The token that every document ends with, if there is one.
    pub fn common_end(&self) -> Option<u32> {
        self.index.totals.common_end
    }

    /// The number of bad lines that were left out.
    pub fn skipped(&self) -> u64 {
        self.index.totals.skipped
    }

    /// The first bad line, as a sentence.
    pub fn first_bad(&self) -> Option<String> {
        self.index.first_bad.as_ref().map(|bad| self.origin.describe_bad(bad))
    }

    /// Fills `ids` with the tokens from number `start` on.
    pub fn read_tokens(&self, mut start: u64, view: View, mut ids: &mut [Id]) -> Result<(), ReadError> {
        let members = &self.index.members;
        while !ids.is_empty() {
            let number = members.partition_point(|member| member.tokens_before <= start) - 1;
            let end = members.get(number + 1).map_or(self.index.totals.tokens, |next| next.tokens_before);
            let (part, rest) = ids.split_at_mut(ids.len().min((end - start) as usize).min(READ_TOKENS));
            let Member { is_wide, tokens_before, .. } = members[number];
            let (key, width) =
                ((self.digest(), start..start + part.len() as u64), if is_wide { 4 } else { 2 });
            let read =
                |stored: &mut [u8]| self.read_piece(number, (start - tokens_before) * width as u64, stored);
            let len = part.len() * width;
            let then = |stored: &[u8]| pulp::Arch::new().dispatch(|| widen(stored, is_wide, view, part));
            with_stored((key, view), len, read, then).map_err(|cause| self.unreadable(cause))?;
            start += part.len() as u64;
            ids = rest;
        }
        Ok(())
    }

    fn read_piece(&self, number: usize, start: u64, stored: &mut [u8]) -> io::Result<()> {
        let (member, kept) = (&self.index.members[number], &self.open[number]);
        let mut fresh = None;
        if kept.get().is_none() {
            let file = File::open(self.path.with_file_name(&member.name))?;
            if OPEN_COUNT.load(Relaxed) >= OPEN_PIECES {
                fresh = Some(file);
            } else if kept.set(file).is_ok() {
                OPEN_COUNT.fetch_add(1, Relaxed);
            }
        }
        fresh.as_ref().or(kept.get()).expect("the piece is open").read_exact_at(stored, start)
    }

    /// No fault of the cache is a sample's. If a piece is gone, the index goes too, so that the next opening makes
    /// both again.
    fn unreadable(&self, cause: io::Error) -> ReadError {
        if !matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) {
            let problem = format!("the cache cannot be read ({cause})");
            return ReadError::Unavailable { problem, errno: cause.raw_os_error().unwrap_or(libc::EIO) };
        }
        let _ = std::fs::remove_file(&self.path);
        let problem = "its tokens have been removed from the cache; open the data set again".to_owned();
        ReadError::Unavailable { problem, errno: libc::ESTALE }
    }

    fn place_of(&self, document: u64) -> Option<(usize, u64)> {
        let members = &self.index.members;
        let member = &members[members.partition_point(|member| member.documents_before <= document) - 1];
        let entry = Entry::<Piece>::open(&self.path.with_file_name(&member.name)).ok()??;
        Some(located(member.start, entry.place(document - member.documents_before).ok()?))
    }
}

#[inline(always)]
fn widen(stored: &[u8], is_wide: bool, view: View, ids: &mut [Id]) {
    if !is_wide {
        for (id, &stored) in ids.iter_mut().zip(stored.as_chunks().0) {
            *id = i64::from(u16::from_ne_bytes(stored)).to_ne_bytes();
        }
        return;
    }
    let hidden = if view == View::Labels { NO_LOSS } else { 0 };
    for (id, &stored) in ids.iter_mut().zip(stored.as_chunks().0) {
        let stored = u32::from_ne_bytes(stored);
        *id = if stored & hidden == 0 { i64::from(stored & !NO_LOSS) } else { IGNORED }.to_ne_bytes();
    }
}

impl Drop for Corpus {
    fn drop(&mut self) {
        OPEN_COUNT.fetch_sub(self.open.iter().filter_map(OnceLock::get).count(), Relaxed);
    }
}

impl Store for Arc<Corpus> {
    fn rows(&self) -> usize {
        self.ends.len()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        let view = if column == 0 { View::Ids } else { View::Labels };
        self.read_tokens(start, view, cell.resized((self.ends[row] - start) as usize)?)
    }

    fn describe(&self, row: usize) -> String {
        match self.place_of(row as u64) {
            Some((file, line)) => self.origin.0(file, line),
            None => format!("document {row}"),
        }
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        hasher.update(&self.digest().to_le_bytes());
        Ok(())
    }

    fn hash_contents(&self, _: &mut Xxh3) -> Result<()> {
        Ok(())
    }

    fn warnings(&self, _: bool) -> Vec<String> {
        let (skipped, first) = (self.skipped(), self.first_bad());
        Vec::from_iter(
            first.map(|first| format!("bad lines were skipped, {skipped} in all; the first is {first}")),
        )
    }
}
