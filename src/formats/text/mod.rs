//! Tokenises text files into the cache, once.
//!
//! The files are divided into [units](units), and each unit into pieces, which [`build`] shares among all threads and
//! processes. A piece's name covers the tokenizer, the options and its files' stamps, so a stale one is never found.

mod build;
mod checked;
mod json;
mod lines;
mod table;
mod tokenizer;
mod units;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use self::build::Build;
pub use self::tokenizer::{Encoded, Encoder, Tokenizer};
use self::units::Units;
use super::documents::{Corpus, IndexWriter, Origin};
use crate::error::{Error, Result};
use crate::storage::{Draft, Held, Poll, Storage, cache_folder, make_room_beside, open_or_write};

/// It changes whenever the same files could give other pieces.
const VERSION: u32 = 1;

/// What one document is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DocumentKind {
    /// The text of a line or a row.
    #[default]
    Line,
    /// A whole text file.
    File,
    /// The messages of a line or a row. The encoder is given a JSON object with them and any `tools`.
    Conversation,
}

/// How text is read.
#[derive(Clone, Debug, Default)]
pub struct TextOptions {
    /// The key or the column that holds the documents, if it is not `text`, or `messages` for conversations.
    pub column: Option<String>,
    /// What one document is.
    pub kind: DocumentKind,
    /// Chooses among a folder's files.
    pub split: Option<String>,
    /// Whether a bad line is left out. Otherwise it is an error.
    pub skips: bool,
    /// How remote files are reached, and where the cache is.
    pub storage: Storage,
}

impl TextOptions {
    fn column(&self) -> &str {
        let default = if self.kind == DocumentKind::Conversation { "messages" } else { "text" };
        self.column.as_deref().unwrap_or(default)
    }
}

/// Is told how many bytes of the files are tokenised, and how many there are. Its error ends the work.
pub type TextProgress<'a> = dyn FnMut(u64, u64) -> Result<()> + 'a;

/// Text files, and the place of their tokens in the cache.
pub struct TextFiles {
    units: Units,
    origin: Origin,
    index: PathBuf,
    _folder: Held,
}

impl TextFiles {
    /// Lists the files. `tokenizer_key` must differ between any two tokenizers that could give other ids.
    pub fn list(paths: &[PathBuf], options: TextOptions, tokenizer_key: &[u8]) -> Result<Self> {
        let mut hasher = Xxh3::new();
        hasher.update(format!("{VERSION} {:?} {:?}", options.kind, options.column()).as_bytes());
        hasher.update(tokenizer_key);
        let units = Units::list(paths, options)?;
        let folder = cache_folder(
            units.options.storage.cache.as_deref(),
            &format!("text-{:032x}", hasher.digest128()),
        )?;
        let index = folder.join(format!("{:032x}.index", units.key()));
        Ok(Self { origin: units.origin(), units, index, _folder: Held::folder(&folder) })
    }

    /// The documents, if the cache has them all.
    pub fn cached(&self) -> Result<Option<Arc<Corpus>>> {
        Corpus::open(&self.index, &self.origin)?.map(|corpus| self.checked(corpus)).transpose()
    }

    /// Tokenises whatever the cache lacks, on all cores. No thread or lock is left when this returns.
    pub fn tokenise(
        &self,
        tokenizer: &Tokenizer<'_>,
        progress: &mut TextProgress<'_>,
    ) -> Result<Arc<Corpus>> {
        self.units.settle();
        make_room_beside(self.index.parent().unwrap_or(Path::new("")));
        let encoder = tokenizer.choose(&self.units)?;
        let build = Build::new(&self.units, &encoder, self.index.parent().unwrap_or(Path::new("")));
        build.run(progress)?;
        let (open, total) = (|| Corpus::open(&self.index, &self.origin), self.units.bytes());
        let write = |draft: &mut Draft, poll: &mut Poll<'_>| self.write_index(&build, draft, poll);
        self.checked(open_or_write(&self.index, &mut || progress(total, total), open, write)?)
    }

    fn write_index(&self, build: &Build<'_>, draft: &mut Draft, poll: &mut Poll<'_>) -> Result<()> {
        let mut writer = IndexWriter::default();
        for unit in &self.units.units {
            poll()?;
            let mut lines = 0;
            for number in 0.. {
                let piece = writer.add(draft, &build.path(unit, number), (unit.files.start, lines))?;
                if piece.first_bad.is_some() {
                    self.check_bad(writer.first_bad(&self.origin))?;
                }
                lines += piece.lines;
                if piece.next.is_none() {
                    break;
                }
            }
        }
        writer.finish(draft)
    }

    fn check_bad(&self, first_bad: Option<String>) -> Result<()> {
        match first_bad {
            Some(bad) if !self.units.options.skips => {
                Err(Error::invalid(format_args!("{bad} (`on_error` can skip such lines)")))
            }
            _ => Ok(()),
        }
    }

    fn checked(&self, corpus: Corpus) -> Result<Arc<Corpus>> {
        self.check_bad(corpus.first_bad())?;
        if corpus.ends().is_empty() {
            return Err(match corpus.first_bad() {
                Some(bad) => Error::invalid(format_args!("every line is bad; the first is {bad}")),
                None => Error::in_file(&self.units.files[0].location.path, "there are no documents"),
            });
        }
        let has_labels = self.units.options.kind == DocumentKind::Conversation;
        Ok(Arc::new(if has_labels { corpus.with_labels() } else { corpus }))
    }
}
