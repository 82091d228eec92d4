//! [`WorkerGroup`]: the one place that joins a board, queues, a dispatcher and a supervisor.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Dispatcher, QueuesAddress, Taken, Work, WorkerHandle, WorkerQueues};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{Board, BoardKind, Body, Call, OWNER, ProcessHandle, Role, RoleKind, Supervisor};
use crate::shm::{Address, ForkGuard, decode, encode};

/// What each worker of a group runs.
pub type WorkerBody<'a> = Box<dyn FnMut(WorkerHandle) -> Result<()> + 'a>;

/// The size of a group, and what its workers are for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupSpec {
    /// The role of every worker, before it gets its number.
    role: Role,
    pub(super) workers: usize,
    /// The most jobs that may be submitted and not yet taken.
    pub(super) window: usize,
    /// What `window` may be raised to, if that is more.
    pub(super) largest_window: usize,
    /// How many of the workers, counted from the last, are started only when they are asked for.
    reserve: usize,
    /// The bytes that every job is known to need.
    pub(crate) slot_size: usize,
    /// Whether observers can find the group's board.
    is_listed: bool,
}

impl GroupSpec {
    /// The most workers in one group.
    pub const MAX_WORKERS: usize = 4096;

    /// Workers that build batches, at most `window` ahead in all. Messages call their items `noun`.
    pub fn prefetchers(workers: usize, window: usize, noun: &str) -> Self {
        Self::new(RoleKind::Prefetcher, noun, workers, window)
    }

    /// Workers that step environments, with one job each at a time.
    pub fn environments(workers: usize) -> Self {
        Self::new(RoleKind::Environment, "environment", workers, workers)
    }

    /// Lets each worker have this many jobs at a time.
    pub fn deep(self, depth: usize) -> Self {
        Self { window: self.workers.saturating_mul(depth).max(1), ..self }
    }

    pub(crate) fn new(kind: RoleKind, noun: &str, workers: usize, window: usize) -> Self {
        Self {
            role: Role::new(kind, noun, None),
            workers,
            window: window.max(1),
            largest_window: 0,
            reserve: 0,
            slot_size: 0,
            is_listed: true,
        }
    }

    /// Leaves room to grow to this many workers, and to this window.
    pub fn growing_to(self, workers: usize, window: usize) -> Self {
        let reserve = workers.saturating_sub(self.workers);
        Self { workers: self.workers + reserve, reserve, largest_window: window, ..self }
    }

    /// Keeps all but the first `workers` in reserve.
    pub fn starting_with(self, workers: usize) -> Self {
        Self { reserve: self.workers.saturating_sub(workers), ..self }
    }

    /// Sets whether observers can find the board. Its name in `/dev/shm` stays behind if all processes are killed.
    pub fn listed(self, is_listed: bool) -> Self {
        Self { is_listed, ..self }
    }

    /// Sets how long a worker may spend on one item before it is killed and replaced.
    pub fn deadline(mut self, deadline: Option<Duration>) -> Self {
        self.role.deadline = deadline;
        self
    }

    /// Makes every slot start with this many bytes.
    pub(crate) fn slot_size(self, slot_size: usize) -> Self {
        Self { slot_size, ..self }
    }

    /// The workers' roles, in order.
    pub(crate) fn roles(&self) -> Vec<Role> {
        self.role.numbered(self.workers)
    }

    /// Refuses a group that is past the limits.
    pub(crate) fn check(&self) -> Result<()> {
        if self.workers > Self::MAX_WORKERS {
            return Err(Error::invalid(format_args!("there can be at most {} workers", Self::MAX_WORKERS)));
        }
        if self.role.deadline == Some(Duration::ZERO) {
            return Err(Error::invalid("the deadline must be above zero"));
        }
        Ok(())
    }
}

/// Workers, and the jobs that they have been given. No method blocks for longer than one short sleep.
///
/// Make a group with [`new`](Self::new), and then start its workers in one of several ways. A learner, whose
/// workers were started by the run's owner, makes its group with [`join`](Self::join).
/// Dropping a group ends the workers that it started, and waits for them.
pub struct WorkerGroup {
    /// Dropped first, so that no worker finds its slot gone.
    supervisor: Option<Supervisor>,
    pub(crate) dispatcher: Dispatcher,
    spec: GroupSpec,
    fork_guard: ForkGuard,
}

/// What a relay needs to start a group's supervisor.
#[derive(Serialize, Deserialize)]
struct RelayOrder {
    board: Address,
    queues: QueuesAddress,
    roles: Vec<Role>,
    owner: u32,
}

fn on_board<'a>(queues: WorkerQueues, mut body: WorkerBody<'a>) -> Body<'a> {
    Box::new(move |process| body(WorkerHandle::new(process.board(), &queues, process.index())))
}

impl WorkerGroup {
    /// A group with a board of its own, whose workers have not been started.
    pub fn new(spec: GroupSpec) -> Result<Self> {
        let queues = WorkerQueues::create(&spec, OWNER + 1, OWNER)?;
        let started = spec.workers - spec.reserve;
        let create = if spec.is_listed { Board::create } else { Board::unlisted };
        let board = create(spec.workers, started + 1)?;
        queues.processes().skip(started).for_each(|process| board.keep_in_reserve(process));
        let mut group = Self::join(spec, &queues, &ProcessHandle::new(&board, OWNER));
        group.dispatcher.loads.use_first(started);
        Ok(group)
    }

    /// Makes `process` the consumer of `queues`, which were made for `spec`. The jobs of any consumer before it are void.
    pub(crate) fn join(spec: GroupSpec, queues: &WorkerQueues, process: &ProcessHandle) -> Self {
        let process = ProcessHandle::new(process.board(), process.index());
        let dispatcher = Dispatcher::new(queues, process, spec.window, spec.slot_size);
        Self { supervisor: None, dispatcher, spec, fork_guard: ForkGuard::here() }
    }

    fn start(
        &mut self,
        body: WorkerBody<'_>,
        fork: impl FnOnce(&Board, Vec<Role>, Body<'_>) -> Result<Supervisor>,
    ) -> Result<()> {
        let body = on_board(self.dispatcher.queues().clone(), body);
        self.supervisor = Some(fork(self.board(), self.spec.roles(), body)?);
        Ok(())
    }

    /// Forks workers that run `body`. If the program has other threads, it fails with `remedy` in the message.
    pub(crate) fn fork(&mut self, body: WorkerBody<'_>, remedy: &str) -> Result<()> {
        self.start(body, |board, roles, body| Supervisor::fork(board, roles, body, remedy))
    }

    /// Forks workers that run `body`, whatever threads the program has.
    ///
    /// # Safety
    ///
    /// `body` must need no lock that another thread could be holding.
    pub unsafe fn fork_unchecked(&mut self, body: WorkerBody<'_>) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.start(body, |board, roles, body| unsafe { Supervisor::fork_unchecked(board, roles, body) })
    }

    /// Forks workers that keep none of the program's files, apart from standard error.
    ///
    /// # Safety
    ///
    /// As for `fork_unchecked`. Also, `body` must use no other descriptor that is open now, and no shared
    /// mapping that is not ringfeed's.
    pub unsafe fn fork_isolated(&mut self, body: WorkerBody<'_>) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.start(body, |board, roles, body| unsafe { Supervisor::fork_isolated(board, roles, body, &[2]) })
    }

    /// Starts the workers from a fresh run of this executable, in which `body` is called. Threads do not matter.
    pub(crate) fn reexec(&mut self, body: &Call<Result<WorkerBody<'static>>>) -> Result<()> {
        let attach = |queues, body: Result<_>| Ok(on_board(WorkerQueues::attach(queues)?, body?));
        let body = body.then(attach, &self.dispatcher.queues().address())?;
        self.supervisor = Some(Supervisor::reexec(self.board(), self.spec.roles(), body)?);
        Ok(())
    }

    /// What another process passes to [`relay`](Self::relay), to fork the workers in this one's place.
    pub fn relay_order(&self) -> Result<Vec<u8>> {
        let (board, queues) = (self.board().address(), self.dispatcher.queues().address());
        let mut bytes = Vec::new();
        encode(
            &RelayOrder { board, queues, roles: self.spec.roles(), owner: std::process::id() },
            &mut bytes,
        )?;
        Ok(bytes)
    }

    /// Forks the workers of another process's group, and exits when they have ended.
    ///
    /// # Safety
    ///
    /// As for `fork_unchecked`.
    pub unsafe fn relay(order: &[u8], body: WorkerBody<'_>) -> Result<Infallible> {
        let RelayOrder { board, queues, roles, owner } = decode(order)?;
        let (board, body) = (Board::attach(board)?, on_board(WorkerQueues::attach(queues)?, body));
        // SAFETY: passed on to the caller.
        unsafe { Supervisor::relay(&board, roles, owner, body) }
    }

    /// Watches the process `relay`, which was given this group's [`relay_order`](Self::relay_order).
    pub fn adopt_relay(&mut self, relay: u32) -> Result<()> {
        self.supervisor = Some(Supervisor::relayed(self.board(), relay)?);
        Ok(())
    }

    /// The handle with which a thread of this process can be worker number `worker`.
    pub fn worker(&self, worker: usize) -> WorkerHandle {
        let queues = self.dispatcher.queues();
        WorkerHandle::new(&self.board().unnamed(), queues, queues.process_of(worker))
    }

    /// Makes a group with no workers do each job as it is submitted.
    pub fn work_inline(&mut self, work: impl Work + Send + 'static) {
        self.dispatcher.work_inline(Box::new(work));
    }

    /// The number of workers.
    pub fn workers(&self) -> usize {
        self.spec.workers
    }

    /// The board that the workers are on.
    pub fn board(&self) -> &Board {
        self.dispatcher.process().board()
    }

    /// Says on the board what the group is for, unless it is only a part of a run.
    pub(crate) fn describe(&self, kind: BoardKind) {
        if self.dispatcher.process().index() == OWNER {
            self.board().describe(kind, None);
        }
    }

    /// Adds to the deliveries that the board shows, unless the group is only a part of a run.
    pub(crate) fn count(&self, more: usize) {
        if self.dispatcher.process().index() == OWNER {
            self.board().count(more as u64);
        }
    }

    /// Whether this is the process that made the group, and not a fork of it.
    pub fn is_here(&self) -> bool {
        self.fork_guard.is_here()
    }

    /// Adds a job, and empties `input` unless it fails. If `worker` is given, no other may run the job.
    /// A key that has been submitted and not taken is not added again.
    pub fn submit(&mut self, worker: Option<usize>, key: u64, input: &mut Vec<u8>) -> Result<()> {
        // The reports say which workers have become free.
        self.dispatcher.collect()?;
        self.dispatcher.submit(worker, key, input)
    }

    /// Removes the finished job with the lowest key in `keys`.
    pub fn take(&mut self, keys: Range<u64>) -> Result<Option<Taken>> {
        self.dispatcher.take(keys)
    }

    /// The keys of the jobs that have not been taken, in order.
    pub fn keys(&self) -> impl Iterator<Item = u64> {
        self.dispatcher.keys()
    }

    /// Gives idle workers the jobs that wait behind another. `wait` does so too.
    pub fn rebalance(&mut self) -> Result<()> {
        self.dispatcher.collect()?;
        self.dispatcher.rebalance();
        Ok(())
    }

    /// Sets how many jobs the group keeps slots for, up to what [`GroupSpec::growing_to`] was given.
    pub fn set_window(&mut self, window: usize) {
        self.dispatcher.set_window(window.clamp(self.spec.window, self.dispatcher.queues().most_jobs()));
    }

    /// Has the first `count` workers take the jobs that are not pinned. It starts those that are in reserve, and
    /// parks the others.
    pub fn use_workers(&mut self, count: usize) {
        let count = count.clamp(1, self.spec.workers);
        if let Some(supervisor) = &self.supervisor {
            self.dispatcher
                .queues()
                .processes()
                .take(count)
                .skip(self.started())
                .for_each(|process| supervisor.revive(process));
            self.spec.reserve = self.spec.reserve.min(self.spec.workers - count);
        }
        self.dispatcher.loads.use_first(count.min(self.started()));
    }

    /// The number of workers that have been started.
    fn started(&self) -> usize {
        self.spec.workers - self.spec.reserve
    }

    /// Forgets every job, and puts a new worker in each one's place. Call it until it returns true, which it
    /// does once the old ones have ended and the new ones are ordered.
    pub fn renew_workers(&mut self) -> Result<bool> {
        self.clear();
        let Some(supervisor) = &self.supervisor else { return Ok(true) };
        let started = Vec::from_iter(self.dispatcher.queues().processes().take(self.started()));
        self.board().keep_supervisor(true);
        if !started.iter().all(|&process| self.board().has_ended(process)) {
            started.iter().for_each(|&process| self.board().stop(process));
            return self.check().map(|()| false);
        }
        started.iter().for_each(|&process| supervisor.revive(process));
        Ok(true)
    }

    /// Forgets every job.
    pub fn clear(&mut self) {
        self.dispatcher.clear();
    }

    /// Waits once for a report, for a short time and no longer than `limit`. Fails if the workers cannot go on.
    pub fn wait(&mut self, limit: Option<Duration>) -> Result<()> {
        self.wait_unless(limit, || false)
    }

    /// Waits as `wait` does, but not once `is_called`. Whoever makes that true has to ring the owner's bell.
    pub fn wait_unless(&mut self, limit: Option<Duration>, is_called: impl Fn() -> bool) -> Result<()> {
        if self.dispatcher.process().should_stop() {
            return Err(Error::new(ErrorKind::Process, "the run is stopping"));
        }
        if self.dispatcher.wait(limit, is_called) {
            return Ok(());
        }
        self.check()
    }

    /// Fails if the workers cannot go on. It makes system calls.
    pub fn check(&self) -> Result<()> {
        self.supervisor.as_ref().map_or(Ok(()), Supervisor::check)
    }

    /// The next warning that a worker was replaced or is stuck. After the last, it fails if a worker is gone
    /// for good, which the results of the other workers could otherwise hide for ever.
    pub fn notice(&mut self) -> Result<Option<String>> {
        match self.supervisor.as_mut().and_then(Supervisor::notice) {
            Some(notice) => Ok(Some(notice)),
            None => self.board().failure().map_or(Ok(None), Err),
        }
    }

    /// Has `worker` killed and replaced, without a warning, if it is ever found on `item`.
    pub(crate) fn recall(&self, worker: usize, item: u64) {
        if let Some(supervisor) = &self.supervisor {
            supervisor.recall(self.dispatcher.queues().process_of(worker), item);
        }
    }

    /// Tells every worker to end after its current item.
    pub fn stop(&self) {
        match &self.supervisor {
            Some(supervisor) => supervisor.stop_all(),
            None => {
                for process in self.dispatcher.queues().processes() {
                    self.board().stop(process);
                }
            }
        }
    }

    /// Stops the workers, and waits for them for at most `patience`. If some are still busy then, it returns
    /// a function that waits for the rest.
    pub fn close(mut self, patience: Duration) -> Option<impl FnOnce() + Send + use<>> {
        self.stop();
        // The slots are freed first. A worker that then fails to open one has been stopped, and reports nothing.
        let supervisor = self.supervisor.take()?;
        drop(self);
        if supervisor.has_exited(patience) {
            return None;
        }
        Some(move || drop(supervisor))
    }
}
