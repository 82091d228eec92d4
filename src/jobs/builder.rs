//! The options of a job pool, and the three ways to start its workers.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pool::Reporter;
use super::{Attempted, Pool, PoolStatus, RetryPolicy, Scheduler, Task, run_jobs};
use crate::dispatch::worker::free_if_large;
use crate::dispatch::{Output, QueuesAddress, WorkerQueues};
use crate::error::{Attempt, BoxError, Error, Result, catch_panic, with_causes};
use crate::process::{Board, Body, Entry, Function, ProcessHandle, Role, Supervisor, cores};
use crate::shm::{decode, encode};

/// Options for a [`Pool`].
#[must_use]
pub struct PoolBuilder {
    workers: usize,
    deadline: Option<Duration>,
    terms: RetryPolicy,
    reporter: Option<Reporter>,
}

impl Default for PoolBuilder {
    fn default() -> Self {
        Self {
            workers: cores().min(256),
            deadline: None,
            terms: RetryPolicy { retries: 0, backups: false },
            reporter: None,
        }
    }
}

impl PoolBuilder {
    /// From 1 to 256. Default: one for each core.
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
        Self { terms: RetryPolicy { retries, ..self.terms }, ..self }
    }

    /// Starts a job that runs far longer than the others again on an idle worker. The first result wins,
    /// and the other worker is killed, so the jobs must be safe to repeat and to cut short. Default: off.
    pub fn backups(self, backups: bool) -> Self {
        Self { terms: RetryPolicy { backups, ..self.terms }, ..self }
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
            (Typed::new(work), "use `open_with`, or open the pool before starting threads");
        self.start(|board, lanes, roles| {
            Supervisor::fork(board, roles, Box::new(|process| run_jobs(lanes, process, &mut task)), remedy)
                .map(Some)
        })
    }

    /// Like `open`, for a program with threads. The workers are forked from a fresh start of the
    /// executable, in which `make(argument)` gives their work.
    pub fn open_with<S, W, A, R>(self, make: fn(S) -> Result<W, BoxError>, argument: S) -> Result<Pool<A, R>>
    where
        S: Serialize + DeserializeOwned,
        W: FnMut(A) -> R + 'static,
        A: Serialize + DeserializeOwned + 'static,
        R: Serialize + DeserializeOwned + 'static,
    {
        self.start(|board, lanes, roles| {
            let entry: Entry = relaunched::<S, W, A, R>;
            Supervisor::launch(board, roles, entry, &(lanes.address(), Function::new(make)?, argument))
                .map(Some)
        })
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
        self.start(|board, lanes, roles| {
            for (index, role) in board.workers().zip(roles) {
                let (process, lanes, work) =
                    (ProcessHandle::new(&board.unnamed(), index), lanes.clone(), Arc::clone(&work));
                let life = move || run_jobs(&lanes, &process, &mut Typed::new(&*work));
                std::thread::Builder::new().name(role.name).spawn(life).cannot("start a thread")?;
            }
            Ok(None)
        })
    }

    fn start<A, R>(
        self,
        start: impl FnOnce(&Board, &WorkerQueues, Vec<Role>) -> Result<Option<Supervisor>>,
    ) -> Result<Pool<A, R>> {
        Pool::new(Scheduler::start((self.workers, self.deadline), self.terms, start)?, self.reporter)
    }
}

fn relaunched<S, W, A, R>(bytes: &[u8]) -> Result<Body<'static>>
where
    S: DeserializeOwned,
    W: FnMut(A) -> R + 'static,
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
{
    let (lanes, make, argument) = decode::<(QueuesAddress, Function<S, Result<W, BoxError>>, S)>(bytes)?;
    let refusal =
        |cause: BoxError| Error::invalid(format_args!("cannot make the work: {}", with_causes(&*cause)));
    let (lanes, mut task) = (WorkerQueues::attach(lanes)?, Typed::new(make.call(argument).map_err(refusal)?));
    Ok(Box::new(move |process| run_jobs(&lanes, process, &mut task)))
}

/// The output is the result. A failure has none, and its note says why.
struct Typed<W, A> {
    work: W,
    result: Vec<u8>,
    argument: PhantomData<fn(A)>,
}

impl<W, A> Typed<W, A> {
    fn new(work: W) -> Self {
        Self { work, result: Vec::new(), argument: PhantomData }
    }
}

impl<W: FnMut(A) -> R, A: DeserializeOwned, R: Serialize> Task for Typed<W, A> {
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
