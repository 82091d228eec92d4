//! Slots: the memory that a batch is built in and read from.
//!
//! Each slot is a memfd of its own, made by the consumer. At any moment one party may touch it:
//! the [`Slot`] while it is idle, one worker's [`SlotWriter`] between an order and its report, or
//! a [`Lease`]. The rings' release stores order those turns.
//!
//! A leased slot is *detached* when its `Slot` is dropped or the process forks: it is never filled
//! again, its mapping becomes copy-on-write like any private memory, and it lives exactly as long
//! as someone maps it.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Mutex};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use super::fork::{Uninherited, lock, register};
use super::{Address, Segment, check_memory};
use crate::error::{Attempt, Result};

const IDLE: u8 = 0;
const LEASED: u8 = 1;
const DETACHED: u8 = 2;
/// Detached, and given back.
const SPENT: u8 = 3;

struct Memory {
    segment: Segment,
    state: AtomicU8,
    /// Parts that the current lease will not read again.
    unused: Mutex<Vec<Range<usize>>>,
}

impl Memory {
    /// Gives the unused parts back to the system.
    fn trim(&self) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for part in lock(&self.unused).drain(..) {
            let _ = self
                .segment
                .file
                .with(|file| Ok(fallocate(file, flags, part.start as u64, part.len() as u64)?));
        }
    }

    fn detach(&self) {
        if self.state.compare_exchange(LEASED, DETACHED, SeqCst, SeqCst).is_ok() {
            self.trim();
            let (start, size) = (self.segment.as_ptr().cast(), self.segment.size());
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: replaces this slot's own mapping with one of the same bytes. Nothing writes
            // to the file any more, so the holder sees no change.
            let _ = self.segment.file.with(|file| Ok(unsafe { mmap(start, size, access, flags, file, 0) }?));
        }
    }

    fn is_held(&self) -> bool {
        matches!(self.state.load(Acquire), LEASED | DETACHED)
    }
}

impl Uninherited for Memory {
    fn before_fork(&self) {
        self.detach();
    }

    fn disinherit(&self) {
        if !self.is_held() {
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
        Self(register(Memory { segment, state: AtomicU8::new(IDLE), unused: Mutex::default() }))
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
        self.0.is_held()
    }

    /// Frees the pages that its lease has no more use for.
    pub fn trim(&self) {
        if self.is_leased() {
            self.0.trim();
        }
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
        let mut unused = lock(&self.0.unused);
        unused.clear();
        unused.push(len..self.size());
        self.0.state.store(LEASED, SeqCst);
        Ok(Lease { backing: Backing::Slot(Arc::clone(&self.0)), len })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.detach();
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
    Slot(Arc<Memory>),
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

    /// Where the bytes start, for a holder that lends parts of them out. `None` for a private copy.
    pub fn in_slot(&self) -> Option<*mut u8> {
        match &self.backing {
            Backing::Slot(memory) => Some(memory.segment.as_ptr()),
            Backing::Heap(_) => None,
        }
    }

    /// Allows the memory of `part` to be freed while the rest is still held.
    ///
    /// # Safety
    ///
    /// Nothing may borrow `part` from now on: it can turn to zeros at any moment.
    pub unsafe fn abandon(&self, part: Range<usize>) {
        if let Backing::Slot(memory) = &self.backing
            // A forked child may still use what the parent has finished with.
            && memory.state.load(SeqCst) == LEASED
        {
            lock(&memory.unused).push(part);
        }
    }
}

impl Deref for Lease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let start = match &self.backing {
            Backing::Slot(memory) => memory.segment.as_ptr().cast_const(),
            Backing::Heap(lines) => lines.as_ptr().cast(),
        };
        // SAFETY: `len` bytes are there, and nothing else uses a leased slot.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = match &mut self.backing {
            Backing::Slot(memory) => memory.segment.as_ptr(),
            Backing::Heap(lines) => lines.as_mut_ptr().cast(),
        };
        // SAFETY: as in `deref`, and the lease is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, self.len) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Backing::Slot(memory) = &self.backing
            && memory.state.compare_exchange(LEASED, IDLE, SeqCst, SeqCst).is_err()
        {
            memory.state.store(SPENT, SeqCst);
        }
    }
}
