//! Slots: the memory that a batch is built in and read from.
//!
//! Each slot is a memfd of its own, made by the consumer. At any moment one party may touch it:
//! the [`Slot`] while it is idle, one worker's [`SlotWriter`] between an order and its report, or
//! a [`Lease`]. The rings' release stores order those turns. Dropping a leased `Slot` retires it:
//! the descriptor closes, and the memory lives exactly as long as someone maps it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::fork::{Forks, Uninherited, register};
use super::{Address, Segment, check_memory};
use crate::error::{Attempt, Result};

const IDLE: u8 = 0;
const LEASED: u8 = 1;
/// Given back after a fork. The child may still read it, so it must never be filled again.
const SPENT: u8 = 2;

struct Memory {
    segment: Segment,
    state: AtomicU8,
}

impl Uninherited for Memory {
    fn disinherit(&self) {
        if self.state.load(SeqCst) != LEASED {
            let (start, flags) = (self.segment.as_ptr().cast(), MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: the range is this slot's own mapping, which nothing in the child borrows.
            // Covering it instead of unmapping it keeps the range ours until it is dropped.
            let _ = unsafe { mmap_anonymous(start, self.segment.size(), ProtFlags::empty(), flags) };
        }
    }
}

/// The consumer's handle on a slot.
pub struct Slot(Arc<Memory>);

impl Slot {
    /// Makes a slot of at least `len` bytes. Its pages are allocated as they are first written.
    pub fn create(len: usize) -> Result<Self> {
        Ok(Self::new(Segment::create("slot", len)?))
    }

    fn new(segment: Segment) -> Self {
        Self(register(Memory { segment, state: AtomicU8::new(IDLE) }))
    }

    /// What a worker needs to open the slot.
    pub fn address(&self) -> Address {
        self.0.segment.address()
    }

    /// The size in bytes, as last seen here.
    pub fn size(&self) -> usize {
        self.0.segment.size()
    }

    /// Whether a lease on it is alive. Pairs with the store in `Lease::drop`.
    pub fn is_leased(&self) -> bool {
        self.0.state.load(Acquire) == LEASED
    }

    /// Whether it may be filled again.
    pub fn is_idle(&self) -> bool {
        self.0.state.load(Acquire) == IDLE
    }

    /// The first `len` bytes, growing the slot if needed. No worker may have an order for it.
    pub fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        assert!(self.is_idle());
        if len > self.size() {
            *self = Self::new(grown(&self.0.segment, len)?);
        }
        // SAFETY: in bounds; the slot is idle and borrowed exclusively, so it has no other user.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.0.segment.as_ptr(), len) })
    }

    /// Hands the first `len` bytes to a holder. The slot is idle again once the lease is dropped.
    pub fn lease(&mut self, len: usize) -> Result<Lease> {
        self.bytes_mut(len)?;
        let since = Forks::now();
        self.0.state.store(LEASED, SeqCst);
        Ok(Lease { backing: Backing::Slot(Arc::clone(&self.0), since), len })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.segment.file.close();
    }
}

/// Maps `segment` again with room for `len` bytes, extending it unless its peer already has.
fn grown(segment: &Segment, len: usize) -> Result<Segment> {
    let file = segment.file.with(std::fs::File::try_clone).cannot("grow a slot")?;
    let size = file.metadata().cannot("grow a slot")?.len() as usize;
    if size < len {
        check_memory(len - size, "a batch", "use a smaller batch size")?;
        // Untouched pages cost nothing, and the headroom spares most later remaps.
        file.set_len((len + len / 2).next_multiple_of(4096) as u64).cannot("grow a slot")?;
    }
    Segment::map(file)
}

/// A worker's handle on a slot. It may be used only between an order and its report.
pub struct SlotWriter {
    segment: Segment,
    origin: Address,
}

impl SlotWriter {
    /// Maps the consumer's slot.
    pub fn open(origin: Address) -> Result<Self> {
        Ok(Self { segment: Segment::attach(origin)?, origin })
    }

    /// The address that was opened.
    pub fn origin(&self) -> Address {
        self.origin
    }

    /// The first `len` bytes, growing the slot if needed. Growing keeps the contents.
    pub fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        if len > self.segment.size() {
            self.segment = grown(&self.segment, len)?;
        }
        // SAFETY: in bounds, and the order gives this worker the slot alone.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.segment.as_ptr(), len) })
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

enum Backing {
    Slot(Arc<Memory>, Forks),
    Heap(Vec<Line>),
}

/// Bytes that are their holder's alone, aligned to 64. A lease may outlive everything else.
pub struct Lease {
    backing: Backing,
    len: usize,
}

impl Lease {
    /// A lease on a private copy, which costs no slot and no mapping.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let lines = vec![Line([0; 64]); bytes.len().div_ceil(size_of::<Line>())];
        let mut lease = Self { backing: Backing::Heap(lines), len: bytes.len() };
        lease.copy_from_slice(bytes);
        lease
    }
}

impl Deref for Lease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let start = match &self.backing {
            Backing::Slot(memory, _) => memory.segment.as_ptr().cast_const(),
            Backing::Heap(lines) => lines.as_ptr().cast(),
        };
        // SAFETY: `len` bytes are there, and nothing else uses a leased slot.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut [u8] {
        if matches!(&self.backing, Backing::Slot(_, since) if since.any_since()) {
            // The other side of the fork may be reading this memory.
            *self = Self::copy_of(self);
        }
        let start = match &mut self.backing {
            Backing::Slot(memory, _) => memory.segment.as_ptr(),
            Backing::Heap(lines) => lines.as_mut_ptr().cast(),
        };
        // SAFETY: as in `deref`, and the lease is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, self.len) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Backing::Slot(memory, since) = &self.backing {
            memory.state.store(if since.any_since() { SPENT } else { IDLE }, SeqCst);
        }
    }
}
