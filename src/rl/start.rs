//! Everything that happens before a run's processes start, and which of them does what.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::agent::Agent;
use super::config::{Algorithm, RlOptions};
use super::impala::ImpalaQueues;
use super::learner::Learner;
use super::source::{EnvSource, GymnasiumProvider};
use super::{Config, Position, a2c, ppo};
use crate::env::{Actions, Env, EnvGroup, EnvPool, Step};
use crate::error::{BoxError, Error, Result};
use crate::log::{LogSender, SharedLog, Sink};
use crate::model::Optimizer;
use crate::process::{Board, Fork, OWNER, ProcessHandle, Remedy, Role, RoleKind, Signals, Supervisor, cores};
use crate::run::settings::Settings;
use crate::run::settings::Widths;
use crate::run::{Checkpoint, RunEvent, RunFolder, RunOutcome, Saved, Session, Start};
use crate::shm::{Snapshot, check_memory};

impl RlOptions {
    pub(super) fn optimizer(&self) -> Optimizer {
        let rule = if self.algorithm == Algorithm::Ppo { Optimizer::adam } else { Optimizer::rmsprop };
        rule(self.rate).clip_norm(self.clip_norm)
    }

    pub(super) fn is_finished(&self, position: &Position) -> bool {
        position.step >= self.max_steps || self.target.is_some_and(|target| position.has_reached(target))
    }
}

/// A run whose settings have been checked.
pub struct RlRun<'a> {
    pub options: RlOptions,
    source: EnvSource<'a>,
    agent: Agent,
    workers: usize,
    deadline: Option<Duration>,
    checkpoint_every: Duration,
    /// What must stay the same on a resume. It is also the model's metadata.
    identity: Value,
    config: String,
    remedies: Vec<Remedy>,
}

impl fmt::Display for RlRun<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [algorithm, env] =
            ["algorithm", "env"].map(|key| self.identity[key].as_str().unwrap_or_default());
        let origin = if self.source.gymnasium.is_some() { "Gymnasium's" } else { "the built-in" };
        write!(
            f,
            "{algorithm} on {origin} {env}; environments: {}, workers: {}",
            self.options.envs, self.workers
        )
    }
}

/// Keeps a policy's continuous actions within their bounds.
struct Bounded {
    env: Box<dyn Env + Send>,
    bounds: Vec<(f32, f32)>,
    action: Vec<f32>,
}

impl Env for Bounded {
    fn reset(&mut self, seed: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError> {
        self.env.reset(seed, observation)
    }

    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step, BoxError> {
        action.clone_into(&mut self.action);
        self.action
            .iter_mut()
            .zip(&self.bounds)
            .for_each(|(value, &(low, high))| *value = value.max(low).min(high));
        self.env.step(&self.action, observation)
    }
}

impl<'a> RlRun<'a> {
    pub fn new(
        config: &mut Config,
        gymnasium: Option<&'a dyn GymnasiumProvider>,
        deadline: Option<Duration>,
        checkpoint_every: Duration,
    ) -> Result<Self> {
        let source = EnvSource::find(config, gymnasium)?;
        let options = RlOptions::new(config, source.threshold)?;
        options.optimizer().validate()?;
        let hidden = &config.hidden.get_or_insert(Widths(vec![64, 64])).0;
        let (spec, agent) = (&source.spec, Agent::new(&source.spec, hidden)?);
        // Several copies of the model, and of a batch's steps with the networks' activations.
        let step = 16 * (2 * spec.observation + spec.action() + hidden.iter().sum::<usize>());
        let steps =
            options.n_steps.saturating_mul(options.envs.max(if options.algorithm == Algorithm::Impala {
                options.batch_size
            } else {
                0
            }));
        let needed = steps.saturating_mul(step).saturating_add(agent.count().saturating_mul(64));
        check_memory(needed, "the networks and their batches", "lower --hidden, --envs or --n-steps")?;

        let mut remedies = vec![Remedy::Flags];
        remedies.extend((options.algorithm != Algorithm::Impala).then_some(Remedy::Impala));
        remedies.extend((!hidden.is_empty()).then_some(Remedy::Hidden));

        let identity = json!({
            "kind": "policy",
            "env": config.env,
            "algorithm": options.algorithm,
            "observation": spec.observation,
            "actions": spec.actions,
            "hidden": hidden,
        });
        let workers = config
            .workers
            .map_or(if source.gymnasium.is_some() { cores() } else { 1 }, |workers| workers as usize);
        let workers = workers.min(options.envs);
        Ok(Self {
            options,
            source,
            agent,
            workers,
            deadline,
            checkpoint_every,
            identity,
            config: config.to_text()?,
            remedies,
        })
    }

    /// Trains until the target, the last step or a signal.
    pub fn run(
        self,
        folder: &Path,
        start: Start,
        (mut sinks, fork): (Vec<Box<dyn Sink>>, Option<&dyn Fork>),
        observer: &mut dyn FnMut(RunEvent<'_, Position>),
    ) -> Result<RunOutcome<Position>> {
        let Self {
            options,
            source: EnvSource { spec, mut make, gymnasium, .. },
            agent,
            workers,
            deadline,
            ..
        } = self;
        let is_impala = options.algorithm == Algorithm::Impala;
        // The process after the environments' workers drives them.
        let (driver, mut actor) = (workers + 1, agent.clone());
        let bounds =
            if let Actions::Continuous(bounds) = &spec.actions { bounds.clone() } else { Vec::new() };
        let act = move |parameters: &[f32], observations: &[f32], seeds: &[u64], actions: &mut [f32]| {
            actor.act(parameters, observations, seeds, actions).expect("the plan has checked the memory");
        };
        let builder = EnvPool::builder(spec.clone(), options.envs).workers(workers).restart(true);
        let builder = deadline
            .into_iter()
            .fold(builder.policy(agent.policy_count(), act), |builder, limit| builder.deadline(limit));
        let mut envs = builder.wire(driver, move |env| {
            Ok(Bounded { env: make(env)?, bounds: bounds.clone(), action: Vec::new() })
        })?;
        let impala = is_impala.then(|| ImpalaQueues::create(&options, &spec, driver)).transpose()?;

        let signals = Signals::listen()?;
        let folder = RunFolder::open(folder, start)?;
        let (saved, values) =
            starting_point(&folder, (&options, &agent), self.identity, &self.config, observer)?;
        let snapshot = Snapshot::create(2048, values.len())?;
        snapshot.publish(&saved.position, &values)?;
        envs.shared.parameters.publish(&saved.position.updates, &values[..agent.policy_count()])?;

        let mut roles = envs.roles();
        let role = |kind| Role::new(kind, "step", deadline);
        if is_impala {
            roles.push(role(RoleKind::Inference));
            roles.extend(role(RoleKind::Prefetcher).numbered(1));
        }
        roles.extend(role(RoleKind::Learner).numbered(1));
        roles.push(role(RoleKind::Logger));
        let (learner, logger) = (roles.len() - 1, roles.len());
        let board = Board::create(roles.len(), learner)?;
        board.offer(self.remedies);
        let names =
            ["owner"].into_iter().chain(roles.iter().map(|role| role.name.as_str())).map(String::from);
        let shared_log =
            SharedLog::create(&folder.path, &board, names.collect(), logger, saved.position.step)?;
        let has_sinks = !sinks.is_empty();
        let body = Box::new(|process: &ProcessHandle| {
            let log = &LogSender::connect(&shared_log, process.index());
            let outcome = match (process.index(), &impala) {
                (index, _) if index == logger => return shared_log.serve(process, &mut sinks),
                (index, _) if index < driver => envs.serve(process),
                (index, _) if index == learner => learn(
                    Learner::new(&options, agent.clone(), process, log, &snapshot)?,
                    &mut envs,
                    impala.as_ref(),
                ),
                (index, Some(impala)) if index == driver => {
                    impala.infer(&options, agent.clone(), envs.attach(process)?, &envs.shared, process)
                }
                (_, impala) => impala.iter().try_for_each(|impala| impala.stack(&options, process)),
            };
            // The stop event ends any wait with an error.
            if process.should_stop() { Ok(()) } else { outcome }
        });
        let fork = gymnasium.map(|gymnasium| gymnasium as _).or(fork);
        let supervisor =
            Supervisor::fork_by(fork, &board, roles, body, "start the command in a process of its own")?;
        let _log = LogSender::connect(&shared_log, OWNER);
        let session = Session {
            folder: &folder,
            shared_log: &shared_log,
            snapshot: &snapshot,
            supervisor: Some(supervisor),
            process: ProcessHandle::new(&board, OWNER),
            learners: learner..=learner,
            is_vetted: true,
            has_sinks,
            signals: &signals,
            observer,
            checkpoint_every: self.checkpoint_every,
            saved,
        };
        session.run(|Saved { identity, position }, values| {
            let is_finished = options.is_finished(position);
            is_finished
                .then(|| folder.write_model(identity, &agent.export(values)))
                .transpose()
                .map(|_| is_finished)
        })
    }
}

fn learn(
    mut learner: Learner<'_>,
    envs: &mut EnvGroup<Bounded>,
    impala: Option<&ImpalaQueues>,
) -> Result<()> {
    let process = learner.process;
    let outcome = match (impala, learner.options.algorithm) {
        _ if learner.is_done() => Ok(()),
        (Some(impala), _) => impala.learn(&mut learner, &envs.shared),
        (None, Algorithm::A2c) => a2c::learn(&mut learner, envs.attach(process)?),
        (None, _) => ppo::learn(&mut learner, envs.attach(process)?),
    };
    // A stop comes only between iterations, or in a wait for steps that have not been counted yet.
    if process.should_stop() { learner.save() } else { outcome }
}

/// Reads the last checkpoint or makes the first. Nothing is written until a resume is accepted.
fn starting_point(
    folder: &RunFolder,
    (options, agent): (&RlOptions, &Agent),
    identity: Value,
    config: &str,
    observer: &mut dyn FnMut(RunEvent<'_, Position>),
) -> Result<(Saved<Value, Position>, Vec<f32>)> {
    let found = Checkpoint::<Saved<Value, Position>>::read_latest(&folder.path, &mut |text| {
        observer(RunEvent::Warning(&text))
    })?;
    if let Some(Checkpoint { state: Saved { identity: then, .. }, .. }) = &found
        && let Some(key) = ["env", "observation", "actions", "algorithm", "hidden"]
            .into_iter()
            .find(|key| then[key] != identity[key])
    {
        let problem = format_args!("cannot resume with {key} = {}: the run has {}", identity[key], then[key]);
        return Err(Error::in_file(&folder.path, problem));
    }
    folder.begin(Some(config), found, || {
        let mut values = vec![0.0; agent.count() * (1 + options.optimizer().state_width())];
        agent.initialize(options.seed, &mut values[..agent.count()]);
        (Saved { identity, position: Position::default() }, values)
    })
}
