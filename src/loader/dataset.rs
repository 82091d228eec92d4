//! Data with random access.

use std::sync::Arc;

use super::mixture::Mixture;
use super::shard_shuffle::Sharding;
use crate::error::{BoxError, Result};
use crate::formats::Blocks;
use crate::storage::CacheNeed;
use crate::tensor::{Layout, Sample};

/// Samples that can be read in any order.
///
/// Workers are forked, so they share the data set's memory with the program without a copy.
/// Changes that `read` makes through interior mutability stay in that worker. They also share its
/// open files' positions: read those with `read_at`, or map them.
#[allow(clippy::len_without_is_empty)]
pub trait Dataset {
    /// The number of samples.
    fn len(&self) -> usize;

    /// The fields that every sample has.
    fn layout(&self) -> Layout;

    /// Writes sample `index` into its place in the batch.
    ///
    /// The call may be repeated after a crash. For a reproducible run, take any randomness from
    /// [`Sample::seed`]. Keep an [`io::Error`](std::io::Error) in the error or among its causes, and not
    /// only its text, so that a failure of the system is not [skipped](crate::OnError) as a bad sample.
    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError>;

    /// A name for sample `index` in error messages, such as its file.
    fn describe(&self, _index: usize) -> Option<String> {
        None
    }

    /// A hash of the contents. A [`Trainer`](crate::Trainer) refuses to resume if it has changed.
    /// By default only the length and the layout are compared.
    fn fingerprint(&self) -> u64 {
        0
    }

    /// A number that identifies the contents and is quick to get. A [`LoaderState`](crate::LoaderState)
    /// stores it, and is refused if it has changed. Every `Source` has one. By default there is none.
    fn content_digest(&self) -> Option<u64> {
        None
    }

    /// How to shuffle the samples, if reading them in any order would be slow. Only `Source` has such an answer.
    #[doc(hidden)]
    fn blocks(&self) -> Option<Blocks> {
        None
    }

    /// What the files need of the cache, if any is read through it. Only `Source` has such an answer.
    #[doc(hidden)]
    fn cache_need(&self) -> Option<CacheNeed> {
        None
    }

    /// Starts to fetch these samples, which are one of so many batches in flight, into the cache. It is called only
    /// if there is a `cache_need`.
    #[doc(hidden)]
    fn fetch_ahead(&self, _indices: &[usize], _batches: usize) {}

    /// How to shuffle the samples, if they are those of a [`Mix`](crate::Mix).
    #[doc(hidden)]
    fn mixture(&self) -> Option<Arc<Mixture>> {
        None
    }

    /// The shards that the samples lie in, if there are any, for reading so many `lanes` in turn. Fails if there are
    /// shards that the samples cannot be shuffled by.
    #[doc(hidden)]
    fn sharding(&self, _lanes: u64) -> Result<Option<Sharding>> {
        Ok(None)
    }
}

macro_rules! forward_dataset {
    ($($pointer:ident)*) => {$(
        impl<D: Dataset + ?Sized> Dataset for $pointer<D> {
            fn len(&self) -> usize {
                (**self).len()
            }

            fn layout(&self) -> Layout {
                (**self).layout()
            }

            fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
                (**self).read(index, sample)
            }

            fn describe(&self, index: usize) -> Option<String> {
                (**self).describe(index)
            }

            fn fingerprint(&self) -> u64 {
                (**self).fingerprint()
            }

            fn content_digest(&self) -> Option<u64> {
                (**self).content_digest()
            }

            fn blocks(&self) -> Option<Blocks> {
                (**self).blocks()
            }

            fn cache_need(&self) -> Option<CacheNeed> {
                (**self).cache_need()
            }

            fn fetch_ahead(&self, indices: &[usize], batches: usize) {
                (**self).fetch_ahead(indices, batches);
            }

            fn mixture(&self) -> Option<Arc<Mixture>> {
                (**self).mixture()
            }

            fn sharding(&self, lanes: u64) -> Result<Option<Sharding>> {
                (**self).sharding(lanes)
            }
        }
    )*};
}

forward_dataset!(Box Arc);
