//! What a sample consists of.

use super::dtype::byte_size;
use super::{DType, Element};
use crate::error::{Error, Result};

/// A sample records which fields it has written in one word.
const MAX_FIELDS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FieldLayout {
    pub name: String,
    pub dtype: DType,
    /// The shape of one sample. In a padded field, the first extent is the greatest length.
    pub shape: Vec<usize>,
    /// The bytes of the value that short samples are padded with, if the field is padded.
    pub pad: Option<Vec<u8>>,
}

impl FieldLayout {
    /// The greatest size of one sample.
    pub fn bytes(&self) -> usize {
        self.dtype.size() * self.shape.iter().product::<usize>()
    }

    /// The size of one step along a padded field's first axis.
    pub fn step_bytes(&self) -> usize {
        self.dtype.size() * self.shape[1..].iter().product::<usize>()
    }
}

impl std::fmt::Display for FieldLayout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}{:?}", self.name, self.dtype, self.shape)?;
        match &self.pad {
            Some(pad) => write!(f, " padded with {}", self.dtype.text(pad)),
            None => Ok(()),
        }
    }
}

/// The named, typed tensors that make up one sample: at most 64 of them.
///
/// ```
/// let layout = ringfeed::Layout::new().field::<u8>("image", &[3, 32, 32]).field::<i64>("label", &[]);
/// assert_eq!(layout.sample_bytes(), 3 * 32 * 32 + 8);
/// assert_eq!(layout.to_string(), "image: u8[3, 32, 32], label: i64[]");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub(super) fields: Vec<FieldLayout>,
}

impl Layout {
    /// A layout with no fields yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a field. `shape` is that of one sample, so `&[]` is a scalar.
    #[must_use]
    pub fn field<T: Element>(self, name: &str, shape: &[usize]) -> Self {
        self.field_of(name, T::DTYPE, shape)
    }

    pub(crate) fn field_of(mut self, name: &str, dtype: DType, shape: &[usize]) -> Self {
        self.fields.push(FieldLayout { name: name.to_owned(), dtype, shape: shape.to_vec(), pad: None });
        self
    }

    /// Adds a field whose first axis has another length in each sample, up to `max_shape[0]`.
    ///
    /// A batch is as long as its longest sample, and the others are filled up with `pad`.
    /// [`Batch::lengths`](crate::Batch::lengths) gives each sample's own length.
    ///
    /// ```
    /// use ringfeed::{BoxError, Dataset, Layout, Loader, Sample};
    ///
    /// struct Sentences(Vec<Vec<i64>>);
    ///
    /// impl Dataset for Sentences {
    ///     fn len(&self) -> usize {
    ///         self.0.len()
    ///     }
    ///
    ///     fn layout(&self) -> Layout {
    ///         Layout::new().padded_field::<i64>("tokens", &[512], -1)
    ///     }
    ///
    ///     fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
    ///         Ok(sample.set("tokens", &self.0[index])?)
    ///     }
    /// }
    ///
    /// let mut loader = Loader::builder().batch_size(2).open(Sentences(vec![vec![7], vec![4, 5, 6]]))?;
    /// let batch = loader.epoch().next().unwrap()?;
    /// assert_eq!(batch.slice::<i64>("tokens")?, [7, -1, -1, 4, 5, 6]);
    /// assert_eq!(batch.lengths("tokens")?, [1, 3]);
    /// # Ok::<(), ringfeed::Error>(())
    /// ```
    #[must_use]
    pub fn padded_field<T: Element>(mut self, name: &str, max_shape: &[usize], pad: T) -> Self {
        let (name, pad) = (name.to_owned(), Some(bytemuck::bytes_of(&pad).to_vec()));
        self.fields.push(FieldLayout { name, dtype: T::DTYPE, shape: max_shape.to_vec(), pad });
        self
    }

    /// Each field's name, type and shape, in order. A padded field has its greatest shape.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.fields.iter().map(|field| (field.name.as_str(), field.dtype, field.shape.as_slice()))
    }

    /// The size of one sample, with every padded field at its greatest length.
    pub fn sample_bytes(&self) -> usize {
        self.fields.iter().map(FieldLayout::bytes).sum()
    }

    /// Checks that batches of `rows` samples can be laid out.
    pub(crate) fn validate(&self, rows: usize) -> Result<()> {
        if !(1..=MAX_FIELDS).contains(&self.fields.len()) {
            let count = self.fields.len();
            return Err(Error::invalid(format_args!("a layout needs 1 to {MAX_FIELDS} fields, not {count}")));
        }
        for (index, FieldLayout { name, dtype, shape, pad }) in self.fields.iter().enumerate() {
            if self.fields[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::invalid(format_args!("the layout has two fields named `{name}`")));
            }
            if pad.is_some() && (shape.is_empty() || shape.contains(&0)) {
                return Err(Error::invalid(format_args!(
                    "the padded field `{name}` has the shape {shape:?}; give its greatest length, and no 0"
                )));
            }
            let batch_shape = [shape.as_slice(), &[rows]].concat();
            if byte_size(*dtype, &batch_shape).is_none() || byte_size(DType::U64, &[rows]).is_none() {
                return Err(Error::invalid(format_args!(
                    "{rows} samples of `{name}` {shape:?} are too large"
                )));
            }
        }
        Ok(())
    }

    /// The position of field `name`.
    #[inline]
    pub(super) fn position(&self, name: &str) -> Result<usize> {
        self.fields.iter().position(|field| field.name == name).ok_or_else(|| self.no_such_field(name))
    }

    /// The position of field `name`, which must hold `T`.
    #[inline]
    pub(super) fn find<T: Element>(&self, name: &str) -> Result<usize> {
        let field = self.position(name)?;
        match self.fields[field].dtype {
            dtype if dtype == T::DTYPE => Ok(field),
            dtype => Err(Error::invalid(format_args!("field `{name}` holds {dtype}, not {}", T::DTYPE))),
        }
    }

    #[cold]
    fn no_such_field(&self, name: &str) -> Error {
        let names: Vec<_> = self.fields().map(|(name, ..)| name).collect();
        Error::invalid(format_args!("there is no field `{name}`, only {names:?}"))
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fields: Vec<_> = self.fields.iter().map(ToString::to_string).collect();
        f.write_str(&fields.join(", "))
    }
}

/// The error for asking about lengths in a field that has none.
pub(super) fn not_padded(name: &str) -> Error {
    Error::invalid(format_args!("field `{name}` has a fixed shape; declare it with `padded_field`"))
}
