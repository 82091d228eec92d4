//! What a run's workers have in common: their way to the snapshot and the logger, and a learner's clock.

use std::fs::File;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::RunPosition;
use crate::error::{Error, ErrorKind, Result};
use crate::log::{LogAddress, LogSender, SharedLog, Sink, join_folder_lock};
use crate::process::{Board, ProcessHandle};
use crate::shm::{Address, Snapshot, SnapshotAddress};

/// The most work that a killed learner loses, unless its snapshots are so large that taking them
/// this often would cost more than `SNAPSHOT_SHARE` of its time.
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(100);
const SNAPSHOT_SHARE: f64 = 0.01;

/// What the owner shares with every worker.
pub(crate) struct RunShared<P> {
    pub(super) log: SharedLog,
    /// The position, with the parameters followed by the optimiser's state.
    pub snapshot: Snapshot<P>,
}

/// Where a supervisor that inherits nothing finds a [`RunShared`].
#[derive(Serialize, Deserialize)]
pub(crate) struct RunAddress {
    pub(super) board: Address,
    pub(super) log: LogAddress,
    pub(super) snapshot: SnapshotAddress,
}

impl<P: RunPosition> RunShared<P> {
    /// Maps what the owner has made. The file keeps the folder locked, even if the owner dies.
    pub fn attach(RunAddress { board, log, snapshot }: RunAddress) -> Result<(Self, File)> {
        let log = SharedLog::attach(log, &Board::attach(board)?)?;
        let lock = join_folder_lock(log.folder())?;
        Ok((Self { log, snapshot: Snapshot::attach(snapshot)? }, lock))
    }

    /// The life of a worker: the logger's if `process` is that, and otherwise `work`.
    pub fn serve<O>(
        &self,
        process: &ProcessHandle,
        options: &O,
        sinks: &mut [Box<dyn Sink + '_>],
        work: impl FnOnce(WorkerContext<'_, P, O>) -> Result<()>,
    ) -> Result<()> {
        let log = &LogSender::connect(&self.log, process.index());
        if process.index() == self.log.logger() {
            return self.log.serve(process, sinks);
        }
        match work(WorkerContext { process, log, options, snapshot: &self.snapshot, shared_log: &self.log }) {
            Err(error) if error.kind() == ErrorKind::Interrupted && process.should_stop() => Ok(()),
            outcome => outcome,
        }
    }
}

/// A worker's surroundings, in a run whose position is a `P` and whose options are an `O`.
pub(crate) struct WorkerContext<'a, P, O> {
    pub process: &'a ProcessHandle,
    pub log: &'a LogSender,
    pub options: &'a O,
    pub snapshot: &'a Snapshot<P>,
    pub shared_log: &'a SharedLog,
}

impl<P, O> Clone for WorkerContext<'_, P, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P, O> Copy for WorkerContext<'_, P, O> {}

impl<P: RunPosition, O> WorkerContext<'_, P, O> {
    /// The newest position. `values` is filled from the start of the snapshot's.
    pub fn read(&self, values: &mut [f32]) -> Result<P> {
        Ok(self.snapshot.read(values)?.expect("the owner publishes before it starts workers"))
    }

    /// The newest position, with a copy of the parameters and the optimiser's state.
    pub fn read_all(&self) -> Result<(P, Vec<f32>)> {
        let mut values = vec![0.0; self.snapshot.value_count()];
        Ok((self.read(&mut values)?, values))
    }

    /// Waits until `ready` holds. Returns false if the stop event came first.
    pub fn wait_for(&self, mut ready: impl FnMut() -> bool) -> bool {
        while !ready() {
            if self.process.should_stop() {
                return false;
            }
            self.process.wait(&mut ready);
        }
        true
    }

    /// Waits a moment. After the stop event it fails, with an error that ends the worker quietly.
    pub fn pause(&self) -> Result<()> {
        if self.process.wait_at_most(Duration::from_millis(1), || false) {
            return Err(Error::new(ErrorKind::Interrupted, "the run is stopping"));
        }
        Ok(())
    }
}

/// Times a learner's work, and paces the snapshots of one that keeps its parameters to itself.
pub(crate) struct LearnerClock {
    first_step: u64,
    born: Instant,
    last_lap: Instant,
    next_snapshot: Instant,
}

impl LearnerClock {
    /// The clock of a learner that starts from `position`.
    pub fn new(position: &impl RunPosition) -> Self {
        let now = Instant::now();
        Self { first_step: position.step(), born: now, last_lap: now, next_snapshot: now }
    }

    /// The seconds since the last call.
    pub fn lap(&mut self) -> f64 {
        let started = std::mem::replace(&mut self.last_lap, Instant::now());
        (self.last_lap - started).as_secs_f64()
    }

    /// Publishes a snapshot if one was due at the last lap, and returns whether it did. A new learner
    /// takes them more often, so that it gets on even if it is soon killed too.
    pub fn snapshot_if_due<P: RunPosition, O>(
        &mut self,
        context: WorkerContext<'_, P, O>,
        position: &P,
        values: &[f32],
    ) -> Result<bool> {
        if self.last_lap < self.next_snapshot || position.step() == self.first_step {
            return Ok(false);
        }
        let started = Instant::now();
        context.snapshot.publish(position, values)?;
        context.process.progress();
        let now = Instant::now();
        let interval = SNAPSHOT_INTERVAL.max((now - started).div_f64(SNAPSHOT_SHARE));
        self.next_snapshot = now + interval.min(now - self.born);
        Ok(true)
    }
}
