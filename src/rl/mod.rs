//! Reinforcement learning: `start` starts a run, `learner` is what the algorithms share, and each
//! algorithm has a file.

mod a2c;
mod agent;
mod config;
mod impala;
mod learner;
mod position;
mod ppo;
mod returns;
mod source;
mod start;

pub(crate) use config::Config;
pub(crate) use position::Position;
pub use returns::ValuedSteps;
pub use source::{EnvSource, GymnasiumProvider};
pub(crate) use start::RlRun;
