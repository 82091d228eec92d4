//! A block of shared memory.
//!
//! An unnamed segment is a memfd: it ignores the size of `/dev/shm`, and vanishes with its last
//! holder however that holder ends. It is sealed against shrinking, so no peer can cause a SIGBUS.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::Descriptor;
use super::descriptors::{is_at_limit, opening, refusal, require_free};
use super::protocol::{Bell, Cursors, Versions};
use crate::error::{Attempt, Error, ErrorKind, Result};

/// A type that may live in a segment.
///
/// # Safety
///
/// Any bytes must be a valid value, and every field must be an atomic.
pub unsafe trait Shared: Sync {}

// SAFETY: an atomic.
unsafe impl Shared for AtomicU8 {}
// SAFETY: an atomic.
unsafe impl Shared for AtomicU32 {}
// SAFETY: an atomic.
unsafe impl Shared for AtomicU64 {}
// SAFETY: only atomics and padding.
unsafe impl Shared for Bell {}
// SAFETY: only atomics and padding.
unsafe impl Shared for Cursors {}
// SAFETY: only atomics.
unsafe impl Shared for Versions {}

/// Where another process of the same user finds a segment, while its holder keeps it open.
///
/// Opening goes through `/proc/PID/fd`, so no descriptor is ever in flight in a socket, where it
/// would pin memory after its receiver died.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pid: u32,
    fd: i32,
    inode: u64,
}

impl Address {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        Ok(Self { pid: std::process::id(), fd: file.as_raw_fd(), inode: file.metadata()?.ino() })
    }

    pub(super) fn inode(self) -> u64 {
        self.inode
    }

    pub(super) fn open(self) -> Result<File> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.fd);
        let open = || {
            // The holder may have reused the number, and opening an unknown file has side effects.
            let is_ours = |found: std::fs::Metadata| found.is_file() && found.ino() == self.inode;
            if is_ours(std::fs::metadata(&path)?) {
                let file = File::options().read(true).write(true).open(&path)?;
                if is_ours(file.metadata()?) {
                    return Ok(file);
                }
            }
            Err(io::Error::from(io::ErrorKind::NotFound))
        };
        opening(open).map_err(|cause| {
            let needs = "this needs /proc, and a program that is not setuid or setcap";
            let hint = if is_at_limit(&cause) { String::new() } else { format!(" at {path} ({needs})") };
            refusal(format_args!("open shared memory{hint}"), &cause)
        })
    }
}

/// Makes a sealed memfd of at least `len` zeroed bytes. `purpose` shows in `/proc/PID/maps`.
pub(super) fn memfd(purpose: &str, len: usize) -> Result<File> {
    let create = || -> io::Result<File> {
        let name = format!("ringfeed-{purpose}");
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(name.as_str(), flags)?);
        file.set_len(len.max(1).next_multiple_of(4096) as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        Ok(file)
    };
    opening(create).map_err(|cause| refusal("create shared memory", &cause))
}

/// Maps `file` for reading and writing.
pub(super) fn map_raw(options: &MmapOptions, file: &File) -> Result<MmapRaw> {
    options.map_raw(file).map_err(|cause| {
        let remedy = "hold fewer batches at once, or raise `ulimit -v` or vm.max_map_count";
        Error::new(ErrorKind::Memory, format_args!("cannot map shared memory: {cause}; {remedy}"))
    })
}

/// Shared memory, mapped for reading and writing. A forked child keeps the mapping.
pub struct Segment {
    map: MmapRaw,
    address: Address,
    file: Descriptor,
}

impl Segment {
    /// Makes `len` zeroed bytes. `purpose` shows in `/proc/PID/maps`.
    pub fn create(purpose: &str, len: usize) -> Result<Self> {
        Self::map(memfd(purpose, len)?)
    }

    /// Maps the whole of another process's segment.
    pub fn attach(address: Address) -> Result<Self> {
        Self::map(address.open()?)
    }

    pub(super) fn map(file: File) -> Result<Self> {
        let map = map_raw(&MmapOptions::new(), &file)?;
        let address = Address::of(&file).cannot("inspect shared memory")?;
        Ok(Self { map, address, file: Descriptor::new(file) })
    }

    /// Valid in the process that made this value, for as long as the value lives.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Fails, saying that it cannot do `action`, unless the process can open `count` more files.
    pub fn require_descriptors(&self, count: usize, action: &str) -> Result<()> {
        self.file.with(|file| Ok(require_free(file, count, action))).cannot(action)?
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.map.len()
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// The value at `offset`. Panics if that is out of bounds or misaligned.
    pub fn get<T: Shared>(&self, offset: usize) -> &T {
        &self.slice(offset, 1)[0]
    }

    /// `count` values from `offset` on. Panics if they are out of bounds or misaligned.
    pub fn slice<T: Shared>(&self, offset: usize, count: usize) -> &[T] {
        assert!(offset <= self.size() && count <= (self.size() - offset) / size_of::<T>());
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: in bounds and aligned (a mapping starts on a page); `T: Shared` allows any
        // contents and concurrent changes.
        unsafe { std::slice::from_raw_parts(self.as_ptr().add(offset).cast(), count) }
    }
}
