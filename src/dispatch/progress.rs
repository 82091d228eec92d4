//! How far a worker has got with its order, for its replacement to read.
//!
//! Only the worker writes these words, and its replacement reads them after it is dead.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// How far a dead worker had got with an order that it had claimed.
pub(crate) enum Reached {
    /// The work was not called.
    Nothing,
    /// The work was under way, and had saved this many bytes of output.
    Part { saved: usize },
    /// The work was done, and the slot holds an output and a note of these lengths.
    End { body: usize, note: usize },
}

/// One worker's record.
#[derive(Clone, Copy)]
pub(crate) struct OrderProgress<'a> {
    /// The ticket of the last order whose work was called.
    begun: &'a AtomicU64,
    saved: &'a AtomicU64,
    /// The ticket of the last order whose work was done.
    finished: &'a AtomicU64,
    body: &'a AtomicU64,
    note: &'a AtomicU64,
}

impl<'a> OrderProgress<'a> {
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self { begun: &words[0], saved: &words[1], finished: &words[2], body: &words[3], note: &words[4] }
    }

    pub fn begin(self, ticket: u64) {
        self.saved.store(0, Relaxed);
        self.begun.store(ticket, Release);
    }

    pub fn save(self, len: usize) {
        self.saved.store(len as u64, Release);
    }

    pub fn finish(self, ticket: u64, body: usize, note: usize) {
        self.body.store(body as u64, Relaxed);
        self.note.store(note as u64, Relaxed);
        self.finished.store(ticket, Release);
    }

    /// How far the order with `ticket` got. The loads pair with the release stores of the other methods.
    pub fn reached(self, ticket: u64) -> Reached {
        if self.finished.load(Acquire) == ticket {
            return Reached::End {
                body: self.body.load(Relaxed) as usize,
                note: self.note.load(Relaxed) as usize,
            };
        }
        if self.begun.load(Acquire) == ticket {
            return Reached::Part { saved: self.saved.load(Acquire) as usize };
        }
        Reached::Nothing
    }
}
