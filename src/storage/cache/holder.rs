//! Which process holds a lock in the cache.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::Pid;

use crate::process::is_suspended;

/// The process that has an `flock` on the file at `path`, if this one can see it.
pub(super) fn holder(path: &Path) -> Option<Pid> {
    let found = path.metadata().ok()?;
    let device = [rustix::fs::major(found.dev()), rustix::fs::minor(found.dev())];
    let file = format!("{:02x}:{:02x}:{}", device[0], device[1], found.ino());
    let locks = std::fs::read_to_string("/proc/locks").ok()?;
    locks.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "FLOCK", _, _, pid, locked, ..] if locked == file => {
            pid.parse().ok().filter(|&pid| pid > 0).map(Pid::from_raw)
        }
        _ => None,
    })
}

/// Whether the lock on the file at `path` is held by a process that is suspended, as by Ctrl+Z, or by one that has died
/// and left it to a child.
pub(super) fn is_holder_stuck(path: &Path) -> bool {
    let is_stuck = |pid| is_suspended(pid) || nix::sys::signal::kill(pid, None) == Err(nix::Error::ESRCH);
    holder(path).is_some_and(is_stuck)
}
