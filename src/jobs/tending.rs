//! The loop of the thread that looks after a job pool.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::scheduler::{CHECK, TICK};
use super::{JobResult, PoolStatus, RetryPolicy, Scheduler};
use crate::dispatch::WorkerGroup;
use crate::error::{Error, ErrorKind, Result, lock};
use crate::process::{Board, OWNER, ProcessHandle};

/// A [`Scheduler`] that any thread can use, while one thread [tends](Self::tend) it.
pub struct SharedScheduler {
    /// The scheduler or, once it is closed, its last status.
    scheduler: Mutex<Result<Scheduler, PoolStatus>>,
    /// Whether somebody has called `wake` since the last turn began.
    has_news: AtomicBool,
    board: Board,
}

impl SharedScheduler {
    /// Takes over a group that was made from [`GroupSpec::jobs`](crate::dispatch::GroupSpec::jobs). A job whose
    /// worker dies gets so many `retries`, and `backups` says whether stragglers are started again.
    pub fn new(group: WorkerGroup, retries: u32, backups: bool) -> Self {
        let policy = RetryPolicy { retries, backups };
        let board = group.board().unnamed();
        Self { scheduler: Mutex::new(Ok(Scheduler::new(group, policy))), has_news: false.into(), board }
    }

    /// Runs `action` on the scheduler. Fails once that is closed.
    pub fn with<T>(&self, action: impl FnOnce(&mut Scheduler) -> T) -> Result<T> {
        match &mut *lock(&self.scheduler) {
            Ok(scheduler) => Ok(action(scheduler)),
            Err(_) => Err(Error::new(ErrorKind::Process, "the pool has been closed")),
        }
    }

    /// The workers' board.
    pub(crate) fn board(&self) -> &Board {
        &self.board
    }

    /// The pool's status. The caller has the queue, and so knows how many jobs were `submitted` and are `done`.
    pub fn status(&self, submitted: u64, done: u64) -> PoolStatus {
        let status = lock(&self.scheduler).as_ref().map_or_else(Clone::clone, Scheduler::status);
        PoolStatus { submitted, done, ..status }
    }

    /// Makes the tending thread take another turn. Call it after leaving that thread something to do.
    pub fn wake(&self) {
        self.has_news.store(true, SeqCst);
        self.board.ring_owner();
    }

    /// Looks after the jobs until `turn` returns false, or fails once the workers are lost.
    ///
    /// `turn` gets the jobs that have ended and the warnings, and submits more jobs. Between two turns, `idle`
    /// must call the function that it is given, which sleeps.
    pub fn tend(
        &self,
        mut turn: impl FnMut(Vec<(u64, JobResult)>, Vec<String>) -> bool,
        idle: impl Fn(&mut (dyn FnMut() + Send)),
    ) -> Result<()> {
        let (queues, mut process) =
            (self.with(|scheduler| scheduler.queues())?, ProcessHandle::new(&self.board, OWNER));
        loop {
            self.has_news.store(false, SeqCst);
            let (mut ended, mut warnings) = (Vec::new(), Vec::new());
            let outcome = self.with(|scheduler| scheduler.advance(&mut ended, &mut warnings))?;
            if !turn(ended, warnings) || outcome.is_err() {
                return outcome;
            }
            let limit = if self.with(|scheduler| scheduler.is_empty())? { CHECK } else { TICK };
            let (process, queues) = (&mut process, &queues);
            idle(&mut move || {
                process.wait_at_most(limit, || self.has_news.load(SeqCst) || queues.has_unread_reports());
            });
        }
    }

    /// Closes the scheduler, and returns a function that ends its workers and waits for them. A process that is
    /// on a job is killed, and a thread finishes its job.
    pub fn close(&self) -> impl FnOnce() + Send + use<> {
        let mut guard = lock(&self.scheduler);
        let last = guard.as_ref().map_or_else(Clone::clone, Scheduler::status);
        let closed = std::mem::replace(&mut *guard, Err(PoolStatus { in_flight: 0, ..last }));
        move || {
            if let Ok(scheduler) = closed {
                scheduler.stop();
            }
        }
    }
}
