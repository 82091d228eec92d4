//! Gives each worker its own offset in the files that were open for reading when the workers were started.
//!
//! A fork shares one offset between all who hold a descriptor, so one worker's `seek` would move another's
//! `read`. A worker therefore opens each such file again, under the same number. It goes through
//! `/proc/self/fd`, which also reaches deleted files and memfds.
//!
//! The offsets are read before the supervisor is forked. They then match the buffers in its copy of the
//! program's memory, wherever the program moves on to.
//!
//! Writers with an offset each would overwrite each other, and a `flock` belongs to the original. So a file
//! keeps its shared offset if it is open only for writing, is the standard output or error, or
//! [`OpenFile::starts_shared`]. In the last kind, a worker can still call [`take_own_offset`].

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{
    Access, AtFlags, CWD, FileType, Mode, OFlags, SeekFrom, Stat, accessat, fcntl_getfl, fstat, open, seek,
    tell,
};
use rustix::io::{Errno, FdFlags, fcntl_getfd};

use super::Body;
use super::inherited::{borrow, descriptors};
use crate::error::{Error, ErrorKind, Result};

/// The flags that say how a file is used, as opposed to how it was found or made.
const LASTING_FLAGS: OFlags = OFlags::RWMODE
    .union(OFlags::APPEND)
    .union(OFlags::NONBLOCK)
    .union(OFlags::DIRECT)
    .union(OFlags::SYNC)
    .union(OFlags::NOATIME);

/// A file that is open for reading.
struct OpenFile {
    number: RawFd,
    stat: Stat,
    flags: OFlags,
    offset: u64,
}

/// Notes the offsets as they are now, and returns a body that gives its worker those before it runs `body`.
pub(super) fn with_own_offsets(mut body: Body<'_>) -> Result<Body<'_>> {
    let files: Vec<_> = readable_files()?.filter(|file| !file.starts_shared()).collect();
    Ok(Box::new(move |process| {
        for file in &files {
            file.take_own_offset()?;
        }
        body(process)
    }))
}

/// The offset in the file behind one descriptor, for an interpreter that follows what the program does with it.
pub struct FileOffset(pub RawFd);

impl FileOffset {
    /// The descriptors whose offset workers would start by sharing although they can be read.
    pub fn shared() -> Result<Vec<RawFd>> {
        Ok(readable_files()?.filter(OpenFile::starts_shared).map(|file| file.number).collect())
    }

    /// Gives this process its own offset, if the file is readable.
    pub fn make_own(&self) -> Result<()> {
        if self.0 < 0 {
            return Ok(());
        }
        OpenFile::inspect(self.0).map_or(Ok(()), |file| file.take_own_offset())
    }

    /// Whether this process has locked the file as `lockf` does. Closing or replacing any descriptor of the file
    /// would unlock it.
    pub fn has_record_lock(&self) -> bool {
        has_lock(self.0, &["POSIX"])
    }
}

fn has_lock(descriptor: RawFd, kinds: &[&str]) -> bool {
    let text = std::fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).unwrap_or_default();
    let mut locks = text.lines().filter(|line| line.starts_with("lock:"));
    locks.any(|line| kinds.iter().any(|kind| line.contains(kind)))
}

fn readable_files() -> Result<impl Iterator<Item = OpenFile>> {
    Ok(descriptors()?.into_iter().filter_map(OpenFile::inspect).filter(|file| !file.is_standard_output()))
}

fn is_same_file(descriptor: BorrowedFd<'_>, stat: &Stat) -> bool {
    fstat(descriptor).is_ok_and(|found| (found.st_dev, found.st_ino) == (stat.st_dev, stat.st_ino))
}

impl OpenFile {
    /// Returns `None` if the descriptor cannot be read, or has no offset.
    fn inspect(number: RawFd) -> Option<Self> {
        let descriptor = borrow(number);
        let stat = fstat(descriptor).ok()?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        if !matches!(kind, FileType::RegularFile | FileType::Directory | FileType::BlockDevice) {
            return None;
        }
        let flags = fcntl_getfl(descriptor).ok().filter(|flags| !flags.contains(OFlags::WRONLY))?;
        Some(Self { number, stat, flags, offset: tell(descriptor).ok()? })
    }

    /// Whether a write would go to the offset. An appended one goes to the end.
    fn writes_at_offset(&self) -> bool {
        self.flags.contains(OFlags::RDWR) && !self.flags.contains(OFlags::APPEND)
    }

    fn is_standard_output(&self) -> bool {
        let streams = [libc::STDOUT_FILENO, libc::STDERR_FILENO];
        self.writes_at_offset() && streams.iter().any(|&stream| is_same_file(borrow(stream), &self.stat))
    }

    /// Whether a worker that never reads the file could be harmed by opening it again.
    fn starts_shared(&self) -> bool {
        self.writes_at_offset() || !self.may_be_opened() || has_lock(self.number, &["FLOCK", "OFDLCK"])
    }

    /// Whether the file could be opened again. This does not try, since closing the file would end the program's record locks.
    fn may_be_opened(&self) -> bool {
        let writing = if self.flags.contains(OFlags::RDWR) { Access::WRITE_OK } else { Access::empty() };
        accessat(CWD, self.path(), Access::READ_OK | writing, AtFlags::EACCESS) != Err(Errno::ACCESS)
    }

    fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.number)
    }

    fn take_own_offset(&self) -> Result<()> {
        let descriptor = borrow(self.number);
        // ringfeed's own descriptors are closed by the fork, and another thread may have closed any other.
        if !is_same_file(descriptor, &self.stat) {
            return Ok(());
        }
        let closes_on_exec = fcntl_getfd(descriptor).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC));
        let path = self.path();
        let Err(cause) = self.reopen(&path, closes_on_exec) else { return Ok(()) };
        // Neither a launcher's file that this user may not open nor a kernel object is the program's data.
        if (cause == Errno::ACCESS && !closes_on_exec) || self.stat.st_size == 0 {
            return Ok(());
        }
        let name = std::fs::read_link(&path).unwrap_or_else(|_| path.into());
        Err(Error::new(
            ErrorKind::Io,
            format_args!(
                "cannot open {} again to give a worker its own offset in it: {cause}; \
                 let this user open it, or read it with pread, which needs no offset",
                name.display()
            ),
        ))
    }

    fn reopen(&self, path: &str, closes_on_exec: bool) -> Result<(), Errno> {
        let own = open(path, (self.flags & LASTING_FLAGS) | OFlags::CLOEXEC, Mode::empty())?;
        if self.offset != 0 {
            seek(&own, SeekFrom::Start(self.offset))?;
        }
        let flags = if closes_on_exec { libc::O_CLOEXEC } else { 0 };
        // SAFETY: whoever owns the number finds the same file there, with the same flags.
        if unsafe { libc::dup3(own.as_raw_fd(), self.number, flags) } < 0 {
            return Err(Errno::from_raw_os_error(nix::Error::last_raw()));
        }
        Ok(())
    }
}
