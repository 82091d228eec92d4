//! The settings of `ringfeed rl`. One struct is both its flags and its `config.toml`.

use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Position;
use crate::error::{Error, Result};
use crate::model::Optimizer;

use crate::run::settings::{Settings, Widths};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    #[serde(alias = "A2C")]
    A2c,
    #[serde(alias = "PPO")]
    Ppo,
    #[serde(alias = "IMPALA", alias = "Impala")]
    Impala,
}

/// Every field is optional, so that flags can be laid over a file, and that over a stored run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[arg(skip)]
    version: Option<u32>,

    /// CartPole-v1, Acrobot-v1, MountainCar-v0, Pendulum-v1 or, with the Python package, any Gymnasium id [default: CartPole-v1]
    pub env: Option<String>,
    /// Use Gymnasium's environment even if one of that name is built in
    #[arg(long, num_args = 0, default_missing_value = "true", help_heading = "Environments")]
    pub gymnasium: Option<bool>,
    /// How many run side by side [default: 32]
    #[arg(long, value_name = "N", help_heading = "Environments")]
    pub envs: Option<u32>,
    /// Truncate episodes after this many steps [default: the environment's own limit]
    #[arg(long, value_name = "STEPS", help_heading = "Environments")]
    pub time_limit: Option<u32>,
    /// Learn from rewards clipped to ±X; the returns that are reported are not clipped
    #[arg(long, value_name = "X", help_heading = "Environments")]
    pub clip_reward: Option<f64>,

    /// The algorithm [default: ppo]
    #[arg(long, ignore_case = true, help_heading = "Training")]
    pub algo: Option<Algorithm>,
    /// Stop once the last 100 episodes have this mean return [default: the environment's threshold, if it has one]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub target_return: Option<f64>,
    /// Stop after this many steps of all environments together [default: 2000000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=i64::MAX as u64), help_heading = "Training")]
    pub max_steps: Option<u64>,
    /// The hidden layers of the policy and of the critic, or `none` [default: 64,64]
    #[arg(long, value_name = "WIDTHS", help_heading = "Training")]
    pub hidden: Option<Widths>,
    /// The learning rate [default: 0.002 for ppo, else 0.001]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub lr: Option<f64>,
    /// The discount [default: 0.98]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub gamma: Option<f64>,
    /// Each environment's steps between updates: n for a2c, T for impala [default: 5 for a2c, 64 for ppo, 16 for impala]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub n_steps: Option<u32>,
    /// The steps in a minibatch of ppo, or the trajectories in a batch of impala [default: 256, or 16]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub batch_size: Option<u32>,
    /// The weight of the entropy bonus [default: 0 for ppo, else 0.001]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub entropy: Option<f64>,
    /// Scale the gradient down to at most this norm [default: 0.5]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub clip_norm: Option<f64>,
    /// The passes of ppo over each round [default: 4]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub epochs: Option<u32>,
    /// The λ of ppo's advantages [default: 0.9]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub gae_lambda: Option<f64>,
    /// How far ppo lets the ratio of an action's probabilities move from 1 [default: 0.2]
    #[arg(long, value_name = "X", help_heading = "Training")]
    pub clip_range: Option<f64>,
    /// Decides the starting weights, the actions and the environments' seeds [default: 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=i64::MAX as u64), help_heading = "Training")]
    pub seed: Option<u64>,

    /// The run's folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR", help_heading = "Run")]
    pub out: Option<PathBuf>,
    /// The environments' processes [default: the cores for Gymnasium's, and 1 for built-in ones]
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub workers: Option<u32>,
    /// The time between checkpoints [default: 60]
    #[arg(long, value_name = "SECONDS", help_heading = "Run")]
    pub checkpoint_every: Option<f64>,
    /// The steps between lines of metrics [default: 2000]
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub log_every: Option<u32>,
    /// Replace a process that spends this long on one step; 0 never does [default: 300]
    #[arg(long, value_name = "SECONDS", help_heading = "Run")]
    pub deadline: Option<f64>,
}

impl Settings for Config {
    const COMMAND: &str = "rl";
    const SUBJECT: &str = "ENV";
    const FIXED_KEYS: &[&str] = &["algo", "hidden", "seed"];

    fn out(&mut self) -> &mut Option<PathBuf> {
        &mut self.out
    }

    fn names_its_subject(&self) -> bool {
        self.env.is_some()
    }
}

/// An algorithm's defaults.
pub(super) struct Defaults {
    pub rate: f64,
    pub n_steps: u32,
    pub batch_size: u32,
    pub entropy: f64,
}

/// The settings that the learner needs, checked.
pub struct RlOptions {
    pub(super) algorithm: Algorithm,
    pub(super) envs: usize,
    pub(super) seed: u64,
    pub target: Option<f64>,
    pub max_steps: u64,
    pub(super) log_every: u64,
    pub(super) rate: f64,
    pub(super) gamma: f32,
    pub(super) n_steps: usize,
    pub(super) batch_size: usize,
    pub(super) entropy: f32,
    pub(super) clip_norm: f64,
    pub(super) clip_reward: f32,
    pub(super) epochs: usize,
    pub(super) lambda: f32,
    pub(super) clip_range: f32,
}

fn count(flag: &str, value: &mut Option<u32>, default: u32) -> Result<usize> {
    match *value.get_or_insert(default) {
        0 => Err(Error::invalid(format_args!("{flag} must be at least 1"))),
        count => Ok(count as usize),
    }
}

fn between(flag: &str, value: f64, most: f64) -> Result<f32> {
    if (0.0..=most).contains(&value) {
        return Ok(value as f32);
    }
    let range = if most.is_finite() { format!("from 0 to {most}") } else { "0 or more".to_owned() };
    Err(Error::invalid(format_args!("{flag} must be {range}, not {value}")))
}

impl RlOptions {
    /// Records in `config` the defaults that it uses, so that a later release resumes with the same.
    pub(super) fn new(config: &mut Config, threshold: Option<f64>) -> Result<Self> {
        let algorithm = *config.algo.get_or_insert(Algorithm::Ppo);
        let defaults = match algorithm {
            Algorithm::A2c => super::a2c::DEFAULTS,
            Algorithm::Ppo => super::ppo::DEFAULTS,
            Algorithm::Impala => super::impala::DEFAULTS,
        };
        config.target_return = config.target_return.or(threshold);
        if config.target_return.is_some_and(f64::is_nan) || config.time_limit == Some(0) {
            return Err(Error::invalid("--target-return must be a number, and --time-limit at least 1"));
        }
        Ok(Self {
            algorithm,
            envs: count("--envs", &mut config.envs, 32)?,
            seed: *config.seed.get_or_insert(0),
            target: config.target_return,
            max_steps: *config.max_steps.get_or_insert(2_000_000),
            log_every: count("--log-every", &mut config.log_every, 2000)? as u64,
            rate: *config.lr.get_or_insert(defaults.rate),
            gamma: between("--gamma", *config.gamma.get_or_insert(0.98), 1.0)?,
            n_steps: count("--n-steps", &mut config.n_steps, defaults.n_steps)?,
            batch_size: count("--batch-size", &mut config.batch_size, defaults.batch_size)?,
            entropy: between("--entropy", *config.entropy.get_or_insert(defaults.entropy), 100.0)?,
            clip_norm: *config.clip_norm.get_or_insert(0.5),
            clip_reward: between(
                "--clip-reward",
                config.clip_reward.unwrap_or(f64::INFINITY),
                f64::INFINITY,
            )?,
            epochs: count("--epochs", &mut config.epochs, 4)?,
            lambda: between("--gae-lambda", *config.gae_lambda.get_or_insert(0.9), 1.0)?,
            clip_range: between("--clip-range", *config.clip_range.get_or_insert(0.2), 1.0)?,
        })
    }

    pub(super) fn optimizer(&self) -> Optimizer {
        let method = if self.algorithm == Algorithm::Ppo { Optimizer::adam } else { Optimizer::rmsprop };
        method(self.rate).clip_norm(self.clip_norm)
    }

    pub(super) fn is_finished(&self, position: &Position) -> bool {
        position.step >= self.max_steps || self.target.is_some_and(|target| position.has_reached(target))
    }
}
