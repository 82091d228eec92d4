//! What each of a training run's workers does, by the strategy.

use super::bookkeeping::HeldOut;
use super::importance::ImportanceShared;
use super::position::Position;
use super::server::AsyncShared;
use super::strategy::StrategyKind;
use super::sync::SyncShared;
use super::trainer::{BoxedDataset, LearnerOptions};
use super::{Trainer, single};
use crate::dispatch::NestedGroup;
use crate::error::Result;
use crate::log::Sink;
use crate::model::{Model, use_threads};
use crate::process::{ProcessHandle, RoleKind};
use crate::run::RunShared;

/// What a strategy's processes share. The owner has no part in it.
enum StrategyState {
    Single(NestedGroup),
    Sync(SyncShared),
    Async(AsyncShared),
    Importance(Box<ImportanceShared>),
}

/// All that the workers inherit from their supervisor.
pub(super) struct Workers<'a, M> {
    pub model: M,
    pub options: LearnerOptions,
    /// Each worker takes its own copy out.
    data: Option<(BoxedDataset, HeldOut)>,
    state: StrategyState,
    threads: usize,
    sinks: Vec<Box<dyn Sink + 'a>>,
}

impl<'a, M: Model> Workers<'a, M> {
    pub fn new(trainer: Trainer<'a, M>) -> Result<Self> {
        let (loader, parameters) = (&trainer.options.loader, trainer.model.parameter_count());
        let state = match trainer.strategy.clone() {
            StrategyKind::Single | StrategyKind::Auto => {
                StrategyState::Single(loader.nested(loader.roles("sample").len() + 1)?)
            }
            StrategyKind::Sync(learners) => StrategyState::Sync(SyncShared::create(learners, parameters)?),
            StrategyKind::Async(options) => StrategyState::Async(AsyncShared::create(options, parameters)?),
            StrategyKind::Importance(options) => {
                let sizes = trainer.splits().map(|data| data.map_or(0, |data| data.len()));
                StrategyState::Importance(Box::new(ImportanceShared::create(options, sizes)?))
            }
        };
        let threads = trainer.learner_threads();
        let Trainer { model, options, train, validation, test, sinks, .. } = trainer;
        Ok(Self { model, options, data: Some((train, [validation, test])), state, threads, sinks })
    }

    /// The life of the worker `process`.
    pub fn serve(&mut self, shared: &RunShared<Position>, process: &ProcessHandle) -> Result<()> {
        let (train, held_out) = self.data.take().expect("each worker is a new copy of the supervisor");
        let model = &mut self.model;
        let is_learner = process.board().shown_role(process.index()).kind == RoleKind::Learner;
        shared.serve(process, &self.options, &mut self.sinks, |context| {
            if is_learner {
                use_threads(self.threads)?;
            }
            match &self.state {
                StrategyState::Single(prefetchers) if is_learner => {
                    single::learn(context, prefetchers, model, train, held_out)
                }
                StrategyState::Single(prefetchers) => {
                    context.options.loader.serve(train, prefetchers, process)
                }
                StrategyState::Sync(shared) => shared.learn(context, model, train, held_out),
                StrategyState::Async(shared) => shared.join(context, model, train, held_out),
                StrategyState::Importance(shared) if is_learner => {
                    shared.learn(context, model, train, held_out)
                }
                StrategyState::Importance(shared) => shared.score(context, model, train, held_out),
            }
        })
    }
}
