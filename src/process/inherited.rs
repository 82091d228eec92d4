//! The descriptors and mappings that a fork passes on, and how a process gets rid of the program's.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};

use nix::unistd::Pid;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::net::{SocketType, sockopt::socket_type};

use crate::error::{Attempt, Result};

/// The numbers of this process's descriptors. One of them is the listing's own, and is closed by now.
pub(super) fn descriptors() -> Result<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd").cannot("list the open files")?;
    Ok(entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// A listed descriptor, for calls that may fail because it has been closed since.
pub(super) fn borrow(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the number is not -1, and no caller closes the descriptor or relies on which file it is.
    unsafe { BorrowedFd::borrow_raw(number) }
}

/// Runs `open`, and also returns the packet sockets that it has opened. ipc-channel does not show its own.
pub fn with_new_sockets<T>(open: impl FnOnce() -> Result<T>) -> Result<(T, Vec<RawFd>)> {
    let sockets = || -> Result<Vec<RawFd>> {
        let is_socket = |number: &RawFd| socket_type(borrow(*number)) == Ok(SocketType::SEQPACKET);
        Ok(descriptors()?.into_iter().filter(is_socket).collect())
    };
    let before = sockets()?;
    let opened = open()?;
    Ok((opened, sockets()?.into_iter().filter(|socket| !before.contains(socket)).collect()))
}

/// A line of `/proc/PID/maps`.
pub(super) struct Mapping {
    pub range: Range<usize>,
    pub inode: u64,
    pub path: String,
}

/// The mappings that `pid` shares with other processes.
pub(super) fn shared_mappings(pid: Pid) -> Vec<Mapping> {
    let parse = |line: &str| {
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        if !fields.next()?.ends_with('s') {
            return None;
        }
        Some(Mapping {
            range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            inode: fields.nth(2)?.parse().ok()?,
            path: fields.next()?.to_owned(),
        })
    };
    let text = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().filter_map(parse).collect()
}

/// Lets go of the program's pipes, sockets, files and locks, apart from the descriptors in `kept`.
/// The standard streams become `/dev/null`.
///
/// # Safety
///
/// The process must never again use the others, or any shared mapping that is not ringfeed's.
pub(super) unsafe fn release_all_except(kept: &[RawFd]) -> Result<()> {
    for number in descriptors()?.into_iter().filter(|number| !kept.contains(number)) {
        // SAFETY: passed on to the caller.
        unsafe { libc::close(number) };
    }
    // Each new descriptor takes the lowest free number.
    loop {
        let null = File::options().read(true).write(true).open("/dev/null").cannot("open /dev/null")?;
        if null.as_raw_fd() > libc::STDERR_FILENO {
            break;
        }
        let _ = null.into_raw_fd();
    }
    // A mapping keeps its file open, and so keeps the file's lock.
    for Mapping { range, path, .. } in shared_mappings(nix::unistd::getpid()) {
        if !path.starts_with("/memfd:ringfeed-") && !path.starts_with("/dev/shm/ringfeed.") {
            let (start, flags) =
                (std::ptr::without_provenance_mut(range.start), MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: passed on to the caller.
            let _ = unsafe { mmap_anonymous(start, range.len(), ProtFlags::empty(), flags) };
        }
    }
    Ok(())
}
