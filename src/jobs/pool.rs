//! The job pool as Rust programs use it.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{JobResult, PoolBuilder, PoolStatus, Scheduler};
use crate::error::{Attempt, Error, ErrorKind, Result, catch_panic};
use crate::process::{Board, OWNER, warn};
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
    ending: Receiver<JobResult>,
    result: PhantomData<fn() -> R>,
}

struct Shared {
    state: Mutex<State>,
    has_news: AtomicBool,
    board: Board,
}

#[derive(PartialEq)]
enum Phase {
    Open,
    Finishing,
    Abandoned,
}

struct State {
    /// Once the pool has ended, why no job can run.
    jobs: Result<Scheduler>,
    /// The arguments of the jobs that `jobs` has not been given yet.
    queue: BTreeMap<u64, Vec<u8>>,
    /// The jobs that have not ended. Dropping a sender cancels its job.
    open: HashMap<u64, SyncSender<JobResult>>,
    submitted: u64,
    phase: Phase,
    last_status: PoolStatus,
}

impl Pool<(), ()> {
    /// The default options.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }
}

impl<A, R> Pool<A, R> {
    pub(super) fn new(jobs: Scheduler, reporter: Option<Reporter>) -> Result<Self> {
        let (board, last_status) = (jobs.board().unnamed(), jobs.status(0, 0));
        let (queue, open) = Default::default();
        let state = State { jobs: Ok(jobs), queue, open, submitted: 0, phase: Phase::Open, last_status };
        let shared = Arc::new(Shared { state: Mutex::new(state), has_news: AtomicBool::new(false), board });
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
        let (mut input, (sender, ending)) = (Vec::new(), sync_channel(1));
        let encoded = encode(argument, &mut input);
        let mut state = self.shared.lock();
        let number = state.submitted;
        state.submitted += 1;
        let encoded = encoded
            .map_err(|cause| failure(number, format_args!("has an argument that cannot be sent: {cause}")));
        let stranger = || Error::new(ErrorKind::Process, "this pool belongs to the process that opened it");
        let alive = state.jobs.as_ref().map(drop).map_err(Error::clone);
        match encoded.and(alive).and(self.fork_guard.is_here().then_some(()).ok_or_else(stranger)) {
            Ok(()) => drop((state.queue.insert(number, input), state.open.insert(number, sender))),
            Err(error) => drop(sender.send(JobResult::Failed(error))),
        }
        drop(state);
        self.shared.ring();
        Job { number, shared: Arc::clone(&self.shared), ending, result: PhantomData }
    }

    /// How far the jobs have got, and how long each worker takes over one.
    pub fn status(&self) -> PoolStatus {
        self.shared.lock().status()
    }

    /// Waits for every job, and ends the workers.
    pub fn join(mut self) {
        self.close(Phase::Finishing).map(JoinHandle::join);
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
        self.shared.lock().phase = phase;
        self.shared.ring();
        Some(thread)
    }
}

impl<A, R> Drop for Pool<A, R> {
    fn drop(&mut self) {
        self.close(Phase::Abandoned).map(JoinHandle::join);
    }
}

fn failure(job: u64, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Job, format_args!("job {job} {problem}"))
}

impl<R: DeserializeOwned> Job<R> {
    /// Waits for the result. If every attempt lost its worker, the error tells of each.
    pub fn wait(self) -> Result<R> {
        self.result(self.ending.recv().ok())
    }

    /// Like `wait`, but gives the job back if `limit` passes first.
    pub fn wait_timeout(self, limit: Duration) -> Result<Result<R>, Self> {
        match self.ending.recv_timeout(limit) {
            Err(RecvTimeoutError::Timeout) => Err(self),
            ending => Ok(self.result(ending.ok())),
        }
    }

    /// Drops the job unless a worker has started it. Returns whether it did.
    pub fn cancel(&self) -> bool {
        let mut state = self.shared.lock();
        let is_dropped = state.queue.remove(&self.number).is_some()
            || state.jobs.as_mut().is_ok_and(|jobs| jobs.cancel(self.number));
        is_dropped && state.open.remove(&self.number).is_some()
    }

    fn result(&self, ending: Option<JobResult>) -> Result<R> {
        let problem = match ending {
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
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) {
        self.has_news.store(true, SeqCst);
        self.board.ring(OWNER);
    }

    /// The life of the pool's thread.
    fn tend(&self, mut reporter: Option<Reporter>) {
        let Ok(waiter) = self.lock().jobs.as_ref().map(Scheduler::waiter).map_err(drop) else { return };
        let mut reported = Instant::now();
        // The lock is held until the pool is marked as ended, or a job could be let in that nobody fails.
        let (mut state, reason) = loop {
            self.has_news.store(false, SeqCst);
            let mut state = self.lock();
            if let Err(error) = state.advance() {
                state
                    .open
                    .drain()
                    .for_each(|(_, sender)| drop(sender.send(JobResult::Failed(error.clone()))));
                break (state, error);
            }
            let is_busy = !state.open.is_empty();
            if state.phase == Phase::Abandoned || state.phase == Phase::Finishing && !is_busy {
                break (state, Error::new(ErrorKind::Process, "the pool has been closed"));
            }
            let due = reporter.as_mut().filter(|(every, _)| is_busy && reported.elapsed() >= *every);
            let due = due.map(|(_, report)| (report, state.status()));
            drop(state);
            if let Some((report, status)) = due {
                let _ = catch_panic(|| report(&status));
                reported = Instant::now();
            }
            waiter.wait(is_busy, || self.has_news.load(SeqCst));
        };
        state.last_status = PoolStatus { in_flight: 0, ..state.status() };
        (state.queue, state.open) = Default::default();
        let jobs = std::mem::replace(&mut state.jobs, Err(reason));
        drop(state);
        jobs.iter().for_each(Scheduler::stop);
    }
}

impl State {
    fn status(&self) -> PoolStatus {
        let (submitted, done) = (self.submitted, self.submitted - self.open.len() as u64);
        let last = |_| PoolStatus { submitted, done, ..self.last_status.clone() };
        self.jobs.as_ref().map_or_else(last, |jobs| jobs.status(submitted, done))
    }

    fn advance(&mut self) -> Result<()> {
        let (jobs, mut ended) = (self.jobs.as_mut().map_err(|error| error.clone())?, Vec::new());
        let outcome = jobs.tend(&mut ended);
        while jobs.wants_more()
            && let Some((number, input)) = self.queue.pop_first()
        {
            let submitted = jobs.submit(number, input.len(), |place| {
                place.copy_from_slice(&input);
                Ok(())
            });
            ended.extend(submitted.err().map(|error| (number, JobResult::Failed(error))));
        }
        std::iter::from_fn(|| jobs.notice()).for_each(|notice| warn(&notice));
        for (number, ending) in ended {
            self.open.remove(&number).map(|sender| sender.send(ending));
        }
        outcome
    }
}
