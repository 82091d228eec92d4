//! The options of a run, and everything that happens before its processes start.

use std::path::Path;
use std::time::Duration;

use super::position::{Identity, Position, Saved};
use super::single::{Post, learn};
use super::{Event, Progress, Summary};
use crate::data::{Dataset, Loader, LoaderBuilder, OnError};
use crate::error::{Error, Result};
use crate::log::{Hub, Sender, machine_facts};
use crate::model::{Model, Optimizer, Schedule, vector_instructions};
use crate::process::{Board, OWNER, Role, Seat, Signals, Supervisor, check_single_threaded, cores};
use crate::run::{CONFIG_FILE, Checkpoint, Ending, MACHINE_FILE, News, RunFolder, Session, Start};
use crate::shm::{Snapshot, check_memory};

const MAX_EPOCHS: u64 = 1_000_000_000;
const MAX_THREADS: usize = 256;
const THREADS_REMEDY: &str = "train before the program starts threads";

pub(super) type BoxedDataset = Box<dyn Dataset + Send>;

/// The options that the learner needs.
pub(super) struct Recipe {
    pub loader: LoaderBuilder,
    pub optimizer: Optimizer,
    pub schedule: Schedule,
    pub epochs: u64,
    pub log_every: u64,
    pub threads: usize,
}

/// Trains a [`Model`] under a supervisor, with prefetchers, a learner and a logger.
///
/// The result is the same, byte for byte, at any number of workers and through any crash or
/// resume. While it runs, SIGINT, SIGTERM and SIGHUP stop it with a checkpoint, SIGUSR1 writes one
/// and goes on, and tracing events go to the run's log. It forks, so the program must have one
/// thread. `examples/custom_model.rs` shows it in use.
#[must_use]
pub struct Trainer<'a, M> {
    model: M,
    train: BoxedDataset,
    validation: Option<BoxedDataset>,
    test: Option<BoxedDataset>,
    recipe: Recipe,
    seed: u64,
    deadline: Option<Duration>,
    checkpoint_every: Duration,
    observer: Box<dyn FnMut(Event<'_>) + 'a>,
    /// The text of `config.toml`, which only the command writes.
    pub(crate) config: Option<String>,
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
            recipe: Recipe {
                loader,
                optimizer,
                schedule: Schedule::constant(),
                epochs: 1,
                log_every: 10,
                threads: cores().min(4),
            },
            seed: 0,
            deadline: None,
            checkpoint_every: Duration::from_secs(60),
            observer: Box::new(|_| ()),
            config: None,
        }
    }

    fn with_loader(mut self, change: impl FnOnce(LoaderBuilder) -> LoaderBuilder) -> Self {
        self.recipe.loader = change(self.recipe.loader);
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
        self.recipe.optimizer = optimizer;
        self
    }

    /// How the learning rate changes.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.recipe.schedule = schedule;
        self
    }

    /// The passes over the data. A resume may raise it.
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.recipe.epochs = epochs;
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

    /// The prefetchers: see [`LoaderBuilder::workers`].
    pub fn workers(self, workers: usize) -> Self {
        self.with_loader(|loader| loader.workers(workers))
    }

    /// The learner's threads, from 1 to 256. They form the rayon pool that the model runs in, and
    /// do not change [`Mlp`](crate::Mlp)'s results. Default: the cores, up to 4.
    pub fn threads(mut self, threads: usize) -> Self {
        self.recipe.threads = threads;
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
        self.recipe.log_every = steps;
        self
    }

    /// Calls `observer` in this process as the run goes on.
    pub fn on_event(mut self, observer: impl FnMut(Event<'_>) + 'a) -> Self {
        self.observer = Box::new(observer);
        self
    }

    /// Trains until the last epoch or a signal, writing the run into `folder`.
    ///
    /// After an error the folder holds the last good state, and can be resumed.
    pub fn run(mut self, folder: impl AsRef<Path>, start: Start) -> Result<Summary> {
        self.validate()?;
        let (loader, batches) = self.recipe.loader.plan(&self.train)?;
        let signals = Signals::listen()?;
        let folder = RunFolder::open(folder.as_ref(), start)?;
        let (saved, values) = self.starting_point(&folder, Position::new(loader))?;

        let header_bytes = 1024 + 10 * self.recipe.loader.skip_budget().min(self.train.len());
        let snapshot = Snapshot::create(header_bytes, values.len())?;
        snapshot.publish(&saved.position, &values)?;
        drop(values);

        let mut roles = self.recipe.loader.roles("sample");
        let (learner, logger) = (roles.len() + 1, roles.len() + 2);
        roles.extend([Role::new("learner-0", "step", self.deadline), Role::new("logger", "", self.deadline)]);
        let board = Board::create(roles.len(), learner - 1 + self.recipe.threads)?;
        let lanes = self.recipe.loader.lanes(learner)?;
        let names =
            ["owner"].into_iter().chain(roles.iter().map(|role| role.name.as_str())).map(String::from);
        let hub = Hub::create(&folder.path, &board, names.collect(), logger, saved.position.logged_step())?;

        let Self { mut model, train, validation, test, recipe, checkpoint_every, mut observer, .. } = self;
        let mut data = Some((train, validation, test));
        let body = |seat: &Seat| {
            let log = &Sender::connect(&hub, seat.index());
            let data = data.take().expect("each worker is a new copy of the supervisor");
            match seat.index() {
                index if index == logger => hub.serve(seat),
                index if index == learner => {
                    learn(Post { seat, log, lanes: &lanes, snapshot: &snapshot }, &recipe, &mut model, data)
                }
                _ => recipe.loader.serve(data.0, &lanes, seat),
            }
        };
        let supervisor = Supervisor::fork(&board, roles, Box::new(body), THREADS_REMEDY)?;
        let _log = Sender::connect(&hub, OWNER);
        let progress = |position: &Position| Progress::at(position, recipe.epochs * batches);
        let observer = &mut |news: News<'_, Position>| match news {
            News::Position(position) => observer(Event::Progress(&progress(position))),
            News::Warning(text) => observer(Event::Warning(text)),
            News::Checkpoint(path) => observer(Event::Checkpoint(path)),
        };
        let session = Session {
            folder: &folder,
            hub: &hub,
            snapshot: &snapshot,
            supervisor: Some(supervisor),
            seat: Seat::new(&board, OWNER),
            learner,
            signals: &signals,
            observer,
            checkpoint_every,
            saved,
        };
        let Ending { status, position, restarts } = session.run(|Saved { identity, position }, values| {
            let phases = position.seconds.named().map(|(phase, seconds)| format!("{phase} {seconds:.3} s"));
            tracing::info!("time per phase: {}", phases.join(", "));
            let is_finished = position.is_finished(recipe.epochs);
            if is_finished {
                folder.write_model(&identity.model, &model.export(&values[..identity.parameters]))?;
            }
            Ok(is_finished)
        })?;
        Ok(Summary { status, progress: progress(&position), restarts })
    }

    fn validate(&self) -> Result<()> {
        let Recipe { loader, optimizer, schedule, epochs, log_every, threads } = &self.recipe;
        optimizer.validate()?;
        schedule.validate(self.validation.is_some())?;
        if *epochs > MAX_EPOCHS {
            return Err(Error::invalid(format_args!("there can be at most {MAX_EPOCHS} epochs")));
        }
        if !(1..=MAX_THREADS).contains(threads) {
            return Err(Error::invalid(format_args!("the learner needs 1 to {MAX_THREADS} threads")));
        }
        if *log_every == 0 {
            return Err(Error::invalid("the steps between lines of metrics must be at least 1"));
        }
        [&self.validation, &self.test]
            .into_iter()
            .flatten()
            .try_for_each(|data| loader.plan(data).map(drop))?;
        // The learner's copy, two in the snapshot, one for writing checkpoints, and the gradient.
        let copies = 4 * (1 + optimizer.state_width()) + 1;
        let needed = self.model.parameter_count().saturating_mul(copies * size_of::<f32>());
        check_memory(needed, "the model", "use a smaller one")?;
        check_single_threaded(THREADS_REMEDY)
    }

    /// Reads the last checkpoint or makes the first. Nothing is written until a resume is accepted.
    fn starting_point(&mut self, folder: &RunFolder, beginning: Position) -> Result<(Saved, Vec<f32>)> {
        let identity = Identity {
            data: [Some(&self.train), self.validation.as_ref(), self.test.as_ref()]
                .map(|data| data.map(summarise)),
            model: self.model.metadata(),
            parameters: self.model.parameter_count(),
            optimizer: self.recipe.optimizer.name().to_owned(),
        };
        let found = Checkpoint::<Saved>::read_latest(&folder.path, &mut |text| {
            (self.observer)(Event::Warning(&text))
        })?;
        if let Some(Checkpoint { state, .. }) = &found {
            let refused = |cause| Error::in_file(&folder.path, format_args!("cannot resume: {cause}"));
            state.identity.check(&identity).map_err(refused)?;
            let (_, batches) =
                self.recipe.loader.clone().resume(state.position.loader.clone()).plan(&self.train)?;
            let (begun, epochs) = (state.position.step.div_ceil(batches), self.recipe.epochs);
            if begun > epochs {
                return Err(refused(Error::invalid(format_args!(
                    "the run has reached epoch {begun}, which is past {epochs}"
                ))));
            }
        }
        self.config.iter().try_for_each(|text| folder.write_text(CONFIG_FILE, text))?;
        folder.write_text(MACHINE_FILE, &format!("{:#}\n", machine_facts(vector_instructions())))?;
        if let Some(Checkpoint { state, values, .. }) = found {
            return Ok((state, values));
        }
        let mut values = vec![0.0; identity.parameters * (1 + self.recipe.optimizer.state_width())];
        self.model.initialize(self.seed, &mut values[..identity.parameters]);
        let saved = Saved { identity, position: beginning };
        Checkpoint::write(&folder.path, 0, &saved, &values)?;
        Ok((saved, values))
    }
}

fn summarise(data: &BoxedDataset) -> String {
    let layout = data.layout();
    let fields: Vec<_> =
        layout.fields().map(|(name, dtype, shape)| format!("{name}: {dtype}{shape:?}")).collect();
    format!("{} samples ({}) with fingerprint {:016x}", data.len(), fields.join(", "), data.fingerprint())
}
