//! The jobs that are under way. Job `n` has the dispatcher's key `2n`, and its backup `2n + 1`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::PoolStatus;
use super::status::{Times, percentile};
use super::task::{Heading, Trailer};
use crate::dispatch::dispatcher::Taken;
use crate::dispatch::slots::Slots;
use crate::dispatch::{DeathReport, Dispatcher, Outcome, WorkerQueues};
use crate::error::{Error, Result};
use crate::process::{Board, BoardKind, Cause, OWNER, ProcessHandle, Role, RoleKind, Supervisor, TAG, clock};
use crate::shm::{Lease, encode};

const MAX_WORKERS: usize = 256;
/// How often stuck workers and stragglers are looked for, and how often the supervisor.
const TICK: Duration = Duration::from_millis(10);
const CHECK: Duration = Duration::from_millis(200);
/// A pool that has had no job for this long gives its slots back.
const IDLE: Duration = Duration::from_secs(10);
/// Jobs may well be long, so they are reported later than samples.
const STALL: Duration = Duration::from_secs(600);
/// A larger input is attached.
const INLINE_BYTES: usize = 32 << 10;
/// Each worker is given this many nanoseconds of work ahead, and at least one job.
const AHEAD: u64 = 1_000_000;
/// Backups need this many finished jobs. A straggler has run for 1.5 × their 95th percentile, and a tick.
const SEVERAL: usize = 5;
/// The results that can be held before a slot has to be replaced.
const SPARE_SLOTS: usize = 16;

/// What happens to jobs that die or straggle.
#[derive(Clone, Copy)]
pub struct RetryPolicy {
    /// The attempts after the first.
    pub retries: u32,
    /// Whether stragglers are started again.
    pub backups: bool,
}

/// How a job ended.
pub enum JobResult {
    /// A worker ran it to its end.
    Done {
        /// Its output, and then its note.
        bytes: Lease,
        /// Where the note is.
        note: Range<usize>,
    },
    /// It lost its worker, and has no retries left or has saved a part of its output.
    Lost {
        /// Each death since the job last saved anything.
        history: Vec<String>,
        /// The saved output. Such a job is not started again, but its rest can be submitted as another.
        saved: Option<Lease>,
    },
    /// It could not be run.
    Failed(Error),
}

#[derive(Default)]
struct Entry {
    /// Empty if it is attached.
    input: Vec<u8>,
    /// The attachment's number and length.
    attachment: Option<(usize, usize)>,
    history: Vec<String>,
    /// The attempts that the dispatcher has. The entry lasts until they are over, since they read its input.
    attempts: usize,
    has_backup: bool,
    has_ended: bool,
}

/// A dispatcher with the rules of a job pool. Nothing in it blocks: wait on its [`JobWaiter`].
pub struct Scheduler {
    /// `None` if the workers are threads. It is dropped first, so that they never find a slot gone.
    supervisor: Option<Supervisor>,
    dispatcher: Dispatcher,
    terms: RetryPolicy,
    entries: BTreeMap<u64, Entry>,
    attachments: Slots,
    /// The number of entries that have an attachment.
    attached: usize,
    times: Vec<Times>,
    /// A moving mean of the jobs' nanoseconds.
    pace: u64,
    retries: u64,
    backups: u64,
    ticked: Instant,
    checked: Instant,
    /// The first tick that found no job, unless one has been submitted since.
    idle_since: Option<Instant>,
}

/// Where the thread that tends the jobs waits, without holding them.
pub struct JobWaiter {
    process: ProcessHandle,
    lanes: WorkerQueues,
}

impl JobWaiter {
    /// Waits briefly for a report, or until `ready` holds. Whoever makes it hold rings the owner's seat.
    pub fn wait(&self, is_busy: bool, mut ready: impl FnMut() -> bool) {
        self.process.wait_at_most(if is_busy { TICK } else { CHECK }, || ready() || self.lanes.has_reports());
    }
}

impl Scheduler {
    /// The window that the dispatcher needs.
    pub fn window(workers: usize) -> usize {
        Self::most(workers) + workers
    }

    /// The limit on jobs. Each takes a slot.
    fn most(workers: usize) -> usize {
        (3 * workers).max(96)
    }

    /// Starts workers called `worker-N` with `start`, which returns no supervisor if they are threads.
    pub fn start(
        (workers, deadline): (usize, Option<Duration>),
        terms: RetryPolicy,
        start: impl FnOnce(&Board, &WorkerQueues, Vec<Role>) -> Result<Option<Supervisor>>,
    ) -> Result<Self> {
        if !(1..=MAX_WORKERS).contains(&workers) {
            return Err(Error::invalid(format_args!("there must be 1 to {MAX_WORKERS} workers")));
        }
        if deadline == Some(Duration::ZERO) {
            return Err(Error::invalid("the deadline must be above zero"));
        }
        let (board, window) = (Board::create(workers, workers + 1)?, Self::window(workers));
        let lanes = WorkerQueues::create(workers, window + SPARE_SLOTS, OWNER)?;
        let roles = Role::new(RoleKind::Worker, "job", deadline).numbered(workers);
        let supervisor = start(&board, &lanes, roles)?;
        Ok(Self::new(
            Dispatcher::new(&lanes, ProcessHandle::new(&board, OWNER), window, 0),
            supervisor,
            terms,
        ))
    }

    /// Takes over workers that have been started.
    pub fn new(mut dispatcher: Dispatcher, supervisor: Option<Supervisor>, terms: RetryPolicy) -> Self {
        dispatcher.retries = false;
        dispatcher.describe(BoardKind::Pool);
        dispatcher.process().board().warn_after(STALL);
        Self {
            times: vec![Times::default(); dispatcher.shared().shape.workers],
            supervisor,
            dispatcher,
            terms,
            entries: BTreeMap::new(),
            attachments: Slots::for_inputs(),
            attached: 0,
            pace: AHEAD,
            retries: 0,
            backups: 0,
            ticked: Instant::now(),
            checked: Instant::now(),
            idle_since: None,
        }
    }

    /// The workers' board.
    pub fn board(&self) -> &Board {
        self.dispatcher.process().board()
    }

    /// A way to wait for these jobs.
    pub fn waiter(&self) -> JobWaiter {
        JobWaiter {
            process: ProcessHandle::new(self.board(), OWNER),
            lanes: self.dispatcher.shared().clone(),
        }
    }

    /// Whether another job is wanted now. Short ones are handed out further ahead than long or large ones.
    pub fn wants_more(&self) -> bool {
        let workers = self.times.len();
        let wanted = workers * (AHEAD / self.pace.max(1)).max(2) as usize;
        self.has_room() && self.entries.len() < wanted && self.attached < 2 * workers
    }

    /// Whether another job may be submitted.
    pub fn has_room(&self) -> bool {
        self.entries.len() < Self::most(self.times.len()) && self.dispatcher.has_room()
    }

    /// Adds a job whose input `fill` writes. Lower numbers go first.
    pub fn submit(&mut self, job: u64, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        self.idle_since = None;
        let mut entry = Entry::default();
        let filled = if len <= INLINE_BYTES {
            self.attachments.count_small_job();
            entry.input.resize(len, 0);
            fill(&mut entry.input)
        } else {
            let number = self.attachments.reserve(0)?;
            self.attached += 1;
            entry.attachment = Some((number, len));
            self.attachments.input(number, len).and_then(fill)
        };
        self.entries.insert(job, entry);
        filled.and_then(|()| self.attempt(2 * job)).inspect_err(|_| self.end(job))
    }

    /// Counts deaths against the retries of a job that was just submitted as the rest of one that was lost.
    pub fn inherit(&mut self, job: u64, history: Vec<String>) {
        if let Some(entry) = self.entries.get_mut(&job) {
            self.retries += u64::from(!history.is_empty());
            entry.history = history;
        }
    }

    fn attempt(&mut self, key: u64) -> Result<()> {
        let entry = self.entries.get_mut(&(key / 2)).expect("an entry outlasts its attempts");
        let attachment =
            entry.attachment.map(|(number, len)| (number, self.attachments.get(number).address(), len));
        let mut input = Vec::with_capacity(32 + entry.input.len());
        encode(&Heading { item: item_of(key), attachment }, &mut input)?;
        input.extend_from_slice(&entry.input);
        self.dispatcher.enter(None, key, &mut input).map(|()| entry.attempts += 1)
    }

    /// Drops a job that no worker has started. Returns whether it did.
    pub fn cancel(&mut self, job: u64) -> bool {
        let Some(entry) = self.entries.get_mut(&job).filter(|entry| entry.history.is_empty()) else {
            return false;
        };
        if entry.has_backup || !self.dispatcher.withdraw(2 * job) {
            return false;
        }
        entry.attempts = 0;
        self.end(job);
        true
    }

    /// Whether a worker is on it.
    pub fn is_running(&self, job: u64) -> bool {
        self.dispatcher.running().any(|(key, ..)| key / 2 == job)
    }

    /// Calls off what is left of a job, and forgets it once no attempt is.
    fn end(&mut self, job: u64) {
        let entry = self.entries.get_mut(&job).expect("an entry outlasts its attempts");
        entry.has_ended = true;
        if entry.attempts > 0 {
            entry.attempts -=
                [2 * job, 2 * job + 1].into_iter().filter(|&key| self.dispatcher.withdraw(key)).count();
        }
        if entry.attempts == 0 {
            if let Some((number, _)) = entry.attachment {
                self.attachments.free(number);
                self.attached -= 1;
            }
            self.entries.remove(&job);
        } else {
            self.recall(|entry| entry.has_ended);
        }
    }

    fn recall(&self, is_unwanted: impl Fn(&Entry) -> bool) {
        let Some(supervisor) = &self.supervisor else { return };
        let unwanted = self.dispatcher.running().filter(|(key, ..)| is_unwanted(&self.entries[&(key / 2)]));
        unwanted.for_each(|(key, lane, _)| supervisor.recall(1 + lane, item_of(key)));
    }

    /// Adds the jobs that have ended to `ended`, and looks after the rest. After an error, none will end.
    pub fn tend(&mut self, ended: &mut Vec<(u64, JobResult)>) -> Result<()> {
        while let Some(Taken { key, outcome, saved, .. }) = self.dispatcher.take_whole(0..u64::MAX)? {
            let result = self.judge(key, outcome, saved);
            if result.is_some() || self.entries[&(key / 2)].has_ended {
                self.end(key / 2);
            }
            self.dispatcher.count(result.iter().len());
            ended.extend(result.map(|result| (key / 2, result)));
        }
        self.dispatcher.rebalance(2);
        if self.ticked.elapsed() >= TICK {
            self.ticked = Instant::now();
            self.dispatcher.unstick();
            self.recall(|entry| entry.has_ended);
            self.back_up();
            self.shrink();
        }
        if let Some(supervisor) = self.supervisor.as_ref().filter(|_| self.checked.elapsed() >= CHECK) {
            self.checked = Instant::now();
            supervisor.check()?;
        }
        Ok(())
    }

    /// Gives back the memory that the jobs no longer need.
    fn shrink(&mut self) {
        let is_idle = self.entries.is_empty() && self.idle_since.get_or_insert(self.ticked).elapsed() >= IDLE;
        for slots in [self.dispatcher.slots(), &mut self.attachments] {
            if is_idle {
                slots.discard_larger_than(0);
            } else {
                slots.discard_oversized();
            }
        }
    }

    /// Returns the job's ending, if this attempt's outcome is that.
    fn judge(&mut self, key: u64, outcome: Outcome, saved: Option<Lease>) -> Option<JobResult> {
        let entry = self.entries.get_mut(&(key / 2)).expect("an entry outlasts its attempts");
        entry.attempts -= 1;
        let is_backup = key % 2 == 1;
        match outcome {
            _ if entry.has_ended => return None,
            Outcome::Done { bytes, note } => {
                let end = bytes.len() - size_of::<Trailer>();
                let Trailer { nanos, lane, has_failed } = bytemuck::pod_read_unaligned(&bytes[end..]);
                self.times[lane as usize].add(nanos);
                self.pace = (7 * self.pace + nanos) / 8;
                if !is_backup || has_failed == 0 {
                    return Some(JobResult::Done { bytes, note: note..end });
                }
            }
            _ if is_backup => {}
            Outcome::Failed(error) => return Some(JobResult::Failed(error)),
            Outcome::Fatal(DeathReport { lane, death, label, .. }) => {
                if saved.is_some() {
                    entry.history.clear();
                }
                // A recall can hit the job after the one that it was meant for. Only backups cause one.
                if death.cause != Cause::Recalled {
                    let stack = label.map(|stack| format!("\n{stack}")).unwrap_or_default();
                    entry.history.push(format!("worker-{lane} {}{stack}", death.cause));
                }
                if saved.is_some() {
                    return Some(JobResult::Lost { history: std::mem::take(&mut entry.history), saved });
                }
                if entry.history.len() <= self.terms.retries as usize {
                    self.retries += 1;
                    return self.attempt(key).err().map(JobResult::Failed);
                }
            }
        }
        // A job is lost only once neither it nor its backup is left.
        if entry.attempts > 0 {
            return None;
        }
        Some(JobResult::Lost { history: std::mem::take(&mut entry.history), saved: None })
    }

    /// Starts the longest straggler again, if a worker is idle.
    fn back_up(&mut self) {
        if !self.terms.backups || !self.dispatcher.has_idle_lane() || !self.dispatcher.has_room() {
            return;
        }
        let candidates = self.dispatcher.running().filter(|(key, ..)| !self.entries[&(key / 2)].has_backup);
        let Some((key, _, started)) = candidates.min_by_key(|(.., started)| *started) else { return };
        let times: Vec<_> = self.times.iter().flat_map(|times| &times.recent).copied().collect();
        if times.len() >= SEVERAL
            && clock() - started > percentile(times, 95) * 3 / 2 + TICK.as_nanos() as u64
        {
            self.entries.entry(key / 2).and_modify(|entry| entry.has_backup = true);
            self.backups += u64::from(self.attempt(key + 1).is_ok());
        }
    }

    /// The next warning: a worker was replaced, or is stuck.
    pub fn notice(&mut self) -> Option<String> {
        self.supervisor.as_mut()?.notice()
    }

    /// The caller has the queue, and so knows how many were `submitted` and are `done`.
    pub fn status(&self, submitted: u64, done: u64) -> PoolStatus {
        let originals = self.dispatcher.running().filter(|(key, ..)| key % 2 == 0);
        let in_flight = originals.filter(|(key, ..)| !self.entries[&(key / 2)].has_ended).count();
        let workers = self.times.iter().map(Times::status).collect();
        PoolStatus { submitted, done, in_flight, retries: self.retries, backups: self.backups, workers }
    }

    /// Ends the workers. A process that is on a job is killed, and a thread finishes it.
    pub fn stop(&self) {
        self.board().workers().for_each(|process| self.board().stop(process));
        self.recall(|_| true);
    }
}

fn item_of(key: u64) -> u64 {
    key / 2 + key % 2 * TAG
}
