//! The value of a cell that holds lists or structs which are no array.

use serde::{Deserialize, Serialize};

use crate::storage::Cell;

/// What a cell of [`ColumnKind::Nested`](super::ColumnKind::Nested) holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Nested {
    /// A missing value.
    Null,
    /// A boolean.
    Flag(bool),
    /// A whole number.
    Integer(i128),
    /// A floating-point number.
    Float(f64),
    /// A text.
    Text(String),
    /// An image file's contents.
    Image(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Bytes of any other meaning.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Values in their order. A map is a list of pairs.
    List(Vec<Nested>),
    /// Values by name.
    Struct(Vec<(String, Nested)>),
}

impl Nested {
    /// The value that [`Nested::store`] has put into `cell`.
    pub fn of(cell: &Cell) -> Self {
        postcard::from_bytes(&cell.bytes).expect("a nested cell was filled by `store`")
    }

    /// The first image file within the value.
    pub(crate) fn into_first_image(self) -> Option<Vec<u8>> {
        match self {
            Self::Image(file) => Some(file),
            Self::List(items) => items.into_iter().find_map(Self::into_first_image),
            Self::Struct(fields) => fields.into_iter().find_map(|(_, field)| field.into_first_image()),
            _ => None,
        }
    }

    /// Makes this the value of `cell`.
    pub fn store(&self, cell: &mut Cell) {
        cell.bytes = postcard::to_stdvec(self).expect("a nested value can be encoded");
    }
}
