//! [`EnvPool`]: environments that are written in Rust, stepped in lock-step, first-ready or in rounds.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::cast_slice;

use super::protocol::{end_of, row};
use super::{End, EnvClient, EnvSpec, Quota, Rollout, SharedPolicy, check_actions, mix};
use crate::error::{Error, Result, warn};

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
    pub(super) fn new(mut client: EnvClient, spec: &EnvSpec, shared: &Arc<SharedPolicy>) -> Result<Self> {
        let envs = client.table.flags.len();
        client.observe(spec.observation.saturating_mul(size_of::<f32>()))?;
        Ok(Self {
            client,
            spec: spec.clone(),
            shared: Arc::clone(shared),
            is_sent: vec![false; envs],
            sent: 0,
            begins: vec![true; envs],
            seed: None,
            rounds: 0,
            steps: Steps { width: spec.observation, ..Steps::default() },
        })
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
        self.is_sent.fill(false);
        self.sent = 0;
        let seeds: Vec<_> =
            (0..self.is_sent.len() as u64).map(|env| Some(Some(seed.wrapping_add(env)))).collect();
        self.client.reset(&seeds, &[])?;
        (self.seed, self.rounds) = (Some(seed), 0);
        self.wait(EnvClient::is_idle)?;
        self.begins.fill(true);
        self.client.ready.make_contiguous().sort_by_key(|run| run.start);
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
                for &env in &envs[..at] {
                    self.is_sent[env] = false;
                }
                return Err(Error::invalid(format_args!(
                    "environment {env} does not exist, or has an action already"
                )));
            }
        }
        self.sent += envs.len();
        self.client.send(envs, cast_slice(actions), &[])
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
        self.wait(|client| client.has_ready(least))?;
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
            for (_, records) in self.client.played.drain(..) {
                rollout.extend(&records, &self.spec);
            }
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
            for warning in self.client.warnings.drain(..) {
                warn(&warning);
            }
            outcome.inspect_err(|_| self.seed = None)?;
            if is_done(&self.client) {
                return Ok(());
            }
        }
    }

    /// Takes at most `most` environments from the ready ones.
    fn deliver(&mut self, most: usize, is_reset: bool) -> &Steps {
        let Steps { envs, observations, rewards, ends, next_observations, width } = &mut self.steps;
        self.client.take_ready(most, envs);
        observations.clear();
        next_observations.clear();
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
