//! The owner's side of a supervisor: starting it, directing its workers, and cleaning up after it.

pub(super) mod call;
pub(super) mod child;
pub(super) mod handle;
pub(super) mod main_loop;
pub(super) mod reexec;
mod worker;

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpid};
use rustix::process::{PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

use super::deadlock::{LockWatch, share_suspects};
use super::fork::{check_single_threaded, exit, fork};
use super::inherited::release_all_except;
use super::offsets::with_own_offsets;
use super::supervisor::handle::{Handle, stop_at_exit};
use super::supervisor::main_loop::supervise;
use super::tree::Stat;
use super::{Board, Body, Call, Fork, OWNER, ProcessIndex, Role};
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::shm::{Consumer, Descriptor, ForkGuard, Segment};

pub(in crate::process) fn pidfd(pid: Pid) -> Result<OwnedFd> {
    let pid =
        rustix::process::Pid::from_raw(pid.as_raw()).ok_or("no such process").cannot("watch a process")?;
    pidfd_open(pid, PidfdFlags::empty()).cannot("watch a process (this needs Linux 5.4 or later)")
}

/// A running supervisor. Dropping it stops every worker and waits until all are gone.
pub struct Supervisor {
    board: Board,
    handle: Arc<Handle>,
    notices: Consumer<String>,
    /// Whether the process is this handle's to reap.
    is_child: bool,
    /// What a re-executed supervisor reads as it starts.
    _handover: Option<Segment>,
}

impl Supervisor {
    /// Forks a supervisor whose workers run `body`. If the program has other threads, it fails
    /// with `remedy` in the message.
    pub fn fork(board: &Board, roles: Vec<Role>, body: Body<'_>, remedy: &str) -> Result<Self> {
        check_single_threaded(remedy)?;
        // SAFETY: checked above.
        let supervisor = unsafe { Self::fork_unchecked(board, roles, body) }?;
        stop_at_exit(&supervisor.handle);
        Ok(supervisor)
    }

    /// Forks a supervisor through `interpreter` if there is one, and otherwise as `fork` does.
    pub fn fork_by(
        interpreter: Option<&dyn Fork>,
        board: &Board,
        roles: Vec<Role>,
        mut body: Body<'_>,
        remedy: &str,
    ) -> Result<Self> {
        let Some(interpreter) = interpreter else { return Self::fork(board, roles, body, remedy) };
        let body: Body<'_> = Box::new(move |process| {
            // SAFETY: each worker calls its body once, and the supervisor is forked inside `forking`.
            unsafe { interpreter.enter_worker() };
            body(process)
        });
        let (mut parts, mut forked) = (Some((roles, body)), None);
        interpreter.forking(&mut || {
            // SAFETY: `Fork` promises that the workers can run the interpreter's code.
            forked = parts.take().map(|(roles, body)| unsafe { Self::fork_unchecked(board, roles, body) });
        });
        forked.expect("`forking` calls its function once")
    }

    /// Forks a supervisor, whatever threads the program has.
    ///
    /// # Safety
    ///
    /// `body` must need no lock that another thread could be holding. The supervisor itself needs
    /// only the allocator, which the C library keeps usable across a fork, and standard output, which is held here.
    pub unsafe fn fork_unchecked(board: &Board, roles: Vec<Role>, body: Body<'_>) -> Result<Self> {
        let (owner, body) = (getpid(), with_own_offsets(body)?);
        // SAFETY: passed on to the caller.
        let pid = unsafe { fork(|| supervise(board, roles, owner, owner, body)) }?;
        Self::adopt(board, pid, None)
    }

    /// Forks a supervisor for workers that run none of the program's code. Once this returns, they
    /// and the supervisor hold none of its pipes, files and locks, apart from the descriptors in `kept`.
    /// The board may have had another supervisor before.
    ///
    /// # Safety
    ///
    /// As for `fork_unchecked`. Also, `body` must use no other descriptor that is open now, and no shared
    /// mapping that is not ringfeed's.
    pub unsafe fn fork_isolated(
        board: &Board,
        roles: Vec<Role>,
        body: Body<'_>,
        kept: &[RawFd],
    ) -> Result<Self> {
        let owner = getpid();
        for process in board.workers() {
            board.entry(process).reopen();
        }
        let life = || {
            // SAFETY: passed on to the caller.
            if let Err(error) = unsafe { release_all_except(kept) } {
                board.fail(OWNER, &error);
                return 1;
            }
            supervise(board, roles, owner, owner, body)
        };
        // SAFETY: passed on to the caller.
        let supervisor = Self::adopt(board, unsafe { fork(life) }?, None)?;
        while board.workers().any(|process| board.pid(process).is_none() && !board.has_ended(process)) {
            supervisor.has_exited(Duration::from_millis(1));
            supervisor.check()?;
        }
        Ok(supervisor)
    }

    /// Forks a supervisor on behalf of another process, `owner`, and exits when it does. The caller
    /// is then a *relay*: the owner watches it in the supervisor's place, with [`Self::relayed`].
    ///
    /// # Safety
    ///
    /// As for `fork_unchecked`.
    pub unsafe fn relay(board: &Board, roles: Vec<Role>, owner: u32, body: Body<'_>) -> Result<Infallible> {
        let (owner, relay) = (Pid::from_raw(owner as i32), getpid());
        let body = with_own_offsets(body)?;
        // SAFETY: passed on to the caller.
        let pid = unsafe { fork(|| supervise(board, roles, owner, relay, body)) }?;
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
    /// There, `body` is called to get what the workers run.
    pub fn reexec(board: &Board, roles: Vec<Role>, body: Call<Result<Body<'static>>>) -> Result<Self> {
        let (pid, handover) = reexec::start(board, roles, body)?;
        let supervisor = Self::adopt(board, pid, Some(handover))?;
        stop_at_exit(&supervisor.handle);
        Ok(supervisor)
    }

    fn adopt(board: &Board, pid: Pid, handover: Option<Segment>) -> Result<Self> {
        let descriptor = pidfd(pid).inspect_err(|_| {
            let _ = killpg(pid, Signal::SIGKILL);
            let _ = nix::sys::wait::waitpid(pid, None);
        })?;
        let handle = Handle {
            board: board.clone(),
            pidfd: Descriptor::new(descriptor),
            fork_guard: ForkGuard::here(),
        };
        Ok(Self {
            board: board.clone(),
            handle: Arc::new(handle),
            notices: board.notices().consumer(),
            is_child: true,
            _handover: handover,
        })
    }

    /// The next warning: a worker was replaced, or is stuck.
    pub fn notice(&mut self) -> Option<String> {
        let notice = self.notices.try_pop().ok().flatten()?;
        share_suspects(&self.board);
        Some(notice)
    }

    /// Fails if the run cannot go on, and continues a suspended supervisor, which replaces nobody.
    /// It makes system calls, so call it after a fruitless wait.
    pub fn check(&self) -> Result<()> {
        share_suspects(&self.board);
        self.nudge();
        let is_gone = !self.is_running();
        if let Some(error) = self.board.failure() {
            return Err(error);
        }
        if is_gone && !self.board.workers().all(|process| self.board.has_ended(process)) {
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
        self.handle.signal(rustix::process::Signal::CONT);
    }

    /// Sets the stop event of each of `processes`: the worker ends after its current item.
    pub fn stop(&self, processes: impl IntoIterator<Item = ProcessIndex>) {
        for process in processes {
            self.board.stop(process);
        }
        self.nudge();
    }

    /// Has the worker in `process` killed and replaced, without a warning, if it is ever found on `item`.
    pub fn recall(&self, process: ProcessIndex, item: u64) {
        self.board.entry(process).recall.store(item + 1, Relaxed);
        self.nudge();
    }

    /// Starts a worker that has ended or is kept in reserve. If no other is alive, it needs [`Board::keep_supervisor`].
    pub fn revive(&self, process: ProcessIndex) {
        let entry = self.board.entry(process);
        entry.reopen();
        entry.revive.store(1, Release);
        self.nudge();
    }

    /// Sets every worker's stop event.
    pub fn stop_all(&self) {
        self.handle.stop_all();
    }

    /// Waits for the supervisor to exit, for at most `patience` or until a signal arrives.
    pub fn has_exited(&self, patience: Duration) -> bool {
        self.handle.has_exited(patience)
    }

    /// Kills what a dead supervisor's workers left, and waits until those workers can write no more.
    fn kill_orphans(&self) {
        share_suspects(&self.board);
        let mut locks = LockWatch::default();
        for process in self.board.workers() {
            let entry = self.board.entry(process);
            let pid = Pid::from_raw(entry.pid.swap(0, Acquire) as i32);
            let is_worker = |stat: &Stat| stat.started == entry.started.load(Relaxed);
            let is_alive = || Stat::of(pid).is_some_and(|stat| is_worker(&stat) && !stat.is_dead());
            if pid.as_raw() == 0 || Stat::of(pid).is_some_and(|stat| !is_worker(&stat)) {
                continue;
            }
            // A live worker is busy killing helpers that left its group, so let it finish first.
            for signal in [Signal::SIGCONT, Signal::SIGKILL] {
                let _ = killpg(pid, signal);
                for _ in (0..500).take_while(|_| is_alive()) {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            if entry.activity.waiting.load(Acquire) == 0 {
                let story = format!("{} died with its supervisor", self.board.shown_role(process).name);
                locks.record_death(&self.board, process, pid, story);
                share_suspects(&self.board);
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if !self.handle.fork_guard.is_here() {
            return;
        }
        self.stop_all();
        self.handle.wait_for_exit();
        let options = if self.is_child { WaitIdOptions::empty() } else { WaitIdOptions::NOWAIT }
            | WaitIdOptions::EXITED;
        // This fails harmlessly if the program reaps its own children.
        let _ = self
            .handle
            .pidfd
            .with(|pidfd| Ok(rustix::io::retry_on_intr(|| waitid(WaitId::PidFd(pidfd.as_fd()), options))?));
        self.kill_orphans();
    }
}
