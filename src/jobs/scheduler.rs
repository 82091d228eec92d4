//! The jobs that are under way. Job `n` has the dispatcher's key `2n`, and its backup `2n + 1`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::PoolStatus;
use super::status::{Times, percentile};
use super::task::{Heading, Trailer};
use crate::dispatch::{DeathReport, GroupSpec, Outcome, Slots, Taken, WorkerGroup, WorkerQueues};
use crate::error::{Error, Result};
use crate::process::{BoardKind, Cause, RoleKind, TAG, clock};
use crate::shm::{Lease, encode};

/// How often stuck workers and stragglers are looked for.
pub(super) const TICK: Duration = Duration::from_millis(10);
/// How often the supervisor is checked.
pub(super) const CHECK: Duration = Duration::from_millis(200);
/// A pool that has had no job for this long gives its slots back.
const IDLE: Duration = Duration::from_secs(10);
/// Jobs may well be long, so they are reported later than samples.
const STALL: Duration = Duration::from_secs(600);
/// A larger input gets a slot of its own.
const INLINE_BYTES: usize = 32 << 10;
/// Each worker is given this many nanoseconds of work ahead, and at least one job.
const AHEAD: u64 = 1_000_000;
/// Backups need this many finished jobs. A straggler has run for 1.5 × their 95th percentile, and a tick.
const SEVERAL: usize = 5;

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
    /// A worker ran the job to its end.
    Done {
        /// The job's output, and then its note.
        bytes: Lease,
        /// Where the note is.
        note: Range<usize>,
    },
    /// The job lost its worker, and has no retries left or has saved a part of its output.
    Lost {
        /// Each death since the job last saved anything.
        history: Vec<String>,
        /// The saved output. Such a job is not started again, but its rest can be submitted as another.
        saved: Option<Lease>,
    },
    /// The job could not be run.
    Failed(Error),
}

#[derive(Default)]
struct JobRecord {
    /// The input, unless it has a slot of its own.
    input: Vec<u8>,
    /// The number of the input's slot, and the input's length.
    input_slot: Option<(usize, usize)>,
    history: Vec<String>,
    /// The attempts that the dispatcher has. The record lasts until they are over, since they read its input.
    attempts: usize,
    has_backup: bool,
    has_ended: bool,
}

/// A worker group with the rules of a job pool. No method blocks.
pub struct Scheduler {
    /// Dropped first, so that no worker finds its input gone.
    group: WorkerGroup,
    policy: RetryPolicy,
    records: BTreeMap<u64, JobRecord>,
    input_slots: Slots,
    /// The number of records whose input has a slot.
    large_inputs: usize,
    times: Vec<Times>,
    /// A moving mean of the jobs' nanoseconds.
    mean_nanos: u64,
    retries: u64,
    backups: u64,
    ticked: Instant,
    checked: Instant,
    /// The first tick that found no job, unless one has been submitted since.
    idle_since: Option<Instant>,
}

/// The limit on jobs, not counting backups. Each takes a slot.
fn most_jobs(workers: usize) -> usize {
    workers.saturating_mul(3).max(96)
}

impl GroupSpec {
    /// Workers for a [`Scheduler`].
    pub fn jobs(workers: usize) -> Result<Self> {
        if workers == 0 {
            return Err(Error::invalid("there must be at least one worker"));
        }
        Ok(Self::new(RoleKind::Worker, "job", workers, most_jobs(workers).saturating_add(workers)))
    }
}

impl Scheduler {
    pub(super) fn new(mut group: WorkerGroup, policy: RetryPolicy) -> Self {
        group.dispatcher.retries = false;
        group.describe(BoardKind::Pool);
        group.board().warn_after(STALL);
        Self {
            times: vec![Times::default(); group.workers()],
            group,
            policy,
            records: BTreeMap::new(),
            input_slots: Slots::default(),
            large_inputs: 0,
            mean_nanos: AHEAD,
            retries: 0,
            backups: 0,
            ticked: Instant::now(),
            checked: Instant::now(),
            idle_since: None,
        }
    }

    pub(super) fn queues(&self) -> WorkerQueues {
        self.group.dispatcher.queues().clone()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Whether another job is wanted now. Short ones are handed out further ahead than long or large ones.
    pub fn wants_more(&self) -> bool {
        let workers = self.times.len();
        let wanted = workers * (AHEAD / self.mean_nanos.max(1)).max(2) as usize;
        self.has_room() && self.records.len() < wanted && self.large_inputs < 2 * workers
    }

    /// Whether another job may be submitted.
    pub fn has_room(&self) -> bool {
        self.records.len() < most_jobs(self.times.len()) && self.group.dispatcher.has_room()
    }

    /// Adds a job whose input `fill` writes. Lower numbers go first.
    pub fn submit(&mut self, job: u64, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        self.idle_since = None;
        let mut record = JobRecord::default();
        let filled = if len <= INLINE_BYTES {
            self.input_slots.count_small_job();
            record.input.resize(len, 0);
            fill(&mut record.input)
        } else {
            let number = self.input_slots.reserve(0)?;
            self.large_inputs += 1;
            record.input_slot = Some((number, len));
            self.input_slots.input(number, len).and_then(fill)
        };
        self.records.insert(job, record);
        filled.and_then(|()| self.attempt(2 * job)).inspect_err(|_| self.end(job))
    }

    /// Adds a job with a copy of `input`.
    pub(crate) fn submit_bytes(&mut self, job: u64, input: &[u8]) -> Result<()> {
        self.submit(job, input.len(), |place| {
            place.copy_from_slice(input);
            Ok(())
        })
    }

    /// Counts deaths against the retries of a job that was just submitted as the rest of one that was lost.
    pub fn inherit(&mut self, job: u64, history: Vec<String>) {
        if let Some(record) = self.records.get_mut(&job) {
            self.retries += u64::from(!history.is_empty());
            record.history = history;
        }
    }

    fn attempt(&mut self, key: u64) -> Result<()> {
        let record = self.records.get_mut(&(key / 2)).expect("a record outlasts its attempts");
        let input_slot =
            record.input_slot.map(|(number, len)| (number, self.input_slots.get(number).address(), len));
        let mut input = Vec::with_capacity(32 + record.input.len());
        encode(&Heading { item: item_of(key), input_slot }, &mut input)?;
        input.extend_from_slice(&record.input);
        self.group.dispatcher.submit(None, key, &mut input)?;
        record.attempts += 1;
        Ok(())
    }

    /// Drops a job that no worker has started. Returns whether it did.
    pub fn cancel(&mut self, job: u64) -> bool {
        let Some(record) = self.records.get_mut(&job).filter(|record| record.history.is_empty()) else {
            return false;
        };
        if record.has_backup || !self.group.dispatcher.withdraw(2 * job) {
            return false;
        }
        record.attempts = 0;
        self.end(job);
        true
    }

    /// Drops a job without a result, and kills the worker that is on it.
    pub fn abort(&mut self, job: u64) {
        if self.records.contains_key(&job) {
            self.end(job);
        }
    }

    /// Has the first `count` workers take jobs, and starts those of them that are in reserve.
    pub fn use_workers(&mut self, count: usize) {
        self.group.use_workers(count);
    }

    /// Whether a worker is on the job.
    pub fn is_running(&self, job: u64) -> bool {
        [2 * job, 2 * job + 1].into_iter().any(|key| self.group.dispatcher.running(key).is_some())
    }

    /// The key, the worker and the starting time of each attempt that a worker is on.
    fn running(&self) -> impl Iterator<Item = (u64, usize, u64)> {
        self.group.keys().filter_map(|key| {
            self.group.dispatcher.running(key).map(|(worker, started)| (key, worker, started))
        })
    }

    /// Calls off what is left of a job, and forgets it once no attempt is.
    fn end(&mut self, job: u64) {
        let record = self.records.get_mut(&job).expect("a record outlasts its attempts");
        record.has_ended = true;
        if record.attempts > 0 {
            record.attempts -=
                [2 * job, 2 * job + 1].into_iter().filter(|&key| self.group.dispatcher.withdraw(key)).count();
        }
        if record.attempts == 0 {
            if let Some((number, _)) = record.input_slot {
                self.input_slots.free(number);
                self.large_inputs -= 1;
            }
            self.records.remove(&job);
        } else {
            self.recall(|record| record.has_ended);
        }
    }

    fn recall(&self, is_unwanted: impl Fn(&JobRecord) -> bool) {
        for (key, worker, _) in self.running() {
            if is_unwanted(&self.records[&(key / 2)]) {
                self.group.recall(worker, item_of(key));
            }
        }
    }

    /// Adds the jobs that have ended to `ended`, and looks after the rest. After an error, none will end.
    pub(super) fn advance(
        &mut self,
        ended: &mut Vec<(u64, JobResult)>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        while let Some(Taken { key, outcome, saved, .. }) = self.group.take(0..u64::MAX)? {
            let result = self.result_of(key, outcome, saved);
            if result.is_some() || self.records[&(key / 2)].has_ended {
                self.end(key / 2);
            }
            if let Some(result) = result {
                self.group.count(1);
                ended.push((key / 2, result));
            }
        }
        self.group.dispatcher.rebalance();
        if self.ticked.elapsed() >= TICK {
            self.ticked = Instant::now();
            self.group.dispatcher.unstick();
            self.recall(|record| record.has_ended);
            self.back_up();
            self.shrink();
        }
        while let Some(notice) = self.group.notice()? {
            warnings.push(notice);
        }
        if self.checked.elapsed() >= CHECK {
            self.checked = Instant::now();
            self.group.check()?;
        }
        Ok(())
    }

    /// Gives back the memory that the jobs no longer need.
    fn shrink(&mut self) {
        let is_idle = self.records.is_empty() && self.idle_since.get_or_insert(self.ticked).elapsed() >= IDLE;
        for slots in [&mut self.group.dispatcher.slots, &mut self.input_slots] {
            if is_idle {
                slots.discard_larger_than(0);
            } else {
                slots.discard_oversized();
            }
        }
    }

    /// Returns the job's result, if the outcome of this attempt settles it.
    fn result_of(&mut self, key: u64, outcome: Outcome, saved: Option<Lease>) -> Option<JobResult> {
        let record = self.records.get_mut(&(key / 2)).expect("a record outlasts its attempts");
        record.attempts -= 1;
        let is_backup = key % 2 == 1;
        match outcome {
            _ if record.has_ended => return None,
            Outcome::Done { bytes, note } => {
                let end = bytes.len() - size_of::<Trailer>();
                let Trailer { nanos, worker, has_failed } = bytemuck::pod_read_unaligned(&bytes[end..]);
                self.times[worker as usize].add(nanos);
                self.mean_nanos = (7 * self.mean_nanos + nanos) / 8;
                if !is_backup || has_failed == 0 {
                    return Some(JobResult::Done { bytes, note: note..end });
                }
            }
            _ if is_backup => {}
            Outcome::Failed(error) => return Some(JobResult::Failed(error)),
            Outcome::Fatal(DeathReport { worker, death, label, .. }) => {
                if saved.is_some() {
                    record.history.clear();
                }
                // A recall can hit the job after the one that it was meant for. Only backups cause one.
                if death.cause != Cause::Recalled {
                    let stack = label.map(|stack| format!("\n{stack}")).unwrap_or_default();
                    record.history.push(format!("worker-{worker} {}{stack}", death.cause));
                }
                if saved.is_some() {
                    return Some(JobResult::Lost { history: std::mem::take(&mut record.history), saved });
                }
                if record.history.len() <= self.policy.retries as usize {
                    self.retries += 1;
                    return self.attempt(key).err().map(JobResult::Failed);
                }
            }
        }
        // A job is lost only once neither it nor its backup is left.
        if record.attempts > 0 {
            return None;
        }
        Some(JobResult::Lost { history: std::mem::take(&mut record.history), saved: None })
    }

    /// Starts the longest straggler again, if a worker is idle.
    fn back_up(&mut self) {
        if !self.policy.backups
            || !self.group.dispatcher.has_idle_worker()
            || !self.group.dispatcher.has_room()
        {
            return;
        }
        let candidates = self.running().filter(|(key, ..)| !self.records[&(key / 2)].has_backup);
        let Some((key, _, started)) = candidates.min_by_key(|(.., started)| *started) else { return };
        let times: Vec<_> = self.times.iter().flat_map(|times| &times.recent).copied().collect();
        if times.len() >= SEVERAL
            && clock() - started > percentile(times, 95) * 3 / 2 + TICK.as_nanos() as u64
        {
            self.records.entry(key / 2).and_modify(|record| record.has_backup = true);
            self.backups += u64::from(self.attempt(key + 1).is_ok());
        }
    }

    pub(super) fn status(&self) -> PoolStatus {
        let originals = self.running().filter(|(key, ..)| key % 2 == 0);
        let in_flight = originals.filter(|(key, ..)| !self.records[&(key / 2)].has_ended).count();
        let workers = self.times.iter().map(Times::status).collect();
        PoolStatus { submitted: 0, done: 0, in_flight, retries: self.retries, backups: self.backups, workers }
    }

    pub(super) fn stop(self) {
        self.group.stop();
        self.recall(|_| true);
    }
}

fn item_of(key: u64) -> u64 {
    key / 2 + key % 2 * TAG
}
