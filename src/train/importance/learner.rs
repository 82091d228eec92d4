//! The learner that draws by importance.

use rand::RngExt;

use super::Scoring;
use super::scorer::{SPLITS, vetted};
use super::table::Sheet;
use super::traces::Traces;
use super::weights::{Weights, usable_share};
use crate::error::Result;
use crate::loader::Picker;
use crate::log::now;
use crate::model::{Model, Score};
use crate::random::{Purpose, random_stream};
use crate::train::clerk::{Clerk, HeldOut, Post, named};
use crate::train::position::Tally;
use crate::train::trainer::BoxedDataset;

struct Learner<'a> {
    scoring: &'a Scoring,
    post: Post<'a>,
    clerk: Clerk<'a>,
    model: &'a mut dyn Model,
    picker: Picker<BoxedDataset>,
    /// The parameters, followed by the optimiser's state.
    values: Vec<f32>,
    gradient: Vec<f32>,
    /// The steps at which the parameters were last published, and the weights last refreshed.
    published: u64,
    refreshed: Option<u64>,
    weights: Weights,
    /// The metrics that take a pass over the table, unless there has been a refresh since.
    survey: Option<Vec<(String, f64)>>,
    traces: Traces,
}

impl Scoring {
    /// Trains from the last snapshot until the last epoch or the stop event.
    pub fn learn(
        &self,
        post: Post<'_>,
        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        let (count, mut values) = (model.parameter_count(), vec![0.0; post.snapshot.value_count()]);
        let clerk = Clerk::new(post, post.read(&mut values)?, held_out)?;
        let mut learner = Learner {
            scoring: self,
            post,
            published: clerk.position.step,
            clerk,
            model,
            picker: post.recipe.loader.picker(train)?,
            values,
            gradient: vec![0.0; count],
            refreshed: None,
            weights: Weights::default(),
            survey: None,
            traces: Traces::default(),
        };
        while learner.clerk.has_work() {
            if learner.clerk.position.owes_metrics {
                let more = learner.metrics();
                learner.clerk.send_metrics(learner.model, &learner.values[..count], more)?;
            } else if learner.prepare()? {
                learner.step()?;
            }
        }
        learner.clerk.close(&learner.values)
    }
}

impl Learner<'_> {
    fn publish(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.published, self.clerk.position.step) != self.published {
            self.post.give_way();
            self.post.snapshot.publish(&self.clerk.position, &self.values)?;
            self.post.process.progress();
            (1..=self.scoring.options.scorers).for_each(|scorer| self.post.process.board().ring(scorer));
        }
        Ok(())
    }

    /// Publishes and refreshes, as they are due. Returns false if the stop event ended a wait.
    fn prepare(&mut self) -> Result<bool> {
        let (Scoring { options, table }, step) = (self.scoring, self.clerk.position.step);
        // In exact mode, scores of any other parameters would be thrown away.
        if step.is_multiple_of(options.publish_every) && !options.is_exact {
            self.publish()?;
        }
        if self.refreshed.is_none() || step.is_multiple_of(options.refresh_every) {
            let (scoring, sheet) = (self.scoring, &table.sheets[0]);
            let is_ready = || match options.is_exact {
                true => scoring.is_fresh(step),
                false => !options.waits || usable_share(sheet, options, step) >= options.min_usable,
            };
            if !is_ready() {
                self.publish()?;
                self.clerk.position.seconds.bookkeeping += self.clerk.lap();
                if !self.post.wait_for(is_ready) {
                    return Ok(false);
                }
                self.clerk.position.seconds.data += self.clerk.lap();
            }
            self.weights.refresh(sheet, options, step);
            (self.refreshed, self.survey) = (Some(step), None);
        }
        self.clerk.position.seconds.bookkeeping += self.clerk.lap();
        Ok(true)
    }

    fn step(&mut self) -> Result<()> {
        let (process, ledger, step) =
            (self.post.process, &self.clerk.position.loader, self.clerk.position.step + 1);
        process.begin(Some(step));
        let (epoch, number, len) =
            (ledger.epoch(), ledger.first_due(0), self.scoring.table.sheets[0].len as u64);
        let mut random = random_stream(Purpose::Draw, ledger.seed(), 0, step);
        let is_uniform = random.random::<f64>() < self.scoring.options.uniform_probability;
        let draw =
            |_| if is_uniform { (random.random_range(0..len), 1.0) } else { self.weights.draw(&mut random) };
        let (indices, mut scales): (Vec<_>, Vec<_>) = (0..self.picker.rows(number)).map(draw).unzip();
        let (batch, note) = self.picker.pick(epoch, number, indices.into_iter(), process)?;
        self.clerk.excuse(note.failures)?;
        self.clerk.position.seconds.data += self.clerk.lap();

        let (parameters, state) = self.values.split_at_mut(self.gradient.len());
        let examples = self.model.weighted_gradient(parameters, &batch, &scales, &mut self.gradient);
        let examples = vetted(examples, &batch, (0, self.picker.dataset()), step)?;
        self.traces.add(&examples, &scales, &self.gradient);
        // A substitute is left out of the score. With nothing else, the score has no weight.
        let scored = batch.len() - note.substitutes.len();
        if scored > 0 {
            note.substitutes.iter().for_each(|&row| scales[row] = 0.0);
        }
        // The scales make it an estimate for the whole set, and not for the hard examples that were drawn.
        let total: f64 = scales.iter().copied().map(f64::from).sum();
        let shares = || {
            examples.iter().zip(&scales).map(|(example, &scale)| (example.score, f64::from(scale) / total))
        };
        let mut score = Score::new(shares().map(|(score, share)| score.loss * share).sum());
        score.accuracy = shares().map(|(score, share)| Some(score.accuracy? * share)).sum();
        self.clerk.position.seconds.gradient += self.clerk.lap();

        self.post.recipe.optimizer.apply(step, self.clerk.rate(), parameters, state, &self.gradient);
        self.clerk.enter_batch(number, score, scored, batch.len());
        Ok(())
    }

    fn metrics(&mut self) -> Vec<(String, f64)> {
        let (weights, sheets) = (&self.weights, &self.scoring.table.sheets);
        let mut values: Vec<_> = std::mem::take(&mut self.traces).named().collect();
        if self.refreshed.is_some() {
            let survey = self.survey.get_or_insert_with(|| {
                let own = [("usable_share", weights.usable_share), ("entropy", weights.entropy())];
                let own = own.into_iter().map(|(name, value)| (format!("weights/{name}"), value));
                own.chain(SPLITS.iter().zip(sheets).flat_map(|(split, sheet)| survey(split, sheet))).collect()
            });
            values.extend(survey.clone());
        }
        if let Some((step, time)) = weights.made {
            values.push(("weights/staleness_steps".to_owned(), self.clerk.position.step as f64 - step));
            values.push(("weights/staleness_seconds".to_owned(), now() - time));
        }
        values
    }
}

/// The mean score of what has been scored, and how far norms moved between their last two scorings.
fn survey(split: &str, sheet: &Sheet) -> Vec<(String, f64)> {
    let (mut tally, mut moved, mut size) = (Tally::default(), 0.0, 0.0);
    for block in (0..sheet.blocks()).filter(|&block| sheet.stamp(block).is_some()) {
        for entry in sheet.entries(block) {
            let Some(score) = entry.score() else { continue };
            tally.add(score, 1);
            if !entry.previous.is_nan() {
                (moved, size) = (
                    moved + f64::from((entry.norm - entry.previous).abs()),
                    size + f64::from(entry.previous),
                );
            }
        }
    }
    let scores = tally.mean().into_iter().flat_map(|score| named(&format!("scored/{split}_"), score));
    scores.chain((size > 0.0).then(|| (format!("scored/{split}_drift"), moved / size))).collect()
}
