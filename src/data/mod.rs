//! Data sets, streams, and the loaders that turn them into batches.

mod builder;
mod dataset;
mod feed;
#[cfg(feature = "cli")]
pub(crate) mod files;
mod loader;
mod preprocess;
mod sampler;
mod state;
mod stream;

pub use builder::{Delivery, LoaderBuilder, OnError};
pub use dataset::Dataset;
pub use loader::{Epoch, Loader};
pub use preprocess::{Emitter, Preprocess};
pub(crate) use sampler::{Purpose, random_stream};
pub use state::LoaderState;
pub use stream::Stream;
