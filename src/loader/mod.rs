//! Data sets, streams, and the loaders that turn them into batches.

mod batches;
mod batching;
mod builder;
mod compose;
mod dataset;
mod digest;
mod direct;
mod prefetch;
mod preprocess;
mod replay;
#[cfg(feature = "images")]
pub(crate) mod source;
mod state;
mod stream;

pub use batches::{Epoch, Loader};
pub use builder::{Delivery, LoaderBuilder, OnError};
pub use compose::{Concat, Map, Subset};
pub use dataset::Dataset;
pub(crate) use direct::DirectReader;
pub use preprocess::{Emitter, Preprocess};
pub use state::LoaderState;
pub(crate) use state::SKIP_REMEDY;
pub use stream::Stream;
