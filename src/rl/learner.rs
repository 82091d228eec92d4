//! What every algorithm's learner does besides the algorithm: counting, logging and snapshots.

use super::Position;
use super::agent::{Agent, Losses, Minibatch};
use super::config::RlOptions;
use crate::env::{End, Rollout, mix};
use crate::error::{Error, ErrorKind, Result};

use crate::model::Optimizer;

use crate::run::{LearnerClock, WorkerContext};

/// Rewards are scaled to this root mean square, so that one set of defaults suits rewards of any size.
const REWARD_SIZE: f64 = 0.1;

pub(super) type RlContext<'a> = WorkerContext<'a, Position, RlOptions>;

pub(super) struct Learner<'a> {
    pub context: RlContext<'a>,
    pub agent: Agent,
    pub position: Position,
    optimizer: Optimizer,
    /// The parameters, followed by the optimiser's state.
    values: Vec<f32>,
    gradient: Vec<f32>,
    /// The return so far of each environment's episode, if its beginning was seen.
    running: Vec<Option<f64>>,
    losses: Losses,
    /// The step of the last metrics.
    logged: u64,
    clock: LearnerClock,
}

impl<'a> Learner<'a> {
    /// Goes on from the last snapshot.
    pub fn new(context: RlContext<'a>, agent: Agent) -> Result<Self> {
        let (position, values) = context.read_all()?;
        Ok(Self {
            gradient: vec![0.0; agent.count()],
            logged: position.step,
            optimizer: context.options.optimizer(),
            running: vec![None; context.options.envs],
            losses: Losses::default(),
            clock: LearnerClock::new(&position),
            context,
            agent,
            position,
            values,
        })
    }

    pub fn is_done(&self) -> bool {
        self.context.options.is_finished(&self.position) || self.context.process.should_stop()
    }

    /// A seed that differs with `purpose` and with the step. Some environments take no more than 32 bits.
    pub fn seed(&self, purpose: u64) -> u64 {
        mix(&[self.context.options.seed, self.position.step, purpose]) >> 33
    }

    /// The parameters that acting needs.
    pub fn policy(&self) -> &[f32] {
        &self.values[..self.agent.policy_count()]
    }

    /// The agent with its parameters.
    pub fn parts(&mut self) -> (&mut Agent, &[f32]) {
        (&mut self.agent, &self.values[..self.gradient.len()])
    }

    /// Counts new steps, which are `[T, width]`, and turns their rewards into those to learn from.
    pub fn count_steps(&mut self, steps: &mut Rollout, width: usize) -> Result<()> {
        let (position, limit) = (&mut self.position, self.context.options.clip_reward);
        let is_finite = [&steps.rewards, &steps.next_observations]
            .iter()
            .all(|column| column.iter().all(|value| value.is_finite()));
        if !is_finite {
            let problem =
                format_args!("an observation or a reward after step {} is not finite", position.step);
            return Err(Error::new(ErrorKind::Environment, problem));
        }
        // Column by column, because two columns may follow each other in one environment.
        for at in (0..width).flat_map(|column| (column..steps.envs.len()).step_by(width)) {
            let (running, reward) = (&mut self.running[steps.envs[at]], &mut steps.rewards[at]);
            if steps.begins[at] {
                *running = Some(0.0);
            }
            if let Some(total) = running {
                *total += f64::from(*reward);
            }
            match steps.ends[at] {
                Some(End::Fault) => position.faults += 1,
                Some(_) => {
                    if let Some(total) = running.take() {
                        position.add_episode(total);
                    }
                }
                None => {}
            }
            *reward = reward.clamp(-limit, limit);
            position.reward_squares += f64::from(*reward).powi(2);
        }
        position.step += steps.len() as u64;
        let scale = REWARD_SIZE / (position.reward_squares / position.step as f64).sqrt().max(1e-8);
        for reward in &mut steps.rewards {
            *reward *= scale as f32;
        }
        Ok(())
    }

    /// The values of the steps' observations and of their next ones. The critic is left ready for `update`.
    pub fn values_of(&mut self, steps: &Rollout) -> Result<(Vec<f32>, Vec<f32>)> {
        let (agent, parameters) = self.parts();
        let next_values = agent.values(parameters, &steps.next_observations)?;
        Ok((agent.values(parameters, &steps.observations)?, next_values))
    }

    /// Takes one step of the optimiser, after the agent's `score` and `values` on the same steps.
    pub fn update(
        &mut self,
        observations: &[f32],
        actions: &[f32],
        weights: &[f32],
        targets: &[f32],
    ) -> Result<()> {
        self.context.process.begin(Some(self.position.step));
        let minibatch = Minibatch {
            observations,
            actions,
            weights,
            targets,
            entropy_bonus: self.context.options.entropy,
        };
        let (parameters, state) = self.values.split_at_mut(self.gradient.len());
        self.losses = self.agent.gradient(parameters, &minibatch, &mut self.gradient);
        if !self.gradient.iter().sum::<f32>().is_finite() {
            let remedy = "the last good checkpoint is kept; lower the learning rate";
            let problem = format_args!("the gradient is not finite at step {}; {remedy}", self.position.step);
            return Err(Error::new(ErrorKind::Model, problem));
        }
        self.position.updates += 1;
        self.optimizer.apply(
            self.position.updates,
            self.context.options.rate,
            parameters,
            state,
            &self.gradient,
        );
        Ok(())
    }

    /// Ends an iteration. `more` are the algorithm's own metrics.
    pub fn report(&mut self, more: &[(&str, f64)]) -> Result<()> {
        self.position.seconds += self.clock.lap();
        let Position { step, episodes, faults, seconds, .. } = self.position;
        if step - self.logged >= self.context.options.log_every
            || self.context.options.is_finished(&self.position)
        {
            let own = [
                ("episodes", episodes as f64),
                ("faults", faults as f64),
                ("entropy", self.losses.entropy.into()),
                ("value_loss", self.losses.value_loss.into()),
                ("seconds", seconds),
            ];
            let mean = self.position.mean_return().map(|mean| ("mean_return", mean));
            let values =
                mean.iter().chain(&own).chain(more).map(|(name, value)| ((*name).to_owned(), *value));
            self.context.log.metrics(self.context.process, step, values.collect())?;
            self.logged = step;
        }
        self.clock.snapshot_if_due(self.context, &self.position, &self.values)?;
        Ok(())
    }

    pub fn save(&self) -> Result<()> {
        self.context.snapshot.publish(&self.position, &self.values)
    }
}
