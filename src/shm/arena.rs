//! Numbered entries that any process can add and all can read, until the room is used up.
//!
//! Nothing is ever changed or removed. A writer that is killed wastes its own entry's room, and no more.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::{NamedSegment, Segment};
use crate::error::Result;

const WORD: usize = size_of::<u64>();

/// The bytes used; each entry's place, or 0; then the entries, each after its length.
pub struct Arena {
    segment: Segment,
    entries: usize,
    room: usize,
    _name: Option<NamedSegment>,
}

impl Arena {
    /// Makes an arena with `room` bytes. Only what is written takes memory.
    pub fn create(purpose: &str, entries: usize, room: usize) -> Result<Self> {
        Ok(Self { segment: Segment::create(purpose, Self::len(entries, room))?, entries, room, _name: None })
    }

    fn len(entries: usize, room: usize) -> usize {
        WORD * (1 + entries) + room
    }

    /// The arena of this size that another program has published under `name`.
    pub fn find(name: &str, entries: usize, room: usize) -> Option<Self> {
        let segment = Segment::find(name).filter(|segment| segment.size() >= Self::len(entries, room))?;
        Some(Self { segment, entries, room, _name: None })
    }

    /// Publishes this arena under `name` or, if another program has just done so with its own, takes that one.
    pub fn publish(mut self, name: &str) -> Self {
        // The other program may have taken the name and not yet written its address.
        for _ in 0..50 {
            self._name = self.segment.publish(name);
            if self._name.is_some() {
                break;
            }
            if let Some(found) = Self::find(name, self.entries, self.room) {
                return found;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        self
    }

    fn place(&self, entry: usize) -> &AtomicU64 {
        &self.segment.slice(WORD, self.entries)[entry]
    }

    fn used(&self) -> &AtomicU64 {
        self.segment.get(0)
    }

    /// Whether an entry of `len` bytes would fit now.
    pub fn has_room(&self, len: usize) -> bool {
        self.used().load(Relaxed) as usize + WORD + len.next_multiple_of(WORD) <= self.room
    }

    /// The entry, once it is whole.
    pub fn get(&self, entry: usize) -> Option<&[u8]> {
        // Pairs with the store in `add`.
        let start = Some(self.place(entry).load(Acquire) as usize).filter(|&start| start != 0)?;
        let len = self.segment.get::<AtomicU64>(start).load(Relaxed) as usize;
        assert!(start + WORD + len <= self.segment.size());
        // SAFETY: in bounds, and nothing writes to an entry after its place is published.
        Some(unsafe { std::slice::from_raw_parts(self.segment.as_ptr().add(start + WORD), len) })
    }

    /// Adds an entry of `len` bytes, which `fill` writes, if there is room.
    pub fn add(&self, entry: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        let taken = (WORD + len.next_multiple_of(WORD)) as u64;
        let take = |used| Some(used + taken).filter(|&used| used <= self.room as u64);
        let Ok(used) = self.used().fetch_update(Relaxed, Relaxed, take) else { return };
        let start = WORD * (1 + self.entries) + used as usize;
        self.segment.get::<AtomicU64>(start).store(len as u64, Relaxed);
        // SAFETY: within the room, and the counter has given these bytes to this call alone.
        fill(unsafe { std::slice::from_raw_parts_mut(self.segment.as_ptr().add(start + WORD), len) });
        self.place(entry).store(start as u64, Release);
    }
}
