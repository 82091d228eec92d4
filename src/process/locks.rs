//! Who holds and who waits for the locks that user code shares between processes.
//!
//! The kernel frees a dead process's file locks, but not a named semaphore, which is what Python's
//! `multiprocessing.Lock` is, nor a `pthread` mutex, nor a lock that a server keeps for its clients.
//! A mutex names its holder. Of the others, each worker lists those that it holds on the status board.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::{DirEntryExt, FileExt};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::unistd::{Pid, getpid};
use serde::{Deserialize, Serialize};

use super::board::BoardEntry;
use super::inherited::{Mapping, shared_mappings};
use super::supervisor::child::own_entry;

const SEMAPHORE_PREFIX: &str = "/dev/shm/sem.";
/// The word of a `pthread` mutex that has waiters, and where its holder's thread id is.
const CONTENDED: u64 = 2;
const HOLDER_OFFSET: u64 = 8;
/// Sets a server's lock apart from a semaphore in a [`LockId`].
const REMOTE: u64 = 1 << 63;

/// A lock that a worker waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lock {
    /// One that its holder lists.
    Listed(LockId),
    /// A `pthread` mutex that this thread holds.
    Mutex(i32),
}

/// A thread that sleeps until a lock is free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Wait {
    pub lock: Lock,
    thread: Pid,
    /// How often it has gone to sleep. While this stays the same, nothing has woken it.
    sleeps: u64,
}

/// Names a lock alike in all processes. Its reports go to the supervisor, and do nothing outside a worker.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LockId(u64);

impl LockId {
    /// The named semaphore that this process has at `address`.
    pub fn of_semaphore(address: usize) -> Option<Self> {
        semaphore_at(getpid(), address)
    }

    /// The lock that a server keeps under `name`, which must tell the server too.
    pub fn remote(name: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(name.as_bytes());
        Self(hasher.finish() | REMOTE)
    }

    pub(super) fn is_remote(self) -> bool {
        self.0 & REMOTE != 0
    }

    /// To be called once the lock has been acquired, and before it is released.
    pub fn report_held(self, is_held: bool) {
        if let Some(entry) = own_entry() {
            self.list(&entry.locks.held, is_held);
        }
    }

    /// To be called around a wait for a server's lock, which cannot be seen from outside.
    pub fn report_awaited(self, is_awaited: bool) {
        if let Some(entry) = own_entry() {
            self.list(&entry.locks.awaited, is_awaited);
        }
    }

    /// Adds itself to `slots` if there is room, or removes itself once.
    fn list(self, slots: &[AtomicU64], is_added: bool) {
        let (old, new) = if is_added { (0, self.0) } else { (self.0, 0) };
        let _ = slots.iter().any(|slot| slot.compare_exchange(old, new, Relaxed, Relaxed).is_ok());
    }
}

/// What a worker has reported. A free slot is 0.
#[repr(C)]
pub(super) struct WorkersLocks {
    held: [AtomicU64; 16],
    awaited: [AtomicU64; 4],
}

impl WorkersLocks {
    pub fn held(&self) -> impl Iterator<Item = LockId> {
        listed(&self.held)
    }

    pub fn clear(&self) {
        for slot in self.held.iter().chain(&self.awaited) {
            slot.store(0, Relaxed);
        }
    }
}

fn listed(slots: &[AtomicU64]) -> impl Iterator<Item = LockId> {
    slots.iter().map(|slot| slot.load(Relaxed)).filter(|&id| id != 0).map(LockId)
}

fn semaphore_at(pid: Pid, address: usize) -> Option<LockId> {
    semaphores(pid).iter().find(|found| found.range.contains(&address)).map(|found| LockId(found.inode))
}

/// The named semaphores that `pid` has open.
fn semaphores(pid: Pid) -> Vec<Mapping> {
    shared_mappings(pid).into_iter().filter(|mapping| mapping.path.starts_with(SEMAPHORE_PREFIX)).collect()
}

/// Reads the counts of the named semaphores that workers can have. Each starts with its count.
pub(super) struct Semaphores(Vec<Mapping>);

impl Semaphores {
    /// Looks up this process's own. A supervisor's never change.
    pub fn find() -> Self {
        Self(semaphores(getpid()))
    }

    /// The locks that cannot be acquired now.
    pub fn taken(&self) -> Vec<LockId> {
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
        inherited.chain(named).filter(|&(_, count)| count <= 0).map(|(inode, _)| LockId(inode)).collect()
    }
}

fn read_word(path: &str, offset: u64) -> Option<i32> {
    let mut word = [0; 4];
    File::open(path).ok()?.read_exact_at(&mut word, offset).ok()?;
    Some(i32::from_ne_bytes(word))
}

/// The waits that may keep the worker `pid` from going on: its main thread's or, if that is waiting for
/// other threads, theirs.
pub(super) fn waits(pid: Pid, entry: &BoardEntry) -> Vec<Wait> {
    let wait = |thread, lock| Some(Wait { lock, thread, sleeps: sleeps(pid, thread)? });
    let remote: Vec<_> = listed(&entry.locks.awaited).filter_map(|id| wait(pid, Lock::Listed(id))).collect();
    if !remote.is_empty() {
        return remote;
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
    if let Some(semaphore) = semaphore_at(pid, address as usize) {
        return Some(Lock::Listed(semaphore));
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
