//! The file behind a slot.
//!
//! A slot has a memfd of its own while the process has descriptors to spare. After that it is a *region*
//! of a sparse memfd that many slots share. A region cannot outlive its neighbours, so it is never leased.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::descriptors::with_spare_number;
use super::segment::{map_raw, memfd};
use super::{Address, Descriptor, check_memory};
use crate::error::{Attempt, Error, ErrorKind, Result};

/// The distance between regions, and so the most that one can hold.
const REGION_BYTES: usize = 1 << 38;
/// The length of a shared file. No region is used twice, since a worker may still have it mapped.
const SHARED_BYTES: usize = 4096 * REGION_BYTES;
pub(super) const PAGE: usize = 4096;

/// Where a worker finds a slot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SlotAddress {
    pub(super) file: Address,
    /// Where the slot starts in a shared file.
    region: Option<usize>,
    /// How many bytes the consumer has mapped.
    pub(super) size: usize,
}

/// Whether the bytes that a slot grows by have their memory already.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pages {
    Written,
    Unwritten,
}

impl SlotAddress {
    /// A number that tells the slot from the others. It is never 0, and growing does not change it.
    pub fn id(self) -> u64 {
        self.file.inode() ^ self.region.unwrap_or(0) as u64
    }

    pub(super) fn is_region(self) -> bool {
        self.region.is_some()
    }

    /// Maps `size` bytes of the slot, which is in `file`.
    pub(super) fn map(self, file: &File, size: usize) -> Result<MmapRaw> {
        map_raw(MmapOptions::new().offset(self.region.unwrap_or(0) as u64).len(size), file)
    }

    /// Maps the slot with room for `len` bytes, extending `file` unless a peer already has.
    pub(super) fn map_larger(self, file: &File, len: usize, pages: Pages) -> Result<MmapRaw> {
        let size = match self.region {
            Some(_) => self.size,
            None => file.metadata().cannot("grow a slot")?.len() as usize,
        };
        if size >= len {
            return self.map(file, size);
        }
        if pages == Pages::Unwritten {
            check_memory(len - size, "a batch", "use a smaller batch size")?;
        }
        // Untouched pages cost nothing, and the headroom spares most later remaps.
        let size = (len + len / 2).next_multiple_of(PAGE);
        if !self.is_region() {
            file.set_len(size as u64).cannot("grow a slot")?;
        } else if size > REGION_BYTES {
            let problem = format!("a batch of {len} bytes needs a descriptor of its own, and few are left");
            return Err(Error::new(ErrorKind::Memory, format_args!("{problem}; raise `ulimit -n`")));
        }
        self.map(file, size)
    }
}

/// The consumer's handle on the file behind one slot.
#[derive(Clone)]
pub(super) struct SlotFile {
    pub descriptor: Arc<Descriptor>,
    pub address: SlotAddress,
}

impl SlotFile {
    /// Makes a file for one slot of at least `len` bytes.
    pub fn create(len: usize) -> Result<Self> {
        Self::of(memfd("slot", len)?, None, len)
    }

    fn of(file: File, region: Option<usize>, len: usize) -> Result<Self> {
        let found = Address::of(&file).cannot("inspect shared memory")?;
        let address = SlotAddress { file: found, region, size: len.max(1).next_multiple_of(PAGE) };
        Ok(Self { descriptor: Arc::new(Descriptor::new(file)), address })
    }

    /// Runs `action` on the open file.
    pub fn with<T>(&self, action: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        self.descriptor.with(|file| Ok(action(file))).cannot("use a slot")?
    }

    /// Gives the memory of `part` of the slot back to the system, whoever has it mapped.
    pub fn free(&self, part: Range<usize>) {
        self.change_pages(part, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE);
    }

    /// Gives `part` of the slot its memory now.
    pub fn allocate(&self, part: Range<usize>) {
        self.change_pages(part, FallocateFlags::KEEP_SIZE);
    }

    fn change_pages(&self, part: Range<usize>, flags: FallocateFlags) {
        let start = self.address.region.unwrap_or(0) + part.start;
        let _ = self.descriptor.with(|file| Ok(fallocate(file, flags, start as u64, part.len() as u64)?));
    }

    /// Gives all of the slot's memory back, including what a worker has added.
    pub fn free_all(&self) {
        self.free(0..REGION_BYTES);
    }
}

/// Makes the files for one pool's slots, so that any number of slots needs only a few descriptors.
#[derive(Default)]
pub struct SlotFiles {
    /// The region that was handed out last.
    last: Option<SlotFile>,
}

impl SlotFiles {
    /// Makes the file or the region for a slot of at least `len` bytes.
    pub(super) fn create(&mut self, len: usize) -> Result<SlotFile> {
        let file = match with_spare_number(memfd("slot", len)?) {
            Ok(file) => return SlotFile::of(file, None, len),
            Err(file) => file,
        };
        // Passing the limit on a file's size would raise SIGXFSZ.
        let is_size_limited =
            getrlimit(Resource::Fsize).current.is_some_and(|most| most < SHARED_BYTES as u64);
        if is_size_limited || len > REGION_BYTES {
            return SlotFile::of(file, None, len);
        }
        let region = match self.next_region(len) {
            Some(region) => region,
            None => {
                file.set_len(SHARED_BYTES as u64).cannot("create shared memory")?;
                SlotFile::of(file, Some(0), len)?
            }
        };
        Ok(self.last.insert(region).clone())
    }

    fn next_region(&self, len: usize) -> Option<SlotFile> {
        let mut next = self.last.clone()?;
        let start = next.address.region? + REGION_BYTES;
        next.address.region = Some(start);
        next.address.size = len.max(1).next_multiple_of(PAGE);
        (start < SHARED_BYTES).then_some(next)
    }
}
