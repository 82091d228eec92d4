//! The `single` strategy: one learner applies every batch in order.

use super::bookkeeping::{Bookkeeper, HeldOut, TrainContext, checked, without_substitutes};
use super::trainer::BoxedDataset;
use crate::dispatch::NestedGroup;
use crate::error::Result;
use crate::model::Model;

/// Trains from the last snapshot until the last epoch or the stop event.
pub(super) fn learn(
    context: TrainContext<'_>,
    prefetchers: &NestedGroup,
    model: &mut dyn Model,
    train: BoxedDataset,
    held_out: HeldOut,
) -> Result<()> {
    let (process, options, count) = (context.process, context.options, model.parameter_count());
    let (position, mut values) = context.read_all()?;
    let mut loader =
        options.loader.clone().resume(position.loader.clone()).attach(train, prefetchers, process)?;
    let mut bookkeeper = Bookkeeper::new(context, position, held_out)?;
    let mut gradient = vec![0.0; count];
    while bookkeeper.has_work() {
        let (step, parameters) = (bookkeeper.position.step + 1, &values[..count]);
        if bookkeeper.position.owes_metrics {
            bookkeeper.send_metrics(model, parameters, Vec::new())?;
            continue;
        }
        process.begin(Some(step));
        let batch = match loader.next_batch() {
            Err(_) if process.should_stop() => break,
            batch => batch?,
        };
        bookkeeper.position.seconds.data += bookkeeper.clock.lap();

        let score = checked(model.gradient(parameters, &batch, &mut gradient), step)?;
        let (score, scored) = without_substitutes(score, (&batch, loader.substitutes()), model, parameters);
        bookkeeper.position.seconds.gradient += bookkeeper.clock.lap();
        // Here, before the update, the parameters are known to give a finite loss.
        if bookkeeper.clock.snapshot_if_due(context, &bookkeeper.position, &values)? {
            bookkeeper.position.seconds.bookkeeping += bookkeeper.clock.lap();
        }

        let (parameters, state) = values.split_at_mut(count);
        options.optimizer.apply(step, bookkeeper.rate(), parameters, state, &gradient);
        bookkeeper.position.loader = loader.state();
        bookkeeper.count_update(score, scored, batch.len());
    }
    bookkeeper.check_parameters(&values)?;
    context.snapshot.publish(&bookkeeper.position, &values)
}
