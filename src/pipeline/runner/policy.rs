//! What becomes of a step that fails or crashes.

use std::sync::atomic::Ordering::Relaxed;

use super::{FLUSH, Runner};
use crate::error::{BoxError, Error, ReadError, Result, attempt_read, warn};
use crate::pipeline::config::ErrorPolicy;
use crate::pipeline::{Item, Routine, Turn};
use crate::process::{Death, RestartDecision, clock};
use crate::shm::encode;

/// With this many errors in a row, nothing more is skipped.
const MAX_ERROR_STREAK: u32 = 1000;
/// A step that keeps crashing counts as this many errors.
const CRASH_WEIGHT: u32 = 100;

impl Runner<'_> {
    /// Counts the predecessor's death against the step that it was in, if that was this routine's.
    pub(super) fn count_crash(&mut self) -> Result<()> {
        let step = self.state.running_step().swap(0, Relaxed);
        let Some(death) = self.process.predecessor().filter(|death| step != 0 && !death.is_from_outside())
        else {
            return Ok(());
        };
        let death = Death { item: Some(step), ..death };
        if let RestartDecision::BadItem(times) = self.commit.crashes.add(&death) {
            self.commit.bad_steps.push((step, format!("{} {times} times", death.cause)));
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
        let crash = self.commit.bad_steps.extract_if(.., |(bad_step, _)| *bad_step == step).last();
        let weight = if crash.is_some() { CRASH_WEIGHT } else { 1 };
        self.state.running_step().store(step, Relaxed);
        let routine = self.routine.as_deref_mut().expect("it has not finished");
        let outcome = match crash {
            Some((_, description)) => Err(description.into()),
            None => attempt_read(|| code(routine, turn)),
        };
        self.state.running_step().store(0, Relaxed);
        let (now, source_time) = (clock(), self.source_time.unwrap_or(started));
        if step != FLUSH {
            self.state.step_times().add(now - started);
        }
        if let Err(problem) = outcome {
            self.commit.error_streak += weight;
            self.commit.skipped += 1;
            if step == FLUSH {
                return Err(self.failure(format_args!("in its flush {problem}")));
            }
            let label = label.unwrap_or(format!("item {}", turn.number));
            let error = self.failure(format_args!("on {label} {problem}"));
            if turn.is_last || matches!(problem, ReadError::Unavailable { .. }) {
                return Err(error);
            }
            self.skip(&error)?;
            return Ok(false);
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

    /// Warns of a failed step, or fails if the policy does not allow skipping it.
    fn skip(&self, error: &Error) -> Result<()> {
        let reason = match self.spec.on_error {
            ErrorPolicy::Stop => "set on_error = \"skip\" to go on without it",
            ErrorPolicy::Skip if self.commit.error_streak >= MAX_ERROR_STREAK => "as did too many before it",
            ErrorPolicy::Skip => {
                warn(&format!("{error}; skipping it"));
                return Ok(());
            }
        };
        Err(Error::new(error.kind(), format_args!("{error}\n{reason}")))
    }
}
