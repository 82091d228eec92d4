//! Data sets that are made of others. None has any state, so shuffling and resuming work as for any other.

use std::sync::Arc;

use super::Dataset;
use super::digest::digest_words;
use super::mixture::Mixture;
use super::shard_shuffle::Sharding;
use crate::error::{BoxError, Error, Result};
use crate::formats::Blocks;
use crate::storage::CacheNeed;
use crate::tensor::{Layout, Placement, Sample};

/// Some samples of a data set, in a chosen order. Sample `n` is the data set's sample `indices[n]`.
///
/// ```
/// # use ringfeed::{BoxError, Dataset, Layout, Sample};
/// # struct Photos;
/// # impl Dataset for Photos {
/// #     fn len(&self) -> usize { 1000 }
/// #     fn layout(&self) -> Layout { Layout::new().field::<u8>("x", &[]) }
/// #     fn read(&self, _: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> { Ok(sample.set("x", &[0u8])?) }
/// # }
/// use std::sync::Arc;
/// use ringfeed::Subset;
///
/// let photos = Arc::new(Photos);
/// let train = Subset::new(Arc::clone(&photos), 0..900)?;
/// let held_out = Subset::new(photos, 900..1000)?;
/// assert_eq!((train.len(), held_out.len()), (900, 100));
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Subset<D> {
    dataset: D,
    indices: Vec<usize>,
}

impl<D: Dataset> Subset<D> {
    /// Takes the samples with these indices, which may repeat. Fails if one is out of range.
    pub fn new(dataset: D, indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (len, mut checked) = (dataset.len(), Vec::new());
        for index in indices {
            if index >= len {
                return Err(Error::invalid(format_args!(
                    "the subset has index {index}, but the data set has {len} samples"
                )));
            }
            checked.push(index);
        }
        Ok(Self { dataset, indices: checked })
    }

    /// Each sample's index in the whole data set. A batch's own indices count within the subset.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// Combines a digest of the whole data set with the choice of samples.
    fn digest(&self, whole: u64) -> u64 {
        let indices = self.indices.iter().map(|&index| index as u64);
        digest_words([whole, self.dataset.len() as u64].into_iter().chain(indices))
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    fn len(&self) -> usize {
        self.indices.len()
    }

    fn layout(&self) -> Layout {
        self.dataset.layout()
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.dataset.cache_need()
    }

    fn fetch_ahead(&self, indices: &[usize], batches: usize) {
        self.dataset.fetch_ahead(&Vec::from_iter(indices.iter().map(|&index| self.indices[index])), batches);
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        self.dataset.read(self.indices[index], sample)
    }

    fn describe(&self, index: usize) -> Option<String> {
        let index = *self.indices.get(index)?;
        Some(self.dataset.describe(index).unwrap_or_else(|| format!("sample {index} of the whole data set")))
    }

    fn fingerprint(&self) -> u64 {
        self.digest(self.dataset.fingerprint())
    }

    fn content_digest(&self) -> Option<u64> {
        Some(self.digest(self.dataset.content_digest().unwrap_or(0)))
    }

    fn blocks(&self) -> Option<Blocks> {
        let blocks = self.dataset.blocks()?;
        if self.indices.is_sorted() { Some(blocks.of_rows(&self.indices)) } else { None }
    }

    fn sharding(&self, lanes: u64) -> Result<Option<Sharding>> {
        self.dataset.sharding(lanes)?.map(|whole| whole.of_indices(&self.indices)).transpose()
    }
}

/// Fails if there are no parts, or if their layouts differ.
pub(super) fn check_layouts(parts: &[impl Dataset]) -> Result<()> {
    let first = parts.first().ok_or_else(|| Error::invalid("there are no data sets to join"))?.layout();
    for (number, part) in parts.iter().enumerate() {
        let layout = part.layout();
        if layout != first {
            return Err(Error::invalid(format_args!(
                "cannot join data sets with different layouts: part 0 has `{first}`, and part {number} has \
                 `{layout}`; convert one with `Map`"
            )));
        }
    }
    Ok(())
}

/// Several data sets with the same layout, one after the other.
///
/// To join data sets of different types, box them as `Box<dyn Dataset + Send>`.
#[derive(Clone, Debug)]
pub struct Concat<D> {
    parts: Vec<D>,
    /// The index of each part's first sample.
    starts: Vec<usize>,
    len: usize,
}

impl<D: Dataset> Concat<D> {
    /// Joins `parts`. Fails if there are none, or if their layouts differ.
    pub fn new(parts: impl IntoIterator<Item = D>) -> Result<Self> {
        let parts = Vec::from_iter(parts);
        check_layouts(&parts)?;
        let (mut starts, mut len) = (Vec::new(), 0usize);
        for part in &parts {
            starts.push(len);
            len = len.checked_add(part.len()).ok_or_else(|| Error::invalid("there are too many samples"))?;
        }
        Ok(Self { parts, starts, len })
    }

    /// The number of the part that holds sample `index`, and the sample's index there.
    fn locate(&self, index: usize) -> (usize, usize) {
        let part = self.starts.partition_point(|&start| start <= index) - 1;
        (part, index - self.starts[part])
    }

    fn digest(&self, of_part: impl Fn(&D) -> u64) -> u64 {
        digest_words(self.parts.iter().flat_map(|part| [part.len() as u64, of_part(part)]))
    }
}

/// Has each of `parts` fetch its share of the samples at these `places`: a part's number and an index in it.
pub(super) fn fetch_parts_ahead(
    parts: &[impl Dataset],
    places: impl Iterator<Item = (usize, usize)>,
    batches: usize,
) {
    let mut shares = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (part, index) in places {
        shares.entry(part).or_default().push(index);
    }
    for (part, indices) in shares {
        parts[part].fetch_ahead(&indices, batches);
    }
}

impl<D: Dataset> Dataset for Concat<D> {
    fn len(&self) -> usize {
        self.len
    }

    fn layout(&self) -> Layout {
        self.parts[0].layout()
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.parts.iter().map(D::cache_need).fold(None, CacheNeed::join)
    }

    fn fetch_ahead(&self, indices: &[usize], batches: usize) {
        fetch_parts_ahead(&self.parts, indices.iter().map(|&index| self.locate(index)), batches);
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let (part, index) = self.locate(index);
        self.parts[part].read(index, sample)
    }

    fn describe(&self, index: usize) -> Option<String> {
        let (part, index) = self.locate(index);
        Some(self.parts[part].describe(index).unwrap_or_else(|| format!("sample {index} of part {part}")))
    }

    fn fingerprint(&self) -> u64 {
        self.digest(D::fingerprint)
    }

    fn content_digest(&self) -> Option<u64> {
        Some(self.digest(|part| part.content_digest().unwrap_or(0)))
    }

    fn sharding(&self, lanes: u64) -> Result<Option<Sharding>> {
        Sharding::joined(&self.parts.iter().map(|part| part.sharding(lanes)).collect::<Result<Vec<_>>>()?)
    }
}

/// A data set whose samples are computed from those of another, in the workers.
///
/// ```
/// # use ringfeed::{BoxError, Dataset, Layout, Sample};
/// # struct Photos;
/// # impl Dataset for Photos {
/// #     fn len(&self) -> usize { 10 }
/// #     fn layout(&self) -> Layout { Layout::new().field::<u8>("image", &[28, 28]) }
/// #     fn read(&self, _: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
/// #         Ok(sample.set("image", &[255u8; 784])?)
/// #     }
/// # }
/// use ringfeed::{Loader, Map};
///
/// let layout = Layout::new().field::<f32>("image", &[28, 28]);
/// let scaled = Map::new(Photos, layout, |input, output| {
///     let pixels = input.view::<u8>("image")?;
///     output.view_mut::<f32>("image")?.zip_mut_with(&pixels, |out, &pixel| *out = f32::from(pixel) / 255.0);
///     Ok(())
/// })?;
/// let batch = Loader::builder().open(scaled)?.epoch().next().unwrap()?;
/// assert_eq!(batch.slice::<f32>("image")?, [1.0; 784]);
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone)]
pub struct Map<D, F> {
    dataset: D,
    /// The placement of a batch of one sample of `dataset`.
    input: Placement,
    layout: Layout,
    function: F,
}

impl<D, F> Map<D, F>
where
    D: Dataset,
    F: Fn(&Sample<'_>, &mut Sample<'_>) -> Result<(), BoxError>,
{
    /// `function(input, output)` reads a sample of `dataset` and writes every field of `layout`. Both samples
    /// have the same [`seed`](Sample::seed). Fails if the layout of `dataset` is not valid.
    pub fn new(dataset: D, layout: Layout, function: F) -> Result<Self> {
        let input = dataset.layout();
        input.validate(1)?;
        Ok(Self { dataset, input: Placement::new(input, 1), layout, function })
    }
}

impl<D, F> Dataset for Map<D, F>
where
    D: Dataset,
    F: Fn(&Sample<'_>, &mut Sample<'_>) -> Result<(), BoxError>,
{
    fn len(&self) -> usize {
        self.dataset.len()
    }

    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.dataset.cache_need()
    }

    fn fetch_ahead(&self, indices: &[usize], batches: usize) {
        self.dataset.fetch_ahead(indices, batches);
    }

    fn read(&self, index: usize, output: &mut Sample<'_>) -> Result<(), BoxError> {
        // Words, so that the memory is aligned for every type of element.
        let mut memory = vec![0u64; self.input.size().div_ceil(size_of::<u64>())];
        let (seed, mut written) = (output.seed(), 0);
        let seed = || seed;
        let mut input =
            Sample::new(&self.input, bytemuck::cast_slice_mut(&mut memory), 0, &seed, &mut written);
        self.dataset.read(index, &mut input)?;
        input.require_complete()?;
        (self.function)(&input, output)
    }

    fn describe(&self, index: usize) -> Option<String> {
        self.dataset.describe(index)
    }

    fn fingerprint(&self) -> u64 {
        self.dataset.fingerprint()
    }

    fn content_digest(&self) -> Option<u64> {
        self.dataset.content_digest()
    }

    fn blocks(&self) -> Option<Blocks> {
        self.dataset.blocks()
    }

    fn mixture(&self) -> Option<Arc<Mixture>> {
        self.dataset.mixture()
    }

    fn sharding(&self, lanes: u64) -> Result<Option<Sharding>> {
        self.dataset.sharding(lanes)
    }
}

impl<D: std::fmt::Debug, F> std::fmt::Debug for Map<D, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Map")
            .field("dataset", &self.dataset)
            .field("layout", &self.layout)
            .finish_non_exhaustive()
    }
}
