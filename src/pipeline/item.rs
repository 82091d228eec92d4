//! What travels in a queue.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// Named values, in the order in which they were added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Item {
    fields: Vec<(String, Value)>,
    is_batch: bool,
}

/// A field of an item. A number is a tensor with no axes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Value {
    /// Numbers.
    Tensor(Tensor),
    /// Text, such as a name.
    Text(String),
    /// Bytes, such as a file's contents.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// What a batch has in place of a tensor, for values that cannot be stacked.
    List(Vec<Value>),
}

impl Item {
    /// One row, with no fields yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Several rows: each field is to be a list, or a tensor with the rows along its first axis.
    pub fn batch() -> Self {
        Self { is_batch: true, ..Self::default() }
    }

    /// Whether the item has several rows.
    pub fn is_batch(&self) -> bool {
        self.is_batch
    }

    /// Adds a field, or replaces the one of that name.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        match self.fields.iter_mut().find(|(known, _)| known == name) {
            Some((_, old)) => *old = value.into(),
            None => self.fields.push((name.to_owned(), value.into())),
        }
        self
    }

    /// Fails if there is no such field.
    pub fn get(&self, name: &str) -> Result<&Value> {
        self.find(name).map(|place| &self.fields[place].1)
    }

    /// Takes a field out. Fails if there is none.
    pub fn remove(&mut self, name: &str) -> Result<Value> {
        self.find(name).map(|place| self.fields.remove(place).1)
    }

    /// Each field's name and value.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.fields.iter().map(|(name, value)| (name.as_str(), value))
    }

    fn find(&self, name: &str) -> Result<usize> {
        let names = || self.fields().map(|(name, _)| name);
        let missing =
            || Error::invalid(format_args!("there is no field `{name}`, only {:?}", Vec::from_iter(names())));
        names().position(|known| known == name).ok_or_else(missing)
    }

    /// The item's name in a message: its file or its row.
    pub(super) fn label(&self) -> Option<String> {
        let first = |name| {
            self.get(name).ok().and_then(|value| if self.is_batch { value.cell(0) } else { value.text() })
        };
        let label = first("file").or_else(|| Some(format!("row {}", first("row")?)))?;
        Some(if self.is_batch { format!("the batch that starts with {label}") } else { label })
    }
}

impl Value {
    /// The value as a tensor. Fails if it is something else.
    pub fn tensor(&self) -> Result<&Tensor> {
        let Self::Tensor(tensor) = self else { return Err(Error::invalid("the field holds no numbers")) };
        Ok(tensor)
    }

    /// The value as a cell of a table, if it is text or one number.
    pub(super) fn text(&self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text.clone()),
            Self::Tensor(tensor) if tensor.shape().is_empty() => Some(tensor.text(0)),
            _ => None,
        }
    }

    /// One row of a batch's field as a cell of a table, if it is text or one number.
    pub(super) fn cell(&self, row: usize) -> Option<String> {
        match self {
            Self::List(values) => values.get(row)?.text(),
            Self::Tensor(tensor) if matches!(tensor.shape(), &[rows] if row < rows) => Some(tensor.text(row)),
            _ => None,
        }
    }

    /// The length of the value's first axis.
    pub(super) fn rows(&self) -> Option<usize> {
        match self {
            Self::List(values) => Some(values.len()),
            Self::Tensor(tensor) => tensor.shape().first().copied(),
            _ => None,
        }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Tensor(ndarray::aview0(&number).into())
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Tensor(ndarray::aview0(&number).into())
    }
}
