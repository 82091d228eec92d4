//! The process's limit on open files, which is often 1,024.
//!
//! The soft limit is raised only once half of it is in use. Slots leave the program half of the
//! numbers that `select` can watch, and half of the limit.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{Error, ErrorKind, Result};

/// `select` fails on descriptors from this number up.
const SELECT_LIMIT: u64 = 1024;
/// Slots may have the numbers below this however low the limit is. That is enough for one small loader.
const ALWAYS_SPARE: u64 = 48;
/// What the soft limit is raised to, if the hard limit allows it.
const RAISED_LIMIT: u64 = 65_536;

fn soft_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit on open files. Returns whether it is higher than before.
fn raise_limit() -> bool {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let wanted = maximum.unwrap_or(u64::MAX).min(RAISED_LIMIT);
    wanted > soft_limit() && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok()
}

/// Runs `open`, and once more if it failed at a soft limit that can be raised.
pub(super) fn opening<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match open() {
        Err(cause) if is_at_limit(&cause) && raise_limit() => open(),
        opened => opened,
    }
}

/// Whether `cause` says that the process has as many open files as it may.
pub(super) fn is_at_limit(cause: &io::Error) -> bool {
    Errno::from_io_error(cause) == Some(Errno::MFILE)
}

/// The error for an `action` that failed. At the limit on open files, it names that and the remedy.
pub(super) fn refusal(action: impl Display, cause: &io::Error) -> Error {
    if !is_at_limit(cause) {
        return Error::new(ErrorKind::Io, format_args!("cannot {action}: {cause}"));
    }
    let problem = format!("the process has reached its limit of {} open files", soft_limit());
    let remedy = "raise it with `ulimit -n`, or close files, loaders and pools that are no longer needed";
    Error::new(ErrorKind::Io, format_args!("cannot {action}: {problem}; {remedy}"))
}

/// Fails unless `count` more files can be opened beside `file`.
pub(super) fn require_free(file: &File, count: usize, action: &str) -> Result<()> {
    if file.as_raw_fd() as u64 >= soft_limit() / 2 {
        raise_limit();
    }
    let probe = || (0..count).map(|_| file.try_clone()).collect::<io::Result<Vec<_>>>();
    opening(probe).map(drop).map_err(|cause| refusal(action, &cause))
}

/// A descriptor for `file` under a number that the program can spare, or `file` back if there is none.
pub(super) fn with_spare_number(file: File) -> Result<File, File> {
    if (file.as_raw_fd() as u64) < ALWAYS_SPARE.max(soft_limit().min(SELECT_LIMIT) / 2) {
        return Ok(file);
    }
    raise_limit();
    match fcntl_dupfd_cloexec(&file, SELECT_LIMIT as i32) {
        Ok(moved) if (moved.as_raw_fd() as u64) < soft_limit() / 2 => Ok(moved.into()),
        _ => Err(file),
    }
}
