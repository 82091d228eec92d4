//! Slots: the memory that a batch is built in and read from.
//!
//! The consumer makes each slot, in a [`SlotFile`]. At any moment one party may touch it:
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

use memmap2::MmapRaw;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use super::at_fork::{AtFork, ForkGuard, register};
use super::mappings::Counted;
use super::page_lock::{PageLock, PageLocker};
use super::slot_file::{PAGE, Pages, SlotAddress, SlotFile, SlotFiles};
use crate::error::{Result, lock};

const IDLE: u8 = 0;
const LEASED: u8 = 1;
const DETACHED: u8 = 2;
/// Detached, and given back.
const SPENT: u8 = 3;

struct Memory {
    /// Dropped first, while the pages are still mapped.
    page_lock: Mutex<Option<PageLock>>,
    map: MmapRaw,
    _counted: Counted,
    file: SlotFile,
    state: AtomicU8,
    /// Parts that the current lease will not read again.
    unused: Mutex<Vec<Range<usize>>>,
}

impl Memory {
    fn new(map: MmapRaw, mut file: SlotFile) -> Arc<Self> {
        file.address.size = map.len();
        let (state, unused) = (AtomicU8::new(IDLE), Mutex::default());
        register(Self { page_lock: Mutex::default(), map, _counted: Counted::new(), file, state, unused })
    }

    /// Gives the unused parts back to the system, unless a device may go on reading those very pages.
    fn trim(&self) {
        let page_lock = lock(&self.page_lock);
        if page_lock.is_some() {
            return;
        }
        for part in lock(&self.unused).drain(..) {
            self.file.free(part);
        }
    }

    fn detach(&self) {
        if self.state.compare_exchange(LEASED, DETACHED, SeqCst, SeqCst).is_ok() {
            // A device would not see what the holder writes from now on.
            lock(&self.page_lock).take();
            self.trim();
            let (start, size) = (self.map.as_mut_ptr().cast(), self.map.len());
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: replaces this slot's own mapping with one of the same bytes. Nothing writes
            // to the file any more, so the holder sees no change.
            let _ =
                self.file.descriptor.with(|file| Ok(unsafe { mmap(start, size, access, flags, file, 0) }?));
        }
    }

    fn is_held(&self) -> bool {
        matches!(self.state.load(Acquire), LEASED | DETACHED)
    }
}

impl AtFork for Memory {
    fn before_fork(&self) {
        self.detach();
    }

    fn in_child(&self) {
        if !self.is_held() {
            let (start, flags) = (self.map.as_mut_ptr().cast(), MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: the range is this slot's own mapping, which nothing in the child borrows.
            // Covering it instead of unmapping it keeps the range ours until it is dropped.
            let _ = unsafe { mmap_anonymous(start, self.map.len(), ProtFlags::empty(), flags) };
        }
    }
}

/// The consumer's handle on a slot.
pub struct Slot(Arc<Memory>);

impl Slot {
    /// Makes a slot of at least `len` bytes. Its pages are allocated as they are first written.
    pub fn create(len: usize) -> Result<Self> {
        Self::open(SlotFile::create(len)?)
    }

    /// Makes a slot that takes no descriptor if few are left. See [`Self::can_be_leased`].
    pub fn create_in(files: &mut SlotFiles, len: usize) -> Result<Self> {
        Self::open(files.create(len)?)
    }

    fn open(file: SlotFile) -> Result<Self> {
        let map = file.with(|open| file.address.map(open, file.address.size))?;
        Ok(Self(Memory::new(map, file)))
    }

    /// Allocates the pages now, if the system can.
    pub fn allocate(&self) {
        self.0.file.allocate(0..self.size());
    }

    /// What a worker needs to open the slot.
    pub fn address(&self) -> SlotAddress {
        self.0.file.address
    }

    /// The size in bytes, as last seen here.
    pub fn size(&self) -> usize {
        self.0.map.len()
    }

    /// Whether the slot has a file of its own. The bytes of any other have to be copied out.
    pub fn can_be_leased(&self) -> bool {
        !self.address().is_region()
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
        self.grow(len, Pages::Unwritten)
    }

    /// The first `len` bytes, which a worker has written.
    pub fn written(&mut self, len: usize) -> Result<&[u8]> {
        Ok(self.grow(len, Pages::Written)?)
    }

    fn grow(&mut self, len: usize, pages: Pages) -> Result<&mut [u8]> {
        assert!(self.is_idle());
        if len > self.size() {
            let file = self.0.file.clone();
            self.0 = Memory::new(file.with(|open| file.address.map_larger(open, len, pages))?, file);
        }
        // SAFETY: in bounds; the slot is idle and borrowed exclusively, so it has no other user.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.0.map.as_mut_ptr(), len) })
    }

    /// Drops the slot. If it is idle, its memory is freed at once, although workers may have it mapped.
    /// No worker may have an order for it.
    pub fn discard(self) {
        if self.is_idle() {
            lock(&self.0.page_lock).take();
            self.0.file.free_all();
        }
    }

    /// Hands the first `len` bytes to a holder. The slot is idle again once the lease is dropped.
    pub fn lease(&mut self, len: usize) -> Result<Lease> {
        assert!(self.can_be_leased());
        self.written(len)?;
        let mut unused = lock(&self.0.unused);
        unused.clear();
        unused.push(len..self.size());
        self.0.state.store(LEASED, SeqCst);
        Ok(Lease { backing: Backing::Slot(Arc::clone(&self.0)), len, announcement: None })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.detach();
        if self.can_be_leased() {
            self.0.file.descriptor.close();
        }
    }
}

/// A worker's handle on a slot, which takes no descriptor.
pub struct SlotWriter {
    map: MmapRaw,
    address: SlotAddress,
}

impl SlotWriter {
    /// The writer in `known` if that is for the slot at `address`, and otherwise a new one in its place.
    ///
    /// # Safety
    ///
    /// While the result is in use, nobody else may write to the slot. If others read it, only `bytes` may be called.
    pub unsafe fn reuse(known: &mut Option<Self>, address: SlotAddress) -> Result<&mut Self> {
        known.take_if(|writer| {
            writer.id() != address.id()
                || writer.address.file != address.file
                || writer.map.len() < address.size
        });
        match known {
            Some(writer) => Ok(writer),
            None => {
                Ok(known.insert(Self { map: address.map(&address.file.open()?, address.size)?, address }))
            }
        }
    }

    /// The first `len` bytes, which the consumer has written.
    pub fn bytes(&self, len: usize) -> &[u8] {
        assert!(len <= self.map.len());
        // SAFETY: in bounds, and the caller of `reuse` has promised that nobody writes.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr(), len) }
    }

    /// The slot's [`SlotAddress::id`].
    pub fn id(&self) -> u64 {
        self.address.id()
    }

    /// The first `len` bytes, growing the slot if needed. Growing keeps the contents.
    pub fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        if len > self.map.len() {
            self.map = self.address.map_larger(&self.address.file.open()?, len, Pages::Unwritten)?;
            self.address.size = self.map.len();
        }
        // SAFETY: in bounds, and the caller of `reuse` has promised that nobody else uses the slot.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr(), len) })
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
    /// Where the lease leaves which number as it is dropped.
    announcement: Option<(ReturnedLeases, usize)>,
}

/// The numbers of the leases that have been dropped, so that nobody has to look at every slot to find them.
#[derive(Clone)]
pub struct ReturnedLeases {
    numbers: Arc<Mutex<Vec<usize>>>,
    /// A forked child leaves the list alone, since the fork may have copied it locked.
    fork_guard: ForkGuard,
}

impl Default for ReturnedLeases {
    fn default() -> Self {
        Self { numbers: Arc::default(), fork_guard: ForkGuard::here() }
    }
}

impl ReturnedLeases {
    /// Takes one of the numbers.
    pub fn pop(&self) -> Option<usize> {
        lock(&self.numbers).pop()
    }
}

impl Lease {
    /// A lease on a private copy, which costs no slot and no mapping.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let lines = vec![Line([0; 64]); bytes.len().div_ceil(size_of::<Line>())];
        let mut lease = Self { backing: Backing::Heap(lines), len: bytes.len(), announcement: None };
        lease.copy_from_slice(bytes);
        lease
    }

    /// Makes the lease add `number` to `returned` when it is dropped.
    pub(crate) fn announced_to(mut self, returned: &ReturnedLeases, number: usize) -> Self {
        self.announcement = Some((returned.clone(), number));
        self
    }

    /// Where the bytes start, for a holder that lends parts of them out. `None` for a private copy.
    pub fn in_slot(&self) -> Option<*mut u8> {
        match &self.backing {
            Backing::Slot(memory) => Some(memory.map.as_mut_ptr()),
            Backing::Heap(_) => None,
        }
    }

    /// Has the slot's pages locked. They stay so for later leases, until the slot grows, is detached or ends.
    /// Returns false if they cannot be.
    pub fn lock_pages(&self, locker: &'static dyn PageLocker) -> bool {
        let Backing::Slot(memory) = &self.backing else { return false };
        // `detach` changes the state and then takes the lock away, so none is added too late.
        let mut page_lock = lock(&memory.page_lock);
        if memory.state.load(SeqCst) != LEASED {
            return false;
        }
        if page_lock.as_ref().is_none_or(|held| held.len < self.len) {
            // Sizes that vary would otherwise have the slot locked again at each new maximum.
            let len =
                if page_lock.take().is_some() { memory.map.len() } else { self.len.next_multiple_of(PAGE) };
            *page_lock = PageLock::new(locker, memory.map.as_ptr() as usize, len);
        }
        page_lock.is_some()
    }

    /// Makes sure that the slot is never filled again.
    pub fn detach(&self) {
        if let Backing::Slot(memory) = &self.backing {
            memory.detach();
        }
    }

    /// Allows the memory of `part` to be freed while the rest is still held.
    ///
    /// # Safety
    ///
    /// Nothing may borrow `part` from now on: it can turn to zeros at any moment.
    pub unsafe fn abandon(&self, part: Range<usize>) {
        let Backing::Slot(memory) = &self.backing else { return };
        // A forked child may still use what the parent has finished with, and may have got the list locked.
        let is_attached = || memory.state.load(SeqCst) == LEASED;
        if is_attached() {
            // `detach` changes the state and then empties the list, so under the lock no part is added too late.
            let mut unused = lock(&memory.unused);
            if is_attached() {
                unused.push(part);
            }
        }
    }
}

impl Deref for Lease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let start = match &self.backing {
            Backing::Slot(memory) => memory.map.as_ptr(),
            Backing::Heap(lines) => lines.as_ptr().cast(),
        };
        // SAFETY: `len` bytes are there, and nothing else uses a leased slot.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = match &mut self.backing {
            Backing::Slot(memory) => memory.map.as_mut_ptr(),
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
        if let Some((returned, number)) = &self.announcement
            && returned.fork_guard.is_here()
        {
            lock(&returned.numbers).push(*number);
        }
    }
}
