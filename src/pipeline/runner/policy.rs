//! What becomes of a step that fails or crashes.

use std::sync::atomic::Ordering::Relaxed;

use super::{FLUSH, Runner};
use crate::error::{BoxError, Error, ReadError, Result, attempt_read};
use crate::pipeline::config::ErrorPolicy;
use crate::pipeline::{Item, Routine, Turn};
use crate::process::{clock, warn};
use crate::shm::encode;

/// The crashes on one step that convict it.
const FAULTS: u32 = 3;
/// With this many errors in a row, or a hundredth as many convictions, nothing more is skipped.
const MAX_ERROR_STREAK: u32 = 1000;

impl Runner<'_> {
    /// Counts the predecessor's death against the step that it was in, if that was this routine's.
    pub(super) fn count_crash(&mut self) -> Result<()> {
        let step = self.state.running_step().swap(0, Relaxed);
        let Some(death) = self.process.predecessor().filter(|death| step != 0 && !death.is_from_outside())
        else {
            return Ok(());
        };
        let faults = if self.commit.suspect.0 == step { self.commit.suspect.1 + 1 } else { 1 };
        self.commit.suspect = (step, faults);
        if faults >= FAULTS {
            self.commit.bad_steps.push((step, format!("{} {faults} times", death.cause)));
        }
        // The policy decides about this step, so the supervisor must not give up first.
        self.process.progress();
        self.state.commit.publish(&self.commit, &[])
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
            .bad_steps
            .extract_if(.., |(bad_step, _)| *bad_step == step)
            .last()
            .map(|(_, story)| story);
        let weight = if conviction.is_some() { MAX_ERROR_STREAK / 10 } else { 1 };
        self.state.running_step().store(step, Relaxed);
        let routine = self.routine.as_deref_mut().expect("it has not finished");
        let outcome =
            conviction.map_or_else(|| attempt_read(|| code(routine, turn)), |story| Err(story.into()));
        self.state.running_step().store(0, Relaxed);
        let (now, source_time) = (clock(), self.source_time.unwrap_or(started));
        if step != FLUSH {
            self.state.step_times().add(now - started);
        }
        if let Err(problem) = outcome {
            let place = if step == FLUSH {
                "in its flush".to_owned()
            } else {
                format!("on {}", label.unwrap_or(format!("item {}", turn.number)))
            };
            let error = self.failure(format_args!("{place} {problem}"));
            (self.commit.error_streak, self.commit.skipped) =
                (self.commit.error_streak + weight, self.commit.skipped + 1);
            return match self.spec.on_error {
                _ if step == FLUSH || turn.is_last || matches!(problem, ReadError::Unavailable { .. }) => {
                    Err(error)
                }
                ErrorPolicy::Stop => Err(Error::new(
                    error.kind(),
                    format_args!("{error}\nset on_error = \"skip\" to go on without it"),
                )),
                ErrorPolicy::Skip if self.commit.error_streak >= MAX_ERROR_STREAK => {
                    Err(Error::new(error.kind(), format_args!("{error}\nas did too many before it")))
                }
                ErrorPolicy::Skip => Ok(false).inspect(|_| warn(&format!("{error}; skipping it"))),
            };
        }
        self.commit.error_streak = 0;
        if self.outputs.is_empty() && step != FLUSH {
            self.state.latencies().add(now - source_time);
        }
        for item in &turn.emitted {
            encode(&(source_time, item), &mut self.scratch)?;
            let mut open = self.outputs.iter_mut().filter(|(end, _)| !end.is_peer_stopped);
            let staged = open.try_for_each(|(_, writer)| writer.stage(&[&self.scratch]));
            staged.map_err(|cause| self.failure(format_args!("cannot emit: {cause}")))?;
        }
        Ok(true)
    }
}
