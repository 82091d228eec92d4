//! Checks a run's settings, starts its processes, and says which of them does what.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::agent::Agent;
use super::config::{Algorithm, RlOptions};
use super::impala::ImpalaQueues;
use super::learner::{Learner, RlContext};
use super::source::{Bounded, EnvSource, GymnasiumProvider};
use super::{Config, Position, a2c, ppo};
use crate::env::{EnvGroup, EnvPool};
use crate::error::Result;
use crate::log::Sink;
use crate::process::{Fork, ProcessIndex, Remedy, RoleKind, cores};
use crate::run::settings::{Settings, Timing, Widths};
use crate::run::{Launch, Observer, RunOutcome, RunPlan, Saved, Start};
use crate::shm::check_memory;

/// The keys of a run's identity that a resume must not change.
const FIXED_KEYS: [&str; 5] = ["env", "observation", "actions", "algorithm", "hidden"];

/// A run whose settings have been checked.
pub struct RlRun<'a> {
    pub options: RlOptions,
    source: EnvSource,
    /// `None` for a built-in environment.
    gymnasium: Option<&'a dyn GymnasiumProvider>,
    agent: Agent,
    workers: usize,
    timing: Timing,
    /// What must stay the same on a resume. It is also the model's metadata.
    identity: Value,
    config: String,
    remedies: Vec<Remedy>,
}

impl fmt::Display for RlRun<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [algorithm, env] =
            ["algorithm", "env"].map(|key| self.identity[key].as_str().unwrap_or_default());
        let origin = if self.gymnasium.is_some() { "Gymnasium's" } else { "the built-in" };
        let (envs, workers) = (self.options.envs, self.workers);
        write!(f, "{algorithm} on {origin} {env}; environments: {envs}, workers: {workers}")
    }
}

impl<'a> RlRun<'a> {
    /// Records in `config` the defaults that it uses, so that a later release resumes with the same.
    pub fn new(config: &mut Config, gymnasium: Option<&'a dyn GymnasiumProvider>) -> Result<Self> {
        let timing = Timing::new(&mut config.checkpoint_every, &mut config.deadline)?;
        let (source, gymnasium) = EnvSource::find(config, gymnasium)?;
        let options = RlOptions::new(config, source.threshold)?;
        options.optimizer().validate()?;
        let is_impala = options.algorithm == Algorithm::Impala;
        let hidden = &config.hidden.get_or_insert(Widths(vec![64, 64])).0;
        let (spec, agent) = (&source.spec, Agent::new(&source.spec, hidden)?);
        // Several copies of the model, and of a batch's steps with the networks' activations.
        let step_bytes = 16 * (2 * spec.observation + spec.action() + hidden.iter().sum::<usize>());
        let width = if is_impala { options.envs.max(options.batch_size) } else { options.envs };
        let batch_bytes = options.n_steps.saturating_mul(width).saturating_mul(step_bytes);
        let needed = batch_bytes.saturating_add(agent.count().saturating_mul(64));
        check_memory(needed, "the networks and their batches", "lower --hidden, --envs or --n-steps")?;

        let mut remedies = vec![Remedy::Flags];
        if !is_impala {
            remedies.push(Remedy::Impala);
        }
        if !hidden.is_empty() {
            remedies.push(Remedy::Hidden);
        }
        let identity = json!({
            "kind": "policy",
            "env": config.env,
            "algorithm": options.algorithm,
            "observation": spec.observation,
            "actions": spec.actions,
            "hidden": hidden,
        });
        let usual_workers = if gymnasium.is_some() { cores() } else { 1 };
        let workers = config.workers.map_or(usual_workers, |workers| workers as usize).min(options.envs);
        let config = config.to_text()?;
        Ok(Self { options, source, gymnasium, agent, workers, timing, identity, config, remedies })
    }

    /// Trains until the target, the last step or a signal.
    pub fn run(
        self,
        folder: &Path,
        start: Start,
        (mut sinks, interpreter): (Vec<Box<dyn Sink>>, Option<&dyn Fork>),
        observer: Observer<'_, Position>,
    ) -> Result<RunOutcome<Position>> {
        let Self { options, source, gymnasium, agent, workers, timing, identity, config, remedies } = self;
        // The process after the environments' workers drives them.
        let driver = workers + 1;
        let mut impala = None;
        if options.algorithm == Algorithm::Impala {
            impala = Some(ImpalaQueues::create(&options, &source.spec, driver)?);
        }
        let mut envs = environments(source, &agent, (options.envs, workers, driver), timing.deadline)?;
        let mut feeders = envs.roles();
        if impala.is_some() {
            feeders.extend(ImpalaQueues::roles(timing.deadline));
        }

        let launch = Launch::<Value, _>::open(folder, start, observer)?;
        if let Some(Saved { identity: then, .. }) = launch.saved()
            && let Some(key) = FIXED_KEYS.into_iter().find(|key| then[key] != identity[key])
        {
            let (then, now) = (&then[key], &identity[key]);
            return Err(launch.refusal(format_args!("cannot resume with {key} = {now}: the run has {then}")));
        }
        let plan = RunPlan {
            config: Some(config),
            busy: feeders.len() + 1,
            feeders,
            learners: 1,

            has_sinks: !sinks.is_empty(),
            checks_parameters: true,
            position_bytes: 2048,
            readable_values: usize::MAX,
            deadline: timing.deadline,
            checkpoint_every: timing.checkpoint_every,
            remedies,
        };
        let mut session = launch.begin(identity, plan, || {
            let mut values = vec![0.0; agent.count() * (1 + options.optimizer().state_width())];
            agent.initialize(options.seed, &mut values[..agent.count()]);
            (Position::default(), values)
        })?;
        let mut policy = vec![0.0; agent.policy_count()];
        session.shared.snapshot.read(&mut policy)?;
        envs.shared.parameters.publish(&session.saved.position.updates, &policy)?;

        let interpreter = gymnasium.map(|gymnasium| gymnasium as _).or(interpreter);
        session.fork(interpreter, "start the command in a process of its own", |shared, process| {
            shared.serve(process, &options, &mut sinks, |context| {
                let outcome = work(context, agent.clone(), &mut envs, impala.as_ref());
                // The stop event ends any wait with an error.
                if process.should_stop() { Ok(()) } else { outcome }
            })
        })?;
        session.run(|Saved { identity, position }, values| {
            options.is_finished(position).then(|| (identity.clone(), agent.export(values)))
        })
    }
}

/// `envs` environments in `workers` workers, which can act with the agent's policy and which `driver` drives.
fn environments(
    source: EnvSource,
    agent: &Agent,
    (envs, workers, driver): (usize, usize, ProcessIndex),
    deadline: Option<Duration>,
) -> Result<EnvGroup<Bounded>> {
    let mut actor = agent.clone();
    let act = move |parameters: &[f32], observations: &[f32], seeds: &[u64], actions: &mut [f32]| {
        actor.act(parameters, observations, seeds, actions).expect("the memory has been checked");
    };
    let mut builder = EnvPool::builder(source.spec.clone(), envs)
        .workers(workers)
        .restart(true)
        .policy(agent.policy_count(), act);
    if let Some(limit) = deadline {
        builder = builder.deadline(limit);
    }
    builder.wire(driver, source.bounded())
}

/// The life of any worker but the logger.
fn work(
    context: RlContext<'_>,
    agent: Agent,
    envs: &mut EnvGroup<Bounded>,
    impala: Option<&ImpalaQueues>,
) -> Result<()> {
    let process = context.process;
    match (process.board().shown_role(process.index()).kind, impala) {
        (RoleKind::Environment, _) => return envs.serve(process),
        (RoleKind::Inference, Some(impala)) => {
            return impala.infer(context, agent, envs.attach(process)?, &envs.shared);
        }
        (RoleKind::Prefetcher, Some(impala)) => return impala.stack(context),
        _ => {}
    }
    let mut learner = Learner::new(context, agent)?;
    let outcome = match (impala, context.options.algorithm) {
        _ if learner.is_done() => return Ok(()),
        (Some(impala), _) => impala.learn(&mut learner, &envs.shared),
        (None, Algorithm::A2c) => a2c::learn(&mut learner, envs.attach(process)?),
        (None, _) => ppo::learn(&mut learner, envs.attach(process)?),
    };
    // A stop comes only between iterations, or in a wait for steps that have not been counted yet.
    if outcome.is_ok() || process.should_stop() { learner.save() } else { outcome }
}
