//! Everything that happens before a run's processes start, and which of them does what.

use std::ops::RangeInclusive;
use std::path::Path;

use super::bookkeeping::{HeldOut, TrainContext};
use super::importance::ImportanceShared;
use super::position::{Identity, Position, Saved};
use super::server::AsyncShared;
use super::strategy::{Choice, StrategyKind};
use super::sync::SyncShared;
use super::trainer::{BoxedDataset, LearnerOptions, THREADS_REMEDY};
use super::{Event, Progress, Summary, Trainer, single};
use crate::dispatch::WorkerQueues;
use crate::error::{Error, Result};
use crate::log::{LogSender, SharedLog};
use crate::model::{Model, use_threads};
use crate::process::{Board, OWNER, ProcessHandle, Remedy, Role, RoleKind, Signals, Supervisor, cores};
use crate::run::{Checkpoint, RunEvent, RunFolder, RunOutcome, Session, Start};
use crate::shm::{Snapshot, check_memory};

/// What a strategy's processes share.
enum StrategyState {
    Single(WorkerQueues),
    Sync(SyncShared),
    Async(AsyncShared),
    Importance(Box<ImportanceShared>),
}

/// The workers of a run. The logger comes after them.
struct ProcessPlan {
    state: StrategyState,
    roles: Vec<Role>,
    /// The seats of the learners. Those before them feed them.
    learners: RangeInclusive<usize>,
    /// The threads that compute at once.
    busy: usize,
}

impl<M: Model> Trainer<'_, M> {
    /// Trains until the last epoch or a signal, writing the run into `folder`.
    ///
    /// After an error the folder holds the last good state, and can be resumed.
    pub fn run(mut self, folder: impl AsRef<Path>, start: Start) -> Result<Summary> {
        self.validate()?;
        let (loader, batches) = self.options.loader.plan(&self.train)?;
        let signals = Signals::listen()?;
        let folder = RunFolder::open(folder.as_ref(), start)?;
        let (saved, values) = self.starting_point(&folder, Position::new(loader))?;

        // A parameter server's ledger names up to one open batch for each learner.
        let header_bytes = 4096 + 10 * self.options.loader.skip_budget().min(self.train.len());
        let snapshot = Snapshot::create(header_bytes, values.len())?;
        snapshot.publish(&saved.position, &values)?;
        drop(values);

        let threads = self.threads.unwrap_or(self.strategy.threads());
        let ProcessPlan { state, mut roles, learners, busy } = self.cast(threads)?;
        roles.push(Role::new(RoleKind::Logger, "", self.deadline));
        let (board, logger) = (Board::create(roles.len(), busy)?, roles.len());
        board.offer(self.open_remedies(threads, batches));
        let server = matches!(state, StrategyState::Async(_)).then_some("server");
        let names = ["owner"].into_iter().chain(roles.iter().map(|role| role.name.as_str())).chain(server);
        let shared_log = SharedLog::create(
            &folder.path,
            &board,
            names.map(String::from).collect(),
            logger,
            saved.position.logged_step(),
        )?;

        let Self {
            mut model,
            train,
            validation,
            test,
            options,
            checkpoint_every,
            mut observer,
            mut sinks,
            fork,
            ..
        } = self;
        let has_sinks = !sinks.is_empty();
        let mut data = Some((train, [validation, test]));
        let body = |process: &ProcessHandle| {
            let context = TrainContext {
                process,
                log: &LogSender::connect(&shared_log, process.index()),
                options: &options,
                batches,
                snapshot: &snapshot,
            };
            let (train, held_out) = data.take().expect("each worker is a new copy of the supervisor");
            match process.index() {
                index if index == logger => shared_log.serve(process, &mut sinks),
                index if learners.contains(&index) => use_threads(threads)
                    .and_then(|()| state.learn(context, &shared_log, &mut model, train, held_out)),
                _ => state.feed(context, &mut model, train, held_out),
            }
        };
        let supervisor = Supervisor::fork_by(fork, &board, roles, Box::new(body), THREADS_REMEDY)?;
        let _log = LogSender::connect(&shared_log, OWNER);
        let progress = |position: &Position| Progress::at(position, options.epochs * batches);
        let observer = &mut |event: RunEvent<'_, Position>| match event {
            RunEvent::Position(position) => observer(Event::Progress(&progress(position))),
            RunEvent::Warning(text) => observer(Event::Warning(text)),
            RunEvent::Checkpoint(path) => observer(Event::Checkpoint(path)),
        };
        let session = Session {
            folder: &folder,
            shared_log: &shared_log,
            snapshot: &snapshot,
            supervisor: Some(supervisor),
            process: ProcessHandle::new(&board, OWNER),
            learners,
            is_vetted: matches!(state, StrategyState::Single(_)),
            has_sinks,
            signals: &signals,
            observer,
            checkpoint_every,
            saved,
        };
        let RunOutcome { status, position, restarts } =
            session.run(|Saved { identity, position }, values| {
                let phases =
                    position.seconds.named().map(|(phase, seconds)| format!("{phase} {seconds:.3} s"));
                tracing::info!("time per phase: {}", phases.join(", "));
                let is_finished = position.is_finished(options.epochs);
                if is_finished {
                    folder.write_model(&identity.model, &model.export(&values[..identity.parameters]))?;
                }
                Ok(is_finished)
            })?;
        Ok(Summary { status, progress: progress(&position), restarts })
    }

    fn cast(&self, threads: usize) -> Result<ProcessPlan> {
        let (LearnerOptions { loader, .. }, parameters) = (&self.options, self.model.parameter_count());
        let (state, mut roles, learners) = match &self.strategy {
            StrategyKind::Single | StrategyKind::Auto => {
                let roles = loader.roles("sample");
                (StrategyState::Single(loader.queues(roles.len() + 1)?), roles, 1)
            }
            StrategyKind::Sync(learners) => {
                (StrategyState::Sync(SyncShared::create(*learners, parameters)?), Vec::new(), *learners)
            }
            StrategyKind::Async(options) => (
                StrategyState::Async(AsyncShared::create(options.clone(), parameters)?),
                Vec::new(),
                options.learners + 1,
            ),
            StrategyKind::Importance(options) => {
                let sizes = self.splits().map(|data| data.map_or(0, |data| data.len()));
                let scorers = Role::new(RoleKind::Scorer, "block", self.deadline).numbered(options.scorers);
                (
                    StrategyState::Importance(ImportanceShared::create(options.clone(), sizes)?.into()),
                    scorers,
                    1,
                )
            }
        };
        let feeders = roles.len();
        roles.extend(Role::new(RoleKind::Learner, "step", self.deadline).numbered(learners));
        Ok(ProcessPlan {
            state,
            learners: feeders + 1..=roles.len(),
            roles,
            busy: feeders + learners * threads,
        })
    }

    /// The changes that could make this run faster.
    fn open_remedies(&self, threads: usize, batches: u64) -> Vec<Remedy> {
        let is_single = matches!(self.strategy, StrategyKind::Single);
        let own = [
            (is_single, Remedy::Workers),
            (matches!(self.strategy, StrategyKind::Sync(_) | StrategyKind::Async(_)), Remedy::Learners),
            (self.strategy.computing_processes() * threads < cores(), Remedy::Threads),
            (batches > 1, Remedy::BatchSize),
            (is_single && cores() > 1, Remedy::Sync),
        ];
        let own = own.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy));
        own.chain(self.remedies.iter().copied()).collect()
    }

    fn splits(&self) -> [Option<&BoxedDataset>; 3] {
        [Some(&self.train), self.validation.as_ref(), self.test.as_ref()]
    }

    /// Reads the last checkpoint or makes the first, and settles `auto`. Nothing is written until a
    /// resume is accepted.
    fn starting_point(&mut self, folder: &RunFolder, beginning: Position) -> Result<(Saved, Vec<f32>)> {
        let found = Checkpoint::<Saved>::read_latest(&folder.path, &mut |text| {
            (self.observer)(Event::Warning(&text))
        })?;
        let parameters = self.model.parameter_count();
        if let StrategyKind::Auto = self.strategy {
            let recorded = found.as_ref().and_then(|found| found.state.identity.strategy);
            let rows = beginning.loader.batch_size().min(self.train.len());
            self.strategy = recorded.unwrap_or(Choice::suiting(cores(), parameters, rows)).into();
        }
        // Two copies in the snapshot, a learner's and one for checkpoints; and two gradients and the
        // parameters for each process.
        let copies = 4 * (1 + self.options.optimizer.state_width()) + 3 * self.strategy.computing_processes();
        check_memory(parameters.saturating_mul(copies * size_of::<f32>()), "the model", "use a smaller one")?;
        let identity = Identity {
            data: self.splits().map(|data| data.map(summarise)),
            content_digests: self.splits().map(|data| data?.content_digest()),
            model: self.model.metadata(),
            parameters,
            optimizer: self.options.optimizer.name().to_owned(),
            strategy: self.strategy.choice(),
        };
        if let Some(Checkpoint { state, .. }) = &found {
            self.check_resume(state, &identity)
                .map_err(|cause| Error::in_file(&folder.path, format_args!("cannot resume: {cause}")))?;
        }
        let config = self.config.take().map(|config| config(identity.strategy)).transpose()?;
        let (saved, values) = folder.begin(config.as_deref(), found, || {
            let mut values = vec![0.0; parameters * (1 + self.options.optimizer.state_width())];
            self.model.initialize(self.seed, &mut values[..parameters]);
            (Saved { identity: identity.clone(), position: beginning }, values)
        })?;
        Ok((Saved { identity, ..saved }, values))
    }

    fn check_resume(&self, saved: &Saved, now: &Identity) -> Result<()> {
        saved.identity.check(now)?;
        let (_, batches) =
            self.options.loader.clone().resume(saved.position.loader.clone()).plan(&self.train)?;
        let (begun, epochs) = (saved.position.step.div_ceil(batches), self.options.epochs);
        if begun > epochs {
            return Err(Error::invalid(format_args!(
                "the run has reached epoch {begun}, which is past {epochs}"
            )));
        }
        Ok(())
    }
}

impl StrategyState {
    fn learn(
        &self,
        context: TrainContext<'_>,
        shared_log: &SharedLog,
        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        match self {
            Self::Single(lanes) => single::learn(context, lanes, model, train, held_out),
            Self::Sync(shared) => shared.learn(context, model, train, held_out),
            Self::Async(exchange) => exchange.join(context, shared_log, model, train, held_out),
            Self::Importance(shared) => shared.learn(context, model, train, held_out),
        }
    }

    fn feed(
        &self,
        context: TrainContext<'_>,
        model: &mut dyn Model,
        train: BoxedDataset,
        held_out: HeldOut,
    ) -> Result<()> {
        match self {
            Self::Single(lanes) => context.options.loader.serve(train, lanes, context.process),
            Self::Importance(shared) => shared.score(context, model, train, held_out),
            Self::Sync(_) | Self::Async(_) => unreachable!("these learners read their own samples"),
        }
    }
}

fn summarise(data: &BoxedDataset) -> String {
    let layout = data.layout();
    let fields: Vec<_> =
        layout.fields().map(|(name, dtype, shape)| format!("{name}: {dtype}{shape:?}")).collect();
    format!("{} samples ({}) with fingerprint {:016x}", data.len(), fields.join(", "), data.fingerprint())
}
