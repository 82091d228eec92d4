//! Which columns a reader reads, and as what.

use super::boxes::result_type;
use super::reader::Reader;
use super::roles::ColumnRole;
use crate::error::{Error, ReadError, Result};
use crate::formats::{ColumnKind, find_column};
use crate::storage::Cell;
use crate::tensor::{DType, byte_size};
use crate::transforms::{Encoded, ImagePlan, Transform};

/// How many rows are tried in search of one that shows a column's shape.
const PROBES: usize = 1000;
/// The most bytes of files that are no images which are read in search of a shape.
const PROBED_BYTES: usize = 256 << 20;
const MAX_LIST: usize = 1 << 24;

/// How cells are read.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// The columns that are read, or `None` for all.
    pub columns: Option<Vec<String>>,
    /// What is done to every image.
    pub transform: Transform,
    /// Whether images are turned as their orientation tag says. By default, as by the format's usual reader.
    pub follows_exif: Option<bool>,
    /// The budget of the cache of decoded images, in bytes.
    pub cache: usize,
    /// The length that flat lists of numbers are cut or padded to.
    pub list_length: Option<usize>,
    /// Columns whose first side is cut or padded to a length of their own.
    pub column_lengths: Vec<(String, usize)>,
    /// What a column is padded with, if not with zeros.
    pub pad_values: Vec<(String, f64)>,
    /// The roles that are stated. With `None` no column has a role, and every image is read as a photo.
    pub roles: Option<Vec<(String, ColumnRole)>>,
}

/// A column that is read.
#[derive(Clone)]
pub struct Field {
    /// The name that the column was asked for by.
    pub name: String,
    /// What is stored.
    pub kind: ColumnKind,
    /// The type of the field's tensors, unless it holds text, bytes or nested values.
    pub dtype: Option<DType>,
    /// The shape of the first tensor that can be read, or why none can.
    pub shape: Result<Vec<usize>, String>,
    /// What the transform does to the field.
    pub role: ColumnRole,
    /// Whether a sound row may have no value for the field.
    pub is_optional: bool,
    /// Why the field must not stand beside an image that is cropped, flipped or scaled, if it must not.
    pub geometry_conflict: Option<String>,
    /// Whether the field's images are turned as their orientation tag says.
    pub follows_exif: bool,
    pub(super) column: usize,
    /// The type and the number of channels of its image files, if they are masks.
    pub(super) mask: Option<(DType, usize)>,
    pub(super) padding: Option<Padding>,
}

/// How arrays are brought to one length.
#[derive(Clone)]
pub(super) struct Padding {
    length: usize,
    element: Vec<u8>,
    is_for_flat_lists: bool,
    /// The shape of an item, which an empty list does not show.
    item: Option<Vec<usize>>,
}

impl Padding {
    pub fn apply(&self, cell: &mut Cell) -> Result<(), ReadError> {
        if cell.shape.is_empty() || (self.is_for_flat_lists && cell.shape.len() > 1) {
            return Ok(());
        }
        if let (0, Some(item)) = (cell.shape[0], &self.item) {
            cell.shape.splice(1.., item.iter().copied());
        }
        cell.shape[0] = self.length;
        let elements = byte_size(DType::U8, &cell.shape).ok_or("it is too large to be padded")?;
        let (len, own) = (elements * self.element.len(), cell.bytes.len());
        cell.bytes.try_reserve(len.saturating_sub(own))?;
        cell.bytes.resize(len, 0);
        if len > own && self.element.iter().any(|&byte| byte != 0) {
            for element in cell.bytes[own..].chunks_exact_mut(self.element.len()) {
                element.copy_from_slice(&self.element);
            }
        }
        Ok(())
    }
}

impl Field {
    /// The type of the field's arrays for a caller that takes booleans, which `dtype` gives as `u8`.
    pub fn array_type(&self) -> Option<DType> {
        if self.kind == ColumnKind::Flags { Some(DType::Bool) } else { self.dtype }
    }

    /// Whether the field's cells are image files.
    pub fn is_image(&self) -> bool {
        self.kind == ColumnKind::Image
    }

    /// Whether the field's cells are text.
    pub fn is_text(&self) -> bool {
        self.kind == ColumnKind::Text
    }

    /// Whether the field's cells are [`Nested`](crate::formats::Nested) values.
    pub fn is_nested(&self) -> bool {
        self.kind == ColumnKind::Nested
    }

    /// Whether the field's image files, also those within lists and structs, are read as masks.
    pub fn has_mask_files(&self) -> bool {
        self.mask.is_some()
    }

    /// Whether the field's arrays are cut or padded along their first side, whatever their shape.
    pub fn has_own_length(&self) -> bool {
        self.padding.as_ref().is_some_and(|padding| !padding.is_for_flat_lists)
    }

    /// Fails unless `found` is this field's shape.
    pub(crate) fn expect(&self, found: &[usize]) -> Result<(), String> {
        let (name, expected) = (&self.name, self.shape.as_ref()?);
        let remedy = match self.kind {
            // `==` would call `memcmp`, whose AVX-512 version is very slow on a number's empty, unallocated shape.
            _ if found.iter().eq(expected) => return Ok(()),
            ColumnKind::Image => "resize or crop the images to one size",
            _ => "a batch needs one shape",
        };
        Err(format!("its `{name}` has the shape {found:?} and the first has {expected:?}; {remedy}"))
    }
}

impl Reader {
    /// The fields that the options ask for, still without their shapes.
    pub(super) fn choose_fields(&self) -> Result<Vec<Field>> {
        let (columns, options) = (self.store().columns(), self.options());
        let names = options.columns.clone();
        let names = names.unwrap_or_else(|| columns.iter().map(|column| column.name.clone()).collect());
        let masks = if options.roles.is_some() { self.masks()? } else { Vec::new() };
        let field = |(place, name): (usize, String)| {
            let found = if options.columns.is_some() { find_column(columns, &name) } else { Ok(place) };
            let column = found.map_err(Error::invalid)?;
            let role = match self.stated_role(column)? {
                Some(role) => role,
                None if masks.contains(&column) => ColumnRole::Mask,
                None if columns[column].has_images() => ColumnRole::Image,
                None => ColumnRole::Plain,
            };
            let mut field = self.field(name, column, role)?;
            let has_masks = match role {
                ColumnRole::Boxes(_) => masks.contains(&column),
                _ => role == ColumnRole::Mask && matches!(field.kind, ColumnKind::Image | ColumnKind::Nested),
            };
            if has_masks {
                let mask = self.image_traits(column)?.as_mask();
                (field.mask, field.dtype) = (Some(mask), (field.kind == ColumnKind::Image).then_some(mask.0));
            }
            Ok(field)
        };
        names.into_iter().enumerate().map(field).collect()
    }

    /// What `settings` say about `column`. A name that no column has is an error.
    fn setting<T: Copy>(&self, settings: &[(String, T)], column: usize) -> Result<Option<T>> {
        let mut found = None;
        for (name, setting) in settings {
            if find_column(self.store().columns(), name).map_err(Error::invalid)? == column {
                found = Some(*setting);
            }
        }
        Ok(found)
    }

    fn stated_role(&self, column: usize) -> Result<Option<ColumnRole>> {
        self.setting(self.options().roles.as_deref().unwrap_or_default(), column)
    }

    fn field(&self, name: String, column: usize, role: ColumnRole) -> Result<Field> {
        let stored = &self.store().columns()[column];
        let refuse = |problem: &str| Err(Error::invalid(format_args!("column `{name}` {problem}")));
        let (kind, dtype) = match (stored.kind.clone(), role) {
            (ColumnKind::Unreadable(what), _) => {
                return refuse(&format!("cannot be read: it is {what}; leave it out of the columns"));
            }
            (ColumnKind::Image | ColumnKind::Bytes, ColumnRole::Image) => {
                (ColumnKind::Image, Some(self.options().transform.output().dtype()))
            }
            (ColumnKind::Image | ColumnKind::Bytes, ColumnRole::Mask) => (ColumnKind::Image, None),
            (ColumnKind::Nested, ColumnRole::Mask) if stored.has_inner_images => (ColumnKind::Nested, None),
            (ColumnKind::Image, ColumnRole::Plain) => (ColumnKind::Bytes, None),
            (kind @ ColumnKind::Numbers(dtype), ColumnRole::Boxes(_)) => (kind, Some(result_type(dtype))),
            (kind @ ColumnKind::Numbers(dtype), ColumnRole::Mask | ColumnRole::Plain) => (kind, Some(dtype)),
            (ColumnKind::Flags, ColumnRole::Mask | ColumnRole::Plain) => (ColumnKind::Flags, Some(DType::U8)),
            (kind @ ColumnKind::Nested, ColumnRole::Boxes(_) | ColumnRole::Image)
            | (kind, ColumnRole::Plain) => (kind, None),
            (_, ColumnRole::Image) => return refuse("holds no image files"),
            (_, ColumnRole::Mask) => {
                return refuse("cannot be a mask: it holds neither image files nor arrays");
            }
            (_, ColumnRole::Boxes(_)) => return refuse("cannot be boxes: it holds no numbers"),
        };
        Ok(Field {
            padding: self.padding(&name, column, dtype.filter(|_| kind != ColumnKind::Image))?,
            follows_exif: self.options().follows_exif.unwrap_or(stored.is_upright),
            is_optional: stored.is_optional,
            shape: Ok(Vec::new()),
            geometry_conflict: None,
            name,
            kind,
            dtype,
            role,
            column,
            mask: None,
        })
    }

    /// How a column is padded, if it is. `dtype` is the type of its arrays, if it has any.
    fn padding(&self, name: &str, column: usize, dtype: Option<DType>) -> Result<Option<Padding>> {
        let options = self.options();
        let own = self.setting(&options.column_lengths, column)?;
        let value = self.setting(&options.pad_values, column)?;
        let refuse = |problem: &str| Error::invalid(format_args!("column `{name}` {problem}"));
        let (length, dtype) = match (own.or(options.list_length), dtype) {
            (Some(length), _) if !(1..=MAX_LIST).contains(&length) => {
                return Err(Error::invalid(format_args!("the length of lists must be 1 to {MAX_LIST}")));
            }
            (Some(length), Some(dtype)) => (length, dtype),
            _ if own.is_none() && value.is_none() => return Ok(None),
            (_, None) => return Err(refuse("cannot be padded: it holds no arrays of numbers")),
            (None, _) => return Err(refuse("has a padding value, but no list length")),
        };
        let value = value.unwrap_or(0.0);
        let is_flags = self.store().columns()[column].kind == ColumnKind::Flags;
        let element = dtype.element(value).filter(|_| !is_flags || value <= 1.0);
        let element = element.ok_or_else(|| refuse(&format!("cannot hold the padding value {value}")))?;
        let item = if own.is_some() { self.item_shape(column)? } else { None };
        Ok(Some(Padding { length, element, is_for_flat_lists: own.is_none(), item }))
    }

    /// The shape of the items in the first of a column's arrays that has any.
    fn item_shape(&self, column: usize) -> Result<Option<Vec<usize>>> {
        for row in 0..self.rows().min(PROBES) {
            match self.with_cell(row, column, |cell| Ok(cell.shape.clone())) {
                Ok(shape) if matches!(shape[..], [0, _, ..]) => {}
                Ok(shape) => return Ok(shape.get(1..).map(Vec::from)),
                Err(failure) => {
                    failure.damage_in(self.describe(row))?;
                }
            }
        }
        Ok(None)
    }

    /// The field with what only its rows can tell.
    pub(super) fn probed(&self, place: usize) -> Result<Field> {
        let mut field = self.fields()[place].clone();
        let has_images = |field: &Field| {
            let has_inner = self.store().columns()[field.column].has_inner_images;
            field.kind == ColumnKind::Image || (has_inner && field.role != ColumnRole::Plain)
        };
        if self.options().roles.is_some() && self.fields().iter().any(has_images) {
            field.geometry_conflict = self.geometry_conflict(place, self.stated_role(field.column)?)?;
        }
        if field.dtype.is_some() && !field.is_optional {
            field.shape = self.first_shape(place)?;
        } else if field.dtype.is_some() {
            field.shape = Err(format!("only some samples have `{}`", field.name));
        }
        Ok(field)
    }

    fn first_shape(&self, place: usize) -> Result<Result<Vec<usize>, String>> {
        let (field, transform) = (&self.fields()[place], &self.options().transform);
        let (mut first_problem, mut bytes) = (None, 0);
        for row in 0..self.rows().min(PROBES) {
            let shape = match (field.role, transform.fixed_size()) {
                (ColumnRole::Image, Some(size)) => Ok(transform.output().shape(size).into()),
                (ColumnRole::Image, None) => self.stored(row, place, |cell| {
                    bytes += cell.bytes.len();
                    let size = Encoded::open(&cell.bytes, field.follows_exif)?.size();
                    Ok(transform.output().shape(ImagePlan::of_steps(&transform.steps, size, 0)?.size).into())
                }),
                _ => self.value(row, place, 0, |value| value.shape()),
            };
            let problem = match shape {
                Ok(shape) => return Ok(Ok(shape)),
                Err(failure) => failure.damage_in(self.describe(row))?,
            };
            first_problem.get_or_insert(problem);
            if bytes > PROBED_BYTES {
                break;
            }
        }
        Ok(Err(format!("{}: {}", self.describe(0), first_problem.unwrap_or_default())))
    }
}
