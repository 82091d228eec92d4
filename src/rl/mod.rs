//! Reinforcement learning: `plan` starts a run, `learner` is what the algorithms share, and each
//! algorithm has a file.

mod a2c;
mod agent;
mod config;
mod impala;
mod learner;
mod plan;
mod position;
mod ppo;
mod returns;
mod source;

pub(crate) use config::Config;
pub(crate) use plan::Plan;
pub(crate) use position::Position;
pub use returns::{advantages, v_trace};
pub use source::{Foreign, Make};
