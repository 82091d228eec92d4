//! Batches from an iterator.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::prefetch::PrefetchQueue;
use super::preprocess::StreamWorker;
use super::replay::ItemSource;
use super::{LoaderBuilder, LoaderState, Preprocess};
use crate::error::{BoxError, Result};
use crate::tensor::Batch;

/// Preprocesses the items of an endless or finite iterator in worker processes.
///
/// A batch holds the samples of `batch_size` consecutive items, however many those are: each is
/// written once, where the consumer reads it. Batches with no samples are left out. The iterator
/// runs in the consumer, at most `workers × prefetch` batches ahead. Errors are as for an
/// [`Epoch`](crate::Epoch), with the item's position as the index.
///
/// ```
/// use ringfeed::{BoxError, Emitter, Layout, Loader, Preprocess};
///
/// /// One sample for each word of a line.
/// struct WordLengths;
///
/// impl Preprocess for WordLengths {
///     type Item = String;
///
///     fn layout(&self) -> Layout {
///         Layout::new().field::<u32>("length", &[])
///     }
///
///     fn process(&self, line: String, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
///         for word in line.split_whitespace() {
///             samples.push()?.set("length", &[word.len() as u32])?;
///         }
///         Ok(())
///     }
/// }
///
/// let lines = ["keep the", "loop fed"].map(String::from);
/// for batch in Loader::builder().batch_size(2).stream(lines, WordLengths)? {
///     assert_eq!(batch?.slice::<u32>("length")?, [4, 3, 4, 3]);
/// }
/// # Ok::<(), ringfeed::Error>(())
/// ```
pub struct Stream<I> {
    queue: PrefetchQueue,
    items: ItemSource<I>,
    is_over: bool,
}

impl LoaderBuilder {
    /// Forks workers that run `preprocess` on `items`. As for [`open`](Self::open), the program
    /// must have one thread. To resume, pass the same items from their start: those that were
    /// delivered are passed over with [`Iterator::nth`], and not preprocessed. If the items of the first
    /// or the last delivered batch differ, the stream gives an error and ends.
    pub fn stream<I, P>(&self, items: I, preprocess: P) -> Result<Stream<I::IntoIter>>
    where
        I: IntoIterator<Item = P::Item>,
        P: Preprocess + Send + 'static,
    {
        Ok(Stream::new(self.fork::<StreamWorker<P>>(preprocess)?, items.into_iter(), self.rank))
    }

    /// Starts a [`stream`](Self::stream) in a program with threads. See [`open_with`](Self::open_with).
    pub fn stream_with<I, A, P>(
        &self,
        items: I,
        make: fn(A) -> Result<P, BoxError>,
        argument: A,
    ) -> Result<Stream<I::IntoIter>>
    where
        I: IntoIterator<Item = P::Item>,
        A: Serialize + DeserializeOwned,
        P: Preprocess + Send + 'static,
    {
        Ok(Stream::new(self.reexec::<A, StreamWorker<P>>(make, argument)?, items.into_iter(), self.rank))
    }
}

impl<I: Iterator> Stream<I> {
    fn new(queue: PrefetchQueue, items: I, rank: u64) -> Self
    where
        I::Item: Serialize + DeserializeOwned,
    {
        Self { items: ItemSource::new(items, rank, &queue.state), queue, is_over: false }
    }

    /// The place after the last batch delivered.
    pub fn state(&self) -> LoaderState {
        let mut state = self.queue.state.clone();
        // The digest is taken only here, so that a batch whose state nobody asks for costs nothing.
        state.checks.last_batch = self.items.digest_of(&self.queue.last_input).or(state.checks.last_batch);
        state
    }

    /// How many workers have been replaced.
    pub fn restarts(&self) -> u64 {
        self.queue.restarts()
    }
}

impl<I: Iterator<Item: Serialize>> Iterator for Stream<I> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let Self { queue, items, is_over } = self;
        while !*is_over {
            let next = queue.next(&mut |number, input| items.append(number, input));
            if queue.state.checks.first_batch.is_none() {
                queue.state.checks.first_batch = items.digest_of(&queue.last_input);
            }
            match next {
                Ok(Some(Ok(batch))) if batch.is_empty() => {}
                Ok(Some(batch)) => return Some(batch),
                Ok(None) => *is_over = true,
                Err(error) => {
                    *is_over = true;
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

impl<I> std::fmt::Debug for Stream<I> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("state", &self.queue.state).finish_non_exhaustive()
    }
}
