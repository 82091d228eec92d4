//! A scorer's loop.

use std::ops::Range;

use super::ImportanceShared;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::loader::{Dataset, DirectReader};
use crate::model::{Example, Model, Score};
use crate::tensor::Batch;
use crate::train::bookkeeping::{HeldOut, TrainContext, diverged, failed};
use crate::train::trainer::BoxedDataset;

pub(super) const SPLITS: [&str; 3] = ["train", "validation", "test"];

/// A model's answer for `batch` of `data`, if it is whole and finite.
pub(super) fn checked_examples(
    examples: Result<Vec<Example>, BoxError>,
    batch: &Batch,
    (split, data): (usize, &dyn Dataset),
    step: u64,
) -> Result<Vec<Example>> {
    let examples = examples.map_err(|cause| failed(&cause, step))?;
    if examples.len() != batch.len() {
        let problem = format_args!("the model gave {} scores for {} samples", examples.len(), batch.len());
        return Err(Error::new(ErrorKind::Model, problem));
    }
    // The table holds them in 32 bits.
    let is_finite =
        |example: &Example| (example.norm as f32).is_finite() && (example.score.loss as f32).is_finite();
    let Some(row) = examples.iter().position(|example| !is_finite(example)) else { return Ok(examples) };
    let index = batch.indices()[row];
    let label = data.describe(index as usize).map(|label| format!(" ({label})")).unwrap_or_default();
    Err(diverged(&format!("the loss or the gradient of {} sample {index}{label} is", SPLITS[split]), step))
}

/// An example for each of `rows`, given those of the rows that could be `read`. The others have no loss.
fn with_gaps(rows: Range<usize>, read: &[u64], examples: Vec<Example>) -> Vec<Example> {
    let mut all = vec![Example::new(Score::new(f64::NAN), 0.0); rows.len()];
    for (&index, example) in read.iter().zip(examples) {
        all[index as usize - rows.start] = example;
    }
    all
}

impl ImportanceShared {
    /// Scores block after block until the stop event.
    pub fn score(
        &self,
        context: TrainContext<'_>,
        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        let (Self { options, tables }, process) = (self, context.process);
        let in_blocks = context.options.loader.clone().shuffle(false).batch_size(options.block_size);
        let all = [Some(train)].into_iter().chain(held_out);
        let mut readers: Vec<Option<DirectReader<_>>> = all
            .map(|data| data.map(|data| in_blocks.direct_reader(data)).transpose())
            .collect::<Result<_>>()?;
        let (scorer, mut parameters) = (process.index() - 1, vec![0.0; model.parameter_count()]);
        let (mut version, mut step, mut since_fetch) = (0, 0, options.fetch_every);
        let mut passed_over = 0;
        while !process.should_stop() {
            let turn = tables.take(scorer);
            let (split, block) = tables.block_of(turn, options.ratio);
            let (table, reader) = (&tables.splits[split], readers[split].as_mut().expect("it has blocks"));
            let is_scored = |step| table.stamp(block).is_some_and(|stamp| stamp.step >= step);
            if (since_fetch >= options.fetch_every || is_scored(step))
                && context.snapshot.version() != version
            {
                (version, step, since_fetch) =
                    (context.snapshot.version(), context.read(&mut parameters)?.step, 0);
            }
            if is_scored(step) {
                tables.give_back(scorer);
                passed_over += 1;
                if passed_over >= tables.splits[0].blocks() && self.is_fresh(step) {
                    process.wait(|| context.snapshot.version() != version);
                    passed_over = 0;
                }
                continue;
            }
            process.begin(Some(block as u64));
            let (batch, note) =
                reader.pick(0, block as u64, table.rows(block).map(|row| row as u64), process)?;
            // Within the budget, a bad sample is charged when the learner meets it.
            if note.failures.len() > context.options.loader.skip_budget() {
                let mut loader_state = context.read(&mut [])?.loader;
                for failure in note.failures {
                    loader_state.charge(failure, context.options.loader.skip_budget())?;
                }
            }
            let mut examples = Vec::new();
            if !batch.is_empty() {
                let assessed = model.assess(&parameters, &batch);
                examples = checked_examples(assessed, &batch, (split, reader.dataset()), step)?;
            }
            if batch.len() < table.rows(block).len() {
                examples = with_gaps(table.rows(block), batch.indices(), examples);
            }
            table.write(block, &examples, step);
            tables.give_back(scorer);
            (since_fetch, passed_over) = (since_fetch + 1, 0);
            process.progress();
            process.board().ring(1 + options.scorers);
        }
        Ok(())
    }

    /// Whether every training example has been scored with the parameters of `step`, or later ones.
    pub(super) fn is_fresh(&self, step: u64) -> bool {
        let table = &self.tables.splits[0];
        (0..table.blocks()).all(|block| table.stamp(block).is_some_and(|stamp| stamp.step >= step))
    }
}
