//! A gradient that one process leaves in shared memory, and how another applies it to the snapshot.

use std::ops::Range;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::bookkeeping::{TrainContext, checked, without_substitutes};
use super::position::Position;
use super::trainer::BoxedDataset;
use crate::error::{Error, Result};
use crate::formats::Mixing;
use crate::loader::DirectReader;
use crate::model::{Model, Score};
use crate::shm::{Snapshot, SnapshotWriter};

/// Room for a batch's failures. Only what is written takes memory.
const HEADER_BYTES: usize = 1 << 20;

/// What goes with a gradient.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Contribution {
    /// The version of the snapshot or the ticket that it answers.
    pub answers: u64,
    /// The updates that its parameters had had.
    pub based_on: u64,
    /// The score, or `None` if there is no gradient: there were no rows, or too many bad ones.
    pub score: Option<Score>,
    pub rows: usize,
    /// How many of the rows the score is the mean of. It leaves out substitutes.
    pub scored: usize,
    pub failures: Vec<Error>,
    pub data_seconds: f64,
    /// The step's learning rate, from a learner that knows it.
    pub rate: f64,
}

/// A learner's latest gradient. Others read its values where they lie.
pub(super) type Outbox = Snapshot<Contribution>;

pub(super) fn outboxes(learners: usize, parameters: usize) -> Result<Vec<Outbox>> {
    (0..learners).map(|_| Snapshot::with_readable(HEADER_BYTES, parameters, 0)).collect()
}

/// Which rows a gradient is of.
pub(super) struct BatchPart {
    pub epoch: u64,
    pub number: u64,
    pub mixing: Mixing,
    /// The number of the part, and how many the batch is cut into.
    pub part: (usize, usize),
}

/// What a learner needs to make contributions.
pub(super) struct Contributor<'a> {
    pub context: TrainContext<'a>,
    pub reader: DirectReader<BoxedDataset>,
    pub outbox: SnapshotWriter<'a, Contribution>,
}

impl Contributor<'_> {
    /// Computes the gradient straight into the outbox, and commits it with `header` filled in.
    pub fn contribute(
        &mut self,
        model: &mut dyn Model,
        parameters: &[f32],
        task: BatchPart,
        header: Contribution,
    ) -> Result<()> {
        let started = Instant::now();
        let (batch, note) =
            self.reader.part(task.epoch, task.number, task.mixing, task.part, self.context.process)?;
        let data_seconds = started.elapsed().as_secs_f64();
        let is_whole = !batch.is_empty() && note.failures.len() <= self.context.options.loader.skip_budget();
        let header = Contribution { rows: batch.len(), failures: note.failures, data_seconds, ..header };
        if !is_whole {
            return self.outbox.commit(&header);
        }
        let mut next = self.outbox.begin(|| self.context.pause())?;
        let score = model.gradient(parameters, &batch, next.values_mut());
        let score = checked(score, header.based_on + 1)?;
        let (score, scored) = without_substitutes(score, (&batch, &note.substitutes), model, parameters);
        self.outbox.commit(&Contribution { score: Some(score), scored, ..header })
    }
}

/// Writes `part` of the snapshot's next version, by one step along the weighted sum of `gradients`.
/// It reads only what is committed, so it can be done again after a crash.
pub(super) fn update(
    context: TrainContext<'_>,
    writer: &mut SnapshotWriter<'_, Position>,
    (step, rate): (u64, f64),
    gradients: &[(f32, &[f32])],
    part: Range<usize>,
) -> Result<()> {
    let (count, end) = (gradients[0].1.len(), context.snapshot.value_count());
    // The values are the parameters, and one or two rows of the optimiser's state. A missing row is empty.
    let rows = [0, 1, 2].map(|row| end.min(row * count + part.start)..end.min(row * count + part.end));
    let update = context.options.optimizer.along(step, rate, gradients);
    writer
        .begin(|| context.pause())?
        .update(rows, |offset, values| update.advance(part.start + offset, values));
    Ok(())
}
