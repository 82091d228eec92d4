//! Data sets, streams, and the loaders that turn them into batches.

mod blocks;
mod builder;
mod dataset;
mod feed;
#[cfg(feature = "cli")]
pub(crate) mod files;
#[cfg(feature = "images")]
pub(crate) mod image;
mod item_digest;
mod loader;
mod picker;
mod preprocess;
mod replay;
mod sampler;
#[cfg(feature = "images")]
pub(crate) mod source;
mod state;
mod stream;

#[cfg(feature = "parquet")]
pub(crate) use blocks::Striping;
pub use blocks::{Blocks, Mixing};
pub use builder::{Delivery, LoaderBuilder, OnError};
pub use dataset::Dataset;
pub use loader::{Epoch, Loader};
pub(crate) use picker::Picker;
pub use preprocess::{Emitter, Preprocess};
pub(crate) use sampler::{Permutation, Purpose, random_stream};
pub use state::LoaderState;
pub(crate) use state::SKIP_REMEDY;
pub use stream::Stream;
