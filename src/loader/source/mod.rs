//! [`Source`]: the data set for files that are read where they lie. A [`Reader`] decodes a store's cells.

mod boxes;
mod builder;
mod cache;
mod field;
mod masks;
mod reader;
mod resemblance;
mod roles;
mod value;

pub use builder::{Source, SourceBuilder};
pub use field::{Field, ReadOptions};
pub use reader::Reader;
pub use roles::ColumnRole;
pub use value::Value;
