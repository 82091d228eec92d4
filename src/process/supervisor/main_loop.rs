//! The supervisor's loop. It has one thread and runs no user code, so it can always fork again
//! from clean state, and it never blocks on anything but `poll`.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid, getppid};

use super::child;
use super::worker::Worker;
use crate::error::{Attempt, Error, ErrorKind, Result};
use crate::process::board::handle::MAX_SLEEP;
use crate::process::deadlock::{Busy, Deadlock, LockWatch};
use crate::process::fork::fork;
use crate::process::restart::Cause;
use crate::process::tree::{Stat, for_each_child, kill_tree};
use crate::process::{
    Board, Body, DUMP_STACK_SIGNAL, Death, GRACE, OWNER, ProcessHandle, RestartBudget, RestartDecision, Role,
    Stage,
};
use crate::shm::{Producer, sweep};

/// By default, a worker that is this long on one item is reported, and again each time that the wait doubles.
pub(in crate::process) const STALL: Duration = Duration::from_secs(30);

/// How long a worker may take over its [`DUMP_STACK_SIGNAL`]. One that has said them dies by itself.
const DUMP_STACK_TIME: Duration = Duration::from_secs(2);

/// How long a worker that drains may outlive its owner. It ends by itself unless its disk hangs.
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

struct MainLoop<'a> {
    board: Board,
    body: Body<'a>,
    workers: Vec<Worker>,
    notices: Producer<String>,
    owner: Pid,
    /// The owner, or its relay.
    parent: Pid,
    owner_fd: OwnedFd,
    /// SIGCHLD, and the SIGCONT with which the owner asks for a look at the stop events.
    signals: SignalFd,
    paused: bool,
    locks: LockWatch,
}

/// Supervises until every worker has ended or the owner dies. The caller is the child of
/// `parent`, has one thread and has blocked all signals. Returns the exit status.
pub(in crate::process) fn supervise(
    board: &Board,
    roles: Vec<Role>,
    owner: Pid,
    parent: Pid,
    body: Body<'_>,
) -> i32 {
    child::take_name("supervisor");
    // If the owner ignored SIGCHLD, the kernel would discard the workers' exit statuses.
    child::set_handler(libc::SIGCHLD, libc::SIG_DFL);
    let outcome = MainLoop::new(board, roles, owner, parent, body).and_then(|mut main_loop| {
        let outcome = main_loop.run();
        main_loop.let_workers_drain();
        main_loop.signal_all(Signal::SIGKILL);
        // The body is the owner's value: its destructors are not ours to run.
        std::mem::forget(main_loop);
        outcome
    });
    kill_remaining_children();
    if Stat::of(owner).is_none_or(|stat| stat.is_dead()) || getppid() != parent {
        sweep();
    }
    outcome.inspect_err(|error| board.fail(OWNER, error)).map_or(1, |()| 0)
}

impl<'a> MainLoop<'a> {
    fn new(board: &Board, roles: Vec<Role>, owner: Pid, parent: Pid, body: Body<'a>) -> Result<Self> {
        let wakers = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGCONT]);
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let workers =
            roles.into_iter().zip(board.workers()).map(|(role, process)| Worker::new(role, process));
        Ok(Self {
            board: board.clone(),
            body,
            workers: workers.collect(),
            notices: board.notices().producer(),
            owner,
            parent,
            owner_fd: super::pidfd(owner)?,
            signals: SignalFd::with_flags(&wakers, flags).cannot("watch signals")?,
            paused: false,
            locks: LockWatch::default(),
        })
    }

    fn run(&mut self) -> Result<()> {
        for index in 0..self.workers.len() {
            if self.board.entry(self.workers[index].process).reserved.load(Relaxed) == 0 {
                self.spawn(index)?;
            }
        }
        let shortest = self.workers.iter().filter_map(|worker| worker.role.deadline).min();
        let tick =
            shortest.map_or(MAX_SLEEP, |deadline| (deadline / 4).clamp(Duration::from_millis(5), MAX_SLEEP));
        let mut last_look = Instant::now();
        // The parent check covers an owner that died before its pidfd was opened.
        while self.is_needed() && getppid() == self.parent {
            let mut sources =
                [&self.owner_fd.as_fd(), &self.signals.as_fd()].map(|fd| PollFd::new(*fd, PollFlags::POLLIN));
            let _ = poll(&mut sources, PollTimeout::try_from(tick).unwrap_or(PollTimeout::ZERO));
            if sources[0].any() == Some(true) {
                break;
            }
            self.reap_dead_children()?;
            for index in 0..self.workers.len() {
                if self.board.entry(self.workers[index].process).revive.swap(0, Acquire) != 0 {
                    self.spawn(index)?;
                }
            }
            // A longer gap means that this process was itself suspended, frozen or starved.
            let elapsed = std::mem::replace(&mut last_look, Instant::now()).elapsed().min(2 * tick);
            self.follow_owner();
            if !self.paused {
                for worker in &mut self.workers {
                    worker.follow_beat(&self.board, elapsed);
                }
                self.end_deadlock(elapsed);
                for index in 0..self.workers.len() {
                    self.inspect(index, elapsed);
                }
            }
        }
        Ok(())
    }

    /// Kills the other workers, and waits until those that drain have finished. One that dies is replaced.
    fn let_workers_drain(&mut self) {
        let board = self.board.clone();
        let drains = |worker: &Worker| board.entry(worker.process).drains.load(Relaxed) != 0;
        for worker in &self.workers {
            let Some(pid) = worker.pid else { continue };
            if drains(worker) {
                board.entry(worker.process).abandon();
                let _ = killpg(pid, Signal::SIGCONT);
            } else {
                board.stop(worker.process);
                let _ = killpg(pid, Signal::SIGKILL);
            }
        }
        self.paused = false;
        let started = Instant::now();
        while self.workers.iter().any(|worker| drains(worker) && worker.pid.is_some())
            && started.elapsed() < DRAIN_LIMIT
        {
            let _ = poll(
                &mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)],
                MAX_SLEEP.as_millis() as u16,
            );
            if self.reap_dead_children().is_err() {
                return;
            }
        }
    }

    fn reap_dead_children(&mut self) -> Result<()> {
        while let Ok(Some(_)) = self.signals.read_signal() {}
        while let Some((pid, cause)) = peek_dead_child() {
            self.reap(pid, cause)?;
        }
        Ok(())
    }

    fn is_needed(&self) -> bool {
        self.board.keeps_supervisor() || self.workers.iter().any(|worker| worker.pid.is_some())
    }

    fn spawn(&mut self, index: usize) -> Result<()> {
        let Self { board, body, workers, owner_fd, signals, .. } = self;
        let worker = &mut workers[index];
        let entry = board.entry(worker.process);
        entry.activity.item.store(0, Relaxed);
        entry.activity.waiting.store(0, Relaxed);
        entry.deadline.store(0, Relaxed);
        entry.locks.clear();
        entry.role.write(&worker.role);
        entry.stage_times.enter(Stage::Own);
        entry.panic.clear();
        let supervisor = getpid();
        let life = || {
            for fd in [owner_fd.as_raw_fd(), signals.as_raw_fd()] {
                // SAFETY: the child never returns to the values that own these.
                unsafe { libc::close(fd) };
            }
            child::run(&worker.role, &ProcessHandle::new(board, worker.process), supervisor, body)
        };
        // SAFETY: the supervisor has one thread.
        let pid = unsafe { fork(life) }?;
        entry.started.store(Stat::of(pid).map_or(0, |stat| stat.started), Relaxed);
        entry.pid.store(pid.as_raw() as u32, Release);
        (worker.pid, worker.quiet, worker.warnings) = (Some(pid), Duration::ZERO, 0);
        (worker.stopping, worker.kill_reason) = (None, None);
        if self.paused {
            let _ = killpg(pid, Signal::SIGSTOP);
        }
        Ok(())
    }

    /// Reaps a dead child and, if it was a worker, replaces it or marks it as ended.
    fn reap(&mut self, pid: Pid, cause: Cause) -> Result<()> {
        let Some(index) = self.workers.iter().position(|worker| worker.pid == Some(pid)) else {
            reap_child(pid);
            return Ok(());
        };
        // The zombie keeps the group's id from being reused until after this.
        let _ = killpg(pid, Signal::SIGKILL);
        let process = self.workers[index].process;
        self.board.entry(process).pid.store(0, Release);
        self.workers[index].pid = None;
        reap_child(pid);

        if self.should_replace(index, pid, cause) {
            self.spawn(index)?;
            // Live workers adopt their own orphans, so any stranger here was the dead one's helper.
            let is_stranger = |pid| self.workers.iter().all(|worker| worker.pid != Some(pid));
            for_each_child(getpid(), &mut |pid| {
                if is_stranger(pid) {
                    kill_tree(pid);
                }
            });
        } else {
            self.board.entry(process).ended.store(1, Release);
            self.board.ring(OWNER);
        }
        Ok(())
    }

    fn should_replace(&mut self, index: usize, pid: Pid, cause: Cause) -> bool {
        let worker = &mut self.workers[index];
        let entry = self.board.entry(worker.process);
        if entry.failure.read::<Error>().is_some() {
            // It may have been killed between leaving the note and raising the alarm.
            self.board.raise(worker.process);
            return false;
        }
        if entry.finished.load(Acquire) != 0 {
            return false;
        }
        let cause = worker.kill_reason.take().or(entry.panic.read().map(Cause::Panic)).unwrap_or(cause);
        let death = Death { cause, item: entry.activity.item.load(Relaxed).checked_sub(1) };
        let (name, place) = (worker.name(&self.board), worker.role.place(death.item));
        let story = RestartDecision::Retry.explain(&name, &death, &place);
        self.locks.record_death(&self.board, worker.process, pid, story);
        if entry.stop.load(Acquire) != 0 && entry.abandoned.load(Relaxed) == 0 {
            return false;
        }
        let progress = entry.activity.progress.load(Relaxed);
        if std::mem::replace(&mut worker.progress, progress) != progress {
            worker.budget = RestartBudget::default();
        }
        let decision = worker.budget.add(&death);
        let story = decision.explain(&name, &death, &place);
        if decision != RestartDecision::Retry {
            self.board.fail(worker.process, &Error::new(ErrorKind::Process, story));
            return false;
        }
        entry.death.write(&death);
        if death.cause != Cause::Recalled {
            self.board.count_restart(worker.process);
            self.notify(format!("{story} and was replaced"));
        }
        true
    }

    /// Fails the run, and kills the workers concerned, if they wait for a lock that a dead one has taken.
    fn end_deadlock(&mut self, elapsed: Duration) {
        let busy = self.workers.iter().filter(|worker| !worker.is_waiting).filter_map(|worker| {
            let is_overdue = worker.missed_deadline(&self.board).is_some();
            Some(Busy { process: worker.process, pid: worker.pid?, quiet: worker.quiet, is_overdue })
        });
        let busy: Vec<_> = busy.collect();
        let Some(Deadlock { processes, error }) = self.locks.look(&self.board, &busy, elapsed) else {
            return;
        };
        for worker in busy.iter().filter(|worker| processes.contains(&worker.process)) {
            self.board.fail(worker.process, &error);
            let _ = kill(worker.pid, Signal::SIGKILL);
        }
    }

    /// Enforces a worker's grace period and deadline, and reports a stall.
    fn inspect(&mut self, index: usize, elapsed: Duration) {
        let worker = &mut self.workers[index];
        let Some(pid) = worker.pid else { return };
        let entry = self.board.entry(worker.process);
        let item = entry.activity.item.load(Relaxed);

        let mut notice = None;
        if let Some(kill_reason) = &worker.kill_reason {
            if matches!(kill_reason, Cause::Suspended) || worker.time_stopping(elapsed) > DUMP_STACK_TIME {
                let _ = kill(pid, Signal::SIGKILL);
            }
        } else if item != 0 && item == entry.recall.load(Relaxed) {
            worker.kill_reason = Some(Cause::Recalled);
            let _ = kill(pid, Signal::SIGKILL);
        } else if entry.stop.load(Acquire) != 0 {
            let is_late = worker.time_stopping(elapsed) > GRACE;
            let _ = killpg(pid, if is_late { Signal::SIGKILL } else { Signal::SIGCONT });
        } else if let Some(deadline) = worker.missed_deadline(&self.board) {
            let is_suspended = crate::process::is_suspended(pid);
            worker.kill_reason =
                Some(if is_suspended { Cause::Suspended } else { Cause::Deadline(deadline) });
            // It goes to the main thread, whose stack is the one that is wanted.
            // SAFETY: only sends a signal, which nix has no name for.
            unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), pid.as_raw(), DUMP_STACK_SIGNAL) };
        } else if worker.quiet > self.board.stall() * (1 << worker.warnings) {
            let seconds = worker.quiet.as_secs();
            notice = Some(format!(
                "{} (process {pid}) has been stuck{} for {seconds} s",
                worker.name(&self.board),
                worker.role.place(item.checked_sub(1))
            ));
            worker.warnings += 1;
        }
        if let Some(notice) = notice {
            self.notify(notice);
        }
    }

    /// Ctrl+Z reaches only the owner's group, so the workers are suspended and continued with it.
    fn follow_owner(&mut self) {
        let paused = crate::process::is_suspended(self.owner);
        if std::mem::replace(&mut self.paused, paused) != paused {
            self.signal_all(if paused { Signal::SIGSTOP } else { Signal::SIGCONT });
        }
    }

    fn signal_all(&self, signal: Signal) {
        for pid in self.workers.iter().filter_map(|worker| worker.pid) {
            let _ = killpg(pid, signal);
        }
    }

    /// An owner that is not listening loses notices, never time.
    fn notify(&mut self, notice: String) {
        let _ = self.notices.try_push(&notice);
        self.board.ring(OWNER);
    }
}

/// A child that has died, left unreaped. nix's `waitid` fails on real-time signals.
fn peek_dead_child() -> Option<(Pid, Cause)> {
    // SAFETY: a zeroed `siginfo_t` is valid, and `waitid` fills in the fields that are read.
    let (pid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        (info.si_pid(), info.si_code, info.si_status())
    };
    let cause = if code == libc::CLD_EXITED { Cause::Exit(status) } else { Cause::Signal(status) };
    (pid != 0).then_some((Pid::from_raw(pid), cause))
}

fn reap_child(pid: Pid) {
    let _ = nix::sys::wait::waitpid(pid, None);
}

/// Each death hands the next generation to this subreaper, so this ends with no descendant left.
fn kill_remaining_children() {
    use rustix::process::{WaitOptions, wait};
    while let Ok(reaped) = wait(WaitOptions::NOHANG) {
        if reaped.is_none() {
            for_each_child(getpid(), &mut |pid| {
                let _ = kill(pid, Signal::SIGKILL);
            });
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
