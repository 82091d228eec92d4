//! What can be seen from outside of the locks that user code shares between processes.
//!
//! The kernel frees a dead process's file locks, but not a named semaphore, which is what Python's
//! `multiprocessing.Lock` is, nor a `pthread` mutex, nor a lock that a server keeps for its clients.

use std::fs::File;
use std::os::unix::fs::{DirEntryExt, FileExt};
use std::sync::atomic::Ordering::Relaxed;

use nix::unistd::{Pid, getpid};

use super::board::Entry;
use super::inherited::{Mapping, shared_mappings};

const SEMAPHORE_PREFIX: &str = "/dev/shm/sem.";
/// The word of a `pthread` mutex that has waiters, and where its holder's thread id is.
const CONTENDED: u64 = 2;
const HOLDER_OFFSET: u64 = 8;

/// A lock that a worker waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lock {
    /// The named semaphore with this inode.
    Semaphore(u64),
    /// A `pthread` mutex that this thread holds.
    Mutex(i32),
    /// One that the worker has told of with [`report_remote_lock`].
    Remote,
}

/// A thread that sleeps until a lock is free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Wait {
    pub lock: Lock,
    thread: Pid,
    /// How often it has gone to sleep. While this stays the same, nothing has woken it.
    sleeps: u64,
}

/// What a worker does with a lock that another process keeps for it.
#[derive(Clone, Copy)]
pub enum RemoteLock {
    /// It has asked for one.
    Requested,
    /// It has got it.
    Granted,
    /// It has not got it.
    Denied,
    /// It has given one back.
    Released,
}

/// Tells the supervisor of a lock that it cannot see. Outside a worker, this does nothing.
pub fn report_remote_lock(event: RemoteLock) {
    let Some(entry) = super::child::own_entry() else { return };
    let decrement = |count: u32| count.checked_sub(1);
    if matches!(event, RemoteLock::Requested) {
        // The server grants it even if this process has died by then.
        entry.remote_locks.fetch_add(1, Relaxed);
        entry.remote_waits.fetch_add(1, Relaxed);
    }
    if matches!(event, RemoteLock::Granted | RemoteLock::Denied) {
        let _ = entry.remote_waits.try_update(Relaxed, Relaxed, decrement);
    }
    if matches!(event, RemoteLock::Denied | RemoteLock::Released) {
        let _ = entry.remote_locks.try_update(Relaxed, Relaxed, decrement);
    }
}

/// The named semaphores that `pid` has open.
pub(super) fn semaphores(pid: Pid) -> Vec<Mapping> {
    shared_mappings(pid).into_iter().filter(|mapping| mapping.path.starts_with(SEMAPHORE_PREFIX)).collect()
}

/// Reads the counts of the named semaphores that workers can have. Each starts with its count.
pub(super) struct Semaphores(Vec<Mapping>);

impl Semaphores {
    /// Looks up this process's own. A supervisor's never change.
    pub fn find() -> Self {
        Self(semaphores(getpid()))
    }

    /// The inodes of those that cannot be acquired now.
    pub fn taken(&self) -> Vec<u64> {
        // Those that are only passed on by a fork have lost their names.
        let inherited = self.0.iter().filter_map(|mapping| {
            Some((mapping.inode, read_word("/proc/self/mem", mapping.range.start as u64)?))
        });
        let named = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten().filter_map(|entry| {
            if !entry.path().to_str()?.starts_with(SEMAPHORE_PREFIX) || !entry.file_type().ok()?.is_file() {
                return None;
            }
            Some((entry.ino(), read_word(entry.path().to_str()?, 0)?))
        });
        inherited.chain(named).filter(|&(_, count)| count <= 0).map(|(inode, _)| inode).collect()
    }
}

fn read_word(path: &str, offset: u64) -> Option<i32> {
    let mut word = [0; 4];
    File::open(path).ok()?.read_exact_at(&mut word, offset).ok()?;
    Some(i32::from_ne_bytes(word))
}

/// The waits that may keep the worker `pid` from going on: its main thread's or, if that is waiting for
/// other threads, theirs.
pub(super) fn waits(pid: Pid, entry: &Entry) -> Vec<Wait> {
    let wait = |thread, lock| Some(Wait { lock, thread, sleeps: sleeps(pid, thread)? });
    if entry.remote_waits.load(Relaxed) != 0 {
        return Vec::from_iter(wait(pid, Lock::Remote));
    }
    if futex_arguments(pid, pid).is_none() {
        return Vec::new();
    }
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let threads = threads.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw));
    threads.filter_map(|thread| wait(thread, awaited_lock(pid, thread)?)).collect()
}

/// The first arguments of the `futex` call that `thread` is in.
fn futex_arguments(pid: Pid, thread: Pid) -> Option<[u64; 4]> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall")).ok()?;
    let mut fields = text.split_ascii_whitespace();
    if fields.next()?.parse() != Ok(libc::SYS_futex) {
        return None;
    }
    let mut argument = || u64::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok();
    Some([argument()?, argument()?, argument()?, argument()?])
}

/// The lock between processes that `thread` waits for with no time limit.
fn awaited_lock(pid: Pid, thread: Pid) -> Option<Lock> {
    let [address, operation, expected, timeout] = futex_arguments(pid, thread)?;
    let operation = operation as i32 & !libc::FUTEX_CLOCK_REALTIME;
    if !matches!(operation, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET) || timeout != 0 {
        return None;
    }
    if let Some(semaphore) = semaphores(pid).iter().find(|found| found.range.contains(&(address as usize))) {
        return Some(Lock::Semaphore(semaphore.inode));
    }
    if expected != CONTENDED {
        return None;
    }
    read_word(&format!("/proc/{pid}/mem"), address + HOLDER_OFFSET).map(Lock::Mutex)
}

fn sleeps(pid: Pid, thread: Pid) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/status")).ok()?;
    text.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))?.trim().parse().ok()
}
