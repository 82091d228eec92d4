//! The owner's handle on its supervisor.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpid};
use rustix::process::{PidfdFlags, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid};
use serde::Serialize;

use super::fork::{check_single_threaded, exit, fork};
use super::oversee::oversee;
use super::tree::Stat;
use super::{Board, Body, Entry, Fork, GRACE, Role, launch};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::shm::{Consumer, Descriptor, Lineage, Segment};

/// Owner's waits are sums of these, so that time spent suspended counts for at most one.
const SLICE: Duration = Duration::from_millis(50);

pub(super) fn pidfd(pid: Pid) -> Result<OwnedFd> {
    let pid =
        rustix::process::Pid::from_raw(pid.as_raw()).ok_or("no such process").cannot("watch a process")?;
    pidfd_open(pid, PidfdFlags::empty()).cannot("watch a process (this needs Linux 5.4 or later)")
}

/// A running supervisor. Dropping it stops every worker and waits until all are gone.
pub struct Supervisor {
    board: Board,
    process: Descriptor,
    notices: Consumer<String>,
    lineage: Lineage,
    /// Whether `process` is this handle's to reap.
    is_child: bool,
    /// What a launched supervisor reads as it starts.
    _plan: Option<Segment>,
}

impl Supervisor {
    /// Forks a supervisor whose workers run `body`. If the program has other threads, it fails
    /// with `remedy` in the message.
    pub fn fork(board: &Board, roles: Vec<Role>, body: Body<'_>, remedy: &str) -> Result<Self> {
        check_single_threaded(remedy)?;
        // SAFETY: checked above.
        unsafe { Self::fork_unchecked(board, roles, body) }
    }

    /// Like `fork`, unless there is an `interpreter` to do it.
    pub fn fork_by(
        interpreter: Option<&dyn Fork>,
        board: &Board,
        roles: Vec<Role>,
        body: Body<'_>,
        remedy: &str,
    ) -> Result<Self> {
        match interpreter {
            Some(interpreter) => interpreter.fork(board, roles, body),
            None => Self::fork(board, roles, body, remedy),
        }
    }

    /// Like `fork`, whatever threads the program has.
    ///
    /// # Safety
    ///
    /// `body` must need no lock that another thread could be holding. The supervisor itself needs
    /// only the allocator, which the C library keeps usable across a fork.
    pub unsafe fn fork_unchecked(board: &Board, roles: Vec<Role>, body: Body<'_>) -> Result<Self> {
        let owner = getpid();
        // SAFETY: passed on to the caller.
        let pid = unsafe { fork(|| oversee(board, roles, owner, owner, body)) }?;
        Self::adopt(board, pid, None)
    }

    /// Forks a supervisor on behalf of another process, `owner`, and exits when it does. The caller
    /// is then a *relay*: the owner watches it in the supervisor's place, with [`Self::relayed`].
    ///
    /// # Safety
    ///
    /// As for `fork_unchecked`.
    pub unsafe fn relay(board: &Board, roles: Vec<Role>, owner: u32, body: Body<'_>) -> Result<Infallible> {
        let (owner, relay) = (Pid::from_raw(owner as i32), getpid());
        // SAFETY: passed on to the caller.
        let pid = unsafe { fork(|| oversee(board, roles, owner, relay, body)) }?;
        let _ = nix::sys::prctl::set_name(c"rf:relay");
        while nix::sys::wait::waitpid(pid, None) == Err(nix::Error::EINTR) {}
        exit(0)
    }

    /// The handle on a supervisor that process `relay` forks. Whoever started the relay reaps it.
    pub fn relayed(board: &Board, relay: u32) -> Result<Self> {
        let mut supervisor = Self::adopt(board, Pid::from_raw(relay as i32), None)?;
        supervisor.is_child = false;
        Ok(supervisor)
    }

    /// Starts the supervisor from a fresh copy of this program, which is safe with any threads.
    /// There, `entry` turns `argument` into the workers' body.
    pub fn launch(board: &Board, roles: Vec<Role>, entry: Entry, argument: &impl Serialize) -> Result<Self> {
        let (pid, plan) = launch::launch(board, roles, entry, argument)?;
        Self::adopt(board, pid, Some(plan))
    }

    fn adopt(board: &Board, pid: Pid, plan: Option<Segment>) -> Result<Self> {
        let process = pidfd(pid).inspect_err(|_| {
            let _ = killpg(pid, Signal::SIGKILL);
            let _ = nix::sys::wait::waitpid(pid, None);
        })?;
        Ok(Self {
            board: board.clone(),
            process: Descriptor::new(process),
            notices: board.notices().consumer(),
            lineage: Lineage::here(),
            is_child: true,
            _plan: plan,
        })
    }

    /// The next warning: a worker was replaced, or is stuck.
    pub fn notice(&mut self) -> Option<String> {
        self.notices.try_pop().ok().flatten()
    }

    /// Fails if the run cannot go on, and continues a suspended supervisor, which replaces nobody.
    /// It makes system calls, so call it after a fruitless wait.
    pub fn check(&self) -> Result<()> {
        self.nudge();
        let is_gone = !self.is_running();
        if let Some(error) = self.board.failure() {
            return Err(error);
        }
        if is_gone && !self.board.workers().all(|seat| self.board.has_ended(seat)) {
            self.kill_orphans();
            return Err(Error::new(ErrorKind::Process, "the supervisor was killed, and its workers with it"));
        }
        Ok(())
    }

    /// Whether the supervisor's process is still there.
    pub fn is_running(&self) -> bool {
        !self.has_exited(Duration::ZERO)
    }

    /// Continues a supervisor that somebody has suspended, and makes it look at the stop events.
    pub fn nudge(&self) {
        self.signal(rustix::process::Signal::CONT);
    }

    /// Sets the stop event of each of `seats`: the worker ends after its current item.
    pub fn stop(&self, seats: impl IntoIterator<Item = usize>) {
        seats.into_iter().for_each(|seat| self.board.stop(seat));
        self.nudge();
    }

    /// Has the worker in `seat` killed and replaced, without a warning, if it is ever found on `item`.
    pub fn recall(&self, seat: usize, item: u64) {
        self.board.entry(seat).recall.store(item + 1, Relaxed);
        self.nudge();
    }

    /// Fills a seat that has ended again. It needs [`Board::keep_supervisor`].
    pub fn revive(&self, seat: usize) {
        let entry = self.board.entry(seat);
        entry.death.clear();
        [&entry.stop, &entry.finished, &entry.ended].into_iter().for_each(|word| word.store(0, Relaxed));
        entry.revive.store(1, Release);
        self.nudge();
    }

    /// Sets every worker's stop event.
    pub fn stop_all(&self) {
        self.board.keep_supervisor(false);
        self.stop(self.board.workers());
    }

    fn signal(&self, signal: rustix::process::Signal) {
        let _ = self.process.with(|process| Ok(pidfd_send_signal(process, signal)?));
    }

    /// Waits for the supervisor to exit, for at most `patience` or until a signal arrives.
    pub fn has_exited(&self, patience: Duration) -> bool {
        let timeout = patience.as_millis() as u16;
        let polled = self.process.with(|process| {
            Ok(poll(&mut [PollFd::new(process.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1))
        });
        polled.unwrap_or(true)
    }

    /// Kills what a dead supervisor's workers left, and waits until those workers can write no more.
    fn kill_orphans(&self) {
        for seat in self.board.workers() {
            let entry = self.board.entry(seat);
            let pid = Pid::from_raw(entry.pid.swap(0, Acquire) as i32);
            let is_worker = |stat: &Stat| stat.started == entry.started.load(Relaxed);
            let is_alive = || Stat::of(pid).is_some_and(|stat| is_worker(&stat) && !stat.is_dead());
            if pid.as_raw() == 0 || Stat::of(pid).is_some_and(|stat| !is_worker(&stat)) {
                continue;
            }
            // A live worker is busy killing helpers that left its group, so let it finish first.
            for signal in [Signal::SIGCONT, Signal::SIGKILL] {
                let _ = killpg(pid, signal);
                (0..500)
                    .take_while(|_| is_alive())
                    .for_each(|_| std::thread::sleep(Duration::from_millis(1)));
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if !self.lineage.is_here() {
            return;
        }
        self.stop_all();
        let slices = (GRACE + Duration::from_secs(2)).div_duration_f32(SLICE) as u32;
        if !(0..slices).any(|_| self.has_exited(SLICE)) {
            self.signal(rustix::process::Signal::KILL);
        }
        let options = if self.is_child { WaitIdOptions::empty() } else { WaitIdOptions::NOWAIT }
            | WaitIdOptions::EXITED;
        // This fails harmlessly if the program reaps its own children.
        let _ = self.process.with(|process| {
            Ok(rustix::io::retry_on_intr(|| waitid(WaitId::PidFd(process.as_fd()), options))?)
        });
        self.kill_orphans();
    }
}
