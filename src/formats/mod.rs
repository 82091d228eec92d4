//! What bytes mean: image folders, tar shards, Parquet, safetensors, npy and token files.
//!
//! Each format is a `Store` of rows and columns.

#[cfg(feature = "images")]
mod archive;
pub(crate) mod blocks;
#[cfg(feature = "images")]
pub(crate) mod folder;
#[cfg(feature = "images")]
pub(crate) mod image_format;
#[cfg(feature = "images")]
pub(crate) mod listed;
#[cfg(feature = "images")]
mod members;
#[cfg(feature = "images")]
mod name_list;
#[cfg(feature = "images")]
pub(crate) mod nested;
#[cfg(feature = "images")]
pub(crate) mod npy;
#[cfg(feature = "images")]
mod open_store;
#[cfg(feature = "images")]
pub(crate) mod panic_guard;
#[cfg(feature = "parquet")]
pub(crate) mod parquet;
#[cfg(feature = "images")]
pub(crate) mod pnm;
#[cfg(feature = "images")]
pub(crate) mod safetensors;
#[cfg(feature = "images")]
pub(crate) mod shards;
#[cfg(feature = "images")]
pub(crate) mod store;
#[cfg(feature = "images")]
mod token_format;
#[cfg(feature = "images")]
pub(crate) mod tokens;

#[cfg(feature = "parquet")]
pub(crate) use blocks::Striping;
pub use blocks::{Blocks, Mixing};
#[cfg(feature = "images")]
pub use {
    self::safetensors::tensor_names,
    image_format::Format,
    listed::Labels,
    nested::Nested,
    open_store::OpenStore,
    store::{Bulletin, Column, Kind, find_column},
    tokens::Windows,
};
