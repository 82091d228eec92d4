//! The policy and the critic: two networks, with their parameters in one vector.
//!
//! A discrete policy gives logits. A continuous one gives the means of Gaussians, whose log standard
//! deviations are parameters of their own. Actions are clipped only on their way to the environment.

use std::f32::consts::TAU;
use std::ops::Range;

use ndarray::{ArrayD, arr1};

use crate::env::{Actions, EnvSpec, mix};
use crate::error::Result;
use crate::model::{Mlp, Model};

/// The weight of the critic's squared error beside the policy's loss.
const CRITIC_WEIGHT: f32 = 0.5;

#[derive(Clone)]
pub(super) struct Agent {
    policy: Mlp,
    critic: Mlp,
    /// The policy's outputs for one observation.
    width: usize,
    /// The place of the log standard deviations, which is empty for discrete actions.
    spread: Range<usize>,
}

/// Some steps, and what is to be learnt from each.
pub(super) struct Minibatch<'a> {
    pub observations: &'a [f32],
    pub actions: &'a [f32],
    /// The policy's loss is minus the mean of these times the log probabilities.
    pub weights: &'a [f32],
    pub targets: &'a [f32],
    pub entropy_bonus: f32,
}

/// Means over a minibatch.
#[derive(Clone, Copy, Default)]
pub(super) struct Losses {
    pub entropy: f32,
    pub value_loss: f32,
}

/// A number in (0, 1) that is decided by `parts`.
fn uniform(parts: &[u64]) -> f32 {
    ((mix(parts) >> 41) as f32 + 0.5) / (1 << 23) as f32
}

impl Agent {
    pub fn new(spec: &EnvSpec, hidden: &[usize]) -> Result<Self> {
        let (width, spreads) = match &spec.actions {
            Actions::Discrete(count) => (*count, 0),
            Actions::Continuous(bounds) => (bounds.len(), bounds.len()),
        };
        let policy = Mlp::regressor(spec.observation, hidden, width)?;
        let spread = policy.parameter_count()..policy.parameter_count() + spreads;
        Ok(Self { policy, critic: Mlp::regressor(spec.observation, hidden, 1)?, width, spread })
    }

    /// The parameters that acting needs, which come first.
    pub fn policy_count(&self) -> usize {
        self.spread.end
    }

    /// The numbers in an action.
    pub fn action_size(&self) -> usize {
        self.spread.len().max(1)
    }

    pub fn count(&self) -> usize {
        self.spread.end + self.critic.parameter_count()
    }

    pub fn initialize(&self, seed: u64, parameters: &mut [f32]) {
        self.policy.initialize(seed, parameters);
        // Every action starts out about equally likely.
        for weight in &mut parameters[self.policy.last_weights()] {
            *weight *= 0.01;
        }
        self.critic.initialize(!seed, &mut parameters[self.spread.end..]);
    }

    pub fn export(&self, parameters: &[f32]) -> Vec<(String, ArrayD<f32>)> {
        let critic = self.critic.export(&parameters[self.spread.end..]).into_iter();
        let mut tensors = self.policy.export(parameters);
        tensors.extend(critic.map(|(name, tensor)| (format!("critic.{name}"), tensor)));
        let spread = arr1(&parameters[self.spread.clone()]).into_dyn();
        if !spread.is_empty() {
            tensors.push(("log_std".to_owned(), spread));
        }
        tensors
    }

    /// Runs the policy. Logits become log probabilities.
    fn run_policy(&mut self, parameters: &[f32], observations: &[f32]) -> Result<()> {
        let outputs = self.policy.pass(parameters, observations)?;
        if !self.spread.is_empty() {
            return Ok(());
        }
        for logits in outputs.chunks_exact_mut(self.width) {
            let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let total = top + logits.iter().map(|logit| (logit - top).exp()).sum::<f32>().ln();
            for logit in logits.iter_mut() {
                *logit -= total;
            }
        }
        Ok(())
    }

    /// Draws an action for each observation from its seed.
    pub fn act(
        &mut self,
        parameters: &[f32],
        observations: &[f32],
        seeds: &[u64],
        actions: &mut [f32],
    ) -> Result<()> {
        self.run_policy(parameters, observations)?;
        let rows = self.policy.outputs().chunks_exact(self.width).zip(seeds);
        for ((outputs, &seed), action) in rows.zip(actions.chunks_exact_mut(self.spread.len().max(1))) {
            if self.spread.is_empty() {
                let mut left = uniform(&[seed]);
                let is_passed = |log_probability: &&f32| {
                    left -= log_probability.exp();
                    left > 0.0
                };
                action[0] = outputs[..self.width - 1].iter().take_while(is_passed).count() as f32;
            }
            for (at, spread) in parameters[self.spread.clone()].iter().enumerate() {
                let [radius, turn] = [0, 1].map(|half| uniform(&[seed, 2 * at as u64 + half]));
                action[at] = outputs[at] + spread.exp() * (-2.0 * radius.ln()).sqrt() * (TAU * turn).cos();
            }
        }
        Ok(())
    }

    /// The log probability of each action. `gradient` needs this to have been called last.
    pub fn score(&mut self, parameters: &[f32], observations: &[f32], actions: &[f32]) -> Result<Vec<f32>> {
        self.run_policy(parameters, observations)?;
        Ok(self.rescore(parameters, actions))
    }

    /// The log probability of each action, for the observations of the last call to `score` or `act`.
    pub fn rescore(&mut self, parameters: &[f32], actions: &[f32]) -> Vec<f32> {
        let spreads = &parameters[self.spread.clone()];
        let score = |(outputs, action): (&[f32], &[f32])| {
            let density = |at: usize| {
                let deviation = (action[at] - outputs[at]) / spreads[at].exp();
                -0.5 * (deviation * deviation + TAU.ln()) - spreads[at]
            };
            if spreads.is_empty() {
                outputs[action[0] as usize]
            } else {
                (0..spreads.len()).map(density).sum()
            }
        };
        self.policy
            .outputs()
            .chunks_exact(self.width)
            .zip(actions.chunks_exact(spreads.len().max(1)))
            .map(score)
            .collect()
    }

    /// The value of each observation. `gradient` needs this to have been called last.
    pub fn values(&mut self, parameters: &[f32], observations: &[f32]) -> Result<Vec<f32>> {
        Ok(self.critic.pass(&parameters[self.spread.end..], observations)?.to_vec())
    }

    /// Overwrites `gradient` with that of the minibatch's loss, after `score` and `values` on its steps.
    pub fn gradient(
        &mut self,
        parameters: &[f32],
        minibatch: &Minibatch<'_>,
        gradient: &mut [f32],
    ) -> Losses {
        let Minibatch { observations, actions, weights, targets, entropy_bonus } = *minibatch;
        let (share, spreads) = (1.0 / weights.len() as f32, &parameters[self.spread.clone()]);
        let mut losses = Losses::default();
        let of_spreads = &mut gradient[self.spread.clone()];
        of_spreads.fill(-entropy_bonus);
        losses.entropy = spreads.iter().map(|spread| spread + 0.5 * (1.0 + TAU.ln())).sum();
        let rows = self.policy.outputs().chunks_exact_mut(self.width).zip(weights);
        for ((outputs, weight), action) in rows.zip(actions.chunks_exact(spreads.len().max(1))) {
            if spreads.is_empty() {
                let entropy = -outputs.iter().map(|log| log.exp() * log).sum::<f32>();
                for log in outputs.iter_mut() {
                    *log = share * log.exp() * (weight + entropy_bonus * (*log + entropy));
                }
                outputs[action[0] as usize] -= share * weight;
                losses.entropy += share * entropy;
            }
            for (at, spread) in spreads.iter().enumerate() {
                let deviation = (action[at] - outputs[at]) / spread.exp();
                outputs[at] = -share * weight * deviation / spread.exp();
                of_spreads[at] -= share * weight * (deviation * deviation - 1.0);
            }
        }
        self.policy.pass_back(parameters, observations, gradient);

        for (value, target) in self.critic.outputs().iter_mut().zip(targets) {
            losses.value_loss += share * (*value - target).powi(2);
            *value = 2.0 * CRITIC_WEIGHT * share * (*value - target);
        }
        self.critic.pass_back(&parameters[self.spread.end..], observations, &mut gradient[self.spread.end..]);
        losses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agents() -> [(Agent, Vec<f32>); 2] {
        [Actions::Discrete(3), Actions::Continuous(vec![(-1.0, 1.0); 2])].map(|actions| {
            let agent = Agent::new(&EnvSpec::new(2, actions), &[5]).unwrap();
            let parameters = (0..agent.count() as u64).map(|at| uniform(&[at]) - 0.4).collect();
            (agent, parameters)
        })
    }

    #[test]
    fn the_gradient_equals_finite_differences_of_the_loss() {
        let (observations, weights, targets) =
            ([0.3, -1.0, 0.8, 0.5, -0.2, 0.9], [1.5, -0.7, 0.4], [1.0, 0.0, -2.0]);
        for (mut agent, mut parameters) in agents() {
            let mut actions = vec![0.0; 3 * agent.action_size()];
            agent.act(&parameters, &observations, &[1, 2, 3], &mut actions).unwrap();
            let minibatch = Minibatch {
                observations: &observations,
                actions: &actions,
                weights: &weights,
                targets: &targets,
                entropy_bonus: 0.3,
            };
            let mut loss = |parameters: &[f32]| {
                let mut gradient = vec![9.0; parameters.len()];
                let scores = agent.score(parameters, &observations, &actions).unwrap();
                agent.values(parameters, &observations).unwrap();
                let Losses { entropy, value_loss } = agent.gradient(parameters, &minibatch, &mut gradient);
                let gain: f32 = scores.iter().zip(weights).map(|(score, weight)| score * weight / 3.0).sum();
                (CRITIC_WEIGHT * value_loss - gain - 0.3 * entropy, gradient)
            };
            for (at, slope) in loss(&parameters).1.into_iter().enumerate() {
                let [above, below, _] = [1e-3, -2e-3, 1e-3].map(|change| {
                    parameters[at] += change;
                    loss(&parameters).0
                });
                assert!(((above - below) / 2e-3 - slope).abs() < 2e-3, "parameter {at}");
            }
        }
    }

    #[test]
    fn actions_are_drawn_with_the_entropy_that_their_scores_imply() {
        let (observations, seeds) = ([0.3, -1.0].repeat(50_000), Vec::from_iter(0..50_000));
        for (mut agent, parameters) in agents() {
            let mut actions = vec![0.0; seeds.len() * agent.action_size()];
            agent.act(&parameters, &observations, &seeds, &mut actions).unwrap();
            let surprise =
                -agent.rescore(&parameters, &actions).into_iter().map(f64::from).sum::<f64>() / 50_000.0;
            agent.score(&parameters, &observations[..2], &actions).unwrap();
            agent.values(&parameters, &observations[..2]).unwrap();
            let minibatch = Minibatch {
                observations: &observations[..2],
                actions: &actions,
                weights: &[0.0],
                targets: &[0.0],
                entropy_bonus: 0.0,
            };
            let entropy = agent.gradient(&parameters, &minibatch, &mut parameters.clone()).entropy;
            assert!((surprise - f64::from(entropy)).abs() < 0.01, "{surprise} and {entropy}");
        }
    }
}
