//! The `single` strategy: one learner applies every batch in order.

use std::time::{Duration, Instant};

use super::position::{Position, Tally};
use super::trainer::{BoxedDataset, Recipe};
use crate::data::Loader;
use crate::error::{BoxError, Error, ErrorKind, Result, with_causes};
use crate::log::Sender;
use crate::model::{Model, Score, use_threads};
use crate::pool::Lanes;
use crate::process::Seat;
use crate::shm::Snapshot;

/// The most work that a killed learner loses, unless its snapshots are so large that taking them
/// this often would cost more than `SNAPSHOT_SHARE` of its time.
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(100);
const SNAPSHOT_SHARE: f64 = 0.01;

/// A learner's surroundings.
pub(super) struct Post<'a> {
    pub seat: &'a Seat,
    pub log: &'a Sender,
    pub lanes: &'a Lanes,
    pub snapshot: &'a Snapshot<Position>,
}

struct Learner<'a> {
    post: Post<'a>,
    recipe: &'a Recipe,
    model: &'a mut dyn Model,
    train: Loader,
    validation: Option<Loader>,
    test: Option<Loader>,
    position: Position,
    /// The parameters, followed by the optimiser's state.
    values: Vec<f32>,
    gradient: Vec<f32>,
    lap: Instant,
    born: Instant,
    next_snapshot: Instant,
}

/// Trains from the last snapshot until the last epoch or the stop event.
pub(super) fn learn(
    post: Post<'_>,
    recipe: &Recipe,
    model: &mut dyn Model,
    (train, validation, test): (BoxedDataset, Option<BoxedDataset>, Option<BoxedDataset>),
) -> Result<()> {
    use_threads(recipe.threads)?;
    let count = model.parameter_count();
    let mut values = vec![0.0; count * (1 + recipe.optimizer.state_width())];
    let position = post.snapshot.read(&mut values)?.expect("the owner publishes before it forks");
    let train = recipe.loader.clone().resume(position.loader.clone()).attach(train, post.lanes, post.seat)?;
    let in_order = recipe.loader.clone().shuffle(false).workers(0);
    let [validation, test] = [validation, test].map(|data| {
        data.map(|data| in_order.attach(data, &in_order.lanes(post.seat.index())?, post.seat)).transpose()
    });
    let now = Instant::now();
    let mut learner = Learner {
        post,
        recipe,
        model,
        train,
        validation: validation?,
        test: test?,
        position,
        values,
        gradient: vec![0.0; count],
        lap: now,
        born: now,
        next_snapshot: now,
    };
    learner.run()
}

impl Learner<'_> {
    fn run(&mut self) -> Result<()> {
        let seat = self.post.seat;
        while !self.position.is_finished(self.recipe.epochs) && !seat.should_stop() {
            if self.position.owes_metrics { self.send_metrics()? } else { self.step()? }
        }
        if !self.values.iter().all(|value| value.is_finite()) {
            return Err(diverged("the parameters are", self.position.step));
        }
        self.post.snapshot.publish(&self.position, &self.values)
    }

    /// The seconds since the last call.
    fn lap(&mut self) -> f64 {
        let started = std::mem::replace(&mut self.lap, Instant::now());
        (self.lap - started).as_secs_f64()
    }

    fn step(&mut self) -> Result<()> {
        let (seat, step, count) = (self.post.seat, self.position.step + 1, self.gradient.len());
        seat.begin(Some(step));
        let batch = match self.train.next_batch() {
            Err(_) if seat.should_stop() => return Ok(()),
            batch => batch?,
        };
        self.position.seconds.data += self.lap();

        let score = checked(self.model.gradient(&self.values[..count], &batch, &mut self.gradient), step)?;
        self.position.seconds.gradient += self.lap();
        // Here, before the update, the parameters are known to give a finite loss.
        if self.lap >= self.next_snapshot {
            self.take_snapshot()?;
        }

        let Recipe { optimizer, schedule, epochs, log_every, .. } = self.recipe;
        let total = epochs * self.train.batches_per_epoch();
        let rate = optimizer.rate * schedule.factor(step - 1, total, &self.position.plateau);
        let (parameters, state) = self.values.split_at_mut(count);
        optimizer.apply(step, rate, parameters, state, &self.gradient);

        let position = &mut self.position;
        (position.step, position.rate, position.loader) = (step, rate, self.train.state());
        position.samples += batch.len() as u64;
        position.recent.add(score, batch.len());
        position.owes_metrics = step.is_multiple_of(*log_every) || position.loader.delivered() == 0;
        self.position.seconds.update += self.lap();
        Ok(())
    }

    /// A new learner takes snapshots more often, so that it gets on even if it is soon killed too.
    fn take_snapshot(&mut self) -> Result<()> {
        let is_first = self.next_snapshot == self.born;
        self.post.snapshot.publish(&self.position, &self.values)?;
        // The first one only repeats the state that this learner started from.
        if !is_first {
            self.post.seat.progress();
        }
        let cost = self.lap();
        self.position.seconds.bookkeeping += cost;
        let interval = SNAPSHOT_INTERVAL.max(Duration::from_secs_f64(cost / SNAPSHOT_SHARE));
        self.next_snapshot =
            self.lap + if is_first { Duration::ZERO } else { interval.min(self.lap - self.born) };
        Ok(())
    }

    /// If the stop event cuts this short, the metrics are still owed and nothing else has changed.
    fn send_metrics(&mut self) -> Result<()> {
        let (seat, step) = (self.post.seat, self.position.step);
        let ends_epoch = self.position.loader.delivered() == 0;
        let (mut validation, mut test) = (None, None);
        if ends_epoch {
            let parameters = &self.values[..self.gradient.len()];
            validation = evaluate(self.model, parameters, self.validation.as_mut(), seat, step)?;
            test = evaluate(self.model, parameters, self.test.as_mut(), seat, step)?;
            self.position.seconds.evaluation += self.lap();
        }
        let train = self.position.recent.mean();
        let epoch = self.position.loader.epoch() + u64::from(!ends_epoch);
        let mut values = vec![("epoch".to_owned(), epoch as f64), ("lr".to_owned(), self.position.rate)];
        for (prefix, score) in [("", train), ("validation_", validation), ("test_", test)] {
            values.extend(score.map(|score| (format!("{prefix}loss"), score.loss)));
            values.extend(
                score.and_then(|score| score.accuracy).map(|share| (format!("{prefix}accuracy"), share)),
            );
        }
        if ends_epoch {
            values.extend(
                self.position.seconds.named().map(|(phase, seconds)| (format!("seconds/{phase}"), seconds)),
            );
        }
        if seat.should_stop() || !self.post.log.metrics(seat, step, values)? {
            return Ok(());
        }

        let position = &mut self.position;
        (position.owes_metrics, position.recent, position.train) = (false, Tally::default(), train);
        if ends_epoch {
            (position.validation, position.test) = (validation, test);
            validation.inspect(|score| self.recipe.schedule.observe(score.loss, &mut position.plateau));
            tracing::info!(step, loss = train.map(|score| score.loss), "epoch {epoch} is done");
        }
        self.position.seconds.bookkeeping += self.lap();
        Ok(())
    }
}

fn evaluate(
    model: &mut dyn Model,
    parameters: &[f32],
    data: Option<&mut Loader>,
    seat: &Seat,
    step: u64,
) -> Result<Option<Score>> {
    let (mut tally, Some(data)) = (Tally::default(), data) else { return Ok(None) };
    // The samples' seeds must not depend on how many evaluations this learner has lived through.
    data.set_epoch(0)?;
    for batch in data.epoch().take_while(|_| !seat.should_stop()) {
        let batch = batch?;
        seat.begin(Some(step));
        tally.add(checked(model.evaluate(parameters, &batch), step)?, batch.len());
    }
    Ok(tally.mean())
}

fn checked(score: Result<Score, BoxError>, step: u64) -> Result<Score> {
    let failed =
        |cause| Error::new(ErrorKind::Model, format_args!("the model failed at step {step}: {cause}"));
    let score = score.map_err(|cause| failed(with_causes(&*cause)))?;
    let is_finite = score.loss.is_finite() && score.accuracy.is_none_or(f64::is_finite);
    is_finite.then_some(score).ok_or_else(|| diverged("the loss is", step))
}

fn diverged(subject: &str, step: u64) -> Error {
    let remedy = "the last good checkpoint is kept; lower the learning rate or clip the gradient, \
                  and start a new run if the loss had long been rising";
    Error::new(ErrorKind::Model, format_args!("{subject} not finite at step {step}; {remedy}"))
}
