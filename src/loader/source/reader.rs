//! A store's cells as tensors.

use std::cell::RefCell;
use std::sync::Arc;

use super::cache::ImageCache;
use super::field::{Field, ReadOptions};
use super::masks::Mask;
use super::roles::ColumnRole;
use super::value::Value;
use crate::error::{Error, ReadError, Result};
use crate::formats::{Blocks, ColumnKind, Nested, OpenStore, Store, guard_decoder};
use crate::loader::shard_shuffle::Sharding;
use crate::process::Stage;
use crate::storage::{Ahead, Cell};
use crate::tensor::DType;
use crate::transforms::{Encoded, ImagePlan, Raster, Size};

/// The size of the largest buffer that is kept for the next read.
const KEPT_BYTES: usize = 64 << 20;

thread_local! {
    static CELL: RefCell<Cell> = RefCell::default();
}

/// Reads a store. Its failures are worded to follow a row's description. Clones share everything.
#[derive(Clone)]
pub struct Reader {
    store: Arc<OpenStore>,
    options: Arc<ReadOptions>,
    fields: Arc<[Field]>,
    cache: Option<Arc<ImageCache>>,
}

impl Reader {
    /// Makes a reader, which reads a row or so to learn the shapes.
    pub fn new(store: Arc<OpenStore>, options: ReadOptions) -> Result<Self> {
        options.transform.check().map_err(Error::invalid)?;
        let mut reader = Self { store, options: Arc::new(options), fields: Arc::new([]), cache: None };
        reader.fields = reader.choose_fields()?.into();
        let follows = |field: &&Field| matches!(field.role, ColumnRole::Mask | ColumnRole::Boxes(_));
        if let Some(field) = reader.fields.iter().find(follows) {
            let named = |problem| Error::invalid(format_args!("column `{}`: {problem}", field.name));
            reader.options.transform.check_following().map_err(named)?;
        }
        reader.fields = (0..reader.fields.len()).map(|place| reader.probed(place)).collect::<Result<_>>()?;
        let geometry_conflict = reader.fields.iter().find_map(|field| field.geometry_conflict.as_ref());
        if let Some(geometry_conflict) = geometry_conflict.filter(|_| reader.options.transform.moves_pixels())
        {
            return Err(Error::invalid(geometry_conflict));
        }
        if reader.options.cache > 0 && reader.fields.iter().any(|field| field.role == ColumnRole::Image) {
            // The digest covers the files' names within their folder, and the first row's place gives the folder.
            let Self { store, options, .. } = &reader;
            let contents = format!("{:?}", (store.content_digest(), store.describe(0), options));
            let cache = ImageCache::create(reader.rows() * reader.fields.len(), options.cache, contents)?;
            reader.cache = Some(Arc::new(cache));
        }
        Ok(reader)
    }

    /// Makes a reader of all the columns of a store that has no images.
    pub fn of_store(store: impl Store + 'static) -> Result<Self> {
        Self::new(Arc::new(OpenStore::new(Box::new(store))?), ReadOptions::default())
    }

    /// Makes a reader of the same store, with changed options.
    pub fn with(&self, change: impl FnOnce(&mut ReadOptions)) -> Result<Self> {
        let mut options = ReadOptions::clone(&self.options);
        change(&mut options);
        Self::new(Arc::clone(&self.store), options)
    }

    /// The number of samples.
    pub fn rows(&self) -> usize {
        self.store.rows()
    }

    /// The columns that are read.
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// How the cells are read.
    pub fn options(&self) -> &ReadOptions {
        &self.options
    }

    /// The size of the first image, after the transform.
    pub(crate) fn image_size(&self) -> Option<Size> {
        let shape = self.fields.iter().find(|field| field.kind == ColumnKind::Image)?.shape.as_ref().ok()?;
        let sides = &shape[usize::from(!self.options.transform.is_channels_last)..];
        Some(Size::new(sides[0], sides[1]))
    }

    /// The format's index.
    pub fn store(&self) -> &OpenStore {
        &self.store
    }

    /// The names of the classes that a field's numbers stand for.
    pub fn classes(&self, field: usize) -> &[String] {
        &self.store.columns()[self.fields[field].column].classes
    }

    /// Where a person finds the row.
    pub fn describe(&self, row: usize) -> String {
        self.store.describe(row)
    }

    /// The error for a `failure` to read `row`.
    pub fn error(&self, row: usize, failure: ReadError) -> Error {
        failure.about(self.describe(row))
    }

    /// How to shuffle the fields, if reading them in any order would be slow.
    pub fn blocks(&self) -> Option<Blocks> {
        self.store.blocks(&self.fields.iter().map(|field| field.column).collect::<Vec<_>>())
    }

    /// Whether a read may have to wait for a remote store or for a shard to be unpacked.
    pub fn may_wait(&self) -> bool {
        self.store.cache_need().is_some()
    }

    /// Starts to fetch what these rows need into the cache, on other threads. They are one of so many `batches` in
    /// flight.
    pub fn fetch_ahead(&self, rows: impl IntoIterator<Item = usize>, batches: usize) {
        let Some(mut ahead) = self.store.cache_need().map(|need| Ahead::new(need, batches)) else { return };
        for row in rows.into_iter().filter(|&row| row < self.rows()) {
            self.fields.iter().for_each(|field| self.store.fetch_ahead(row, field.column, &mut ahead));
        }
        ahead.start();
    }

    /// The shards, if there are any, for reading the fields from so many `lanes` in turn.
    pub fn sharding(&self, lanes: u64) -> Option<Sharding> {
        let columns = Vec::from_iter(self.fields.iter().map(|field| field.column));
        self.store.shards(&columns, lanes).map(Sharding::Rows)
    }

    /// Reads a cell and shows it to `then`. A decoder's panic on a strange file is that file's failure.
    pub(super) fn with_cell<T>(
        &self,
        row: usize,
        column: usize,
        then: impl FnOnce(&mut Cell) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let mut cell = CELL.take();
        cell.shape.clear();
        let outcome = guard_decoder(|| {
            self.store.read(row, column, &mut cell)?;
            then(&mut cell)
        });
        if cell.bytes.capacity() <= KEPT_BYTES {
            CELL.set(cell);
        }
        outcome
    }

    /// Shows `then` a cell as it is stored, so an image is still encoded.
    pub fn stored<T>(
        &self,
        row: usize,
        field: usize,
        then: impl FnOnce(&Cell) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let field = &self.fields[field];
        self.with_cell(row, field.column, |cell| {
            if let Some(padding) = &field.padding {
                padding.apply(cell)?;
            }
            then(cell)
        })
    }

    /// Whether a row has a value for a field. Only one that is optional may have none.
    pub fn has(&self, row: usize, field: usize) -> Result<bool, ReadError> {
        let field = &self.fields[field];
        if !field.is_optional {
            return Ok(true);
        }
        guard_decoder(|| self.store.has(row, field.column))
    }

    /// Whether a row has a null or no member for a field, optional or not. A damaged cell is neither.
    pub fn lacks(&self, row: usize, field: usize) -> Result<bool, ReadError> {
        match guard_decoder(|| self.store.has(row, self.fields[field].column)) {
            Err(failure @ ReadError::Unavailable { .. }) => Err(failure),
            has => Ok(has == Ok(false)),
        }
    }

    /// Shows `then` a field's value. A sample's fields share one `seed`, and so their random choices.
    pub fn value<T>(
        &self,
        row: usize,
        place: usize,
        seed: u64,
        then: impl FnOnce(Value<'_>) -> T,
    ) -> Result<T, ReadError> {
        let field = &self.fields[place];
        match field.role {
            ColumnRole::Image if field.kind == ColumnKind::Image => {
                let (raster, plan) = self.image(row, place, seed)?;
                Ok(then(Value::Image(raster, self.options.transform.output().erased_as(&plan.output))))
            }
            ColumnRole::Mask if field.kind == ColumnKind::Nested => {
                self.stored(row, place, |cell| Ok(then(Value::Cell(cell))))
            }
            ColumnRole::Mask | ColumnRole::Boxes(_) => {
                let image_size = self.original_size(row)?;
                let followed =
                    self.with_cell(row, field.column, |cell| self.follow(field, cell, image_size, seed));
                let named = |problem: &str| format!("`{}`: {problem}", field.name);
                let mut cell = followed.map_err(|failure| failure.reworded(named))?;
                if let Some(padding) = &field.padding {
                    padding.apply(&mut cell)?;
                }
                Ok(then(Value::Cell(&cell)))
            }
            _ => self.stored(row, place, |cell| Ok(then(Value::Cell(cell)))),
        }
    }

    /// Shows `then` an image `file` that lies within a row's nested value, and the type of its elements.
    pub fn inner_image<T>(
        &self,
        (row, place): (usize, usize),
        file: &[u8],
        seed: u64,
        then: impl FnOnce(Value<'_>, DType) -> T,
    ) -> Result<T, ReadError> {
        let (field, transform) = (&self.fields[place], &self.options.transform);
        let named = |failure: ReadError| failure.reworded(|problem| format!("`{}`: {problem}", field.name));
        let Some((dtype, _)) = field.mask else {
            let image = Value::of_file(file, transform, field.follows_exif, seed).map_err(named)?;
            return Ok(then(image, transform.output().dtype()));
        };
        let image_size = self.original_size(row)?;
        let mask = guard_decoder(|| self.follow_mask(self.decode_mask(field, file)?, image_size, seed));
        Ok(then(Value::Cell(&mask.map_err(named)?), dtype))
    }

    /// The size of the image that a row's masks and boxes belong to, before the transform.
    pub(super) fn original_size(&self, row: usize) -> Result<Option<Size>, ReadError> {
        for role in [ColumnRole::Image, ColumnRole::Mask] {
            for (place, field) in self.fields.iter().enumerate() {
                if field.kind == ColumnKind::Image && field.role == role && self.has(row, place)? {
                    let size = |cell: &Cell| Ok(Encoded::open(&cell.bytes, field.follows_exif)?.size());
                    return self.stored(row, place, size).map(Some);
                }
            }
        }
        Ok(None)
    }

    /// A mask or boxes after the transform's geometry.
    fn follow(
        &self,
        field: &Field,
        cell: &mut Cell,
        image_size: Option<Size>,
        seed: u64,
    ) -> Result<Cell, ReadError> {
        let boxes_plan = || -> Result<ImagePlan, String> {
            ImagePlan::of_steps(
                &self.options.transform.steps,
                image_size.ok_or("it has no image beside it")?,
                seed,
            )
        };
        let mask = match (field.role, &field.kind, field.dtype) {
            (ColumnRole::Boxes(format), &ColumnKind::Numbers(dtype), _) => {
                return Ok(format.follow_array(cell, dtype, &boxes_plan()?)?);
            }
            (ColumnRole::Boxes(format), ..) => {
                let (mut value, mut moved) = (Nested::of(cell), Cell::default());
                format.follow_nested(&mut value, true, &boxes_plan()?)?;
                value.store(&mut moved);
                return Ok(moved);
            }
            (_, ColumnKind::Image, _) => self.decode_mask(field, &cell.bytes)?,
            (.., dtype) => {
                Mask::of_array(std::mem::take(cell), dtype.expect("a mask has a type"), image_size)?
            }
        };
        self.follow_mask(mask, image_size, seed)
    }

    fn decode_mask(&self, field: &Field, file: &[u8]) -> Result<Mask, ReadError> {
        let (image, mask_type) =
            (Encoded::open(file, field.follows_exif)?, field.mask.expect("it holds masks"));
        Mask::decode(image, mask_type, self.options.transform.is_channels_last)
    }

    fn follow_mask(&self, mask: Mask, image_size: Option<Size>, seed: u64) -> Result<Cell, ReadError> {
        let plan =
            ImagePlan::of_steps(&self.options.transform.steps, image_size.unwrap_or(mask.size()), seed)?;
        Ok(Stage::Transform.time(|| mask.follow(&plan))?)
    }

    /// Runs a batch's `reads`. What they give counts only if this succeeds: a file may have changed.
    pub fn batch<T>(&self, reads: impl FnOnce() -> T) -> Result<T, ReadError> {
        match self.store.files() {
            Some(files) => files.check_after(reads),
            None => Ok(reads()),
        }
    }

    /// Writes a tensor field into `place`, which is made for the field's shape.
    pub fn write(&self, row: usize, field: usize, seed: u64, place: &mut [u8]) -> Result<(), ReadError> {
        let Field { column, padding, .. } = &self.fields[field];
        if padding.is_none() && self.store.write(row, *column, place)? {
            return Ok(());
        }
        self.value(row, field, seed, |value| {
            match &value {
                Value::Image(raster, output) => self.fields[field].expect(&output.shape(raster.size()))?,
                Value::Cell(cell) => self.fields[field].expect(&cell.shape)?,
            }
            value.write(place);
            Ok(())
        })?
    }

    /// Decodes and transforms an image, and gives the plan of its last steps too. The cache holds it as it is before the first random step.
    fn image(&self, row: usize, field: usize, seed: u64) -> Result<(Raster, ImagePlan), ReadError> {
        let (steps, entry) = (&self.options.transform.steps, field * self.rows() + row);
        let follows_exif = self.fields[field].follows_exif;
        let (fixed, random) = steps.split_at(steps.iter().take_while(|step| !step.is_random()).count());
        if let Some(cached) = self.cache.as_ref().and_then(|cache| cache.get(entry)) {
            let plan = ImagePlan::of_later_steps(fixed, random, cached.size, seed)?;
            return Ok((Stage::Transform.time(|| plan.apply(cached.load(plan.region().rows))), plan));
        }
        self.stored(row, field, |cell| {
            let encoded = Encoded::open(&cell.bytes, follows_exif)?;
            let first = ImagePlan::of_steps(fixed, encoded.size(), seed)?;
            let second = ImagePlan::of_later_steps(fixed, random, first.size, seed)?;
            let needed = if fixed.is_empty() { second.region() } else { first.region() };
            let Some(cache) = self.cache.as_ref().filter(|cache| cache.has_room(first.size)) else {
                let raster = encoded.decode(&needed)?;
                return Ok((Stage::Transform.time(|| second.apply(first.apply(raster))), second));
            };
            let raster = match encoded.decode(&first.region()).map(|raster| first.apply(raster)) {
                Ok(raster) => {
                    cache.add(entry, &raster);
                    raster
                }
                // Damage below the crop must not make the result depend on the room in the cache.
                Err(_) => first.apply(Encoded::open(&cell.bytes, follows_exif)?.decode(&needed)?),
            };
            Ok((second.apply(raster), second))
        })
    }
}
