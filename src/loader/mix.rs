//! A data set that draws from several others in fixed proportions.

use std::sync::Arc;

use super::Dataset;
use super::compose::check_layouts;
use super::digest::digest_words;
use super::mixture::{MixOptions, Mixture};
use super::shard_shuffle::Sharding;
use super::shuffle::Shuffle;
use crate::error::{BoxError, Result};
use crate::storage::CacheNeed;
use crate::tensor::{Layout, Sample};

/// Samples of several data sets with the same layout, in proportions that hold in every stretch of an epoch.
///
/// A source's sample comes a second time only after all the others have come. With
/// [`shuffle`](crate::LoaderBuilder::shuffle), each epoch goes on in every source where the last one stopped, and
/// sample `n` of epoch `e` has the index `e * 10^12 + n`. Without it, every epoch is the first.
///
/// ```
/// # use ringfeed::{BoxError, Dataset, Layout, Sample};
/// # struct Rows(usize);
/// # impl Dataset for Rows {
/// #     fn len(&self) -> usize { self.0 }
/// #     fn layout(&self) -> Layout { Layout::new().field::<u8>("x", &[]) }
/// #     fn read(&self, _: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> { Ok(sample.set("x", &[0u8])?) }
/// # }
/// # let (web, code) = (Rows(1400), Rows(100));
/// use ringfeed::{Mix, MixOptions};
///
/// let options = MixOptions { weights: Some(vec![0.7, 0.3]), len: Some(1000), ..MixOptions::default() };
/// let mix = Mix::new([web, code], &options)?;
/// assert_eq!(mix.passes(), [0.5, 3.0]);
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mix<D> {
    sources: Vec<D>,
    mixture: Arc<Mixture>,
}

impl<D: Dataset> Mix<D> {
    /// Mixes `sources`. To mix data sets of different types, box them as `Box<dyn Dataset + Send>`.
    ///
    /// Fails if their layouts differ, if the weights do not fit them, or if one with a weight would never be read.
    pub fn new(sources: impl IntoIterator<Item = D>, options: &MixOptions) -> Result<Self> {
        let sources = Vec::from_iter(sources);
        let mixture = Mixture::new(sources.iter().map(Shuffle::of).collect(), options)?;
        check_layouts(&sources)?;
        Ok(Self { sources, mixture: Arc::new(mixture) })
    }

    /// How often an epoch passes through each source.
    pub fn passes(&self) -> Vec<f64> {
        self.mixture.passes()
    }

    /// The number of the source that has sample `index`, and the sample's index there. It is `None` if the mix has
    /// no such sample.
    pub fn locate(&self, index: usize) -> Option<(usize, usize)> {
        self.mixture.locate(index as u64).map(|(source, index)| (source, index as usize))
    }

    fn digest(&self, of_source: impl Fn(&D) -> u64) -> u64 {
        digest_words(self.sources.iter().map(of_source).chain([self.mixture.digest()]))
    }
}

impl<D: Dataset> Dataset for Mix<D> {
    fn len(&self) -> usize {
        self.mixture.positions() as usize
    }

    fn layout(&self) -> Layout {
        self.sources[0].layout()
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.sources.iter().map(D::cache_need).fold(None, CacheNeed::join)
    }

    fn fetch_ahead(&self, indices: &[usize], batches: usize) {
        super::compose::fetch_parts_ahead(
            &self.sources,
            indices.iter().filter_map(|&index| self.locate(index)),
            batches,
        );
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let (source, index) = self.locate(index).ok_or("the mix has no such sample")?;
        self.sources[source].read(index, sample)
    }

    fn describe(&self, index: usize) -> Option<String> {
        let (source, index) = self.locate(index)?;
        Some(
            self.sources[source]
                .describe(index)
                .unwrap_or_else(|| format!("sample {index} of source {source}")),
        )
    }

    fn fingerprint(&self) -> u64 {
        self.digest(D::fingerprint)
    }

    fn content_digest(&self) -> Option<u64> {
        Some(self.digest(|source| source.content_digest().unwrap_or(0)))
    }

    fn mixture(&self) -> Option<Arc<Mixture>> {
        Some(Arc::clone(&self.mixture))
    }

    fn sharding(&self, lanes: u64) -> Result<Option<Sharding>> {
        let sources = self.sources.iter().map(|source| source.sharding(lanes));
        Sharding::mixed(&self.mixture, &sources.collect::<Result<Vec<_>>>()?)
    }
}
