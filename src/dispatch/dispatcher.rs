//! The ledger of a pool's jobs.
//!
//! A job gets its slot when it is submitted and keeps it through every retry, so the oldest job
//! never waits for memory that younger ones hold, and ordered delivery cannot deadlock.

use std::collections::VecDeque;
use std::ops::Range;

use super::queues::{Order, Report, Status};
use super::slots::Slots;
use super::worker::perform;
use super::{Work, WorkerQueues};
use crate::error::{Error, Result};
use crate::process::{Attachment, BoardKind, Death, OWNER, ProcessHandle, RestartBudget, RestartDecision};
use crate::shm::{Consumer, Lease, Producer};

/// How a job ended.
pub enum Outcome {
    /// It ran to its end.
    Done {
        /// The worker's output, and then its note.
        bytes: Lease,
        /// Where the note starts.
        note: usize,
    },
    /// It kept killing its workers.
    Fatal(DeathReport),
    /// It could not be run.
    Failed(Error),
}

/// The last of the deaths that a job caused.
pub struct DeathReport {
    /// The worker that died last.
    pub lane: usize,
    /// Why the job is given up.
    pub decision: RestartDecision,
    /// How that worker died.
    pub death: Death,
    /// What [`Work::describe`] said about it.
    pub label: Option<String>,
}

enum State {
    /// No lane had room for it.
    Unassigned,
    Assigned {
        lane: usize,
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
    /// Kept here because the output overwrites it in the slot.
    input: Vec<u8>,
    slot: usize,
    /// The only lane that may run it.
    pin: Option<usize>,
    budget: RestartBudget,
    state: State,
}

/// A job that has been taken from the ledger.
pub(crate) struct Taken {
    pub key: u64,
    pub input: Vec<u8>,
    pub outcome: Outcome,
    /// What the job saved before its worker died. Only a dispatcher that does not retry keeps it.
    pub saved: Option<Lease>,
}

struct Lane {
    orders: Producer<Order>,
    reports: Consumer<Report>,
    /// The jobs assigned to it.
    load: usize,
    /// How far its orders were released at the last `unstick`, if it had any.
    seen: Option<u64>,
    /// They had not moved since the one before.
    was_stuck: bool,
}

impl Lane {
    fn is_stuck(&self) -> bool {
        self.was_stuck && self.seen == Some(self.orders.released())
    }

    fn is_idle(&self) -> bool {
        self.load == 0 && !self.is_stuck()
    }
}

/// The consumer's side of a pool. Nothing in it blocks for longer than one nap.
pub struct Dispatcher {
    shared: WorkerQueues,
    process: ProcessHandle,
    lanes: Vec<Lane>,
    /// Does the work in this process when there are no workers.
    inline: Option<Box<dyn Work + Send>>,
    jobs: VecDeque<Job>,
    slots: Slots,
    window: usize,
    /// Whether it retries a job whose worker died. If not, every death is an [`Outcome::Fatal`].
    pub(crate) retries: bool,
}

impl Dispatcher {
    /// Takes over `shared`, voiding the orders of any dispatcher before it. At most `window` jobs
    /// are under way, in slots that start with `slot_size` bytes.
    pub fn new(shared: &WorkerQueues, process: ProcessHandle, window: usize, slot_size: usize) -> Self {
        shared.withdraw_all();
        if shared.shape.workers > 0 {
            process
                .board()
                .set_attachment(Attachment::WorkerQueues, &(shared.address(), shared.shape.first, window));
        }
        let lane = |n| Lane {
            orders: shared.orders(n).producer(),
            reports: shared.reports(n).consumer(),
            load: 0,
            seen: None,
            was_stuck: false,
        };
        Self {
            shared: shared.clone(),
            process,
            lanes: (0..shared.shape.workers).map(lane).collect(),
            inline: None,
            jobs: VecDeque::with_capacity(window),
            slots: Slots::new(shared, window, slot_size),
            window,
            retries: true,
        }
    }

    /// Makes a pool with no lanes do each job as it is submitted.
    pub fn work_inline(&mut self, work: Box<dyn Work + Send>) {
        self.inline = Some(work);
    }

    /// The consumer's seat.
    pub fn process(&self) -> &ProcessHandle {
        &self.process
    }

    /// Says on the board what the pool is for, unless it is only a part of a run.
    pub fn describe(&self, kind: BoardKind) {
        if self.process.index() == OWNER {
            self.process.board().describe(kind, None);
        }
    }

    /// Likewise adds to what it has delivered.
    pub fn count(&self, more: usize) {
        if self.process.index() == OWNER {
            self.process.board().count(more as u64);
        }
    }

    /// Whether another job may be submitted.
    pub fn has_room(&self) -> bool {
        self.jobs.len() < self.window
    }

    /// Whether every submitted job has been taken.
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// The keys of the jobs that have not been taken, in order.
    pub fn keys(&self) -> impl Iterator<Item = u64> {
        self.jobs.iter().map(|job| job.key)
    }

    /// Whether jobs are done at once, in this process.
    pub fn is_inline(&self) -> bool {
        self.inline.is_some()
    }

    /// Adds a job, taking `input` unless it fails. Jobs with lower keys are taken first.
    pub fn submit(&mut self, key: u64, input: &mut Vec<u8>) -> Result<()> {
        self.submit_to(None, key, input)
    }

    /// Like `submit`, for a job that only the worker of lane `pin` may run, retries included.
    pub fn submit_to(&mut self, pin: Option<usize>, key: u64, input: &mut Vec<u8>) -> Result<()> {
        self.collect()?;
        self.enter(pin, key, input)
    }

    /// Like `submit_to`, but it leaves the reports where a waiter sees them.
    pub(crate) fn enter(&mut self, pin: Option<usize>, key: u64, input: &mut Vec<u8>) -> Result<()> {
        assert!(self.has_room());
        let slot = self.slots.reserve(pin.or_else(|| self.lightest_lane()).unwrap_or(0))?;
        let (input, budget) = (std::mem::take(input), RestartBudget::default());
        let index = self.jobs.partition_point(|job| job.key <= key);
        self.jobs.insert(index, Job { key, input, slot, pin, budget, state: State::Unassigned });
        self.assign(index);
        Ok(())
    }

    /// Removes the first finished job whose key is in `keys`, and returns its key and input too.
    pub fn take(&mut self, keys: Range<u64>) -> Result<Option<(u64, Vec<u8>, Outcome)>> {
        Ok(self.take_whole(keys)?.map(|Taken { key, input, outcome, .. }| (key, input, outcome)))
    }

    /// Like `take`, with what a job saved before its worker died.
    pub(crate) fn take_whole(&mut self, keys: Range<u64>) -> Result<Option<Taken>> {
        self.collect()?;
        let is_over = |job: &Job| !matches!(job.state, State::Unassigned | State::Assigned { .. });
        let index = self.jobs.iter().position(|job| keys.contains(&job.key) && is_over(job));
        let Some(Job { key, input, slot, state, .. }) = index.and_then(|index| self.jobs.remove(index))
        else {
            return Ok(None);
        };
        self.shared.mark_filled(slot, None);
        let (outcome, saved) = match state {
            State::Done { body, note } => match self.slots.lease(slot, body + note) {
                Ok(bytes) => (Outcome::Done { bytes, note: body }, None),
                Err(error) => (Outcome::Failed(error), None),
            },
            State::Fatal { report, saved } if saved > 0 && !self.retries => {
                match self.slots.lease(slot, saved) {
                    Ok(bytes) => (Outcome::Fatal(*report), Some(bytes)),
                    Err(error) => (Outcome::Failed(error), None),
                }
            }
            // There is no telling how much the worker wrote.
            State::Fatal { report, .. } => {
                self.slots.discard(slot);
                (Outcome::Fatal(*report), None)
            }
            State::Failed(error) => {
                self.slots.discard(slot);
                (Outcome::Failed(error), None)
            }
            State::Unassigned | State::Assigned { .. } => unreachable!("the job is over"),
        };
        Ok(Some(Taken { key, input, outcome, saved }))
    }

    /// Waits once for a report or the stop event. After false, check that the workers are alive.
    pub fn wait(&mut self) -> bool {
        self.rebalance(2);
        let woken = self.process.wait(|| self.lanes.iter().any(|lane| lane.reports.is_ready()));
        if !woken {
            // A worker that has not started its only order in a whole nap is stuck.
            self.rebalance(1);
        }
        woken
    }

    /// Forgets every job.
    pub fn clear(&mut self) {
        self.shared.withdraw_all();
        self.jobs.clear();
        self.slots.retire_all();
        self.lanes.iter_mut().for_each(|lane| lane.load = 0);
    }

    /// Sends every worker a poison pill. No job may be under way, since none could be retried.
    pub fn dismiss(&mut self) {
        assert!(self.is_empty());
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            // A worker whose ring is full is stuck, and is left to the stop event.
            let _ = lane.orders.try_push(&Order::Pill);
            self.process.board().ring(self.shared.shape.first + index);
        }
    }

    pub(crate) fn shared(&self) -> &WorkerQueues {
        &self.shared
    }

    pub(crate) fn slots(&mut self) -> &mut Slots {
        &mut self.slots
    }

    /// Removes a job unless a worker has started it. Returns whether it did.
    pub(crate) fn withdraw(&mut self, key: u64) -> bool {
        let Some(index) = self.jobs.iter().position(|job| job.key == key) else { return false };
        let slot = self.jobs[index].slot;
        match self.jobs[index].state {
            State::Unassigned => {}
            State::Assigned { lane, ticket } if self.shared.withdraw(slot, ticket) => {
                self.lanes[lane].load -= 1
            }
            _ => return false,
        }
        self.jobs.remove(index);
        self.slots.free(slot);
        true
    }

    /// The key, the lane and the starting time of each job that a worker is on.
    pub(crate) fn running(&self) -> impl Iterator<Item = (u64, usize, u64)> {
        self.jobs.iter().filter_map(|job| match job.state {
            State::Assigned { lane, .. } => Some((job.key, lane, self.shared.started(job.slot)?)),
            _ => None,
        })
    }

    pub(crate) fn has_idle_lane(&self) -> bool {
        self.lightest_lane().is_some_and(|lane| self.lanes[lane].is_idle())
    }

    /// Takes the waiting orders from each worker that has finished none since the last call. It gets no
    /// more until it does, unless all are in that state.
    pub(crate) fn unstick(&mut self) {
        for lane in &mut self.lanes {
            let released = Some(lane.orders.released());
            lane.was_stuck = lane.seen == released;
            lane.seen = released.filter(|_| lane.load > 0 || lane.was_stuck);
        }
        self.reassign(|pool, lane| {
            lane.is_stuck() && pool.lightest_lane().is_some_and(|other| !pool.lanes[other].is_stuck())
        });
    }

    fn lightest_lane(&self) -> Option<usize> {
        let open = self.lanes.iter().enumerate().filter(|(_, lane)| !lane.orders.is_filling());
        open.min_by_key(|(_, lane)| (lane.is_stuck(), lane.load)).map(|(index, _)| index)
    }

    fn assign(&mut self, index: usize) {
        self.jobs[index].state = self.try_assign(index).unwrap_or_else(State::Failed);
    }

    fn try_assign(&mut self, index: usize) -> Result<State> {
        let job = &self.jobs[index];
        let lane = job.pin.or_else(|| self.lightest_lane());
        if let Some(work) = &mut self.inline {
            let slot = self.slots.get(job.slot);
            let (body, note) = self.process.with_timer(|| {
                perform(&mut **work, &job.input, slot, &mut Vec::new(), self.process.part_heartbeat())
            })?;
            return Ok(State::Done { body, note });
        }
        let Some(lane) = lane else { return Ok(State::Unassigned) };
        self.slots.input(job.slot, job.input.len())?.copy_from_slice(&job.input);
        let (ticket, address) = (self.shared.offer(job.slot), self.slots.get(job.slot).address());
        let order = Order::Job { ticket, slot: job.slot, address, input: job.input.len() };
        if !self.lanes[lane].orders.try_push(&order)? {
            return Ok(State::Unassigned);
        }
        self.lanes[lane].load += 1;
        self.process.board().ring(self.shared.shape.first + lane);
        Ok(State::Assigned { lane, ticket })
    }

    /// Enters the workers' reports in the ledger.
    fn collect(&mut self) -> Result<()> {
        for lane in 0..self.lanes.len() {
            while let Some(Report { ticket, status }) = self.lanes[lane].reports.try_pop()? {
                let is_its_job =
                    |job: &Job| matches!(job.state, State::Assigned { ticket: own, .. } if own == ticket);
                // Other tickets are void, or were reported just before their worker died.
                if let Some(index) = self.jobs.iter().position(is_its_job) {
                    self.lanes[lane].load -= 1;
                    self.settle(index, lane, status);
                }
            }
        }
        Ok(())
    }

    fn settle(&mut self, index: usize, lane: usize, status: Status) {
        let job = &mut self.jobs[index];
        job.state = match status {
            Status::Done { body, note } => State::Done { body, note },
            Status::Broken(error) => State::Failed(error),
            Status::Died { death, label, saved } => match job.budget.add(&death) {
                RestartDecision::Retry if self.retries => return self.assign(index),
                decision => {
                    State::Fatal { report: Box::new(DeathReport { lane, decision, death, label }), saved }
                }
            },
        };
    }

    /// Gives idle workers the unstarted orders of lanes that have at least `backlog` jobs.
    pub(crate) fn rebalance(&mut self, backlog: usize) {
        self.reassign(|pool, lane| lane.load >= backlog && pool.has_idle_lane());
    }

    /// Finds lanes for jobs that have none, and for the unstarted ones of lanes that `should_shed` them.
    fn reassign(&mut self, should_shed: impl Fn(&Self, &Lane) -> bool) {
        for index in 0..self.jobs.len() {
            let job = &self.jobs[index];
            match job.state {
                State::Unassigned => self.assign(index),
                State::Assigned { lane, ticket }
                    if job.pin.is_none()
                        && should_shed(self, &self.lanes[lane])
                        && self.shared.withdraw(job.slot, ticket) =>
                {
                    // Lowering the load only afterwards keeps the job from going straight back.
                    self.assign(index);
                    self.lanes[lane].load -= 1;
                }
                _ => {}
            }
        }
    }
}
