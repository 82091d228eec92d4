//! Synchronous advantage actor-critic (Mnih and others, 2016), on the lock-step pool.
//!
//! All environments take n steps. The returns of those steps, ending in the critic's estimate, then
//! give one update with RMSProp.

use super::config::Defaults;
use super::learner::Learner;
use super::returns::{ValuedSteps, targets};
use crate::env::{EnvPool, Rollout, mix};
use crate::error::Result;

pub(super) const DEFAULTS: Defaults = Defaults { rate: 1e-3, n_steps: 5, batch_size: 1, entropy: 0.001 };

pub(super) fn learn(learner: &mut Learner<'_>, mut pool: EnvPool) -> Result<()> {
    let options = learner.context.options;
    let mut observations = pool.reset(learner.seed(0))?.observations.clone();
    let (mut actions, mut begins) =
        (vec![0.0; options.envs * learner.agent.action_size()], vec![true; options.envs]);
    while !learner.is_done() {
        let (mut steps, seed) = (Rollout::default(), learner.seed(1));
        for time in 0..options.n_steps as u64 {
            let seeds: Vec<_> = (0..options.envs as u64).map(|env| mix(&[seed, time, env])).collect();
            let (agent, parameters) = learner.parts();
            agent.act(parameters, &observations, &seeds, &mut actions)?;
            let results = pool.step(&actions)?;
            for (env, begins) in begins.iter_mut().enumerate() {
                steps.push(results, env, (*begins, &observations, &actions));
                *begins = results.ends[env].is_some();
            }
            observations.copy_from_slice(&results.observations);
        }
        learner.count_steps(&mut steps, options.envs)?;

        let (values, next_values) = learner.values_of(&steps)?;
        let valued = ValuedSteps {
            rewards: &steps.rewards,
            values: &values,
            next_values: &next_values,
            ends: &steps.ends,
            width: options.envs,
        };
        let advantages = valued.advantages(options.gamma, 1.0);
        let returns = targets(&advantages, &values);
        let (agent, parameters) = learner.parts();
        agent.score(parameters, &steps.observations, &steps.actions)?;
        learner.update(&steps.observations, &steps.actions, &advantages, &returns)?;
        learner.report(&[])?;
    }
    Ok(())
}
