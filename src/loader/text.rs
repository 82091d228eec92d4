//! `Text`, and how one is opened.

use std::path::PathBuf;
use std::sync::Arc;

use super::OnError;
use crate::error::{BoxError, Error, ErrorKind, Result, warn};
use crate::formats::{Corpus, DocumentKind, Store, TextFiles, TextOptions, Tokenizer};
use crate::storage::{Cell, Storage};

/// The token ids of the documents in JSON Lines (plain, gzip or zstd), Parquet or text files.
///
/// The files are tokenised once, on all cores, into a cache that all of a user's processes share. Documents differ in
/// length, so a [`Pack`](crate::Pack) makes the data set of them. `docs/reference/text.md` describes the formats.
///
/// ```no_run
/// use ringfeed::{Loader, Pack, Text};
///
/// let text = Text::builder(["web/*.jsonl.zst"], "gpt2/tokenizer.json").open()?;
/// println!("{} documents, of which the first is {:?}", text.len(), text.document(0)?);
/// let rows = Pack::builder(2048, Some(50256)).text(&text)?;
/// for batch in Loader::builder().batch_size(8).shuffle(true).open(rows)?.epoch() {
///     assert_eq!(batch?.view::<i64>("input_ids")?.shape()[1], 2048);
/// }
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone)]
pub struct Text {
    pub(super) corpus: Arc<Corpus>,
}

type Callback<'a> = dyn FnMut(u64, u64) -> Result<(), BoxError> + 'a;

/// Options for a [`Text`].
#[must_use]
pub struct TextBuilder<'a> {
    paths: Vec<PathBuf>,
    tokenizer: PathBuf,
    options: TextOptions,
    max_skipped: usize,
    callback: Box<Callback<'a>>,
}

#[allow(clippy::len_without_is_empty)]
impl Text {
    /// Starts to describe a text. A path may be a file, a folder, or a pattern with braces and wildcards.
    /// `tokenizer` is a `tokenizer.json`, whose truncation and padding are not applied.
    pub fn builder<'a>(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        tokenizer: impl Into<PathBuf>,
    ) -> TextBuilder<'a> {
        TextBuilder {
            paths: paths.into_iter().map(Into::into).collect(),
            tokenizer: tokenizer.into(),
            options: TextOptions::default(),
            max_skipped: 0,
            callback: Box::new(|_, _| Ok(())),
        }
    }

    /// The number of documents.
    pub fn len(&self) -> usize {
        self.corpus.rows()
    }

    /// The ids of the document at `index`.
    pub fn document(&self, index: usize) -> Result<Vec<i64>> {
        if index >= self.len() {
            return Err(Error::invalid(format_args!("there is no document {index} among {}", self.len())));
        }
        let mut cell = Cell::default();
        self.corpus
            .read(index, 0, &mut cell)
            .map_err(|failure| failure.about(self.corpus.describe(index)))?;
        Ok(bytemuck::pod_collect_to_vec(&cell.bytes))
    }

    /// The number of bad lines that were left out.
    pub fn skipped(&self) -> u64 {
        self.corpus.skipped()
    }
}

impl<'a> TextBuilder<'a> {
    /// The key or the column that holds the documents. Default: `text`.
    pub fn column(mut self, name: &str) -> Self {
        self.options.column = Some(name.to_owned());
        self
    }

    /// Takes those of a folder's files whose path says `train`, `validation` or `test`. A folder with several
    /// splits is refused without this.
    pub fn split(mut self, name: &str) -> Self {
        self.options.split = Some(name.to_owned());
        self
    }

    /// Makes each text file one document. Default: each of its lines is one.
    pub fn whole_files(mut self, is_whole: bool) -> Self {
        self.options.kind = if is_whole { DocumentKind::File } else { DocumentKind::Line };
        self
    }

    /// Whether the first bad line is an error, which is the default, or some are left out with a warning.
    pub fn on_error(mut self, on_error: OnError) -> Self {
        (self.options.skips, self.max_skipped) = match on_error {
            OnError::Fail => (false, 0),
            OnError::Skip(most) => (true, most),
        };
        self
    }

    /// How URLs are reached, and where the cache is that holds the tokens.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.options.storage = storage;
        self
    }

    /// Tells `callback` often how many bytes of the files are tokenised, and how many there are. Its error ends the
    /// work, and the finished pieces are kept.
    pub fn on_progress(mut self, callback: impl FnMut(u64, u64) -> Result<(), BoxError> + 'a) -> Self {
        self.callback = Box::new(callback);
        self
    }

    /// Tokenises what the cache lacks. Its threads have ended when this returns, so a loader can be opened next.
    pub fn open(mut self) -> Result<Text> {
        let definition = std::fs::read_to_string(&self.tokenizer);
        let definition = definition.map_err(|cause| Error::reading(&self.tokenizer, cause))?;
        let definition = definition.trim_start_matches('\u{feff}');
        let files = TextFiles::list(&self.paths, self.options, definition.as_bytes())?;
        let mut progress = |done, total| {
            (self.callback)(done, total).map_err(|cause| Error::new(ErrorKind::Interrupted, cause))
        };
        let corpus = match files.cached()? {
            Some(corpus) => corpus,
            None => files.tokenise(
                &Tokenizer { definition: Some(definition), ..Tokenizer::default() },
                &mut progress,
            )?,
        };
        for warning in corpus.warnings(false) {
            if corpus.skipped() > self.max_skipped as u64 {
                return Err(Error::invalid(format_args!("more than {} {warning}", self.max_skipped)));
            }
            warn(&warning);
        }
        Ok(Text { corpus })
    }
}

impl std::fmt::Debug for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Text").field("len", &self.len()).finish_non_exhaustive()
    }
}
