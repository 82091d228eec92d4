//! [`EnvPool`] and its builder.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::cast_slice;

use super::protocol::{Autoreset, end_of, row};
use super::round::{Actor, Policy, SharedPolicy};
use super::{
    End, Env, EnvClient, EnvOptions, EnvSpec, EnvWorker, Quota, Rollout, RustEnvs, check_actions, mix,
};
use crate::dispatch::{GroupSpec, WorkerGroup, WorkerQueues, serve};
use crate::error::{BoxError, Error, Result};
use crate::process::{Death, OWNER, ProcessHandle, ProcessIndex, Role, cores, warn};

const MAX_ENVS: usize = 1 << 24;

/// The options of an [`EnvPool`].
#[must_use]
pub struct EnvPoolBuilder {
    spec: EnvSpec,
    envs: usize,
    workers: Option<usize>,
    restarts: bool,
    deadline: Option<Duration>,
    policy: Option<(usize, Policy)>,
}

impl EnvPoolBuilder {
    /// The worker processes, which share the environments evenly. With 0 they run in this process.
    /// Default: the cores. There are never more than environments.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Rebuilds an environment that fails, crashes or passes its deadline, in place of returning an
    /// error. It and any that were lost with its worker report [`End::Fault`], and get fresh seeds.
    pub fn restart(self, restarts: bool) -> Self {
        Self { restarts, ..self }
    }

    /// Kills a worker that spends longer than this on building, resetting or stepping one environment.
    /// Default: no deadline, and a warning after 30 s.
    pub fn deadline(self, limit: Duration) -> Self {
        Self { deadline: Some(limit), ..self }
    }

    /// The policy for [`EnvPool::round`], which has `parameters` numbers. In each worker, `policy` gets the
    /// published parameters, some observations and a random seed for each, and writes their actions.
    pub fn policy(
        self,
        parameters: usize,
        policy: impl FnMut(&[f32], &[f32], &[u64], &mut [f32]) + Send + 'static,
    ) -> Self {
        Self { policy: Some((parameters, Box::new(policy))), ..self }
    }

    /// Starts the workers. Each calls `make` with the index of each of its environments.
    ///
    /// With workers it forks, so the program must have one thread.
    pub fn open<E: Env + Send + 'static>(
        self,
        make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static,
    ) -> Result<EnvPool> {
        let (spec, mut envs) = self.prepare(make)?;
        let mut group = WorkerGroup::new(spec)?;
        if group.workers() > 0 {
            let remedy = "use `open_with`, or open the pool before starting threads";
            group.fork(Box::new(|worker| worker.serve(&mut envs.work(worker.predecessor()))), remedy)?;
        }
        envs.pool(group)
    }

    /// Makes the queues for a run whose first processes step the environments for the process `consumer`.
    pub(crate) fn wire<E>(
        self,
        consumer: ProcessIndex,
        make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static,
    ) -> Result<EnvGroup<E>> {
        let (spec, parts) = self.prepare(make)?;
        Ok(EnvGroup {
            queues: WorkerQueues::create(&spec, OWNER + 1, consumer)?,
            spec,
            shared: Arc::clone(&parts.shared),
            parts,
        })
    }

    fn prepare<E>(
        self,
        make: impl FnMut(usize) -> Result<E, BoxError> + Send + 'static,
    ) -> Result<(GroupSpec, PoolParts<E>)> {
        let Self { spec, envs, workers, restarts, deadline, policy } = self;
        spec.validate()?;
        if !(1..=MAX_ENVS).contains(&envs) {
            return Err(Error::invalid(format_args!("a pool needs 1 to {MAX_ENVS} environments")));
        }
        let shared = SharedPolicy::create(policy.as_ref().map_or(0, |(parameters, _)| *parameters))?;
        let actor =
            policy.map(|(_, policy)| Actor { policy, shared: Arc::clone(&shared), action: spec.action() });
        let options = EnvOptions { envs, autoreset: Autoreset::SameStep, restarts };
        let group = GroupSpec::environments(workers.unwrap_or_else(cores).min(envs)).deadline(deadline);
        Ok((group, PoolParts { spec, options, shared, work: Some((RustEnvs::new(make), actor)) }))
    }
}

/// What a pool's consumer and workers inherit from the process that forks them.
struct PoolParts<E> {
    spec: EnvSpec,
    options: EnvOptions,
    shared: Arc<SharedPolicy>,
    work: Option<(RustEnvs<E>, Option<Actor>)>,
}

impl<E: Env + Send + 'static> PoolParts<E> {
    fn work(&mut self, predecessor: Option<Death>) -> EnvWorker<RustEnvs<E>> {
        let (envs, actor) = self.work.take().expect("each worker is a new copy of the supervisor");
        let mut worker = EnvWorker::new(envs, predecessor, None);
        worker.actor = actor;
        worker
    }

    fn pool(&mut self, mut group: WorkerGroup) -> Result<EnvPool> {
        if group.workers() == 0 {
            group.work_inline(self.work(None));
        }
        let mut client = EnvClient::new(group, self.options);
        client.observe(self.spec.observation.saturating_mul(size_of::<f32>()))?;
        Ok(EnvPool {
            client,
            spec: self.spec.clone(),
            shared: Arc::clone(&self.shared),
            is_sent: vec![false; self.options.envs],
            sent: 0,
            begins: vec![true; self.options.envs],
            seed: None,
            rounds: 0,
            steps: Steps { width: self.spec.observation, ..Steps::default() },
        })
    }
}

/// The environments of a run, whose supervisor has other workers too.
pub(crate) struct EnvGroup<E> {
    spec: GroupSpec,
    queues: WorkerQueues,
    pub shared: Arc<SharedPolicy>,
    parts: PoolParts<E>,
}

impl<E: Env + Send + 'static> EnvGroup<E> {
    pub fn roles(&self) -> Vec<Role> {
        self.spec.roles()
    }

    /// Steps environments, in one of the workers.
    pub fn serve(&mut self, process: &ProcessHandle) -> Result<()> {
        serve(&self.queues, process, &mut self.parts.work(process.predecessor()))
    }

    /// The pool, in the consumer.
    pub fn attach(&mut self, process: &ProcessHandle) -> Result<EnvPool> {
        self.parts.pool(WorkerGroup::join(self.spec.clone(), &self.queues, process))
    }
}

/// The results of some environments, with one entry, or one row, for each.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Steps {
    /// The environments' indices.
    pub envs: Vec<usize>,
    /// What to act on next. Where an episode has ended, this is the first of the next one.
    pub observations: Vec<f32>,
    /// The rewards for the last actions.
    pub rewards: Vec<f64>,
    /// Why each episode ended, if it did.
    pub ends: Vec<Option<End>>,
    /// What the actions led to, before any reset. After a fault it is the last good observation.
    pub next_observations: Vec<f32>,
    width: usize,
}

/// Environments in worker processes, which are reset as soon as their episodes end.
///
/// Drive it in lock-step with [`step`](Self::step), first-ready with [`send`](Self::send) and
/// [`recv`](Self::recv), or in rounds with [`round`](Self::round). After an error, `reset` it.
///
/// ```
/// use ringfeed::{Classic, EnvPool, Game};
///
/// let game = Game::CartPole;
/// let mut pool = EnvPool::builder(game.spec(), 8).workers(2).open(move |_| Ok(Classic::new(game)))?;
/// let mut steps = pool.reset(0)?;
/// for _ in 0..100 {
///     let lean = steps.observations.chunks(4).map(|observation| observation[2] + observation[3]);
///     let actions: Vec<f32> = lean.map(|lean| if lean > 0.0 { 1.0 } else { 0.0 }).collect();
///     steps = pool.step(&actions)?;
///     assert_eq!(steps.ends, [None; 8]);
/// }
/// # Ok::<(), ringfeed::Error>(())
/// ```
pub struct EnvPool {
    client: EnvClient,
    spec: EnvSpec,
    shared: Arc<SharedPolicy>,
    /// Which environments have been sent an action and not been received.
    is_sent: Vec<bool>,
    /// The number of those environments.
    sent: usize,
    /// Which environments have taken no step in their episode.
    begins: Vec<bool>,
    /// The seed of the last reset. It is `None` before the first, and after an error.
    seed: Option<u64>,
    rounds: u64,
    steps: Steps,
}

impl EnvPool {
    /// A pool of `envs` environments.
    pub fn builder(spec: EnvSpec, envs: usize) -> EnvPoolBuilder {
        EnvPoolBuilder { spec, envs, workers: None, restarts: false, deadline: None, policy: None }
    }

    /// How many workers have been replaced.
    pub fn restarts(&self) -> u64 {
        self.client.group.board().restarts()
    }

    /// Resets environment `n` with the seed `seed + n`. Steps that are under way are finished and dropped.
    pub fn reset(&mut self, seed: u64) -> Result<&Steps> {
        while !self.client.is_idle() {
            self.client.poll(Duration::MAX)?;
        }
        let _ = self.client.take_error();
        self.client.ready.clear();
        self.is_sent.fill(false);
        self.sent = 0;
        let seeds: Vec<_> =
            (0..self.is_sent.len() as u64).map(|env| Some(Some(seed.wrapping_add(env)))).collect();
        self.client.reset(&seeds, &[])?;
        (self.seed, self.rounds) = (Some(seed), 0);
        self.wait(EnvClient::is_idle)?;
        self.begins.fill(true);
        self.client.ready.push_back(0..seeds.len());
        Ok(self.deliver(seeds.len(), true))
    }

    /// Steps every environment, and waits for all.
    pub fn step(&mut self, actions: &[f32]) -> Result<&Steps> {
        self.check_idle()?;
        check_actions(&self.spec, self.is_sent.len(), actions)?;
        self.client.step(cast_slice(actions), &[])?;
        self.wait(EnvClient::is_idle)?;
        self.client.ready.make_contiguous().sort_by_key(|run| run.start);
        Ok(self.deliver(self.is_sent.len(), false))
    }

    /// Starts a step of each of `envs`, which must not be in the middle of one.
    pub fn send(&mut self, envs: &[usize], actions: &[f32]) -> Result<()> {
        self.check_reset()?;
        check_actions(&self.spec, envs.len(), actions)?;
        for (at, &env) in envs.iter().enumerate() {
            if self.is_sent.get_mut(env).is_none_or(|is_sent| std::mem::replace(is_sent, true)) {
                envs[..at].iter().for_each(|&env| self.is_sent[env] = false);
                return Err(Error::invalid(format_args!(
                    "environment {env} does not exist, or has an action already"
                )));
            }
        }
        self.sent += envs.len();
        self.client.send(envs, cast_slice(actions))
    }

    /// Waits for the first `count` environments to finish their step. None is overtaken once it has.
    pub fn recv(&mut self, count: usize) -> Result<&Steps> {
        self.receive(count, count)
    }

    /// Waits for at least one environment to finish its step, and returns all that have.
    pub fn recv_ready(&mut self) -> Result<&Steps> {
        self.receive(1, usize::MAX)
    }

    fn receive(&mut self, least: usize, most: usize) -> Result<&Steps> {
        self.check_reset()?;
        let sent = self.sent;
        if least > sent {
            return Err(Error::invalid(format_args!(
                "cannot wait for {least} environments: {sent} have an action"
            )));
        }
        self.wait(|client| client.ready.iter().map(ExactSizeIterator::len).sum::<usize>() >= least)?;
        Ok(self.deliver(most, false))
    }

    /// Publishes `parameters`, and lets the workers act with the builder's policy until `quota` is met.
    ///
    /// Every step of the result was taken in this round. If a worker dies, its share is played again.
    /// So is an episode whose first step fails.
    pub fn round(&mut self, parameters: &[f32], quota: Quota) -> Result<Rollout> {
        let (seed, expected) = (self.check_idle()?, self.shared.parameters.value_count());
        if parameters.len() != expected {
            return Err(Error::invalid(format_args!(
                "the policy has {expected} parameters, not {}",
                parameters.len()
            )));
        }
        self.shared.parameters.publish(&self.rounds, parameters)?;
        let share = match quota {
            Quota::Steps(steps) => Quota::Steps(steps.div_ceil(self.is_sent.len())),
            episodes => episodes,
        };
        let (mut rollout, mut is_met) = (Rollout::default(), false);
        while !is_met {
            // The episodes that a dead worker had begun are handed out again.
            self.shared.episodes().store(rollout.episodes() as u64, Relaxed);
            self.rounds += 1;
            self.client.played.clear();
            self.client.play(share, mix(&[seed, self.rounds]), &self.begins)?;
            self.wait(EnvClient::is_idle)?;
            self.client.played.sort_by_key(|(worker, _)| *worker);
            self.client.played.drain(..).for_each(|(_, records)| rollout.extend(&records, &self.spec));
            is_met = !matches!(quota, Quota::Episodes(episodes) if rollout.episodes() < episodes);
        }
        for (&env, end) in rollout.envs.iter().zip(&rollout.ends) {
            self.begins[env] = end.is_some();
        }
        if matches!(quota, Quota::Episodes(_)) {
            // Those that got no episode were reset too.
            self.begins.fill(true);
        }
        self.client.group.count(rollout.len());
        Ok(rollout)
    }

    fn check_reset(&self) -> Result<u64> {
        self.seed.ok_or_else(|| Error::invalid("the pool must be reset first, and again after an error"))
    }

    fn check_idle(&self) -> Result<u64> {
        match self.is_sent.iter().position(|&is_sent| is_sent) {
            Some(env) => Err(Error::invalid(format_args!(
                "environment {env} has been sent an action; receive it first"
            ))),
            None => self.check_reset(),
        }
    }

    fn wait(&mut self, is_done: impl Fn(&EnvClient) -> bool) -> Result<()> {
        loop {
            let limit = if is_done(&self.client) { Duration::ZERO } else { Duration::MAX };
            let outcome = self.client.poll(limit).and_then(|()| self.client.take_error());
            self.client.warnings.drain(..).for_each(|warning| warn(&warning));
            outcome.inspect_err(|_| self.seed = None)?;
            if is_done(&self.client) {
                return Ok(());
            }
        }
    }

    /// Takes at most `most` environments from the ready ones.
    fn deliver(&mut self, most: usize, is_reset: bool) -> &Steps {
        let Steps { envs, observations, rewards, ends, next_observations, width } = &mut self.steps;
        envs.clear();
        while let Some(run) = self.client.ready.front_mut().filter(|_| envs.len() < most) {
            envs.extend(run.by_ref().take(most - envs.len()));
            self.client.ready.pop_front_if(|run| run.start == run.end);
        }
        [&mut *observations, &mut *next_observations].into_iter().for_each(Vec::clear);
        rewards.clear();
        ends.clear();
        let (table, seen): (_, &[f32]) = (&self.client.table, cast_slice(self.client.table.observations()));
        for &env in envs.iter() {
            let (observation, end) = (&seen[row(env, *width)], end_of(table.flags[env]));
            observations.extend_from_slice(observation);
            next_observations.extend_from_slice(end.map_or(observation, |_| cast_slice(table.last(env))));
            rewards.push(table.rewards[env]);
            ends.push(end);
            self.sent -= usize::from(self.is_sent[env]);
            (self.is_sent[env], self.begins[env]) = (false, is_reset || end.is_some());
        }
        &self.steps
    }
}

impl std::fmt::Debug for EnvPool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EnvPool").field("spec", &self.spec).field("shares", &self.client.shares()).finish()
    }
}
