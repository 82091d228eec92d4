//! The process's limit on memory mappings, `vm.max_map_count`. Each batch that is kept in its slot takes one.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The kernel's default for `vm.max_map_count`.
const DEFAULT_LIMIT: usize = 65_530;
/// Slots may take this many mappings without a look at what is left.
const FEW: usize = 256;

/// The number of slots that the process has mapped.
static SLOTS: AtomicUsize = AtomicUsize::new(0);
/// What `SLOTS` was when the process's mappings were last counted.
static SLOTS_AT_COUNT: AtomicUsize = AtomicUsize::new(0);
static IS_SCARCE: AtomicBool = AtomicBool::new(false);

/// Counts one slot's mapping for as long as it lives.
pub(super) struct Counted(());

impl Counted {
    pub fn new() -> Self {
        SLOTS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        SLOTS.fetch_sub(1, Relaxed);
    }
}

/// Whether slots take many mappings, and the process has used half of all that it may have.
///
/// Counting is slow, so it is repeated only when the number of slots has changed by an eighth.
pub fn are_mappings_scarce() -> bool {
    let slots = SLOTS.load(Relaxed);
    if slots < FEW {
        return false;
    }
    if slots.abs_diff(SLOTS_AT_COUNT.load(Relaxed)) >= slots / 8 {
        SLOTS_AT_COUNT.store(slots, Relaxed);
        IS_SCARCE.store(in_use().unwrap_or(slots) >= limit().unwrap_or(DEFAULT_LIMIT) / 2, Relaxed);
    }
    IS_SCARCE.load(Relaxed)
}

fn in_use() -> Option<usize> {
    let maps = BufReader::new(File::open("/proc/self/maps").ok()?);
    Some(maps.split(b'\n').map_while(Result::ok).count())
}

fn limit() -> Option<usize> {
    std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
}
