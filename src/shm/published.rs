//! Lets other programs of the same user find an unnamed segment.
//!
//! Only the segment's address is kept in `/dev/shm`, which containers make small.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::named::visit;
use super::{NamedSegment, Segment, decode, encode};

/// A flag that says that the address is whole, and then the address.
const NAME_BYTES: usize = 64;

impl Segment {
    /// Gives the segment a name, for as long as the result lives. Returns `None` if the name cannot be had.
    pub fn publish(&self, name: &str) -> Option<NamedSegment> {
        let mut address = Vec::new();
        encode(&self.address(), &mut address).ok()?;
        let named = NamedSegment::create(name, NAME_BYTES).ok()??;
        let memory = named.segment().ok()?;
        let (is_whole, cells) = memory.slice::<AtomicU8>(0, NAME_BYTES).split_first()?;
        for (cell, byte) in cells.iter().zip(address) {
            cell.store(byte, Relaxed);
        }
        is_whole.store(1, Release);
        Some(named)
    }

    /// Maps the segment that a live program has published under `name`.
    pub fn find(name: &str) -> Option<Self> {
        let memory = visit(name).filter(|memory| memory.size() == NAME_BYTES)?;
        let (is_whole, cells) = memory.slice::<AtomicU8>(0, NAME_BYTES).split_first()?;
        if is_whole.load(Acquire) == 0 {
            return None;
        }
        let address: Vec<_> = cells.iter().map(|cell| cell.load(Relaxed)).collect();
        Self::attach(decode(&address).ok()?).ok()
    }
}
