//! Keeps lock-step workers on different cores.
//!
//! Woken together, two can land on one core and stay there while another idles. Pinning would prevent
//! that, but their threads and helpers would inherit it. So a worker that has strayed only moves back.

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// One worker's core.
pub struct Affinity {
    core: usize,
    allowed: CpuSet,
}

impl Affinity {
    /// The core of `worker`, if the workers are as many as the cores. Spare cores may be other programs'.
    pub fn of(worker: usize, workers: usize) -> Option<Self> {
        let allowed = sched_getaffinity(None).ok().filter(|allowed| allowed.count() as usize == workers)?;
        let core = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(worker)?;
        Some(Self { core, allowed })
    }

    /// Whether the calling thread is on this core.
    pub fn is_here(&self) -> bool {
        sched_getcpu() == self.core
    }

    /// Moves the calling thread to its core, unless its affinity has been changed.
    pub fn go(&self) {
        if !self.is_here() && sched_getaffinity(None).is_ok_and(|now| now == self.allowed) {
            let mut only = CpuSet::new();
            only.set(self.core);
            let _ = sched_setaffinity(None, &only).and_then(|()| sched_setaffinity(None, &self.allowed));
        }
    }
}
