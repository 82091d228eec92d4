//! What bytes mean: image folders, tar shards, Parquet, safetensors, npy, token files and text.
//!
//! Each format implements `Store`, which gives the cells of rows and columns in any order. `StoreFormat` opens one.
//! [`Blocks`] is the shuffle for formats that decode many rows at a time.

mod blocks;
mod shard_table;

#[cfg(feature = "images")]
mod documents;
#[cfg(feature = "images")]
mod folder;
#[cfg(feature = "images")]
mod image_format;
#[cfg(feature = "images")]
mod listed;
#[cfg(feature = "images")]
mod name_list;
#[cfg(feature = "images")]
mod nested;
#[cfg(feature = "images")]
mod npy;
#[cfg(feature = "images")]
mod number;
#[cfg(feature = "images")]
mod open;
#[cfg(feature = "images")]
mod pack;
#[cfg(feature = "images")]
mod panic_guard;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "images")]
mod pnm;
#[cfg(feature = "images")]
mod progress;
#[cfg(feature = "images")]
mod safetensors;
#[cfg(feature = "images")]
mod shards;
#[cfg(feature = "images")]
mod store;
#[cfg(feature = "text")]
mod text;
#[cfg(feature = "images")]
mod token_format;
#[cfg(feature = "images")]
mod tokens;

pub use self::blocks::{BlockOrder, Blocks, Mixing};
#[cfg(feature = "images")]
pub use self::nested::Nested;
pub use self::shard_table::ShardTable;
#[cfg(feature = "text")]
pub use self::text::{DocumentKind, Encoded, Encoder, TextFiles, TextOptions, Tokenizer};
#[cfg(feature = "images")]
pub use self::{
    documents::{Corpus, SequenceWriter},
    pack::{PackInput, PackOptions, Packed, Packing},
    panic_guard::silence_decoder_panics,
};
#[cfg(feature = "images")]
pub(crate) use self::{
    image_format::ImageFormat,
    listed::ImageLabels,
    npy::{NPY_MAGIC, NpyHeader},
    number::NumberType,
    open::{Found, OpenStore, StoreFormat},
    panic_guard::guard_decoder,
    pnm::{Pnm, PnmKind, PnmTokens},
    progress::{ProgressCallback, ProgressTimer},
    safetensors::tensor_names,
    store::{Column, ColumnKind, Store, find_column},
    tokens::Windows,
};
