//! The job pool as Rust programs use it.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{JobResult, PoolBuilder, PoolStatus, SharedScheduler};
use crate::error::{Attempt, Error, ErrorKind, Result, catch_panic, lock, warn};
use crate::shm::{ForkGuard, decode, encode};

pub(super) type Reporter = (Duration, Box<dyn FnMut(&PoolStatus) + Send>);

/// Runs a function on many arguments in worker processes. A job runs at most once: if its worker
/// dies, that job alone fails, unless [`PoolBuilder::retries`] allows another attempt.
///
/// Arguments and results are serialised with serde. For errors that keep their type, return a `Result`.
/// Dropping the pool cancels what has not started, and kills what has.
///
/// ```
/// # fn main() -> ringfeed::Result<()> {
/// let factor = 3;
/// let pool = ringfeed::Pool::builder().workers(2).open(|number: u64| factor * number)?;
/// let jobs: Vec<_> = (0..100).map(|number| pool.submit(&number)).collect();
/// assert_eq!(jobs.into_iter().map(|job| job.wait()).sum::<ringfeed::Result<u64>>()?, 14_850);
/// # Ok(())
/// # }
/// ```
pub struct Pool<A, R> {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    fork_guard: ForkGuard,
    signature: PhantomData<fn(A) -> R>,
}

/// A submitted job. Dropping it does not cancel it.
pub struct Job<R> {
    number: u64,
    shared: Arc<Shared>,
    receiver: Receiver<JobResult>,
    result: PhantomData<fn() -> R>,
}

struct Shared {
    /// Whoever needs both locks takes this one first.
    state: Mutex<State>,
    scheduler: SharedScheduler,
}

#[derive(PartialEq)]
enum Phase {
    Open,
    Finishing,
    Abandoned,
}

struct State {
    /// Why no job can run, once the pool has ended.
    refusal: Option<Error>,
    /// The arguments of the jobs that the scheduler has not been given yet.
    queue: BTreeMap<u64, Vec<u8>>,
    /// The jobs that have not ended. Dropping a sender cancels its job.
    open: HashMap<u64, SyncSender<JobResult>>,
    submitted: u64,
    phase: Phase,
}

impl Pool<(), ()> {
    /// The default options.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }
}

impl<A, R> Pool<A, R> {
    pub(super) fn new(scheduler: SharedScheduler, reporter: Option<Reporter>) -> Result<Self> {
        let (queue, open) = Default::default();
        let state = State { refusal: None, queue, open, submitted: 0, phase: Phase::Open };
        let shared = Arc::new(Shared { state: Mutex::new(state), scheduler });
        let own = Arc::clone(&shared);
        let thread =
            std::thread::Builder::new().name("ringfeed-pool".to_owned()).spawn(move || own.tend(reporter));
        let thread = Some(thread.cannot("start a thread")?);
        Ok(Self { shared, thread, fork_guard: ForkGuard::here(), signature: PhantomData })
    }

    /// Queues a job, and returns at once. Jobs start in about this order.
    pub fn submit(&self, argument: &A) -> Job<R>
    where
        A: Serialize,
    {
        let (mut input, (sender, receiver)) = (Vec::new(), sync_channel(1));
        let encoded = encode(argument, &mut input);
        let mut state = lock(&self.shared.state);
        let number = state.submitted;
        state.submitted += 1;
        let refusal = if let Err(cause) = encoded {
            Some(failure(number, format_args!("has an argument that cannot be sent: {cause}")))
        } else if !self.fork_guard.is_here() {
            Some(Error::new(ErrorKind::Process, "this pool belongs to the process that opened it"))
        } else {
            state.refusal.clone()
        };
        if let Some(error) = refusal {
            let _ = sender.send(JobResult::Failed(error));
        } else {
            state.queue.insert(number, input);
            state.open.insert(number, sender);
        }
        drop(state);
        self.shared.scheduler.wake();
        Job { number, shared: Arc::clone(&self.shared), receiver, result: PhantomData }
    }

    /// How far the jobs have got, and how long each worker takes over one.
    pub fn status(&self) -> PoolStatus {
        self.shared.status()
    }

    /// Waits for every job, and ends the workers.
    pub fn join(mut self) {
        if let Some(thread) = self.close(Phase::Finishing) {
            let _ = thread.join();
        }
    }

    /// Returns at once. The jobs go on, and the workers end after the last, or with the program.
    pub fn detach(mut self) {
        self.close(Phase::Finishing);
    }

    fn close(&mut self, phase: Phase) -> Option<JoinHandle<()>> {
        let thread = self.thread.take()?;
        if !self.fork_guard.is_here() {
            std::mem::forget(thread);
            return None;
        }
        lock(&self.shared.state).phase = phase;
        self.shared.scheduler.wake();
        Some(thread)
    }
}

impl<A, R> Drop for Pool<A, R> {
    fn drop(&mut self) {
        if let Some(thread) = self.close(Phase::Abandoned) {
            let _ = thread.join();
        }
    }
}

fn failure(job: u64, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Job, format_args!("job {job} {problem}"))
}

impl<R: DeserializeOwned> Job<R> {
    /// Waits for the result. If every attempt lost its worker, the error tells of each.
    pub fn wait(self) -> Result<R> {
        self.result(self.receiver.recv().ok())
    }

    /// Waits for the result, but gives the job back if `limit` passes first.
    pub fn wait_timeout(self, limit: Duration) -> Result<Result<R>, Self> {
        match self.receiver.recv_timeout(limit) {
            Err(RecvTimeoutError::Timeout) => Err(self),
            result => Ok(self.result(result.ok())),
        }
    }

    /// Drops the job unless a worker has started it. Returns whether it did.
    pub fn cancel(&self) -> bool {
        let mut state = lock(&self.shared.state);
        let is_dropped = state.queue.remove(&self.number).is_some()
            || self.shared.scheduler.with(|scheduler| scheduler.cancel(self.number)).unwrap_or(false);
        is_dropped && state.open.remove(&self.number).is_some()
    }

    fn result(&self, result: Option<JobResult>) -> Result<R> {
        let problem = match result {
            Some(JobResult::Done { bytes, note }) if note.is_empty() => match decode(&bytes) {
                Ok(result) => return Ok(result),
                Err(cause) => format!("has a result that did not arrive: {cause}"),
            },
            Some(JobResult::Done { bytes, note }) => String::from_utf8_lossy(&bytes[note]).into_owned(),
            Some(JobResult::Lost { history, .. }) => match &history[..] {
                [story] => format!("lost its worker: {story}; if jobs are safe to repeat, set `retries`"),
                _ => format!("lost {} workers: {}", history.len(), history.join("; ")),
            },
            Some(JobResult::Failed(error)) => return Err(error),
            None => "was cancelled".to_owned(),
        };
        Err(failure(self.number, problem))
    }
}

impl Shared {
    fn status(&self) -> PoolStatus {
        let state = lock(&self.state);
        self.scheduler.status(state.submitted, state.submitted - state.open.len() as u64)
    }

    /// What the pool's thread runs.
    fn tend(&self, mut reporter: Option<Reporter>) {
        let mut reported = Instant::now();
        let turn = |ended, warnings: Vec<String>| {
            for warning in &warnings {
                warn(warning);
            }
            let mut state = lock(&self.state);
            state.advance(&self.scheduler, ended);
            let is_busy = !state.open.is_empty();
            let goes_on = state.phase == Phase::Open || state.phase == Phase::Finishing && is_busy;
            drop(state);
            if let Some((every, report)) = &mut reporter
                && goes_on
                && is_busy
                && reported.elapsed() >= *every
            {
                let _ = catch_panic(|| report(&self.status()));
                reported = Instant::now();
            }
            goes_on
        };
        let outcome = self.scheduler.tend(turn, |sleep| sleep());
        let mut state = lock(&self.state);
        state.queue.clear();
        for (_, sender) in state.open.drain() {
            if let Err(error) = &outcome {
                let _ = sender.send(JobResult::Failed(error.clone()));
            }
        }
        state.refusal =
            Some(outcome.err().unwrap_or(Error::new(ErrorKind::Process, "the pool has been closed")));
        drop(state);
        self.scheduler.close()();
    }
}

impl State {
    /// Gives the scheduler the jobs that it wants, and delivers the results of those that have `ended`.
    fn advance(&mut self, scheduler: &SharedScheduler, mut ended: Vec<(u64, JobResult)>) {
        let _ = scheduler.with(|scheduler| {
            while scheduler.wants_more()
                && let Some((number, input)) = self.queue.pop_first()
            {
                if let Err(error) = scheduler.submit_bytes(number, &input) {
                    ended.push((number, JobResult::Failed(error)));
                }
            }
        });
        for (number, result) in ended {
            if let Some(sender) = self.open.remove(&number) {
                let _ = sender.send(result);
            }
        }
    }
}
