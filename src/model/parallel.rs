//! Shares a step's arithmetic among the learner's threads.
//!
//! Work is divided by its outputs, never along a sum, so the number of threads does not change a
//! single bit. Outside a rayon pool everything runs on the calling thread: starting threads
//! unasked would keep the program from forking.

use crate::error::{Attempt, Result};

/// Makes the calling thread one of `threads`, for the rest of its life.
pub(crate) fn use_threads(threads: usize) -> Result<()> {
    if threads > 1 {
        let pool = rayon_core::ThreadPoolBuilder::new().num_threads(threads).use_current_thread().build();
        std::mem::forget(pool.cannot("start the learner's threads")?);
    }
    Ok(())
}

/// The threads that work can be shared among.
pub(super) fn threads() -> usize {
    rayon_core::current_thread_index().map_or(1, |_| rayon_core::current_num_threads())
}

/// Runs two functions, at the same time if there is a thread to spare.
pub(super) fn both(first: impl FnOnce() + Send, second: impl FnOnce() + Send) {
    if threads() > 1 {
        rayon_core::join(first, second);
    } else {
        first();
        second();
    }
}

/// Work whose outputs can be computed apart.
pub(super) trait Divisible: Send + Sized {
    /// The number of places at which the work can be cut, plus one.
    fn len(&self) -> usize;

    fn split_at(self, at: usize) -> (Self, Self);

    fn run(self);

    /// Runs the work as `pieces` about equal parts, which idle threads take from each other.
    fn run_in(self, pieces: usize) {
        // Cutting on whole cache lines keeps two threads from writing to one.
        let at = (self.len() * (pieces / 2) / pieces.max(1) + 8) / 16 * 16;
        if pieces < 2 || at == 0 || at >= self.len() {
            return self.run();
        }
        let (first, second) = self.split_at(at);
        both(|| first.run_in(pieces / 2), || second.run_in(pieces - pieces / 2));
    }
}
