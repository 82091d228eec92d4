//! The owner's part of a run: it reports progress, answers signals and writes checkpoints, so that
//! the learner never waits for the disk.

use std::time::{Duration, Instant};

use serde_json::json;

use super::position::{Position, Saved};
use super::{Event, Progress, Status, Summary};
use crate::error::{Error, ErrorKind, Result};
use crate::log::Hub;
use crate::model::Model;
use crate::process::{Seat, Signals, Supervisor};
use crate::run::{Checkpoint, MODEL_FILE, RunFolder, TensorFile};
use crate::shm::Snapshot;

const TICK: Duration = Duration::from_millis(100);

pub(super) struct Session<'a, 'o> {
    pub folder: &'a RunFolder,
    pub hub: &'a Hub,
    pub snapshot: &'a Snapshot<Position>,
    /// `None` once every other process is gone.
    pub supervisor: Option<Supervisor>,
    pub seat: Seat,
    /// The learner's seat. The prefetchers' come before it.
    pub learner: usize,
    pub signals: &'a Signals,
    pub observer: Box<dyn FnMut(Event<'_>) + 'o>,
    pub total_steps: u64,
    pub epochs: u64,
    pub checkpoint_every: Duration,
    /// What the newest checkpoint holds.
    pub saved: Saved,
}

impl Session<'_, '_> {
    /// Sees the run to its end. Producers stop first, then the checkpoint is written, and the
    /// logger drains last. That order holds after an error too, and the first error is returned.
    pub fn run(mut self, model: &dyn Model) -> Result<Summary> {
        tracing::info!("starting at step {} of {}", self.saved.position.step, self.total_steps);
        let watched = self.watch();
        self.stop_learner();
        let saved = self.checkpoint();
        let failure = self.seat.board().failure().map_or(Ok(()), Err);
        let outcome = watched.and(failure).and(saved).and_then(|values| self.conclude(model, &values));
        if let Err(error) = &outcome {
            tracing::error!("{error}");
        }
        self.supervisor = None;
        let drained = self.hub.drain_here();
        outcome.and_then(|summary| drained.map(|()| summary))
    }

    fn check(&self) -> Result<()> {
        self.supervisor.as_ref().map_or(Ok(()), Supervisor::check)
    }

    /// Returns when the learner has ended, a signal asks for a stop, or something fails.
    fn watch(&mut self) -> Result<()> {
        let (mut last_checkpoint, mut shown) = (Instant::now(), None);
        loop {
            self.pass_on_notices();
            let position = self.snapshot.read(&mut [])?.filter(|position| Some(position.step) != shown);
            match position {
                Some(position) => {
                    shown = Some(position.step);
                    (self.observer)(Event::Progress(&Progress::at(&position, self.total_steps)));
                }
                None => self.supervisor.iter().for_each(Supervisor::nudge),
            }
            self.check()?;
            let (board, signals, learner) = (self.seat.board(), self.signals, self.learner);
            let is_over = || board.has_ended(learner) || signals.stop().is_some();
            if self.seat.wait_at_most(TICK, is_over) {
                return Ok(());
            }
            let is_due =
                last_checkpoint.elapsed() >= self.checkpoint_every && shown != Some(self.saved.position.step);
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
        (self.observer)(Event::Warning(text));
    }

    /// Lets the learner finish its step. Prefetchers are not waited for: one may be stuck.
    fn stop_learner(&mut self) {
        let Some(supervisor) = &self.supervisor else { return };
        supervisor.stop(1..=self.learner);
        while !self.seat.wait(|| self.seat.board().has_ended(self.learner)) && supervisor.is_running() {
            supervisor.nudge();
        }
        self.pass_on_notices();
    }

    /// Writes the learner's last snapshot, after the metrics that lead up to it. Returns its numbers.
    fn checkpoint(&mut self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.snapshot.value_count()];
        let position = self.snapshot.read(&mut values)?.expect("the owner publishes before it forks");
        if !values.iter().all(|value| value.is_finite()) {
            let problem = format_args!("the parameters are not finite at step {}", position.step);
            return Err(Error::new(
                ErrorKind::Model,
                format_args!("{problem}; the last good checkpoint is kept"),
            ));
        }
        // The run is worth more than its metrics, so it is saved even if they cannot be.
        let flushed = self.flush();
        let saved = Saved { identity: self.saved.identity.clone(), position };
        let path = Checkpoint::write(&self.folder.path, saved.position.step, &saved, &values)?;
        self.saved = saved;
        tracing::info!("wrote {}", path.display());
        (self.observer)(Event::Checkpoint(&path));
        flushed.map(|()| values)
    }

    fn flush(&mut self) -> Result<()> {
        let is_served =
            || self.supervisor.as_ref().is_some_and(Supervisor::is_running) && self.hub.has_logger();
        if self.hub.flush(&is_served)? {
            return Ok(());
        }
        if is_served() {
            self.warn("the logger does not answer, so the metrics on the disk are behind the checkpoint");
            return Ok(());
        }
        // With every process gone, this one can take the logger's place.
        let cause = self.check();
        self.supervisor = None;
        cause.and(self.hub.drain_here())
    }

    fn conclude(&mut self, model: &dyn Model, values: &[f32]) -> Result<Summary> {
        let Saved { identity, position } = &self.saved;
        let status = if position.is_finished(self.epochs) {
            let exported = model.export(&values[..identity.parameters]);
            let arrays: Vec<_> = exported.iter().map(|(_, array)| array.as_standard_layout()).collect();
            let tensors = exported.iter().zip(&arrays).map(|((name, _), array)| {
                (name.as_str(), array.shape(), array.as_slice().expect("the layout is standard"))
            });
            let header = json!({"model": identity.model});
            TensorFile::write(&self.folder.path.join(MODEL_FILE), &header, &tensors.collect::<Vec<_>>())?;
            Status::Finished
        } else {
            let unexplained = || Error::new(ErrorKind::Process, "the learner ended before the last epoch");
            Status::Interrupted(self.signals.stop().ok_or_else(unexplained)?)
        };
        let phases = position.seconds.named().map(|(phase, seconds)| format!("{phase} {seconds:.3} s"));
        tracing::info!("{status:?} at step {}; time per phase: {}", position.step, phases.join(", "));
        let progress = Progress::at(position, self.total_steps);
        (self.observer)(Event::Progress(&progress));
        Ok(Summary { status, progress, restarts: self.seat.board().restarts() })
    }
}
