//! What becomes of a step that fails or crashes.

use std::sync::atomic::Ordering::Relaxed;

use super::{FLUSH, Runner};
use crate::error::{BoxError, Error, ReadError, Result, attempt_read};
use crate::pipeline::config::Policy;
use crate::pipeline::{Item, Routine, Turn};
use crate::process::{clock, warn};
use crate::shm::encode;

/// The crashes on one step that convict it.
const FAULTS: u32 = 3;
/// With this many errors in a row, or a hundredth as many convictions, nothing more is skipped.
const STREAK: u32 = 1000;

impl Runner<'_> {
    /// Counts the predecessor's death against the step that it was in, if that was this routine's.
    pub(super) fn hold_inquest(&mut self) -> Result<()> {
        let step = self.ledger.busy().swap(0, Relaxed);
        let Some(death) = self.process.predecessor().filter(|death| step != 0 && !death.is_from_outside())
        else {
            return Ok(());
        };
        let faults = if self.commit.suspect.0 == step { self.commit.suspect.1 + 1 } else { 1 };
        self.commit.suspect = (step, faults);
        if faults >= FAULTS {
            self.commit.convicts.push((step, format!("{} {faults} times", death.cause)));
        }
        // The policy decides about this step, so the supervisor must not give up first.
        self.process.progress();
        self.ledger.commit.publish(&self.commit, &[])
    }

    /// Runs the routine's code under the policy, and stages what it emits. Returns false if it is skipped.
    pub(super) fn perform(
        &mut self,
        step: u64,
        turn: &mut Turn,
        code: impl FnOnce(&mut dyn Routine, &mut Turn) -> Result<(), BoxError>,
    ) -> Result<bool> {
        let (label, started) = (turn.item.as_ref().and_then(Item::label), clock());
        let conviction = self
            .commit
            .convicts
            .extract_if(.., |(convict, _)| *convict == step)
            .last()
            .map(|(_, story)| story);
        let weight = if conviction.is_some() { STREAK / 10 } else { 1 };
        self.ledger.busy().store(step, Relaxed);
        let routine = self.routine.as_deref_mut().expect("it has not finished");
        let outcome =
            conviction.map_or_else(|| attempt_read(|| code(routine, turn)), |story| Err(story.into()));
        self.ledger.busy().store(0, Relaxed);
        let (now, born) = (clock(), self.born.unwrap_or(started));
        if step != FLUSH {
            self.ledger.step_times().add(now - started);
        }
        if let Err(problem) = outcome {
            let place = if step == FLUSH {
                "in its flush".to_owned()
            } else {
                format!("on {}", label.unwrap_or(format!("item {}", turn.number)))
            };
            let error = self.failure(format_args!("{place} {problem}"));
            (self.commit.streak, self.commit.skipped) =
                (self.commit.streak + weight, self.commit.skipped + 1);
            return match self.spec.on_error {
                _ if step == FLUSH || turn.is_last || matches!(problem, ReadError::Unavailable { .. }) => {
                    Err(error)
                }
                Policy::Stop => Err(Error::new(
                    error.kind(),
                    format_args!("{error}\nset on_error = \"skip\" to go on without it"),
                )),
                Policy::Skip if self.commit.streak >= STREAK => {
                    Err(Error::new(error.kind(), format_args!("{error}\nas did too many before it")))
                }
                Policy::Skip => Ok(false).inspect(|_| warn(&format!("{error}; skipping it"))),
            };
        }
        self.commit.streak = 0;
        if self.outputs.is_empty() && step != FLUSH {
            self.ledger.latencies().add(now - born);
        }
        for item in &turn.emitted {
            encode(&(born, item), &mut self.scratch)?;
            let mut open = self.outputs.iter_mut().filter(|(end, _)| !end.is_severed);
            let staged = open.try_for_each(|(_, writer)| writer.stage(&[&self.scratch]));
            staged.map_err(|cause| self.failure(format_args!("cannot emit: {cause}")))?;
        }
        Ok(true)
    }
}
