//! The learner that draws by importance.

use rand::RngExt;

use super::ImportanceShared;
use super::scorer::{SPLITS, checked_examples};
use super::table::ScoreTable;
use super::traces::Traces;
use super::weights::{Weights, usable_share};
use crate::error::Result;
use crate::loader::DirectReader;
use crate::log::now;
use crate::model::{Model, Score};
use crate::random::{Purpose, random_stream};
use crate::train::bookkeeping::{Bookkeeper, HeldOut, TrainContext, named};
use crate::train::position::MeanScore;
use crate::train::trainer::BoxedDataset;

struct Learner<'a> {
    shared: &'a ImportanceShared,
    context: TrainContext<'a>,
    bookkeeper: Bookkeeper<'a>,
    model: &'a mut dyn Model,
    reader: DirectReader<BoxedDataset>,
    /// The parameters, followed by the optimiser's state.
    values: Vec<f32>,
    gradient: Vec<f32>,
    /// The steps at which the parameters were last published, and the weights last refreshed.
    published: u64,
    refreshed: Option<u64>,
    weights: Weights,
    /// The metrics that take a pass over the table, unless there has been a refresh since.
    table_metrics: Option<Vec<(String, f64)>>,
    traces: Traces,
}

impl ImportanceShared {
    /// Trains from the last snapshot until the last epoch or the stop event.
    pub fn learn(
        &self,
        context: TrainContext<'_>,
        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        let (count, (position, values)) = (model.parameter_count(), context.read_all()?);
        let bookkeeper = Bookkeeper::new(context, position, held_out)?;
        let mut learner = Learner {
            shared: self,
            context,
            published: bookkeeper.position.step,
            bookkeeper,
            model,
            reader: context.options.loader.direct_reader(train)?,
            values,
            gradient: vec![0.0; count],
            refreshed: None,
            weights: Weights::default(),
            table_metrics: None,
            traces: Traces::default(),
        };
        while learner.bookkeeper.has_work() {
            if learner.bookkeeper.position.owes_metrics {
                let more = learner.metrics();
                learner.bookkeeper.send_metrics(learner.model, &learner.values[..count], more)?;
            } else if learner.prepare()? {
                learner.step()?;
            }
        }
        learner.bookkeeper.check_parameters(&learner.values)?;
        context.snapshot.publish(&learner.bookkeeper.position, &learner.values)
    }
}

impl Learner<'_> {
    fn publish(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.published, self.bookkeeper.position.step) != self.published {
            self.context.snapshot.publish(&self.bookkeeper.position, &self.values)?;
            self.context.process.progress();
            for scorer in 1..=self.shared.options.scorers {
                self.context.process.board().ring(scorer);
            }
        }
        Ok(())
    }

    /// Publishes and refreshes, as they are due. Returns false if the stop event ended a wait.
    fn prepare(&mut self) -> Result<bool> {
        let (ImportanceShared { options, tables }, step) = (self.shared, self.bookkeeper.position.step);
        // In exact mode, scores of any other parameters would be thrown away.
        if step.is_multiple_of(options.publish_every) && !options.is_exact {
            self.publish()?;
        }
        if self.refreshed.is_none() || step.is_multiple_of(options.refresh_every) {
            let (shared, table) = (self.shared, &tables.splits[0]);
            let is_ready = || {
                if options.is_exact {
                    return shared.is_fresh(step);
                }
                !options.waits || usable_share(table, options, step) >= options.min_usable
            };
            if !is_ready() {
                self.publish()?;
                self.bookkeeper.position.seconds.bookkeeping += self.bookkeeper.clock.lap();
                if !self.context.wait_for(is_ready) {
                    return Ok(false);
                }
                self.bookkeeper.position.seconds.data += self.bookkeeper.clock.lap();
            }
            self.weights.refresh(table, options, step);
            (self.refreshed, self.table_metrics) = (Some(step), None);
        }
        self.bookkeeper.position.seconds.bookkeeping += self.bookkeeper.clock.lap();
        Ok(true)
    }

    fn step(&mut self) -> Result<()> {
        let (process, loader_state, step) =
            (self.context.process, &self.bookkeeper.position.loader, self.bookkeeper.position.step + 1);
        process.begin(Some(step));
        let (epoch, number, len) =
            (loader_state.epoch(), loader_state.first_due(0), self.shared.tables.splits[0].len as u64);
        let mut random = random_stream(Purpose::Draw, loader_state.seed(), 0, step);
        let is_uniform = random.random::<f64>() < self.shared.options.uniform_probability;
        let draw =
            |_| if is_uniform { (random.random_range(0..len), 1.0) } else { self.weights.draw(&mut random) };
        let (indices, mut scales): (Vec<_>, Vec<_>) = (0..self.reader.rows(number)).map(draw).unzip();
        let (batch, note) = self.reader.pick(epoch, number, indices.into_iter(), process)?;
        self.bookkeeper.charge_skipped(note.failures)?;
        self.bookkeeper.position.seconds.data += self.bookkeeper.clock.lap();

        let (parameters, state) = self.values.split_at_mut(self.gradient.len());
        let examples = self.model.weighted_gradient(parameters, &batch, &scales, &mut self.gradient);
        let examples = checked_examples(examples, &batch, (0, self.reader.dataset()), step)?;
        self.traces.add(&examples, &scales, &self.gradient);
        // A substitute is left out of the score. With nothing else, the score has no weight.
        let scored = batch.len() - note.substitutes.len();
        if scored > 0 {
            for &row in &note.substitutes {
                scales[row] = 0.0;
            }
        }
        // The scales make it an estimate for the whole set, and not for the hard examples that were drawn.
        let total: f64 = scales.iter().copied().map(f64::from).sum();
        let shares = || {
            examples.iter().zip(&scales).map(|(example, &scale)| (example.score, f64::from(scale) / total))
        };
        let mut score = Score::new(shares().map(|(score, share)| score.loss * share).sum());
        score.accuracy = shares().map(|(score, share)| Some(score.accuracy? * share)).sum();
        self.bookkeeper.position.seconds.gradient += self.bookkeeper.clock.lap();

        self.context.options.optimizer.apply(step, self.bookkeeper.rate(), parameters, state, &self.gradient);
        self.bookkeeper.count_batch(number, score, scored, batch.len());
        Ok(())
    }

    fn metrics(&mut self) -> Vec<(String, f64)> {
        let (weights, splits) = (&self.weights, &self.shared.tables.splits);
        let mut values: Vec<_> = std::mem::take(&mut self.traces).named().collect();
        if self.refreshed.is_some() {
            let table_metrics = self.table_metrics.get_or_insert_with(|| {
                let own = [("usable_share", weights.usable_share), ("entropy", weights.entropy())];
                let own = own.into_iter().map(|(name, value)| (format!("weights/{name}"), value));
                own.chain(SPLITS.iter().zip(splits).flat_map(|(split, table)| table_metrics(split, table)))
                    .collect()
            });
            values.extend(table_metrics.clone());
        }
        if let Some((step, time)) = weights.mean_stamp {
            values.push(("weights/staleness_steps".to_owned(), self.bookkeeper.position.step as f64 - step));
            values.push(("weights/staleness_seconds".to_owned(), now() - time));
        }
        values
    }
}

/// The mean score of what has been scored, and how far norms moved between their last two scorings.
fn table_metrics(split: &str, table: &ScoreTable) -> Vec<(String, f64)> {
    let (mut mean_score, mut moved, mut size) = (MeanScore::default(), 0.0, 0.0);
    for block in (0..table.blocks()).filter(|&block| table.stamp(block).is_some()) {
        for entry in table.entries(block) {
            let Some(score) = entry.score() else { continue };
            mean_score.add(score, 1);
            if !entry.previous.is_nan() {
                moved += f64::from((entry.norm - entry.previous).abs());
                size += f64::from(entry.previous);
            }
        }
    }
    let mut values = Vec::new();
    if let Some(score) = mean_score.mean() {
        values.extend(named(&format!("scored/{split}_"), score));
    }
    if size > 0.0 {
        values.push((format!("scored/{split}_drift"), moved / size));
    }
    values
}
