//! Data sets, streams, and the loaders that turn them into batches.

mod batches;
mod batching;
mod builder;
mod compose;
mod dataset;
mod dataset_worker;
mod digest;
mod direct;
mod interleaving;
mod job;
mod mix;
pub(crate) mod mixture;
#[cfg(feature = "images")]
mod pack;
pub mod policy;
mod prefetch;
mod preprocess;
mod replay;
mod sampler;
mod sampler_order;
mod setup;
mod shard_order;
pub(crate) mod shard_shuffle;
pub(crate) mod shuffle;
#[cfg(feature = "images")]
pub(crate) mod source;
mod state;
mod stream;
#[cfg(feature = "text")]
mod text;

pub use batches::{Epoch, Loader};
pub use builder::{Delivery, LoaderBuilder, OnError};
pub use compose::{Concat, Map, Subset};
pub use dataset::Dataset;
pub(crate) use direct::DirectReader;
pub use mix::Mix;
pub use mixture::MixOptions;
#[cfg(feature = "images")]
pub use pack::{Pack, PackBuilder};
pub use preprocess::{Emitter, Preprocess};
pub use sampler::{Sampler, WeightedSampler};
pub use state::LoaderState;
pub(crate) use state::{SKIP_REMEDY, skip_remedy};
pub use stream::Stream;
#[cfg(feature = "text")]
pub use text::{Text, TextBuilder};
