//! The options of a run.

use std::time::Duration;

use super::strategy::{Choice, StrategyKind};
use super::{Event, Strategy};
use crate::error::{Error, Result};
use crate::loader::{Dataset, Loader, LoaderBuilder, OnError};
use crate::log::Sink;
use crate::model::{Model, Optimizer, Schedule};
use crate::process::{Fork, Remedy, cores};

const MAX_EPOCHS: u64 = 1_000_000_000;
const MAX_THREADS: usize = 256;

pub(super) type BoxedDataset = Box<dyn Dataset + Send>;

/// Makes the text of `config.toml`, given what `auto` chose.
pub(crate) type ConfigText<'a> = Box<dyn FnOnce(Option<Choice>) -> Result<String> + 'a>;

/// The options that learners need.
#[derive(Debug)]
pub(super) struct LearnerOptions {
    pub loader: LoaderBuilder,
    pub optimizer: Optimizer,
    pub schedule: Schedule,
    pub epochs: u64,
    pub log_every: u64,
    /// The batches in an epoch. It is filled in when the run starts.
    pub batches: u64,
}

impl LearnerOptions {
    pub fn total_steps(&self) -> u64 {
        self.epochs * self.batches
    }
}

/// Trains a [`Model`] under a supervisor, with learners, the processes that feed them, and a logger.
///
/// With the default [`Strategy`], the result is the same, byte for byte, at any number of workers and
/// through any crash or resume. While it runs, SIGINT, SIGTERM and SIGHUP stop it with a checkpoint,
/// SIGUSR1 writes one and goes on, and tracing events go to the run's log. Start it with [`run`](Self::run)
/// or, in a program with threads, with [`run_with`](Self::run_with). `examples/custom_model.rs` shows it in use.
#[must_use]
pub struct Trainer<'a, M> {
    pub(super) model: M,
    pub(super) train: BoxedDataset,
    pub(super) validation: Option<BoxedDataset>,
    pub(super) test: Option<BoxedDataset>,
    pub(super) options: LearnerOptions,
    pub(super) strategy: StrategyKind,
    pub(super) threads: Option<usize>,
    pub(super) seed: u64,
    pub(super) deadline: Option<Duration>,
    pub(super) checkpoint_every: Duration,
    pub(super) observer: Box<dyn FnMut(Event<'_>) + 'a>,
    pub(crate) sinks: Vec<Box<dyn Sink + 'a>>,
    /// What forks in this process's place, if the sinks are an interpreter's.
    pub(crate) fork: Option<&'a dyn Fork>,
    /// The maker of `config.toml`, which only the command has.
    pub(crate) config: Option<ConfigText<'a>>,
    /// The changes that may be recommended for a slow run, beside the trainer's own options.
    pub(crate) remedies: Vec<Remedy>,
}

impl<'a, M: Model> Trainer<'a, M> {
    /// One epoch of shuffled batches of 32, with Adam at a rate of 0.001.
    pub fn new(model: M, data: impl Dataset + Send + 'static) -> Self {
        let loader = Loader::builder().shuffle(true).batch_size(32);
        let optimizer = Optimizer::adam(1e-3);
        Self {
            model,
            train: Box::new(data),
            validation: None,
            test: None,
            options: LearnerOptions {
                loader,
                optimizer,
                schedule: Schedule::constant(),
                epochs: 1,
                log_every: 10,
                batches: 0,
            },
            strategy: StrategyKind::Single,
            threads: None,
            seed: 0,
            deadline: None,
            checkpoint_every: Duration::from_secs(60),
            observer: Box::new(|_| ()),
            sinks: Vec::new(),
            fork: None,
            config: None,
            remedies: Vec::new(),
        }
    }

    fn with_loader(mut self, change: impl FnOnce(LoaderBuilder) -> LoaderBuilder) -> Self {
        self.options.loader = change(self.options.loader);
        self
    }

    /// Data that is scored after each epoch, and that a plateau schedule follows.
    pub fn validation(mut self, data: impl Dataset + Send + 'static) -> Self {
        self.validation = Some(Box::new(data));
        self
    }

    /// Data that is scored after each epoch and has no effect on training.
    pub fn test(mut self, data: impl Dataset + Send + 'static) -> Self {
        self.test = Some(Box::new(data));
        self
    }

    /// The update rule.
    pub fn optimizer(mut self, optimizer: Optimizer) -> Self {
        self.options.optimizer = optimizer;
        self
    }

    /// How the learning rate changes.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.options.schedule = schedule;
        self
    }

    /// The passes over the data. A resume may raise it.
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.options.epochs = epochs;
        self
    }

    /// The samples in a step.
    pub fn batch_size(self, size: usize) -> Self {
        self.with_loader(|loader| loader.batch_size(size))
    }

    /// Decides the starting parameters and the order of the samples. Default: 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self.with_loader(|loader| loader.seed(seed))
    }

    /// How the work is divided among processes. A resume may change it. Default: [`Strategy::single`].
    pub fn strategy(mut self, strategy: impl Into<Strategy>) -> Self {
        self.strategy = strategy.into().0;
        self
    }

    /// The prefetchers: see [`LoaderBuilder::workers`]. In other strategies than `single`, learners and
    /// scorers read their own samples.
    pub fn workers(self, workers: usize) -> Self {
        self.with_loader(|loader| loader.workers(workers))
    }

    /// Each learner's threads, from 1 to 256. They form the rayon pool that the model runs in, and
    /// do not change [`Mlp`](crate::Mlp)'s results. Default: its share of the cores, up to 4.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// What to do about a bad sample: see [`OnError`].
    pub fn on_error(self, policy: OnError) -> Self {
        self.with_loader(|loader| loader.on_error(policy))
    }

    /// Kills and replaces any process that spends longer than this on one sample, step or write.
    /// Default: no deadline, and a warning after 30 s.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.deadline = Some(limit);
        self.with_loader(|loader| loader.deadline(limit))
    }

    /// The time between checkpoints. Default: a minute.
    pub fn checkpoint_every(mut self, interval: Duration) -> Self {
        self.checkpoint_every = interval;
        self
    }

    /// The steps between lines of metrics. An epoch's last step always gets one. Default: 10.
    pub fn log_every(mut self, steps: u64) -> Self {
        self.options.log_every = steps;
        self
    }

    /// Calls `observer` in this process as the run goes on.
    pub fn on_event(mut self, observer: impl FnMut(Event<'_>) + 'a) -> Self {
        self.observer = Box::new(observer);
        self
    }

    /// Adds a place that the metrics go to, beside the run's folder.
    pub fn sink(mut self, sink: impl Sink + 'a) -> Self {
        self.sinks.push(Box::new(sink));
        self
    }

    pub(super) fn splits(&self) -> [Option<&BoxedDataset>; 3] {
        [Some(&self.train), self.validation.as_ref(), self.test.as_ref()]
    }

    pub(super) fn learner_threads(&self) -> usize {
        self.threads.unwrap_or_else(|| (cores() / self.strategy.computing_processes().max(1)).clamp(1, 4))
    }

    pub(super) fn validate(&self) -> Result<()> {
        let LearnerOptions { loader, optimizer, schedule, epochs, log_every, .. } = &self.options;
        self.strategy.validate()?;
        optimizer.validate()?;
        schedule.validate(self.validation.is_some())?;
        if *epochs > MAX_EPOCHS {
            return Err(Error::invalid(format_args!("there can be at most {MAX_EPOCHS} epochs")));
        }
        if self.threads.is_some_and(|threads| !(1..=MAX_THREADS).contains(&threads)) {
            return Err(Error::invalid(format_args!("the learner needs 1 to {MAX_THREADS} threads")));
        }
        if *log_every == 0 {
            return Err(Error::invalid("the steps between lines of metrics must be at least 1"));
        }
        for data in [&self.validation, &self.test].into_iter().flatten() {
            loader.plan(data)?;
        }
        Ok(())
    }
}
