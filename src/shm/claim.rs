//! Exclusive use of something in shared memory, by a holder that may be killed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{ForkGuard, Segment};
use crate::error::{Error, ErrorKind, Result};

/// The kernel's process ids have at most this many bits.
const PID_BITS: u32 = 22;

/// The only claim on a word of a segment. The word is 0, or the identity of the process that has the claim.
/// A claim ends when it is dropped, or when its process has been reaped.
pub(super) struct Claim {
    segment: Arc<Segment>,
    offset: usize,
    fork_guard: ForkGuard,
}

impl Claim {
    /// Claims the word at `offset`. Fails at once, naming `what`, if a live process has it, even this one.
    pub fn take(segment: &Arc<Segment>, offset: usize, what: &str) -> Result<Self> {
        let refusal = |problem| Error::new(ErrorKind::Process, format_args!("cannot open {what}: {problem}"));
        let own = identity(std::process::id()).ok_or_else(|| refusal("/proc cannot be read"))?;
        let word = segment.get::<AtomicU64>(offset);
        let holder = word.load(Acquire);
        let is_held = holder != 0 && identity((holder % (1 << PID_BITS)) as u32) == Some(holder);
        // Pairs with the store in `drop`.
        if is_held || word.compare_exchange(holder, own, Acquire, Acquire).is_err() {
            return Err(refusal("it is open already"));
        }
        Ok(Self { segment: Arc::clone(segment), offset, fork_guard: ForkGuard::here() })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.fork_guard.is_here() {
            self.segment.get::<AtomicU64>(self.offset).store(0, Release);
        }
    }
}

/// A process's id together with its start time, which tells it from a later process with the same id.
fn identity(pid: u32) -> Option<u64> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let started: u64 = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    Some(started << PID_BITS | u64::from(pid))
}
