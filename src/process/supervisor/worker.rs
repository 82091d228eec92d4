//! What the supervisor remembers of one worker between two looks at the status board.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use nix::unistd::Pid;

use crate::process::board::handle::MAX_SLEEP;
use crate::process::{Board, Cause, ProcessIndex, RestartBudget, Role};

pub(in crate::process) struct Worker {
    pub role: Role,
    pub process: ProcessIndex,
    pub pid: Option<Pid>,
    pub budget: RestartBudget,
    pub progress: u64,
    beat: u64,
    /// Whether the worker was waiting for a peer when its beat was read.
    pub is_waiting: bool,
    /// How long the worker's beat has not changed. Like `stopping`, this leaves out time spent suspended.
    pub quiet: Duration,
    /// How often that silence has been reported.
    pub warnings: u32,
    /// The time since the worker's stop event or its `kill_reason` was first seen.
    pub stopping: Option<Duration>,
    /// Why the supervisor killed the worker.
    pub kill_reason: Option<Cause>,
}

impl Worker {
    pub fn new(role: Role, process: ProcessIndex) -> Self {
        Self {
            role,
            process,
            pid: None,
            budget: RestartBudget::default(),
            progress: 0,
            beat: 0,
            is_waiting: false,
            quiet: Duration::ZERO,
            warnings: 0,
            stopping: None,
            kill_reason: None,
        }
    }

    pub fn name(&self, board: &Board) -> String {
        board.role(self.process).unwrap_or_else(|| self.role.clone()).name
    }

    pub fn deadline(&self, board: &Board) -> Option<Duration> {
        let own = Some(board.entry(self.process).deadline.load(Relaxed)).filter(|&limit| limit != 0);
        own.map(Duration::from_millis).or(self.role.deadline)
    }

    /// Adds `elapsed` to its time on one item, unless it has gone on to another.
    pub fn follow_beat(&mut self, board: &Board, elapsed: Duration) {
        let activity = &board.entry(self.process).activity;
        self.is_waiting = activity.waiting.load(Acquire) != 0;
        let beat = activity.beat.load(Relaxed);
        self.quiet += elapsed;
        if std::mem::replace(&mut self.beat, beat) != beat {
            (self.quiet, self.warnings) = (Duration::ZERO, 0);
        }
    }

    /// The worker's deadline, if it has passed that.
    pub fn missed_deadline(&self, board: &Board) -> Option<Duration> {
        // A healthy waiter beats once in each `MAX_SLEEP`.
        let slack = if self.is_waiting { 4 * MAX_SLEEP } else { Duration::ZERO };
        self.deadline(board).filter(|&limit| self.quiet > limit.saturating_add(slack))
    }

    /// Counts `elapsed` towards its end, apart from the first, which began before it was told.
    pub fn time_stopping(&mut self, elapsed: Duration) -> Duration {
        *self.stopping.insert(self.stopping.map_or(Duration::ZERO, |before| before + elapsed))
    }
}
