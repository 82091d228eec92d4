//! What a trainer tells its caller.

use std::path::Path;

use super::position::Position;
use crate::model::Score;
use crate::run::Status;

/// Something that happened during a run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Where the run stands. It comes at the start, and then up to ten times a second.
    Progress(&'a Progress),
    /// A process was replaced or is stuck, or a damaged checkpoint was passed over.
    Warning(&'a str),
    /// This checkpoint is on the disk.
    Checkpoint(&'a Path),
}

/// Where a run stands. The figures cover the whole run, including what preceded a resume.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The updates applied.
    pub steps: u64,
    /// The updates in all epochs.
    pub total_steps: u64,
    /// The epochs completed.
    pub epochs: u64,
    /// The mean score over the last logged steps.
    pub train: Option<Score>,
    /// The validation score after the last whole epoch.
    pub validation: Option<Score>,
    /// The test score after the last whole epoch.
    pub test: Option<Score>,
    /// The time in the training loop, with its waiting and logging but without evaluation.
    pub seconds: f64,
    /// The training samples, divided by `seconds`.
    pub samples_per_second: f64,
    /// The share of `seconds` in which the learner waited for data.
    pub data_wait: f64,
}

impl Progress {
    pub(super) fn at(position: &Position, total_steps: u64) -> Self {
        let seconds = position.seconds.total() - position.seconds.evaluation;
        let per_second = |amount: f64| if seconds > 0.0 { amount / seconds } else { 0.0 };
        Self {
            steps: position.step,
            total_steps,
            epochs: position.loader.epoch(),
            train: position.train,
            validation: position.validation,
            test: position.test,
            seconds,
            samples_per_second: per_second(position.samples as f64),
            data_wait: per_second(position.seconds.data),
        }
    }
}

/// The end of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// Why the run ended.
    pub status: Status,
    /// Where the run stood at its end.
    pub progress: Progress,
    /// The processes replaced since the run was started or resumed.
    pub restarts: u64,
}
