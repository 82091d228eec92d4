//! Starts a training run, by forking or from a fresh run of the executable.

use std::fs::File;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::position::{Identity, Position, Saved};
use super::strategy::{Choice, StrategyKind};
use super::trainer::{BoxedDataset, LearnerOptions};
use super::workers::Workers;
use super::{Event, Progress, Summary, Trainer};
use crate::error::{BoxError, Error, ReadError, Result, with_causes};
use crate::model::Model;
use crate::process::{Body, Call, Remedy, Role, RoleKind, check_single_threaded, cores};
use crate::run::{Launch, RunEvent, RunOutcome, RunPlan, RunShared, Session, Start};
use crate::shm::check_memory;

const THREADS_REMEDY: &str = "use `Trainer::run_with`, or train before the program starts threads";

type Made<M> = Result<Trainer<'static, M>, BoxError>;

impl<M: Model + 'static> Trainer<'static, M> {
    /// Trains as [`run`](Self::run) does, in a program with threads: rayon, tokio or the test harness.
    ///
    /// The supervisor is a fresh start of this executable that never reaches `main`. It calls
    /// `make(argument)` once, and forks the workers from the trainer that it gets, with that trainer's
    /// [sinks](Self::sink). `make` is also called here, and this trainer's [observer](Self::on_event) gets the
    /// events. If the two differ in their data, model or options, the run is refused.
    ///
    /// ```no_run
    /// # use ringfeed::{BoxError, Mlp, Start, Trainer};
    /// # fn trainer_for(path: &str) -> Result<Trainer<'static, Mlp>, BoxError> { Err(path.into()) }
    /// let make = |(path, epochs): (String, u64)| Ok(trainer_for(&path)?.epochs(epochs));
    /// Trainer::run_with(make, ("data".to_owned(), 20), "runs/first", Start::Resume)?;
    /// # Ok::<(), ringfeed::Error>(())
    /// ```
    pub fn run_with<A: Serialize + DeserializeOwned>(
        make: fn(A) -> Result<Self, BoxError>,
        argument: A,
        folder: impl AsRef<Path>,
        start: Start,
    ) -> Result<Summary> {
        let call = Call::new(make, &argument)?;
        let mut trainer = made(make(argument))?;
        trainer.validate()?;
        let mut session = trainer.begin(folder.as_ref(), start)?;
        let expected = (trainer.strategy.choice(), trainer.outline(&session.saved.identity));
        // The workers have data of their own.
        let Self { model, options, train, validation, test, .. } = trainer;
        drop((train, validation, test));
        session.reexec(|address| {
            Call::new(RunShared::attach, &address)?.zip(&call)?.then(Self::in_supervisor, &expected)
        })?;
        finish(session, &model, &options)
    }

    /// What the workers of `run_with` run, given what the owner's trainer chose and was like.
    fn in_supervisor(
        (choice, outline): (Option<Choice>, String),
        (attached, trainer): (Result<(RunShared<Position>, File)>, Made<M>),
    ) -> Result<Body<'static>> {
        let (attached, mut trainer) = (attached?, made(trainer)?);
        trainer.options.batches = trainer.options.loader.plan(&trainer.train)?.1;
        if let (StrategyKind::Auto, Some(choice)) = (&trainer.strategy, choice) {
            trainer.strategy = choice.into();
        }
        if trainer.outline(&trainer.identity()) != outline {
            let problem = "the function given to `run_with` made other data, another model or other options";
            return Err(Error::invalid(format_args!(
                "{problem} in the supervisor; it must depend only on its argument"
            )));
        }
        let mut workers = Workers::new(trainer)?;
        Ok(Box::new(move |process| {
            // Naming the whole makes the closure own the folder's lock too.
            let (shared, _lock) = &attached;
            workers.serve(shared, process)
        }))
    }

    /// All that the workers' results depend on, in a form that two processes can compare.
    fn outline(&self, identity: &Identity) -> String {
        format!("{:?}", (identity, &self.options, &self.strategy))
    }
}

impl<'a, M: Model> Trainer<'a, M> {
    /// Trains until the last epoch or a signal, writing the run into `folder`.
    ///
    /// This method forks, so the program must have one thread. [`run_with`](Self::run_with) has no such limit.
    /// After an error the folder holds the last good state, and can be resumed.
    pub fn run(mut self, folder: impl AsRef<Path>, start: Start) -> Result<Summary> {
        self.validate()?;
        let interpreter = self.fork;
        if interpreter.is_none() {
            check_single_threaded(THREADS_REMEDY)?;
        }
        let mut session = self.begin(folder.as_ref(), start)?;
        let mut workers = Workers::new(self)?;
        session.fork(interpreter, THREADS_REMEDY, |shared, process| workers.serve(shared, process))?;
        finish(session, &workers.model, &workers.options)
    }

    /// Reads the last checkpoint or makes the first, and settles `auto`. Nothing is written until a
    /// resume is accepted.
    fn begin(&mut self, folder: &Path, start: Start) -> Result<Session<'a, Identity, Position>> {
        let (loader, batches) = self.options.loader.plan(&self.train)?;
        self.options.batches = batches;
        let mut observer = std::mem::replace(&mut self.observer, Box::new(|_| ()));
        let total_steps = self.options.total_steps();
        let observer = move |event: RunEvent<'_, Position>| match event {
            RunEvent::Position(position) => observer(Event::Progress(&Progress::at(position, total_steps))),
            RunEvent::Warning(text) => observer(Event::Warning(text)),
            RunEvent::Checkpoint(path) => observer(Event::Checkpoint(path)),
        };
        let launch = Launch::<Identity, _>::open(folder, start, Box::new(observer))?;

        let (parameters, rows) = (self.model.parameter_count(), 1 + self.options.optimizer.state_width());
        if let StrategyKind::Auto = self.strategy {
            let recorded = launch.saved().and_then(|saved| saved.identity.strategy);
            let batch_size = loader.batch_size().min(self.train.len());
            self.strategy = recorded.unwrap_or(Choice::suiting(cores(), parameters, batch_size)).into();
        }
        // Two copies in the snapshot, a learner's and one for checkpoints; and two gradients and the
        // parameters for each process.
        let copies = 4 * rows + 3 * self.strategy.computing_processes();
        check_memory(parameters.saturating_mul(copies * size_of::<f32>()), "the model", "use a smaller one")?;
        let identity = self.identity();
        if let Some(saved) = launch.saved()
            && let Err(cause) = self.check_resume(saved, &identity)
        {
            return Err(launch.refusal(format_args!("cannot resume: {cause}")));
        }
        launch.begin(identity, self.plan()?, || {
            let mut values = vec![0.0; parameters * rows];
            self.model.initialize(self.seed, &mut values[..parameters]);
            (Position::new(loader), values)
        })
    }

    fn identity(&self) -> Identity {
        Identity {
            data: self.splits().map(|data| data.map(summarise)),
            content_digests: self.splits().map(|data| data?.content_digest()),
            model: self.model.metadata(),
            parameters: self.model.parameter_count(),
            optimizer: self.options.optimizer.name().to_owned(),
            strategy: self.strategy.choice(),
        }
    }

    fn check_resume(&self, saved: &Saved, now: &Identity) -> Result<()> {
        saved.identity.check(now)?;
        let LearnerOptions { loader, epochs, batches, .. } = &self.options;
        loader.clone().resume(saved.position.loader.clone()).plan(&self.train)?;
        let begun = saved.position.step.div_ceil(*batches);
        if begun > *epochs {
            return Err(Error::invalid(format_args!(
                "the run has reached epoch {begun}, which is past {epochs}"
            )));
        }
        Ok(())
    }

    fn plan(&mut self) -> Result<RunPlan> {
        // Where learners update the snapshot in place, only what a worker has to copy is readable.
        let (feeders, learners, readable_values) = match &self.strategy {
            StrategyKind::Single | StrategyKind::Auto => (self.options.loader.roles("sample"), 1, usize::MAX),
            StrategyKind::Sync(learners) => (Vec::new(), *learners, 0),
            StrategyKind::Async(options) => (Vec::new(), options.learners + 1, self.model.parameter_count()),
            StrategyKind::Importance(options) => {
                (Role::new(RoleKind::Scorer, "block", self.deadline).numbered(options.scorers), 1, usize::MAX)
            }
        };
        Ok(RunPlan {
            config: self.config.take().map(|config| config(self.strategy.choice())).transpose()?,
            busy: feeders.len() + learners * self.learner_threads(),
            feeders,
            learners,

            has_sinks: !self.sinks.is_empty(),
            checks_parameters: matches!(self.strategy, StrategyKind::Single),
            // A parameter server's position names up to one open batch for each learner.
            position_bytes: 4096 + 10 * self.options.loader.skip_budget().min(self.train.len()),
            readable_values,
            deadline: self.deadline,
            checkpoint_every: self.checkpoint_every,
            remedies: self.open_remedies(),
        })
    }

    /// The changes that could make this run faster.
    fn open_remedies(&self) -> Vec<Remedy> {
        let is_single = matches!(self.strategy, StrategyKind::Single);
        let own = [
            (is_single, Remedy::Workers),
            (matches!(self.strategy, StrategyKind::Sync(_) | StrategyKind::Async(_)), Remedy::Learners),
            (self.strategy.computing_processes() * self.learner_threads() < cores(), Remedy::Threads),
            (self.options.batches > 1, Remedy::BatchSize),
            (is_single && cores() > 1, Remedy::Sync),
        ];
        let own = own.into_iter().filter(|(applies, _)| *applies).map(|(_, remedy)| remedy);
        own.chain(self.remedies.iter().copied()).collect()
    }
}

fn made<M>(trainer: Made<M>) -> Result<Trainer<'static, M>> {
    trainer
        .map_err(|cause| ReadError::caused_by(&*cause, with_causes(&*cause)).about("cannot make the trainer"))
}

/// Sees a run whose workers have been started to its end.
fn finish(
    session: Session<'_, Identity, Position>,
    model: &dyn Model,
    options: &LearnerOptions,
) -> Result<Summary> {
    let RunOutcome { status, position, restarts } = session.run(|Saved { identity, position }, values| {
        let phases = position.seconds.named().map(|(phase, seconds)| format!("{phase} {seconds:.3} s"));
        tracing::info!("time per phase: {}", phases.join(", "));
        if !position.is_finished(options.epochs) {
            return None;
        }
        Some((identity.model.clone(), model.export(&values[..identity.parameters])))
    })?;
    Ok(Summary { status, progress: Progress::at(&position, options.total_steps()), restarts })
}

fn summarise(data: &BoxedDataset) -> String {
    let layout = data.layout();
    let fields: Vec<_> =
        layout.fields().map(|(name, dtype, shape)| format!("{name}: {dtype}{shape:?}")).collect();
    format!("{} samples ({}) with fingerprint {:016x}", data.len(), fields.join(", "), data.fingerprint())
}
