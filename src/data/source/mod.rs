//! Data sets that are read where they lie: image folders, tar shards, Parquet, safetensors and tokens.
//!
//! Each format is a [`Store`](store::Store) of rows and columns. A [`Reader`] decodes its cells.

mod archive;
mod builder;
mod cache;
mod damage;
mod digest;
mod files;
mod folder;
mod members;
mod names;
mod nested;
mod npy;
#[cfg(feature = "parquet")]
mod parquet;
mod paths;
mod pattern;
mod reader;
mod shards;
mod splits;
mod store;
mod tensors;
mod token_format;
mod tokens;

pub use builder::{Origin, Source, SourceBuilder, open_reader};
pub use digest::OpenStore;
pub use nested::Nested;
pub use paths::{Ending, is_folder, is_litter, look_up, unless_missing};
pub use reader::{Field, Options, Reader, Value, find_column};
pub use splits::Split;
#[cfg(feature = "cli")]
pub use splits::divide;
pub use store::{Bulletin, Cell, Column, Kind};
pub use tensors::tensor_names;
pub use tokens::Windows;
