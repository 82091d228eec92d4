//! The owner's part of a run: it starts the workers, reports progress, answers signals and writes
//! checkpoints, so that the learner never waits for the disk.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, Instant};

use ndarray::ArrayD;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Checkpoint, RunAddress, RunFolder, RunPlan, RunPosition, RunShared, Saved};
use crate::error::{Error, ErrorKind, Result};
use crate::log::LogSender;
use crate::process::{Body, Call, Fork, OWNER, ProcessHandle, ProcessIndex, Role, Signals, Supervisor};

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

/// What a session tells its observer.
pub(crate) enum RunEvent<'a, P> {
    Position(&'a P),
    Warning(&'a str),
    Checkpoint(&'a Path),
}

pub(crate) type Observer<'a, P> = Box<dyn FnMut(RunEvent<'_, P>) + 'a>;

/// How a session ended.
pub(crate) struct RunOutcome<P> {
    pub status: Status,
    pub position: P,
    pub restarts: u64,
}

/// The metadata and the tensors of `model.safetensors`.
type ExportedModel = (serde_json::Value, Vec<(String, ArrayD<f32>)>);

/// A run that has begun. Start its workers with `fork` or `reexec`, and then `run` it.
pub(crate) struct Session<'a, I, P> {
    /// `None` before the workers are started, and once they are gone.
    pub(super) supervisor: Option<Supervisor>,
    pub shared: RunShared<P>,
    pub(super) process: ProcessHandle,
    pub(super) plan: RunPlan,
    pub(super) roles: Vec<Role>,
    /// The learners' processes. The run is over when one ends.
    pub(super) learners: RangeInclusive<ProcessIndex>,
    pub(super) observer: Observer<'a, P>,
    /// What the newest checkpoint holds.
    pub saved: Saved<I, P>,
    pub(super) folder: RunFolder,
    pub(super) signals: Signals,
}

impl<I: Serialize + DeserializeOwned + Clone, P: RunPosition> Session<'_, I, P> {
    /// Forks workers that run `body`. Without an `interpreter` to do that, a program with threads
    /// fails with `remedy` in the message.
    pub fn fork(
        &mut self,
        interpreter: Option<&dyn Fork>,
        remedy: &str,
        mut body: impl FnMut(&RunShared<P>, &ProcessHandle) -> Result<()>,
    ) -> Result<()> {
        let body = Box::new(|process: &ProcessHandle| body(&self.shared, process));
        let supervisor =
            Supervisor::fork_by(interpreter, self.process.board(), self.roles.clone(), body, remedy)?;
        self.supervisor = Some(supervisor);
        Ok(())
    }

    /// Starts the workers from a fresh run of this executable, whatever threads the program has.
    /// The call that `body` gives must pass the address to [`RunShared::attach`] before anything slow.
    pub fn reexec(
        &mut self,
        body: impl FnOnce(RunAddress) -> Result<Call<Result<Body<'static>>>>,
    ) -> Result<()> {
        self.folder.share_lock();
        let (board, snapshot) = (self.process.board(), self.shared.snapshot.address());
        let supervisor = self.shared.log.hand_to(|log| {
            let address = RunAddress { board: board.address(), log, snapshot };
            Supervisor::reexec(board, self.roles.clone(), body(address)?)
        })?;
        self.supervisor = Some(supervisor);
        Ok(())
    }

    /// Sees the run to its end. Producers stop first, then the checkpoint is written, and the
    /// logger drains last. That order holds after an error too, and the first error is returned.
    ///
    /// `export` gets the last checkpoint, and returns the model if the run is finished.
    pub fn run(
        mut self,
        export: impl FnOnce(&Saved<I, P>, &[f32]) -> Option<ExportedModel>,
    ) -> Result<RunOutcome<P>> {
        let _log = LogSender::connect(&self.shared.log, OWNER);
        tracing::info!("starting at step {}", self.saved.position.step());
        self.process.board().describe(P::KIND, Some(&self.folder.path));
        let watched = self.watch();
        self.stop_learners();
        let saved = match self.process.board().failure() {
            Some(error) if error.kind() == ErrorKind::Model && !self.plan.checks_parameters => Err(error),
            _ => self.checkpoint(),
        };
        let status = match (watched, self.process.board().failure(), saved) {
            (Err(error), ..) | (_, Some(error), _) | (.., Err(error)) => Err(error),
            (.., Ok(values)) => self.conclude(export(&self.saved, &values)),
        };
        if let Err(error) = &status {
            tracing::error!("{error}");
        }
        self.finish_sinks();
        self.supervisor = None;
        let drained = self.shared.log.drain_here();
        let status = status?;
        drained?;
        Ok(RunOutcome { status, position: self.saved.position, restarts: self.process.board().restarts() })
    }

    /// Gives slow sinks all the time that they need, unless a signal has asked for a stop.
    fn finish_sinks(&self) {
        let log = &self.shared.log;
        while self.plan.has_sinks && self.signals.stop().is_none() && log.is_served(self.supervisor.as_ref())
        {
            if self.process.wait(|| log.finish_sinks()) {
                return;
            }
        }
    }

    fn check(&self) -> Result<()> {
        self.supervisor.as_ref().map_or(Ok(()), Supervisor::check)
    }

    /// Returns when a learner has ended, a signal asks for a stop, or something fails.
    fn watch(&mut self) -> Result<()> {
        let (mut last_checkpoint, mut shown) = (Instant::now(), None);
        loop {
            self.pass_on_notices();
            let board = self.process.board();
            if let Some(position) = self.shared.snapshot.read(&mut [])?
                && shown != Some(position.step())
            {
                shown = Some(position.step());
                let (count, loss) = position.figures();
                board.set_count(count);
                board.set_loss(loss.unwrap_or(f64::NAN));
                (self.observer)(RunEvent::Position(&position));
            }
            self.check()?;
            let has_ended = || self.learners.clone().any(|learner| board.has_ended(learner));
            if self.process.wait_at_most(TICK, || has_ended() || self.signals.stop().is_some()) {
                return Ok(());
            }
            let is_due = last_checkpoint.elapsed() >= self.plan.checkpoint_every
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
        supervisor.stop(OWNER + 1..=*self.learners.end());
        let have_ended = || self.learners.clone().all(|learner| self.process.board().has_ended(learner));
        while !self.process.wait(have_ended) && supervisor.is_running() {
            supervisor.nudge();
        }
        self.pass_on_notices();
    }

    /// Writes the learner's last snapshot, after the metrics that lead up to it. Returns its numbers.
    fn checkpoint(&mut self) -> Result<Vec<f32>> {
        let snapshot = &self.shared.snapshot;
        let mut values = vec![0.0; snapshot.value_count()];
        let position = snapshot.read_holding(&mut values)?.expect("the owner has published");
        if !values.iter().all(|value| value.is_finite()) {
            let step = position.step();
            let problem = format_args!(
                "the parameters are not finite at step {step}; the last good checkpoint is kept"
            );
            return Err(Error::new(ErrorKind::Model, problem));
        }
        // The run is worth more than its metrics, so it is saved even if they cannot be.
        let flushed = self.flush();
        let saved = Saved { identity: self.saved.identity.clone(), position };
        let path = Checkpoint::write(&self.folder.path, saved.position.step(), &saved, &values)?;
        self.saved = saved;
        tracing::info!("wrote {}", path.display());
        (self.observer)(RunEvent::Checkpoint(&path));
        flushed?;
        Ok(values)
    }

    fn flush(&mut self) -> Result<()> {
        if self.shared.log.flush(self.supervisor.as_ref())? {
            return Ok(());
        }
        if self.shared.log.is_served(self.supervisor.as_ref()) {
            self.warn("the logger does not answer, so the metrics on the disk are behind the checkpoint");
            return Ok(());
        }
        // With every process gone, this one can take the logger's place.
        let cause = self.check();
        self.supervisor = None;
        cause.and(self.shared.log.drain_here())
    }

    /// Writes the model of a finished run, and says why the run ended.
    fn conclude(&mut self, model: Option<ExportedModel>) -> Result<Status> {
        let status = match (model, self.signals.stop()) {
            (Some((metadata, tensors)), _) => {
                self.folder.write_model(&metadata, &tensors)?;
                Status::Finished
            }
            (None, Some(signal)) => Status::Interrupted(signal),
            (None, None) => {
                return Err(Error::new(ErrorKind::Process, "the learner ended before the run did"));
            }
        };
        tracing::info!("{status:?} at step {}", self.saved.position.step());
        (self.observer)(RunEvent::Position(&self.saved.position));
        Ok(status)
    }
}
