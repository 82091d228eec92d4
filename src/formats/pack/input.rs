//! The stored tokens that rows are made of.

use std::path::PathBuf;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use crate::error::{ReadError, Result};
use crate::formats::documents::{Corpus, Id, View};
use crate::formats::store::Store;
use crate::formats::tokens::{Tokens, Windows};
use crate::storage::{Ahead, FileSuffixes, Finder, Poll, Storage};
use crate::tensor::DType;

/// The number of tokens that are searched for end tokens at a time.
const SCANNED: u64 = 1 << 18;

/// What is packed.
pub struct PackInput(Kind);

enum Kind {
    Corpus(Arc<Corpus>),
    /// Token files, which have their end tokens in them, and the number of tokens up to each file's end.
    Files(Box<Tokens>, Vec<u64>),
}

impl PackInput {
    /// The documents of a corpus.
    pub fn corpus(corpus: Arc<Corpus>) -> Self {
        Self(Kind::Corpus(corpus))
    }

    /// All the tokens of token files. `dtype` is their type in files that do not state it.
    pub fn token_files(
        paths: &[PathBuf],
        split: Option<&str>,
        dtype: Option<DType>,
        storage: Storage,
    ) -> Result<Self> {
        let files = FileSuffixes::TOKENS.expand(paths, split, &Finder::new(storage))?;
        let tokens = Tokens::open(&files, Windows { dtype, length: 1, stride: 1 })?;
        let ends = tokens.file_ends();
        Ok(Self(Kind::Files(Box::new(tokens), ends)))
    }

    pub(super) fn store(&self) -> &dyn Store {
        match &self.0 {
            Kind::Corpus(corpus) => corpus,
            Kind::Files(tokens, _) => &**tokens,
        }
    }

    /// The number of tokens up to the end of each document or, of token files, of each file.
    pub(super) fn ends(&self) -> &[u64] {
        match &self.0 {
            Kind::Corpus(corpus) => corpus.ends(),
            Kind::Files(_, ends) => ends,
        }
    }

    /// Has `len` tokens from number `start` on fetched ahead, if they are remote.
    pub(super) fn fetch_ahead(&self, start: u64, len: usize, ahead: &mut Ahead) {
        if let Kind::Files(tokens, _) = &self.0 {
            tokens.fetch_run_ahead(start as usize, len, ahead);
        }
    }

    /// Where a person finds what has this place among the [ends](Self::ends).
    pub(super) fn describe(&self, document: usize) -> String {
        match &self.0 {
            Kind::Corpus(corpus) => corpus.describe(document),
            Kind::Files(tokens, _) => tokens.stored().path(document).display().to_string(),
        }
    }

    /// Whether `end_token` has to be added to each document.
    pub(super) fn lacks_end(&self, end_token: Option<u32>) -> bool {
        matches!(&self.0, Kind::Corpus(corpus) if end_token.is_some() && corpus.common_end() != end_token)
    }

    /// The token after which a document ends, if only the tokens themselves show that.
    pub(super) fn separator(&self, end_token: Option<u32>) -> Option<u32> {
        end_token.filter(|_| matches!(self.0, Kind::Files(..)))
    }

    /// Fills `ids` with the tokens from number `start` on.
    pub(super) fn read(&self, start: u64, view: View, ids: &mut [Id]) -> Result<(), ReadError> {
        match &self.0 {
            Kind::Corpus(corpus) => corpus.read_tokens(start, view, ids),
            Kind::Files(tokens, _) => tokens.read_run(start as usize, ids),
        }
    }

    /// Adds what changes whenever any token does.
    pub(super) fn hash_version(&self, hasher: &mut Xxh3) {
        match &self.0 {
            Kind::Corpus(corpus) => hasher.update(&corpus.digest().to_le_bytes()),
            Kind::Files(tokens, ends) => {
                hasher.update(bytemuck::cast_slice(ends));
                tokens.stored().hash_versions(hasher);
            }
        }
    }

    /// Shows `take` the number of tokens up to each document's end, in order.
    pub(super) fn each_end(
        &self,
        end_token: Option<u32>,
        poll: &mut Poll<'_>,
        mut take: impl FnMut(u64, &mut Poll<'_>) -> Result<()>,
    ) -> Result<()> {
        let Some(separator) = self.separator(end_token).map(|id| i64::from(id).to_ne_bytes()) else {
            return self.ends().iter().try_for_each(|&end| take(end, poll));
        };
        let (mut start, mut ids) = (0, Vec::new());
        for (file, &end) in self.ends().iter().enumerate() {
            while start < end {
                poll()?;
                ids.resize((end - start).min(SCANNED) as usize, Id::default());
                self.read(start, View::Ids, &mut ids)
                    .map_err(|failure| failure.about(self.describe(file)))?;
                for (_, after) in ids.iter().zip(start + 1..).filter(|(id, _)| **id == separator) {
                    take(after, poll)?;
                }
                start += ids.len() as u64;
            }
            take(end, poll)?;
        }
        Ok(())
    }
}
