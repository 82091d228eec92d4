//! `Pack`, and how one is opened.

use std::path::PathBuf;

use super::Dataset;
use super::source::{Reader, Source};
use crate::error::{BoxError, Result};
use crate::formats::{PackInput, PackOptions, Packed, Packing, SequenceWriter};
use crate::storage::{CacheNeed, Storage};
use crate::tensor::{DType, Layout, Sample};

/// A [`Dataset`] of documents that are packed into rows of one length, with no token lost. Clones share everything.
///
/// The fields are `input_ids`, `labels` and `position_ids`, all `i64`. At each document's first token in a row, the
/// position is 0 and the label is -100. Labels are not shifted, and the padding has the label -100.
///
/// ```no_run
/// use ringfeed::{Dataset, Pack, Packing};
///
/// let documents = [vec![5, 6, 7], vec![8], vec![9]];
/// let rows = Pack::builder(4, Some(0)).packing(Packing::BestFit).sequences(documents)?;
/// assert_eq!((rows.len(), rows.tokens()), (2, 8));
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pack {
    source: Source,
    tokens: u64,
}

/// Options for a [`Pack`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PackBuilder {
    options: PackOptions,
    storage: Storage,
}

impl Pack {
    /// Starts to describe rows of `length` tokens. `end_token` ends each document, and pads the rows.
    pub fn builder(length: usize, end_token: Option<u32>) -> PackBuilder {
        PackBuilder {
            options: PackOptions { length, packing: Packing::default(), end_token },
            storage: Storage::new(),
        }
    }

    /// The number of tokens in all rows, with the end tokens and without the padding.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }
}

impl PackBuilder {
    /// How documents are arranged in rows. Default: [`Packing::Concatenate`].
    pub fn packing(mut self, packing: Packing) -> Self {
        self.options.packing = packing;
        self
    }

    /// How the URLs of token files are reached, and where the cache is that keeps best-fit's table and the copy of
    /// sequences.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.storage = storage;
        self
    }

    /// Packs the documents of `text`. They get the end token, unless they all have it already.
    #[cfg(feature = "text")]
    pub fn text(self, text: &super::Text) -> Result<Pack> {
        self.open(PackInput::corpus(text.corpus.clone()))
    }

    /// Packs all the tokens of the files that [`Source::tokens`] reads. A document ends after each end token, and
    /// where its file ends.
    pub fn token_files(
        self,
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        dtype: impl Into<Option<DType>>,
    ) -> Result<Pack> {
        let paths: Vec<_> = paths.into_iter().map(Into::into).collect();
        let input = PackInput::token_files(&paths, None, dtype.into(), self.storage.clone())?;
        self.open(input)
    }

    /// Copies sequences of ids into the cache, and packs them. One that does not end with the end token gets it.
    pub fn sequences(self, sequences: impl IntoIterator<Item = impl AsRef<[i64]>>) -> Result<Pack> {
        self.options.check()?;
        let mut writer = SequenceWriter::new(self.storage.cache.as_deref(), self.options.end_token)?;
        for ids in sequences {
            writer.add(ids.as_ref(), None)?;
        }
        self.open(PackInput::corpus(writer.finish()?))
    }

    fn open(self, input: PackInput) -> Result<Pack> {
        let packed = Packed::open(input, self.options, self.storage.cache.as_deref(), &mut || Ok(()))?;
        Ok(Pack { tokens: packed.tokens(), source: Source::of(Reader::of_store(packed)?)? })
    }
}

impl Dataset for Pack {
    fn len(&self) -> usize {
        self.source.len()
    }

    fn layout(&self) -> Layout {
        self.source.layout()
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.source.cache_need()
    }

    fn fetch_ahead(&self, indices: &[usize], batches: usize) {
        self.source.fetch_ahead(indices, batches);
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        self.source.read(index, sample)
    }

    fn describe(&self, index: usize) -> Option<String> {
        self.source.describe(index)
    }

    fn fingerprint(&self) -> u64 {
        self.source.fingerprint()
    }

    fn content_digest(&self) -> Option<u64> {
        self.source.content_digest()
    }
}
