//! Data sets that are read where they lie: image folders, tar shards, Parquet, safetensors and tokens.
//!
//! Each format is a [`Store`](store::Store) of rows and columns. A [`Reader`] decodes its cells.

mod archive;
mod boxes;
mod builder;
mod cache;
mod damage;
mod digest;
mod field;
mod files;
mod folder;
mod listed;
mod masks;
mod members;
mod names;
mod nested;
mod npy;
#[cfg(feature = "parquet")]
mod parquet;
mod paths;
mod pattern;
mod reader;
mod resemblance;
mod roles;
mod shards;
mod splits;
mod store;
mod tensors;
mod token_format;
mod tokens;
mod value;

pub use boxes::{BoxFormat, follow_box};
pub use builder::{Origin, Source, SourceBuilder, listed_images, open_reader};
pub use digest::OpenStore;
pub use field::{Field, Options};
pub use listed::Labels;
pub use nested::Nested;
pub use paths::{Ending, is_folder, is_litter, look_up, unless_missing};
pub use reader::{Reader, find_column};
pub use roles::ColumnRole;
pub use splits::Split;
#[cfg(feature = "cli")]
pub use splits::divide;
pub use store::{Bulletin, Cell, Column, Kind};
pub use tensors::tensor_names;
pub use tokens::Windows;
pub use value::Value;
