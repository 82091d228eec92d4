//! The `single` strategy: one learner applies every batch in order.

use std::time::{Duration, Instant};

use super::bookkeeping::{Bookkeeper, HeldOut, TrainContext, checked, without_substitutes};
use super::trainer::BoxedDataset;
use crate::dispatch::WorkerQueues;
use crate::error::Result;
use crate::loader::Loader;
use crate::model::Model;

/// The most work that a killed learner loses, unless its snapshots are so large that taking them
/// this often would cost more than `SNAPSHOT_SHARE` of its time.
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(100);
const SNAPSHOT_SHARE: f64 = 0.01;

struct Learner<'a> {
    context: TrainContext<'a>,
    bookkeeper: Bookkeeper<'a>,
    model: &'a mut dyn Model,
    train: Loader,
    /// The parameters, followed by the optimiser's state.
    values: Vec<f32>,
    gradient: Vec<f32>,
    born: Instant,
    next_snapshot: Instant,
}

/// Trains from the last snapshot until the last epoch or the stop event.
pub(super) fn learn(
    context: TrainContext<'_>,
    lanes: &WorkerQueues,
    model: &mut dyn Model,
    train: BoxedDataset,
    held_out: HeldOut,
) -> Result<()> {
    let (count, mut values) = (model.parameter_count(), vec![0.0; context.snapshot.value_count()]);
    let position = context.read(&mut values)?;
    let train = context.options.loader.clone().resume(position.loader.clone()).attach(
        train,
        lanes,
        context.process,
    )?;
    let bookkeeper = Bookkeeper::new(context, position, held_out)?;
    let (born, gradient) = (bookkeeper.now, vec![0.0; count]);
    let mut learner =
        Learner { context, bookkeeper, model, train, values, gradient, born, next_snapshot: born };
    while learner.bookkeeper.has_work() {
        match learner.bookkeeper.position.owes_metrics {
            true => learner.bookkeeper.send_metrics(learner.model, &learner.values[..count], Vec::new())?,
            false => learner.step()?,
        }
    }
    learner.bookkeeper.close(&learner.values)
}

impl Learner<'_> {
    fn step(&mut self) -> Result<()> {
        let (process, step, count) =
            (self.context.process, self.bookkeeper.position.step + 1, self.gradient.len());
        process.begin(Some(step));
        let batch = match self.train.next_batch() {
            Err(_) if process.should_stop() => return Ok(()),
            batch => batch?,
        };
        self.bookkeeper.position.seconds.data += self.bookkeeper.lap();

        let (parameters, substitutes) = (&self.values[..count], self.train.substitutes());
        let score = checked(self.model.gradient(parameters, &batch, &mut self.gradient), step)?;
        let (score, scored) = without_substitutes(score, (&batch, substitutes), self.model, parameters);
        self.bookkeeper.position.seconds.gradient += self.bookkeeper.lap();
        // Here, before the update, the parameters are known to give a finite loss.
        if self.bookkeeper.now >= self.next_snapshot {
            self.take_snapshot()?;
        }

        let (parameters, state) = self.values.split_at_mut(count);
        self.context.options.optimizer.apply(step, self.bookkeeper.rate(), parameters, state, &self.gradient);
        self.bookkeeper.position.loader = self.train.state();
        self.bookkeeper.enter(score, scored, batch.len());
        Ok(())
    }

    /// A new learner takes snapshots more often, so that it gets on even if it is soon killed too.
    fn take_snapshot(&mut self) -> Result<()> {
        let is_first = self.next_snapshot == self.born;
        self.context.snapshot.publish(&self.bookkeeper.position, &self.values)?;
        // The first one only repeats the state that this learner started from.
        if !is_first {
            self.context.process.progress();
        }
        let (cost, now) = (self.bookkeeper.lap(), self.bookkeeper.now);
        self.bookkeeper.position.seconds.bookkeeping += cost;
        let interval = SNAPSHOT_INTERVAL.max(Duration::from_secs_f64(cost / SNAPSHOT_SHARE));
        self.next_snapshot = now + if is_first { Duration::ZERO } else { interval.min(now - self.born) };
        Ok(())
    }
}
