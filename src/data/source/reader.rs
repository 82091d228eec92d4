//! A store's cells as tensors.

use std::cell::RefCell;
use std::sync::Arc;

use super::cache::Cache;
use super::damage::catch_damage;
use super::digest::OpenStore;
use super::shards::column_name;
use super::store::{Cell, Column, Kind};
use crate::data::Blocks;
use crate::data::image::{Encoded, Output, Raster, Size, Transform, plan};
use crate::error::{Error, ReadError, Result};
use crate::process::{Stage, during};
use crate::tensor::DType;

/// How many rows are tried in search of one that shows a column's shape.
const PROBES: usize = 1000;
const MAX_LIST: usize = 1 << 24;
/// A larger buffer is freed after use.
const KEPT_BYTES: usize = 64 << 20;

thread_local! {
    static CELL: RefCell<Cell> = RefCell::default();
}

/// How cells are read.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// By default, all that can be read.
    pub columns: Option<Vec<String>>,
    /// For every image.
    pub transform: Transform,
    /// Whether images are turned as their orientation tag says.
    pub follows_exif: bool,
    /// In bytes.
    pub cache: usize,
    /// The length that lists of numbers are cut to, or padded to with zeros.
    pub list_length: Option<usize>,
}

/// A column that is read.
#[derive(Clone)]
pub struct Field {
    /// The name that it was asked for by.
    pub name: String,
    /// What is stored.
    pub kind: Kind,
    /// That of its tensors, unless it holds text or bytes.
    pub dtype: Option<DType>,
    /// The shape of the first tensor that can be read, or why none can.
    pub shape: Result<Vec<usize>, String>,
    column: usize,
}

impl Field {
    /// Fails unless `found` is this field's shape.
    pub(crate) fn expect(&self, found: &[usize]) -> Result<(), String> {
        let (name, expected) = (&self.name, self.shape.as_ref()?);
        let remedy = match self.kind {
            _ if found == expected => return Ok(()),
            Kind::Image => "resize or crop the images to one size",
            _ => "a batch needs one shape",
        };
        Err(format!("its `{name}` has the shape {found:?} and the first has {expected:?}; {remedy}"))
    }
}

/// A cell that has been read.
pub enum Value<'a> {
    /// After its transform.
    Image(Raster, Output),
    /// As it is stored.
    Cell(&'a Cell),
}

impl Value<'_> {
    /// That of its tensor.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Image(raster, output) => output.shape(raster.size()).into(),
            Self::Cell(cell) => cell.shape.clone(),
        }
    }

    /// `place` must have the tensor's size and alignment.
    pub fn write(&self, place: &mut [u8]) {
        match self {
            Self::Image(raster, output) => output.write(raster, place),
            Self::Cell(cell) => place.copy_from_slice(&cell.bytes),
        }
    }

    /// Its elements, which are of `dtype`.
    pub(crate) fn to_bytes(&self, dtype: DType) -> Vec<u8> {
        let len = self.shape().iter().product::<usize>() * dtype.size();
        let mut aligned = vec![0u64; len.div_ceil(size_of::<u64>())];
        let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..len];
        self.write(bytes);
        bytes.to_vec()
    }

    /// An image file's contents, after `transform`.
    pub(crate) fn of_file(
        bytes: &[u8],
        transform: &Transform,
        follows_exif: bool,
        seed: u64,
    ) -> Result<Self, ReadError> {
        let decode = || {
            let encoded = Encoded::open(bytes, follows_exif)?;
            let plan = plan(&transform.steps, encoded.size(), seed)?;
            Ok(Self::Image(plan.apply(encoded.decode(plan.rows())?), transform.output()))
        };
        catch_damage(decode).unwrap_or_else(|panic| Err(format!("it is damaged ({panic})").into()))
    }

    /// An RGB image in memory, after `transform`.
    pub fn of_pixels(
        pixels: &[u8],
        (height, width): (usize, usize),
        transform: &Transform,
        seed: u64,
    ) -> Result<Self> {
        let size = transform.check().and_then(|()| Size::new(height, width).checked());
        let plan = size.and_then(|size| plan(&transform.steps, size, seed)).map_err(Error::invalid)?;
        Ok(Self::Image(
            plan.apply(Raster::from_rgb(Size::new(height, width), pixels, plan.rows())),
            transform.output(),
        ))
    }
}

/// Reads a store. Its failures are worded to follow a row's description. Clones share everything.
#[derive(Clone)]
pub struct Reader {
    store: Arc<OpenStore>,
    options: Arc<Options>,
    fields: Arc<[Field]>,
    cache: Option<Arc<Cache>>,
}

/// The place of the column that `name` means, preferring the same letter case.
pub fn find_column(columns: &[Column], name: &str) -> Result<usize, String> {
    let similar = |name: &str| {
        let mut found = (0..columns.len()).filter(|&column| columns[column].name.eq_ignore_ascii_case(name));
        found.next().filter(|_| found.next().is_none())
    };
    let found = columns.iter().position(|column| column.name == name);
    found.or_else(|| similar(name.trim())).or_else(|| similar(column_name(&name.to_lowercase()))).ok_or_else(
        || {
            let names: Vec<_> = columns.iter().take(20).map(|column| column.name.as_str()).collect();
            let more = if columns.len() > names.len() { ", ..." } else { "" };
            format!("there is no column `{name}`; the columns are {}{more}", names.join(", "))
        },
    )
}

impl Reader {
    /// Reads a row or so, to learn the shapes.
    pub fn new(store: Arc<OpenStore>, options: Options) -> Result<Self> {
        options.transform.check().map_err(Error::invalid)?;
        if options.list_length.is_some_and(|length| !(1..=MAX_LIST).contains(&length)) {
            return Err(Error::invalid(format_args!("the length of lists must be 1 to {MAX_LIST}")));
        }
        let columns = store.columns();
        let chosen: Vec<_> = match &options.columns {
            Some(names) => {
                let find =
                    |name: &String| Ok((name.clone(), find_column(columns, name).map_err(Error::invalid)?));
                names.iter().map(find).collect::<Result<_>>()?
            }
            None => (columns.iter().enumerate())
                .filter(|(_, column)| !matches!(column.kind, Kind::Unreadable(_)))
                .map(|(place, column)| (column.name.clone(), place))
                .collect(),
        };
        let images = chosen.iter().filter(|(_, column)| columns[*column].kind == Kind::Image).count();
        let cache = (images > 0 && options.cache > 0)
            .then(|| Cache::create(store.rows() * chosen.len(), options.cache));
        let mut reader = Self { store, options: Arc::new(options), fields: Arc::new([]), cache: None };
        reader.fields =
            chosen.into_iter().map(|(name, column)| reader.field(name, column)).collect::<Result<_>>()?;
        reader.cache = cache.transpose()?.map(Arc::new);
        Ok(reader)
    }

    fn field(&self, name: String, column: usize) -> Result<Field> {
        let (kind, output) = (self.store.columns()[column].kind.clone(), self.options.transform.output());
        let dtype = match &kind {
            Kind::Image => Some(output.dtype()),
            Kind::Numbers(dtype) => Some(*dtype),
            Kind::Flags => Some(DType::U8),
            Kind::Text | Kind::Bytes | Kind::Nested => None,
            Kind::Unreadable(what) => {
                return Err(Error::invalid(format_args!("column `{name}` cannot be read: it is {what}")));
            }
        };
        let probe = |row| match self.options.transform.fixed_size() {
            _ if dtype.is_none() => Ok(Vec::new()),
            Some(size) if kind == Kind::Image => Ok(output.shape(size).into()),
            _ => self.with_cell(row, column, |cell| match kind {
                Kind::Image => {
                    let size = Encoded::open(&cell.bytes, self.options.follows_exif)?.size();
                    Ok(output.shape(plan(&self.options.transform.steps, size, 0)?.size).into())
                }
                _ => Ok(cell.shape.clone()),
            }),
        };
        let mut first_problem = None;
        for row in 0..self.rows().min(PROBES) {
            let problem = match probe(row) {
                Ok(shape) => return Ok(Field { name, kind, dtype, shape: Ok(shape), column }),
                Err(failure) => failure.damage().map_err(|failure| failure.about(self.describe(row)))?,
            };
            first_problem.get_or_insert(problem);
        }
        let shape = Err(format!("{}: {}", self.describe(0), first_problem.unwrap_or_default()));
        Ok(Field { name, kind, dtype, shape, column })
    }

    /// The same store, read in another way.
    pub fn with(&self, change: impl FnOnce(&mut Options)) -> Result<Self> {
        let mut options = Options::clone(&self.options);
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

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    /// The size of the first image, after the transform.
    pub(crate) fn image_size(&self) -> Option<Size> {
        let shape = self.fields.iter().find(|field| field.kind == Kind::Image)?.shape.as_ref().ok()?;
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

    /// How to shuffle the fields, if reading them in any order would be slow.
    pub fn blocks(&self) -> Option<Blocks> {
        self.store.blocks(&self.fields.iter().map(|field| field.column).collect::<Vec<_>>())
    }

    /// A decoder's panic on a strange file is that file's failure.
    fn with_cell<T>(
        &self,
        row: usize,
        column: usize,
        then: impl FnOnce(&Cell) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let mut cell = CELL.take();
        cell.shape.clear();
        let outcome = catch_damage(|| {
            self.store.read(row, column, &mut cell)?;
            if let (Some(length), &[_]) = (self.options.list_length, &cell.shape[..]) {
                let size = if let Kind::Numbers(dtype) = self.store.columns()[column].kind {
                    dtype.size()
                } else {
                    1
                };
                cell.bytes.resize(length * size, 0);
                cell.shape[0] = length;
            }
            then(&cell)
        });
        if cell.bytes.capacity() <= KEPT_BYTES {
            CELL.set(cell);
        }
        outcome.unwrap_or_else(|panic| Err(format!("it is damaged ({panic})").into()))
    }

    /// Shows `then` a cell as it is stored, so an image is still encoded.
    pub fn stored<T>(
        &self,
        row: usize,
        field: usize,
        then: impl FnOnce(&Cell) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        self.with_cell(row, self.fields[field].column, then)
    }

    /// Shows `then` a field's value. A sample's images share one `seed`, and so their random choices.
    pub fn value<T>(
        &self,
        row: usize,
        field: usize,
        seed: u64,
        then: impl FnOnce(Value<'_>) -> T,
    ) -> Result<T, ReadError> {
        match self.fields[field].kind {
            Kind::Image => {
                Ok(then(Value::Image(self.image(row, field, seed)?, self.options.transform.output())))
            }
            _ => self.stored(row, field, |cell| Ok(then(Value::Cell(cell)))),
        }
    }

    /// Writes a tensor field into `place`, which is made for the field's shape.
    pub fn write(&self, row: usize, field: usize, seed: u64, place: &mut [u8]) -> Result<(), ReadError> {
        self.value(row, field, seed, |value| {
            match &value {
                Value::Image(raster, output) => self.fields[field].expect(&output.shape(raster.size()))?,
                Value::Cell(cell) => self.fields[field].expect(&cell.shape)?,
            }
            value.write(place);
            Ok(())
        })?
    }

    /// The cache holds an image as it is before the first random step.
    fn image(&self, row: usize, field: usize, seed: u64) -> Result<Raster, ReadError> {
        let (steps, entry) = (&self.options.transform.steps, field * self.rows() + row);
        let (fixed, random) = steps.split_at(steps.iter().take_while(|step| !step.is_random()).count());
        if let Some(cached) = self.cache.as_ref().and_then(|cache| cache.get(entry)) {
            let plan = plan(random, cached.size, seed)?;
            return Ok(during(Stage::Transform, || plan.apply(cached.load(plan.rows()))));
        }
        self.stored(row, field, |cell| {
            let encoded = Encoded::open(&cell.bytes, self.options.follows_exif)?;
            let first = plan(fixed, encoded.size(), seed)?;
            let second = plan(random, first.size, seed)?;
            let needed = if fixed.is_empty() { second.rows() } else { first.rows() };
            let Some(cache) = self.cache.as_ref().filter(|cache| cache.has_room(first.size)) else {
                let raster = encoded.decode(needed)?;
                return Ok(during(Stage::Transform, || second.apply(first.apply(raster))));
            };
            let raster = match encoded.decode(first.rows()).map(|raster| first.apply(raster)) {
                Ok(raster) => {
                    cache.add(entry, &raster);
                    raster
                }
                // Damage below the crop must not make the result depend on the room in the cache.
                Err(_) => first.apply(Encoded::open(&cell.bytes, self.options.follows_exif)?.decode(needed)?),
            };
            Ok(second.apply(raster))
        })
    }
}
