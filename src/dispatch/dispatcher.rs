//! The state of each job of a group, and the choice of its worker.
//!
//! A job gets its slot when it is submitted and keeps it through every retry, so the oldest job
//! never waits for memory that younger ones hold, and ordered delivery cannot deadlock.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::loads::Loads;
use super::queues::{JobOrder, Order, Report, ReportStatus};
use super::worker::perform;
use super::{Slots, Work, WorkerQueues};
use crate::error::{Error, Result};
use crate::process::{Attachment, Death, ProcessHandle, RestartBudget, RestartDecision};
use crate::shm::{Consumer, Lease, Producer};

/// How a job ended.
pub enum Outcome {
    /// The job ran to its end.
    Done {
        /// The worker's output, and then its note.
        bytes: Lease,
        /// Where the note starts.
        note: usize,
    },
    /// The job kept killing its workers.
    Fatal(DeathReport),
    /// The job could not be run.
    Failed(Error),
}

/// The last of the deaths that a job caused.
pub struct DeathReport {
    /// The number of the worker that died last.
    pub worker: usize,
    /// Why the job is given up.
    pub decision: RestartDecision,
    /// How that worker died.
    pub death: Death,
    /// What [`Work::describe`] said about the death.
    pub label: Option<String>,
}

/// A job that has ended and been taken from its group.
pub struct Taken {
    /// The key that the job was submitted with.
    pub key: u64,
    /// The input that the job was submitted with.
    pub input: Vec<u8>,
    /// How the job ended.
    pub outcome: Outcome,
    /// What the job saved before its worker died. Only a dispatcher that does not retry keeps it.
    pub(crate) saved: Option<Lease>,
}

enum JobState {
    /// No worker's queue had room for the job.
    Unassigned,
    Assigned {
        worker: usize,
        ticket: u64,
    },
    Done {
        body: usize,
        note: usize,
    },
    Fatal {
        report: Box<DeathReport>,
        /// The bytes of output that the last attempt saved.
        saved: usize,
    },
    Failed(Error),
}

struct Job {
    key: u64,
    /// The input is kept here because the output overwrites it in the slot.
    input: Vec<u8>,
    /// The only worker that may run the job.
    pin: Option<usize>,
    budget: RestartBudget,
    state: JobState,
}

/// The consumer's ends of one worker's rings.
struct Queue {
    orders: Producer<Order>,
    reports: Consumer<Report>,
    /// How far the orders were released at the last `unstick`, if there were any.
    seen: Option<u64>,
}

/// The consumer's record of a group's jobs.
pub(crate) struct Dispatcher {
    shared: WorkerQueues,
    process: ProcessHandle,
    queues: Vec<Queue>,
    pub(super) loads: Loads,
    /// Does the work in this process when there are no workers.
    inline: Option<Box<dyn Work + Send>>,
    /// The job in each slot.
    jobs: Vec<Option<Job>>,
    /// The slot of each job, by key.
    slot_of: BTreeMap<u64, usize>,
    /// The keys of the jobs that have ended.
    ended: BTreeSet<u64>,
    /// The keys of the jobs that have no worker.
    unassigned: BTreeSet<u64>,
    pub slots: Slots,
    window: usize,
    /// Whether a job whose worker died is retried. If not, every death is an [`Outcome::Fatal`].
    pub retries: bool,
}

impl Dispatcher {
    /// Takes over `shared`, voiding the orders of any dispatcher before it. At most `window` jobs
    /// are under way, in slots that start with `slot_size` bytes.
    pub(super) fn new(
        shared: &WorkerQueues,
        process: ProcessHandle,
        window: usize,
        slot_size: usize,
    ) -> Self {
        let workers = shared.processes().len();
        shared.withdraw_all();
        if workers > 0 {
            let note = (shared.address(), shared.process_of(0), window);
            process.board().set_attachment(Attachment::WorkerQueues, &note);
        }
        let queue = |worker| {
            // The dispatcher before this one may have died between lowering the flag and reading the reports.
            shared.flag_reports(worker);
            Queue {
                orders: shared.orders(worker).producer(),
                reports: shared.reports(worker).consumer(),
                seen: None,
            }
        };
        Self {
            shared: shared.clone(),
            process,
            queues: (0..workers).map(queue).collect(),
            loads: Loads::new(workers),
            inline: None,
            jobs: (0..shared.slots()).map(|_| None).collect(),
            slot_of: BTreeMap::new(),
            ended: BTreeSet::new(),
            unassigned: BTreeSet::new(),
            slots: Slots::new(shared, window, slot_size),
            window,
            retries: true,
        }
    }

    pub(super) fn work_inline(&mut self, work: Box<dyn Work + Send>) {
        self.inline = Some(work);
    }

    /// The consumer's handle on the board.
    pub fn process(&self) -> &ProcessHandle {
        &self.process
    }

    pub fn queues(&self) -> &WorkerQueues {
        &self.shared
    }

    /// Changes how many jobs may be under way. The queues must have been made with room for them.
    pub(super) fn set_window(&mut self, window: usize) {
        self.window = window;
        self.slots.set_window(window);
    }

    /// Whether another job may be submitted.
    pub fn has_room(&self) -> bool {
        self.slot_of.len() < self.window
    }

    /// Whether every submitted job has been taken.
    pub fn is_empty(&self) -> bool {
        self.slot_of.is_empty()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = u64> {
        self.slot_of.keys().copied()
    }

    fn job(&mut self, slot: usize) -> &mut Job {
        self.jobs[slot].as_mut().expect("the slot has a job")
    }

    /// Adds a job. It reads no report, so a thread that waits for one still wakes.
    pub fn submit(&mut self, pin: Option<usize>, key: u64, input: &mut Vec<u8>) -> Result<()> {
        if self.slot_of.contains_key(&key) {
            return Ok(());
        }
        assert!(self.slot_of.len() < self.shared.most_jobs());
        let worker = pin.or_else(|| self.lightest_worker());
        let slot = self.slots.reserve(worker.unwrap_or(0))?;
        let (input, budget) = (std::mem::take(input), RestartBudget::default());
        self.jobs[slot] = Some(Job { key, input, pin, budget, state: JobState::Unassigned });
        self.slot_of.insert(key, slot);
        self.assign_to(slot, worker);
        Ok(())
    }

    pub(super) fn take(&mut self, keys: Range<u64>) -> Result<Option<Taken>> {
        self.collect()?;
        let Some(&key) = self.ended.range(keys).next() else { return Ok(None) };
        self.ended.remove(&key);
        let slot = self.slot_of.remove(&key).expect("a job that has ended has a slot");
        let Job { input, state, .. } = self.jobs[slot].take().expect("the slot has a job");
        self.shared.mark_filled(slot, None);
        let (outcome, saved) = match state {
            JobState::Done { body, note } => match self.slots.lease(slot, body + note) {
                Ok(bytes) => (Outcome::Done { bytes, note: body }, None),
                Err(error) => (Outcome::Failed(error), None),
            },
            JobState::Fatal { report, saved } if saved > 0 && !self.retries => {
                match self.slots.lease(slot, saved) {
                    Ok(bytes) => (Outcome::Fatal(*report), Some(bytes)),
                    Err(error) => (Outcome::Failed(error), None),
                }
            }
            // There is no telling how much the worker wrote.
            JobState::Fatal { report, .. } => {
                self.slots.discard(slot);
                (Outcome::Fatal(*report), None)
            }
            JobState::Failed(error) => {
                self.slots.discard(slot);
                (Outcome::Failed(error), None)
            }
            JobState::Unassigned | JobState::Assigned { .. } => unreachable!("the job has ended"),
        };
        Ok(Some(Taken { key, input, outcome, saved }))
    }

    /// Waits once for a report, the stop event or `is_called`. Returns whether any of them came.
    pub(super) fn wait(&mut self, limit: Option<Duration>, is_called: impl Fn() -> bool) -> bool {
        self.rebalance();
        let has_reports = || self.shared.has_reports(|worker| self.queues[worker].reports.is_ready());
        let is_woken =
            self.process.wait_at_most(limit.unwrap_or(Duration::MAX), || has_reports() || is_called());
        if !is_woken && limit.is_none() {
            // A worker that has not started its first order in a whole sleep is stuck.
            self.move_unstarted(|dispatcher, _| dispatcher.has_idle_worker());
        }
        is_woken
    }

    pub(super) fn clear(&mut self) {
        // The slots are retired with the jobs, so without a job they are better kept.
        if self.is_empty() {
            return;
        }
        self.shared.withdraw_all();
        self.jobs.fill_with(|| None);
        (self.slot_of, self.ended, self.unassigned) = Default::default();
        self.slots.retire_all();
        self.loads.clear();
    }

    /// Sends every worker a poison pill. No job may be under way, since none could be retried.
    pub fn dismiss(&mut self) {
        assert!(self.is_empty());
        for (worker, queue) in self.queues.iter_mut().enumerate() {
            // A worker whose ring is full is stuck, and is left to the stop event.
            let _ = queue.orders.try_push(&Order::Pill);
            self.process.board().ring(self.shared.process_of(worker));
        }
    }

    /// Removes a job unless a worker has started it. Returns whether it did.
    pub fn withdraw(&mut self, key: u64) -> bool {
        let Some(&slot) = self.slot_of.get(&key) else { return false };
        if !self.unassigned.remove(&key) {
            let Some(worker) = self.withdraw_order(slot) else { return false };
            self.unload(slot, worker);
        }
        self.slot_of.remove(&key);
        self.jobs[slot] = None;
        self.slots.free(slot);
        true
    }

    /// The worker that is on the job `key`, and when it started.
    pub fn running(&self, key: u64) -> Option<(usize, u64)> {
        let slot = *self.slot_of.get(&key)?;
        match self.jobs[slot].as_ref()?.state {
            JobState::Assigned { worker, .. } => Some((worker, self.shared.started(slot)?)),
            _ => None,
        }
    }

    pub fn has_idle_worker(&self) -> bool {
        self.lightest_worker()
            .is_some_and(|worker| self.loads.count(worker) == 0 && !self.loads.is_stuck(worker))
    }

    /// Takes the waiting orders from each worker that has finished none since the last call. Such a worker gets
    /// no more until it does, unless all are in that state.
    pub fn unstick(&mut self) {
        for (worker, queue) in self.queues.iter_mut().enumerate() {
            let released = Some(queue.orders.released());
            let is_stuck = queue.seen == released;
            queue.seen = released.filter(|_| self.loads.count(worker) > 0 || is_stuck);
            self.loads.set_stuck(worker, is_stuck);
        }
        self.move_unstarted(|dispatcher, worker| {
            let is_stuck = |worker| dispatcher.loads.is_stuck(worker);
            is_stuck(worker) && dispatcher.lightest_worker().is_some_and(|other| !is_stuck(other))
        });
    }

    /// Finds workers for the jobs that have none, and gives idle workers the oldest jobs that wait behind another.
    pub fn rebalance(&mut self) {
        for key in std::mem::take(&mut self.unassigned) {
            self.assign(self.slot_of[&key]);
        }
        while self.loads.has_backlog()
            && self.has_idle_worker()
            && let Some(key) = self.loads.pop_backlog()
        {
            self.move_job(self.slot_of[&key]);
        }
    }

    /// Moves the unstarted jobs of each worker that `should_shed` them. It looks at every job, so it is
    /// called by the clock and not for each job.
    fn move_unstarted(&mut self, should_shed: impl Fn(&Self, usize) -> bool) {
        for slot in Vec::from_iter(self.slot_of.values().copied()) {
            if let Job { pin: None, state: JobState::Assigned { worker, .. }, .. } = *self.job(slot)
                && should_shed(self, worker)
            {
                self.move_job(slot);
            }
        }
    }

    /// Gives an unpinned job to the least busy worker, unless its own has started it.
    fn move_job(&mut self, slot: usize) {
        let Some(worker) = self.withdraw_order(slot) else { return };
        // Choosing before the load is lowered keeps the job from going straight back.
        let next = self.lightest_worker();
        self.unload(slot, worker);
        self.assign_to(slot, next);
    }

    /// Takes back the order for `slot` unless it has been started, and returns the worker that had it.
    fn withdraw_order(&mut self, slot: usize) -> Option<usize> {
        let JobState::Assigned { worker, ticket } = self.job(slot).state else { return None };
        self.shared.withdraw(slot, ticket).then_some(worker)
    }

    /// Records that `worker` no longer has the job in `slot`.
    fn unload(&mut self, slot: usize, worker: usize) {
        if let Job { key, pin: None, .. } = *self.job(slot) {
            self.loads.remove(worker, key);
        }
    }

    fn lightest_worker(&self) -> Option<usize> {
        self.loads.lightest_first().find(|&worker| !self.queues[worker].orders.is_filling())
    }

    fn assign(&mut self, slot: usize) {
        let worker = self.job(slot).pin.or_else(|| self.lightest_worker());
        self.assign_to(slot, worker);
    }

    fn assign_to(&mut self, slot: usize, worker: Option<usize>) {
        let state = self.send(slot, worker).unwrap_or_else(JobState::Failed);
        self.set_state(slot, state);
    }

    fn set_state(&mut self, slot: usize, state: JobState) {
        let job = self.jobs[slot].as_mut().expect("the slot has a job");
        job.state = state;
        match job.state {
            JobState::Assigned { worker, .. } if job.pin.is_none() => self.loads.add(worker, job.key),
            JobState::Assigned { .. } => {}
            JobState::Unassigned => self.unassigned.extend([job.key]),
            JobState::Done { .. } | JobState::Fatal { .. } | JobState::Failed(_) => {
                self.ended.extend([job.key])
            }
        }
    }

    /// Sends `worker` an order for the job in `slot`, or does the job inline. Returns the job's new state.
    fn send(&mut self, slot: usize, worker: Option<usize>) -> Result<JobState> {
        let input = &self.jobs[slot].as_ref().expect("the slot has a job").input;
        if let Some(work) = &mut self.inline {
            let (output, heartbeat) = (self.slots.get(slot), self.process.part_heartbeat());
            let (body, note) = self
                .process
                .with_timer(|| perform(&mut **work, input, output, &mut Vec::new(), heartbeat))?;
            return Ok(JobState::Done { body, note });
        }
        let Some(worker) = worker else { return Ok(JobState::Unassigned) };
        self.slots.input(slot, input.len())?.copy_from_slice(input);
        let (ticket, address) = (self.shared.offer(slot), self.slots.get(slot).address());
        if !self.queues[worker].orders.try_push(&Order::Job(JobOrder {
            ticket,
            slot,
            address,
            input: input.len(),
        }))? {
            return Ok(JobState::Unassigned);
        }
        self.process.board().ring(self.shared.process_of(worker));
        Ok(JobState::Assigned { worker, ticket })
    }

    /// Reads the workers' reports.
    pub(super) fn collect(&mut self) -> Result<()> {
        for word in 0..self.shared.flag_words() {
            for worker in self.shared.take_flags(word) {
                while let Some(report) = self.queues[worker].reports.try_pop()? {
                    self.settle(worker, report);
                }
            }
        }
        Ok(())
    }

    fn settle(&mut self, worker: usize, Report { ticket, slot, status }: Report) {
        self.loads.set_stuck(worker, false);
        // Other tickets are void, or were reported once already, just before their worker died.
        if !matches!(self.jobs[slot], Some(Job { state: JobState::Assigned { ticket: own, .. }, .. }) if own == ticket)
        {
            return;
        }
        self.unload(slot, worker);
        let state = match status {
            ReportStatus::Done { body, note } => JobState::Done { body, note },
            ReportStatus::Broken(error) => JobState::Failed(error),
            ReportStatus::Died { death, label, saved } => match self.job(slot).budget.add(&death) {
                RestartDecision::Retry if self.retries => return self.assign(slot),
                decision => JobState::Fatal {
                    report: Box::new(DeathReport { worker, decision, death, label }),
                    saved,
                },
            },
        };
        self.set_state(slot, state);
    }
}
