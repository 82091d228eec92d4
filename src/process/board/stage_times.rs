//! Where a process's time goes. It is kept on the status board, at the cost of reading the clock
//! whenever the stage changes.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::process::clock;

/// The changes of stage that a tracer may be behind by.
const JOURNAL: usize = 2048;

/// What a process is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Doing what the process's role is for.
    Own,
    /// Waiting for a peer.
    Waiting,
    /// Reading and decoding samples.
    Reading,
    /// Transforming samples that have been read.
    Transform,
    /// Stepping environments.
    Environment,
    /// Waiting for room in the logger's ring.
    Logger,
    /// Running a Python loader's sampler.
    Sampler,
    /// Starting or ending a Python loader's workers.
    Start,
}

impl Stage {
    pub(crate) const ALL: [Self; 8] = {
        use Stage::*;
        [Own, Waiting, Reading, Transform, Environment, Logger, Sampler, Start]
    };

    /// Runs `code` in this stage, for the worker or the consumer that this thread is at work for.
    #[inline]
    pub fn time<T>(self, code: impl FnOnce() -> T) -> T {
        let before = enter(self);
        let result = code();
        enter(before);
        result
    }
}

/// A time by [`clock`], and the stage that began then.
fn unpack(mark: u64) -> (u64, Stage) {
    (mark >> 3, Stage::ALL[(mark & 7) as usize])
}

/// The time that one process has spent in each stage. Only that process writes it, apart from `tracers`.
#[repr(C, align(128))]
pub struct StageTimes {
    mark: AtomicU64,
    /// Nanoseconds in each stage, up to the mark.
    spent: [AtomicU64; Stage::ALL.len()],
    tracers: AtomicU64,
    /// The marks that were ever put in the journal.
    written: AtomicU64,
    journal: [AtomicU64; JOURNAL],
}

thread_local! {
    /// The times that this thread's stages go to, or null.
    static CURRENT: Cell<*const StageTimes> = const { Cell::new(std::ptr::null()) };
}

impl StageTimes {
    pub(in crate::process) fn open(&self, now: u64) {
        self.mark.store(now << 3, Relaxed);
    }

    /// The present stage.
    #[inline]
    pub fn stage(&self) -> Stage {
        unpack(self.mark.load(Relaxed)).1
    }

    /// Enters `stage`, and returns the stage before.
    #[inline]
    pub fn enter(&self, stage: Stage) -> Stage {
        let (now, (since, before)) = (clock(), unpack(self.mark.load(Relaxed)));
        let (spent, mark) = (&self.spent[before as usize], now << 3 | stage as u64);
        self.mark.store(mark, Relaxed);
        spent.store(spent.load(Relaxed) + now.saturating_sub(since), Release);
        if self.tracers.load(Relaxed) != 0 {
            let written = self.written.load(Relaxed);
            self.journal[written as usize % JOURNAL].store(mark, Relaxed);
            self.written.store(written + 1, Release);
        }
        before
    }

    /// Runs `code` so that [`Stage::time`] counts into these times.
    pub fn with_timer<T>(&self, code: impl FnOnce() -> T) -> T {
        struct Restore(*const StageTimes);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        code()
    }

    /// The nanoseconds in each stage so far. A change at this very moment can leave out its last stretch.
    pub(crate) fn spent(&self) -> [u64; Stage::ALL.len()] {
        let mut spent = self.spent.each_ref().map(|spent| spent.load(Acquire));
        let (since, stage) = unpack(self.mark.load(Relaxed));
        spent[stage as usize] += clock().saturating_sub(since);
        spent
    }

    /// Adds or removes a reader of the journal, which is kept while it has any. Returns its length, and the present stage.
    pub(crate) fn trace(&self, is_on: bool) -> (u64, Stage) {
        self.tracers.fetch_add(if is_on { 1 } else { u64::MAX }, Relaxed);
        (self.written.load(Acquire), self.stage())
    }

    /// The changes from number `next` on, which it advances, and whether earlier ones were overwritten.
    pub(crate) fn changes(&self, next: &mut u64) -> (Vec<(u64, Stage)>, bool) {
        let end = self.written.load(Acquire);
        // The older half may be overwritten while it is being read.
        let start = end.saturating_sub(JOURNAL as u64 / 2).max(*next);
        let changes =
            (start..end).map(|number| unpack(self.journal[number as usize % JOURNAL].load(Relaxed)));
        (changes.collect(), std::mem::replace(next, end) != start)
    }
}

/// Changes the stage of the worker, or the consumer, that this thread is at work for. Returns the one before.
#[inline]
fn enter(stage: Stage) -> Stage {
    // SAFETY: the pointer is set only while `with_timer` borrows the times.
    unsafe { CURRENT.get().as_ref() }.map_or(Stage::Own, |stage_times| stage_times.enter(stage))
}
