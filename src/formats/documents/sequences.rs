//! Copies sequences of ids that a program has into the cache, where their contents are their name.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Corpus, IGNORED, IndexWriter, NO_LOSS, Origin, PieceWriter, Place};
use crate::error::{Error, Result};
use crate::storage::{Draft, Held, cache_folder, make_room_beside, open_or_write};

const FOLDER: &str = "sequences-1";

/// Makes a [`Corpus`] of sequences of ids.
pub struct SequenceWriter {
    folder: PathBuf,
    _held: Held,
    writer: PieceWriter,
    end_token: Option<u32>,
    stored: Vec<u32>,
}

fn origin() -> Origin {
    Origin(Arc::new(|_, number| format!("sequence {number}")))
}

impl SequenceWriter {
    /// Starts a corpus in the cache at `cache`. A sequence that does not end with `end_token` gets it.
    pub fn new(cache: Option<&Path>, end_token: Option<u32>) -> Result<Self> {
        let (folder, mut number) = (cache_folder(cache, FOLDER)?, 0);
        let _held = Held::folder(&folder);
        make_room_beside(&folder);
        let draft = loop {
            match Draft::try_start(&folder.join(number.to_string()))? {
                Some(draft) => break draft,
                None => number += 1,
            }
        };
        Ok(Self { folder, _held, writer: PieceWriter::new(draft), end_token, stored: Vec::new() })
    }

    /// Adds a sequence. Each of its `labels` is the id at its place, or -100.
    pub fn add(&mut self, ids: &[i64], labels: Option<&[i64]>) -> Result<()> {
        let number = self.writer.piece.totals.documents;
        let refuse = |problem: String| Err(Error::invalid(format_args!("sequence {number} {problem}")));
        let labels = labels.unwrap_or(ids);
        if labels.len() != ids.len() {
            return refuse(format!("has {} ids and {} labels", ids.len(), labels.len()));
        }
        self.stored.clear();
        for (&id, &label) in ids.iter().zip(labels) {
            if !(0..NO_LOSS.into()).contains(&id) {
                return refuse(format!("holds {id}, which is no token's id"));
            }
            if label != id && label != IGNORED {
                return refuse(format!("has the label {label} for the id {id}; a label is its id or -100"));
            }
            self.stored.push(id as u32 | if label == IGNORED { NO_LOSS } else { 0 });
        }
        self.stored.extend(self.end_token.filter(|&end| ids.last() != Some(&end.into())));
        self.writer.add(Place { file: 0, line: number as u32 }, &self.stored)
    }

    /// The corpus of all that was added.
    pub fn finish(self) -> Result<Arc<Corpus>> {
        let piece = self.folder.join(format!("{:016x}", self.writer.piece.totals.digest));
        let index = piece.with_extension("index");
        let open = || Corpus::open(&index, &origin());
        let write = |draft: &mut Draft, _: &mut crate::storage::Poll<'_>| {
            self.writer.publish(&piece)?;
            let mut writer = IndexWriter::default();
            writer.add(draft, &piece, (0, 0))?;
            writer.finish(draft)
        };
        open_or_write(&index, &mut || Ok(()), open, write).map(Arc::new)
    }

    /// The corpus with this [digest](Corpus::digest), if the cache at `cache` still has it.
    pub fn find(cache: Option<&Path>, digest: u64) -> Result<Option<Arc<Corpus>>> {
        let index = cache_folder(cache, FOLDER)?.join(format!("{digest:016x}.index"));
        Ok(Corpus::open(&index, &origin())?.map(Arc::new))
    }
}
