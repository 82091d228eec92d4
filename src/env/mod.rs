//! Environments in worker processes.
//!
//! An environment stays in one worker, so each job is pinned to its worker.
//! Actions and results lie in the job's slot as plain columns. `client` is the consumer's side
//! and `worker` the worker's. Both see only bytes, so [`EnvPool`] and the Python package share them.

mod builder;
mod built_in;
mod classic;
mod client;
mod job_queue;
mod pool;
mod protocol;
mod round;
mod rust_envs;
mod table;
mod worker;

use serde::{Deserialize, Serialize};

pub(crate) use builder::EnvGroup;
pub use builder::EnvPoolBuilder;
pub use classic::{Classic, Game};
pub use client::{EnvClient, EnvOptions};
pub use pool::{EnvPool, Steps};
pub use protocol::{Autoreset, Phase};
pub(crate) use round::SharedPolicy;
pub use round::{Quota, Rollout};
use rust_envs::RustEnvs;
pub use worker::{EnvSet, EnvWorker};

use crate::error::{BoxError, Error, Result};

/// A reinforcement-learning environment whose observations are vectors.
pub trait Env {
    /// Begins an episode, and writes its first observation. Without a seed, the draws go on.
    fn reset(&mut self, seed: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError>;

    /// Takes `action`, and writes the next observation. A discrete action is one whole number.
    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step, BoxError>;
}

impl<E: Env + ?Sized> Env for Box<E> {
    fn reset(&mut self, seed: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError> {
        (**self).reset(seed, observation)
    }

    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step, BoxError> {
        (**self).step(action, observation)
    }
}

/// What an action led to.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The reward for the action.
    pub reward: f64,
    /// The episode has reached a final state, from which no more reward can come.
    pub terminated: bool,
    /// The episode is cut off from outside, as by a time limit.
    pub truncated: bool,
}

impl Step {
    /// A step after which the episode goes on.
    pub fn new(reward: f64) -> Self {
        Self { reward, terminated: false, truncated: false }
    }

    /// Sets `terminated`.
    #[must_use]
    pub fn terminated(self, terminated: bool) -> Self {
        Self { terminated, ..self }
    }

    /// Sets `truncated`.
    #[must_use]
    pub fn truncated(self, truncated: bool) -> Self {
        Self { truncated, ..self }
    }
}

/// Why an episode is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum End {
    /// The episode reached a final state.
    Terminated,
    /// The episode was cut off, so the value of its last observation still counts.
    Truncated,
    /// A truncation, because the environment failed or its worker died. The action was not taken.
    Fault,
}

/// The actions that an environment takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Actions {
    /// A whole number below this one.
    Discrete(usize),
    /// A vector, with the lowest and the highest value of each entry.
    Continuous(Vec<(f32, f32)>),
}

/// The sizes of an environment's observations and actions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EnvSpec {
    /// The numbers in an observation.
    pub observation: usize,
    /// What `step` takes.
    pub actions: Actions,
}

impl EnvSpec {
    /// Observations of `observation` numbers, and these actions.
    pub fn new(observation: usize, actions: Actions) -> Self {
        Self { observation, actions }
    }

    /// The numbers in an action.
    pub fn action(&self) -> usize {
        match &self.actions {
            Actions::Discrete(_) => 1,
            Actions::Continuous(bounds) => bounds.len(),
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        // Beyond 2²⁴, an `f32` does not hold every whole number.
        let has_actions = !matches!(self.actions, Actions::Discrete(0 | 0x100_0001..)) && self.action() > 0;
        let problem = "an environment needs observations, and from 1 to 16,777,216 actions";
        (self.observation > 0 && has_actions).then_some(()).ok_or_else(|| Error::invalid(problem))
    }
}

/// Fails unless `actions` are one for each of `envs` environments.
fn check_actions(spec: &EnvSpec, envs: usize, actions: &[f32]) -> Result<()> {
    let needed = envs * spec.action();
    if actions.len() != needed {
        return Err(Error::invalid(format_args!(
            "{envs} actions have {needed} numbers, not {}",
            actions.len()
        )));
    }
    let Actions::Discrete(count) = spec.actions else { return Ok(()) };
    let is_valid = |action: f32| (action >= 0.0) & (action < count as f32) & (action as i32 as f32 == action);
    // Without an early exit, this is vectorised.
    if actions.iter().fold(true, |all, &action| all & is_valid(action)) {
        return Ok(());
    }
    let action = actions.iter().find(|&&action| !is_valid(action)).expect("one is not valid");
    Err(Error::invalid(format_args!("an action is a whole number below {count}, not {action}")))
}

/// A seed that depends on all of `parts`.
pub(crate) fn mix(parts: &[u64]) -> u64 {
    // SplitMix64's finaliser, once for each part.
    parts.iter().fold(0, |seed: u64, part| {
        let seed = (seed ^ part).wrapping_add(0x9E37_79B9_7F4A_7C15);
        let seed = (seed ^ (seed >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let seed = (seed ^ (seed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        seed ^ (seed >> 31)
    })
}
