//! Slots whose pages a device's driver has locked, so that the device can read them without a copy.
//!
//! The driver remembers the physical pages behind an address. So a lock must end before any of those pages is
//! freed or replaced, and before the address is unmapped.

use super::ForkGuard;

/// A driver that locks pages.
pub trait PageLocker: Sync {
    /// Locks `len` bytes from the address `start` on. Returns whether it could.
    fn lock(&self, start: usize, len: usize) -> bool;

    /// Waits for the transfers that are under way, and ends the lock at `start`.
    fn unlock(&self, start: usize);
}

/// Pages that stay locked until this is dropped.
pub(super) struct PageLock {
    locker: &'static dyn PageLocker,
    start: usize,
    pub len: usize,
    /// A forked child has no use of the driver.
    fork_guard: ForkGuard,
}

impl PageLock {
    pub fn new(locker: &'static dyn PageLocker, start: usize, len: usize) -> Option<Self> {
        locker.lock(start, len).then(|| Self { locker, start, len, fork_guard: ForkGuard::here() })
    }
}

impl Drop for PageLock {
    fn drop(&mut self) {
        if self.fork_guard.is_here() {
            self.locker.unlock(self.start);
        }
    }
}
