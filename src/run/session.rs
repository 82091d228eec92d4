//! The owner's part of a run: it reports progress, answers signals and writes checkpoints, so that
//! the learner never waits for the disk.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{CONFIG_FILE, Checkpoint, MACHINE_FILE, RunFolder};
use crate::error::{Error, ErrorKind, Result};
use crate::log::{SharedLog, machine_facts};
use crate::model::vector_instructions;
use crate::process::{BoardKind, ProcessHandle, Signals, Supervisor};
use crate::shm::Snapshot;

const TICK: Duration = Duration::from_millis(100);

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The work is done, and `model.safetensors` is written.
    Finished,
    /// The signal with this number stopped it, and a checkpoint is written.
    Interrupted(i32),
}

/// The state in a checkpoint: what must be the same for the run to go on, and how far it has got.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved<I, P> {
    pub identity: I,
    pub position: P,
}

impl RunFolder {
    /// Records the settings and the machine, and returns the checkpoint that was `found`. Without one,
    /// it writes the first.
    pub(crate) fn begin<S: Serialize + DeserializeOwned>(
        &self,
        config: Option<&str>,
        found: Option<Checkpoint<S>>,
        first: impl FnOnce() -> (S, Vec<f32>),
    ) -> Result<(S, Vec<f32>)> {
        config.iter().try_for_each(|text| self.write_text(CONFIG_FILE, text))?;
        self.write_text(MACHINE_FILE, &format!("{:#}\n", machine_facts(vector_instructions())))?;
        if let Some(Checkpoint { state, values }) = found {
            return Ok((state, values));
        }
        let (state, values) = first();
        Checkpoint::write(&self.path, 0, &state, &values).map(|_| (state, values))
    }
}

/// How far a learner has got.
pub(crate) trait RunPosition: Serialize + DeserializeOwned {
    const KIND: BoardKind;

    fn step(&self) -> u64;

    /// For the status board: what has been learnt from, and how well that goes.
    fn figures(&self) -> (u64, Option<f64>);
}

/// What a session tells its observer.
pub(crate) enum RunEvent<'a, P> {
    Position(&'a P),
    Warning(&'a str),
    Checkpoint(&'a Path),
}

/// How a session ended.
pub(crate) struct RunOutcome<P> {
    pub status: Status,
    pub position: P,
    pub restarts: u64,
}

pub(crate) struct Session<'a, I, P> {
    pub folder: &'a RunFolder,
    pub shared_log: &'a SharedLog,
    pub snapshot: &'a Snapshot<P>,
    /// `None` once every other process is gone.
    pub supervisor: Option<Supervisor>,
    pub process: ProcessHandle,
    /// The learners' seats. The run is over when one ends. Those of the processes that feed them come first.
    pub learners: RangeInclusive<usize>,
    /// Whether parameters are published only once they have given a finite loss. If not, the model's
    /// failure leaves the last checkpoint the newest.
    pub is_vetted: bool,
    pub has_sinks: bool,
    pub signals: &'a Signals,
    pub observer: &'a mut dyn FnMut(RunEvent<'_, P>),
    pub checkpoint_every: Duration,
    /// What the newest checkpoint holds.
    pub saved: Saved<I, P>,
}

impl<I: Serialize + DeserializeOwned + Clone, P: RunPosition> Session<'_, I, P> {
    /// Sees the run to its end. Producers stop first, then the checkpoint is written, and the
    /// logger drains last. That order holds after an error too, and the first error is returned.
    ///
    /// `conclude` gets the last checkpoint, writes the model if the run is finished, and returns whether it is.
    pub fn run(
        mut self,
        conclude: impl FnOnce(&Saved<I, P>, &[f32]) -> Result<bool>,
    ) -> Result<RunOutcome<P>> {
        tracing::info!("starting at step {}", self.saved.position.step());
        self.process.board().set_count(self.saved.position.figures().0);
        self.process.board().describe(P::KIND, Some(&self.folder.path));
        let watched = self.watch();
        self.stop_learners();
        let spoilt = self
            .process
            .board()
            .failure()
            .filter(|error| error.kind() == ErrorKind::Model && !self.is_vetted);
        let saved = spoilt.map_or_else(|| self.checkpoint(), Err);
        let failure = self.process.board().failure().map_or(Ok(()), Err);
        let outcome =
            watched.and(failure).and(saved).and_then(|values| self.status(conclude(&self.saved, &values)?));
        if let Err(error) = &outcome {
            tracing::error!("{error}");
        }
        self.finish_sinks();
        self.supervisor = None;
        let drained = self.shared_log.drain_here();
        let (position, restarts) = (self.saved.position, self.process.board().restarts());
        outcome.and_then(|status| drained.map(|()| RunOutcome { status, position, restarts }))
    }

    /// Slow sinks get all the time that they need, unless a signal has asked for a stop.
    fn finish_sinks(&self) {
        let Some(supervisor) = &self.supervisor else { return };
        let can_wait =
            || self.signals.stop().is_none() && supervisor.is_running() && self.shared_log.has_logger();
        while self.has_sinks && can_wait() && !self.process.wait(|| self.shared_log.finish_sinks()) {}
    }

    fn check(&self) -> Result<()> {
        self.supervisor.as_ref().map_or(Ok(()), Supervisor::check)
    }

    /// Returns when a learner has ended, a signal asks for a stop, or something fails.
    fn watch(&mut self) -> Result<()> {
        let (mut last_checkpoint, mut shown) = (Instant::now(), None);
        loop {
            self.pass_on_notices();
            let position = self.snapshot.read(&mut [])?.filter(|position| Some(position.step()) != shown);
            if let Some(position) = position {
                shown = Some(position.step());
                let (count, loss) = position.figures();
                self.process.board().set_count(count);
                self.process.board().set_loss(loss.unwrap_or(f64::NAN));
                (self.observer)(RunEvent::Position(&position));
            }
            self.check()?;
            let (board, signals) = (self.process.board(), self.signals);
            let is_over =
                || self.learners.clone().any(|process| board.has_ended(process)) || signals.stop().is_some();
            if self.process.wait_at_most(TICK, is_over) {
                return Ok(());
            }
            let is_due = last_checkpoint.elapsed() >= self.checkpoint_every
                && shown != Some(self.saved.position.step());
            if self.signals.take_checkpoint() || is_due {
                self.checkpoint()?;
                last_checkpoint = Instant::now();
            }
        }
    }

    fn pass_on_notices(&mut self) {
        while let Some(notice) = self.supervisor.as_mut().and_then(Supervisor::notice) {
            self.warn(&notice);
        }
    }

    fn warn(&mut self, text: &str) {
        tracing::warn!("{text}");
        (self.observer)(RunEvent::Warning(text));
    }

    /// Lets the learners finish their step. Their feeders are not waited for: one may be stuck.
    fn stop_learners(&mut self) {
        let Some(supervisor) = &self.supervisor else { return };
        supervisor.stop(1..=*self.learners.end());
        let have_ended = || self.learners.clone().all(|process| self.process.board().has_ended(process));
        while !self.process.wait(have_ended) && supervisor.is_running() {
            supervisor.nudge();
        }
        self.pass_on_notices();
    }

    /// Writes the learner's last snapshot, after the metrics that lead up to it. Returns its numbers.
    fn checkpoint(&mut self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.snapshot.value_count()];
        let position = self.snapshot.read_holding(&mut values)?.expect("the owner publishes before it forks");
        if !values.iter().all(|value| value.is_finite()) {
            let problem = format_args!("the parameters are not finite at step {}", position.step());
            return Err(Error::new(
                ErrorKind::Model,
                format_args!("{problem}; the last good checkpoint is kept"),
            ));
        }
        // The run is worth more than its metrics, so it is saved even if they cannot be.
        let flushed = self.flush();
        let saved = Saved { identity: self.saved.identity.clone(), position };
        let path = Checkpoint::write(&self.folder.path, saved.position.step(), &saved, &values)?;
        self.saved = saved;
        tracing::info!("wrote {}", path.display());
        (self.observer)(RunEvent::Checkpoint(&path));
        flushed.map(|()| values)
    }

    fn flush(&mut self) -> Result<()> {
        let is_served =
            || self.supervisor.as_ref().is_some_and(Supervisor::is_running) && self.shared_log.has_logger();
        if self.shared_log.flush(&is_served)? {
            return Ok(());
        }
        if is_served() {
            self.warn("the logger does not answer, so the metrics on the disk are behind the checkpoint");
            return Ok(());
        }
        // With every process gone, this one can take the logger's place.
        let cause = self.check();
        self.supervisor = None;
        cause.and(self.shared_log.drain_here())
    }

    fn status(&mut self, is_finished: bool) -> Result<Status> {
        let unexplained = || Error::new(ErrorKind::Process, "the learner ended before the run did");
        let status = match is_finished {
            true => Status::Finished,
            false => Status::Interrupted(self.signals.stop().ok_or_else(unexplained)?),
        };
        tracing::info!("{status:?} at step {}", self.saved.position.step());
        (self.observer)(RunEvent::Position(&self.saved.position));
        Ok(status)
    }
}
