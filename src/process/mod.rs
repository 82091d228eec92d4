//! The supervisor and the processes under it.
//!
//! # Who ends whom
//!
//! The *owner* is the user's program. Its child, the supervisor, forks every worker. Each of the
//! three leads its own process group, so one signal to a group never takes out two levels.
//!
//! - A worker dies: the supervisor kills its group and any other helpers, then forks a new one.
//! - The owner dies: the supervisor sees its pidfd, kills every descendant and exits.
//! - The supervisor dies: the kernel signals each worker, which kills its helpers and itself. The
//!   owner sees the supervisor's pidfd at its next wait, and kills whatever is left.
//! - In both of those cases a worker that *drains*, as a program's logger does, is first told to stop
//!   and left to write what it was sent.
//! - A normal stop: the owner sets a worker's stop event, or sends it a poison pill. A worker
//!   that is still there [`GRACE`] after its stop event is killed. The supervisor exits after
//!   the last worker.
#![allow(unsafe_code)]

mod affinity;
mod board;
mod cores;
mod deadlock;
mod election;
mod fork;
mod inherited;
mod locks;
mod offsets;
mod remedy;
mod restart;
mod signals;
mod supervisor;
mod tree;

use std::time::Duration;

pub use affinity::Affinity;
pub use board::handle::{Heartbeat, ProcessHandle, beat};
pub use board::monitor::{Attachment, BoardKind, Gauge};
pub(crate) use board::monitor::{ProcessInfo, is_alive};
pub use board::role::{Role, RoleKind};
pub use board::stage_times::{Stage, StageTimes};
pub use board::{Board, OWNER, ProcessIndex, TAG, UNNAMED};
pub use cores::{LocalRanks, cores};
pub use election::Election;
#[cfg(feature = "cli")]
pub use fork::Helper;
pub use fork::check_single_threaded;
pub use inherited::with_new_sockets;
pub use locks::LockId;
pub use offsets::FileOffset;
pub use remedy::Remedy;
pub use restart::{Cause, Death, RestartBudget, RestartDecision};
pub use signals::Signals;
pub use supervisor::Supervisor;
pub use supervisor::call::Call;

/// Whether the process `pid` is suspended.
pub fn is_suspended(pid: nix::unistd::Pid) -> bool {
    tree::Stat::of(pid).is_some_and(|stat| stat.is_suspended())
}

/// How long a worker may take to finish its item after its stop event.
const GRACE: Duration = Duration::from_secs(5);

/// The signal that is sent to a worker that has passed its deadline, a moment before SIGKILL. A worker that can say
/// where it is stuck handles it; any other dies of it. It is a real-time signal, so it dumps no core.
pub const DUMP_STACK_SIGNAL: i32 = 60;

/// What every worker of a supervisor runs. The handle says which worker it is.
pub type Body<'a> = Box<dyn FnMut(&ProcessHandle) -> crate::error::Result<()> + 'a>;

/// Nanoseconds on a clock that all processes share.
#[inline]
pub fn clock() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Makes the allocator keep what is freed. A process that passes large buffers on would otherwise spend
/// half of its time on fresh pages.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: only sets two thresholds.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

/// An interpreter in the program, which lets it fork workers whatever threads it has.
///
/// # Safety
///
/// A worker that was forked inside `forking`, and has called `enter_worker`, must be able to run the interpreter's code.
pub unsafe trait Fork {
    /// Prepares the interpreter for a fork, and calls `fork`.
    fn forking(&self, fork: &mut dyn FnMut());

    /// Makes the interpreter usable in a worker.
    ///
    /// # Safety
    ///
    /// This method must be called once, first thing, in a worker of a supervisor that was forked inside `forking`.
    unsafe fn enter_worker(&self);
}
