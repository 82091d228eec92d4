//! The options of a job pool, and the three ways to start its workers.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pool::Reporter;
use super::{Attempted, Pool, PoolStatus, RetryPolicy, SharedScheduler, Task};
use crate::dispatch::{GroupSpec, Output, WorkerBody, WorkerGroup, free_if_large};
use crate::error::{Attempt, BoxError, Error, Result, catch_panic, with_causes};
use crate::process::{Call, cores};
use crate::shm::{decode, encode};

/// Options for a [`Pool`].
#[must_use]
pub struct PoolBuilder {
    workers: usize,
    deadline: Option<Duration>,
    policy: RetryPolicy,
    reporter: Option<Reporter>,
}

impl Default for PoolBuilder {
    fn default() -> Self {
        Self {
            workers: cores().min(GroupSpec::MAX_WORKERS),
            deadline: None,
            policy: RetryPolicy { retries: 0, backups: false },
            reporter: None,
        }
    }
}

impl PoolBuilder {
    /// The number of workers, from 1 to 4,096. Default: one for each core.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Kills a worker that spends longer on one job, which counts as its death. Default: no deadline.
    pub fn deadline(self, limit: Duration) -> Self {
        Self { deadline: Some(limit), ..self }
    }

    /// How often a job whose worker dies is started again. It may have done part of its work by then.
    /// Default: 0, so that a job runs at most once.
    pub fn retries(self, retries: u32) -> Self {
        Self { policy: RetryPolicy { retries, ..self.policy }, ..self }
    }

    /// Starts a job that runs far longer than the others again on an idle worker. The first result wins,
    /// and the other worker is killed, so the jobs must be safe to repeat and to cut short. Default: off.
    pub fn backups(self, backups: bool) -> Self {
        Self { policy: RetryPolicy { backups, ..self.policy }, ..self }
    }

    /// Calls `report` this often while there are jobs, on the pool's own thread.
    pub fn on_status(self, every: Duration, report: impl FnMut(&PoolStatus) + Send + 'static) -> Self {
        Self { reporter: Some((every, Box::new(report))), ..self }
    }

    /// Forks workers that inherit `work` and all that it captures. The program must have one thread, and
    /// an open pool has one of its own.
    pub fn open<A, R>(self, work: impl FnMut(A) -> R) -> Result<Pool<A, R>>
    where
        A: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        let (mut task, remedy) =
            (FunctionTask::new(work), "use `open_with`, or open the pool before starting threads");
        self.start(|group| group.fork(Box::new(|worker| worker.run_jobs(&mut task)), remedy))
    }

    /// Opens the pool from a program that has threads. The workers are forked from a fresh start of the
    /// executable, in which `make(argument)` gives their work.
    pub fn open_with<S, W, A, R>(self, make: fn(S) -> Result<W, BoxError>, argument: S) -> Result<Pool<A, R>>
    where
        S: Serialize + DeserializeOwned,
        W: FnMut(A) -> R + 'static,
        A: Serialize + DeserializeOwned + 'static,
        R: Serialize + DeserializeOwned + 'static,
    {
        let body = Call::new(make, &argument)?.then(worker_body::<W, A, R>, &())?;
        self.start(|group| group.reexec(&body))
    }

    /// Makes the workers threads. A crash then ends the program, and there can be no deadline.
    pub fn open_threads<A, R>(self, work: impl Fn(A) -> R + Send + Sync + 'static) -> Result<Pool<A, R>>
    where
        A: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        if self.deadline.is_some() {
            return Err(Error::invalid("a deadline needs processes, because a thread cannot be killed"));
        }
        let work = Arc::new(work);
        self.start(|group| {
            for number in 0..group.workers() {
                let (worker, work) = (group.worker(number), Arc::clone(&work));
                let body = move || worker.run_jobs(&mut FunctionTask::new(&*work));
                std::thread::Builder::new()
                    .name(format!("worker-{number}"))
                    .spawn(body)
                    .cannot("start a thread")?;
            }
            Ok(())
        })
    }

    fn start<A, R>(self, start: impl FnOnce(&mut WorkerGroup) -> Result<()>) -> Result<Pool<A, R>> {
        let mut group = WorkerGroup::new(GroupSpec::jobs(self.workers)?.deadline(self.deadline))?;
        start(&mut group)?;
        Pool::new(SharedScheduler::new(group, self.policy.retries, self.policy.backups), self.reporter)
    }
}

fn worker_body<W, A, R>((): (), work: Result<W, BoxError>) -> Result<WorkerBody<'static>>
where
    W: FnMut(A) -> R + 'static,
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
{
    let refusal =
        |cause: BoxError| Error::invalid(format_args!("cannot make the work: {}", with_causes(&*cause)));
    let mut task = FunctionTask::new(work.map_err(refusal)?);
    Ok(Box::new(move |worker| worker.run_jobs(&mut task)))
}

/// A function as a task. The output is its serialised result. A failure has none, and its note says why.
struct FunctionTask<W, A> {
    work: W,
    result: Vec<u8>,
    argument: PhantomData<fn(A)>,
}

impl<W, A> FunctionTask<W, A> {
    fn new(work: W) -> Self {
        Self { work, result: Vec::new(), argument: PhantomData }
    }
}

impl<W: FnMut(A) -> R, A: DeserializeOwned, R: Serialize> Task for FunctionTask<W, A> {
    fn run(&mut self, input: &[u8], output: &mut dyn Output, note: &mut Vec<u8>) -> Result<Attempted> {
        let attempt = || {
            let argument =
                decode(input).map_err(|cause| format!("has an argument that did not arrive: {cause}"))?;
            encode(&(self.work)(argument), &mut self.result)
                .map_err(|cause| format!("has a result that cannot be sent: {cause}"))
        };
        if let Err(problem) =
            catch_panic(attempt).unwrap_or_else(|message| Err(format!("panicked: {message}")))
        {
            note.extend(problem.bytes());
            return Ok(Attempted { len: 0, has_failed: true });
        }
        let len = self.result.len();
        let copied = output.bytes_mut(len).map(|place| place.copy_from_slice(&self.result));
        free_if_large(&mut self.result);
        copied.map(|()| Attempted { len, has_failed: false })
    }
}
