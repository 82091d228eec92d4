//! `Source`, and how one is opened.

use std::path::PathBuf;

use super::field::ReadOptions;
use super::reader::Reader;
use super::roles::ColumnRole;
use crate::error::{BoxError, Error, Result};
use crate::formats::{
    Blocks, ColumnKind, ImageLabels, NumberType, OpenStore, ProgressCallback, ProgressTimer, StoreFormat,
    Windows,
};
use crate::loader::Dataset;
use crate::storage::{CacheNeed, Cell, Finder, Storage};
use crate::tensor::{DType, Layout, Sample};
use crate::transforms::Transform;

/// A [`Dataset`] that reads files where they lie. Only an index is kept in memory, and clones share it.
/// With the feature `remote`, a path may be a URL: see [`Storage`].
///
/// Each column of images or numbers is a field. Every sample must have the shapes of the first.
/// `docs/reference/sources.md` describes the formats.
///
/// ```no_run
/// use ringfeed::{Loader, Source, Transform};
///
/// let transform = Transform::new().random_resized_crop(224, 224).random_horizontal_flip(0.5);
/// let pets = Source::image_folder("pets").transform(transform).open()?;
/// println!("classes: {:?}", pets.classes());
/// for batch in Loader::builder().batch_size(64).shuffle(true).open(pets)?.epoch() {
///     assert_eq!(batch?.view::<u8>("image")?.shape()[1..], [3, 224, 224]);
/// }
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone)]
pub struct Source {
    reader: Reader,
    layout: Layout,
    /// The reader's fields that are tensors.
    tensors: Vec<usize>,
}

/// What a builder's paths are.
enum Input {
    Files(StoreFormat),
    ImageList(Option<ImageLabels>),
}

/// Options for a [`Source`].
#[must_use]
pub struct SourceBuilder<'a> {
    input: Input,
    paths: Vec<PathBuf>,
    split: Option<String>,
    options: ReadOptions,
    storage: Storage,
    callback: Box<ProgressCallback<'a>>,
}

impl Source {
    /// A folder with a subfolder of images for each class. The fields are `image` and `label` (`i64`).
    pub fn image_folder<'a>(root: impl Into<PathBuf>) -> SourceBuilder<'a> {
        SourceBuilder::new(Input::Files(StoreFormat::Images), [root])
    }

    /// Image files with a class for each, as a table lists them. The fields are `image` and `label` (`i64`).
    pub fn images<'a>(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        labels: impl IntoIterator<Item = i64>,
    ) -> SourceBuilder<'a> {
        let bytes: Vec<_> = labels.into_iter().flat_map(i64::to_ne_bytes).collect();
        let values = Cell { shape: vec![bytes.len() / size_of::<i64>()], bytes };
        let labels = ImageLabels { kind: ColumnKind::Numbers(DType::I64), values, classes: Vec::new() };
        SourceBuilder::new(Input::ImageList(Some(labels)), paths)
    }

    /// Tar shards in the WebDataset convention. Images are the field `image`, and `.cls` members `label`.
    ///
    /// A path may be a file, a folder, or a pattern with braces and wildcards.
    pub fn tar_shards<'a>(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> SourceBuilder<'a> {
        SourceBuilder::new(Input::Files(StoreFormat::Shards), paths)
    }

    /// Parquet files, with columns of numbers, of lists of numbers, or of encoded images. A path may be a file, a
    /// folder or a pattern.
    #[cfg(feature = "parquet")]
    pub fn parquet<'a>(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> SourceBuilder<'a> {
        SourceBuilder::new(Input::Files(StoreFormat::Parquet), paths)
    }

    /// Safetensors files, whose tensors count the samples along their first axis. A path may be a file, a folder or
    /// a pattern.
    pub fn safetensors<'a>(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> SourceBuilder<'a> {
        SourceBuilder::new(Input::Files(StoreFormat::Safetensors), paths)
    }

    /// Flat files of tokens of type `dtype`, which may be `None` for files that state their type. The
    /// field `tokens` (`i64`) holds a window of `length`, and one starts every `stride` tokens.
    pub fn tokens<'a>(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        dtype: impl Into<Option<DType>>,
        length: usize,
        stride: usize,
    ) -> SourceBuilder<'a> {
        SourceBuilder::new(
            Input::Files(StoreFormat::Tokens(Windows { dtype: dtype.into(), length, stride })),
            paths,
        )
    }

    /// The names of the classes in the order of their numbers, if the data has them.
    pub fn classes(&self) -> &[String] {
        let mut named = (0..self.reader.fields().len()).map(|field| self.reader.classes(field));
        named.find(|classes| !classes.is_empty()).unwrap_or_default()
    }

    pub(crate) fn of(reader: Reader) -> Result<Self> {
        let (mut layout, mut tensors) = (Layout::new(), Vec::new());
        for (place, field) in reader.fields().iter().enumerate() {
            if let Some(dtype) = field.dtype.filter(|_| !field.is_optional) {
                layout = layout.field_of(&field.name, dtype, field.shape.as_ref().map_err(Error::invalid)?);
                tensors.push(place);
            }
        }
        Ok(Self { reader, layout, tensors })
    }
}

impl<'a> SourceBuilder<'a> {
    fn new(input: Input, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let paths = paths.into_iter().map(Into::into).collect();
        let options = ReadOptions { roles: Some(Vec::new()), ..ReadOptions::default() };
        Self { input, paths, split: None, options, storage: Storage::new(), callback: Box::new(|_| Ok(())) }
    }

    /// Reads only these columns, in this order. Default: all that have images or numbers in every sample.
    /// A column that cannot be read is an error unless this leaves it out.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Takes those of a folder's shards or tables whose path says `train`, `validation` or `test`. A folder
    /// with several splits is refused without this.
    pub fn split(mut self, name: &str) -> Self {
        self.split = Some(name.to_owned());
        self
    }

    /// How URLs are reached, and where the cache is. Default: [`Storage::new`].
    pub fn storage(mut self, storage: Storage) -> Self {
        self.storage = storage;
        self
    }

    /// What is done to each image.
    pub fn transform(mut self, transform: Transform) -> Self {
        self.options.transform = transform;
        self
    }

    /// Turns images upright as their EXIF tag says. Default: as stored, like Pillow and torchvision, but
    /// upright in Parquet that Hugging Face's `datasets` wrote, as there.
    pub fn exif_rotate(mut self, rotate: bool) -> Self {
        self.options.follows_exif = Some(rotate);
        self
    }

    /// Keeps up to this many bytes of decoded images in shared memory, as they are before the first
    /// random step. The batches are the same with and without it. Default: 0.
    pub fn cache(mut self, bytes: usize) -> Self {
        self.options.cache = bytes;
        self
    }

    /// Cuts every flat list of numbers to `length`, or pads it with zeros. Default: they must agree.
    pub fn list_length(mut self, length: usize) -> Self {
        self.options.list_length = Some(length);
        self
    }

    /// Cuts or pads one column's arrays to `length` along their first side, whatever `list_length` says.
    pub fn column_length(mut self, column: &str, length: usize) -> Self {
        self.options.column_lengths.push((column.to_owned(), length));
        self
    }

    /// What a column's lists are padded with. Default: 0.
    pub fn pad_value(mut self, column: &str, value: f64) -> Self {
        self.options.pad_values.push((column.to_owned(), value));
        self
    }

    /// States what the transform does to a column. Default: a palette, grey or 16-bit image beside a photo
    /// is a mask, and a column that looks like boxes is refused under a step that moves pixels.
    pub fn role(mut self, column: &str, role: ColumnRole) -> Self {
        self.options.roles.get_or_insert_default().push((column.to_owned(), role));
        self
    }

    /// Tells `callback` the number of samples found so far, ten times a second. Its error ends the search.
    pub fn on_progress(mut self, callback: impl FnMut(usize) -> Result<(), BoxError> + 'a) -> Self {
        self.callback = Box::new(callback);
        self
    }

    /// Lists or indexes the files, and reads a sample to learn the shapes.
    pub fn open(self) -> Result<Source> {
        let is_chosen = self.options.columns.is_some();
        let reader = Reader::open(self)?;
        for field in reader.fields().iter().filter(|_| is_chosen) {
            let problem = match field.dtype {
                None => "holds neither images nor arrays of numbers",
                Some(_) if field.is_optional => "is only in some samples",
                Some(_) => continue,
            };
            return Err(Error::invalid(format_args!("column `{}` {problem}", field.name)));
        }
        reader.store().print_warnings();
        Source::of(reader)
    }
}

impl Reader {
    /// Opens what `builder` describes. Unlike a [`Source`], a reader also gives text and tensors of changing
    /// shape.
    fn open(builder: SourceBuilder<'_>) -> Result<Self> {
        let SourceBuilder { input, paths, split, options, storage, mut callback } = builder;
        let finder = Finder::new(storage);
        options.transform.check().map_err(Error::invalid)?;
        let store = match input {
            Input::Files(format) => format.open(
                &paths,
                (split.as_deref(), options.columns.as_deref()),
                &finder,
                &mut *callback,
            )?,
            Input::ImageList(_) if split.is_some() => {
                return Err(Error::invalid("a list of images has no splits"));
            }
            Input::ImageList(labels) => OpenStore::of_images(&paths, labels, &finder)?,
        };
        Self::new(store, options)
    }

    /// Opens what `builder` describes. Meanwhile it calls `poll` ten times a second, now and then with a line of
    /// progress to show. An error of `poll` ends the search.
    pub fn open_with_progress(
        builder: SourceBuilder<'_>,
        mut poll: impl FnMut(Option<String>) -> Result<(), BoxError>,
    ) -> Result<Self> {
        let mut timer = ProgressTimer::new();
        Self::open(builder.on_progress(move |found| poll(timer.due(found))))
    }

    /// Opens a list of image files, with labels of any type and shape, or with none. The labels are an array's
    /// type as NumPy names it (`f4`), its shape and its bytes. `classes` names their numbers.
    pub fn of_images(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        labels: Option<(String, Vec<usize>, Vec<u8>)>,
        classes: Vec<String>,
        storage: Storage,
    ) -> Result<Self> {
        let labels = match labels {
            Some((name, shape, bytes)) => {
                let kind = NumberType::named(&name).and_then(NumberType::column_kind);
                let kind =
                    kind.ok_or_else(|| Error::invalid(format_args!("labels cannot be of type {name}")))?;
                Some(ImageLabels { kind, values: Cell { bytes, shape }, classes })
            }
            None => None,
        };
        Self::open(SourceBuilder::new(Input::ImageList(labels), paths).storage(storage))
    }
}

impl Dataset for Source {
    fn len(&self) -> usize {
        self.reader.rows()
    }

    fn layout(&self) -> Layout {
        self.layout.clone()
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let seed = sample.seed();
        for &field in &self.tensors {
            self.reader.write(index, field, seed, sample.bytes_mut(&self.reader.fields()[field].name)?)?;
        }
        Ok(())
    }

    fn describe(&self, index: usize) -> Option<String> {
        Some(self.reader.describe(index))
    }

    fn fingerprint(&self) -> u64 {
        self.reader.store().fingerprint()
    }

    fn content_digest(&self) -> Option<u64> {
        Some(self.reader.store().content_digest())
    }

    fn blocks(&self) -> Option<Blocks> {
        self.reader.blocks()
    }

    fn cache_need(&self) -> Option<CacheNeed> {
        self.reader.store().cache_need()
    }

    fn fetch_ahead(&self, indices: &[usize], batches: usize) {
        self.reader.fetch_ahead(indices.iter().copied(), batches);
    }

    fn sharding(&self, lanes: u64) -> Result<Option<crate::loader::shard_shuffle::Sharding>> {
        Ok(self.reader.sharding(lanes))
    }
}

impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Source")
            .field("len", &self.len())
            .field("layout", &self.layout)
            .finish_non_exhaustive()
    }
}
