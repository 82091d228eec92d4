//! What the process that commits the updates keeps track of: its position, its metrics and its evaluations.

use super::position::{MeanScore, Position, Staleness};
use super::trainer::{BoxedDataset, LearnerOptions};
use crate::error::{BoxError, Error, ErrorKind, Result, with_causes};
use crate::loader::Loader;

use crate::model::{Model, Score};
use crate::process::ProcessHandle;
use crate::run::{LearnerClock, WorkerContext};
use crate::tensor::Batch;

pub(super) type TrainContext<'a> = WorkerContext<'a, Position, LearnerOptions>;

/// The validation and the test data.
pub(super) type HeldOut = [Option<BoxedDataset>; 2];

pub(super) struct Bookkeeper<'a> {
    context: TrainContext<'a>,
    pub position: Position,
    held_out: [Option<Loader>; 2],
    pub clock: LearnerClock,
}

impl<'a> Bookkeeper<'a> {
    pub fn new(context: TrainContext<'a>, position: Position, held_out: HeldOut) -> Result<Self> {
        let (in_order, process) = (context.options.loader.clone().shuffle(false).workers(0), context.process);
        let [validation, test] = held_out.map(|data| {
            data.map(|data| in_order.attach(data, &in_order.nested(process.index())?, process)).transpose()
        });
        Ok(Self { context, held_out: [validation?, test?], clock: LearnerClock::new(&position), position })
    }

    pub fn is_finished(&self) -> bool {
        self.position.is_finished(self.context.options.epochs)
    }

    pub fn has_work(&self) -> bool {
        !self.is_finished() && !self.context.process.should_stop()
    }

    /// The next step's learning rate.
    pub fn rate(&self) -> f64 {
        let (options, position) = (self.context.options, &self.position);
        options.optimizer.rate
            * options.schedule.factor(position.step, options.total_steps(), &position.plateau)
    }

    /// Charges a batch's bad samples to the budget.
    pub fn charge_skipped(&mut self, failures: Vec<Error>) -> Result<()> {
        let budget = self.context.options.loader.skip_budget();
        for failure in failures {
            self.position.loader.charge(failure, budget)?;
        }
        Ok(())
    }

    /// Counts an update, for a batch that the loader's state already counts. `score` is the mean over
    /// `scored` of its `rows`.
    pub fn count_update(&mut self, score: Score, scored: usize, rows: usize) {
        let (rate, position) = (self.rate(), &mut self.position);
        (position.step, position.rate) = (position.step + 1, rate);
        position.samples += rows as u64;
        position.recent.add(score, scored);
        position.owes_metrics =
            position.step.is_multiple_of(self.context.options.log_every) || position.loader.delivered() == 0;
        self.position.seconds.update += self.clock.lap();
    }

    /// Counts batch `number` of the current epoch as delivered, and then its update.
    pub fn count_batch(&mut self, number: u64, score: Score, scored: usize, rows: usize) {
        self.position.loader.mark_delivered(number, self.context.options.batches);
        self.count_update(score, scored, rows);
    }

    /// Sends the last step's metrics, with an evaluation if it ended an epoch.
    ///
    /// If the stop event cuts this short, the metrics are still owed. The snapshot does not record that they were
    /// sent until the next commit, so a replacement may send them again, and the logger drops the repeat.
    pub fn send_metrics(
        &mut self,
        model: &mut dyn Model,
        parameters: &[f32],
        more: Vec<(String, f64)>,
    ) -> Result<()> {
        let (process, step) = (self.context.process, self.position.step);
        let ends_epoch = self.position.loader.delivered() == 0;
        let (mut validation, mut test) = (None, None);
        if ends_epoch {
            validation = evaluate(model, parameters, self.held_out[0].as_mut(), process, step)?;
            test = evaluate(model, parameters, self.held_out[1].as_mut(), process, step)?;
            self.position.seconds.evaluation += self.clock.lap();
        }
        let train = self.position.recent.mean();
        let epoch = self.position.loader.epoch() + u64::from(!ends_epoch);
        let mut values = vec![("epoch".to_owned(), epoch as f64), ("lr".to_owned(), self.position.rate)];
        for (prefix, score) in [("", train), ("validation_", validation), ("test_", test)] {
            if let Some(score) = score {
                values.extend(named(prefix, score));
            }
        }
        if ends_epoch {
            values.extend(
                self.position.seconds.named().map(|(phase, seconds)| (format!("seconds/{phase}"), seconds)),
            );
        }
        values.extend(more);
        if process.should_stop() || !self.context.log.metrics(process, step, values)? {
            return Ok(());
        }

        let position = &mut self.position;
        (position.owes_metrics, position.recent, position.train) = (false, MeanScore::default(), train);
        position.staleness = Staleness { refused: position.staleness.refused, ..Staleness::default() };
        if ends_epoch {
            (position.validation, position.test) = (validation, test);
            if let Some(score) = validation {
                self.context.options.schedule.observe(score.loss, &mut position.plateau);
            }
            tracing::info!(step, loss = train.map(|score| score.loss), "epoch {epoch} is done");
        }
        self.position.seconds.bookkeeping += self.clock.lap();
        Ok(())
    }

    /// Fails if the last `values`, which no loss has vouched for, are not finite.
    pub fn check_parameters(&self, values: &[f32]) -> Result<()> {
        if !values.iter().all(|value| value.is_finite()) {
            return Err(diverged("the parameters are", self.position.step));
        }
        Ok(())
    }
}

/// A score's metrics.
pub(super) fn named(prefix: &str, score: Score) -> impl Iterator<Item = (String, f64)> + use<> {
    let accuracy = score.accuracy.map(|share| (format!("{prefix}accuracy"), share));
    [(format!("{prefix}loss"), score.loss)].into_iter().chain(accuracy)
}

fn evaluate(
    model: &mut dyn Model,
    parameters: &[f32],
    data: Option<&mut Loader>,
    process: &ProcessHandle,
    step: u64,
) -> Result<Option<Score>> {
    let Some(data) = data else { return Ok(None) };
    let mut mean_score = MeanScore::default();
    // The samples' seeds must not depend on how many evaluations this learner has lived through.
    data.set_epoch(0)?;
    for batch in data.epoch().take_while(|_| !process.should_stop()) {
        let batch = batch?;
        process.begin(Some(step));
        mean_score.add(checked(model.evaluate(parameters, &batch), step)?, batch.len());
    }
    Ok(mean_score.mean())
}

/// The score of a batch's own samples and their number, given `whole`, the score of all its rows. A
/// substitute is learned from, but has its own place in the epoch, and would count twice.
pub(super) fn without_substitutes(
    whole: Score,
    (batch, substitutes): (&Batch, &[usize]),
    model: &mut dyn Model,
    parameters: &[f32],
) -> (Score, usize) {
    if substitutes.is_empty() {
        return (whole, batch.len());
    }
    let own: Vec<_> = (0..batch.len()).filter(|row| !substitutes.contains(row)).collect();
    if own.is_empty() {
        return (whole, 0);
    }
    // The model has taken the whole batch. If it cannot take so few rows, they go unscored and the run goes on.
    match model.evaluate(parameters, &batch.select(&own)) {
        Ok(score) if is_finite(score) => (score, own.len()),
        _ => (whole, 0),
    }
}

fn is_finite(score: Score) -> bool {
    score.loss.is_finite() && score.accuracy.is_none_or(f64::is_finite)
}

pub(super) fn failed(cause: &BoxError, step: u64) -> Error {
    Error::new(ErrorKind::Model, format_args!("the model failed at step {step}: {}", with_causes(&**cause)))
}

pub(super) fn checked(score: Result<Score, BoxError>, step: u64) -> Result<Score> {
    let score = score.map_err(|cause| failed(&cause, step))?;
    if !is_finite(score) {
        return Err(diverged("the loss is", step));
    }
    Ok(score)
}

pub(super) fn diverged(subject: &str, step: u64) -> Error {
    let remedy = "the last good checkpoint is kept; lower the learning rate or clip the gradient, \
                  and start a new run if the loss had long been rising";
    Error::new(ErrorKind::Model, format_args!("{subject} not finite at step {step}; {remedy}"))
}
