//! The atomics and the futex under `protocol`. `tests/loom.rs` swaps this module for a model.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use rustix::thread::futex;

/// Sleeps while `word` holds `expected`, for at most `limit`. A signal ends the sleep too.
pub fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit = futex::Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
    // Every outcome (woken, changed, interrupted, timed out) means "look again".
    let _ = futex::wait(word, futex::Flags::empty(), expected, Some(&limit));
}

pub fn futex_wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
