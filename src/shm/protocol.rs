//! The three lock-free protocols, apart from the memory that they guard.
//!
//! `tests/loom.rs` compiles this very file against loom's atomics, so it imports only from
//! `super::sync`. All three start from zeroed memory, and each changes state with a single store,
//! so a process that dies midway leaves either the old state or the new one.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::sync::{AtomicU32, AtomicU64, fence, futex_wait, futex_wake_all};

/// Two cache lines, because processors prefetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Alone<T>(T);

/// The positions of a ring with one producer and one consumer.
///
/// Positions only grow, and `released <= published <= released + capacity`.
#[derive(Default)]
#[repr(C)]
pub struct Cursors {
    published: Alone<AtomicU64>,
    released: Alone<AtomicU64>,
}

impl Cursors {
    /// Everything before the result may be read. Pairs with `publish`.
    pub fn published(&self) -> u64 {
        self.published.0.load(Acquire)
    }

    /// Everything before the result may be overwritten. Pairs with `release`.
    pub fn released(&self) -> u64 {
        self.released.0.load(Acquire)
    }

    /// The producer hands over all that it wrote before `position`.
    pub fn publish(&self, position: u64) {
        self.published.0.store(position, Release);
    }

    /// The consumer gives back all that it read before `position`.
    pub fn release(&self, position: u64) {
        self.released.0.store(position, Release);
    }

    /// Releases one message, unless the other end has. In a ring that drops its oldest message, both race for each.
    /// A consumer that wins knows that the producer has not overwritten what it read.
    pub fn win(&self, start: u64, end: u64) -> bool {
        self.released.0.compare_exchange(start, end, AcqRel, Acquire).is_ok()
    }
}

/// Wakes processes that sleep on a condition, with a system call only when one does sleep.
///
/// The low bit says that someone is about to sleep; the other bits count the wake-ups. A sleeper
/// that dies costs one needless wake-up. A ringer that dies costs one bounded sleep.
#[derive(Default)]
#[repr(C)]
pub struct Bell(Alone<AtomicU32>);

const SLEEPER: u32 = 1;

impl Bell {
    /// Call this after making a sleeper's condition true.
    pub fn ring(&self) {
        let word = &self.0.0;
        // Pairs with the fence in `sleep_unless`: either we see the sleeper, or it sees our change.
        fence(SeqCst);
        let seen = word.load(Relaxed);
        // Whoever wins the exchange does the waking.
        if seen & SLEEPER != 0 && word.compare_exchange(seen, seen.wrapping_add(1), Relaxed, Relaxed).is_ok()
        {
            futex_wake_all(word);
        }
    }

    /// Sleeps until the bell rings, a signal arrives or `limit` passes, unless `ready` holds.
    pub fn sleep_unless(&self, ready: impl FnOnce() -> bool, limit: Duration) {
        let word = &self.0.0;
        let announced = word.fetch_or(SLEEPER, Relaxed) | SLEEPER;
        fence(SeqCst);
        if !ready() {
            futex_wait(word, announced, limit);
        }
    }
}

/// Versions of a value that one writer keeps in two buffers: version `v` is in buffer `v % 2`.
///
/// The writer never touches the buffer of the committed version, so that version survives its
/// death. A slow reader can overlap a later write, so buffers are accessed with atomics, unless every
/// reader is inside `hold` and every writer begins with `begin_unless_held`.
#[derive(Default)]
#[repr(C)]
pub struct Versions {
    /// 0 until something is committed.
    committed: AtomicU64,
    /// `committed` or `committed + 1`.
    begun: AtomicU64,
    /// The number of readers inside `hold`.
    holders: AtomicU64,
}

impl Versions {
    /// The newest version.
    pub fn committed(&self) -> u64 {
        self.committed.load(Acquire)
    }

    /// Returns the spare buffer, which may be written from now on. Writers that share a version each call it.
    pub fn begin(&self) -> usize {
        let version = self.committed() + 1;
        self.begun.store(version, Relaxed);
        // Pairs with the fence in `try_read`: a reader that sees any new word also sees `begun`.
        fence(Release);
        (version % 2) as usize
    }

    /// Returns the spare buffer for writing, as `begin` does, or `None` if a reader inside `hold` may be in it.
    pub fn begin_unless_held(&self) -> Option<usize> {
        // Orders the newest commit, which may be another writer's, before the fence.
        self.committed();
        // Pairs with the fence in `hold`: either we see the holder, or it sees that commit.
        fence(SeqCst);
        if self.holders.load(Acquire) == 0 { Some(self.begin()) } else { None }
    }

    /// Runs `read`, during which `begin_unless_held` hands out no buffer that `try_read` could be in.
    pub fn hold<T>(&self, read: impl FnOnce() -> T) -> T {
        self.holders.fetch_add(1, Relaxed);
        fence(SeqCst);
        let result = read();
        // Pairs with the load in `begin_unless_held`: the reads come before the next writes.
        self.holders.fetch_sub(1, Release);
        result
    }

    /// Lets `fill` write the spare buffer, or the rest of it, then commits it with one store.
    pub fn write(&self, fill: impl FnOnce(usize)) {
        fill(self.begin());
        self.committed.store(self.committed.load(Relaxed) + 1, Release);
    }

    /// Lets `copy` read the newest buffer. Returns its version, or `None` if the copy may be torn.
    pub fn try_read(&self, copy: impl FnOnce(usize)) -> Option<u64> {
        let version = self.committed.load(Acquire);
        copy((version % 2) as usize);
        fence(Acquire);
        (self.begun.load(Relaxed) <= version + 1).then_some(version)
    }
}
