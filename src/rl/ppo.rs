//! Proximal policy optimisation (Schulman and others, 2017), on rounds.
//!
//! The workers play a round with the published policy. The learner then passes over it several times in
//! shuffled minibatches, with Adam, and stops pushing an action once its probability has moved far enough.

use super::config::Defaults;
use super::learner::Learner;
use super::returns::{ValuedSteps, targets};
use crate::env::{End, EnvPool, Quota, Rollout, mix};
use crate::error::Result;

pub(super) const DEFAULTS: Defaults = Defaults { rate: 2e-3, n_steps: 64, batch_size: 256, entropy: 0.0 };

/// What is known of each step of a round before the policy changes.
struct Round {
    steps: Rollout,
    scores: Vec<f32>,
    advantages: Vec<f32>,
    targets: Vec<f32>,
}

pub(super) fn learn(learner: &mut Learner<'_>, mut pool: EnvPool) -> Result<()> {
    let options = learner.context.options;
    pool.reset(learner.seed(0))?;
    while !learner.is_done() {
        let mut steps = pool.round(learner.policy(), Quota::Steps(options.envs * options.n_steps))?;
        learner.count_steps(&mut steps, 1)?;
        let round = assess(learner, steps)?;
        let mut order: Vec<_> =
            (0..round.steps.len()).filter(|&at| round.steps.ends[at] != Some(End::Fault)).collect();
        let mut clipped = 0;
        for epoch in 0..options.epochs as u64 {
            let seed = learner.seed(1 + epoch);
            // Another way to shuffle would change what a seed gives, and so the result of a resumed run.
            for at in 1..order.len() {
                order.swap(at, (mix(&[seed, at as u64]) % (at as u64 + 1)) as usize);
            }
            for minibatch in order.chunks(options.batch_size) {
                clipped += improve(learner, &round, minibatch)?;
            }
        }
        learner.report(&[("clipped", clipped as f64 / (options.epochs * round.steps.len()) as f64)])?;
    }
    Ok(())
}

fn assess(learner: &mut Learner<'_>, steps: Rollout) -> Result<Round> {
    let options = learner.context.options;
    let (values, next_values) = learner.values_of(&steps)?;
    let of_env = |env: usize| {
        let own = env * options.n_steps..(env + 1) * options.n_steps;
        let valued = ValuedSteps {
            rewards: &steps.rewards[own.clone()],
            values: &values[own.clone()],
            next_values: &next_values[own.clone()],
            ends: &steps.ends[own],
            width: 1,
        };
        valued.advantages(options.gamma, options.lambda)
    };
    let mut advantages: Vec<_> = (0..options.envs).flat_map(of_env).collect();
    let targets = targets(&advantages, &values);

    let mean = advantages.iter().sum::<f32>() / steps.len() as f32;
    let squares: f32 = advantages.iter().map(|advantage| (advantage - mean).powi(2)).sum();
    let deviation = (squares / steps.len() as f32).sqrt();
    for advantage in &mut advantages {
        *advantage = (*advantage - mean) / (deviation + 1e-8);
    }

    let (agent, parameters) = learner.parts();
    let scores = agent.score(parameters, &steps.observations, &steps.actions)?;
    Ok(Round { steps, scores, advantages, targets })
}

/// Updates the agent on the steps in `minibatch`. Returns how many of them were clipped.
fn improve(learner: &mut Learner<'_>, round: &Round, minibatch: &[usize]) -> Result<usize> {
    let pick = |column: &[f32]| {
        let width = column.len() / round.steps.len();
        minibatch.iter().flat_map(|at| &column[at * width..][..width]).copied().collect::<Vec<_>>()
    };
    let (observations, actions) = (pick(&round.steps.observations), pick(&round.steps.actions));
    let (range, mut clipped) = (learner.context.options.clip_range, 0);
    let (agent, parameters) = learner.parts();
    agent.values(parameters, &observations)?;
    // The slope of min(ratio × advantage, clipped ratio × advantage) in the log probability.
    let weight = |(score, &at): (f32, &usize)| {
        let (ratio, advantage) = ((score - round.scores[at]).exp(), round.advantages[at]);
        let is_clipped = (ratio - 1.0) * advantage.signum() > range;
        clipped += usize::from(is_clipped);
        if is_clipped { 0.0 } else { ratio * advantage }
    };
    let weights: Vec<_> =
        agent.score(parameters, &observations, &actions)?.into_iter().zip(minibatch).map(weight).collect();
    learner.update(&observations, &actions, &weights, &pick(&round.targets))?;
    Ok(clipped)
}
