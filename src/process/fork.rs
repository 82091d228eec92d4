//! The only calls to `fork`.

use std::io::Write;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{ForkResult, Pid, getpid, setpgid};

use super::tree::Stat;
use crate::error::{Attempt, Error, ErrorKind, Result, catch_panic};

/// Fails unless the caller is the process's only thread.
pub fn check_single_threaded(remedy: &str) -> Result<()> {
    let mut threads = 0;
    // A thread that has just been joined can stay in the count for a moment.
    for _ in 0..20 {
        threads = Stat::of(getpid()).ok_or("it is not mounted").cannot("read /proc")?.threads;
        if threads == 1 {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(Error::new(
        ErrorKind::Process,
        format_args!("cannot fork safely while {threads} threads run; {remedy}"),
    ))
}

/// Runs `child` in a new process that leads its own group, with all signals blocked, so that
/// none of the parent's handlers runs there. It exits with `child`'s status and runs no
/// destructor of the parent's.
///
/// # Safety
///
/// The caller must be the only thread: another could hold a lock that the child then needs.
pub(super) unsafe fn fork(child: impl FnOnce() -> i32) -> Result<Pid> {
    // The child flushes as it exits. It must neither print this text again, nor find another thread's lock.
    let mut stdout = std::io::stdout().lock();
    let _ = stdout.flush();
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).cannot("block signals")?;
    // SAFETY: passed on to the caller.
    let forked = match unsafe { nix::unistd::fork() } {
        Ok(ForkResult::Child) => {
            drop(stdout);
            let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
            exit(catch_panic(child).unwrap_or(101))
        }
        Ok(ForkResult::Parent { child }) => {
            // Both sides set the group, so that it exists whichever runs first.
            let _ = setpgid(child, child);
            Ok(child)
        }
        Err(cause) => Err(Error::new(ErrorKind::Process, format_args!("cannot fork: {cause}"))),
    };
    mask.thread_set_mask().cannot("unblock signals")?;
    forked
}

pub(super) fn exit(status: i32) -> ! {
    let _ = std::io::stdout().flush();
    // SAFETY: ends the process. Exit handlers belong to the program that it was copied from.
    unsafe { libc::_exit(status) }
}

/// An unsupervised child, for a benchmark's baseline. It dies with this value or this process.
#[cfg(feature = "cli")]
pub struct Helper(Pid);

#[cfg(feature = "cli")]
impl Helper {
    /// Forks and runs `work` in the child.
    pub fn start(work: impl FnOnce()) -> Result<Self> {
        check_single_threaded("start helpers first")?;
        let parent = getpid();
        let child = || {
            let _ = nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL);
            if nix::unistd::getppid() == parent {
                work();
            }
            0
        };
        // SAFETY: checked above.
        unsafe { fork(child) }.map(Self)
    }
}

#[cfg(feature = "cli")]
impl Drop for Helper {
    fn drop(&mut self) {
        let _ = nix::sys::signal::kill(self.0, nix::sys::signal::Signal::SIGKILL);
        let _ = nix::sys::wait::waitpid(self.0, None);
    }
}
